"""What a cut says about a loss: where its rows meet, and what that costs."""

import math
from collections.abc import Collection, Sequence

import jax

from jaccum._base import warn
from jaccum._base.types import PyTree
from jaccum._call.call import Call, Inputs
from jaccum._core import loss
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._loop import advice
from jaccum._lower import traces
from jaccum._lower.cut import Cut, Side
from jaccum._partition import graph, proof
from jaccum._partition.graph import Node, Value

_LAYERS = (
    "conv_general_dilated",
    "dot_general",
    "ffi_call",
    "pallas_call",
    "ragged_dot_general",
)


def try_cut(call: Call, types: Inputs, trained: Collection[int] | None) -> Cut | None:
    """The cut of a batch that is not split, which is of use for advice alone."""
    try:
        return Cut(call, traces.with_rows(call, types, max(call.num_rows, 2)), trained)
    except Exception:
        return None


def run(call: Call, inputs: Inputs) -> PyTree:
    """Calls `fun` on a batch that is not split, and warns of a change that is lost."""
    result, changes = traces.run(call, inputs)
    if changes:
        types = jax.tree.map(jax.typeof, inputs)
        advice.warn_of_change(traces.trace(call, types).changed)
    return result


def is_plain(x: Value, reduction: ReduceOp) -> bool:
    """Whether it is a mean, or a sum, of what each row gives by itself."""
    degree = int(reduction is ReduceOp.SUM)
    return not (x.fact.met or x.fact.rows) and x.fact.degree == degree


def meetings(cut: Cut, values: Sequence[Value]) -> str:
    """The first few lines at which `values` become more than sums over rows.

    A division by a mask's sum counts twice: where it is summed, and where it divides.
    """
    paths = []
    for node in graph.needed(list(cut.sides), values)[0]:
        sums = [cut.meetings[x] for x in node.inputs if x.fact.averaged]
        if not node.path:  # The head goes on from it.
            paths += sums
        elif not any(x.fact.met for x in node.inputs):
            found = [x.fact.met for x in node.outputs[:1] if x.fact.met]
            paths += [*found, *sums] if found and not _is_ours(found[0]) else []
    lines = (jaxprs.location(*path) for path in paths if not _is_ours(path))
    return ", ".join(list(dict.fromkeys(lines))[:3])


def _is_ours(path: Sequence[jaxprs.Equation]) -> bool:
    """Whether it is a part of `reduce_loss`, which the loops know how to combine."""
    return any(jaxprs.comes_from(eqn, loss.__file__) for eqn in path)


def counts_rows(cut: Cut, x: Value) -> str:
    """The first line before `x` that is neither a mean nor a sum of its rows."""
    nodes = [node for node in graph.needed(list(cut.sides), [x])[0] if node.path]
    first = (node for node in nodes if any(y.fact.degree is None for y in node.outputs))
    return jaxprs.location(*next(first, nodes[-1]).path) if nodes else "its result"


def warn_unless_plain(cut: Cut, x: Value, reduction: ReduceOp, in_window: bool) -> None:
    if not is_plain(x, reduction):
        line = meetings(cut, [x]) or counts_rows(cut, x)
        warn_of_weights(
            f"is no plain {reduction.value} over rows ({line})", reduction, in_window
        )


def warn_of_weights(finding: str, reduction: ReduceOp, in_window: bool) -> None:
    parts = "calls of a window" if in_window else "replicas of `pmap` or `shard_map`"
    how = "added up" if reduction is ReduceOp.SUM else "weighted by rows"
    warn.warn(
        f'"auto" is exact within one call, but the {parts} are {how}, and the result '
        f"{finding}. For a weighted mean, return a `jaccum.Loss`, as "
        "`jaccum.reduce_loss(losses, mask)` does. Otherwise pass the whole batch in "
        "one call, under plain `jit`."
    )


def warn_of_stale_rule() -> None:
    warn.warn(
        "A custom derivative rule in `fun` closes over one of `fun`'s own values, so "
        '"auto" cannot read it, and runs the whole batch at once. Pass that value to '
        "the rule as an argument."
    )


def warn_of_cut(cut: Cut) -> None:
    """Warns if most of the model runs on the whole batch."""
    advice.warn_of_change(cut.trace.changed)
    of_data = {x for x in cut.inputs if x.fact.rows}
    products, sizes, first = [0, 0], [0, 0], None
    for node, side in cut.sides.items():
        if of_data.isdisjoint(node.inputs):
            continue
        of_data.update(node.outputs)
        is_whole, work = side is not Side.HEAD, _weights(node, of_data)
        products[is_whole] += work
        rows = (x for x in node.outputs if cut.proof.hint(x))
        sizes[is_whole] += sum(math.prod(x.shape) for x in rows)
        if is_whole and work and first is None:
            first = next(
                (cut.meetings[x] for x in node.outputs if x in cut.meetings), None
            )
    if first and (products[1] > products[0] or sizes[1] > sizes[0]):
        warn.warn(
            f"Rows meet at {jaxprs.location(*first)}, in `{jaxprs.name(first[-1])}`, "
            'so most of the model runs on the whole batch: "auto" is exact, but saves '
            "little memory. If that code treats each row by itself, or may be run on "
            "each microbatch alone, put it inside `with jaccum.rowwise():`."
        )


def _weights(node: Node, of_data: set[Value]) -> int:
    """How many weights it multiplies by: entries that do not come from the batch."""
    sizes = [
        math.prod(x.shape) for x in node.inputs if x not in of_data and x.shape[1:]
    ]
    names = (jaxprs.name(eqn) for eqn in proof.equations(node)) if sizes else ()
    return sum(sizes) if any(name in _LAYERS for name in names) else 0
