"""`train_step` over `accumulate` weighs each call by the count that its loss has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaccum
from tests import support
from tests.lower import models
from tests.lower.models import make_batch, make_params, whole
from tests.support import MAPS, assert_close, by_replica, make_mesh, replica

P, SGD = make_params(), optax.sgd(1.0)
# The second call's count is 0, and the third's is less than 1.
BATCHES = [make_batch(4, seed) for seed in range(3)]
BATCHES[1]["mask"] *= 0
BATCHES[2]["mask"] /= 16


def errors(p, b):
    return jnp.sum((p["table"][b["tokens"]] @ p["out"]) ** 2, -1) / 9


def total(p, b):
    return jnp.sum(errors(p, b) * b["mask"])


def masked(p, b):
    return total(p, b) / b["mask"].sum()


def train(step, batches=BATCHES, params=P):
    state = step.init(params)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state


def window(loss, batches=BATCHES, size=3, wrap=lambda tx: tx, **options):
    tx = wrap(jaccum.accumulate(SGD, len(batches), **options))
    return train(jaccum.train_step(loss, tx, microbatch_size=size), batches)


def descend(loss, batches=BATCHES):
    return optax.tree.sub(P, whole(loss)(P, support.concat(batches))[1])


def by_scale(summed, count, eps=None, least=None):
    """Tunix's: a guard, and then a reciprocal that is selected."""
    count = count if eps is None else count + eps
    count = count if least is None else jnp.maximum(count, least)
    return summed * jnp.where(count == 0, 0.0, 1.0 / jnp.where(count == 0, 1.0, count))


def by_sequence(p, b):
    counts = b["mask"].sum(-1)
    each = jnp.sum(errors(p, b) * b["mask"], -1) / jnp.clip(counts, min=1.0)
    return by_scale(each.sum(), jnp.sum(counts > 0), least=1.0)


def with_z_loss(p, b):
    z_loss = jnp.sum(jnp.sin(errors(p, b)) * (b["mask"] != 0))
    summed = jnp.sum(errors(p, b) * (b["mask"] != 0))
    count = jnp.sum(b["mask"] != 0)
    return summed / (count + 1e-8) + 0.1 * z_loss / (count + 1e-8)


def by_sample(p, b):
    """Each row's loss is divided by the count, before the mean over rows."""
    losses = errors(p, b) * b["mask"]
    return jnp.mean(losses.sum(1) * len(losses) / b["mask"].sum())


def penalized_mean(p, b):
    z = jax.checkpoint(models.logits)(p, b).reshape(-1, 5)
    picked = z[jnp.arange(len(z)), b["labels"].ravel()]
    return jnp.sum(picked / len(z)) + p["scale"] ** 2 + b["reward"].mean()


def in_a_branch(p, b):
    count = b["mask"].sum()
    return lax.cond(count > 0, lambda: total(p, b) / count, lambda: jnp.zeros(()))


