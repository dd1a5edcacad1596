"""The form of what `fun` returns: its loss, its state and `aux`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import checks, jit
from jaccum._base.types import Prefix, PyTree
from jaccum._call.settings import Settings
from jaccum._rows import slices

RULES = ("mean", "sum", "max", "min", "concat", "stack")
STATE_RULES = ("mean", "sum", "max", "min")


def check_rules(option: str, given: Prefix, allowed: Sequence[str]) -> Prefix:
    for path, rule in jax.tree.leaves_with_path(given):
        if not isinstance(rule, str) or rule.lower() not in allowed:
            raise ValueError(
                f"{checks.leaf_name(option, path)} is {rule!r}. Pass one of {allowed}."
            )
    return jax.tree.map(lambda rule: rule.lower(), given)


def unpack(settings: Settings, returned: object) -> tuple[PyTree, PyTree, PyTree]:
    has_aux, state_argnum = settings.has_aux, settings.state_argnum
    fields = ["loss"] + ["state"] * (state_argnum is not None) + ["aux"] * has_aux
    if len(fields) == 1:
        return returned, None, None
    is_sequence = isinstance(returned, tuple | list)
    if not is_sequence or len(returned) != len(fields):
        found = f"{len(returned)} values" if is_sequence else checks.describe(returned)
        raise TypeError(
            f"With has_aux={has_aux} and state_argnum={state_argnum}, `fun` must "
            f"return `({', '.join(fields)})`, but its result is {found}."
        )
    named = dict(zip(fields, returned, strict=True))
    return named["loss"], named.get("state"), named.get("aux")


def pack(settings: Settings, loss: PyTree, state: PyTree, aux: PyTree) -> PyTree:
    """Undoes `unpack`."""
    value = [
        loss,
        *[state] * (settings.state_argnum is not None),
        *[aux] * settings.has_aux,
    ]
    return tuple(value) if len(value) > 1 else loss


def check_loss(name: str, value: object, weight: Array | float = 1) -> None:
    if not checks.is_numeric(value) or jnp.ndim(value) or jnp.ndim(weight):
        raise TypeError(
            f"{name} is {checks.describe(value)}, but must be a scalar or a `Loss` of "
            "scalars. Reduce per-example losses, and set `has_aux=True` if `fun` "
            "returns more than its loss."
        )


def check_float(value: Array | float) -> None:
    if not jnp.issubdtype(dtype := slices.dtype_of(value), jnp.floating):
        raise TypeError(f"The loss has dtype {dtype}. Return a real float.")


def state_arrays(old: object, new: object) -> list[Array]:
    before, after = (
        jax.tree.map(lambda x: str(slices.shape_of(x)), s) for s in (old, new)
    )
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise ValueError(
            f"`fun` got a state of shapes {before}, but returned {after}. Return one "
            "of the same structure and shapes, second: `(loss, state)` or "
            "`(loss, state, aux)`."
        )
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return [jnp.asarray(x) for was, x in pairs if jit.is_data(was)]
