"""One row of a table: its contestants are compiled, checked and timed side by side."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from benchmarks import harness, hlo

ORACLES = ("unsplit", "optax")  # The first that ran gives the gradient to compare with.


class Entry(NamedTuple):
    """A contestant.

    Attributes:
        lower: Gives its programs, from shapes alone.
        start: From those, compiled, and the data, gives the function that is timed.
        gradient: Finds it in that function's result. `None` if it is another batch's.
    """

    lower: Callable
    start: Callable
    gradient: Callable | None = lambda result: result[1]


class Contest(NamedTuple):
    """`data()` makes the arguments of each entry's `start`."""

    entries: dict[str, Entry]
    data: Callable
    rounds: int


class Built(NamedTuple):
    programs: list
    seconds: float  # To trace, lower and compile.

    @property
    def peak(self):
        return max(map(hlo.peak, self.programs))


def one_program(grad_fn, model, batch):
    """A function of the parameters and a `batch` of these shapes, under `jit`."""

    def start(programs, params, batch):
        batch = jax.block_until_ready(jax.device_put(batch))
        return lambda: programs[0](params, batch)

    return Entry(lambda: [jax.jit(grad_fn).lower(model.params(), batch)], start)


def lower(entry):
    """Traces an entry, and returns what compiles it, which any thread may call."""
    start = time.perf_counter()
    lowered = entry.lower()
    seconds = time.perf_counter() - start

    def build():
        start = time.perf_counter()
        programs = [x.compile() for x in lowered]
        return Built(programs, seconds + time.perf_counter() - start)

    return build


def measure(contest, built, data):
    """Each built entry's figures, from interleaved rounds.

    Only one entry's state exists at a time. The median leaves out the first round's
    cold start, so there is no round for warming up.
    """
    names = sorted(built, key=lambda x: (*ORACLES, x).index(x))
    seconds, errors, truth = {name: [] for name in names}, {}, None
    for turn in range(contest.rounds):
        for name in names:
            entry = contest.entries[name]
            run = entry.start(built[name].programs, *data)
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
            if turn == 0 and entry.gradient:
                if truth is not None:
                    errors[name] = float(harness.error(entry.gradient(result), truth))
                elif name in ORACLES:
                    truth = entry.gradient(result)
            del run, result
    return {
        name: {
            "seconds": statistics.median(seconds[name]),
            "temporaries": max(map(hlo.temporaries, built[name].programs)),
            "compile_seconds": built[name].seconds,
            "error": errors.get(name),
        }
        for name in built
    }