ONE_MEAN = {
    "Flax's WMT and NanoDO": masked,
    "Flax's GNN": lambda p, b: (
        jnp.sum(jnp.where(b["mask"] > 0, errors(p, b), 0)) / jnp.sum(b["mask"] > 0)
    ),
    "Flax's by sample": by_sample,
    "Flax's without weights": lambda p, b: (
        errors(p, b).sum() / np.prod(b["mask"].shape)
    ),
    "Tunix's SFT": lambda p, b: by_scale(total(p, b), b["mask"].sum(), eps=1e-8),
    "Tunix's by token": lambda p, b: by_scale(total(p, b), b["mask"].sum(), least=1.0),
    "Tunix's by sequence": by_sequence,
    "MaxText": with_z_loss,
    "Levanter": lambda p, b: errors(p, b).mean(where=b["mask"] > 0),
    "optax": lambda p, b: models.token_losses(p, b).mean(),
    "average": lambda p, b: jnp.average(errors(p, b), weights=b["mask"]),
    "two means": lambda p, b: jnp.mean(errors(p, b) * b["mask"]) / b["mask"].mean(),
    "weights that add to 1": lambda p, b: jnp.vdot(
        errors(p, b), b["mask"] / b["mask"].sum()
    ),
    "guard of the window": lambda p, b: total(p, b) / jnp.maximum(b["mask"].sum(), 99),
    "branch": in_a_branch,
    "raised": lambda p, b: total(p, b) / jnp.where((n := b["mask"].sum()) < 99, 99, n),
    "any": lambda p, b: jnp.where(
        (on := b["mask"] > 0).any(), jnp.sum(errors(p, b) * on) / on.sum(), 0
    ),
    "times a test": lambda p, b: models.masked_mean(p, b) * (b["mask"].sum() > 0),
    "penalty": lambda p, b: total(p, b) / (b["mask"].sum() + 1) + p["scale"] ** 2,
    "anchors over objects": lambda p, b: (
        errors(p, b).sum() / jnp.maximum(b["mask"].sum(), 1) / 9
    ),
    "plain means": penalized_mean,
    "jitted": jax.jit(jax.checkpoint(models.masked_mean)),
}


@pytest.mark.grid(size=[3])
@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize("name", ONE_MEAN)
def test_one_mean_however_it_is_spelled(name, size):
    loss = ONE_MEAN[name]
    params, state = window(loss, size=size)
    assert_close(params, descend(loss), 2e-5)
    assert_close(state.value, loss(P, support.concat(BATCHES)))


@pytest.mark.grid(name=["penalty"])
@pytest.mark.parametrize("name", ONE_MEAN)
def test_inside_a_wrapper_that_passes_keywords_on(name):
    loss = ONE_MEAN[name]
    assert_close(window(loss, wrap=optax.chain)[0], descend(loss), 2e-5)


@pytest.mark.grid(name=["Levanter"])
@pytest.mark.parametrize("name", ONE_MEAN)
def test_calls_of_one_row_and_of_several(name):
    loss, batches = ONE_MEAN[name], [make_batch(1, 3), make_batch(5, 4)]
    assert_close(window(loss, batches)[0], descend(loss, batches), 2e-5)


def test_a_loss_object():
    assert_close(window(models.weighted)[0], descend(models.masked_mean))


def test_a_call_returns_its_own_value_and_weighs_its_count():
    tx, batch = jaccum.accumulate(SGD, 2), BATCHES[0]
    step = jaccum.train_step(masked, tx, microbatch_size=3)
    _, state, value = step(P, step.init(P), batch)
    assert_close((value, state.grad_weight), (masked(P, batch), batch["mask"].sum()))
    # So a run can go on by hand.
    grads, weight = jax.grad(masked)(P, BATCHES[2]), BATCHES[2]["mask"].sum()
    updates, _ = tx.update(grads, state, P, weight=weight)
    assert_close(optax.apply_updates(P, updates), descend(masked))


def test_a_window_that_was_opened_by_hand_is_closed_by_the_step():
    tx = jaccum.accumulate(SGD, 2)
    grads, weight = jax.grad(masked)(P, BATCHES[0]), BATCHES[0]["mask"].sum()
    _, state = tx.update(grads, tx.init(P), P, weight=weight)
    params, *_ = jaccum.train_step(masked, tx, microbatch_size=3)(P, state, BATCHES[2])
    assert_close(params, descend(masked))


@pytest.mark.parametrize("name", ["Flax's WMT and NanoDO", "anchors over objects"])
def test_a_window_whose_count_is_zero_is_cleared(name):
    params, state = window(ONE_MEAN[name], [BATCHES[1]] * 2)
    support.assert_same((params, state.grad_sum), (P, optax.tree.zeros_like(P)))


def clipped(p, b):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.02, 0.02),))
    return jnp.mean(clip(errors(p, b)) ** 2)


