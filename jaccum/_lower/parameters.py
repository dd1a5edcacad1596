"""Argument 0, leaf by leaf: what is differentiated, and the tree of its gradients."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaccum._base import arrays, checks
from jaccum._base.types import PyTree
from jaccum._call.call import Call
from jaccum._core import align
from jaccum._loop import placement
from jaccum._loop.parameters import Parameter
from jaccum._rows import merging, slices
from jaccum._rows.slices import Gradient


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
            "parameters first."
        )
    found = []
    for i, position in enumerate(call.param_positions()):
        if frozen and frozen[i]:
            continue
        if position is None or not checks.is_inexact_array(leaves[i]):
            _refuse_box(names[i], leaves[i])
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
                placement.of(
                    names[i], x, None if sparse[i] else shardings[i], call.replicas.mesh
                ),
            )
        )
    return found


def _refuse_box(name: str, x: object) -> None:
    """Refuses a leaf that holds floats without being an array."""
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, jnp.dtype) and hasattr(x, "shape"):
        is_boxed = jnp.issubdtype(dtype, jnp.inexact)
    else:
        is_boxed = isinstance(x, Tracer)  # A traced box does not tell what it holds.
    if is_boxed and not checks.is_array(x):
        raise TypeError(
            f"{name} is not a plain array, so it cannot be given a gradient. To train "
            "a `jax.Ref`, pass `ref[...]`; for Flax's variables, `nnx.with_vars(model, "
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


def tree(
    call: Call, parameters: Sequence[Parameter], grads: Sequence[Gradient | None]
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
