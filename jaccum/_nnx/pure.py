"""A function of NNX objects as a pure function, which the plain entry points can run.

Variables in `wrt` are its argument 0, those that it changes are its state, each random
stream gives it a key, and all other variables are only read.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax import Array, lax
from jax.core import Tracer

from jaccum._base import checks, jit, keys
from jaccum._base.types import PyTree, Tree
from jaccum._call import call, results
from jaccum._call.settings import Argument, Settings
from jaccum._jaxpr import flow, jaxprs
from jaccum._nnx import rules as _rules
from jaccum._nnx.objects import Arguments, Slot, Variables, by_kind, flat

_T = TypeVar("_T")


class _MoreState(Exception):
    """`fun` has changed a variable in a way that the loop was not set up for."""


class Pure:
    """One traced call.

    Attributes:
        streams: For each random stream, the path of its count by that of its key.
        changed: The variables that `fun` has been seen to change.
        overwritten: The parameters that `fun` replaces whatever the batch is, as
            `nnx.WeightNorm` does. Every microbatch gets the old value, and the state
            brings the new one out.
        reset: The metrics' sums that `fun` starts anew. They come in as zeros, since
            what adds up over replicas is each one's change.
    """

    def __init__(
        self,
        settings: Settings,
        rules: _rules.Rules,
        params: nnx.State,
        arguments: Arguments,
    ) -> None:
        self.settings, self.rules, self.arguments = settings, rules, arguments
        self.params = flat(nnx.State({0: params}))
        self.variables = self.params | flat(arguments.state)
        _rules.check(rules, self.variables, arguments)
        self.changed, self.overwritten = set[PathParts](), set[PathParts]()
        self.reset, self._zeroed = set[PathParts](), set[PathParts]()

        self.given: dict[Argument, object] = {
            **dict(enumerate(arguments.args)),
            **arguments.kwargs,
        }
        self.first = self._find("fun", 0)
        at = settings.state_argnum
        self.state_at = None if at is None else self._find("state_argnum", at)
        self.given[self.first] = params
        self.call = call.Call(settings, *by_kind(self.given))
        size = settings.microbatch_size or self.call.num_rows
        # A loss that is read, or is not split, draws what `nnx.value_and_grad` would.
        is_split = settings.is_declared and (
            bool(settings.axes) or size < self.call.num_rows
        )
        replicas = self.call.replicas
        count = lax.axis_size(replicas.bound) * replicas.count(replicas.mapped)
        is_carried = settings.carry_state
        self._combines = (settings.is_declared or is_carried) and (
            count > 1 or (size < self.call.num_rows and not is_carried)
        )
        self.streams = {
            path: (*path[:-1], "count")
            for path, x in self.variables.items()
            if is_split and isinstance(x, nnx.RngKey) and path not in self.params
            if (*path[:-1], "count") in self.variables
        }

    def _find(self, option: str, entry: Argument) -> Argument:
        return call.find(self.settings.fun, option, entry, self.given)

    def run(
        self, entry: Callable[[Settings, list[object], dict[str, object]], _T]
    ) -> _T:
        """Calls `entry(settings, args, kwargs)` for the pure function.

        Argument 0 is the parameters' `nnx.State`. `entry` may unwrap its variables.
        """
        while True:
            try:
                return entry(*self._prepare())
            except _MoreState:  # Only a trace shows what `fun` changes.
                continue

    def finish(self, value: PyTree) -> tuple[PyTree, Variables]:
        """From the pure function's value: `fun`'s, and the variables to write back."""
        loss, (carried, state), *aux = value
        changes = {path: x for path, x in carried.items() if path in self.changed}
        # A stream gives each call one key, whatever its microbatches draw or skip.
        for key, count in self.streams.items():
            if self.changed & {key, count}:
                changes[count] = jax.tree.map(lambda n: n + 1, self.variables[count])
        value = (loss, *([] if self.state_at is None else [state]), *aux)
        return value if len(value) > 1 else loss, changes

    def _is_carried(self, path: PathParts) -> bool:
        if path in self.params:
            return path in self.overwritten
        if (*path[:-1], "key") in self.streams:
            return False
        # Expecting the usual changes spares most models a second trace.
        x = self.variables[path]
        usual = nnx.BatchStat | nnx.RngState | nnx.metrics.MetricState
        return isinstance(x, usual) or _rules.has_keys(x) or path in self.changed

    def _prepare(self) -> tuple[Settings, list[object], dict[str, object]]:
        carried = {k: x for k, x in self.variables.items() if self._is_carried(k)}
        carried |= {k: jax.tree.map(jnp.zeros_like, carried[k]) for k in self.reset}
        self._zeroed = {*self.reset}
        drawn = {
            key: _draw(self.variables[key], self.variables[count])
            for key, count in self.streams.items()
        }
        taken = {*self.params, *carried, *drawn}
        read = {k: x for k, x in self.variables.items() if k not in taken}

        @functools.wraps(self.settings.fun, updated=())
        def pure(*args: object, **kwargs: PyTree) -> object:
            return self._microbatch(*args, **kwargs)

        settings = dataclasses.replace(
            self.settings,
            fun=pure,
            key_argnums=(*self.settings.key_argnums, "_drawn"),
            state_argnum="_state",
            state_reduction=(
                {path: self._rule(path) for path in carried},
                self.settings.state_reduction,
            ),
        )
        given = self.given | ({} if self.state_at is None else {self.state_at: None})
        given |= {"_drawn": drawn, "_read": read, "_state": (carried, self.call.state)}
        return settings, *by_kind(given)

    def _rule(self, path: PathParts) -> str | None:
        if path in self.params:  # All microbatches and replicas have the same value.
            return None
        return _rules.rule_of(path, self.rules, self.variables)

    def _microbatch(
        self,
        /,
        *args: object,
        _drawn: Variables,
        _read: Variables,
        _state: tuple[Variables, object],
        **kwargs: object,
    ) -> object:
        """`fun` as a pure function, which returns its changes as state."""
        given: dict[Argument, object] = {**dict(enumerate(args)), **kwargs}
        carried, state = _state
        params = like(self.given[self.first], given[self.first])
        given[self.first] = Slot(0)
        given |= {} if self.state_at is None else {self.state_at: state}
        old = _drawn | _read | carried | flat(nnx.State({0: params}))

        returned, new, changed, replaced = _watch(
            functools.partial(self._call, given), old
        )
        if params_changed := changed.intersection(self.params) - self.changed:
            self._sort_changed_params(params_changed, given, old)
        self.changed |= changed
        if any(self._is_carried(path) for path in changed - set(carried)):
            raise _MoreState
        if self._combines:
            self._sort_metrics(changed, replaced)
        loss, state, aux = results.unpack(self.settings, returned)
        value = loss, ({path: new[path] for path in carried}, state)
        return (*value, aux) if self.settings.has_aux else value

    def _call(
        self, given: dict[Argument, object], variables: Variables
    ) -> tuple[object, Variables]:
        objects = nnx.merge(self.arguments.graph, nnx.from_flat_state(variables))
        args, kwargs = jax.tree.map(
            lambda x: objects[x.number] if isinstance(x, Slot) else x,
            by_kind(given),
            is_leaf=lambda x: isinstance(x, Slot),
        )
        returned = self.settings.fun(*args, **kwargs)
        return returned, self._same_variables(flat(nnx.state(objects)))

    def _sort_metrics(
        self, changed: set[PathParts], replaced: Callable[[PathParts], bool]
    ) -> None:
        """Finds the sums that are `reset`, and refuses metrics that have no rule."""
        kind = nnx.metrics.MetricState
        metrics = {x for x in changed if isinstance(self.variables[x], kind)}
        sums = {x for x in metrics - self.reset if self._rule(x) == "sum"}
        self.reset.update(filter(replaced, sums))
        if self.reset != self._zeroed:
            raise _MoreState
        if unknown := [x for x in metrics if self._rule(x) is None]:
            raise ValueError(
                f"{self.arguments.name(min(unknown))} is a part of a metric that "
                "jaccum cannot add up over replicas, or over microbatches with "
                "`carry_state=False`. Return its values in `aux`, and update the "
                "metric from those; or leave `reduction` and `carry_state` out."
            )

    def _sort_changed_params(
        self, paths: set[PathParts], given: dict[Argument, object], old: Variables
    ) -> None:
        """Keeps the changes that all microbatches make alike, and refuses others."""
        settings = self.settings
        own = [self._find("batch_argnums", x) for x in settings.batch_argnums]
        own += [self._find("key_argnums", x) for x in settings.key_argnums]
        varying = [given[k] for k in own], {k: old[k] for k in self.streams}
        arrays, structure = jax.tree.flatten(jit.hide(varying))

        def new_values(arrays: list[Array]) -> object:
            arguments, drawn = jit.reveal(structure.unflatten(arrays))
            variables = jax.tree.map(lambda x: x, old | drawn)  # `fun` writes to them.
            _, new = self._call(
                given | dict(zip(own, arguments, strict=True)), variables
            )
            return [new[path] for path in paths]

        if not checks.depends(new_values, arrays):
            self.overwritten |= paths
            return
        raise ValueError(
            f"`fun` changes {self.arguments.name(min(paths))} in place, and the change "
            "would be lost, because it is being differentiated. Leave it out of `wrt`, "
            "or change it outside `fun`."
        )

    def _same_variables(self, new: Variables) -> Variables:
        """`new` in the structure that the variables came in, which it has to fit."""
        before, after = (
            {path: jax.tree.structure(x).num_leaves for path, x in variables.items()}
            for variables in (self.variables, new)
        )
        if differences := before.items() ^ after.items():
            raise ValueError(
                "`fun` adds, removes or extends "
                f"{self.arguments.name(min(differences)[0])}, but every microbatch "
                "needs the same variables. Create it before the call. Take what is "
                "sown out again with `nnx.pop`, and return it in `aux`."
            )
        return like(self.variables, new)


def like(model: Tree, tree: object) -> Tree:
    """The leaves of `tree` in the structure of `model`, with or without variables."""
    return jax.tree.structure(model).unflatten(jax.tree.leaves(tree))


def _draw(key: Tree, count: nnx.Variable | Array) -> Tree:
    """A stream's next key. One that is split over layers has a key for each."""

    def draw(x: Array) -> Array:
        counts = jnp.broadcast_to(count[...], x.shape).reshape(-1)
        return jax.vmap(keys.fold_in)(x.reshape(-1), counts).reshape(x.shape)

    return jax.tree.map(draw, key)


