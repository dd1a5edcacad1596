"""Takes the NNX objects out of a call's arguments, and apart into their variables."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
from flax import nnx
from flax.typing import PathParts

from jaccum._base import checks, jit
from jaccum._base.types import Path
from jaccum._call import call
from jaccum._call.settings import Argument, Settings

_T = TypeVar("_T")
Variables: TypeAlias = dict[PathParts, nnx.Variable | jax.Array]
"""By an object's number, which is 0 for the model, and then the attributes in it."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands among the arguments for one of the NNX objects."""

    number: int


class Arguments(NamedTuple):
    """A call's arguments as a pytree, in which a `Slot` stands for each NNX object.

    Attributes:
        graph: That of the list of the objects.
        state: The objects' variables, but for those that are differentiated.
        names: The objects' names, for messages.
    """

    graph: nnx.GraphDef[list[object]]
    state: nnx.State
    names: list[str]
    args: list[object]
    kwargs: dict[str, object]

    def name(self, path: PathParts) -> str:
        steps = (f".{k}" if isinstance(k, str) else f"[{k}]" for k in path[1:])
        return self.names[cast(int, path[0])] + "".join(steps)


def by_kind(given: Mapping[Argument, _T]) -> tuple[list[_T], dict[str, _T]]:
    """The positional arguments and the keywords."""
    args = [x for k, x in given.items() if isinstance(k, int)]
    return args, {k: x for k, x in given.items() if isinstance(k, str)}


def flat(state: nnx.State) -> Variables:
    return dict(nnx.to_flat_state(state))


def take_apart(
    settings: Settings,
    wrt: nnx.filterlib.Filter,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> tuple[list[object], nnx.State, Arguments]:
    """The NNX objects, the model first; its variables in `wrt`; and all the rest."""
    objects, names, given = _take_objects(settings, args, kwargs)
    chosen = nnx.filterlib.to_predicate(wrt)

    def is_param(path: PathParts, x: object) -> bool:
        return path[0] == 0 and len(path) > 1 and chosen(path[1:], x)

    graph, params, state = nnx.split(objects, is_param, ...)
    params, state = jit.numbers_to_arrays((params, state), jit.is_number)
    arguments = Arguments(graph, state, names, *by_kind(given))
    _refuse_boxes(flat(params) | flat(state), arguments)
    if not any(map(checks.is_inexact_array, jax.tree.leaves(params))):
        raise TypeError(
            f"wrt={wrt!r} selects no floating-point variable of argument 0. Pass "
            "the NNX model first, and a filter of its variables as `wrt`. For a "
            "tree of arrays, use `jaccum.value_and_grad`."
        )
    return objects, params[0], arguments


def _is_object(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _take_objects(
    settings: Settings, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[list[object], list[str], dict[Argument, object]]:
    args, kwargs = call.carry_numbers(settings, args, kwargs)
    given: dict[Argument, object] = {**dict(enumerate(args)), **kwargs}
    find = functools.partial(call.find, settings.fun, given=given)
    data = {find("batch_argnums", x) for x in settings.batch_argnums}
    if settings.state_argnum is not None:
        data.add(find("state_argnum", settings.state_argnum))
    first = find("fun", 0)
    objects, names = [given[first]], ["model"]
    given[first] = Slot(0)

    def take(root: str, path: Path, x: object) -> object:
        if not _is_object(x):
            return x
        objects.append(x)
        names.append(checks.leaf_name(root, path))
        return Slot(len(objects) - 1)

    for k in [k for k in given if k not in data]:
        named = functools.partial(take, call.label(k))
        given[k] = jax.tree.map_with_path(named, given[k], is_leaf=_is_object)
    return objects, names, given


def _refuse_boxes(variables: Variables, arguments: Arguments) -> None:
    for path, x in variables.items():
        if getattr(x, "hijax", False) or getattr(x, "ref", False):
            raise TypeError(
                f"{arguments.name(path)} is a `hijax` or `ref` variable, but the loop "
                "can only differentiate and carry plain arrays. Convert with "
                "`model = nnx.with_vars(model, hijax=False, ref=False)`."
            )
