"""A call's value and gradient: each replica's sums, and one reduction after them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays, checks, jit
from jaccum._base.types import ArrayTree, Leaf, PyTree
from jaccum._core import row_rules, rules
from jaccum._core.loss import Loss, refuse_terms
from jaccum._microbatch import mesh, parameters, placement
from jaccum._microbatch.call import Call
from jaccum._microbatch.mesh import Replica
from jaccum._microbatch.parameters import Parameter
from jaccum._microbatch.settings import Settings
from jaccum._microbatch.summing import Summing, Sums
from jaccum._rows import slices


def _run(
    call: Call, params: Sequence[Parameter], body: PyTree, own: ArrayTree = None
) -> PyTree:
    """Runs `sums, common, own = body(replica, summing)`, and assembles the value."""

    def replica_body(replica: Replica) -> ArrayTree:
        summing = Summing(replica, params)
        sums, common, own = body(replica, summing)
        with jax.named_scope("jaccum.reduce"):
            values = mesh.finish(summing.tallies, sums.outputs, replica.axes)
            state = _join_state(replica, sums.state)
        return (values[0], state, common), (values[1], own)

    model, (values, state, common), (own_values, own) = mesh.run(
        call,
        replica_body,
        own,
        varied={x.position for x in params},
        uncast={x.position for x in params if x.sparse},
    )
    loss, aux = mesh.result(model, {**values, **own_values})
    value = [loss]
    value += [] if call.settings.state_argnum is None else [call.state_tree(state)]
    value += [aux] if call.settings.has_aux else []
    return tuple(value) if len(value) > 1 else loss, common, own


def _join_state(replica: Replica, state: list[Array]) -> list[Array]:
    call = replica.model.call
    given = call.settings.state_reduction
    chosen = checks.broadcast_prefix("state_reduction", given, "state", call.state)
    leaves = zip(
        checks.leaf_names("state", call.state),
        jax.tree.leaves(call.state),
        chosen,
        strict=True,
    )
    joined = []
    for (name, _, rule), old, new in zip(
        (x for x in leaves if jit.is_data(x[1])),
        replica.inputs.state,
        state,
        strict=True,
    ):
        if rule == "mean" and not jnp.issubdtype(new.dtype, jnp.inexact):
            rule = None
        if rule and (not checks.is_numeric(new) or (rule, new.dtype) == ("sum", bool)):
            raise TypeError(
                f"{name} is {checks.describe(new)}, which has no {rule!r}. Give it "
                "None in `state_reduction`."
            )
        joined.append(
            rules.join_state(rule, old, new, replica.axes) if replica.axes else new
        )
    return joined


def _cast(grad: Leaf, x: Parameter) -> Leaf:
    if slices.is_slices(grad):
        return grad.with_values(grad.values.astype(x.grad_dtype))
    return grad.astype(x.grad_dtype)


def value_and_grad(
    settings: Settings, args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> tuple[PyTree, PyTree]:
    call = Call(settings, args, kwargs)
    params, over = parameters.find(call), mesh.mapped_axes(call)
    parameters.warn_of_fp8_state(params)
    summed = {i for i, x in enumerate(params) if not (x.sparse or x.keep_max)}
    # These are summed over the replicas outside, straight into their sharding.
    scattered = {i for i in summed if params[i].place.spans(over)}

    def body(replica: Replica, summing: Summing) -> ArrayTree:
        axes, term = replica.axes, summing.types.terms[0]
        bound = tuple(axis for axis in axes if axis not in over)
        # Each replica can scale by its own weight, and the reduction put that right.
        # That spares the call a collective, and the replicas a wait before the loop.
        estimate = bool(axes) and term.is_loss and term.rule == "mean"
        estimate &= not (summing.needs_total_weight or scattered)
        sums = summing.run({}, estimate)
        weight = rules.Sum().join(sums.outputs[0].weight, axes)
        common, own = {}, {}
        for i, (x, rule, total) in enumerate(
            zip(params, summing.rules, sums.grads, strict=True)
        ):
            total = row_rules.scale(total, sums.divisor) if estimate else total
            if i in summed and bound:
                total = placement.scatter(total, x.place.spec, bound)
            if i in scattered:
                own[i] = total[None]
                continue
            if left := over if i in summed else axes:
                total = rule.join(total, left)
            grad = rule.finish(total, weight)
            common[i] = _cast(row_rules.divide(grad, weight) if estimate else grad, x)
        return sums, common, own

    value, grads, stacks = _run(call, params, body)
    for i, stack in stacks.items():
        grads[i] = _cast(placement.gather(stack, params[i].place, over), params[i])
    placed = [
        grads[i] if x.sparse else x.place.put(grads[i]) for i, x in enumerate(params)
    ]
    return value, parameters.tree(call, params, placed)


class Added(NamedTuple):
    """A call whose gradient has not crossed replicas.

    Where `axis_name` is an axis of the mesh, all but `value` have a leading axis with
    an entry for each replica.

    Attributes:
        value: As from `value_and_grad`, over all replicas.
        sums: For each leaf of argument 0: its sum, with the replica's gradient added
            times its weight. That is 1 for a summed loss, and a bad one adds nothing.
        grads: For each leaf that was differentiated and had no sum, its gradient.
        loss: The replica's own.
    """

    value: PyTree
    sums: list[Array | None]
    grads: list[Leaf]
    loss: Loss


def add_to(
    settings: Settings,
    args: Sequence[PyTree],
    kwargs: dict[str, PyTree],
    sums: Sequence[Array | None],
    frozen: Sequence[bool],
) -> Added:
    """Adds a call's gradient to `sums`, a list like the leaves of argument 0.

    A sparse or `keep_max` leaf has no use for one: its gradient comes back.
    """
    call = Call(settings, args, kwargs)
    params, over = parameters.find(call, frozen), mesh.mapped_axes(call)
    parameters.warn_of_fp8_state(params)
    # A batch that the replicas do not divide is run by all of them together.
    alone = bool(mesh.unbound_axes(call)[1]) and not over
    into = {
        i: sums[x.leaf]
        for i, x in enumerate(params)
        if sums[x.leaf] is not None and not (x.sparse or x.keep_max or alone)
    }

    def body(replica: Replica, summing: Summing) -> ArrayTree:
        terms = summing.tallies[: len(summing.types.terms)]
        if len(terms) > 1:
            refuse_terms(len(terms), "weight")
        given = jax.tree.map(lambda x: x[0], replica.own) if over else replica.own
        totals = summing.run(given)
        own = terms[0].finish(totals.outputs[0], ())
        weight = arrays.nan_if(~jnp.isfinite(totals.divisor), totals.outputs[0].weight)
        loss = Loss(
            own.value if isinstance(own, Loss) else own, weight, terms[0].like.rule
        )
        result = (
            {i: totals.grads[i] for i in given},
            _own_grads(params, summing, totals, loss, given),
            loss,
        )
        return totals, None, jax.tree.map(lambda x: x[None], result) if over else result

    value, _, (added, grads, loss) = _run(call, params, body, into)
    new = list(sums)
    if alone:
        grads, loss = mesh.on_first_replica(call, (grads, loss))
    for i, x in enumerate(params):
        if i in added:
            new[x.leaf] = added[i]
    return Added(
        value,
        new,
        parameters.by_leaf(call, params, [grads.get(i) for i in range(len(params))]),
        loss,
    )


def _own_grads(
    params: Sequence[Parameter],
    summing: Summing,
    sums: Sums,
    loss: Loss,
    added: ArrayTree,
) -> dict[int, Leaf]:
    """The gradients of the replica's own loss, for the parameters that had no sum."""
    grads = {}
    for i, (x, rule, total) in enumerate(
        zip(params, summing.rules, sums.grads, strict=True)
    ):
        if i not in added:
            grad = rule.finish(total, loss.weight)
            if loss.reduction is rules.ReduceOp.MEAN and not x.keep_max:
                grad = row_rules.scale(grad, rules.divide(sums.divisor, loss.weight))
            grads[i] = _cast(grad, x)
    return grads
