"""One of the two processes of `test_two_processes_match_one_big_batch`."""

import sys

import jax
import optax

import jaccum
from benchmarks import processes
from tests import support


def loss(params, batch):
    errors = support.errors(params, batch)
    return support.plain_loss(params, batch), (errors.max(), (errors > 1).sum())


def main():
    processes.join(*sys.argv[1:], devices=2)
    mesh = support.make_mesh(data=4)
    assert {device.process_index for device in mesh.devices} == {0, 1}

    start = support.make_params()
    batches = [support.make_batch(12, seed) for seed in range(2)]
    batches[0]["mask"][:6] = 0  # The first process has no tokens.
    options = {"microbatch_size": 2, "has_aux": True}
    grad_fn = jaccum.value_and_grad(loss, axis_name="data", **options)
    given = jaccum.split_replicas(start, 4), support.by_replica(batches[0])
    found = support.per_replica(grad_fn, mesh)(*support.shard(mesh, given))
    support.assert_close(
        jax.tree.map(lambda x: x.addressable_data(0)[0], found),
        jax.value_and_grad(loss, has_aux=True)(start, batches[0]),
    )

    inner = optax.sgd(0.1)
    tx = jaccum.accumulate(inner, 2, axis_name="data")
    step = support.per_replica(jaccum.train_step(loss, tx, **options), mesh)
    carry = support.shard(mesh, jaccum.split_replicas((start, tx.init(start)), 4))
    for batch in batches:
        carry = step(*carry, support.shard(mesh, support.by_replica(batch)))[:2]
    expected = support.train_on_big_batches(inner, start, [support.concat(batches)])
    support.assert_close(jaccum.merge_replicas(carry)[0], expected)
    jax.distributed.shutdown()
    print("matched")


if __name__ == "__main__":
    main()
