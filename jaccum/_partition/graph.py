"""A traced program with its calls inlined, and room for what is proved of it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.dtypes import float0

from jaccum._core import loss
from jaccum._jaxpr import high_level, jaxprs, linearity
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation, Program, Variable
from jaccum._partition import solves

SCOPE = "jaccum.rowwise"
"""The named scope of code that is not read."""

COPY = "jaccum.copy"
"""The name of a node that passes its operand on, under another fact."""

PRINTS = ("debug_callback", "debug_print")

CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CONTROL = ("scan", "while", "cond", "remat2", "checkpoint")


class Rows(NamedTuple):
    """Where `total` rows lie: `axis` is `(outer, total, inner)`, flattened.

    An `inner` of `None` says that the value is the same all along the axis, so that any
    `inner` describes it.
    """

    total: int
    axis: int
    inner: int | None = 1

    def definite(self, shape: Sequence[int]) -> "Rows":
        """With an `inner`: where any will do, that of an axis that starts with rows."""
        return self._replace(inner=self.inner or shape[self.axis] // self.total)


class Fact(NamedTuple):
    """What is proved of a value. By default, that every microbatch has all of it.

    Attributes:
        rows: Each microbatch has its own rows of it.
        summed: It is the sum of what the microbatches have.
        mixed_at: Rows meet on the way to it, in the last of these nested equations.
        trained: It depends on the parameters.
        active: It has a derivative.
        keyed: It is a key whose draws need only match in distribution.
        positions: The entries of its last axis that count along the axis of the rows,
            as `arange` does. -1 stands for all of them.
        zero: It is all zeros.
        record: It is a `keep_max` leaf, whose gradient is no sum.
    """

    rows: Rows | None = None
    summed: bool = False
    mixed_at: tuple[Equation, ...] = ()
    trained: bool = False
    active: bool = False
    keyed: bool = False
    positions: frozenset[int] = frozenset()
    zero: bool = False
    record: bool = False

    @property
    def is_shared(self) -> bool:
        return not (self.rows or self.summed)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A variable, or with `constant` a literal or an array that is closed over.

    Attributes:
        hint: The rows that its readers would like it to have. No proof rests on this,
            so a wrong hint can cost memory but cannot change a result.
        twin: Its counterpart in a trace for another number of rows, if one was made.
        exponent: For a number, the power of the batch size that it grows with. `None`
            says that it changes with the batch size in some other way.
    """

    aval: ShapedArray
    constant: Array | None = None
    fact: Fact = Fact()  # noqa: RUF009 - it is immutable.
    hint: Rows | None = None
    twin: "Value | None" = None
    exponent: int | None = 0

    @property
    def val(self) -> Array:
        """Only a constant has one, as in a jaxpr, so that `jaxprs` can run a graph."""
        if self.constant is None:
            raise AttributeError("val")
        return self.constant

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def nbytes(self) -> int:
        dtype = getattr(self.aval, "dtype", None)
        return math.prod(self.shape) * getattr(dtype, "itemsize", 0)

    @property
    def is_inexact(self) -> bool:
        dtype = getattr(self.aval, "dtype", None)
        return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)

    @property
    def number(self) -> float | None:
        """Its value, if it is a real scalar that was known while tracing."""
        array = None if self.shape else linearity.literal(self.constant)
        if array is None or array.dtype.kind in "cO" or array.dtype == float0:
            return None
        return float(array)


