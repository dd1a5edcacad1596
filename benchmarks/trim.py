"""`trim` on real lengths, beside the padded batch and rows bucketed by hand."""

import argparse
import dataclasses

import jax
import numpy as np

from benchmarks import contest, harness, padded
from benchmarks.accelerators import one_call
from benchmarks.accelerators.decoder import Decoder
from benchmarks.compiles import compilations
from benchmarks.harness import mib, ms, table, times

# Small, so that both sets run in full, padded, within five minutes on two cores.
MODEL = Decoder(
    width=128, hidden=352, unrolled_depth=1, vocabulary=512, dtype="float32"
).unrolled()


def new_compilations(work):
    """After one batch, for others whose rows are all short, all full, and mixed.

    The model has no layers here, as they do not change the count.
    """
    model = dataclasses.replace(work.model(MODEL), depth=0, vocabulary=8)
    params, rows = model.random_params(), 8 * work.size
    grad_fn = one_call.ours(model, work.size, trim=padded.TRIM)
    first, mixed = np.resize(work.lengths, (2, rows))
    jax.block_until_ready(grad_fn(params, model.random_batch(first)))
    with compilations() as seen:
        for lengths in ([1] * rows, [work.full] * rows, mixed):
            jax.block_until_ready(grad_fn(params, model.random_batch(lengths)))
    return len(seen)


def column(work):
    row = padded.contest(MODEL, work)
    built = {}
    for name, entry in row.entries.items():
        jax.clear_caches()  # So that none traces faster for coming later.
        built[name] = contest.lower(entry)()
    found = contest.measure(row, built, row.data())
    ours, plain, peer = (found[name] for name in ("jaccum", "untrimmed", "optax"))
    count = len(list(padded.buckets(work, work.lengths)))
    cells = {
        "Real tokens": f"{work.lengths.mean() / work.full:.0%}",
        "Microbatches": f"{count} of {len(work.lengths) // work.size}",
    }
    for name, title in padded.TITLES.items():
        x = found.get(name)
        cells[title] = f"{ms(x['seconds'])}, {mib(x['temporaries'])}" if x else "-"
    slow, fast = ours["compile_seconds"], plain["compile_seconds"]
    worst = max(x["error"] for x in found.values() if x["error"] is not None)
    return cells | {
        "Speed-up over optax": times(peer["seconds"] / ours["seconds"]),
        "Compiling, with and without": f"{slow:.1f} s, {fast:.1f} s",
        "Largest gradient error": f"{worst:.0e}",
    }


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.trim", description=__doc__
    )
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    is_tiny = parser.parse_args(argv).tiny
    works = {name: x.tiny() if is_tiny else x for name, x in padded.WORKLOADS.items()}
    harness.print_machine()
    columns = [column(work) for work in works.values()]
    rows = ([title, *(cells[title] for cells in columns)] for title in columns[0])
    table(["Time, temporaries", *works], rows)
    count = new_compilations(works["GSM8K"])
    print(f"Compilations for three batches of other lengths: {count}.")


if __name__ == "__main__":
    main()
