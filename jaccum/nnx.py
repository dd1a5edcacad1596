"""`value_and_grad` for Flax NNX models. No other module needs Flax.

A call's NNX objects are taken apart into variables. Those in `wrt` are differentiated,
those that `fun` changes are the loop's state, and all others are only read.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
from jax.core import Tracer

from jaccum._base import checks, jit
from jaccum._base.types import Fun, Leaf, Prefix, PyTree
from jaccum._base.warn import warn
from jaccum._microbatch import api, call, gradient, keys, outputs
from jaccum._microbatch.settings import Argument, Settings
from jaccum._programs import jaxprs

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        "`jaccum.nnx` needs Flax, which could not be imported. Run `pip install flax`, "
        "or install jaccum's `nnx` extra, which also picks a JAX that Flax runs on. "
        "The rest of jaccum works without it."
    ) from error

__all__ = ["value_and_grad"]

_P = ParamSpec("_P")
_Path: TypeAlias = tuple[Leaf, ...]
"""An object's number, which is 0 for the model, and then the attributes in it."""
_Variables: TypeAlias = dict[_Path, PyTree]


def value_and_grad(
    fun: Callable[_P, PyTree],
    *,
    microbatch_size: int | None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    **options: PyTree,
) -> Callable[_P, tuple[PyTree, nnx.State]]:
    """Like `nnx.value_and_grad` on the whole batch, in one microbatch's memory.

    It needs Flax, and `import jaccum.nnx`. It works inside and outside `nnx.jit`.

    Variables that `fun` changes, such as batch statistics, are carried from one
    microbatch to the next and written back. Random streams differ per microbatch,
    replica and call. Both hold for NNX objects in other arguments too. Variables that
    `fun` only reads, such as a frozen base model, are not copied and have no sum.

    Args:
        fun: Takes the model first, and returns the loss or `(loss, aux)`. It may change
            the values of variables, but not add or remove any.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        wrt: An NNX filter of the model's variables to differentiate.
        **options: Those of `jaccum.value_and_grad`. Masks and prefix trees are laid out
            like `nnx.state(model, wrt)`. Unless there is a `state_argnum`,
            `state_reduction` is one rule for all that changes, or a nested mapping
            from some of the model's attributes to rules: `{"router": {"load": "sum"}}`.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`, where `grads` is
            laid out like `nnx.state(model, wrt)`.

    Examples:
        >>> from flax import nnx
        >>> import jaccum.nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> grad_fn = jaccum.nnx.value_and_grad(
        ...     lambda model, rows: model(rows).mean(), microbatch_size=2
        ... )
        >>> _, grads = grad_fn(model, jnp.arange(5.0)[:, None])
        >>> print(f"{grads['kernel'][0, 0]:.1f}")
        2.0
    """
    if "argnums" in options:
        raise TypeError(
            "`argnums` is not an option: the model is argument 0. For "
            "`argnums=nnx.DiffState(0, filter)`, write `wrt=filter`."
        )
    is_models = options.get("state_argnum") is None
    rules = _rules(options.pop("state_reduction", None) if is_models else None)
    settings = api.gradient_settings(fun, microbatch_size=microbatch_size, **options)

    def microbatched(*arguments: PyTree) -> PyTree:
        return _Step(settings, wrt, rules, *arguments).run()

    compiled = jit.Jitted(microbatched)

    @functools.wraps(fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, nnx.State]:
        objects, names, args_and_kwargs = _take_objects(settings, args, kwargs)
        graph, state = nnx.split(objects)
        state = jit.numbers_to_arrays(state)
        value, grads, changes = compiled(graph, state, names, *args_and_kwargs)
        nnx.update(objects, nnx.from_flat_state(changes))
        return value, grads

    return wrapped  # pyright: ignore[reportReturnType]  # It takes `fun`'s arguments.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands among the arguments for one of the NNX objects."""

    number: int


def _is_object(x: Leaf) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_slot(x: Leaf) -> bool:
    return isinstance(x, _Slot)


def _part(given: dict[Argument, PyTree]) -> tuple[list[PyTree], dict[str, PyTree]]:
    args = [x for k, x in given.items() if isinstance(k, int)]
    return args, {k: x for k, x in given.items() if isinstance(k, str)}


