"""Losses that know their weight and their reduction."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaccum._base import checks, mapped
from jaccum._base.arrays import along_rows, at_least_float32
from jaccum._base.public import Public
from jaccum._base.types import AxisName
from jaccum._core import rules
from jaccum._core.rules import ReduceOp


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Loss(metaclass=Public):
    """A reduced loss, with what it takes to combine it with another microbatch's.

    Multiplying or dividing by a scalar keeps the weight. So does adding a scalar to a
    mean, which makes a penalty count once however the batch is split. Adding a scalar
    to a sum is a `TypeError`.

    Adding two losses gives a `Loss` of several terms, each with its own weight and
    reduction. Its `value` is their total, and it has no `weight` or `reduction`.

    Attributes:
        value: The scalar loss.
        weight: The total weight of the rows or tokens behind it.
        reduction: Whether `value` is a mean or a sum. It is static.

    Examples:
        >>> loss = 2 * jaccum.reduce_loss(jnp.array([1.0, 3.0])) + 0.5
        >>> float(loss.value), float(loss.weight)
        (4.5, 2.0)
        >>> both = loss + jaccum.reduce_loss(jnp.ones(3))
        >>> float(both.value), [float(term.weight) for term in both.terms]
        (5.5, [2.0, 3.0])
    """

    value: Array
    weight: Array
    reduction: ReduceOp

    # With `__jax_array__`, JAX's operators would take the value and drop the weight.
    _advice = "for its array, write `loss.value`"

    def __init__(
        self, value: ArrayLike, weight: ArrayLike, reduction: ReduceOp | str = "mean"
    ) -> None:
        vars(self).update(value=value, weight=weight, reduction=ReduceOp(reduction))

    @property
    def terms(self) -> tuple["Loss", ...]:
        """The losses that were added to make this one, or else itself alone."""
        return (self,)

    def tree_flatten_with_keys(
        self,
    ) -> tuple[Sequence[tuple[Hashable, object]], ReduceOp | None]:
        fields = [(GetAttrKey(k), getattr(self, k)) for k in ("value", "weight")]
        return fields, self.reduction

    @classmethod
    def tree_unflatten(cls, reduction: ReduceOp, leaves: Sequence[Any]) -> "Loss":
        return cls(leaves[0], leaves[1], reduction)

    def _map(self, fun: Callable[[Array], ArrayLike]) -> "Loss":
        return of_terms([Loss(fun(x.value), x.weight, x.reduction) for x in self.terms])

    def __mul__(self, factor: ArrayLike) -> "Loss":
        return self._map(lambda value: value * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Loss":
        return self._map(lambda value: value / _scalar(divisor))

    def __neg__(self) -> "Loss":
        return self * -1

    def __add__(self, other: "Loss | ArrayLike") -> "Loss":
        if isinstance(other, Loss):
            return of_terms([*self.terms, *other.terms])
        if type(other) is int and other == 0:  # Where `sum` starts.
            return self
        scalar, terms = _scalar(other), list(self.terms)
        for i, term in enumerate(terms):
            if term.reduction is ReduceOp.MEAN:
                terms[i] = Loss(term.value + scalar, term.weight)
                return of_terms(terms)
        raise TypeError(
            "A scalar added to a summed `Loss` would count once per microbatch. Use "
            "reduction='mean', or add `jaccum.Loss(penalty, 1)`, which counts once."
        )

    __radd__ = __add__

    def __sub__(self, other: "Loss | ArrayLike") -> "Loss":
        return self + -(other if isinstance(other, Loss) else _scalar(other))

    def __rsub__(self, other: ArrayLike) -> "Loss":
        return -self + other

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> float:
        return round(float(self), ndigits)

    def __lt__(self, other: "Loss | ArrayLike") -> Array:
        return jnp.less(self.value, _value_of(other))

    def __le__(self, other: "Loss | ArrayLike") -> Array:
        return jnp.less_equal(self.value, _value_of(other))

    def __gt__(self, other: "Loss | ArrayLike") -> Array:
        return jnp.greater(self.value, _value_of(other))

    def __ge__(self, other: "Loss | ArrayLike") -> Array:
        return jnp.greater_equal(self.value, _value_of(other))

    def __array_ufunc__(
        self,
        ufunc: np.ufunc,
        method: str,
        *inputs: "Loss | ArrayLike",
        **options: object,
    ) -> object:
        """Keeps the weight where a NumPy scalar comes first, and answers tests."""
        if method == "__call__" and not options:
            if name := _OPERATORS.get(ufunc):
                first, second = inputs
                side, other = ("", second) if first is self else ("r", first)
                if operation := getattr(self, f"__{side}{name}__", None):
                    return operation(other)
            elif ufunc in (np.equal, np.not_equal):  # As for any other object.
                return (inputs[0] is inputs[1]) == (ufunc is np.equal)
            elif all(types.endswith("?") or "O" in types for types in ufunc.types):
                return ufunc(*map(_value_of, inputs))
        raise TypeError(
            f"`numpy.{ufunc.__name__}` would drop the weight of a `Loss`. Pass "
            "`loss.value`."
        )


_OPERATORS = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "truediv",
}


def _value_of(x: "Loss | ArrayLike") -> ArrayLike:
    return x.value if isinstance(x, Loss) else x


def refuse_terms(count: int, name: str) -> NoReturn:
    raise ValueError(
        f"This `Loss` has {count} terms, and so no single `{name}`. Accumulating "
        "across calls needs one. Use one call instead: pass the whole batch to "
        "`jaccum.value_and_grad`, or to `train_step` without `accumulate`. "
        f"`loss.terms` gives each term's own `{name}`."
    )


def _no_single(name: str) -> property:
    return property(lambda self: refuse_terms(len(self.terms), name))


@jax.tree_util.register_pytree_with_keys_class
class LossSum(Loss):
    """A `Loss` of several terms."""

    weight = _no_single("weight")  # pyright: ignore[reportAssignmentType] - raises
    reduction = _no_single("reduction")  # pyright: ignore[reportAssignmentType] - raises

    def __init__(self, terms: Sequence[Loss]) -> None:
        vars(self)["terms"] = tuple(terms)

    @property
    def terms(self) -> tuple[Loss, ...]:
        return vars(self)["terms"]

    @property
    def value(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride] - frozen
        return functools.reduce(operator.add, (term.value for term in self.terms))

    def tree_flatten_with_keys(
        self,
    ) -> tuple[Sequence[tuple[Hashable, object]], None]:
        return [(GetAttrKey("terms"), self.terms)], None

    @classmethod
    def tree_unflatten(cls, reduction: ReduceOp, leaves: Sequence[Any]) -> Loss:
        return cls(leaves[0])

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


def of_terms(terms: Sequence[Loss]) -> Loss:
    return terms[0] if len(terms) == 1 else LossSum(terms)


def _scalar(x: object) -> Array | float:
    if not checks.is_numeric(x) or np.ndim(x):
        raise TypeError(
            f"This combines a `Loss` with scalars only, and got one that is "
            f"{checks.describe(x)}. Apply per-example terms before `reduce_loss`. For "
            "a product of two losses, take both from `jaccum.microbatch`."
        )
    return x


def is_weightless(weight: Array, reduction: str) -> Array:
    """Whether a term has nothing in it. A sum whose weights cancel weighs -0.0."""
    return (weight == 0) & ~(jnp.signbit(weight) & (reduction == "sum"))


def is_loss(x: object) -> TypeGuard[Loss]:
    return isinstance(x, Loss)


def reduce_loss(
    per_example: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    reduction: ReduceOp | str = "mean",
) -> Loss:
    """Reduces per-example or per-token losses, and remembers their total weight.

    Args:
        per_example: Losses of any shape.
        weights: A mask or non-negative weights; 1 by default. Their axes line up with
            the leading axes of `per_example`, so there may be one weight for each row.
            A loss of weight 0 is left out of the value, even if it is NaN.
        reduction: `"mean"` gives `sum(w * l) / sum(w)`, or 0 with a zero gradient if
            the weights are all 0. `"sum"` gives `sum(w * l)`.

    Returns:
        A `Loss` in at least float32, whose `weight` is `sum(w)`.

    Examples:
        >>> loss = jaccum.reduce_loss(jnp.array([1.0, 3.0, 9.0]), jnp.array([1, 1, 0]))
        >>> float(loss.value), float(loss.weight)
        (2.0, 2.0)
    """
    reduction = ReduceOp(reduction)
    losses = jnp.asarray(per_example)
    losses = losses.astype(at_least_float32(losses.dtype))
    weights = _spread(1 if weights is None else weights, losses)
    total, weight = jnp.sum(rules.weigh(losses, weights)), jnp.sum(weights)
    if reduction is ReduceOp.SUM:  # Signed weights that cancel are not an empty mask.
        weight = jnp.where((weight == 0) & jnp.any(weights != 0), -0.0, weight)
    return Loss(rules.of_reduction(reduction).finish(total, weight), weight, reduction)


def _spread(weights: ArrayLike, losses: Array) -> Array:
    """Gives every loss its weight."""
    if checks.is_numeric(weights) and checks.on_host(weights):
        host = np.asarray(weights, np.float64)
        if not np.all(np.isfinite(host) & (host >= 0)):
            raise ValueError(
                "`weights` holds a negative or non-finite number. Pass a mask or "
                "non-negative weights, and put any sign in `per_example`."
            )
    weights = jnp.asarray(weights).astype(losses.dtype)
    sizes = zip(weights.shape, losses.shape, strict=False)
    if weights.ndim > losses.ndim or any(w not in (1, n) for w, n in sizes):
        raise ValueError(
            f"`weights` has shape {weights.shape}, which does not match the leading "
            f"axes of `per_example`, of shape {losses.shape}. Pass one weight for each "
            "row, or for each element."
        )
    return along_rows(weights, losses) * jnp.ones_like(losses)


def get_loss_reduction(loss: object = None) -> ReduceOp:
    """Says how a loss was reduced.

    Args:
        loss: A `Loss`, or anything else.

    Returns:
        A `Loss`'s own reduction, and `SUM` for anything else.

    Examples:
        >>> jaccum.get_loss_reduction(jaccum.reduce_loss(jnp.ones(3))).value
        'mean'
    """
    return loss.reduction if isinstance(loss, Loss) else ReduceOp.SUM


def slopes(
    value: Array, weight: Array, total: Array, mean: Array
) -> tuple[Array, Array]:
    """The derivatives of a `mean` of weight `total`, by one part's value and weight.

    The second matters only if the weight depends on what is differentiated. With a mask
    nothing reads it, and JAX drops the work that makes `mean`.
    """
    shift = jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value) - mean
    return rules.divide(weight, total), rules.divide(shift, total)


@jax.custom_jvp
def _part(value: Array, weight: Array, total: Array, mean: Array) -> Array:
    """What one part adds to a mean. The parts' derivatives add up to the mean's."""
    return rules.weigh(value, rules.divide(weight, total))


@_part.defjvp
def _part_jvp(
    primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    by_value, by_weight = slopes(*primals)
    return _part(*primals), by_value * tangents[0] + by_weight * tangents[1]


def replica_loss(loss: Loss | ArrayLike, axis_name: AxisName) -> Array:
    """Scales a replica's loss so that the replicas' gradients sum to the global one.

    This is for loops that sum gradients over replicas themselves, or let `shard_map` do
    it. Never combine it with `axis_name=`, which does its own weighting.

    Args:
        loss: This replica's `Loss`, or a scalar, which counts as a sum.
        axis_name: The mapped axes.

    Returns:
        The scalar to differentiate: each mean times its share of the total weight, and
            anything else unscaled.

    Examples:
        >>> def share(rows, mask):
        ...     return jaccum.replica_loss(jaccum.reduce_loss(rows, mask), "data")
        >>> rows, mask = jnp.array([[1.0, 0], [4, 4]]), jnp.array([[1, 0], [1, 1]])
        >>> round(float(jax.vmap(share, axis_name="data")(rows, mask).sum()), 4)
        3.0
    """
    axes = mapped.bound_axes(axis_name)
    if not isinstance(loss, Loss):
        return jnp.asarray(loss)

    def scaled(term: Loss) -> Array:
        value = jnp.asarray(term.value)
        if term.reduction is ReduceOp.SUM:
            return value
        value = value.astype(at_least_float32(value.dtype))
        weight = jnp.astype(term.weight, value.dtype)
        total = mapped.psum(weight, axes)
        mean = rules.divide(mapped.psum(rules.weigh(value, weight), axes), total)
        parts = [value, weight, total, mean]
        return _part(*mapped.vary(parts, mapped.varying(parts)))

    return functools.reduce(operator.add, map(scaled, loss.terms))
