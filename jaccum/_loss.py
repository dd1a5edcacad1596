"""Losses that know their weight and their reduction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaccum import _checks, _replicas, _sums
from jaccum._arrays import at_least_float32
from jaccum._reduction import ReduceOp
from jaccum._replicas import AxisName
from jaccum._sparse.slices import along_rows


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Loss:
    """A reduced loss, with what it takes to combine it with another microbatch's.

    Multiplying or dividing by a scalar keeps the weight. So does adding a scalar to a
    mean, which makes a penalty count once however the batch is split. Adding a scalar
    to a sum is a `TypeError`, and so is adding two losses.

    Attributes:
        value: The scalar loss.
        weight: The total weight of the rows or tokens behind it.
        reduction: Whether `value` is a mean or a sum. It is static.

    Examples:
        >>> loss = 2 * jaccum.reduce_loss(jnp.array([1.0, 3.0])) + 0.5
        >>> float(loss.value), float(loss.weight)
        (4.5, 2.0)
    """

    value: Any
    weight: Any
    reduction: ReduceOp

    __array_ufunc__ = None  # Makes NumPy's scalars defer to the operators below.

    def __init__(
        self, value: ArrayLike, weight: ArrayLike, reduction: ReduceOp | str = "mean"
    ) -> None:
        vars(self).update(value=value, weight=weight, reduction=ReduceOp(reduction))

    def tree_flatten_with_keys(self) -> tuple[list[Any], ReduceOp]:
        fields = [(GetAttrKey(k), getattr(self, k)) for k in ("value", "weight")]
        return fields, self.reduction

    @classmethod
    def tree_unflatten(cls, reduction: ReduceOp, leaves: Any) -> "Loss":
        return cls(leaves[0], leaves[1], reduction)

    def __mul__(self, factor: ArrayLike) -> "Loss":
        return Loss(self.value * _scalar(factor), self.weight, self.reduction)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Loss":
        return Loss(self.value / _scalar(divisor), self.weight, self.reduction)

    def __neg__(self) -> "Loss":
        return self * -1

    def __add__(self, term: ArrayLike) -> "Loss":
        term = _scalar(term)
        if self.reduction is ReduceOp.SUM:
            raise TypeError(
                "A scalar added to a summed `Loss` would count once per microbatch. "
                "Use reduction='mean', or add the penalty's gradient once, after "
                "accumulating."
            )
        return Loss(self.value + term, self.weight, self.reduction)

    __radd__ = __add__

    def __sub__(self, term: ArrayLike) -> "Loss":
        return self + -_scalar(term)

    def __float__(self) -> float:
        return float(self.value)


def _scalar(x: Any) -> Any:
    if isinstance(x, Loss):
        raise TypeError(
            "Two `Loss`es cannot be combined, since each has its own weight. With the "
            "same weights, add the per-example terms before `reduce_loss`. With "
            "different weights, divide each weighted term by its whole-batch total "
            "weight, add them, and reduce with reduction='sum'."
        )
    if not _checks.is_numeric(x) or np.ndim(x):
        raise TypeError(
            f"A `Loss` combines with scalars only, and this is {_checks.describe(x)}. "
            "Apply per-example terms before `reduce_loss`."
        )
    return x


def is_loss(x: Any) -> bool:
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
    total = jnp.sum(weights * jnp.where(weights == 0, 0, losses))
    weight = jnp.sum(weights)
    return Loss(_sums.result(total, weight, reduction), weight, reduction)


def _spread(weights: Any, losses: Array) -> Array:
    """Gives every loss its weight."""
    if _checks.is_numeric(weights) and _checks.on_host(weights):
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


def get_loss_reduction(loss: Any = None) -> ReduceOp:
    """Says how a loss was reduced.

    Args:
        loss: A `Loss`, or anything else.

    Returns:
        A `Loss`'s own reduction, and `SUM` for anything else.

    Examples:
        >>> jaccum.get_loss_reduction(jaccum.reduce_loss(jnp.ones(3))).value
        'mean'
    """
    return loss.reduction if is_loss(loss) else ReduceOp.SUM


def replica_loss(loss: Loss | ArrayLike, axis_name: AxisName) -> Array:
    """Scales a replica's loss so that the replicas' gradients sum to the global one.

    This is for loops that sum gradients over replicas themselves, or let `shard_map` do
    it. Never combine it with `axis_name=`, which does its own weighting.

    Args:
        loss: This replica's `Loss`, or a scalar, which counts as a sum.
        axis_name: The mapped axes.

    Returns:
        The scalar to differentiate: a mean times its share of the total weight, and
            anything else unscaled.

    Examples:
        >>> def share(rows, mask):
        ...     return jaccum.replica_loss(jaccum.reduce_loss(rows, mask), "data")
        >>> rows, mask = jnp.array([[1.0, 0], [4, 4]]), jnp.array([[1, 0], [1, 1]])
        >>> round(float(jax.vmap(share, axis_name="data")(rows, mask).sum()), 4)
        3.0
    """
    axes = _replicas.bound_axes(axis_name)
    if not isinstance(loss, Loss):
        return jnp.asarray(loss)
    value = jnp.asarray(loss.value)
    if loss.reduction is ReduceOp.SUM:
        return value
    wide = at_least_float32(value.dtype)
    weight = lax.stop_gradient(jnp.astype(loss.weight, wide))
    share = _sums.divide(weight, _replicas.psum(weight, axes))
    return share * jnp.where(share == 0, 0, value.astype(wide))
