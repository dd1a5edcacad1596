"""What tiles save, with no option, where a row's logits are most of the memory."""

import jax

from benchmarks import logits


def test_tiles_hold_and_move_less_than_optax(target):
    model = logits.SMALL
    arguments = target.on_one_device((model.params(), model.batch(4)))
    ours, peer = (
        target.cost(
            jax.jit(logits.contestants(model, 1)[name]).lower(*arguments),
            name,
            closes=False,
            trips=logits.trips(model),
        )
        for name in ("jaccum", "optax")
    )
    assert ours.temporaries < 0.3 * peer.temporaries
    assert ours.work < 1.05 * peer.work
