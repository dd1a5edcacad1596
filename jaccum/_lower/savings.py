"""Naming a lost saving: what is held for the whole batch, and why."""

import collections
from collections.abc import Iterator

from jaccum._base import warn
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation
from jaccum._lower.reading import Reading
from jaccum._partition import draws, graph
from jaccum._partition.graph import COPY, Node, Value
from jaccum._partition.partition import Kind
from jaccum._partition.stages import activations

_LEAST = 16 * 2**20
_ROWWISE = (
    "If that code treats each row by itself, put it inside `with jaccum.rowwise():`. "
    'If each microbatch may have its own result, pass {option}="mean".'
)
_STATISTIC = 'To accept a statistic of each microbatch, pass {option}="mean".'
_KEYS = (
    "Its generator cannot draw a part of the numbers. Use JAX's default one, or name "
    "the key in `key_argnums`, so that each microbatch draws its own."
)
_RECORDS = (
    "If that is an FP8 layer, mark its scaling state in `keep_max`. Otherwise clip in "
    'the optimizer, or accept a maximum of each microbatch with {option}="mean".'
)
_Cause = tuple[tuple[Equation, ...], str]


def warn_of_losses(reading: Reading) -> None:
    stages, call = reading.stages, reading.call
    held: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for (path, remedy), size in _held(reading):
        held[jaxprs.location(*path), jaxprs.name(path[-1]), remedy] += size
    by_stage: collections.Counter[object] = collections.Counter()
    for node, stage in stages.looped.items():
        by_stage[stage] += activations([node]) * any(
            x.fact.trained for x in node.inputs
        )
    rows = call.settings.microbatch_size or call.num_rows
    share = rows * call.replicas.count(call.replicas.mapped) / call.num_rows
    if held.total() > max(_LEAST, 4 * share * max([*by_stage.values(), held.total()])):
        (location, name, remedy), _ = held.most_common(1)[0]
        option = "reduction" if call.settings.has_loss else "out_reduction"
        warn.warn(
            f"About {held.total() / 2**20:,.0f} MiB are held for the whole batch, "
            f"because of `{name}` at {location}. The result is exact, but microbatches "
            f"save less memory than they could. {remedy.format(option=option)}"
        )


def _held(reading: Reading) -> Iterator[tuple[_Cause, int]]:
    partition, stages = reading.partition, reading.stages
    causes: dict[Value, _Cause] = {}
    unclaimed = {x for xs in stages.exports.values() for x in xs if x.fact.rows}
    unclaimed -= {*partition.outputs}
    of_stage: dict[object, _Cause] = {}
    for node, kind in partition.kinds.items():
        cause = _cause(reading, node) or next(
            (causes[x] for x in node.inputs[::-1] if x in causes), None
        )
        if kind is Kind.BY_ROW:
            yield from (
                ((x.path, _KEYS), x.outputs[0].nbytes) for x in _whole_draws(node)
            )
        if node in stages.looped:
            cause = of_stage.setdefault(stages.looped[node], cause) if cause else None
            continue
        if cause is None:
            continue
        causes.update(dict.fromkeys(node.outputs, cause))
        yield from ((cause, x.nbytes) for x in unclaimed.intersection(node.inputs))
        unclaimed.difference_update(node.inputs)
        if node.name != COPY and (
            node in partition.mixed_at or any(x.fact.trained for x in node.inputs)
        ):
            is_like_parameter = kind is Kind.WHOLE and not _grows(node, partition.total)
            yield cause, 0 if is_like_parameter else activations([node])
    for node, stage in stages.looped.items():
        earlier = [
            x for x in unclaimed.intersection(node.inputs) if stages.of(x) != stage
        ]
        yield from ((of_stage[stage], x.nbytes) for x in earlier if stage in of_stage)
        unclaimed.difference_update(earlier)


def _grows(node: Node, total: int) -> bool:
    """Whether it may grow with the batch."""
    return any(n % total == 0 for x in (*node.inputs, *node.outputs) for n in x.shape)


def _cause(reading: Reading, node: Node) -> _Cause | None:
    partition = reading.partition
    if node.name == COPY and node.inputs[0].fact.summed:
        return partition.makers[node.inputs[0]].path, _STATISTIC
    if (path := partition.mixed_at.get(node)) is None:
        return None
    name = jaxprs.name(path[-1])
    if name == "reduce_max" and any(map(jaxprs.has_rule, path)):
        return path, _RECORDS
    return path, _KEYS if name.startswith(("random_", "rng_")) else _ROWWISE


def _whole_draws(node: Node) -> Iterator[Node]:
    """The draws inside a loop that make all rows' numbers, to keep a few."""
    for x in graph.walk([node]):
        if x.name == "random_bits" and x.outputs[0].fact.rows:
            key = x.inputs[0].fact
            if not (key.rows or key.keyed or draws.is_counted(x, x.outputs[0].shape)):
                yield x
