"""The ways to combine values. Nothing else adds, divides or joins replicas.

Gradients, losses, metrics and state all go through a rule, so a new kind of leaf is a
new rule here, and no new branch in a front end. `row_rules` has those for sparse rows.
"""

import dataclasses
import enum
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaccum._base import arrays, mapped
from jaccum._base.arrays import along_rows, at_least_float32, promote
from jaccum._base.public import PublicEnum
from jaccum._base.types import Axes, Shaped, Tree

_Value = TypeVar("_Value")
_Total = TypeVar("_Total")


class ReduceOp(str, enum.Enum, metaclass=PublicEnum):  # noqa: UP042 - fixed bases.
    """A sum or a weighted mean.

    Every `reduction=` takes a member, or its name as a string in any case.

    Examples:
        >>> jaccum.ReduceOp("Mean") is jaccum.ReduceOp.MEAN
        True
    """

    SUM = "sum"
    MEAN = "mean"

    @classmethod
    def _missing_(cls, value: object) -> "ReduceOp":
        for member in cls:
            if isinstance(value, str) and value.lower() == member.value:
                return member
        raise ValueError(
            f"reduction={value!r} is not a reduction. Pass 'mean' or 'sum', or a "
            "member of `jaccum.ReduceOp`."
        )


@jax.custom_jvp
def _product(x: Array, weight: Array) -> Array:
    return weight * jnp.where(weight == 0, 0, x)


@_product.defjvp
def _product_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, weight), (dx, dweight) = primals, tangents
    # At weight 0 a finite `x` still is the derivative with respect to the weight.
    slope = jnp.where((weight == 0) & ~jnp.isfinite(x), 0, x)
    return _product(x, weight), weight * jnp.where(weight == 0, 0, dx) + dweight * slope


@jax.jit(inline=True)  # Traced once for each shape, and not for each leaf.
def weigh(x: Array, weight: Array) -> Array:
    """`weight * x` in at least float32. At weight 0 it is zero, even for NaN."""
    wide = at_least_float32(x.dtype)
    if arrays.unreduced(x):  # It cannot be selected from, only scaled.
        x = lax.cond(weight == 0, lambda x: arrays.full_like(x, 0), lambda x: x, x)
        if weight.dtype == jnp.bool_:
            return x.astype(wide)
        return x.astype(wide) * arrays.reduced_like(weight.astype(wide), x)
    return _product(x.astype(wide), along_rows(weight.astype(wide), x))


def divide(total: Array, weight: Array) -> Array:
    """Divides a sum by its weight. One of weight 0 is zero, and stays so."""
    wide = promote(at_least_float32(total.dtype), weight.dtype)
    divisor = along_rows(jnp.where(weight == 0, 1, weight), total)
    return (total.astype(wide) / divisor.astype(wide)).astype(total.dtype)


def fill(tree: Tree, when: Array, value: float) -> Tree:
    """Overwrites by selecting, because multiplying by zero would keep a NaN."""
    return jax.tree.map(
        lambda x: jnp.where(along_rows(when, x), x.dtype.type(value), x), tree
    )


class Rule(Generic[_Value, _Total]):
    """How values combine: over microbatches first, and then over replicas."""

    def start(self, like: _Value) -> _Total:
        """The total of no values, for values that are typed as `like`."""
        raise NotImplementedError

    def add(
        self, total: _Total, x: _Value, weight: Array | None, index: Array
    ) -> _Total:
        """Adds value number `index`. A weight of `None` is 1, and costs nothing."""
        raise NotImplementedError

    def join(self, total: _Total, axes: Axes) -> _Total:
        """Combines the replicas' totals."""
        return total

    def finish(self, total: _Total, weight: Array) -> _Value:
        """Turns a total into the result, given the weight of all that is in it."""
        return cast(_Value, total)

    def credit(self, cotangent: Array, total: _Total, index: Array) -> Array:
        """The part of a total's cotangent that goes to value number `index`."""
        return cotangent


@dataclasses.dataclass(frozen=True)
class Sum(Rule[Array, Array]):
    """A weighted sum, in `dtype` or else in that of the values."""

    dtype: DTypeLike | None = None

    def start(self, like: Shaped) -> Array:
        return arrays.full_like(like, 0, self.dtype)

    def add(
        self, total: Array, x: Array, weight: Array | None, index: Array | None = None
    ) -> Array:
        exact = not jnp.issubdtype(total.dtype, jnp.inexact)
        wide = total.dtype if exact else at_least_float32(total.dtype)
        x = arrays.shard_like(jnp.astype(x, wide), total)
        x = x if weight is None else weigh(x, weight)
        return (total.astype(wide) + x).astype(total.dtype)

    def join(self, total: Array, axes: Axes) -> Array:
        return mapped.psum(total, axes)

    def pool(self, totals: Tree) -> Tree:
        """Like `join`, for totals that are stacked along axis 0."""
        return jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), totals)

    def clear(self, total: Tree, when: Array) -> Tree:
        return fill(total, when, 0)


class Mean(Sum):
    """A weighted mean."""

    def finish(self, total: Array, weight: Array) -> Array:
        return divide(total, weight)


