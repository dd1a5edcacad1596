"""Time against peak memory, drawn from the tables of the benchmarks' page."""

import re

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import pages

# The block, its column, the panel's title, and its axes' labels.
PANELS = [
    (
        "v5p-sizes",
        "Cycles",
        "TPU v5p, compiled and not timed\n888M-parameter decoder",
        {"xlabel": "peak memory (GiB)", "ylabel": "estimated cycles (millions)"},
    ),
    (
        "sizes",
        "Time",
        "CPU, timed\n5M-parameter transformer",
        {"xlabel": "peak memory (MiB)", "ylabel": "time (ms)"},
    ),
]
# The label, the style, and where a point's size is written.
LINES = {
    "jaccum": ("jaccum.value_and_grad", "o-C0", (-9, -12)),
    "optax": ("optax.microbatch", "s-C1", (4, 6)),
    "unsplit": ("unsplit batch", "Dk", (-6, 8)),
}


def _number(cell):
    return float(re.match(r"[\d.]+", cell)[0])


def draw(page, path):
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        block, column, title, labels = panel
        if not (rows := pages.read(page, block)):
            raise LookupError(f"{page} has no table in {block}: measure it first.")
        for contestant, (label, style, offset) in LINES.items():
            points = {
                row["Rows at once"]: (_number(row["Peak memory"]), _number(row[column]))
                for row in rows
                if row["Contestant"] == contestant
            }
            [line] = axes.plot(*zip(*points.values(), strict=True), style, label=label)
            for size, point in points.items():
                text = {"color": line.get_color(), "textcoords": "offset points"}
                axes.annotate(size, point, offset, fontsize="small", **text)
        axes.set(title=title, xscale="log", **labels)
        axes.margins(0.08, 0.3)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.legend(loc="lower left", fontsize="small")
    figure.supxlabel(
        "One batch's gradient. Lower left is better. Numbers are rows in a microbatch.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=100)
