"""`train_step` for an NNX model and its `nnx.Optimizer`."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from jaccum._base import checks
from jaccum._base.interrupts import deferred_once_donated
from jaccum._base.types import PyTree
from jaccum._call.settings import Settings
from jaccum._nnx import objects
from jaccum._nnx.objects import Arguments
from jaccum._nnx.pure import Pure, like
from jaccum._nnx.rules import Rules
from jaccum._optimizer.api import Accumulating
from jaccum._optimizer.state import has_updated
from jaccum._step import compiled, layout, train, trees
from jaccum._step.request import Request

# The options that are laid out like the parameters, and which of them may be functions.
_MASKS = ("sparse", "keep_max")
_TREES = (*_MASKS, "dtype", "grad_dtype", "grad_sharding")


class TrainStep:
    """What `jaccum.nnx.train_step` returns."""

    def __init__(
        self,
        settings_for: Callable[[optax.GradientTransformation], Settings],
        rules: Rules,
        donate: bool,
    ) -> None:
        def prepare(
            tx: optax.GradientTransformation,
        ) -> tuple[Settings, compiled.Compiled]:
            settings = settings_for(tx)
            run = functools.partial(_run, settings, rules, tx)
            return settings, compiled.Compiled(run, donate)

        self._prepare = functools.lru_cache(maxsize=8)(prepare)
        self._placed: weakref.WeakSet[nnx.Optimizer] = weakref.WeakSet()
        self._guard = deferred_once_donated if donate else contextlib.nullcontext

    def __call__(
        self,
        model: object,
        optimizer: nnx.Optimizer,
        *args: object,
        flush: ArrayLike = False,
        tx_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> PyTree:
        """Trains on one more batch, in place, and returns `fun`'s value."""
        step, found, given = self._arguments(model, optimizer, args, kwargs)
        with self._guard(given[:2]):
            params, opt_state, (value, changes) = step(
                given,
                compiled.tx_keyword(nnx.as_pure(tx_kwargs)),
                compiled.flush_keyword(flush, isinstance(optimizer.tx, Accumulating)),
            )
            nnx.update(model, params)
            nnx.update(found, nnx.from_flat_state(changes))
            _store(optimizer, opt_state[1])
            optimizer.step.set_value(opt_state[0])
            self._placed.add(optimizer)
        return value

    def lower(
        self,
        model: object,
        optimizer: nnx.Optimizer,
        *args: object,
        flush: ArrayLike = False,
        tx_kwargs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> jax.stages.Lowered:
        """The step's program, for its memory and cost. It changes nothing."""
        step, _, given = self._arguments(model, optimizer, args, kwargs)
        keywords = compiled.tx_keyword(nnx.as_pure(tx_kwargs))
        keywords |= compiled.flush_keyword(
            flush, isinstance(optimizer.tx, Accumulating)
        )
        return step.lower(given, keywords)

    def merge(self, optimizer: nnx.Optimizer) -> None:
        """Adds up the replicas' open windows in place, for a checkpoint."""
        _check_optimizer(optimizer)
        if isinstance(optimizer.tx, Accumulating):
            _store(optimizer, layout.merge(nnx.as_pure(optimizer.opt_state)))
            self._placed.discard(optimizer)

    def _arguments(
        self,
        model: object,
        optimizer: nnx.Optimizer,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> tuple[compiled.Compiled, list[object], tuple[object, ...]]:
        _check_optimizer(optimizer)
        tx, state = optimizer.tx, nnx.as_pure(optimizer.opt_state)
        settings, step = self._prepare(tx)
        found, params, arguments = objects.take_apart(
            settings, optimizer.wrt, (model, *args), kwargs
        )
        # `nnx.Optimizer` has called `tx.init`, which knows nothing of the step's mesh.
        is_merged = isinstance(tx, Accumulating) and not jnp.ndim(state.grad_count)
        is_new = settings.grad_sharding is not None and optimizer not in self._placed
        if is_new or (is_merged and settings.axes):
            sharding = nnx.as_pure(settings.grad_sharding)
            pure = dataclasses.replace(settings, grad_sharding=sharding)
            placed = train.layout_for(tx, pure, nnx.as_pure(params), state)
            if placed.axes:
                state = placed.split(state) if is_merged else state
            elif is_new:
                state = placed.split(state)
        return step, found, (params, (optimizer.step.get_value(), state), arguments)


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"`optimizer` is {checks.describe(optimizer)}. Pass "
            "`nnx.Optimizer(model, tx, wrt=nnx.Param)` after the model."
        )


def _store(optimizer: nnx.Optimizer, state: object) -> None:
    variables = checks.find(optimizer.opt_state, nnx.Variable)
    structure = jax.tree.structure(
        optimizer.opt_state, lambda x: isinstance(x, nnx.Variable)
    )
    for variable, value in zip(variables, structure.flatten_up_to(state), strict=True):
        variable.set_raw_value(value)


def _run(
    settings: Settings,
    rules: Rules,
    tx: optax.GradientTransformation,
    params: nnx.State,
    opt_state: tuple[jax.Array, object],
    arguments: Arguments,
    **keywords: object,
) -> compiled.Result:
    """The plain step on bare arrays, which is how `optimizer.update` runs `tx`."""
    pure, old = Pure(settings, rules, params, arguments), nnx.as_pure(params)
    tx_kwargs, (count, state) = compiled.take_tx_kwargs(keywords), opt_state

    def overwritten(value: object) -> nnx.State:
        changes = pure.finish(value)[1]
        found = {path[1:]: changes[path] for path in pure.overwritten}
        return nnx.as_pure(nnx.from_flat_state(found))

    def update(
        settings: Settings, args: list[object], kwargs: dict[str, object]
    ) -> compiled.Result:
        request = Request(
            _for_arrays(settings, params, tx),
            old,
            args[1:],
            kwargs,
            tx_kwargs,
            revise=lambda params, value: trees.merge(params, overwritten(value)),
        )
        return train.update(tx, state, request)

    new, state, value = pure.run(update)
    if isinstance(tx, Accumulating):
        # A window's gradients are all taken at the same point, as one batch's are.
        closed = has_updated(state)
        paths = jax.tree.leaves_with_path(overwritten(value))
        before, after = (dict(jax.tree.leaves_with_path(x)) for x in (old, new))
        kept = {path: jnp.where(closed, after[path], before[path]) for path, _ in paths}
        new = trees.replace(new, kept)
    value, changes = pure.finish(value)
    changes = {path: x for path, x in changes.items() if path not in pure.overwritten}
    return like(params, new), (count + 1, state), (value, changes)


def _for_arrays(
    settings: Settings, params: nnx.State, tx: optax.GradientTransformation
) -> Settings:
    """Takes the variables out of the options that are laid out like `params`."""
    trees = {name: getattr(settings, name) for name in _TREES}
    for name in _MASKS:
        is_windows = name == "keep_max" and isinstance(tx, Accumulating)
        if trees[name] is not None and not is_windows:
            flags = checks.mask(name, trees[name], params)
            trees[name] = jax.tree.structure(params).unflatten(flags)
    return dataclasses.replace(settings, **nnx.as_pure(trees))