REFUSED = {
    "pairs": (models.in_batch_negatives, "rows that meet"),
    "advantages": (models.advantages, "rows that meet"),
    "root": (lambda p, b: jnp.sqrt(errors(p, b).mean()), "rows that meet"),
    "two counts": (lambda p, b: masked(p, b) + errors(p, b).mean(), "different counts"),
    "two terms": (
        lambda p, b: models.weighted(p, b) + jaccum.reduce_loss(errors(p, b)),
        "different counts",
    ),
    "learned weights": (
        lambda p, b: jaccum.reduce_loss(b["mask"], jnp.exp(-errors(p, b))).value,
        "depend on the parameters",
    ),
    "inside a Loss": (
        lambda p, b: jaccum.reduce_loss(jax.nn.standardize(errors(p, b), 0) ** 3),
        "rows that meet",
    ),
    "positions": (
        lambda p, b: jnp.mean(errors(p, b)[:, 0] * jnp.arange(len(b["mask"]))),
        "positions",
    ),
    "lowered": (
        lambda p, b: total(p, b) / jnp.where((n := b["mask"].sum()) < 99, n, 99),
        "rows that meet",
    ),
    "a term in the sum": (
        lambda p, b: (errors(p, b).sum() + p["scale"] ** 2) / len(b["mask"]),
        "reads no row",
    ),
    "rule": (clipped, "not linear"),
    "rule in rowwise": (jaccum.rowwise()(jax.jit(clipped)), "not linear"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_one_sum_and_one_weight_cannot_give_is_refused(name):
    loss, cause = REFUSED[name]
    remedies = r'`microbatch_size`.*rowwise.*reduction="mean"'
    with pytest.raises(ValueError, match=rf"{cause}.* at \S+\.py:\d+.*{remedies}"):
        window(loss)


@pytest.mark.grid(loss=[clipped])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["alone", "wrapped"])
@pytest.mark.parametrize("loss", [models.in_batch_negatives, clipped, total])
def test_a_window_of_one_call_refuses_nothing(loss, wrap):
    assert_close(window(loss, BATCHES[:1], wrap=wrap)[0], descend(loss, BATCHES[:1]))


def test_a_declared_reduction_weighs_calls_by_their_rows():
    batches = [make_batch(4), make_batch(2, 1)]
    step = jaccum.train_step(
        models.advantages, jaccum.accumulate(SGD, 2), reduction="mean"
    )
    first, second = (descend(models.advantages, [x]) for x in batches)
    expected = jax.tree.map(lambda a, b: (2 * a + b) / 3, first, second)
    assert_close(train(step, batches)[0], expected)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["alone", "wrapped"])
def test_a_sum_needs_a_window_that_sums(wrap):
    def loss(p, b):
        return total(p, b) / 7

    assert_close(window(loss, wrap=wrap, reduction="sum")[0], descend(loss))
    with pytest.raises(ValueError, match=r'reduction="sum".*reduction="mean"'):
        window(loss, wrap=wrap)
    with pytest.raises(ValueError, match="sum"):
        window(masked, wrap=wrap, reduction="sum")


def test_a_sum_of_each_rows_mean_is_no_mean():
    with pytest.raises(ValueError, match='reduction="sum"'):
        window(lambda p, b: errors(p, b).mean(1).sum())


def test_a_call_of_one_row_returns_its_own_numbers():
    def loss(p, b):
        return masked(p, b), len(b["mask"])

    step = jaccum.train_step(loss, jaccum.accumulate(SGD, 2), has_aux=True)
    assert step(P, step.init(P), make_batch(1))[2][1] == 1


def test_a_window_in_a_window_is_refused():
    tx = jaccum.accumulate(jaccum.accumulate(SGD, 2), 2)
    with pytest.raises(ValueError, match="outermost"):
        train(jaccum.train_step(masked, tx))


