"""What a step computes: a gradient, and an update now or when the window closes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import ArrayTree, Axes, Fun, Leaf, Path, PyTree, Total
from jaccum._core import accumulator, align
from jaccum._core import sums as _sums
from jaccum._core.accumulator import Offer
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._microbatch import gradient, mesh, parameters, placement
from jaccum._microbatch.call import Call
from jaccum._microbatch.settings import Settings
from jaccum._optimizer import inner
from jaccum._optimizer import window as _window
from jaccum._optimizer.lazy import apply_updates
from jaccum._optimizer.state import WindowState, is_window
from jaccum._optimizer.window import Window
from jaccum._rows.slices import densify
from jaccum._step import layout

Result = tuple[PyTree, PyTree, PyTree]


def floats(params: PyTree) -> PyTree:
    """`params`, with `None` for the leaves that are not floating-point arrays."""

    def keep(x: Leaf) -> Leaf:
        shaped = checks.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
        return x if shaped and jnp.issubdtype(x.dtype, jnp.inexact) else None

    return jax.tree.map(keep, params)


def directly(
    settings: Settings,
    tx: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> Result:
    """One update from one call."""
    args = (inner.trained(params, state), *args)
    windows = list(filter(is_window, jax.tree.leaves(state, is_window)))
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
    old = floats(params)
    grads, given, start = arrays.on_device((grads, state, old))
    start = inner.like_gradients(start, grads)
    updates, new_state = tx.update(
        grads, given, start, **(extra if _takes_extras(tx) else {})
    )
    new = arrays.cast_like(apply_updates(start, updates), old)
    if not all(
        arrays.is_on_device(x) for x in jax.tree.leaves(state) if checks.is_array(x)
    ):
        new_state = arrays.store_like(new_state, state)
    return _merge(params, new), new_state, value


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
        given = _merge(args[0], params), *args[1:]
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


def _merge(tree: PyTree, changes: PyTree) -> PyTree:
    """`tree`, with the leaves that are not `None` in `changes`."""
    by_path = dict(jax.tree.leaves_with_path(changes))
    return jax.tree.map_with_path(by_path.get, tree)


def through_window(
    settings: Settings,
    window: Window,
    params: PyTree,
    state: WindowState,
    /,
    *args: PyTree,
    flush: ArrayLike = False,
    **kwargs: PyTree,
) -> Result:
    """Adds this call's gradient into the window's sum, and updates if that closes."""
    _window.check_state(state)
    model = inner.trained(params, state.inner_state)
    args, opened = (model, *args), _window.fetch(state)
    leaves = window.leaves(opened, floats(params), floats(model))
    paths = [path for path, _ in jax.tree.leaves_with_path(model)]
    frozen = [path in leaves.frozen for path in paths]
    totals = dict(jax.tree.leaves_with_path(opened.grad_sum, _sums.is_total))
    settings = _like_sums(settings, model, [totals.get(path) for path in paths])
    call = Call(settings, args, kwargs)
    current, unbound = mesh.unbound_axes(call)
    layout.check_replicas(state, current, unbound)
    found = {paths[x.leaf]: x for x in parameters.find(call, frozen)}
    _check_sums(found, totals, leaves, stacked=bool(unbound))

    # `should_skip` has to see a gradient before any of it is added.
    dense = {} if window.should_skip else totals
    dense = {path: x for path, x in dense.items() if not _sums.is_total(x)}
    added = gradient.add_to(settings, args, kwargs, list(map(dense.get, paths)), frozen)
    window.check_loss(added.loss.reduction)
    if added.loss.reduction is ReduceOp.MEAN:
        accumulator.warn_of_overflow(opened.grad_sum)
    structure = jax.tree.structure(model)
    sums = _merge(opened.grad_sum, structure.unflatten(added.sums))

    def accept(
        own: WindowState, params: PyTree, grads: ArrayTree, loss: Loss
    ) -> WindowState:
        mean = loss.reduction is ReduceOp.MEAN
        weight = loss.weight if mean else 1  # A sum counts whatever it weighs.
        offered = Offer(align.align(own.grad_sum, grads), weight=weight)
        return window.add(own, window.screen(own, offered, params), loss.value)

    old, new = floats(params), opened._replace(grad_sum=sums)
    grads = structure.unflatten(added.grads)
    with (
        jax.sharding.use_abstract_mesh(current) if unbound else contextlib.nullcontext()
    ):
        new = layout.per_replica(accept, unbound, new, old, grads, added.loss)
        moved, new = window.apply(
            state,
            new,
            old,
            leaves._replace(dtypes={path: x.grad_dtype for path, x in found.items()}),
            lambda sums: _join(sums, found, window.axes, unbound),
            flush,
        )
    return _merge(params, moved), layout.pin(new, current, unbound), added.value


def _like_sums(settings: Settings, model: PyTree, totals: Sequence[Total]) -> Settings:
    """Has the loop keep each leaf as the window does."""
    structure = jax.tree.structure(model)
    return dataclasses.replace(
        settings,
        dtype=structure.unflatten(getattr(x, "dtype", None) for x in totals),
        keep_max=structure.unflatten(isinstance(x, Largest) for x in totals),
    )


def _check_sums(
    found: dict[Path, parameters.Parameter],
    totals: dict[Path, Total],
    leaves: inner.Leaves,
    stacked: bool,
) -> None:
    for path in [*found, *totals]:
        total, param = totals.get(path), leaves.params.get(path)
        if total is None or param is None:
            problem = "has no sum" if total is None else "has a sum, but is not trained"
        elif not _sums.is_total(total) and total.shape[stacked:] != param.shape:
            problem = f"has shape {param.shape}, but its sum {total.shape[stacked:]}"
        else:
            continue
        raise ValueError(
            f"{checks.leaf_name('params', path)} {problem} in `opt_state`. Pass the "
            "state that `step.init` made from these parameters."
        )


def _join(
    sums: ArrayTree, found: dict[Path, parameters.Parameter], axes: Axes, unbound: Axes
) -> ArrayTree:
    """Makes one sum of the replicas' sums, laid out as its gradient has to be."""

    def join(path: Path, total: Total) -> Total:
        place = (
            None if _sums.is_total(total) or path not in found else found[path].place
        )
        if place and place.spans(unbound):
            total = placement.gather(total, place, unbound)
        elif unbound:
            total = _sums.over_leading_axis(total)
        total = _sums.over_replicas(total, tuple(filter(mapped.is_bound, axes)))
        return place.shard(total) if place else total

    return jax.tree.map_with_path(join, sums, is_leaf=_sums.is_total)
