"""A traced program with its calls inlined, beside its trace for another batch size.

That second trace, the twin, only hints at which axes of a constant grow with the batch.
No proof rests on it, so a wrong hint can cost memory but cannot change a result.
"""

import dataclasses
import difflib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax import Array
from jax.core import ShapedArray

from jaccum._core import loss
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Program, Variable

SCOPE = "jaccum.rowwise"
"""The named scope of code that is not read."""

COPY = "jaccum.copy"
"""The name of a node that passes its operand on, under another fact."""

CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CONTROL = ("scan", "while", "cond", "remat2", "checkpoint")


class Rows(NamedTuple):
    """Where the rows lie: `axis` is `(outer, rows, inner)`, flattened.

    An `inner` of `None` says that the value is the same all along the axis, so that any
    `inner` describes it.
    """

    axis: int
    inner: int | None = 1


class Fact(NamedTuple):
    """What is proved of a value. By default, that every microbatch has all of it.

    Attributes:
        rows: Each microbatch has its own rows of it.
        averaged: It is the mean, weighted by rows, of what the microbatches have.
        met: Rows meet on the way to it, in the last of these nested equations.
        trained: It depends on the parameters.
        active: It has a derivative.
        keyed: It is a key whose draws need only match in distribution.
        degree: The power of the batch size that it grows with, if there is one.
        positions: The entries of its last axis that count along the axis of the rows,
            as `arange` does. -1 stands for all of them.
        zero: It is all zeros.
    """

    rows: Rows | None = None
    averaged: bool = False
    met: tuple[Equation, ...] = ()
    trained: bool = False
    active: bool = False
    keyed: bool = False
    degree: int | None = 0
    positions: frozenset[int] = frozenset()
    zero: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A variable, or with `constant` a literal or an array that is closed over."""

    aval: ShapedArray
    constant: Array | None = None
    twin: "Value | None" = None
    fact: Fact = Fact()  # noqa: RUF009 - it is immutable.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


@dataclasses.dataclass(eq=False)
class Node:
    """An equation, or a region: a run of equations inside `rowwise`.

    Attributes:
        path: The calls that were inlined, and then the (first) equation itself.
        bodies: Those of a loop, a branch, a checkpoint or a custom rule's function.
        members: A region's equations.
        full: The same node for rows of full length, if these are trimmed.
        derivatives: A custom rule's programs, by which inputs they differentiate.
    """

    name: str
    path: tuple[Equation, ...]
    inputs: list[Value]
    outputs: list[Value]
    bodies: Sequence["Graph"] = ()
    members: Sequence["Node"] = ()
    twin: "Node | None" = None
    full: "Node | None" = None
    derivatives: dict[tuple[bool, ...], list["Graph"]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def eqn(self) -> Equation:
        return self.path[-1]


class Graph(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


def build(
    program: Program, callers: tuple[Equation, ...] = (), regions: bool = True
) -> Graph:
    """Lays out `program`. Without `regions`, code inside `rowwise` is read too."""
    inputs, nodes = [Value(x.aval) for x in program.inputs], []
    outputs = _inline(program, inputs, callers, nodes, regions)
    return Graph(inputs, _group(nodes, outputs) if regions else nodes, outputs)


def _inline(
    program: Program,
    inputs: Sequence[Value],
    callers: tuple[Equation, ...],
    nodes: list[Node],
    regions: bool,
) -> list[Value]:
    env = {k: Value(k.aval, x) for k, x in program.constants.items()}
    env.update(zip(program.inputs, inputs, strict=True))

    def read(atom: Variable) -> Value:
        return Value(atom.aval, atom.val) if jaxprs.is_literal(atom) else env[atom]

    for eqn in program.equations:
        operands, path = list(map(read, eqn.invars)), (*callers, eqn)
        name, unread = jaxprs.name(eqn), regions and _is_unread(path)
        if jaxprs.is_call(eqn) and not unread:
            outputs = _inline(jaxprs.body(eqn), operands, path, nodes, regions)
        else:
            outputs = [Value(x.aval) for x in eqn.outvars]
            node = Node(name, path, operands, outputs)
            if unread:
                node = Node(SCOPE, path, [], [], members=[node])
            elif name in (*_CONTROL, *CUSTOM):
                inside = regions and name in _CONTROL
                node.bodies = [build(x, path, inside) for x in _bodies(eqn)]
            nodes.append(node)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, program.outputs))


def _bodies(eqn: Equation) -> list[Program]:
    if jaxprs.name(eqn) == "while":
        return [jaxprs.program(eqn.params[k]) for k in ("cond_jaxpr", "body_jaxpr")]
    return jaxprs.subprograms(eqn) if jaxprs.is_branch(eqn) else [jaxprs.body(eqn)]


def _makes_loss(path: Sequence[Equation]) -> bool:
    """Whether the last equation is part of a `Loss`'s code, or a call that has some."""
    eqn = path[-1]
    opens = jaxprs.is_call(eqn) or jaxprs.name(eqn) in _CONTROL
    bodies = jaxprs.subprograms(eqn) if opens else ()
    inside = (x for body in bodies for x in jaxprs.walk(body))
    return any(jaxprs.comes_from(x, loss.__file__) for x in (*path, *inside))


def _is_unread(path: Sequence[Equation]) -> bool:
    """Whether it is inside `rowwise`, or is JAX's own call of cuDNN's attention."""
    eqn = path[-1]
    if any(SCOPE in str(x.source_info.name_stack) for x in path):
        return not _makes_loss(path)  # A `Loss` is not averaged by rows.
    if jaxprs.name(eqn) != "custom_vjp_call":
        return False
    names = [jaxprs.name(x) for x in jaxprs.body(eqn).equations]
    return names == ["dot_product_attention_fwd_wrapper"]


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


def pair(graph: Graph, twin: Graph) -> None:
    """Gives each node and value of `graph` its counterpart in `twin`, if it has one."""
    _pair_values(graph.inputs, twin.inputs)
    _pair_nodes(graph.nodes, twin.nodes)


def _pair_values(values: Sequence[Value], twins: Sequence[Value]) -> None:
    for x, twin in zip(values, twins, strict=False):
        if len(x.shape) == len(twin.shape):
            x.twin = twin


def _pair_nodes(nodes: Sequence[Node], twins: Sequence[Node]) -> None:
    for node, twin in aligned(nodes, twins):
        node.twin = twin
        _pair_values(node.outputs, twin.outputs)
        for x, other in zip(node.inputs, twin.inputs, strict=False):
            if x.constant is not None:
                _pair_values([x], [other])
        for body, other in zip(node.bodies, twin.bodies, strict=False):
            pair(body, other)
        _pair_nodes(node.members, twin.members)


def aligned(
    nodes: Sequence[Node], others: Sequence[Node]
) -> Iterator[tuple[Node, Node]]:
    """Pairs like nodes. JAX leaves out a slice or a reshape that would do nothing."""
    ours, theirs = (
        [(x.name, len(x.inputs), *(len(y.shape) for y in x.outputs)) for x in xs]
        for xs in (nodes, others)
    )
    same = itertools.takewhile(lambda x: x[0] == x[1], zip(ours, theirs, strict=False))
    start = sum(1 for _ in same)
    yield from zip(nodes[:start], others, strict=False)
    matcher = difflib.SequenceMatcher(None, ours[start:], theirs[start:], False)
    for i, j, count in matcher.get_matching_blocks():
        yield from zip(nodes[start + i :][:count], others[start + j :], strict=False)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node, at any depth, but for the members of regions."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def needed(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    known: Collection[Value] = (),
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
