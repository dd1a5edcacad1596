"""Replicas that the caller has mapped, with `pmap`, `shard_map` or `vmap`.

Their rows are one batch, unless `fun` itself names their axis. Then each has a loss of
its own, and those are weighed.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Axes, PyTree
from jaccum._call import results
from jaccum._core import rules
from jaccum._core.loss import Loss, is_loss, of_terms
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._lower.passes import Passes
from jaccum._lower.reading import Reading, Returned, first_meeting
from jaccum._partition import graph, means
from jaccum._partition.counts import REPLICA_SUMS
from jaccum._partition.graph import Value


def refuse_meetings(reading: Reading) -> None:
    if not reading.shared_axes or (path := first_meeting(reading)) is None:
        return
    option = "reduction" if reading.call.settings.has_loss else "out_reduction"
    name, location = jaxprs.name(path[-1]), jaxprs.location(*path)
    if name.startswith(("random_", "rng_")):
        raise ValueError(
            f"`{name}` at {location} cannot draw one replica's part of the random "
            "numbers. So that each draws its own, name the key in `key_argnums`, and "
            "put the draw inside `with jaccum.rowwise():`."
        )
    raise ValueError(
        f"Rows meet at {location}, in `{name}`, and under a map over "
        f"{reading.shared_axes} that may mean this replica's rows or everyone's. For "
        f'the first, pass {option}="mean". For the second, call this under plain '
        "`jit`, on a batch that is sharded. If that code treats each row by itself, "
        "put it inside `with jaccum.rowwise():`."
    )


def own_weight(passes: Passes, loss: Value | None) -> Array:
    """The count that this replica's loss last divides by, or else its rows."""
    count = loss and means.last_count(passes.reading.partition, loss)
    if count is None:
        return jnp.float32(passes.reading.call.num_rows)
    passes.make([count.total])
    total = passes.env[count.total].astype(jnp.float32).reshape(())
    of_all = passes.reading.partition.makers[count.total].name in REPLICA_SUMS
    return total / lax.axis_size(passes.reading.own_axes) if of_all else total


def is_joint(reading: Reading) -> bool:
    """Whether the loss gets rows only through collectives, and so is all replicas'."""
    nodes = list(reading.partition.kinds)
    joint = {y for x in nodes if x.name in REPLICA_SUMS for y in x.outputs}
    own, _ = graph.needed(nodes, [reading.values.total], joint)
    return bool(joint) and not any(x.total or x.has_effects for x in own)


@contextlib.contextmanager
def without_zero_count(passes: Passes, loss: Value) -> Iterator[None]:
    """Has the loss divide by 1 for a count of 0. It weighs 0, but 0/0 would be NaN."""
    partition = passes.reading.partition
    count = means.last_count(partition, loss)
    changed = {count.total} if count else set[Value]()
    for node in partition.kinds:
        if not changed.isdisjoint(node.inputs):
            changed.update(node.outputs)
    before = graph.needed(list(partition.kinds), [loss])[0]
    if not count or any(x.has_effects and changed & {*x.inputs} for x in before):
        yield  # Other replicas may read it.
        return
    passes.make([count.total])
    total = passes.env[count.total]
    passes.env[count.total] = jnp.where(total == 0, 1, total)
    yield
    passes.env = {x: y for x, y in passes.env.items() if x not in changed}
    passes.env[count.total] = total


def join(passes: Passes, returned: Returned, is_sum: bool) -> Returned:
    """Makes one result for all replicas, but for what has an axis of rows."""
    reading, values = passes.reading, passes.reading.values
    if axes := reading.shared_axes:  # Each replica may have been given another key.
        loss = jax.tree.map(
            lambda x: _mean(x, 1, axes) if mapped.varying(x) & {*axes} else x,
            returned.loss,
        )
        return returned._replace(loss=loss)
    if not (axes := reading.own_axes):
        return returned

    def combine(x: object, like: object) -> object:
        if isinstance(x, Loss):
            return of_terms([_join_term(term, axes) for term in x.terms])
        if not (isinstance(like, Value) and checks.is_numeric(x)) or _has_rows(
            passes, like
        ):
            return x
        if like.is_inexact:
            return (
                mapped.psum(x, axes)
                if is_sum
                else _mean(jnp.asarray(x), own_weight(passes, like), axes)
            )
        return mapped.first(jnp.asarray(x), axes) if lax.axis_size(axes) == 1 else x

    loss, aux = jax.tree.map(
        combine,
        (returned.loss, returned.aux),
        (values.loss, values.aux),
        is_leaf=is_loss,
    )
    return returned._replace(
        loss=loss, aux=aux, state=_join_state(reading, returned.state)
    )


def _has_rows(passes: Passes, x: Value) -> bool:
    return bool(x.fact.rows or x.hint) or x.shape[:1] == (passes.reading.call.num_rows,)


def _mean(x: Array, weight: Array | int, axes: Axes) -> Array:
    weight = jnp.astype(weight, arrays.at_least_float32(x.real.dtype))
    total, weight = mapped.psum((rules.weigh(x, weight), weight), axes)
    return rules.divide(total, weight).astype(x.dtype)


def _join_term(term: Loss, axes: Axes) -> Loss:
    value, weight = jnp.asarray(term.value), mapped.psum(jnp.float32(term.weight), axes)
    if term.reduction is ReduceOp.SUM:
        return Loss(mapped.psum(value, axes), weight, term.reduction)
    return Loss(_mean(value, term.weight, axes), weight)


def _join_state(reading: Reading, new: PyTree) -> PyTree:
    call = reading.call
    if new is None:
        return None
    given = results.state_arrays(call.state, new)
    parts = zip(call.state_rules(), reading.inputs.state, given, strict=True)
    return call.state_tree([rules.join_state(*x, reading.own_axes) for x in parts])
