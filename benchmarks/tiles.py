"""Logits in tiles, beside the untiled loop and `optax.microbatch`."""

import jax

from benchmarks import contest, harness, logits
from benchmarks.accelerators.decoder import Decoder
from benchmarks.harness import mib, ms, table, times

MODEL = Decoder(
    width=256,
    hidden=1024,
    depth=2,
    vocabulary=16_384,
    length=512,
    scanned=False,
    checkpointed=False,
    dtype="float32",
)


def build(entry):
    jax.clear_caches()
    return contest.lower(entry)()


def row(name, found):
    builds = [{k: build(x) for k, x in found.entries.items()} for _ in range(3)]
    built = {k: min((x[k] for x in builds), key=lambda x: x.seconds) for k in builds[0]}
    figures = contest.measure(found, built, found.data())
    if wrong := [k for k, x in figures.items() if not (x["error"] or 0) < 1e-4]:
        raise ArithmeticError(f"{name}: the gradient of {wrong[0]} is not optax's.")
    ours, untiled, peer = (figures[k] for k in logits.TITLES)
    return (
        name,
        *(
            f"{ms(x['seconds'])}, {mib(x['temporaries'])}"
            for x in (ours, untiled, peer)
        ),
        times(peer["seconds"] / ours["seconds"]),
        times(ours["compile_seconds"] / untiled["compile_seconds"]),
    )


def main():
    harness.print_machine()
    contests = logits.contests(MODEL, rows=32, size=16, rounds=3)
    table(
        [
            "Time, temporaries",
            *logits.TITLES.values(),
            "Speed-up over optax",
            "Compiling: tiles / without",
        ],
        (row(name, make()) for name, make in contests.items()),
    )


if __name__ == "__main__":
    main()
