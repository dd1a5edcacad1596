"""The README's figures, taken from the benchmarks' page and a GPU's results."""

from benchmarks import harness, pages
from benchmarks.gpu.tables import speed_up

CHECKPOINTED = "Scanned and checkpointed"
WINDOW = "`train_step`, scanned and checkpointed"


def _on_a_gpu(results):
    for what, table, row in [
        ("`value_and_grad`, scanned and checkpointed layers", "one-call", CHECKPOINTED),
        ("The same, 4 unrolled layers", "one-call", "Unrolled"),
        ("`train_step` over `accumulate`, scanned layers", "many-calls", WINDOW),
        ("Skipping padding: maths problems padded to 512 tokens", "trim", "GSM8K"),
        ("Three quarters of each row is a prompt", "tiles", "A quarter count"),
    ]:
        found = results["tables"].get(table, {}).get(row, {})
        if over_optax := speed_up(found, "optax"):
            yield what, over_optax, speed_up(found, "unsplit") or "-"


def markdown(page, results=None):
    def row(block, name):
        for cells in pages.read(page, block):
            if name in cells.values():
                return cells
        raise LookupError(f"{page} has no row {name!r} in {block}: measure it first.")

    def compiled(what, section, name):
        cells = row(f"h100-{section}", name)
        share = 1 / float(cells["optax / jaccum"].removesuffix("x"))
        return what, cells["jaccum / optax"], harness.times(share)

    trim = row("trim", "Speed-up over optax")
    tiles = row("tiles", "A quarter count")
    timed = {
        "Skipping padding: maths problems padded to 512 tokens": trim["GSM8K"],
        "Skipping padding: instructions padded to 1,024": trim["Instructions"],
        "Three quarters of each row is a prompt": tiles["Speed-up over optax"],
        "A transformer with nothing to skip": row("microbatch", "Transformer")[
            "Speed-up"
        ],
        "AdamW alone, once in 8 calls": row("optimizer", "AdamW")["Speed-up"],
    }
    gemma = row("h100-tiles", "Gemma-3-270M's")
    costs = [
        (
            "Gemma-3-270M's sizes, on 4,096 tokens",
            gemma["Memory / optax's"],
            gemma["Bytes / optax's"],
        ),
        compiled(
            "888M parameters, scanned and checkpointed layers", "one-call", CHECKPOINTED
        ),
        compiled("The same without checkpoints", "one-call", "Scanned"),
        compiled("4 of those layers, unrolled", "one-call", "Unrolled"),
    ]
    about = "A language model's gradient, compiled for an H100 and not timed"
    tables = [
        (["Small models, timed on a CPU", "Speed over optax's"], timed.items()),
        ([about, "Working memory over optax's", "Memory traffic over optax's"], costs),
    ]
    if results and (rows := list(_on_a_gpu(results))):
        about = f"A decoder, timed on an {results['device']}"
        tables[0] = [about, "Speed over optax's", "Over the unsplit batch's"], rows
    return "\n".join(harness.markdown(*table) for table in tables)