@dataclasses.dataclass(eq=False)
class Node:
    """An equation, or a region: a run of equations inside `rowwise`.

    Attributes:
        path: The calls that were inlined, and then the (first) equation itself.
        bodies: Those of a loop, a branch, a checkpoint or a custom rule's function.
        members: A region's equations.
        operands: The inputs as the proof has taken them. One that all microbatches
            share may be taken by rows, or as a sum to which only the first adds.
        full: For trimmed rows, the draw or the loop of full length that it follows.
        offsets: Where its results start in those of `full`, by axis.
        adapter: For trimmed rows, runs in its place, and is told how to run nodes.
        derivatives: A custom rule's programs, by which inputs they differentiate.
        linearity: How its backward rule depends on the cotangents.
    """

    name: str
    path: tuple[Equation, ...]
    inputs: list[Value]
    outputs: list[Value]
    bodies: Sequence["Graph"] = ()
    members: Sequence["Node"] = ()
    operands: Sequence[Value] = ()
    twin: "Node | None" = None
    full: "Node | None" = None
    offsets: dict[int, int] = dataclasses.field(default_factory=dict)
    adapter: "Callable[[Run, list[Array]], list[Array]] | None" = None
    derivatives: dict[tuple[bool, ...], list["Graph"]] = dataclasses.field(
        default_factory=dict
    )
    linearity: Labels = NONE

    @property
    def eqn(self) -> Equation:
        return self.path[-1]

    @property
    def invars(self) -> list[Value]:
        return self.inputs

    @property
    def outvars(self) -> list[Value]:
        return self.outputs

    @property
    def total(self) -> int | None:
        """The number of rows that it works on, once it has been through the proof."""
        values = (*self.operands, *self.outputs)
        return next((x.fact.rows.total for x in values if x.fact.rows), None)

    @property
    def is_impure(self) -> bool:
        """Whether it matters how often it runs, beyond what it prints."""
        found = self.equations() if self.has_effects else ()
        inner = (x for x in found if not jaxprs.subprograms(x))
        return any(
            type(effect).__name__ != "NamedAxisEffect"  # That is a collective's.
            for eqn in inner
            if jaxprs.name(eqn) not in PRINTS
            for effect in eqn.effects
        )

    @property
    def has_effects(self) -> bool:
        parts = (x for x in self.members or [self] if x.path and x.name != "pvary")
        return any(x.eqn.effects or "axis_name" in x.eqn.params for x in parts)

    def equations(self) -> Iterator[Equation]:
        """All that it holds, at any depth."""
        eqns = [x.eqn for x in self.members or [self] if x.path]
        return jaxprs.walk(Program([], eqns, [], {}))


Run = Callable[[Node, list[Array]], list[Array]]


class Graph(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


def build(
    program: Program,
    callers: tuple[Equation, ...] = (),
    regions: bool = True,
    opens: Callable[[Equation], bool] = jaxprs.is_call,
) -> Graph:
    """Lays out `program`, and inlines the calls that it `opens`.

    Without `regions`, code inside `rowwise` is read too.
    """
    inputs, nodes = [Value(x.aval) for x in program.inputs], []
    outputs = _inline(program, inputs, callers, nodes, regions, opens)
    return Graph(inputs, _group(nodes, outputs) if regions else nodes, outputs)


def _inline(
    program: Program,
    inputs: Sequence[Value],
    callers: tuple[Equation, ...],
    nodes: list[Node],
    regions: bool,
    opens: Callable[[Equation], bool],
) -> list[Value]:
    env = {k: Value(k.aval, x) for k, x in program.constants.items()}
    env.update(zip(program.inputs, inputs, strict=True))

    def read(atom: Variable) -> Value:
        return Value(atom.aval, atom.val) if jaxprs.is_literal(atom) else env[atom]

    for eqn in program.equations:
        operands, path = list(map(read, eqn.invars)), (*callers, eqn)
        name, unread = jaxprs.name(eqn), regions and _is_unread(path)
        if opens(eqn) and not unread:
            outputs = _inline(jaxprs.body(eqn), operands, path, nodes, regions, opens)
        elif not unread and (called := high_level.as_call(eqn)):
            outputs = _inline(called, operands, path, nodes, regions, opens)
        else:
            outputs = [Value(x.aval) for x in eqn.outvars]
            node = Node(name, path, operands, outputs)
            if unread:
                node = Node(SCOPE, path, [], [], members=[node])
            elif name in (*_CONTROL, *CUSTOM):
                inside = regions and name in _CONTROL
                node.bodies = [build(x, path, inside) for x in _bodies(eqn)]
            elif name == solves.NAME:
                node.bodies = [_on_operands(node, *x) for x in solves.programs(eqn)]
            elif (rule := high_level.rule(eqn, callers)) and (
                expansion := high_level.expansion(eqn)
            ):
                node.name, node.bodies = rule, [build(expansion, path, regions=False)]
            nodes.append(node)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, program.outputs))


