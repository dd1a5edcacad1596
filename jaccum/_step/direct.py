"""A step over any optimizer but `accumulate`: one update from one call."""

import dataclasses
from collections.abc import Sequence

import jax
import optax
from jax import Array

from jaccum._base import arrays, checks
from jaccum._base.types import PyTree, Tree
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._core import sums as _sums
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._lower import lower
from jaccum._optimizer import calls, inner, keywords, lookahead
from jaccum._optimizer.state import WindowState
from jaccum._rows.updates import apply_updates
from jaccum._step import mistakes, objective, trees
from jaccum._step.request import Params, Request


def step(
    tx: optax.GradientTransformation, state: Tree, request: Request[Params]
) -> tuple[Params, Tree, PyTree]:
    """Returns the new parameters, the new state and the value."""
    mistakes.refuse_evaluation_in_window(state, request.tx_kwargs)
    mistakes.refuse_per_example_optimizer(state)
    model, depth = lookahead.unwrap(request.params, state)
    args, kwargs = (model, *request.args), request.kwargs
    windows = checks.find(state, WindowState)
    settings = _with_maxima(request.settings, model, windows)
    call, window = Call(settings, args, kwargs), None
    if windows:  # `tx` wraps an `accumulate`, whose calls count by their weights.
        before = (
            None
            if "weight" in request.tx_kwargs
            else lambda: windows[0].accumulator.weight
        )
        window = lower.Window(None, False, before)
    value, grads, weighing = lower.weighed_value_and_grad(call, window)

    loss = objective.loss_of(value)
    functions = objective.functions(settings, args, kwargs)
    offered: dict[str, object] = {"value": objective.scalar(loss)}
    offered |= {name: functions[name] for name in keywords.functions_needed(state)}
    told = None
    if windows:
        weight, told = _for_window(call, loss, weighing)
        offered |= {"weight": weight} if told.reduction is ReduceOp.MEAN else {}

    old = trees.floats(request.revise(request.params, value))
    grads, given, start = arrays.on_device((grads, state, old))
    start = inner.like_gradients(start, grads, depth)
    with mistakes.naming_a_foreign_state(tx, state, old), calls.telling(told):
        updates, new_state = keywords.update(
            tx, grads, given, start, offered, request.tx_kwargs
        )
        new = arrays.cast_like(apply_updates(start, updates), old)
    mistakes.warn_of_trained_statistics(tx, given, start)
    held = filter(checks.is_array, jax.tree.leaves(state))
    if not all(map(arrays.is_on_device, held)):
        new_state = arrays.store_like(new_state, state)
    return trees.merge(request.params, new), new_state, value


def _for_window(
    call: Call, loss: Loss | Array, weighing: lower.Weighing | None
) -> tuple[Array, calls.OfLoss]:
    """A call's weight, and what else a window has to know of its loss."""
    if weighing is None:
        own = (
            loss
            if isinstance(loss, Loss)
            else Loss(loss, call.num_rows, call.settings.reduction)
        )
        is_weighted = own is loss and own.reduction is ReduceOp.MEAN
        return own.weight, calls.OfLoss(own.reduction, False, is_weighted)
    reduction, weight, _, divisor, _, obstacle = weighing
    return weight, calls.OfLoss(
        reduction,
        True,
        reduction is ReduceOp.MEAN,
        divisor,
        obstacle,
        call.settings.axes,
    )


def _with_maxima(
    settings: Settings, model: object, windows: Sequence[WindowState]
) -> Settings:
    """Has the loop keep the maxima that the windows inside an optimizer keep."""
    largest = {
        path
        for window in windows
        for path, x in jax.tree.leaves_with_path(window.grad_sum, _sums.is_total)
        if isinstance(x, Largest)
    }
    if not largest or settings.keep_max is not None:
        return settings
    mask = jax.tree.map_with_path(lambda path, _: path in largest, model)
    return dataclasses.replace(settings, keep_max=mask)
