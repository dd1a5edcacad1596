"""How a backward pass depends on its cotangents.

JAX's own rules are linear. A `custom_vjp` may clip or quantize its cotangent, which
still gives zero for zero. Or it may inject a gradient of its own, which does not.
Each value gets some of these labels, and one with none is zero:

- `DEPENDS`: it comes from a cotangent.
- `NONLINEAR`: and not linearly.
- `UNKNOWN`: through an operation that is not listed here, which may do anything.
- An `Offset`: it need not be zero when the cotangents are.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaccum._base import checks
from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation, Program

DEPENDS, NONLINEAR, UNKNOWN = "depends", "nonlinear", "unknown"
LINEAR: Labels = frozenset({DEPENDS})
_BENT: Labels = frozenset({DEPENDS, NONLINEAR})


class Offset(NamedTuple):
    """With a shape or a number that went into it, where those are recorded."""

    shape: tuple[int, ...] = ()
    number: Hashable = None


_OFFSET: Labels = frozenset({Offset()})


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Linear in all their floating-point operands together. The others are indices.
_SUMS = _names(
    """add add_any all_gather all_gather_invariant all_to_all broadcast_in_dim complex
    concatenate conj convert_element_type copy cumsum device_put dynamic_slice
    dynamic_update_slice fft gather imag name neg pad ppermute psum psum_invariant pvary
    real reduce_precision reduce_scatter reduce_sum reduce_window_sum reshape reshard
    rev scatter scatter-add scatter-sub sharding_constraint slice split squeeze stack
    stop_gradient sub tile transpose unstack"""
)
# Linear in each of the operands at these positions, and so zero if one of them is.
_PRODUCTS = {
    **dict.fromkeys(_names("mul dot_general conv_general_dilated"), (0, 1)),
    "ragged_dot_general": (0, 1),
    "div": (0,),
    "select_and_scatter_add": (0,),
    "triangular_solve": (1,),
}
# Not linear, but zero if their first operand is.
_KEEP_ZERO = _names(
    """abs asin asinh atan atanh bitcast_convert_type cbrt ceil cummax cummin erf expm1
    floor integer_pow log1p pow reduce_max reduce_min rem round sign sin sinh sort sqrt
    square tan tanh top_k"""
)
_CLIPS = _names("clamp max min")
# Not linear, and not zero at zero.
_OTHERS = _names(
    """and argmax argmin cos eq exp exp2 ge gt is_finite le log logistic lt ne not or
    reduce_and reduce_or rsqrt xor"""
)
# Kernels, whose bodies cannot be read. They are taken to be linear in their cotangents.
_KERNELS = _names("custom_linear_solve ffi_call pallas_call")


def offsets(labels: Labels) -> set[Offset]:
    return {x for x in labels if isinstance(x, Offset)}


def _vanishes(labels: Labels) -> bool:
    return labels <= _BENT


def of_outputs(
    program: Program, cotangents: int, *, record: bool = False
) -> list[Labels]:
    """Labels the outputs of a program whose last inputs are `cotangents` cotangents.

    With `record`, an output's offsets tell which shapes and numbers it was made from.
    """
    given = [_OFFSET] * (len(program.inputs) - cotangents) + [LINEAR] * cotangents
    return _Linearity(record).run(program, given)


def literal(value: object) -> np.ndarray | None:
    """A program's constant, if it is numbers on the host."""
    # JAX wraps some literals, and a constant may be any object of a framework's.
    is_number = checks.is_numeric(value) or hasattr(type(value), "val")
    on_host = is_number and not isinstance(value, jax.Array | Tracer)
    return np.asarray(value) if on_host else None


class _Linearity(flow.Flow):
    def __init__(self, record: bool) -> None:
        super().__init__()
        self._record = record

    def constant(self, value: object) -> Labels:
        if (array := literal(value)) is None:
            return _OFFSET
        if array.dtype == jax.dtypes.float0 or not array.any():
            return NONE
        number = array.flat[0].item() if self._record else None
        return frozenset({Offset(number=number)})

    def choice(self, predicate: Labels, cases: Sequence[Labels]) -> Labels:
        if DEPENDS not in predicate:
            return flow.union(cases)
        # A choice by the cotangent's own size, of it or of a bound, is a clip.
        clips = any(DEPENDS in x and _vanishes(x) for x in cases)
        return _BENT if clips else _BENT | flow.union(cases)

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.name(eqn) == "optimization_barrier":
            return operands
        labels = self._result(eqn, operands)
        if not (self._record and offsets(labels)):
            return [labels] * len(eqn.outvars)
        return [labels | {Offset(getattr(x.aval, "shape", ()))} for x in eqn.outvars]

    def _result(self, eqn: Equation, operands: list[Labels]) -> Labels:
        name, every = jaxprs.name(eqn), flow.union(operands)
        depending = [x for x in operands if DEPENDS in x]
        if name == "select_n":
            return self.choice(operands[0], operands[1:])
        if name in _SUMS:
            return _sum(eqn, operands)
        if name in _PRODUCTS:
            factors = [operands[i] for i in _PRODUCTS[name]]
            if NONE in factors:
                return NONE
            is_linear = len(depending) <= sum(DEPENDS in x for x in factors) <= 1
            vanishing = [x for x in factors if _vanishes(x)]
            labels = flow.union(vanishing) if vanishing else every
            return labels if is_linear else labels | _BENT
        if not depending:
            return every | _OFFSET
        if name in _KERNELS or name.startswith("dot_product_attention"):
            return flow.union(depending)
        if name in _CLIPS:
            return flow.union(depending) | _BENT
        if name in _KEEP_ZERO and eqn.params.get("y", 1) > 0:
            return operands[0] | _BENT
        if name in _OTHERS or name in _KEEP_ZERO:
            return every | _BENT | _OFFSET
        return flow.union(depending) | {UNKNOWN}


def rounds(dtype: np.dtype) -> bool:
    """Whether a cast to `dtype` is too coarse to count as linear."""
    return not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize == 1


def _sum(eqn: Equation, operands: list[Labels]) -> Labels:
    floats = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in eqn.invars]
    values = [x for x, is_float in zip(operands, floats, strict=True) if is_float]
    labels = flow.union(values or operands)
    if not any(DEPENDS in x for x in operands):
        return labels
    chosen = any(DEPENDS in x for x, f in zip(operands, floats, strict=True) if not f)
    return labels | _BENT if rounds(eqn.outvars[0].aval.dtype) or chosen else labels
