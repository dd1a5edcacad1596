"""Why microbatches have not given the whole batch's result, and what to do about it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from jaccum._call.call import Call
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._loop import outputs, parameters
from jaccum._lower import advice, traces
from jaccum._lower.cut import Cut
from jaccum._partition import graph, proof
from jaccum._partition.graph import Node, Value

_AUTO = 'Pass reduction="auto", which is exact for any loss'


def likely(
    call: Call, passes_with: Callable[..., bool], warnings: Sequence[str]
) -> str:
    """The first cause that fits.

    Args:
        call: The arguments.
        passes_with: Whether the results agree with some settings changed.
        warnings: What the call in microbatches has warned of.
    """
    settings, types = call.settings, jax.tree.map(jax.typeof, call.inputs)
    cut = advice.try_cut(call, types, {x.position for x in parameters.find(call)})
    draws = list(_draws(cut.sides)) if cut else []
    if any(x.fact.keyed for node in draws for x in node.inputs) or (
        cut is None and call.inputs.keys
    ):
        return (
            "Likely cause: each microbatch draws random numbers of its own, from a key "
            "in `key_argnums` or an NNX stream. Turn the randomness off for `check`: "
            "set dropout's rate to 0, or put the model into its evaluation mode."
        )
    if cut is None and (cause := unsplit_argument(call)):
        return cause
    if settings.trim is not None and passes_with(trim=None):
        return (
            "Likely cause: the model reads its padding, as the results agree without "
            "`trim`. Mask the padding in attention, pooling and the loss, or widen the "
            "mask of `Trim` to every position that matters, or leave `trim` out."
        )
    if settings.transform is not None:
        return (
            "Likely cause: `transform` is applied to each microbatch's gradient, and "
            "not to the batch's. Leave it out, to check the loss."
        )
    found = _in_program(call, cut, draws) if cut else None
    if not found and call.inputs.state:
        found = (
            "each microbatch reads the state that the one before it returned. Pass "
            f"carry_state=False. Or else: {_AUTO}."
        )
    if found:
        return f"Likely cause: {found}"
    remedy = "" if settings.is_auto else f"{_AUTO}. "
    return "\n".join(warnings) or (
        f"No cause was found in the program. {remedy}If this is rounding, run `fun` "
        "in a wider dtype, or raise `tolerance`."
    )


def unsplit_argument(call: Call) -> str | None:
    """Blames an argument that has as many rows as the batch, if `fun` needs them."""
    suspects = [
        x
        for i, x in call.passed.items()
        if call.num_rows in call.inputs.shared[i].shape
    ]
    if not suspects:
        return None
    try:
        types = jax.tree.map(jax.typeof, call.inputs)
        traces.trace(call, traces.with_rows(call, types, 2 * call.num_rows))
    except (TypeError, ValueError):
        return (
            f"Likely cause: {suspects[0]} has the batch's {call.num_rows} rows, but is "
            "not split. Name its argument in `batch_argnums`, and give it an axis in "
            "`batch_axes`."
        )
    return None


def _draws(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in graph.walk(nodes):
        if node.name in ("random_bits", "random_gamma") or (
            node.members and proof.draws_by_row(node)
        ):
            yield node


def _in_program(call: Call, cut: Cut, draws: Sequence[Node]) -> str | None:
    settings, regions = call.settings, [x for x in graph.walk(cut.sides) if x.members]
    loss = outputs.unpack(call, cut.trace.result(cut.outputs))[0]
    values = [x for x in jax.tree.leaves(loss) if isinstance(x, Value)]
    if not settings.is_auto:
        if lines := advice.meetings(cut, values):
            return (
                f"rows meet at {lines}. {_AUTO}. If this is a mean over a mask, "
                "`jaccum.reduce_loss(losses, mask)` is exact too, and across calls."
            )
        if by_row := [x for x in draws if any(y.fact.rows for y in x.outputs)]:
            return (
                "every microbatch draws the same random numbers at "
                f"{jaxprs.location(*by_row[0].path)}. Turn the randomness off for "
                f"`check`, and name the key in `key_argnums`. Or else: {_AUTO}."
            )
        if isinstance(loss, Value) and not advice.is_plain(loss, settings.reduction):
            for other in ReduceOp:
                if advice.is_plain(loss, other):
                    return (
                        f"the loss is a {other.value} over rows, but was taken for a "
                        f'{settings.reduction.value}. Pass reduction="{other.value}", '
                        'or reduction="auto".'
                    )
            return (
                "the loss depends on the number of rows, or on their positions, at "
                f"{advice.counts_rows(cut, loss)}. {_AUTO}."
            )
    if regions:
        lines = " or ".join(dict.fromkeys(jaxprs.location(*x.path) for x in regions))
        return (
            f"rows meet inside `jaccum.rowwise()`, at {lines}. Take what mixes rows "
            'out of it and pass reduction="auto", or accept the difference.'
        )
    return None