def test_a_wrapper_that_drops_the_weight_is_refused():
    tx = optax.lookahead(jaccum.accumulate(SGD, 3), 100, 0.5)
    with pytest.raises(ValueError, match="outermost"):
        train(jaccum.train_step(masked, tx), params=optax.LookaheadParams(P, P))


def test_a_rule_gets_the_whole_calls_cotangent_in_the_plain_loop():
    step = jaccum.train_step(
        clipped, jaccum.accumulate(SGD, 1), microbatch_size=3, optimize=False
    )
    assert_close(train(step, BATCHES[:1])[0], descend(clipped, BATCHES[:1]))


@pytest.mark.grid(name=["penalty"])
@pytest.mark.parametrize("name", ONE_MEAN)
def test_on_a_mesh(name):
    loss, frozen = ONE_MEAN[name], {k: k == "out" for k in P}
    with jax.set_mesh(make_mesh(data=2)):
        params, _ = window(loss, size=1, axis_name="data", frozen=frozen)
    assert_close(params, descend(loss) | {"out": P["out"]}, 2e-5)


def on_replicas(loss, tx, how="vmap", **options):
    step = MAPS[how](jaccum.train_step(loss, tx, microbatch_size=1, **options))
    carry = jaccum.split_replicas((P, tx.init(P)), 4)
    for batch in BATCHES:
        carry = step(*carry, by_replica(batch))[:2]
    return replica(carry[0], 3)


@pytest.mark.grid(name=["penalty", "MaxText"], how=["pmap", "checked"])
@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("name", ["penalty", "MaxText", "plain means", "Levanter"])
def test_on_mapped_replicas(name, how):
    tx = jaccum.accumulate(SGD, 3, axis_name="data")
    assert_close(on_replicas(ONE_MEAN[name], tx, how), descend(ONE_MEAN[name]), 2e-5)


def of_all(x):
    return lax.psum(x, "data")


def beside_a_collective(loss):
    return lambda p, b: loss(p, b) + 0 * lax.axis_index("data")


FOR_ONE_REPLICA = {
    "two psums": (lambda p, b: of_all(total(p, b)) / of_all(b["mask"].sum()), masked),
    "the mean count": (lambda p, b: 4 * total(p, b) / of_all(b["mask"].sum()), masked),
    "a guard": (beside_a_collective(ONE_MEAN["penalty"]), ONE_MEAN["penalty"]),
    "plain means": (beside_a_collective(penalized_mean), penalized_mean),
    "one psum": (lambda p, b: of_all(total(p, b)), total),
}


@pytest.mark.grid(name=["two psums", "a guard", "one psum"])
@pytest.mark.parametrize("how", ["pmap", "checked"])
@pytest.mark.parametrize("name", FOR_ONE_REPLICA)
def test_a_loss_that_names_the_axis(name, how):
    loss, oracle = FOR_ONE_REPLICA[name]
    reduction = "sum" if oracle is total else "mean"
    tx = jaccum.accumulate(SGD, 3, axis_name="data", reduction=reduction)
    assert_close(on_replicas(loss, tx, how), descend(oracle), 2e-5)


def test_a_wrapped_window_leaves_the_replicas_to_the_step():
    def wrapped(**options):
        tx = optax.chain(jaccum.accumulate(SGD, 3, **options))
        return on_replicas(ONE_MEAN["penalty"], tx, axis_name="data")

    assert_close(wrapped(), descend(ONE_MEAN["penalty"]), 2e-5)
    with pytest.raises(ValueError, match="`axis_name` to `train_step` alone"):
        wrapped(axis_name="data")


def test_the_model_runs_as_often_as_for_a_declared_loss():
    def runs(loss, **options):
        tx = jaccum.accumulate(SGD, 2)
        step = jaccum.train_step(loss, tx, microbatch_size=2, **options)
        return len(models.shapes(step, P, tx.init(P), BATCHES[0], primitive="tanh"))

    assert runs(models.masked_mean) == runs(models.weighted, reduction="mean")
