"""Batch normalization: the error, time and memory of a ResNet-18's gradient."""

import jax

from benchmarks import harness, resnet
from benchmarks.harness import Step, mib, ms, race, table


def rows(work):
    arguments = jax.jit(work.arguments)()

    def step(grad_fn):
        return Step(lambda _, *args: grad_fn(*args)[1], arguments[0], *arguments)

    steps = {name: step(make(work)) for name, make in resnet.CONTESTANTS.items()}
    seconds, truth = race(steps.values(), rounds=3), steps["Unsplit"].carry
    for (name, x), time in zip(steps.items(), seconds, strict=True):
        error = f"{harness.error(x.carry, truth):.0e}" if name != "Unsplit" else "-"
        yield name, error, ms(time), mib(x.temporaries), f"{x.compile_seconds:.0f} s"


def main():
    harness.print_machine()
    header = ["ResNet-18", "Gradient error", "Time", "Temporaries", "Compiling"]
    table(header, rows(resnet.SMALL))


if __name__ == "__main__":
    main()
