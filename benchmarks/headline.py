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
        ("`trim`, GSM8K padded to 512 tokens", "trim", "GSM8K"),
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
    timed = {
        "`trim`, GSM8K's lengths padded to 512, one small layer": trim["GSM8K"],
        "`trim`, instructions padded to 1,024, the same": trim["Instructions"],
        "`value_and_grad`, no padding, 5M parameters": row("microbatch", "Transformer")[
            "Speed-up"
        ],
        "`accumulate`, AdamW's update alone": row("optimizer", "AdamW")["Speed-up"],
    }
    costs = [
        compiled("Scanned, checkpointed layers", "one-call", CHECKPOINTED),
        compiled("Scanned layers", "one-call", "Scanned"),
        compiled("4 unrolled layers", "one-call", "Unrolled"),
    ]
    about = "A decoder's gradient, compiled for an H100 and not timed"
    tables = [
        (["Timed on a CPU", "Speed over optax's"], timed.items()),
        ([about, "Temporaries over optax's", "Bytes moved over optax's"], costs),
    ]
    if results and (rows := list(_on_a_gpu(results))):
        about = f"A decoder, timed on an {results['device']}"
        tables[0] = [about, "Speed over optax's", "Over the unsplit batch's"], rows
    return "\n".join(harness.markdown(*table) for table in tables)