def of_reduction(reduction: ReduceOp, dtype: DTypeLike | None = None) -> Sum:
    return Mean(dtype) if reduction is ReduceOp.MEAN else Sum(dtype)


class Best(NamedTuple):
    """An extreme, and for its derivative the number of the value that it came from."""

    value: Array
    source: Array


@dataclasses.dataclass(frozen=True)
class Extreme(Rule[Array, Best]):
    """The element-wise maximum or minimum. A NaN wins, unless its weight is 0."""

    largest: bool
    dtype: DTypeLike | None = None

    def _worst(self, dtype: DTypeLike) -> float:
        if dtype == jnp.bool_:
            return not self.largest
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.iinfo(dtype).min if self.largest else jnp.iinfo(dtype).max
        return -jnp.inf if self.largest else jnp.inf

    def start(self, like: Shaped) -> Best:
        dtype = self.dtype or like.dtype
        if jnp.issubdtype(dtype, jnp.inexact):  # Most 8-bit floats have no infinity.
            dtype = at_least_float32(dtype)
        value = arrays.full_like(like, self._worst(dtype), dtype)
        return Best(value, arrays.full_like(like, -1, jnp.int32))

    def wins(self, x: Array, best: Array, weight: Array | None) -> Array:
        beats = (x > best if self.largest else x < best) | (x != x)
        return beats if weight is None else beats & (weight != 0)

    def add(self, total: Best, x: Array, weight: Array | None, index: Array) -> Best:
        x = arrays.shard_like(x.astype(total.value.dtype), total.value)
        wins = self.wins(x, total.value, weight)
        return Best(
            jnp.where(wins, x, total.value), jnp.where(wins, index, total.source)
        )

    def over(self, x: Array, axes: Axes) -> Array:
        """The replicas' extreme. Unlike `pmax`, this has a derivative."""
        every = mapped.concatenate(x[None], axes)
        return every.max(0) if self.largest else every.min(0)

    def join(self, total: Best, axes: Axes) -> Best:
        return total._replace(value=self.over(total.value, axes))

    def finish(self, total: Best, weight: Array) -> Array:
        return total.value

    def credit(self, cotangent: Array, total: Best, index: Array) -> Array:
        return jnp.where(total.source == index, cotangent, 0)


MAX, MIN = Extreme(largest=True), Extreme(largest=False)


class Largest(NamedTuple):
    """A `keep_max` leaf of a sum: the largest gradient so far, or -inf."""

    largest: Array  # A field named "value" would answer `optax.tree.get`.

    @property
    def value(self) -> Array:
        return self.largest

    @property
    def shape(self) -> tuple[int, ...]:
        return self.largest.shape

    @property
    def dtype(self) -> np.dtype:
        return self.largest.dtype


@dataclasses.dataclass(frozen=True)
class KeepMax(Rule[Array, Largest]):
    """The largest gradient of a positive weight, or zero if there was none."""

    dtype: DTypeLike | None = None

    def start(self, like: Shaped) -> Largest:
        return Largest(arrays.full_like(like, -jnp.inf, self.dtype))

    def add(
        self, total: Largest, x: Array, weight: Array | None, index: Array | None = None
    ) -> Largest:
        x = arrays.shard_like(jnp.astype(x, total.value.dtype), total.value)
        return Largest(jnp.where(MAX.wins(x, total.value, weight), x, total.value))

    def join(self, total: Largest, axes: Axes) -> Largest:
        return Largest(MAX.over(total.value, axes))

    def finish(self, total: Largest, weight: Array) -> Array:
        return jnp.where(total.value == -jnp.inf, 0, total.value)

    def pool(self, totals: Tree) -> Tree:
        return jax.tree.map(lambda x: x.max(0), totals)

    def clear(self, total: Tree, when: Array) -> Tree:
        return fill(total, when, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class Stack(Rule[Array, Array]):
    """One entry for each of `count` values. Replicas keep their own."""

    count: int

    def start(self, like: Shaped) -> Array:
        return lax.broadcast(arrays.full_like(like, 0), (self.count,))

    def add(self, total: Array, x: Array, weight: Array | None, index: Array) -> Array:
        x = arrays.shard_like(jnp.asarray(x)[None], total)
        return lax.dynamic_update_slice_in_dim(total, x, index, 0)


def join_state(rule: str | None, old: Array, new: Array, axes: Axes) -> Array:
    """One value for all replicas, of state that each has taken from `old` to `new`."""
    inexact = jnp.issubdtype(new.dtype, jnp.inexact)
    if rule is None and not inexact:
        return mapped.first(new, axes)
    wide = at_least_float32(new.dtype) if inexact else new.dtype
    if rule in ("max", "min"):
        joined = (MAX if rule == "max" else MIN).over(new.astype(wide), axes)
    elif rule == "sum":
        old = old.astype(wide)
        start = mapped.first(old, axes) if mapped.varying(old) & {*axes} else old
        joined = start + mapped.psum(new.astype(wide) - old, axes)
    else:
        joined = mapped.psum(new.astype(wide), axes) / lax.axis_size(axes)
    return joined.astype(new.dtype)
