"""Times the one-call, many-calls, `trim` and tiles tables, and checks gradients."""

import argparse
import concurrent.futures
import json
import os
import pathlib
import re
import sys
import time

import jax
import optax

from benchmarks import contest, hlo
from benchmarks.accelerators.decoder import FULL
from benchmarks.gpu import RESULTS, contests, tables

# Rounding alone parts two splits of a batch. A mean of means is off by tenths.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
COMPILING = 0.55  # The share of the time after which no compilation starts.
NO_TIME = "no time"


def _reason(error):
    return f"failed: {type(error).__name__}: {str(error).strip()[:200]}"


def _is_device_error(error):
    """Only a first call runs out of memory with a `JaxRuntimeError`."""
    is_runtime = isinstance(error, jax.errors.JaxRuntimeError)
    return is_runtime or re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.I)


def choose(decoder, pattern):
    """A row of each table in turn, so that a lack of time empties none of them."""
    rows = [
        (place, (table, row), make())
        for table, rows in contests.tables(decoder).items()
        for place, (row, make) in enumerate(rows.items())
        if re.search(pattern, row, re.I)
    ]
    return {key: row for _, key, row in sorted(rows, key=lambda x: x[0])}


def compile_all(chosen, deadline):
    """For each contest and entry, its `Built` or why there is none.

    Tracing holds Python's lock and compiling does not, so only that is in threads.
    """

    def unless_late(build):
        return build() if time.monotonic() < deadline else NO_TIME

    found = {key: dict.fromkeys(x.entries, NO_TIME) for key, x in chosen.items()}
    with concurrent.futures.ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        jobs = {}
        for key, row in chosen.items():
            for name, entry in row.entries.items():
                if time.monotonic() < deadline:
                    jobs[key, name] = pool.submit(unless_late, contest.lower(entry))
        for (key, name), job in jobs.items():
            try:
                found[key][name] = job.result()
            except jax.errors.JaxRuntimeError as error:  # Autotuning takes memory too.
                found[key][name] = _reason(error)
    return found


def time_row(row, built, memory):
    """Each entry's figures, or under "skipped" why it has none."""
    reasons = {name: x for name, x in built.items() if isinstance(x, str)}
    data = row.data()
    # Beside a program's own memory: the data, and the gradient to compare with.
    room = 0.9 * memory - hlo.nbytes(data) - hlo.nbytes(data[0])
    fitting = {name: x for name, x in built.items() if name not in reasons}
    for name in [name for name, x in fitting.items() if x.peak > room]:
        reasons[name] = "does not fit"
        del fitting[name]
    while True:
        try:
            found = contest.measure(row, fitting, data)
            return found | {name: {"skipped": x} for name, x in reasons.items()}
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not _is_device_error(error):
                raise
            # Free memory may be in pieces. Go on without the entry that needs most.
            largest = max(fitting, key=lambda name: fitting[name].peak)
            reasons[largest] = _reason(error)
            del fitting[largest]


def make_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__
    )
    add = parser.add_argument
    add(
        "--output", type=pathlib.Path, help="by default, the file that the report reads"
    )
    add("--rows", default="", metavar="REGEX", help="only the rows that match")
    add("--seconds", type=float, default=420, help="after which no row is started")
    add("--memory", type=float, metavar="GIB", help="by default, the device's limit")
    add("--tiny", action="store_true", help="a model that a CPU can run")
    return parser


def main(argv=None):
    parser, start = make_parser(), time.monotonic()
    args = parser.parse_args(argv)
    device = jax.local_devices()[0]
    if device.platform != "gpu" and not args.tiny:
        parser.error('JAX finds no GPU. Install the "h100" extra, or try --tiny.')
    if (args.tiny or args.rows) and not args.output:
        parser.error("--tiny and --rows need --output, to keep the manual's results.")
    decoder = contests.TINY if args.tiny else FULL
    limit = (device.memory_stats() or {}).get("bytes_limit", float("inf"))
    memory = limit if args.memory is None else args.memory * 2**30
    chosen = choose(decoder, args.rows)
    if not chosen:
        parser.error(f"no row matches {args.rows!r}")
    results = {
        "device": device.device_kind,
        "jax": jax.__version__,
        "optax": optax.__version__,
        "tiny": args.tiny,
        "tolerance": TOLERANCES[decoder.dtype],
        "tables": {},
    }

    # Nothing is timed until all is compiled, because autotuning runs on the device.
    built = compile_all(chosen, start + COMPILING * args.seconds)
    for (table, row), entries in built.items():
        print(f"{time.monotonic() - start:.0f} s: {table}, {row}", file=sys.stderr)
        found = {name: {"skipped": NO_TIME} for name in entries}
        if time.monotonic() < start + args.seconds:
            found = time_row(chosen[table, row], entries, memory)
        results["tables"].setdefault(table, {})[row] = found
        results["seconds"] = time.monotonic() - start
        (args.output or RESULTS).write_text(json.dumps(results, indent=1) + "\n")
    print(tables.markdown(results))
    if wrong := tables.wrong_gradients(results):
        sys.exit(f"These gradients are wrong: {'; '.join(wrong)}.")


if __name__ == "__main__":
    main()
