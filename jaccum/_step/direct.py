"""A step over any other optimizer: one update from one call."""

import dataclasses
import inspect
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaccum._base import arrays, checks
from jaccum._base.types import ArrayTree, Fun, Leaf, PyTree
from jaccum._core import sums as _sums
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._microbatch import gradient
from jaccum._microbatch.call import Call
from jaccum._microbatch.settings import Settings
from jaccum._optimizer import inner, lookahead
from jaccum._optimizer.state import WindowState
from jaccum._rows.slices import densify
from jaccum._rows.updates import apply_updates
from jaccum._step import trees

Result = tuple[PyTree, PyTree, PyTree]


def step(
    settings: Settings,
    tx: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> Result:
    """One update from one call."""
    model, depth = lookahead.unwrap(params, state)
    args, windows = (model, *args), checks.find(state, WindowState)
    settings = _with_maxima(settings, args[0], windows)
    value, grads = gradient.value_and_grad(settings, args, kwargs)
    loss, extra = _loss(value), {"value": _scalar(value)}
    if any(map(_is_search, jax.tree.leaves(state, _is_search))):
        extra |= {"grad": grads, "value_fn": _objective(settings, args, kwargs)}
    if windows:  # `tx` wraps an `accumulate`, whose calls count by their weights.
        if not isinstance(loss, Loss):
            call = Call(settings, args, kwargs)
            loss = Loss(loss, call.num_rows, settings.reduction)
        extra |= {"weight": loss.weight} if loss.reduction is ReduceOp.MEAN else {}
        extra |= {"_loss": loss}
    old = trees.floats(params)
    grads, given, start = arrays.on_device((grads, state, old))
    start = inner.like_gradients(start, grads, depth)
    updates, new_state = tx.update(
        grads, given, start, **(extra if _takes_extras(tx) else {})
    )
    new = arrays.cast_like(apply_updates(start, updates), old)
    if not all(
        arrays.is_on_device(x) for x in jax.tree.leaves(state) if checks.is_array(x)
    ):
        new_state = arrays.store_like(new_state, state)
    return trees.merge(params, new), new_state, value


def _with_maxima(
    settings: Settings, model: PyTree, windows: Sequence[WindowState]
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


def _loss(value: PyTree) -> Loss | Array:
    return value[0] if isinstance(value, tuple) else value


def _scalar(value: PyTree) -> Array:
    loss = _loss(value)
    return loss.value if isinstance(loss, Loss) else loss


def _is_search(x: Leaf) -> bool:
    return isinstance(
        x, optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
    )


def _objective(
    settings: Settings, args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> Fun:
    """The whole batch's loss as a function of the parameters, for a line search."""

    def evaluate(params: PyTree) -> tuple[Array, PyTree]:
        given = trees.merge(args[0], params), *args[1:]
        value, grads = gradient.value_and_grad(settings, given, kwargs)
        return _scalar(value), grads

    # JAX's own derivative of the loop would hold every microbatch's activations.
    objective = jax.custom_jvp(lambda params: evaluate(params)[0])

    @objective.defjvp
    def _(primals: ArrayTree, tangents: ArrayTree) -> tuple[Array, Array]:
        value, grads = evaluate(primals[0])
        terms = jax.tree.map(
            lambda g, t: jnp.sum(g * t).real, densify(grads), tangents[0]
        )
        return value, jnp.asarray(optax.tree.sum(terms), value.dtype)

    return objective


def _takes_extras(tx: optax.GradientTransformation) -> bool:
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return True
    given = inspect.signature(tx.update).parameters.values()  # As `MultiSteps` does.
    return any(x.kind is x.VAR_KEYWORD for x in given)
