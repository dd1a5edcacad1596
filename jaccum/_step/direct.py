"""A step over any optimizer but `accumulate`: one update from one call."""

import dataclasses
from collections.abc import Sequence

import jax
import optax

from jaccum._base import arrays, checks
from jaccum._base.types import PyTree, Tree
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._core import sums as _sums
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._lower import dispatch
from jaccum._optimizer import inner, keywords, lookahead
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
    call = Call(dataclasses.replace(settings, in_window=bool(windows)), args, kwargs)
    value, grads = dispatch.value_and_grad(call)

    loss, functions = (
        objective.loss_of(value),
        objective.functions(settings, args, kwargs),
    )
    offered: dict[str, object] = {"value": objective.scalar(loss)}
    offered |= {name: functions[name] for name in keywords.functions_needed(state)}
    mistakes.warn_of_inner_windows(state, isinstance(loss, Loss))
    if windows:  # `tx` wraps an `accumulate`, whose calls count by their weights.
        if not isinstance(loss, Loss):
            loss = Loss(loss, call.num_rows, settings.reduction)
        offered |= {"weight": loss.weight} if loss.reduction is ReduceOp.MEAN else {}
        offered |= {"_loss": loss}

    old = trees.floats(request.revise(request.params, value))
    grads, given, start = arrays.on_device((grads, state, old))
    start = inner.like_gradients(start, grads, depth)
    with mistakes.naming_a_foreign_state(tx, state, old):
        updates, new_state = keywords.update(
            tx, grads, given, start, offered, request.tx_kwargs
        )
        new = arrays.cast_like(apply_updates(start, updates), old)
    mistakes.warn_of_trained_statistics(tx, given, start)
    held = filter(checks.is_array, jax.tree.leaves(state))
    if not all(map(arrays.is_on_device, held)):
        new_state = arrays.store_like(new_state, state)
    return trees.merge(request.params, new), new_state, value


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
