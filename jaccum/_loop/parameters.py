"""Argument 0, leaf by leaf: what is differentiated, and how its gradient is kept."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaccum._base import arrays, checks, warn
from jaccum._base.types import Axes, PyTree, Total
from jaccum._call.call import Call
from jaccum._core import align, row_rules, rules
from jaccum._loop import placement
from jaccum._loop.backward import Backward, Gradient
from jaccum._loop.plan import Plan, Shape
from jaccum._rows import merging, slices


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A leaf that gets a gradient.

    Attributes:
        leaf: Its position among the leaves of argument 0.
        position: Its position among the shared inputs.
        dtype: That of its sum.
    """

    name: str
    leaf: int
    position: int
    sparse: bool
    keep_max: bool
    dtype: np.dtype
    grad_dtype: np.dtype
    place: placement.Place

    def rule(self, i: int, passes: Mapping[Shape, Backward], plan: Plan) -> rules.Rule:
        """How to combine its gradients, which are number `i` of each backward pass."""
        if not self.sparse:
            return (rules.KeepMax if self.keep_max else rules.Sum)(self.dtype)
        grads = {k: cast(slices.IndexedSlices, x.grads[i]) for k, x in passes.items()}
        # Room for the look-ups of `plan.size` rows, in whichever microbatch they are.
        stride, rest = 0, 0
        for shape, x in grads.items():
            if shape.rows < plan.size:
                rest = x.indices.size
            else:
                stride = max(stride, -(-x.indices.size * plan.size // shape.rows))
        count = stride * (plan.length // plan.size) + rest
        if count > grads[plan.shapes[0]].dense_shape[0]:
            return row_rules.Tabled(self.dtype)
        return row_rules.Listed(count, stride, self.dtype)

    def cast(self, grad: Gradient) -> Gradient:
        if isinstance(grad, slices.IndexedSlices):
            return grad.with_values(grad.values.astype(self.grad_dtype))
        return grad.astype(self.grad_dtype)


def find(call: Call, frozen: Sequence[bool] | None = None) -> list[Parameter]:
    settings, params = call.settings, call.params
    leaves, names = jax.tree.leaves(params), checks.leaf_names("params", params)
    if len(set(names)) < len(names):  # A custom node may print two keys alike.
        names = [f"{name} (leaf {i})" for i, name in enumerate(names)]
    sparse, keep_max = (
        checks.mask(option, getattr(settings, option), params)
        for option in ("sparse", "keep_max")
    )
    dtypes, grad_dtypes, shardings = (
        checks.broadcast_prefix(option, getattr(settings, option), "params", params)
        for option in ("dtype", "grad_dtype", "grad_sharding")
    )
    if not any(map(checks.is_inexact_array, leaves)):
        raise TypeError(
            "Argument 0 holds no floating-point array to differentiate. Pass the "
            "parameters first, as arrays: `jnp.asarray(1.0)`, not `1.0`."
        )
    _warn_of_python_floats(params, names, frozen)
    found = []
    for i, position in enumerate(call.param_positions()):
        if frozen and frozen[i]:
            continue
        if position is None or not checks.is_inexact_array(leaves[i]):
            _warn_if_boxed(names[i], leaves[i])
            continue
        x = call.inputs.shared[position]
        _check(names[i], x, sparse[i], keep_max[i])
        found.append(
            Parameter(
                names[i],
                i,
                position,
                sparse[i],
                keep_max[i],
                arrays.sum_dtype(x.dtype, dtypes[i]),
                arrays.sum_dtype(x.dtype, grad_dtypes[i] or x.dtype),
                placement.of(names[i], x, None if sparse[i] else shardings[i], call),
            )
        )
    return found


def extra(position: int) -> Parameter:
    """A float32 parameter of the loop's own, which is no leaf of argument 0."""
    place, dtype = placement.Place(None, jax.memory.Space.Device), jnp.dtype("float32")
    return Parameter("", -1, position, False, False, dtype, dtype, place)


def _warn_of_python_floats(
    params: object, names: list[str], frozen: Sequence[bool] | None
) -> None:
    """`jax.grad` trains those. A module's own, such as a dropout rate, are settings."""

    def is_module(x: object) -> bool:
        return callable(x) or any(c.__name__ == "Module" for c in type(x).__mro__)

    parts = jax.tree.leaves(params, is_module)
    if any(callable(x) and jax.tree_util.all_leaves([x]) for x in parts):
        return  # A tree that holds a function is a module, which `jax.grad` refuses.
    flags = (type(x) in (float, complex) for x in parts for _ in jax.tree.leaves(x))
    for i, is_float in enumerate(flags):
        if is_float and not (frozen and frozen[i]):
            warn.warn(
                f"{names[i]} is a Python float, so it gets no gradient. To train it, "
                "make it an array, with `jnp.asarray`. If it is not trained, pass it "
                "in another argument."
            )
            return


def _warn_if_boxed(name: str, x: object) -> None:
    """Warns of a leaf that holds floats without being an array."""
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, jnp.dtype) and hasattr(x, "shape"):
        is_boxed = jnp.issubdtype(dtype, jnp.inexact)
    else:
        is_boxed = isinstance(x, Tracer)  # A traced box does not tell what it holds.
    if is_boxed and not checks.is_array(x):
        warn.warn(
            f"{name} is not a plain array, so it gets no gradient. To train a "
            "`jax.Ref`, pass `ref[...]`; for Flax's variables, `nnx.with_vars(model, "
            "hijax=False, ref=False)`. If it is not trained, pass it in another "
            "argument."
        )


def _check(name: str, x: Array, sparse: bool, keep_max: bool) -> None:
    if sparse and not x.ndim:
        raise ValueError(
            f"{name} is marked sparse, but is a scalar, which has no rows. Mark only "
            "the tables in `sparse`."
        )
    if keep_max and (sparse or x.dtype.kind == "c"):
        raise ValueError(
            f"{name} is in `keep_max`, but is {'sparse' if sparse else 'complex'}, and "
            "so has no largest gradient. Mark only FP8 scaling state in `keep_max`."
        )


def unmarked_fp8_state(parameters: Sequence[Parameter]) -> list[str]:
    return [x.name for x in parameters if "amax_history" in x.name and not x.keep_max]


def warn_of_fp8_state(parameters: Sequence[Parameter]) -> None:
    if names := unmarked_fp8_state(parameters):
        warn.warn(
            f"{names[0]} looks like FP8 scaling state, which a sum over microbatches "
            "corrupts. Mark it, and the scales beside it, in `keep_max`."
        )


def shard(
    parameters: Sequence[Parameter],
    axes: Axes,
    placed: Collection[int] | None,
    sums: list[Total],
) -> list[Total]:
    """Lays out the sums as `grad_sharding` says, but over the replicas' `axes`."""
    return [
        x.place.shard(total, axes)
        if isinstance(total, Array) and x.place.is_given and i not in (placed or ())
        else total
        for i, (x, total) in enumerate(zip(parameters, sums, strict=True))
    ]


def tree(
    call: Call, parameters: Sequence[Parameter], grads: Sequence[Gradient]
) -> PyTree:
    """Lays out `grads` like argument 0, with `None` for its other leaves."""
    return jax.tree.structure(call.params).unflatten(by_leaf(call, parameters, grads))


def by_leaf(
    call: Call, parameters: Sequence[Parameter], grads: Sequence[Gradient | None]
) -> list[Gradient | None]:
    given = {x.leaf: grad for x, grad in zip(parameters, grads, strict=True)}
    return [given.get(i) for i in range(len(call.param_positions()))]


def transform(
    call: Call, parameters: Sequence[Parameter], grads: Sequence[Gradient]
) -> list[Gradient]:
    """Applies `transform`, which sees a sparse leaf as its merged values."""
    merged = [merging.merge(x) if slices.is_slices(x) else x for x in grads]
    values = [x.values if slices.is_slices(x) else x for x in merged]
    given, fun = tree(call, parameters, values), call.settings.transform
    assert fun is not None
    new = jax.tree.structure(call.params).flatten_up_to(align.align(given, fun(given)))

    def replace(x: Parameter, old: Gradient, value: Gradient) -> Gradient:
        given = (
            jax.tree.map(jnp.zeros_like, value) if new[x.leaf] is None else new[x.leaf]
        )
        return (
            old.with_values(given) if slices.is_slices(old) else slices.to_dense(given)
        )

    return list(map(replace, parameters, merged, values))
