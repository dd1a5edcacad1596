"""What is asked of `fun` on each microbatch: a carried state, or leaves of `aux`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import checks
from jaccum._base.types import PyTree
from jaccum._call import results
from jaccum._call.call import Call
from jaccum._core.loss import is_loss
from jaccum._loop.results import output
from jaccum._lower import declared, reading
from jaccum._lower.microbatch import Microbatch


def needs_parts(call: Call) -> str | None:
    """The first option that is about single microbatches."""
    settings = call.settings
    options = {
        "`transform`": settings.transform is not None,
        "`skip_empty`": settings.skip_empty,
        "`keep_max`": any(checks.mask("keep_max", settings.keep_max, call.params)),
        "`carry_state=True`": carries(call),
        "'stack'": "stack" in jax.tree.leaves(settings.aux_reduction),
    }
    return next((name for name, is_given in options.items() if is_given), None)


def carries(call: Call) -> bool:
    return call.settings.carry_state and call.settings.state_argnum is not None


def of(
    call: Call, microbatch: Microbatch, asked: int, weight: Array
) -> tuple[list[PyTree], list[Array]]:
    """The `asked` leaves of `aux` as outputs, whose means have `weight`; the state."""
    if not (asked or carries(call)):
        return [], []

    def select(returned: PyTree) -> tuple[list[PyTree], list[Array]]:
        _, state, aux = results.unpack(call.settings, returned)
        leaves = zip(
            checks.leaf_names("aux", aux, is_loss),
            jax.tree.leaves(aux, is_loss),
            reading.own_rules(call.settings, aux),
            strict=True,
        )
        new = results.state_arrays(call.state, state) if carries(call) else []
        return [(name, x, rule) for name, x, rule in leaves if rule], new

    leaves, state = microbatch.call_fun(select)
    like = output("", jnp.zeros(()), weight, "mean")
    outputs = [
        declared.of_aux(name, x, "aux_reduction", rule, like, microbatch.rows)
        for name, x, rule in leaves
    ]
    return outputs, state


def count(aux: object) -> int:
    return sum(x is reading.ASKED for x in jax.tree.leaves(aux))


def fill(aux: PyTree, combined: Sequence[PyTree]) -> PyTree:
    """Puts what the loop has combined in the places of the leaves that were asked."""
    given = iter(combined)
    return jax.tree.map(lambda x: next(given) if x is reading.ASKED else x, aux)
