"""Tracing, running and editing jaxprs, and reading their control flow.

A jaxpr's fields are not stable, so only this package reads them. Importing it touches
none of them.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    NoReturn,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
)

import jax
from jax import Array
from jax.core import ShapedArray

from jaccum._base import arrays, warn

if TYPE_CHECKING:
    from jax.extend.core import Primitive
    from jax.extend.source_info_util import SourceInfo


# `jax.extend.core` has classes for these, but the dense paths must run without it.
class Variable(Protocol):
    """A variable or a literal. Only a literal has a `val`."""

    aval: ShapedArray
    val: Array


class Equation(Protocol):
    invars: list[Variable]
    outvars: list[Variable]
    primitive: "Primitive"
    params: dict[str, Any]
    effects: set[Hashable]
    ctx: Any
    source_info: "SourceInfo"

    def replace(self, **fields: object) -> "Equation": ...


Jaxpr: TypeAlias = Any
"""Open or closed. Its fields differ between releases: read it with `program`."""

_T = TypeVar("_T")
_Atom = TypeVar("_Atom", bound=Hashable)
Environment: TypeAlias = dict[Variable, Array]

# These keep an axis and still move values along it, under the parameter given.
_ALONG_AXIS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}

# The classes in a `call_hi_primitive` that stand for older primitives.
_HIGH_LEVEL = {
    "RematTraced": "remat2",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}


class Structure(Protocol):
    """A `jax.tree_util.PyTreeDef`, which type checkers cannot read."""

    num_leaves: int

    def children(self) -> list["Structure"]: ...
    def unflatten(self, leaves: Iterable[object]) -> Any: ...


class Node(Protocol):
    """What `evaluate` needs of an equation. An operand with a `val` is a constant."""

    @property
    def invars(self) -> Sequence[Hashable]: ...
    @property
    def outvars(self) -> Sequence[Hashable]: ...


_Node = TypeVar("_Node", bound=Node)


class Program(NamedTuple):
    """A jaxpr, whether it came open or closed."""

    inputs: Sequence[Variable]
    equations: Sequence[Equation]
    outputs: Sequence[Variable]
    constants: Environment

    def environment(self, args: Sequence[Array]) -> Environment:
        return {**self.constants, **dict(zip(self.inputs, args, strict=True))}


def program(jaxpr: Jaxpr) -> Program:
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    constants: Environment = dict(zip(jaxpr.constvars, consts, strict=False))
    return Program(jaxpr.invars, jaxpr.eqns, jaxpr.outvars, constants)


def trace(fun: Callable[..., object], *args: object) -> tuple[Program, Structure]:
    """Returns the program of `fun`, and the structure of its result."""
    jaxpr, result = jax.make_jaxpr(fun, return_shape=True)(*args)
    return program(jaxpr), jax.tree.structure(result)


def with_closure(whole: Program) -> tuple[Program, list[Array]]:
    """Makes the arrays that a program closes over its first inputs, and gives them."""
    closed = {k: x for k, x in whole.constants.items() if isinstance(x, Array)}
    constants = {k: x for k, x in whole.constants.items() if k not in closed}
    own = whole._replace(inputs=[*closed, *whole.inputs], constants=constants)
    return own, list(closed.values())


def is_literal(atom: Hashable) -> bool:
    return hasattr(atom, "val")


def read(env: Mapping[_Atom, _T], atom: _Atom) -> _T | Array:
    return cast(Variable, atom).val if is_literal(atom) else env[atom]


def variables(atoms: Sequence[Variable]) -> list[Variable]:
    return [x for x in atoms if not is_literal(x)]


def type_of(atom: Variable) -> jax.ShapeDtypeStruct:
    aval = atom.aval
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def name(eqn: Equation) -> str:
    """The primitive's name, the same under `jax_remat3` and its sibling flags."""
    if eqn.primitive.name == "call_hi_primitive":
        return _HIGH_LEVEL.get(type(eqn.params["_prim"]).__name__, eqn.primitive.name)
    return eqn.primitive.name


