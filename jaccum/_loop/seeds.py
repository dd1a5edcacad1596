"""How a microbatch's gradient gets its share of the whole batch's.

Through linear rules it is all the same whether the share goes into the backward pass,
as its cotangent, or multiplies what comes out. It matters to narrow dtypes, and to
custom rules.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._core import rules
from jaccum._core.loss import slopes
from jaccum._loop.backward import Cotangents
from jaccum._loop.results import Output
from jaccum._loop.weights import Whole


class Seeds(NamedTuple):
    """A backward pass's cotangents, and what its result is to be multiplied by."""

    cotangents: Cotangents
    factor: Array | None = None


Seeding = Callable[[Cotangents, float], Seeds]
"""Takes the whole batch's cotangents for a microbatch, and its share of the rows."""


def shares(terms: Sequence[Output], wholes: Sequence[Whole]) -> Cotangents:
    """The derivatives of the whole batch's loss by one microbatch's terms."""
    return [
        (jnp.ones((), x.value.dtype), jnp.zeros((), x.weight.dtype))
        if x.rule == "sum"
        else slopes(x.value, x.weight, whole.weight, whole.mean)
        for x, whole in zip(terms, wholes, strict=True)
    ]


def own_loss(shares: Cotangents, rows: float) -> Seeds:
    """The plain way: the gradient of the microbatch's own loss, times its share."""
    ((share, by_weight),) = shares
    return Seeds([(jnp.ones_like(share), rules.divide(by_weight, share))], share)


def own_loss_with_constant_weights(shares: Cotangents, rows: float) -> Seeds:
    ((share, by_weight),) = shares
    return Seeds([(jnp.ones_like(share), jnp.zeros_like(by_weight))], share)


def as_whole_batch(shares: Cotangents, rows: float) -> Seeds:
    """Every row gets the cotangent that the whole batch would give it.

    So float16, FP8 and a rule that clips see the whole batch's magnitudes, and nothing
    stands between a GPU's matmul and the add that it can be fused with.
    """
    return Seeds(shares)


def rounded(dtype: jnp.dtype, shares: Cotangents, rows: float) -> Seeds:
    """Like `as_whole_batch`, for a loss of a narrow `dtype`.

    It would round its cotangent, and with it every element the same way. So the factor
    makes up for that.
    """
    ((share, by_weight),), info = shares, jnp.finfo(dtype)
    near = lax.reduce_precision(share, info.nexp, info.nmant)
    near = jnp.where(share == 0, 0, jnp.maximum(near, float(info.tiny)))
    factor = rules.divide(share, near)
    return Seeds([(near, rules.divide(by_weight, factor))], factor)


def by_rows(shares: Cotangents, rows: float | Array) -> Seeds:
    """A gradient that a rule injects counts once, as that of a mean over rows."""

    def scale(x: Array) -> Array:
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        return x / jnp.astype(rows, x.dtype) if is_float else x

    return Seeds(jax.tree.map(scale, shares), jnp.asarray(rows))
