"""Combining the loss and `aux` over microbatches and replicas."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import checks, mapped
from jaccum._base.arrays import at_least_float32
from jaccum._core import sums as _sums
from jaccum._core.loss import Loss, is_loss
from jaccum._core.rules import ReduceOp

_RULES = ("mean", "sum", "max", "concat")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """One leaf of `fun`'s result: a microbatch's, or a running total."""

    value: Any
    weight: Any
    rule: str = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    is_loss: bool = dataclasses.field(metadata=_STATIC)


def is_output(x: Any) -> bool:
    return isinstance(x, Output)


def _map(fun: Any, *trees: Any) -> Any:
    return jax.tree.map(fun, *trees, is_leaf=is_output)


def check_rules(aux_reduction: Any, has_aux: bool) -> None:
    for path, rule in jax.tree.leaves_with_path(aux_reduction):
        if not isinstance(rule, str) or rule.lower() not in _RULES:
            raise ValueError(
                f"{checks.leaf_name('aux_reduction', path)} is {rule!r}. Pass one of "
                f"{_RULES}."
            )
        if not has_aux:
            raise ValueError(
                "`aux_reduction` has no `aux` to act on. Set `has_aux=True`."
            )


def of_loss(
    loss: Any, reduction: ReduceOp, rows: int, name: str = "The loss"
) -> Output:
    value, weight = (loss.value, loss.weight) if is_loss(loss) else (loss, rows)
    if not checks.is_numeric(value) or jnp.ndim(value) or jnp.ndim(weight):
        raise TypeError(
            f"{name} is {checks.describe(value)}, but must be a scalar or a `Loss` of "
            "scalars. Reduce per-example losses with `jaccum.reduce_loss`, and set "
            "`has_aux=True` if `fun` returns more than its loss."
        )
    value = jnp.asarray(value)
    wide = at_least_float32(value.dtype)
    weight = jnp.astype(weight, wide)
    # Dropping a microbatch of negative weight would give a silently partial result.
    weight = jnp.where(weight >= 0, weight, jnp.nan) if is_loss(loss) else weight
    rule = (loss.reduction if is_loss(loss) else reduction).value
    return _output(value, weight, rule, is_loss(loss))


def _output(value: Array, weight: Array, rule: str, is_loss: bool = False) -> Output:
    dtype = value.dtype
    if rule == "mean" or (rule == "sum" and jnp.issubdtype(dtype, jnp.inexact)):
        value = value.astype(at_least_float32(dtype))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else value.dtype
    elif rule == "sum":
        dtype = jnp.sum(value).dtype  # Booleans and narrow integers widen.
        value = value.astype(dtype)
    return Output(value, weight, rule, dtype, is_loss)


def of_aux(aux: Any, rules: Any, loss: Output, rows: int) -> Any:
    """Gives every leaf of `aux` its rule."""
    leaves, structure = jax.tree.flatten(aux, is_loss)
    names = checks.leaf_names("aux", aux, is_loss)
    rules = checks.broadcast_prefix("aux_reduction", rules, "aux", aux, is_loss)

    def classify(name: str, leaf: Any, rule: str | None) -> Output:
        if is_loss(leaf):
            return of_loss(leaf, leaf.reduction, rows, name)
        if not (checks.is_array(leaf) or checks.is_numeric(leaf)):
            raise TypeError(
                f"{name} is {checks.describe(leaf)}, which no `aux_reduction` can "
                "combine. Return only arrays and `Loss`es in `aux`."
            )
        leaf = jnp.asarray(leaf)
        if rule is None and (leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise ValueError(
                f"{name} is {checks.describe(leaf)}, and only float scalars and "
                "`Loss`es combine by themselves. Give it a rule in `aux_reduction`: "
                f"one of {_RULES}."
            )
        rule = (rule or loss.rule).lower()
        if rule == "concat" and leaf.shape[:1] != (rows,):
            raise ValueError(
                f"{name} has shape {leaf.shape}, but 'concat' needs one entry for each "
                f"of the microbatch's {rows} rows along axis 0. Give it another rule "
                "in `aux_reduction`."
            )
        return _output(leaf, loss.weight, rule)

    return structure.unflatten(map(classify, names, leaves, rules))


def rows_to_concat(outputs: Any) -> list[Array]:
    return [x.value for x in jax.tree.leaves(outputs, is_output) if x.rule == "concat"]


def empty(outputs: Any) -> Any:
    """The totals before the first microbatch, from the types of its outputs."""

    def start(x: Output) -> Output:
        if x.rule == "concat":
            value = None
        elif x.rule == "mean":
            value = mapped.vary(jnp.zeros_like(x.value), mapped.varying(x.weight))
        elif x.rule == "sum" or x.dtype == jnp.bool_:
            value = jnp.zeros_like(x.value)
        elif jnp.issubdtype(x.dtype, jnp.floating):
            value = jnp.full_like(x.value, -jnp.inf)
        else:
            value = jnp.full_like(x.value, jnp.iinfo(x.dtype).min)
        return dataclasses.replace(x, value=value, weight=jnp.zeros_like(x.weight))

    return _map(start, outputs)


def add(totals: Any, outputs: Any) -> Any:
    def add_leaf(total: Output, x: Output) -> Output:
        if x.rule == "concat":
            return total
        if x.rule == "mean":
            value = _sums.add(total.value, x.value, x.weight)
        else:
            value = (jnp.maximum if x.rule == "max" else jnp.add)(total.value, x.value)
        return dataclasses.replace(total, value=value, weight=total.weight + x.weight)

    return _map(add_leaf, totals, outputs)


def over_replicas(totals: Any, axes: mapped.Axes) -> Any:
    def reduce_leaf(x: Output) -> Output:
        if x.rule == "max":
            value = lax.pmax(lax.stop_gradient(x.value), axes)
        else:
            value = mapped.psum(x.value, axes)
        return dataclasses.replace(x, value=value, weight=mapped.psum(x.weight, axes))

    return _map(reduce_leaf, totals) if axes else totals


def finish(totals: Any, concatenated: list[Array]) -> Any:
    """Gives the totals the form that `fun` returned."""
    rows = iter(concatenated)

    def finish_leaf(x: Output) -> Any:
        if x.rule == "concat":
            return next(rows)
        value = (
            _sums.finish(x.value, x.weight, ReduceOp.MEAN)
            if x.rule == "mean"
            else x.value
        )
        value = value.astype(x.dtype)
        return Loss(value, x.weight, x.rule) if x.is_loss else value

    return _map(finish_leaf, totals)
