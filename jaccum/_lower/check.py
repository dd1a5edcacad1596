"""`check`: whether microbatches give the whole batch's result, by running both."""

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

from jaccum._base import checks, jit, warn
from jaccum._call import results
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._core.loss import is_loss
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop.by_length import ByLength
from jaccum._lower import lower, parameters, reading, schedule
from jaccum._partition import arrange, graph, regions
from jaccum._rows.slices import densify

# By the bits of the significand: what rounding can make of a sum in another order.
_TOLERANCES = {52: 1e-9, 23: 1e-4, 10: 1e-2, 7: 5e-2}
_EIGHT_BITS = 0.3
_KERNELS = ("pallas_call", "ffi_call")


class _Result(NamedTuple):
    """The value, the gradients, and the leaves of the state and `aux` by name."""

    value: Array
    grads: list[Array]
    others: dict[str, Array]


class _Errors(NamedTuple):
    """Relative errors, and the position of the parameter with the largest error."""

    gradient: float
    value: float
    worst: int
    others: dict[str, float]

    def within(self, tolerance: float) -> bool:
        return all(
            x <= tolerance for x in (self.gradient, self.value, *self.others.values())
        )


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
    if not lower.is_split(call):
        warn.warn(
            f"`check` has nothing to split: the batch has {call.num_rows} rows, and "
            f"microbatch_size is {settings.microbatch_size}. Pass more rows than that."
        )
    elif settings.trim is not None and not _is_trimmed(call):
        warn.warn(
            "`check` cannot tell whether the model reads its padding, as `trim` cuts "
            "nothing off these rows. Include twice `microbatch_size` rows that are "
            "half padding or more."
        )
    types = jax.tree.map(jax.typeof, call.inputs)
    program, _ = jaxprs.trace(lambda x: jit.hide(reading.run_whole(call, x)), types)
    # An accelerator's default precision would hide an error of 0.1%. But a kernel may
    # not support the highest.
    has_kernel = any(jaxprs.name(x) in _KERNELS for x in jaxprs.walk(program))
    precision = (
        contextlib.nullcontext()
        if has_kernel
        else jax.default_matmul_precision("highest")
    )
    with warnings.catch_warnings(), precision:
        warnings.simplefilter("ignore")
        return _compare(call, program, args, kwargs, tolerance)


def _is_trimmed(call: Call) -> bool:
    """Whether enough rows are short, to fill a microbatch that is cut."""
    planned = schedule.of(call)
    return isinstance(planned, ByLength) and any(
        np.sum(np.asarray(planned.lengths) <= planned.full - x.cut) >= x.rows
        for x in planned.shorter
    )


def _compare(
    call: Call,
    program: Program,
    args: Sequence[object],
    kwargs: dict[str, object],
    tolerance: float | None,
) -> float:
    params = parameters.find(call)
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
    if not all(np.isfinite(_on_host(x)).all() for x in jax.tree.leaves(expected[:2])):
        raise ValueError(
            "The unsplit batch's loss or gradient is not finite, so there is nothing "
            "to compare with. Pass parameters and rows for which it is."
        )
    found = run(_split)
    errors = _errors(found, expected)
    if errors.within(tolerance):
        return errors.gradient

    def passes_with(**changes: object) -> bool:
        return _errors(run(_split, **changes), expected).within(tolerance)

    values = (float(_on_host(x.value)) for x in (found, expected))
    differing = [name for name, x in errors.others.items() if not x <= tolerance]
    others = "".join(f" {x} differs by {errors.others[x]:.2g}." for x in differing[:3])
    raise ValueError(
        "Microbatches do not give the whole batch's result. The gradient's relative "
        f"error is {errors.gradient:.2g}, most of all in {params[errors.worst].name}, "
        f"and the tolerance is {tolerance:.2g}. The value is {next(values):.6g}, and "
        f"the whole batch's {next(values):.6g}.{others}\n"
        f"{_cause(call, program, passes_with)}"
    )


