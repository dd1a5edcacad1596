"""A step over `accumulate`: adds into the window's sum, and updates if it closes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import checks, mapped
from jaccum._base.types import Axes, Path, PyTree, Tree
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._core import accumulator, align, rules
from jaccum._core import sums as _sums
from jaccum._core.accumulator import Offer
from jaccum._core.loss import Loss
from jaccum._core.rules import Largest, ReduceOp
from jaccum._core.sums import LeafSum
from jaccum._loop import placement
from jaccum._loop.parameters import Parameter
from jaccum._lower import lower, parameters
from jaccum._lower import sums as _totals
from jaccum._optimizer import calls, inner, lookahead
from jaccum._optimizer import window as _window
from jaccum._optimizer.state import WindowState
from jaccum._optimizer.window import Window
from jaccum._step import layout, mistakes, objective, trees
from jaccum._step.request import Params, Request


def step(
    window: Window, state: WindowState, request: Request[Params]
) -> tuple[Params, WindowState, PyTree]:
    """Returns the new parameters, the new state and the value."""
    _window.check_state(state)
    extra_args = dict(request.tx_kwargs)
    flush, local_step, weight, value = (
        extra_args.pop(name, None)
        for name in ("flush", "local_step", "weight", "value")
    )
    mistakes.refuse_evaluation_in_window(state, extra_args)
    mistakes.refuse_per_example_optimizer(state)

    model = lookahead.unwrap(request.params, state.inner_state).params
    args, opened = (model, *request.args), _window.fetch(state)
    leaves = window.leaves(opened, trees.floats(request.params), trees.floats(model))
    paths = [path for path, _ in jax.tree.leaves_with_path(model)]
    frozen = [path in leaves.frozen for path in paths]
    totals = dict(jax.tree.leaves_with_path(opened.grad_sum, _sums.is_total))
    settings = _like_sums(request.settings, model, [totals.get(p) for p in paths])
    call = Call(settings, args, request.kwargs)
    current, unbound = call.replicas.mesh, call.replicas.unbound
    layout.check_replicas(state, current, unbound)
    trained = parameters.find(call, frozen)
    found = {paths[x.leaf]: x for x in trained}
    _check_sums(found, totals, leaves, stacked=bool(unbound))

    # A gradient that may yet be dropped or weighed otherwise is not added in the loop.
    waits = window.should_skip or local_step is not None or weight is not None
    by_number = {i: totals[paths[x.leaf]] for i, x in enumerate(trained) if not waits}
    added = _totals.Window(
        trained,
        call.replicas,
        {i: x for i, x in by_number.items() if not _sums.is_total(x)},
    )
    before = None if weight is not None else lambda: window.total_weight(opened)
    result, weighing = lower.add(
        call, added, lower.Window(window.reduction, window.is_single, before)
    )
    reduction = weighing.reduction if weighing else added.loss.reduction
    window.check_loss(calls.OfLoss(reduction, weighing is not None, True))
    if reduction is ReduceOp.MEAN:
        accumulator.warn_of_overflow(opened.grad_sum)
    new_sums, grads = (
        parameters.tree(call, trained, list(map(x.get, range(len(trained)))))
        for x in (added.sums, added.grads)
    )

    def accept(
        own: WindowState,
        params: object,
        grads: object,
        weight: Array,
        factor: Array,
        value: Array,
    ) -> WindowState:
        offered = Offer(
            align.align(own.grad_sum, grads), local_step, weight, None, factor
        )
        return window.add(own, window.check_skip(own, offered, params), value)

    old = trees.floats(request.revise(request.params, result))
    new = opened._replace(grad_sum=trees.merge(opened.grad_sum, new_sums))
    # A window inside this one would get no weight.
    is_weighted = weighing is not None and reduction is ReduceOp.MEAN
    told = calls.OfLoss(reduction, True, True) if is_weighted else None
    with (
        jax.sharding.use_abstract_mesh(current)
        if unbound
        else contextlib.nullcontext(),
        mistakes.naming_a_foreign_state(window.inner, state.inner_state, old),
        calls.telling(told),
    ):
        scalars = _own_scalars(call, added.loss, weighing, objective.loss_of(result))
        scalars = _with_keywords(scalars, reduction, weight, value)
        new = layout.per_replica(accept, unbound, new, old, grads, *scalars)
        moved, new = window.apply(
            state,
            new,
            old,
            leaves._replace(dtypes={path: x.grad_dtype for path, x in found.items()}),
            lambda sums: _join(sums, found, window.axes, unbound),
            False if flush is None else flush,
            extra_args,
            weighing and weighing.divisor,
            weighing is None or weighing.vanishes,
        )
    mistakes.warn_of_trained_statistics(
        window.inner, state.inner_state, old, leaves.frozen
    )
    params = trees.merge(request.params, moved)
    return params, layout.keep_on_replicas(new, current, unbound), result


class _Scalars(NamedTuple):
    """What each replica adds to its window. `factor` multiplies gradient and value."""

    weight: Array
    factor: Array
    value: Array


def _own_scalars(
    call: Call, own: Loss, weighing: lower.Weighing | None, loss: Loss | Array
) -> _Scalars:
    weight = jnp.asarray(own.weight)
    ones = jnp.ones_like(weight)
    if weighing and not weighing.is_mean:  # The replicas have parts of one gradient.
        share = ones / (weight.size * lax.axis_size(call.replicas.bound))
        value = jnp.astype(objective.scalar(loss), weight.dtype) * share
        if weighing.reduction is ReduceOp.SUM:
            return _Scalars(ones, ones, value)
        return _Scalars(weighing.weight * share, ones, value * weighing.weight)
    if own.reduction is ReduceOp.SUM:  # It counts whatever it weighs.
        return _Scalars(ones, ones, own.value)
    return _Scalars(
        weight, jnp.where(weight == 0, 1, weight) if weighing else weight, own.value
    )


def _with_keywords(
    own: _Scalars, reduction: ReduceOp, weight: Array | None, value: Loss | Array | None
) -> _Scalars:
    """Gives each replica its part of the caller's `weight` and `value`."""
    is_mean, dtype = reduction is ReduceOp.MEAN, own.weight.dtype
    if weight is not None:
        checks.weight(weight, dtype)
        total = own.weight.sum()
        share = (
            rules.divide(own.weight, total)
            if is_mean and own.weight.ndim
            else jnp.ones_like(own.weight)
        )
        new = jnp.astype(weight, dtype) * share
        own = _Scalars(
            new,
            jnp.where(own.weight == 0, new, new * rules.divide(own.factor, own.weight)),
            own.value,
        )
    if value is None:
        return own
    value = objective.scalar(value)
    checks.scalar("value", value, "the loss", jnp.floating, jnp.integer)
    part = rules.divide(own.weight, own.factor) / (1 if is_mean else own.weight.size)
    return own._replace(value=jnp.astype(value, dtype) * part)


