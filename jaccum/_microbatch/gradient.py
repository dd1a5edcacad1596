"""One microbatch's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaccum._base import checks, jit, mapped
from jaccum._core import align
from jaccum._microbatch import outputs
from jaccum._microbatch.options import Options
from jaccum._programs import lookups
from jaccum._rows import merging, slices
from jaccum._rows.slices import IndexedSlices


class Params:
    """Argument 0, parted by leaf name into dense leaves, sparse tables and the rest."""

    def __init__(self, tree: Any, sparse: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._leaves = dict(zip(_names(tree), leaves, strict=True))
        self.dense: dict[str, Array] = {}
        self.tables: dict[str, Array] = {}
        for (name, leaf), masked in zip(
            self._leaves.items(), _mask(sparse, tree), strict=True
        ):
            if not checks.is_inexact_array(leaf):
                continue
            if masked and not leaf.ndim:
                raise ValueError(
                    f"{name} is marked sparse, but is a scalar, which has no rows. "
                    "Mark only the tables in `sparse`."
                )
            (self.tables if masked else self.dense)[name] = leaf
        if not self.dense and not self.tables:
            raise TypeError(
                "Argument 0 holds no floating-point array to differentiate. Pass the "
                "parameters first, as arrays: `jnp.asarray(1.0)`, not `1.0`."
            )

    def with_arrays(self, arrays: dict[str, Any]) -> Any:
        return self._structure.unflatten({**self._leaves, **arrays}.values())

    def gradient(self, grads: dict[str, Any]) -> Any:
        """Lays out `grads` like argument 0, with `None` for its other leaves."""
        return self._structure.unflatten(map(grads.get, self._leaves))

    def by_name(self, gradient: Any) -> dict[str, Any]:
        """Undoes `gradient`."""
        leaves = self._structure.flatten_up_to(gradient)
        return dict(zip(self._leaves, leaves, strict=True))


def _names(tree: Any) -> list[str]:
    """Leaf names, made distinct: a custom node may print two keys alike."""
    names = checks.leaf_names("params", tree)
    distinct = len(set(names)) == len(names)
    return names if distinct else [f"{name} (leaf {i})" for i, name in enumerate(names)]


def _mask(sparse: Any, tree: Any) -> list[Any]:
    def is_flag(x: Any) -> bool:
        return isinstance(x, bool | np.bool_)

    # An Equinox module of booleans is callable too, but it is a mask.
    if callable(sparse) and not any(map(is_flag, jax.tree.leaves(sparse))):
        sparse = sparse(tree)
    for path, entry in jax.tree.leaves_with_path(sparse):
        if not is_flag(entry):
            raise TypeError(
                f"{checks.leaf_name('sparse', path)} is {checks.describe(entry)}. "
                "Pass a tree of Python booleans, or a function from the parameters to "
                "one."
            )
    return checks.broadcast_prefix("sparse", sparse, "params", tree)


class Result(NamedTuple):
    dense: dict[str, Array]
    tables: dict[str, IndexedSlices]
    outputs: tuple[outputs.Output, Any]  # The loss, and `aux`.
    state: Any  # With its untraceable leaves hidden.


def differentiate(
    options: Options, params: Params, args: list[Any], kwargs: Any, num_rows: int
) -> Result:
    """Differentiates `fun` on the microbatch in `args`."""

    def objective(tables: Any, dense: Any) -> tuple[Array, Any]:
        returned = options.fun(params.with_arrays(tables | dense), *args[1:], **kwargs)
        loss, state, aux = _unpack(options, returned)
        if options.state_argnum is not None:
            _check_state(args[options.state_argnum], state)
        output = outputs.of_loss(loss, options.reduction, num_rows)
        dtype = slices.dtype_of(loss.value if output.is_loss else loss)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"The loss has dtype {dtype}. Return a real float.")
        aux = outputs.of_aux(aux, options.aux_reduction, output, num_rows)
        # A loss that `fun` has averaged over replicas still counts once on each.
        value = mapped.vary(output.value, mapped.checked(options.axes))
        return value, ((output, aux), jit.hide(state))

    if params.tables:
        extra, tables, dense = lookups.value_and_grad(
            objective, params.tables, params.dense
        )
    else:
        tables = {}
        dense, extra = jax.grad(objective, 1, has_aux=True)({}, params.dense)
    if options.transform is not None:
        dense, tables = _transform(options.transform, params, dense, tables)
    return Result(dense, tables, *extra)


def _unpack(options: Options, returned: Any) -> tuple[Any, Any, Any]:
    fields = ["loss"]
    fields += ["state"] * (options.state_argnum is not None) + ["aux"] * options.has_aux
    if len(fields) == 1:
        return returned, None, None
    if not isinstance(returned, tuple | list) or len(returned) != len(fields):
        found = (
            f"{len(returned)} values"
            if isinstance(returned, tuple | list)
            else checks.describe(returned)
        )
        raise TypeError(
            f"With has_aux={options.has_aux} and state_argnum={options.state_argnum}, "
            f"`fun` must return `({', '.join(fields)})`, but its result is {found}."
        )
    named = dict(zip(fields, returned, strict=True))
    return named["loss"], named.get("state"), named.get("aux")


def _check_state(old: Any, new: Any) -> None:
    before, after = (
        jax.tree.map(lambda x: str(slices.shape_of(x)), s) for s in (old, new)
    )
    if jax.tree.structure(old) != jax.tree.structure(new) or (
        jax.tree.leaves(before) != jax.tree.leaves(after)
    ):
        raise ValueError(
            f"`fun` got a state of shapes {before}, but returned {after}. Return one "
            "of the same structure and shapes, second: `(loss, state)` or "
            "`(loss, state, aux)`."
        )


def _transform(
    transform: Any, params: Params, dense: Any, tables: Any
) -> tuple[Any, Any]:
    merged = {name: merging.merge(grad) for name, grad in tables.items()}
    given = params.gradient(dense | {name: x.values for name, x in merged.items()})
    new = params.by_name(align.align(given, transform(given)))

    def get(name: str, old: Array) -> Array:
        return jnp.zeros_like(old) if new[name] is None else new[name]

    return {name: get(name, grad) for name, grad in dense.items()}, {
        name: IndexedSlices(get(name, x.values), x.indices, x.dense_shape)
        for name, x in merged.items()
    }