def _take_objects(
    settings: Settings, args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> tuple[list[PyTree], list[str], PyTree]:
    """The NNX objects, the model first; their names; and the arguments without them."""
    args, kwargs = call.carry_numbers(settings, args, kwargs)
    given = dict(enumerate(args)) | kwargs
    find = functools.partial(call.find, settings.fun, given=given)
    data = {find("batch_argnums", x) for x in settings.batch_argnums}
    if settings.state_argnum is not None:
        data.add(find("state_argnum", settings.state_argnum))
    first = find("fun", 0)
    objects, names = [given[first]], ["model"]
    given[first] = _Slot(0)

    def take(root: str, path: jax.tree_util.KeyPath, x: Leaf) -> Leaf:
        if not _is_object(x):
            return x
        objects.append(x)
        names.append(checks.leaf_name(root, path))
        return _Slot(len(objects) - 1)

    for k in [k for k in given if k not in data]:
        named = functools.partial(take, call.label(k))
        given[k] = jax.tree.map_with_path(named, given[k], is_leaf=_is_object)
    return objects, names, _part(given)


def _flat(state: PyTree) -> _Variables:
    return dict(nnx.to_flat_state(state))


def _rules(given: Prefix) -> dict[_Path, str]:
    """Each rule of `state_reduction`, by the start of the paths that it is for."""
    given = outputs.check_rules("state_reduction", given, outputs.STATE_RULES)
    flat = _flat(nnx.State({0: given})) if isinstance(given, Mapping) else {(): given}
    return {path: rule for path, x in flat.items() for rule in jax.tree.leaves(x)}


class _MoreState(Exception):
    """`fun` has changed a variable that the loop did not carry."""


class _Step:
    """One traced call.

    Attributes:
        streams: For each random stream, the path of its count by that of its key.
        changed: The variables that `fun` has been seen to change.
    """

    def __init__(
        self,
        settings: Settings,
        wrt: nnx.filterlib.Filter,
        rules: dict[_Path, str],
        graph: nnx.GraphDef[PyTree],
        state: nnx.State,
        names: list[str],
        args: list[PyTree],
        kwargs: dict[str, PyTree],
    ) -> None:
        self.settings, self.rules, self.graph, self.names = (
            settings,
            rules,
            graph,
            names,
        )
        self.variables, self.changed = _flat(state), set[_Path]()
        self.given = dict(enumerate(args)) | kwargs
        self.first = call.find(settings.fun, "fun", 0, self.given)
        self.state_at = settings.state_argnum
        if self.state_at is not None:
            self.state_at = call.find(
                settings.fun, "state_argnum", self.state_at, self.given
            )
        chosen = nnx.filterlib.to_predicate(wrt)
        self.params = {
            path: x
            for path, x in self.variables.items()
            if path[0] == 0 and path[1:] and chosen(path[1:], x)
        }
        self._check(wrt)
        self.given[self.first] = nnx.from_flat_state(
            {path[1:]: x for path, x in self.params.items()}
        )
        self.call = call.Call(settings, *_part(self.given))
        size = settings.microbatch_size or self.call.num_rows
        # An unsplit batch draws the very numbers that `nnx.value_and_grad` would.
        is_split = bool(settings.axes) or size < self.call.num_rows
        self.streams = {
            path: (*path[:-1], "count")
            for path, x in self.variables.items()
            if is_split and isinstance(x, nnx.RngKey) and path not in self.params
            if (*path[:-1], "count") in self.variables
        }

    def _name(self, path: _Path) -> str:
        steps = (f".{k}" if isinstance(k, str) else f"[{k}]" for k in path[1:])
        return self.names[path[0]] + "".join(steps)

    def _check(self, wrt: nnx.filterlib.Filter) -> None:
        for path, x in self.variables.items():
            if getattr(x, "hijax", False) or getattr(x, "ref", False):
                raise TypeError(
                    f"{self._name(path)} is a `hijax` or `ref` variable, but the loop "
                    "can only differentiate and carry plain arrays. Convert with "
                    "`model = nnx.with_vars(model, hijax=False, ref=False)`."
                )
        if not any(map(checks.is_inexact_array, jax.tree.leaves(self.params))):
            raise TypeError(
                f"wrt={wrt!r} selects no floating-point variable of argument 0. Pass "
                "the NNX model first, and a filter of its variables as `wrt`. For a "
                "tree of arrays, use `jaccum.value_and_grad`."
            )
        for start in self.rules:
            if not any(path[: len(start)] == start for path in self.variables):
                raise ValueError(
                    f"`state_reduction` has a rule for {self._name(start)}, where the "
                    "model has no variable. Use the keys of `nnx.state(model)`."
                )

    def run(self) -> tuple[PyTree, nnx.State, _Variables]:
        """The value, the gradient, and the variables to write back."""
        while True:
            try:
                (loss, (carried, state), *aux), grads = self._loop()
                break
            except _MoreState:  # Only a trace shows what `fun` changes.
                continue
        changes = {path: x for path, x in carried.items() if path in self.changed}
        # A stream gives each call one key, whatever its microbatches draw or skip.
        for key, count in self.streams.items():
            if self.changed & {key, count}:
                changes[count] = jax.tree.map(lambda n: n + 1, self.variables[count])
        value = (loss, *([] if self.state_at is None else [state]), *aux)
        return value if len(value) > 1 else loss, grads, changes

    def _is_carried(self, path: _Path) -> bool:
        x = self.variables[path]
        if path in self.params or (*path[:-1], "key") in self.streams:
            return False
        # Expecting the usual changes spares most models a second trace.
        expected = isinstance(x, nnx.BatchStat | nnx.RngState) or _has_keys(x)
        return expected or path in self.changed

    def _rule(self, path: _Path) -> str | None:
        found = (x for start, x in self.rules.items() if path[: len(start)] == start)
        return None if _has_keys(self.variables[path]) else next(found, None)

    def _loop(self) -> tuple[PyTree, nnx.State]:
        carried = {k: x for k, x in self.variables.items() if self._is_carried(k)}
        drawn = {
            key: _draw(self.variables[key], self.variables[count])
            for key, count in self.streams.items()
        }
        taken = {*self.params, *carried, *drawn}
        read = {k: x for k, x in self.variables.items() if k not in taken}

        @functools.wraps(self.settings.fun, updated=())
        def pure(*args: PyTree, **kwargs: PyTree) -> PyTree:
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
        return gradient.value_and_grad(call.Call(settings, *_part(given)))

    def _microbatch(
        self,
        /,
        *args: PyTree,
        _drawn: _Variables,
        _read: _Variables,
        _state: tuple[_Variables, PyTree],
        **kwargs: PyTree,
    ) -> PyTree:
        """`fun` as a pure function, which returns its changes as state."""
        given, (carried, state) = dict(enumerate(args)) | kwargs, _state
        params = {(0, *path): x for path, x in _flat(given[self.first]).items()}
        given[self.first] = _Slot(0)
        given |= {} if self.state_at is None else {self.state_at: state}

        def run(variables: _Variables) -> tuple[PyTree, _Variables]:
            objects = nnx.merge(self.graph, nnx.from_flat_state(variables))
            args, kwargs = jax.tree.map(
                lambda x: objects[x.number] if _is_slot(x) else x,
                _part(given),
                is_leaf=_is_slot,
            )
            returned = self.settings.fun(*args, **kwargs)
            return returned, self._same_variables(_flat(nnx.state(objects)))

        returned, new, changed = _watch(run, params | _drawn | _read | carried)
        self.changed |= changed
        if any(self._is_carried(path) for path in changed - set(carried)):
            raise _MoreState
        if lost := changed & set(params):
            warn(
                f"`fun` changes {self._name(min(lost))} in place, and the change is "
                "lost, because it is being differentiated. Leave it out of `wrt`, or "
                "change it outside `fun`."
            )
        loss, state, aux = outputs.unpack(self.call, returned)
        value = loss, ({path: new[path] for path in carried}, state)
        return (*value, aux) if self.settings.has_aux else value

    def _same_variables(self, new: _Variables) -> _Variables:
        """`new` in the structure that the variables came in, which it has to fit."""
        before, after = (
            {path: jax.tree.structure(x).num_leaves for path, x in variables.items()}
            for variables in (self.variables, new)
        )
        if differences := before.items() ^ after.items():
            raise ValueError(
                f"`fun` adds, removes or extends {self._name(min(differences)[0])}, "
                "but every microbatch needs the same variables. Create it before the "
                "call. Take what is sown out again with `nnx.pop`, and return it in "
                "`aux`."
            )
        return jax.tree.structure(self.variables).unflatten(jax.tree.leaves(new))


def _has_keys(x: PyTree) -> bool:
    return any(map(keys.is_typed, jax.tree.leaves(x)))


def _draw(key: PyTree, count: PyTree) -> PyTree:
    """A stream's next key. One that is split over layers has a key for each."""

    def draw(x: jax.Array) -> jax.Array:
        counts = jnp.broadcast_to(count[...], x.shape).reshape(-1)
        return jax.vmap(keys.fold_in)(x.reshape(-1), counts).reshape(x.shape)

    return jax.tree.map(draw, key)


def _watch(run: Fun, old: _Variables) -> tuple[PyTree, _Variables, set[_Path]]:
    """Calls `result, new = run(old)`, and also says which variables it has changed.

    Flax's transforms write every array back, changed or not, so only the program tells.
    """

    def traced(variables: _Variables) -> PyTree:
        result, new = run(jit.reveal(variables))
        new = jit.hide(jit.numbers_to_arrays(new), checks.is_array)
        return new, jit.hide(result, lambda x: isinstance(x, Tracer))

    old = jit.hide(old, checks.is_array)
    program, structure = jaxprs.trace(traced, old)
    paths = [path for path, x in old.items() for _ in jax.tree.leaves(x)]
    changed = {path for i, path in enumerate(paths) if jaxprs.source(program, i) != i}
    leaves = jaxprs.replay(program, jax.tree.leaves(old))
    new, result = jit.reveal(structure.unflatten(leaves))
    return result, new, changed
