"""Time against peak memory, drawn from a table of the benchmarks' page."""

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
