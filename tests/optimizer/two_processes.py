"""One of the two processes of `test_two_processes_match_one_big_batch`."""

import sys

import jax
import optax

import jaccum
from benchmarks import processes
from tests import support


def main():
    processes.join(*sys.argv[1:], devices=2)
    mesh = support.make_mesh(data=4)
    assert {device.process_index for device in mesh.devices} == {0, 1}

    inner, start = optax.adam(0.1), support.make_params()
    tx = jaccum.accumulate(inner, 2, axis_name="data")
    step = support.per_replica(support.train_step(tx), mesh)
    batches = [support.make_batch(12, seed) for seed in range(4)]
    batches[0]["mask"][:6] = 0  # The first process has no tokens.
    carry = jaccum.split_replicas((start, tx.init(start)), 4)
    for batch in batches:
        carry, _ = step(
            support.shard(mesh, carry), support.shard(mesh, support.by_replica(batch))
        )
        merged = jaccum.merge_replicas(
            carry
        )  # As a checkpoint would, in mid-window too.
        carry = jaccum.split_replicas(merged, 4)

    big = [support.concat(batches[:2]), support.concat(batches[2:])]
    support.assert_close(merged[0], support.train_on_big_batches(inner, start, big))
    jax.distributed.shutdown()
    print("matched")


if __name__ == "__main__":
    main()
