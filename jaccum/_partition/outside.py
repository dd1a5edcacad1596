"""Arguments beside the batch whose rows a program only reduces, as a baseline does."""

from collections.abc import Collection, Iterator

from jaccum._partition.graph import Graph, Value


def only_reduced(program: Graph, others: Collection[int], total: int) -> Iterator[int]:
    """Those of the `others` inputs that have `total` rows, but never meet the batch's.

    Where one does, its use shows whether it has rows, or is a table of that length.
    """
    apart = {program.inputs[i] for i in others}
    sources = {x: {x} for x in apart if x.shape[:1] == (total,)}
    used: set[Value] = set()
    mixed: set[Value] = set()
    for node in program.nodes:
        given = set[Value]().union(*(sources.get(x, ()) for x in node.inputs))
        used |= given
        if not all(x in apart or x.constant is not None for x in node.inputs):
            mixed |= given
            continue
        apart.update(node.outputs)
        sources |= {x: given for x in node.outputs if total in x.shape}
    return (i for i in others if program.inputs[i] in used - mixed)
