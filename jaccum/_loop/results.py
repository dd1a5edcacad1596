"""What a loop's body returns, with the rule that combines each part of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaccum._base import mapped
from jaccum._base.arrays import at_least_float32
from jaccum._base.types import PyTree

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """One leaf of a microbatch's result, or one term of a `Loss` in it.

    Attributes:
        dtype: That of the combined result.
        is_loss: Whether it came as a `Loss`, with a weight of its own.
        may_be_empty: Whether a weight of 0 says that there is nothing in it.
        vanishes: Whether it adds nothing in a microbatch whose loss weighs 0.
        count: What it adds to the total weight, if that is not `weight`: a sum may
            count though its count is 0.
        total: The total weight of the whole batch, if that is known.
    """

    value: Array
    weight: Array
    name: str = dataclasses.field(metadata=_STATIC)
    rule: str = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    is_loss: bool = dataclasses.field(default=False, metadata=_STATIC)
    may_be_empty: bool = dataclasses.field(default=False, metadata=_STATIC)
    vanishes: bool = dataclasses.field(default=False, metadata=_STATIC)
    count: Array | None = None
    total: Array | None = None


class Seed(NamedTuple):
    """A value to differentiate, and its cotangent."""

    value: Array
    cotangent: Array


class Result(NamedTuple):
    """One microbatch's, with an `Output` for each leaf of `loss` and `aux`.

    Attributes:
        seeds: What is differentiated in place of `loss`, which then only tells whether
            the microbatch is empty.
    """

    loss: PyTree
    aux: PyTree
    state: list[Array]
    seeds: Sequence[Seed] = ()

    @property
    def outputs(self) -> list[Output]:
        return jax.tree.leaves((self.loss, self.aux), _is_output)

    @property
    def terms(self) -> list[Output]:
        return jax.tree.leaves(self.loss, _is_output)

    def with_values(self, values: Mapping[int, object]) -> tuple[PyTree, PyTree]:
        """The loss and `aux`, with these values in place of the outputs."""
        structure = jax.tree.structure((self.loss, self.aux), _is_output)
        return structure.unflatten(values[i] for i in range(len(values)))


def _is_output(x: object) -> bool:
    return isinstance(x, Output)


def output(name: str, value: Array, weight: Array, rule: str) -> Output:
    dtype = value.dtype
    if rule == "mean" or (rule == "sum" and jnp.issubdtype(dtype, jnp.inexact)):
        value = value.astype(at_least_float32(dtype))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else value.dtype
    elif rule == "sum":
        dtype = jnp.sum(value).dtype  # Booleans and narrow integers widen.
        value = value.astype(dtype)
    if rule == "mean":
        value = mapped.vary(value, mapped.varying(weight))
    return Output(value, weight, name, rule, dtype, vanishes=rule == "mean")


def check_shapes(full: Result, other: Result, cut: int) -> None:
    """Refuses results that those of another shape of microbatch do not combine with."""
    for x, y in zip(full.outputs, other.outputs, strict=True):
        skip = x.rule == "concat"
        a, b = x.value.shape[skip:], y.value.shape[skip:]
        lost = {m - n for m, n in zip(a, b, strict=False)}
        if len(a) != len(b) or not lost <= {0, cut * skip}:
            which = f"one that `trim` has cut by {cut}" if cut else "the last"
            raise ValueError(
                f"{x.name} has shape {x.value.shape} for a full microbatch and "
                f"{y.value.shape} for {which}, which {x.rule!r} cannot combine. Use "
                "'concat' for one entry a row, along axis 0"
                + ", and keep the positions on an axis of their own." * bool(cut)
                + "." * (not cut)
            )