def is_high_level(eqn: Equation) -> bool:
    """Whether `eqn` keeps its parameters, and any body, in an object of its own."""
    return eqn.primitive.name == "call_hi_primitive"


def parameters(eqn: Equation) -> dict[str, Any]:
    """An equation's parameters, to read. A body is under "jaxpr" or "call_jaxpr"."""
    if not is_high_level(eqn):
        return eqn.params
    found = dict(eqn.params["_prim"].params)
    if name(eqn) in _HIGH_LEVEL.values() and "traced" in found:
        found["call_jaxpr"] = found["traced"].jaxpr
    return found


NOWHERE = "an unknown line"


def location(*nested: Equation) -> str:
    """The caller's `file:line` for the last of `nested`, which the others enclose."""
    inside = (x for eqn in nested[-1:] for body in subprograms(eqn) for x in walk(body))
    for eqn in itertools.chain(reversed(nested), inside):
        for frame in getattr(eqn.source_info.traceback, "frames", ()):
            if not warn.is_library(frame.file_name):
                return f"{frame.file_name}:{frame.line_num}"
    return NOWHERE


def comes_from(eqn: Equation, filename: str) -> bool:
    """Whether code in that file has made `eqn`, by itself or through a call."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    return any(frame.file_name == filename for frame in frames)


def in_scope(eqn: Equation, scope: str) -> bool:
    """Whether `eqn` was made under `jax.named_scope(scope)`, in its own program."""
    return scope in str(eqn.source_info.name_stack)


def calls_function_in(eqn: Equation, filename: str) -> bool:
    """Whether `eqn` is a custom rule's call of a function that that file defines."""
    inner = parameters(eqn).get("call_jaxpr")
    return inner is not None and filename in inner.jaxpr.debug_info.func_src_info


@contextlib.contextmanager
def context(eqn: Equation) -> Iterator[None]:
    """The mesh, the profiler's scope and the other settings that `eqn` had."""
    scope = str(eqn.source_info.name_stack)
    with eqn.ctx.manager, jax.named_scope(scope) if scope else contextlib.nullcontext():
        yield


def at_line_of(eqn: Equation) -> contextlib.AbstractContextManager[object]:
    """Gives what is traced inside the `location` of `eqn`."""
    try:
        import jax.extend.source_info_util as source
    except ImportError:  # A line is only for messages, so a program runs without it.
        return contextlib.nullcontext()
    scope = source.current_name_stack()
    return source.user_context(eqn.source_info.traceback, name_stack=scope)


def bind(eqn: Equation, args: Sequence[Array]) -> list[Array]:
    """Runs one equation."""
    with context(eqn):
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def evaluate(
    equations: Iterable[_Node],
    env: dict[Any, _T],
    step: Callable[[_Node, list[_T | Array]], Iterable[_T]],
) -> None:
    """Adds each equation's results to `env`, as `step` makes them from its operands."""
    for eqn in equations:
        results = step(eqn, [read(env, x) for x in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))


def run(program: Program, args: Sequence[Array]) -> list[Array]:
    """Runs a program. In a trace of this, each equation keeps its `location`."""

    def step(eqn: Equation, operands: list[Array]) -> list[Array]:
        with at_line_of(eqn):
            return bind(eqn, operands)

    env = program.environment(args)
    evaluate(program.equations, env, step)
    return [read(env, x) for x in program.outputs]


