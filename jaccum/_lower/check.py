"""`check`: whether a loss splits, measured against the unsplit batch."""

import contextlib
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaccum._base import jit, warn
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._call.trim import Trim
from jaccum._core.loss import is_loss
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop import by_length, outputs, parameters, plan
from jaccum._loop.by_length import ByLength
from jaccum._lower import causes, dispatch, traces
from jaccum._rows.slices import densify

# By the bits of the significand: what rounding can make of a sum in another order.
_TOLERANCES = {52: 1e-9, 23: 1e-4, 10: 1e-2, 7: 5e-2}
_EIGHT_BITS = 0.3


class _Result(NamedTuple):
    value: Array
    grads: list[Array]


class _Errors(NamedTuple):
    """Relative errors, and the position of the parameter with the largest error."""

    gradient: float
    value: float
    worst: int

    def within(self, tolerance: float) -> bool:
        return self.gradient <= tolerance and self.value <= tolerance


def compare(
    tolerance: float | None,
    settings: Settings,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> float:
    """The gradient's relative error, or a `ValueError` that says why it is large."""
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and tolerance >= 0
    ):
        raise ValueError(
            f"`tolerance` is {tolerance!r}. Pass a relative error of at least 0, or "
            "None for what the dtypes in `fun` allow."
        )
    call = Call(settings, args, kwargs)
    if jit.is_tracing(jax.tree.leaves(call.inputs)):
        raise TypeError("`check` compares numbers. Call it outside `jit` and `grad`.")
    if not traces.is_split(call):
        warn.warn(
            f"`check` has nothing to split: the batch has {call.num_rows} rows, and "
            f"microbatch_size is {settings.microbatch_size}. Pass more rows than that."
        )
    elif settings.trim is not None and not _is_trimmed(call, settings.trim):
        warn.warn(
            "`check` cannot tell whether the model reads its padding, as `trim` cuts "
            "nothing off these rows. Include twice `microbatch_size` rows that are "
            "half padding or more."
        )
    # An accelerator's default precision would hide an error of 0.1%.
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("ignore")
        return _compare(call, args, kwargs, tolerance)


def _is_trimmed(call: Call, trim: Trim) -> bool:
    """Whether enough rows are short, to fill a microbatch that is cut."""
    planned = by_length.trimmed(call, trim, plan.consecutive(call))
    return isinstance(planned, ByLength) and any(
        np.sum(np.asarray(planned.lengths) <= planned.full - x.cut) >= x.rows
        for x in planned.shorter
    )


def _compare(
    call: Call,
    args: Sequence[object],
    kwargs: dict[str, object],
    tolerance: float | None,
) -> float:
    params = parameters.find(call)
    types = jax.tree.map(jax.typeof, call.inputs)
    program, _ = jaxprs.trace(lambda x: jit.hide(traces.run(call, x)[0]), types)
    held = (*jax.tree.leaves(call.inputs), *program.constants.values())
    references = [x for x in held if isinstance(x, jax.Ref)]
    if tolerance is None:
        dtypes = [dtype for x in params for dtype in (x.dtype, x.grad_dtype)]
        tolerance = _tolerance(program, dtypes)

    def run(how: Callable[[Call], _Result], **changes: object) -> _Result:
        def compared(args: Sequence[object], kwargs: dict[str, object]) -> _Result:
            settings = dataclasses.replace(call.settings, **changes)
            return how(Call(settings, args, kwargs))

        with _restoring(references):
            return jit.Jitted(compared)(args, kwargs)

    expected = run(_unsplit)
    if not all(np.isfinite(_on_host(x)).all() for x in jax.tree.leaves(expected)):
        raise ValueError(
            "The unsplit batch's loss or gradient is not finite, so there is nothing "
            "to compare with. Pass parameters and rows for which it is."
        )
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found = run(_split)
    except (TypeError, ValueError) as error:
        if (cause := causes.unsplit_argument(call)) is None:
            raise
        raise ValueError(f"`fun` fails on a microbatch. {cause}\n{error}") from error
    errors = _errors(found, expected)
    if errors.within(tolerance):
        return errors.gradient

    def passes_with(**changes: object) -> bool:
        return _errors(run(_split, **changes), expected).within(tolerance)

    said = [str(x.message) for x in caught if x.category is UserWarning]
    values = (float(_on_host(x.value)) for x in (found, expected))
    raise ValueError(
        "Microbatches do not give the whole batch's result. The gradient's relative "
        f"error is {errors.gradient:.2g}, most of all in {params[errors.worst].name}, "
        f"and the tolerance is {tolerance:.2g}. The value is {next(values):.6g}, and "
        f"the whole batch's {next(values):.6g}.\n"
        f"{causes.likely(call, passes_with, said)}"
    )


@contextlib.contextmanager
def _restoring(references: Sequence[jax.Ref]) -> Generator[None]:
    old = [x[...] for x in references]
    try:
        yield
    finally:
        for reference, value in zip(references, old, strict=True):
            reference[...] = value


def _value(call: Call, result: object) -> Array:
    loss = outputs.unpack(call, result)[0]
    return loss.value if is_loss(loss) else loss


def _split(call: Call) -> _Result:
    result, grads = dispatch.value_and_grad(call)
    return _Result(_value(call, result), jax.tree.leaves(densify(grads)))


def _unsplit(call: Call) -> _Result:
    """JAX's own gradient, with none of jaccum's loops."""
    params = [dataclasses.replace(x, sparse=False) for x in parameters.find(call)]

    def loss(varied: list[Array]) -> Array:
        shared = dict(enumerate(call.inputs.shared))
        shared |= {x.position: new for x, new in zip(params, varied, strict=True)}
        inputs = call.inputs._replace(shared=list(shared.values()))
        return _value(call, traces.run(call, inputs)[0])

    value, grads = jax.value_and_grad(loss)(
        [call.inputs.shared[x.position] for x in params]
    )
    if call.settings.transform is not None:
        grads = jax.tree.leaves(parameters.transform(call, params, grads))
    return _Result(value, list(grads))


def _tolerance(program: Program, dtypes: Sequence[np.dtype]) -> float:
    made = (x.aval for eqn in jaxprs.walk(program) for x in eqn.outvars)
    found = {*dtypes, *(getattr(x, "dtype", bool) for x in made)}
    bits = min(jnp.finfo(x).nmant for x in found if jnp.issubdtype(x, jnp.inexact))
    return _TOLERANCES.get(bits, _EIGHT_BITS)


def _on_host(x: Array) -> np.ndarray:
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)


def _errors(found: _Result, expected: _Result) -> _Errors:
    ours, theirs = (list(map(_on_host, x.grads)) for x in (found, expected))
    each = [np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)]
    each = np.where(np.isfinite(each), each, math.inf)
    error, norm = math.hypot(*each), math.hypot(*map(np.linalg.norm, theirs))
    value, right = float(_on_host(found.value)), float(_on_host(expected.value))
    # Terms may cancel, as normalized advantages do, and leave nothing but rounding.
    scale = max(abs(right), min(norm, 1))
    return _Errors(
        _ratio(error, norm), _ratio(abs(value - right), scale), int(np.argmax(each))
    )


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0
