"""Calls a step: compiles it for the arguments' layout, and donates their buffers.

This runs on every call, over every leaf of the parameters and the state. So it looks at
the set of the leaves' types, and at single leaves only where that set gives a reason.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaccum._base import checks, jit
from jaccum._base.types import PyTree
from jaccum._step import layout

Result: TypeAlias = tuple[PyTree, PyTree, PyTree]
"""The new parameters, the new state of the optimizer, and the value."""


class Compiled:
    """`run(params, opt_state, *args, **kwargs)`, compiled."""

    def __init__(self, run: Callable[..., Result], donate: bool) -> None:
        def compile_for(shardings: layout.Shardings) -> jit.Jitted[Result]:
            def train_step(*args: object, **kwargs: object) -> Result:
                params, state, value = run(*args, **kwargs)
                return *layout.restore_shardings((params, state), shardings), value

            return jit.Jitted(train_step, donate=(0, 1) if donate else ())

        self._jitted = functools.lru_cache(maxsize=8)(compile_for)
        self._donate = donate

    def __call__(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        own: Mapping[str, object],
    ) -> Result:
        """Runs the step. `own` are further keywords, which the step itself has made."""
        held, leaves, kinds = _held(args)
        rest = jax.tree.leaves((args[2:], kwargs))
        if self._donate:
            _check_alive(held, leaves)
            held = _for_donation(held, leaves, rest)
        jitted = self._jitted(layout.auto_shardings(leaves, kinds))
        with jit.allow_own_scalars(kinds.union(map(type, rest))):
            return jitted(*held, *args[2:], **kwargs, **own)

    def lower(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> jax.stages.Lowered:
        held, leaves, kinds = _held(args)
        jitted = self._jitted(layout.auto_shardings(leaves, kinds))
        return jitted.lower(*held, *args[2:], **kwargs)


def _held(args: Sequence[object]) -> tuple[Sequence[object], list[object], set[type]]:
    """The parameters and the state, their leaves, and the types of those."""
    leaves = jax.tree.leaves(args[:2])
    kinds = set(map(type, leaves))
    if kinds.isdisjoint((int, float, bool)):
        return args[:2], leaves, kinds
    # A number in the state changes from call to call, so it must not be compiled in.
    held = args[0], jit.numbers_to_arrays(args[1], jit.is_number)
    leaves = jax.tree.leaves(held)
    return held, leaves, set(map(type, leaves))


def _check_alive(held: Sequence[object], leaves: list[object]) -> None:
    """Looks at the first and the last array, since a call uses up all or none."""
    for ordered in (leaves, reversed(leaves)):
        x = next((x for x in ordered if isinstance(x, Array)), None)
        if x is not None and not isinstance(x, Tracer) and x.is_deleted():
            is_param = any(x is y for y in jax.tree.leaves(held[0]))
            raise ValueError(
                f"`{'params' if is_param else 'opt_state'}` has been deleted: with "
                "`donate=True`, a call uses up the parameters and the state that it is "
                "given. Pass those that the last call returned. To keep the old ones, "
                "pass a copy, `jax.tree.map(jnp.copy, params)`, or leave `donate` out."
            )


def _for_donation(
    held: Sequence[object], leaves: list[object], rest: list[object]
) -> Sequence[object]:
    """Copies an array that the call gets twice, because donating it would end both."""
    distinct = set(map(id, leaves))
    if len(distinct) == len(leaves) and distinct.isdisjoint(map(id, rest)):
        return held
    seen = set(map(id, rest))

    def unshare(x: object) -> object:
        is_shared = id(x) in seen
        seen.add(id(x))
        return jnp.copy(x) if is_shared and isinstance(x, Array) else x

    return jax.tree.map(unshare, held)


def flush_keyword(
    flush: ArrayLike | jax.ShapeDtypeStruct, has_window: bool
) -> dict[str, object]:
    """`flush` as an array, so that another value does not compile again."""
    if not isinstance(flush, jax.ShapeDtypeStruct):
        flush = checks.flag("flush", flush)
    if has_window:
        return {"flush": np.array(flush) if isinstance(flush, np.bool_) else flush}
    if flush is not np.False_:
        raise ValueError(
            "`flush` closes a window, but `tx` is not from `jaccum.accumulate`. "
            "Put `accumulate` outermost, or leave `flush` out."
        )
    return {}


def tx_keyword(tx_kwargs: Mapping[str, object] | None) -> dict[str, object]:
    """`tx_kwargs`, with arrays for the numbers that change from call to call."""
    if tx_kwargs is None:
        return {}
    if not isinstance(tx_kwargs, Mapping):
        raise TypeError(
            f"`tx_kwargs` is {checks.describe(tx_kwargs)}. Pass a dict of keywords for "
            '`tx.update`, such as `{"value": validation_loss}`.'
        )
    given = jit.numbers_to_arrays(dict(tx_kwargs), lambda x: isinstance(x, float))
    if jit.is_number(weight := tx_kwargs.get("weight")):
        checks.weight(weight, jnp.float32)
    for name in given.keys() & {"value", "weight", "local_step", "flush"}:
        given[name] = jit.numbers_to_arrays(given[name], jit.is_number)
    return {"tx_kwargs": given}


def take_tx_kwargs(kwargs: dict[str, PyTree]) -> dict[str, object]:
    """Takes what the two functions above made out of the keywords for `fun`."""
    flush = {"flush": kwargs.pop("flush")} if "flush" in kwargs else {}
    return flush | kwargs.pop("tx_kwargs", {})
