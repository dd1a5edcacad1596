"""The front end for a declared reduction: `fun` is called on each microbatch."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import checks, mapped
from jaccum._base.arrays import at_least_float32, nan_if
from jaccum._base.types import PyTree
from jaccum._call import results
from jaccum._call.call import Call, Inputs
from jaccum._core.loss import Loss, is_loss
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop.loop import Loop
from jaccum._loop.parameters import Parameter
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Output, Result, output
from jaccum._lower import parameters, schedule


def loop(call: Call, params: Sequence[Parameter] = ()) -> Loop:
    settings, plan = call.settings, schedule.of(call)

    def body(inputs: Inputs, shape: Shape) -> Result:
        with schedule.explaining(call, plan, shape):
            returned = _run(call, inputs)
        return _with_rules(call, returned, shape.rows * plan.shards)

    def revise(given: Plan, program: Program) -> Plan:
        nonlocal plan
        plan = schedule.tied(call, given, program)
        return plan

    return Loop(
        body,
        call.inputs,
        plan,
        call.replicas,
        settings.optimize,
        settings.tile_size,
        reads_rules=settings.optimize,
        # A new call would hide what `microbatch` differentiates in `fun`'s closure.
        can_retrace=settings.has_loss,
        skip_empty=settings.skip_empty,
        transform=settings.transform
        and functools.partial(parameters.transform, call, params),
        state_rules=call.state_rules(),
        carry_state=settings.carry_state,
        revise=revise,
    )


def _run(call: Call, inputs: Inputs) -> PyTree:
    try:
        return call.run(inputs)
    except (TypeError, ValueError) as error:
        rows, shared = (call.num_rows,), call.inputs.shared
        if names := [k for k, i in call.other_leaves() if shared[i].shape[:1] == rows]:
            error.add_note(
                f"{names[0]} has {call.num_rows} rows, as the batch has, but is not "
                "split. If each microbatch needs its own, add it to `batch_argnums`."
            )
        raise


def _is_term(x: object) -> bool:
    return is_loss(x) and len(x.terms) == 1


def _with_rules(call: Call, returned: object, rows: int) -> Result:
    """Checks what `fun` has returned for a microbatch of `rows` rows."""
    settings = call.settings
    if not settings.has_loss:
        like = output("", jnp.zeros(()), jnp.float32(rows), "mean")
        aux = of_aux(
            "result", returned, "out_reduction", settings.aux_reduction, like, rows
        )
        return Result(None, aux, [])
    loss, state, aux = results.unpack(settings, returned)
    checked = mapped.checked(settings.axes)

    def of_term(term: Loss | Array) -> Output:
        x = _of_loss("The loss", term, settings.reduction.value, rows)
        results.check_float(term.value if isinstance(term, Loss) else term)
        # A loss that `fun` has averaged over replicas still counts once on each.
        return dataclasses.replace(x, value=mapped.vary(x.value, checked))

    loss = (
        jax.tree.map(of_term, loss, is_leaf=_is_term)
        if is_loss(loss)
        else of_term(loss)
    )
    terms = Result(loss, None, []).terms
    like = next((x for x in terms if x.rule == "mean"), terms[0])
    aux = of_aux("aux", aux, "aux_reduction", settings.aux_reduction, like, rows)
    return Result(loss, aux, results.state_arrays(call.state, state))


def _of_loss(name: str, loss: object, rule: str, rows: int) -> Output:
    value, weight = (loss.value, loss.weight) if is_loss(loss) else (loss, rows)
    results.check_loss(name, value, weight)
    value = jnp.asarray(value)
    own = jnp.astype(weight, at_least_float32(value.real.dtype))
    if not is_loss(loss):
        return output(name, value, own, rule)
    # Dropping a microbatch of negative weight would give a silently partial result.
    x = output(name, value, nan_if(own < 0, own), loss.reduction.value)
    empties = x.rule == "mean" or not checks.on_host(weight)
    return dataclasses.replace(x, is_loss=True, may_be_empty=empties)


def of_aux(
    root: str, aux: object, option: str, given: object, like: Output, rows: int
) -> PyTree:
    """Gives every leaf its rule. Float scalars follow `like`, and means its weight."""

    def classify(name: str, leaf: object, rule: str | None) -> Output | Loss:
        if is_loss(leaf):
            return jax.tree.map(
                lambda x: _of_loss(name, x, "", rows), leaf, is_leaf=_is_term
            )
        if not (checks.is_array(leaf) or checks.is_numeric(leaf)):
            raise TypeError(
                f"{name} is {checks.describe(leaf)}, which no `{option}` can combine. "
                "Return only arrays and `Loss`es."
            )
        leaf = jnp.asarray(leaf, jnp.result_type(leaf))  # Not weakly typed.
        if rule is None and (leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise ValueError(
                f"{name} is {checks.describe(leaf)}, and only float scalars and "
                f"`Loss`es combine by themselves. Give it a rule in `{option}`: one of "
                f"{results.RULES}."
            )
        if rule == "concat" and leaf.shape[:1] != (rows,):
            raise ValueError(
                f"{name} has shape {leaf.shape}, but 'concat' needs one entry for each "
                f"of the microbatch's {rows} rows along axis 0. Move them there, or "
                f"give it another rule in `{option}`."
            )
        return output(name, leaf, like.weight, rule or like.rule)

    leaves, structure = jax.tree.flatten(aux, is_loss)
    names = checks.leaf_names(root, aux, is_loss)
    chosen = checks.broadcast_prefix(option, given, root, aux, is_loss)
    return structure.unflatten(map(classify, names, leaves, chosen))
