"""Replicas that the caller has mapped. Each has a batch, and a tail, of its own."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Axes, PyTree
from jaccum._call.call import Call, Inputs
from jaccum._core import rules
from jaccum._core.loss import Loss, is_loss, of_terms
from jaccum._core.rules import ReduceOp
from jaccum._loop import keys, outputs, prepare, state
from jaccum._partition.graph import Value
from jaccum._partition.proof import Proof


def are_several(call: Call) -> bool:
    return lax.axis_size(call.replicas.bound) > 1


def own_inputs(call: Call, varied: Collection[int]) -> Inputs:
    """The call's arrays as the loop will have them on this replica."""
    bound = call.replicas.bound
    inputs = prepare.vary(call.inputs, varied, bound)
    own = [keys.fold_in(x, lax.axis_index(bound)) if bound else x for x in inputs.keys]
    return inputs._replace(keys=own)


def keep_apart(x: Array, axes: Axes) -> Array:
    """Gives `x` an entry of its own, so that the replicas' sum keeps all of theirs."""
    if not axes:
        return x
    is_own = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
    return rules.fill(lax.broadcast(x, is_own.shape), ~is_own, 0)


def take_own(x: Array, axes: Axes) -> Array:
    return x[lax.axis_index(axes)] if axes else x


def vary_like(x: Array, like: ShapedArray) -> Array:
    """Types `x` as `like`, which may be the same on all replicas."""
    extra = tuple(sorted(mapped.varying(x) - mapped.varying(like), key=str))
    return mapped.vary(mapped.first(x, extra) if extra else x, mapped.varying(like))


def join_state(call: Call, old: list[Array], new: PyTree) -> PyTree:
    given = outputs.state_arrays(call.state, new)
    chosen = state.rules_of(call, list(map(jax.typeof, given)))
    parts = zip(chosen, old, given, strict=True)
    return call.state_tree([rules.join_state(*x, call.replicas.bound) for x in parts])


def _is_averaged(like: object) -> bool:
    """Whether it comes from the batch, and has no entry for each row."""
    if not isinstance(like, Value) or like.fact.rows or Proof.growing(like):
        return False
    return like.fact.averaged or bool(like.fact.met) or like.fact.degree != 0


def averaged(likes: PyTree) -> list[Value]:
    return list(filter(_is_averaged, jax.tree.leaves(likes, is_loss)))


def join(tree: PyTree, axes: Axes, reduction: ReduceOp, likes: PyTree = None) -> PyTree:
    """Combines a `Loss` by its weights, and all else but rows as the loss.

    `likes` has the `Value` of each leaf, where those are known.
    """
    leaves, structure = jax.tree.flatten(tree, is_loss)
    known = jax.tree.leaves(likes, is_loss) or [None] * len(leaves)

    def combine(x: object, like: object) -> object:
        if isinstance(x, Loss):
            return of_terms([_join_term(term, axes) for term in x.terms])
        if not (checks.is_array(x) and checks.is_numeric(x)):
            return x
        x = jnp.asarray(x)
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        has_rows = Proof.growing(like) if isinstance(like, Value) else x.ndim
        if has_rows or not (is_float or _is_averaged(like)):
            return x
        total = mapped.psum(x.astype(arrays.at_least_float32(x.dtype)), axes)
        total = total if reduction is ReduceOp.SUM else total / lax.axis_size(axes)
        return total.astype(x.dtype) if is_float else total

    return structure.unflatten(map(combine, leaves, known))


def _join_term(term: Loss, axes: Axes) -> Loss:
    value = jnp.asarray(term.value)
    weight = jnp.astype(term.weight, arrays.at_least_float32(value.dtype))
    rule, total = rules.of_reduction(term.reduction), mapped.psum(weight, axes)
    own = rules.weigh(value, weight) if term.reduction is ReduceOp.MEAN else value
    joined = rule.finish(mapped.psum(own.astype(weight.dtype), axes), total)
    return Loss(joined.astype(value.dtype), total, term.reduction)
