"""The one place that chooses how a call runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped, warn
from jaccum._base.types import PyTree
from jaccum._call import results
from jaccum._call.call import Call
from jaccum._core import rules
from jaccum._core.loss import Loss, is_loss, replica_loss
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.custom import StaleRuleError
from jaccum._loop import mapping
from jaccum._loop.gradient import Others
from jaccum._lower import (
    declared,
    own_results,
    parameters,
    parts,
    reading,
    replicas,
    savings,
    sums,
    unsplit,
)
from jaccum._lower.passes import Passes
from jaccum._lower.reading import Reading
from jaccum._lower.sums import Sums
from jaccum._lower.sweep import Sweep
from jaccum._partition import constants, graph, means
from jaccum._partition.means import Mean, NotOneMean


class Window(NamedTuple):
    """What a call needs to know of the window that it is in.

    Attributes:
        reduction: The window's, or `None` if a wrapper hides it.
        is_single: Whether this call is known to be its only one.
        weight: Gives the weight of its earlier calls. Without it the call's own guard
            applies, as the caller is weighing the calls.
    """

    reduction: ReduceOp | None
    is_single: bool
    weight: Callable[[], Array] | None


class Weighing(NamedTuple):
    """How a call counts in a window.

    Attributes:
        reduction: The loss's.
        weight: Its weight, on all replicas together.
        is_mean: Whether the gradient is to be multiplied by that weight, or 1 for 0.
            Otherwise it is added as it is.
        divisor: From the window's total weight, what its sum is divided by.
        vanishes: Whether a call of weight 0 adds nothing.
        obstacle: Why this is right only in a window of one call.
    """

    reduction: ReduceOp
    weight: Array
    is_mean: bool = True
    divisor: Callable[[Array], Array] | None = None
    vanishes: bool = True
    obstacle: str | None = None


def value_and_grad(call: Call) -> tuple[PyTree, PyTree]:
    return weighed_value_and_grad(call, None)[:2]


def weighed_value_and_grad(
    call: Call, window: Window | None
) -> tuple[PyTree, PyTree, Weighing | None]:
    result = sums.Result(parameters.find(call), call.replicas)
    value, weighing = add(call, result, window)
    return value, parameters.tree(call, result.params, result.finish()), weighing


def add(
    call: Call, total: Sums, window: Window | None
) -> tuple[PyTree, Weighing | None]:
    """Adds a call's gradient to `total`. Returns what `fun` does for the whole batch.

    There is no `Weighing` for a declared reduction, whose `Loss` or rows say it all.
    """
    settings = call.settings
    if settings.is_declared:
        loss, aux, state, _ = total.run(declared.loop(call, total.params), Others())
        return results.pack(settings, loss, call.state_tree(state), aux), None
    needs_mean = window is not None and not window.is_single
    if not (is_split(call) or call.replicas.bound or needs_mean):
        return _unsplit(call, total, window)
    option = own_results.needs_parts(call)
    trained = {x.position for x in total.params}
    found = _read(call, trained, needs_mean, must=bool(needs_mean or option))
    if found is None:
        return _unsplit(call, total, window)
    terms, obstacle = _means(found, window, option)
    replicas.refuse_meetings(found)
    savings.warn_of_losses(found)
    passes, carries = Passes(found), own_results.carries(call)
    if terms and (window or carries or settings.transform is not None):
        weighing, asked, state = _in_parts(passes, total, terms, window)
    else:
        counts = [x for mean in terms for x in mean.counts if settings.skip_empty]
        sweep = Sweep(passes, total, counts)
        weighing = _sweep(sweep, passes, window, isinstance(total, sums.Window))
        weighing, asked, state = weighing._replace(obstacle=obstacle), sweep.asked, []
        if counts and not sweep.has_skipped:
            warn.warn(
                "`skip_empty` skips nothing, as the loss may count rows that its count "
                "leaves out. Multiply the losses by the very mask whose sum they are "
                "divided by."
            )
    is_sum = window is not None and weighing.reduction is ReduceOp.SUM
    is_sum = is_sum and found.names_axis and not replicas.is_joint(found)
    returned = replicas.join(passes, passes.finish(), is_sum)
    state = call.state_tree(state) if carries else returned.state
    aux = own_results.fill(returned.aux, asked)
    return results.pack(settings, returned.loss, state, aux), weighing


def _in_parts(
    passes: Passes, total: Sums, terms: list[Mean], window: Window | None
) -> tuple[Weighing, list[PyTree], list[Array]]:
    """Gives each microbatch a loss. Also returns the asked `aux`, and the state."""
    before, first = window and window.weight, terms[0]
    added = parts.add(passes, total, terms, before, window is not None)
    if own_results.carries(passes.reading.call):
        # Each microbatch's loss is that for the state which it was given.
        for mean, x in zip(terms, added.combined.loss, strict=True):
            value = x.value if is_loss(x) else x
            passes.env[mean.value] = jnp.astype(value, mean.value.aval.dtype)
    divisor = (
        functools.partial(parts.divisor, first) if first.guard and before else None
    )
    weighing = Weighing(first.reduction, added.counts[0], True, divisor, added.vanishes)
    return weighing, added.asked, added.combined.state


def evaluate(call: Call) -> PyTree:
    """What `fun` returns for the whole batch. JAX differentiates its loops in turn."""
    if call.settings.is_declared:
        return mapping.evaluate(declared.loop(call))
    is_whole = not (is_split(call) or call.replicas.bound)
    if is_whole or (found := _read(call, None, False, False)) is None:
        return unsplit.evaluate(call)
    replicas.refuse_meetings(found)
    savings.warn_of_losses(found)
    passes = Passes(found)
    return replicas.join(passes, passes.finish(), is_sum=False).aux


def is_split(call: Call) -> bool:
    size = call.settings.microbatch_size or call.num_rows
    return size < call.num_rows or call.replicas.count(call.replicas.mapped) > 1


def _unsplit(call: Call, total: Sums, window: Window | None) -> tuple[PyTree, Weighing]:
    value = unsplit.add(call, total)
    loss = results.unpack(call.settings, value)[0]
    return value, _as_one_call(window, loss)


def _as_one_call(window: Window | None, loss: object) -> Weighing:
    """The only call of a window weighs 1, or 0 if its `Loss` does."""
    reduction, weight = (window and window.reduction) or ReduceOp.MEAN, jnp.ones(())
    if is_loss(loss) and reduction is ReduceOp.MEAN:
        weights = jnp.array([x.weight for x in loss.terms])
        weight = jnp.any(weights != 0).astype(jnp.float32)
    return Weighing(reduction, weight, is_mean=False, vanishes=not is_loss(loss))


def _read(
    call: Call, trained: set[int] | None, in_window: bool, must: bool
) -> Reading | None:
    """`None` if the whole batch has to run at once, unless it `must` be read."""
    try:
        found = reading.read(call, trained, in_window)
    except StaleRuleError as error:
        problem = (
            f"The custom derivative rule at {jaxprs.location(*error.args)} closes over "
            "one of `fun`'s own values, so it cannot be read"
        )
        remedy = "Pass that value to the rule as an argument"
    else:
        if trained is None or (node := _effect_with_gradient(found)) is None:
            return found
        problem = (
            f"The gradient goes through a side effect at {jaxprs.location(*node.path)}"
        )
        remedy = "Pass arrays in place of references"
    option = "reduction" if call.settings.has_loss else "out_reduction"
    remedy += f', or accept a call of `fun` for each microbatch with {option}="mean".'
    if must or call.replicas.bound:
        raise ValueError(f"{problem}. {remedy}")
    warn.warn(f"{problem}, and the whole batch runs at once. {remedy}")
    return None


def _effect_with_gradient(found: Reading) -> graph.Node | None:
    impure = [x for x in found.partition.mixed_at if x.is_impure]
    active = next((x for x in impure if any(y.fact.active for y in x.inputs)), None)
    needed = (
        active and graph.needed(list(found.partition.kinds), [found.values.total])[0]
    )
    return active if needed and not {*needed}.isdisjoint(impure) else None


def _means(
    found: Reading, window: Window | None, option: str | None
) -> tuple[list[Mean], str | None]:
    """The loss as one mean, or as one for each term of a `Loss`, where that is needed.

    Otherwise there are none, and a reason that only a wrapped window can act on.
    """
    if not (window or option):
        return [], None
    partition = found.partition
    reduction = window and window.reduction
    has_twin = any(x.twin for x in partition.inputs)
    if not (reduction is ReduceOp.SUM and has_twin):
        constants.mark_means(list(partition.kinds), partition.total)
    by_term = found.terms and not (window or found.call.settings.transform)
    values = [x.value for x in found.terms] if by_term else [found.values.total]
    try:
        terms = [means.read(partition, x) for x in values]
    except NotOneMean as error:
        if found.names_axis and not option:
            return [], None
        if option and not (window and not window.is_single):
            raise ValueError(
                f"{option} needs a loss for each microbatch, but this one {error}. "
                f"Leave {option} out, which is exact. If that code treats each row by "
                "itself, put it inside `with jaccum.rowwise():`. To accept a mean of "
                'the microbatches\' own losses, pass reduction="mean".'
            ) from None
        obstacle = (
            f"A window keeps one sum and one weight, but the loss {error}. Pass the "
            "whole batch in one call, with `microbatch_size`, which is exact. If that "
            "code treats each row by itself, put it inside `with jaccum.rowwise():`. "
            'To accept a mean of the calls\' own losses, pass reduction="mean" to '
            "`train_step`."
        )
        if window and (window.is_single or not reduction) and not option:
            return [], obstacle
        raise ValueError(obstacle) from None
    is_single = window and window.is_single and not option
    if is_single and terms[0].reduction is not reduction:
        return [], None
    return terms, None


def _sweep(sweep: Sweep, passes: Passes, window: Window | None, adds: bool) -> Weighing:
    """Differentiates the loss. If it `adds` to a window, that is times its weight."""
    found = passes.reading
    loss, total, axes = found.values.loss, found.values.total, found.own_axes
    leaves, structure = jax.tree.flatten(loss)
    if not axes:
        sweep.run([total], lambda values: values[0])
        passes.make(weights := [x.weight for x in found.terms])
        return _as_one_call(window, sum(Loss(0, passes.read(x)) for x in weights))
    is_sum = window is not None and window.reduction is ReduceOp.SUM
    checked, weight = mapped.checked(axes), replicas.own_weight(passes, total)
    if len(found.terms) == 1:
        passes.make([found.terms[0].weight])
        weight = jnp.float32(passes.read(found.terms[0].weight))
    whole = mapped.psum(weight, axes) if not adds else jnp.ones(())

    def objective(values: list[Array]) -> Array:
        own = mapped.vary(structure.unflatten(values), checked)
        if is_loss(own) and not adds:
            return mapped.vary(replica_loss(own, axes), checked)
        own = reading.scalar(own)
        if is_sum:
            return own / lax.axis_size(axes) if replicas.is_joint(found) else own
        return rules.weigh(own, mapped.vary(rules.divide(weight, whole), checked))

    with (
        contextlib.nullcontext()
        if is_sum
        else replicas.without_zero_count(passes, total)
    ):
        sweep.run(leaves, objective)
    reduction = ReduceOp.SUM if is_sum else ReduceOp.MEAN
    return Weighing(
        reduction, mapped.psum(weight, axes) if adds else whole, is_mean=not adds
    )