def split(whole: Program, late: int, early: int) -> tuple[Program, Program]:
    """Cuts a program where it first reads one of its last `late` inputs.

    The first part gives the first `early` outputs, and then what the second needs. The
    second takes that and the late inputs, and gives the other outputs.
    """
    count = len(whole.inputs) - late
    waiting, equations = set(whole.inputs[count:]), whole.equations
    uses = (not waiting.isdisjoint(variables(eqn.invars)) for eqn in equations)
    cut = next((i for i, used in enumerate(uses) if used), len(equations))
    known = {*whole.inputs[:count], *(x for e in equations[:cut] for x in e.outvars)}
    needed = [x for eqn in equations[cut:] for x in eqn.invars]
    needed = variables([*needed, *whole.outputs[early:]])
    passed = [x for x in dict.fromkeys(needed) if x in known]
    first = whole.inputs[:count], equations[:cut], [*whole.outputs[:early], *passed]
    second = [*passed, *whole.inputs[count:]], equations[cut:], whole.outputs[early:]
    return Program(*first, whole.constants), Program(*second, whole.constants)


def is_jaxpr(x: object) -> bool:
    return hasattr(x, "eqns")


def subprograms(eqn: Equation) -> list[Program]:
    params = (x if isinstance(x, tuple) else (x,) for x in parameters(eqn).values())
    return [program(x) for group in params for x in group if is_jaxpr(x)]


def body(eqn: Equation) -> Program:
    params = parameters(eqn)
    (jaxpr,) = (params[k] for k in ("jaxpr", "call_jaxpr") if k in params)
    return program(jaxpr)


def is_call(eqn: Equation) -> bool:
    return name(eqn) in ("jit", "closed_call", "eval_jaxpr")


def count_bodies(program: Program) -> collections.Counter[int]:
    """How many calls have each body, by the `id` of its equations."""
    calls = (x for x in program.equations if is_call(x) or remat_options(x))
    return collections.Counter(id(body(x).equations) for x in calls)


def is_branch(eqn: Equation) -> bool:
    return name(eqn) == "cond"


def manual_axes(eqn: Equation) -> set[Hashable]:
    """The mesh axes that `eqn` maps over, if it is a `shard_map`."""
    if name(eqn) != "shard_map":
        return set()
    # Its specs also name the axes that were Manual before it.
    specs = map(arrays.partitions, (*eqn.params["in_specs"], *eqn.params["out_specs"]))
    own = [x for k, x in eqn.params.items() if "manual_axes" in k]
    return {*jax.tree.leaves(list(specs))}.union(*own)


def remat_options(eqn: Equation) -> dict[str, Any] | None:
    """The keywords of the `jax.checkpoint` that made `eqn`, if one did."""
    if name(eqn) not in ("remat2", "checkpoint"):
        return None
    params = parameters(eqn)
    return {
        "policy": params["policy"],
        "prevent_cse": params.get("prevent_cse") is not False,
    }


class Scan(NamedTuple):
    num_consts: int
    num_carry: int
    options: dict[str, Any]


