"""The plots, drawn from the tables of the benchmarks' page."""

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import pages

# The label, the style, and where a point's size is written.
LINES = {
    "jaccum": ("jaccum.value_and_grad", "o-C0", (-9, -13)),
    "optax": ("optax.microbatch", "s-C1", (4, 6)),
    "unsplit": ("unsplit batch", "Dk", (-6, 8)),
}


def _point(cell):
    time, memory = (float(part.split()[0]) for part in cell.split(","))
    return memory, time


def draw(page, path):
    if not (rows := pages.read(page, "sizes")):
        raise LookupError(f"{page} has no table in sizes: measure it first.")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, (label, style, offset) in LINES.items():
        points = {x["Rows at once"]: _point(x[name]) for x in rows if x[name] != "-"}
        [line] = axes.plot(*zip(*points.values(), strict=True), style, label=label)
        for size, point in points.items():
            text = {"color": line.get_color(), "textcoords": "offset points"}
            axes.annotate(size, point, offset, fontsize="small", **text)
    axes.set(
        title="One gradient of a 5M-parameter transformer, timed on a CPU",
        xlabel="peak memory (MiB); the numbers are rows in a microbatch",
        ylabel="time (ms)",
        xscale="log",
    )
    axes.margins(0.08, 0.3)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.legend(loc="lower left", fontsize="small")
    figure.savefig(path, dpi=100)


def draw_lengths(page, path):
    if not (rows := pages.read(page, "h100-lengths")):
        raise LookupError(f"{page} has no table in h100-lengths: measure it first.")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = [
        ("jaccum", "o-C0"),
        ("jaccum, tile_size=None", "^--C2"),
        ("optax.microbatch", "s-C1"),
    ]
    for row, (label, style) in zip(rows, lines, strict=True):
        points = sorted((int(k), float(x)) for k, x in row.items() if k.isdigit())
        axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set_xticks([length for length, _ in points])
    axes.set(
        title="One gradient at Gemma-3-270M's sizes, compiled for an H100",
        xlabel="tokens in a row, with one row a microbatch",
        ylabel="memory beside weights and gradient (GiB)",
    )
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=100)