def _bodies(eqn: Equation) -> list[Program]:
    if jaxprs.name(eqn) == "while":
        return [jaxprs.program(eqn.params[k]) for k in ("cond_jaxpr", "body_jaxpr")]
    return jaxprs.subprograms(eqn) if jaxprs.is_branch(eqn) else [jaxprs.body(eqn)]


def _on_operands(node: Node, program: Program, positions: Sequence[int]) -> Graph:
    """A body that takes all of a node's operands, and reads those at `positions`."""
    body = build(program, node.path, regions=False)
    read = dict(zip(positions, body.inputs, strict=True))
    inputs = [read.get(i) or Value(x.aval) for i, x in enumerate(node.inputs)]
    return body._replace(inputs=inputs)


def _makes_loss(path: Sequence[Equation]) -> bool:
    """Whether the last equation is part of a `Loss`'s code, or a call that has some."""
    eqn = path[-1]
    opens = jaxprs.is_call(eqn) or jaxprs.name(eqn) in _CONTROL
    bodies = jaxprs.subprograms(eqn) if opens else ()
    inside = (x for body in bodies for x in jaxprs.walk(body))
    return any(jaxprs.comes_from(x, loss.__file__) for x in (*path, *inside))


def _is_unread(path: Sequence[Equation]) -> bool:
    """Whether it is inside `rowwise`. A `Loss` is read: it is not averaged by rows."""
    inside = any(SCOPE in str(x.source_info.name_stack) for x in path)
    return inside and not _makes_loss(path)


def _group(nodes: list[Node], outputs: Sequence[Value]) -> list[Node]:
    """Joins neighbouring regions, and finds what enters and leaves each."""
    grouped, used = [], set(outputs)
    for unread, run in itertools.groupby(reversed(nodes), lambda x: x.name == SCOPE):
        found = list(run)
        if unread:
            members = [x.members[0] for x in reversed(found)]
            made = dict.fromkeys(x for node in members for x in node.outputs)
            read = dict.fromkeys(x for node in members for x in node.inputs)
            inputs = [x for x in read if x not in made and x.constant is None]
            inputs += [x for x in read if isinstance(x.constant, Array) and x.shape]
            results = [x for x in made if x in used]
            found = [Node(SCOPE, members[0].path, inputs, results, members=members)]
        used.update(x for node in found for x in node.inputs)
        grouped += found
    return grouped[::-1]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node, at any depth, but for the members of regions."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def makers(nodes: Iterable[Node]) -> dict[Value, Node]:
    """The node that makes each value."""
    return {x: node for node in nodes for x in node.outputs}


def needed(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    known: Container[Value] = (),
    keep: Callable[[Node], bool] = lambda _: False,
) -> tuple[list[Node], list[Value]]:
    """The nodes that make `outputs` or are to `keep`, and what they get from outside.

    Nothing is run to make a value that is `known`.
    """
    wanted, found = dict.fromkeys(outputs), []
    for node in reversed(nodes):
        made = [x for x in node.outputs if x in wanted and x not in known]
        if made or keep(node):
            for x in made:
                del wanted[x]
            wanted.update(dict.fromkeys(node.inputs))
            found.append(node)
    return found[::-1], list(wanted)


def reached(nodes: Sequence[Node], outputs: Iterable[Value]) -> set[Value]:
    """The values that a cotangent of `outputs` may reach."""
    found = {x for x in outputs if x.fact.active}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs):
            found.update(x for x in node.inputs if x.fact.active)
    return found
