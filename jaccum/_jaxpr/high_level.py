"""Operations that are defined by a program, such as `jax.experimental.hijax` makes.

They hold the shapes that they were traced for, so only that program can be resized.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray, Tracer

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Program

_CALLS = {"remat_opt": "fwd_jaxpr", "composite": "jaxpr"}
_DERIVED_FROM_EXPANSION = ("OptRemat", "_RootLinearMap")


def _kind(eqn: Equation) -> str | None:
    """The class of a high-level operation that stands for no older primitive."""
    is_other = jaxprs.name(eqn) == "call_hi_primitive"
    return type(eqn.params["_prim"]).__name__ if is_other else None


def elementwise(eqn: Equation) -> Callable[..., Array | Sequence[Array]] | None:
    """The public function that makes an elementwise operation, for any shape."""
    if (kind := _kind(eqn)) == "CheckpointName":
        return lambda x: checkpoint_name(x, jaxprs.parameters(eqn)["name"])
    return {"Ldexp": jnp.ldexp, "Frexp": jnp.frexp}.get(kind or "")


def as_call(eqn: Equation) -> Program | None:
    """A program that has the operation's results, and its derivative too."""
    if key := _CALLS.get(jaxprs.name(eqn)):
        return jaxprs.program(eqn.params[key]) if key in eqn.params else None
    if (kind := _kind(eqn)) is None or elementwise(eqn):
        return None
    if kind in _DERIVED_FROM_EXPANSION:
        return expansion(eqn)
    dtypes = (getattr(x.aval, "dtype", float) for x in eqn.outvars)
    if any(jnp.issubdtype(x, jnp.inexact) for x in dtypes):
        return None
    return expansion(eqn, lax.stop_gradient)


def rule(eqn: Equation, callers: Sequence[Equation] = ()) -> str | None:
    """The kind of custom rule that has the operation's derivative, if one has.

    A backward rule serves any operation, but not where `callers` transpose it or push
    tangents through it.
    """
    if (kind := _kind(eqn)) is None or elementwise(eqn):
        return None
    if kind == "CustomRoot":
        return "custom_jvp_call"
    names = {rule(x) or jaxprs.name(x) for x in callers}
    is_forward = names & {"custom_jvp_call", "custom_linear_solve"}
    return None if is_forward else "custom_vjp_call"


def expansion(
    eqn: Equation, prepare: Callable[[Array], Array] = lambda x: x
) -> Program | None:
    """The program that JAX lowers the operation to, if it is pure and of arrays."""
    operation = eqn.params["_prim"]
    types = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or not all(isinstance(x, ShapedArray) for x in types):
        return None

    def expand(*args: Array) -> list[Array]:
        given = operation.in_tree.unflatten(map(prepare, args))
        return jax.tree.leaves(operation.expand(*given))

    try:
        with eqn.ctx.manager, jaxprs.at_line_of(eqn):
            program, _ = jaxprs.trace(expand, *types[: len(eqn.invars)])
    except Exception:  # It then runs as it was traced, and JAX raises what it has to.
        return None
    is_stale = any(isinstance(x, Tracer) for x in program.constants.values())
    return None if is_stale or len(program.outputs) != len(eqn.outvars) else program
