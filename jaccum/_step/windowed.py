"""A step over `accumulate`: adds into the window's sum, and updates if it closes."""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaccum._base import checks, mapped
from jaccum._base.types import ArrayTree, Axes, Path, PyTree, Total
from jaccum._core import accumulator, align
from jaccum._core import sums as _sums
from jaccum._core.accumulator import Offer
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._microbatch import gradient, mesh, parameters, placement
from jaccum._microbatch.call import Call
from jaccum._microbatch.settings import Settings
from jaccum._optimizer import inner, lookahead
from jaccum._optimizer import window as _window
from jaccum._optimizer.state import WindowState
from jaccum._optimizer.window import Window
from jaccum._step import layout, trees

Result = tuple[PyTree, PyTree, PyTree]


def step(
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
    model = lookahead.unwrap(params, state.inner_state).params
    args, opened = (model, *args), _window.fetch(state)
    leaves = window.leaves(opened, trees.floats(params), trees.floats(model))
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
    sums = trees.merge(opened.grad_sum, structure.unflatten(added.sums))

    def accept(
        own: WindowState, params: PyTree, grads: ArrayTree, loss: Loss
    ) -> WindowState:
        mean = loss.reduction is ReduceOp.MEAN
        weight = loss.weight if mean else 1  # A sum counts whatever it weighs.
        offered = Offer(align.align(own.grad_sum, grads), weight=weight)
        return window.add(own, window.screen(own, offered, params), loss.value)

    old, new = trees.floats(params), opened._replace(grad_sum=sums)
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
    return trees.merge(params, moved), layout.pin(new, current, unbound), added.value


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
