"""`accumulate(axis_name=)` beside `MultiSteps` with a `pmean` on every call."""

import sys

import jax
import optax
from jax.sharding import Mesh, NamedSharding

import jaccum
import jaccum.testing
from benchmarks import harness, hlo, processes
from benchmarks.harness import Step, mib, ms, race, table, times

EVERY = 8
ADAMW = optax.adamw(1e-3)


def window(tx, mesh, check_vma, millions, before=lambda grads: grads):
    def replica(carry, grads):
        (params, state), grads = jax.tree.map(lambda x: x[0], (carry, grads))
        result = tx.update(before(grads), state, params)
        updates, state = jax.tree.map(lambda x: x[None], result)
        return optax.apply_updates(carry[0], updates), state

    def make():
        params = harness.normal([(1024, 1024)] * millions)
        return jaccum.split_replicas(((params, tx.init(params)), params), mesh.size)

    spec = jax.P("data")
    carry, grads = jax.jit(make, out_shardings=NamedSharding(mesh, spec))()
    step = jax.shard_map(
        replica, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
    )
    return Step(step, carry, grads, calls=EVERY)


def exchanged(step):
    """The bytes that one window's collectives produce on each device."""
    found = hlo.collectives(step.compiled)
    return sum(c.nbytes * (1 if c.in_branch else EVERY) for c in found)


def compare(name, millions, check_vma=True):
    mesh = Mesh(jax.devices(), ("data",))

    def pmean(grads):
        # `MultiSteps`' own conditional needs varying values on both sides.
        return jax.lax.pcast(jax.lax.pmean(grads, "data"), "data", to="varying")

    ours = window(
        jaccum.accumulate(ADAMW, EVERY, axis_name="data"), mesh, check_vma, millions
    )
    peer = window(optax.MultiSteps(ADAMW, EVERY), mesh, check_vma, millions, pmean)
    mine, theirs = race([ours, peer], rounds=9)
    sizes = [exchanged(ours), exchanged(peer), ours.temporaries, peer.temporaries]
    return [
        f"{name}, {millions}M",
        ms(mine),
        ms(theirs),
        times(theirs / mine),
        *map(mib, sizes),
    ]


def rows():
    for millions, check_vma in [(16, True), (4, True), (4, False)]:
        name = f"{jax.device_count()} devices, checks {'on' if check_vma else 'off'}"
        yield compare(name, millions, check_vma)
    output, _ = processes.launch("benchmarks.replicas", timeout=600)
    yield output.splitlines()[-1].split("\t")


def main():
    if sys.argv[1:]:
        processes.join(*sys.argv[1:], devices=1)
        row = compare("2 CPU processes", 4)
        jax.distributed.shutdown()
        print(*row, sep="\t")
        return
    jaccum.testing.set_virtual_cpus_to_at_least(4)
    harness.print_machine()
    peer = "`MultiSteps`"
    header = ["A window of 8 calls", "jaccum", peer, "Speed-up"]
    table([*header, "Exchanged: jaccum", peer, "Temporaries: jaccum", peer], rows())


if __name__ == "__main__":
    main()
