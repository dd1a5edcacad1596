"""The README's figures, taken from the tables of the benchmarks' page."""

import contextlib
import io

from benchmarks import pages
from benchmarks.harness import table

COMPILED = {
    "`value_and_grad`, 888M-parameter decoder": (
        "one-call",
        "Scanned and checkpointed",
    ),
    "`accumulate`, AdamW alone": ("many-calls", "AdamW"),
    "`train_step` over `accumulate`, the same decoder": (
        "many-calls",
        "`train_step`, scanned and checkpointed",
    ),
}


def markdown(page):
    def row(block, name):
        for cells in pages.read(page, block):
            if name in cells.values():
                return cells
        raise LookupError(f"{page} has no row {name!r} in {block}: measure it first.")

    def compiled(section, name):
        for target in ("h100", "v5p"):
            cells = row(f"{target}-{section}", name)
            saving, share = cells["optax / jaccum"], cells["jaccum / optax"]
            more = f"{1 / float(saving[:-1]):.2f}x more"
            yield f"{saving} fewer" if float(saving[:-1]) >= 1 else more
            ours = cells["Temporaries: jaccum"]
            yield "Under 0.01 GiB" if ours == "0.00 GiB" else share

    def speed(block, name, peer):
        return f"{row(block, name)['Speed-up']} the speed of {peer}"

    pooled = row("encoder", "`jaccum.microbatch`")
    timed = {
        "`value_and_grad`, 5M-parameter transformer": speed(
            "microbatch", "Transformer", "`optax.microbatch`"
        ),
        "`accumulate`, AdamW alone": speed("optimizer", "AdamW", "`MultiSteps`"),
        "`sparse=` with Adagrad, a table of 1M rows": speed(
            "sparse", "Adagrad, one call", "dense optax"
        ),
        "`microbatch`, a contrastive loss in 16 microbatches": (
            pooled["Over the unsplit batch's"] + " the unsplit batch's temporaries"
        ),
        "`skip_empty`, a batch that is half padding": (
            row("padding", "Half")["Time"] + " the time"
        ),
    }
    costs = ["H100 bytes moved", "H100 temporaries", "v5p cycles", "v5p temporaries"]
    with contextlib.redirect_stdout(io.StringIO()) as text:
        table(
            ["Against optax: compiled, not timed", *costs],
            ([name, *compiled(*where)] for name, where in COMPILED.items()),
        )
        table(["Measured on a CPU", "Result"], timed.items())
    return text.getvalue()
