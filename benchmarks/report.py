"""Runs benchmarks, and rewrites their tables and the plot in `docs/`.

python -m benchmarks.report [SECTION ...]
"""

import os
import pathlib
import re
import subprocess
import sys

import matplotlib.pyplot as plt

PAGE = pathlib.Path(__file__).parents[1] / "docs/benchmarks.md"
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
SECTIONS = {
    "optimizer": (["benchmarks.optimizer"], {}),
    "allocator": (["benchmarks.optimizer", "--first-table"], KEEP_MEMORY),
    **{
        name: ([f"benchmarks.{name}"], {})
        for name in ("replicas", "microbatch", "sparse", "blocking", "finetune")
    },
}
PLOTTED = {
    "optimizer": "accumulate, against MultiSteps",
    "replicas": "replicas, against MultiSteps with pmean",
    "microbatch": "value_and_grad, against optax.microbatch",
    "sparse": "sparse, against dense optax",
}


def section(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.S)


def rewrite(name):
    command, env = SECTIONS[name]
    output = subprocess.check_output(
        [sys.executable, "-m", *command], env=os.environ | env, text=True
    )
    print(output)
    page = section(name).sub(
        lambda _: f"\n{output.strip()}\n\n", PAGE.read_text("utf-8"), count=1
    )
    PAGE.write_text(page, "utf-8")


def speedups(name):
    """The "Speed-up" column of a section's first table, by row."""
    text = section(name).search(PAGE.read_text("utf-8"))[0]
    lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:]] for line in lines
    )
    column = header.index("Speed-up")
    return {row[0].replace("`", ""): float(row[column][:-1]) for row in rows}


def plot():
    _, axes = plt.subplots(figsize=(8, 6), layout="constrained")
    for name, label in PLOTTED.items():
        rows = speedups(name)
        bars = axes.barh(
            list(rows), [x - 1 for x in rows.values()], left=1, label=label
        )
        axes.bar_label(bars, [f"{x:g}x" for x in rows.values()], padding=6)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.4, 1000), xlabel="speed-up over the peer")
    axes.invert_yaxis()
    axes.legend(loc="center right", fontsize="small")
    plt.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        rewrite(name)
    plot()