def _like_sums(
    settings: Settings, model: object, totals: Sequence[LeafSum | None]
) -> Settings:
    """Has the loop keep each leaf as the window does."""
    structure = jax.tree.structure(model)
    return dataclasses.replace(
        settings,
        dtype=structure.unflatten(getattr(x, "dtype", None) for x in totals),
        keep_max=structure.unflatten(isinstance(x, Largest) for x in totals),
    )


def _check_sums(
    found: dict[Path, Parameter],
    totals: dict[Path, LeafSum],
    leaves: inner.Leaves,
    stacked: bool,
) -> None:
    for path in [*found, *totals]:
        total, param = totals.get(path), cast(Array | None, leaves.params.get(path))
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


def _join(sums: Tree, found: dict[Path, Parameter], axes: Axes, unbound: Axes) -> Tree:
    """Makes one sum of the replicas' sums, laid out as its gradient has to be."""

    def join(path: Path, total: LeafSum) -> LeafSum:
        place = None
        if isinstance(total, Array) and path in found:
            place = found[path].place
        if place and place.spans(unbound):
            total = placement.sum_replicas(cast(Array, total), place, unbound)
        elif unbound:
            total = _sums.over_leading_axis(total)
        total = _sums.over_replicas(total, tuple(filter(mapped.is_bound, axes)))
        return place.shard(cast(Array, total)) if place else total

    return jax.tree.map_with_path(join, sums, is_leaf=_sums.is_total)