def _watch(
    run: Callable[[Variables], tuple[_T, Variables]], old: Variables
) -> tuple[_T, Variables, set[PathParts], Callable[[PathParts], bool]]:
    """Calls `result, new = run(old)`, and also says which variables it has changed.

    The last result tells whether a variable's new value owes nothing to its old one.
    Flax's transforms write every array back, changed or not, so only the program tells.
    """

    def traced(variables: Variables) -> tuple[Variables, _T]:
        result, new = run(jit.reveal(variables))
        new = jit.hide(jit.numbers_to_arrays(new), checks.is_array)
        return new, jit.hide(result, lambda x: isinstance(x, Tracer))

    old = jit.hide(old, checks.is_array)
    program, structure = jaxprs.trace(traced, old)
    paths = [path for path, x in old.items() for _ in jax.tree.leaves(x)]
    changed = {path for i, path in enumerate(paths) if jaxprs.source(program, i) != i}
    leaves = jaxprs.run(program, jax.tree.leaves(old))
    new, result = jit.reveal(structure.unflatten(leaves))

    def replaced(path: PathParts) -> bool:
        given = [frozenset({path}) if x == path else flow.NONE for x in paths]
        labels = zip(paths, flow.Flow().run(program, given), strict=False)
        return not any(own for x, own in labels if x == path)

    return result, new, changed, replaced