def as_scan(eqn: Equation) -> Scan | None:
    if name(eqn) != "scan":
        return None
    # The parameters that hold these counts differ between versions. Ranks do not: only
    # what is scanned over has one axis more outside the loop than inside.
    inner = body(eqn)

    def unscanned(outside: Sequence[Variable], inside: Sequence[Variable]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(a.aval.ndim == b.aval.ndim for a, b in pairs)

    num_carry = unscanned(eqn.outvars, inner.outputs)
    options = {k: eqn.params[k] for k in ("length", "reverse", "unroll")}
    return Scan(unscanned(eqn.invars, inner.inputs) - num_carry, num_carry, options)


def axes_traversed(eqn: Equation) -> tuple[int, ...]:
    """The axes along which `eqn` moves values without changing the shape."""
    if name(eqn) not in _ALONG_AXIS:
        return ()
    axes = eqn.params[_ALONG_AXIS[name(eqn)]]
    return tuple(axes) if isinstance(axes, Sequence) else (axes,)


def source(program: Program, output: int) -> int | None:
    """The position of the input that an output is a mere copy of, if there is one."""
    atom = program.outputs[output]
    order = straight = list(range(atom.aval.ndim))
    for eqn in reversed(program.equations):
        if is_literal(atom) or atom not in eqn.outvars:
            continue
        if name(eqn) == "transpose":  # A scan over another axis moves it, and back.
            atom, order = eqn.invars[0], [eqn.params["permutation"][i] for i in order]
            continue
        wraps = name(eqn) in ("scan", "shard_map", "custom_vjp_call")
        if not (wraps or is_call(eqn) or remat_options(eqn)):
            return None
        if (origin := source(body(eqn), eqn.outvars.index(atom))) is None:
            return None
        if eqn.invars[origin].aval.shape != atom.aval.shape:
            return None
        atom = eqn.invars[origin]
    is_copy = order == straight and atom in program.inputs
    return program.inputs.index(atom) if is_copy else None


def walk(program: Program) -> Iterator[Equation]:
    """Every equation, at any depth. A body that several of them share comes once."""
    pending, seen = [program], set()
    while pending:
        for eqn in pending.pop().equations:
            yield eqn
            for inner in subprograms(eqn):
                if id(inner.equations) not in seen:
                    seen.add(id(inner.equations))
                    pending.append(inner)


def shrinks(program: Program) -> bool:
    """Whether any operation makes a smaller array of a larger one, as a norm does."""

    def size(atoms: Sequence[Variable]) -> int:
        return max((getattr(x.aval, "size", 0) for x in atoms), default=0)

    return any(0 < size(eqn.outvars) < size(eqn.invars) for eqn in walk(program))


def is_reference(x: Variable) -> bool:
    return hasattr(x.aval, "inner_aval")


def has_rule(eqn: Equation) -> bool:
    """Whether `eqn`'s backward pass is the caller's own code, which may do anything."""
    own = ("call_hi_primitive", "custom_transpose_call", "linear_call")
    return name(eqn).startswith("custom_vjp") or name(eqn) in own


def passes_operands(eqn: Equation) -> bool:
    """Whether `eqn` runs its body once, on its operands, and returns its results."""
    wrappers = ("custom_jvp_call", "custom_vjp_call", "shard_map")
    if not (is_call(eqn) or remat_options(eqn) or name(eqn) in wrappers):
        return False
    inner = body(eqn)
    return (len(inner.inputs), len(inner.outputs)) == (
        len(eqn.invars),
        len(eqn.outvars),
    )


def with_body(
    eqn: Equation, inner: Program, axis_env: Sequence[tuple[Hashable, int]] = ()
) -> Equation:
    """A high-level equation, with another body. Only tracing can make one."""

    def fun(*args: Array) -> list[Array]:
        return run(inner, args)

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"The custom derivative at {location(eqn)} cannot be differentiated again "
            "here. Leave `axis_name` out, or do not name its axis in the model."
        )

    if options := remat_options(eqn):
        wrapped = jax.checkpoint(fun, **options)
    else:
        wrapped = jax.custom_jvp(fun)
        wrapped.defjvp(refuse)
    types = (x.aval for x in inner.inputs)
    (new,) = jax.make_jaxpr(wrapped, axis_env=axis_env)(*types).eqns
    return new.replace(invars=eqn.invars, outvars=eqn.outvars)


def edit(jaxpr: Jaxpr, **fields: object) -> Jaxpr:
    """Replaces fields of a jaxpr, and leaves it as open or as closed as it was."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner is not jaxpr:
        return jaxpr.replace(jaxpr=inner.replace(**fields))
    consts = getattr(jaxpr, "consts", None)
    return inner.replace(**fields, **({"consts": consts} if consts else {}))


def map_params(
    eqn: Equation, applies: Callable[[object], bool], fun: Callable[[Any], object]
) -> dict[str, Any]:
    """An equation's parameters, with `fun` applied to some, in tuples too."""

    def visit(x: object) -> object:
        if isinstance(x, tuple | list) and type(x) in (tuple, list):
            return (tuple if isinstance(x, tuple) else list)(map(visit, x))
        return fun(x) if applies(x) else x

    return {key: visit(x) for key, x in eqn.params.items()}