def _cause(call: Call, program: Program, passes_with: Callable[..., bool]) -> str:
    """The first of the caller's own promises and options that explains a difference."""
    settings = call.settings
    if settings.trim is not None and passes_with(trim=None):
        return (
            "The model reads its padding, as the results agree without `trim`. Mask "
            "the padding in attention, pooling, each metric and each term of the loss. "
            "Or widen the mask of `Trim` to every position that matters, or leave "
            "`trim` out."
        )
    if call.inputs.keys and any(
        jaxprs.name(x).startswith("random_") for x in jaxprs.walk(program)
    ):
        return (
            "Each microbatch draws random numbers of its own, from a key in "
            "`key_argnums`, or with a `reduction` from an NNX stream. Leave those out "
            "to get the whole batch's numbers, or turn the randomness off for `check`."
        )
    if settings.transform is not None:
        return (
            "`transform` is applied to each microbatch's gradient, and not to the "
            "batch's. Leave it out, to check the loss."
        )
    if settings.is_declared:
        return (
            f"reduction={settings.reduction.value!r} calls `fun` on each microbatch, "
            "and combines the results by that word, or by their rules. Leave "
            "`reduction` out, to get the whole batch's."
        )
    if settings.carry_state and call.inputs.state:
        return (
            "Each microbatch reads the state that the one before it returned. Leave "
            "`carry_state` out, to get the whole batch's."
        )
    if found := regions.find(graph.build(program)):
        lines = " or ".join(dict.fromkeys(jaxprs.location(*x.path) for x in found))
        return (
            f"Rows may meet inside `jaccum.rowwise()`, at {lines}. Take what mixes "
            "rows out of it, or accept the difference."
        )
    return "If this is rounding, run `fun` in a wider dtype, or raise `tolerance`."


@contextlib.contextmanager
def _restoring(references: Sequence[jax.Ref]) -> Generator[None]:
    old = [x[...] for x in references]
    try:
        yield
    finally:
        for reference, value in zip(references, old, strict=True):
            reference[...] = value


def _result(call: Call, returned: object, grads: Sequence[Array]) -> _Result:
    loss, state, aux = results.unpack(call.settings, returned)
    leaves, structure = jax.tree.flatten(aux, is_loss)
    pairs = zip(leaves, reading.own_rules(call.settings, aux), strict=True)
    aux = structure.unflatten(None if rule else x for x, rule in pairs)
    others = {
        checks.leaf_name(root, path): arrange.as_numbers(jnp.asarray(x))
        for root, tree in (("state", state), ("aux", aux))
        for path, x in jax.tree.leaves_with_path(tree)
        if checks.is_array(x) or checks.is_numeric(x)
    }
    return _Result(reading.scalar(loss), list(grads), others)


def _split(call: Call) -> _Result:
    returned, grads = lower.value_and_grad(call)
    return _result(call, returned, jax.tree.leaves(densify(grads)))


def _unsplit(call: Call) -> _Result:
    """JAX's own gradient, with none of jaccum's loops."""
    params = [dataclasses.replace(x, sparse=False) for x in parameters.find(call)]

    def loss(varied: list[Array]) -> tuple[Array, _Result]:
        shared = dict(enumerate(call.inputs.shared))
        shared |= {x.position: new for x, new in zip(params, varied, strict=True)}
        inputs = call.inputs._replace(shared=list(shared.values()))
        result = _result(call, reading.run_whole(call, inputs), [])
        return result.value, result

    given = [call.inputs.shared[x.position] for x in params]
    grads, result = jax.grad(loss, has_aux=True)(given)
    if call.settings.transform is not None:
        grads = jax.tree.leaves(parameters.transform(call, params, grads))
    return result._replace(grads=list(grads))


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
    # Terms may cancel, as normalized advantages do, and leave nothing but rounding.
    least = min(norm, 1)
    others = {
        k: _distance(found.others[k], x, least) for k, x in expected.others.items()
    }
    value = _distance(found.value, expected.value, least)
    return _Errors(_ratio(error, norm), value, int(np.argmax(each)), others)


def _distance(found: Array, expected: Array, least: float) -> float:
    """The error over the norm of `expected`, or over `least` if that is more."""
    ours, theirs = _on_host(found), _on_host(expected)
    if ours.shape != theirs.shape:
        return math.inf
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    size = np.linalg.norm(theirs[np.isfinite(theirs)])
    return _ratio(
        float(np.linalg.norm(ours[differs] - theirs[differs])), max(float(size), least)
    )


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0
