"""Gives every value of a graph its `Fact`, through loops, branches and custom rules."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaccum._base import checks
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition import counting, derivatives, layouts, samples
from jaccum._partition.graph import CUSTOM, SCOPE, Fact, Graph, Node, Rows, Value

PRINTS = ("debug_callback", "debug_print")
DRAWS = ("random_bits", "random_split")
"""These can make an axis of rows whose entries differ, as can `iota`."""

_FILLS = ("broadcast_in_dim", "empty")


def is_inexact(x: Value) -> bool:
    return hasattr(x.aval, "dtype") and jnp.issubdtype(x.aval.dtype, jnp.inexact)


def has_effects(node: Node) -> bool:
    return any(x.eqn.effects and x.name != "pvary" for x in node.members or [node])


def equations(node: Node) -> Iterator[Equation]:
    """All that it holds, at any depth."""
    for x in node.members or [node]:
        yield from jaxprs.walk(jaxprs.Program([], [x.eqn], [], {}))


class Proof(NamedTuple):
    """The proof for a batch of `total` rows, whose twin has `other`."""

    total: int
    other: int

    def hint(self, x: Value) -> Rows | None:
        """The one axis of `x` that is a multiple of the batch size in both traces."""
        if x.twin is None or len(axes := self.growing(x)) != 1:
            return None
        count, rest = divmod(x.shape[axes[0]], self.total)
        fits = count and not rest and x.twin.shape[axes[0]] == count * self.other
        return Rows(axes[0], count) if fits else None

    @staticmethod
    def growing(x: Value) -> list[int]:
        sizes = zip(x.shape, x.twin.shape, strict=True) if x.twin else ()
        return [axis for axis, (ours, theirs) in enumerate(sizes) if ours != theirs]

    def graph(self, graph: Graph, facts: Sequence[Fact]) -> list[Fact]:
        """The facts of the outputs, from those of the inputs."""
        for x, fact in zip(graph.inputs, facts, strict=True):
            x.fact = fact
        for node in graph.nodes:
            self.node(node)
            # In a body, a sum is scaled to a mean's part, and a count would be rounded.
            if not node.members and not node.bodies:
                for x in node.outputs:
                    if x.fact.averaged and not is_inexact(x):
                        x.fact = x.fact._replace(met=node.path)
        self.constants(graph.outputs)
        # What is run for its effect alone cannot be left out as unused.
        unproved = (x for x in graph.nodes if has_effects(x) and not self.runs(x))
        if (node := next(unproved, None)) is not None:
            return [x.fact._replace(met=x.fact.met or node.path) for x in graph.outputs]
        return [x.fact for x in graph.outputs]

    @staticmethod
    def runs(node: Node) -> bool:
        """Whether a node that has been through the proof can run in a microbatch."""
        if any(x.fact.met for x in (*node.inputs, *node.outputs)):
            return False
        if node.name in PRINTS:
            return not any(x.fact.averaged for x in node.inputs)
        return bool(node.outputs) or not has_effects(node)

    def constants(self, values: Sequence[Value]) -> None:
        for x in values:
            is_number = x.constant is not None and not isinstance(x.constant, Array)
            if is_number and not x.shape and checks.is_numeric(x.constant):
                x.fact = self._literal(x)

    def _literal(self, x: Value) -> Fact:
        ours = np.asarray(x.constant)
        if x.twin is None or type(x.twin.constant) is not type(x.constant):
            return Fact(zero=not ours)
        theirs, ratio = np.asarray(x.twin.constant), self.other / self.total
        if ours.tobytes() == theirs.tobytes():
            return Fact(zero=not ours)
        close = (d for d in (1, -1) if np.isclose(ours * ratio**d, theirs, 1e-2, 0))
        return Fact(zero=not ours, degree=next(close, None))

    def node(self, node: Node) -> None:
        self.constants(node.inputs)
        given = [x.fact for x in node.inputs]
        met = next((x.met for x in given if x.met), ())
        facts = None if met else self._facts(node)
        met = met or next((x.met for x in facts or () if x.met), ())
        if facts is None or met:
            facts = [_inherit(node, Fact(met=met or node.path))] * len(node.outputs)
        for x, fact in zip(node.outputs, facts, strict=True):
            if fact.rows and x.shape[fact.rows.axis] == self.total:
                fact = fact._replace(rows=Rows(fact.rows.axis))
            x.fact = fact._replace(active=fact.active and is_inexact(x))

    def _facts(self, node: Node) -> list[Fact] | None:
        given = [x.fact for x in node.inputs]
        if node.name == SCOPE:
            return self._region(node)
        if node.name == "scan":
            return self._scan(node)
        if node.name == "while":
            return self._while(node)
        if node.name == "cond":
            if given[0].rows or given[0].averaged:
                return None
            branches = [self.graph(x, given[1:]) for x in node.bodies]
            joined = [_join(node, x) for x in zip(*branches, strict=True)]
            return [x._replace(trained=x.trained or given[0].trained) for x in joined]
        if node.name in CUSTOM:
            return self._custom(node)
        if node.bodies:
            return self.graph(node.bodies[0], given)
        return self._primitive(node)

    def _primitive(self, node: Node) -> list[Fact] | None:
        has_rows = any(x.fact.rows for x in node.inputs)
        if has_effects(node):
            return None
        if any(x.fact.averaged for x in node.inputs):
            floats = all(map(is_inexact, node.outputs))
            if has_rows or not (floats and layouts.commutes_with_mean(node)):
                return None
            facts = [Fact(averaged=True)] * len(node.outputs)
        elif not has_rows:
            hides_rule = map(jaxprs.has_rule, equations(node))
            if any(x.fact.active for x in node.inputs) and any(hides_rule):
                return None
            facts = [Fact(self._new_rows(node, x)) for x in node.outputs]
        else:
            found = layouts.follow(node, self.total)
            # An array of rows by rows is about to meet, and is best made in the tail.
            if found is None or any(len(self.growing(x)) > 1 for x in node.outputs):
                return None
            facts = [
                Fact(averaged=True) if x is layouts.SUMMED else Fact(x) for x in found
            ]
        return [counting.annotate(node, _inherit(node, x)) for x in facts]

    def _new_rows(self, node: Node, x: Value) -> Rows | None:
        """The rows of a result whose operands have none."""
        if node.name not in (*_FILLS, *DRAWS, "iota") or not (rows := self.hint(x)):
            return None
        if node.name in DRAWS:
            return rows if rows.axis >= len(node.inputs[0].shape) else None
        if node.name == "iota" and node.eqn.params["dimension"] == rows.axis:
            return rows
        axes = list(node.eqn.params.get("broadcast_dimensions", ()))
        if rows.axis in axes and node.inputs[0].shape[axes.index(rows.axis)] != 1:
            return None
        return Rows(rows.axis, None)

    def _loop(
        self, node: Node, body: Graph, given: list[Fact], start: int, count: int
    ) -> list[Fact]:
        """Widens the facts of the `count` carries in `given` until they hold."""
        carries = slice(start, start + count)
        while True:
            found = self.graph(body, given)
            pairs = zip(given[carries], found, strict=False)
            joined = [_join(node, x) for x in pairs]
            if joined == given[carries] or any(x.met for x in joined):
                return [*joined, *found[count:]]
            given[carries] = joined

    def _scan(self, node: Node) -> list[Fact] | None:
        scan = jaxprs.as_scan(node.eqn)
        assert scan is not None
        first = scan.num_consts + scan.num_carry
        given = [x.fact for x in node.inputs]
        if rows := mapped_rows(node):
            # Each trip has one row, and none is carried to the next.
            if scan.num_carry or any(x.rows or x.averaged for x in given[:first]):
                return None
            inside = [x._replace(rows=None, positions=frozenset()) for x in given]
            found = self.graph(node.bodies[0], inside)
            if any(x.rows or x.averaged for x in found):
                return None
            return [x._replace(rows=rows) for x in found]
        if any(x.rows and x.rows.axis == 0 for x in given[first:]):
            return None
        given[first:] = [_shift(x, -1) for x in given[first:]]
        found = self._loop(node, node.bodies[0], given, scan.num_consts, scan.num_carry)
        twin = node.twin and jaxprs.as_scan(node.twin.eqn)
        if twin and twin.options["length"] != scan.options["length"]:
            found = [x._replace(degree=None) for x in found]
        return found[: scan.num_carry] + [_shift(x, 1) for x in found[scan.num_carry :]]

    def _while(self, node: Node) -> list[Fact] | None:
        given, (test, body) = [x.fact for x in node.inputs], node.bodies
        tested, consts = (node.eqn.params[k] for k in ("cond_nconsts", "body_nconsts"))
        found = self._loop(node, body, given[tested:], consts, len(node.outputs))
        (goes_on,) = self.graph(test, [*given[:tested], *found])
        if goes_on.rows or goes_on.averaged or goes_on.met or test.outputs[0].shape:
            return None
        return [x._replace(trained=x.trained or goes_on.trained) for x in found]

    def _custom(self, node: Node) -> list[Fact] | None:
        (body,) = node.bodies
        if len(body.inputs) != len(node.inputs):
            return None
        # The rule has the derivative, whatever the function's own would be.
        given = [x.fact._replace(active=False) for x in node.inputs]
        found = self.graph(body, given)
        if any(x.fact.active for x in node.inputs) and not any(x.met for x in found):
            # A value may be the same for all rows, where its cotangent is not.
            found = list(map(self._definite, node.outputs, found))
            if (met := self.rule(node, differentiated(node), found)) is not None:
                return [_inherit(node, Fact(met=met))] * len(found)
            found = [x._replace(active=True, trained=True, zero=False) for x in found]
        return found

    def _definite(self, x: Value, fact: Fact) -> Fact:
        if fact.rows is None or fact.rows.inner:
            return fact
        count = x.shape[fact.rows.axis] // self.total
        return fact._replace(rows=fact.rows._replace(inner=count))

    def rule(
        self, node: Node, active: tuple[bool, ...], results: Sequence[Fact]
    ) -> tuple[Equation, ...] | None:
        """Where rows meet in a custom rule's derivative by the `active` inputs."""
        graphs = derivatives.of(node, active)
        given = [x.fact._replace(active=False) for x in node.inputs]
        varied = [Fact(x.rows, x.averaged) for x in itertools.compress(given, active)]
        results = list(map(self._definite, node.outputs, results))
        floats = list(itertools.compress(results, map(is_inexact, node.outputs)))
        if node.name == "custom_jvp_call":
            found = self.graph(graphs[0], given + varied)
            expected = [*results, *floats]
        else:
            found = self.graph(graphs[0], given)
            saved = found[len(results) :]
            grads = self.graph(graphs[1], [*saved, *map(_cotangent, floats)])
            found = [*found[: len(results)], *grads]
            expected = [*results, *map(_cotangent, varied)]
            if derivatives.injects(node, active):
                return node.path
        for fact, like in zip(found, expected, strict=True):
            if fact.met or not _fits(fact, like):
                return fact.met or node.path
        return None

    def _region(self, node: Node) -> list[Fact] | None:
        if any(hasattr(x.aval, "inner_aval") for x in node.inputs):
            return None
        if not all(draws_by_row(node)):
            return None  # Each microbatch would draw the first one's numbers.
        # Inside, rows count from the microbatch's first; outside, from the batch's.
        if any(x.fact.positions for x in node.inputs) or self._gives_positions(node):
            return None
        # A mean from outside is the whole batch's, and may only be added to.
        means = {x for x in node.inputs if x.fact.averaged}
        for member in node.members:
            if not means.isdisjoint(member.inputs):
                has_rows = any(x.fact.rows for x in member.inputs)
                if has_rows or not layouts.commutes_with_mean(member):
                    return None
                means.update(member.outputs)
            self._guess(member)
        lost = (self.growing(x) and not x.fact.rows for x in node.outputs)
        if node.twin is None or any(lost):
            return None
        return [x.fact for x in node.outputs]

    def _gives_positions(self, region: Node) -> bool:
        """Whether a result is made of `arange(rows)`, and of no row's data."""
        counts, data = set[Value](), {x for x in region.inputs if x.fact.rows}
        for node in region.members:
            if not data.isdisjoint(node.inputs):
                data.update(node.outputs)
            elif not counts.isdisjoint(node.inputs) or (
                node.name == "iota"
                and node.eqn.params["dimension"] in self.growing(node.outputs[0])
            ):
                counts.update(node.outputs)
        return not counts.isdisjoint(region.outputs)

    def _guess(self, node: Node) -> None:
        """Follows the rows through an equation that need not be proved."""
        given = [x for x in node.inputs if x.fact.rows]
        has_rows = bool(given) or any(x.fact.averaged for x in node.inputs)
        found = layouts.follow(node, self.total) if given else None
        for i, x in enumerate(node.outputs):
            rows, read = self.hint(x), found[i] if found else None
            if rows and read and read.axis == rows.axis:
                rows = read
            elif rows and rows.inner != 1:  # Only an operand can tell their order.
                alike = [
                    y.fact.rows._replace(axis=rows.axis)
                    for y in given
                    if y.fact.rows and y.shape[y.fact.rows.axis] == x.shape[rows.axis]
                ]
                rows = layouts.common(alike) if has_rows else self._new_rows(node, x)
            averaged = not rows and (has_rows or bool(self.growing(x)))
            x.fact = _inherit(node, Fact(rows, averaged))
            x.fact = x.fact._replace(keyed=x.fact.keyed and samples.is_key(x))


def differentiated(node: Node) -> tuple[bool, ...]:
    """The inputs that a custom rule is read for. A backward rule serves all at once."""
    if node.name == "custom_jvp_call":
        return tuple(x.fact.active for x in node.inputs)
    closed = node.eqn.params.get("num_consts", 0)
    inputs = enumerate(node.inputs)
    return tuple(x.fact.active or (i >= closed and is_inexact(x)) for i, x in inputs)


def mapped_rows(node: Node) -> Rows | None:
    """The layout of a scan's inputs, if it runs along their rows, as `lax.map` does."""
    scan = jaxprs.as_scan(node.eqn)
    assert scan is not None
    scanned = node.inputs[scan.num_consts + scan.num_carry :]
    rows = layouts.common([x.fact.rows for x in scanned])
    return rows if rows and rows.axis == 0 else None


def draws_by_row(region: Node) -> list[Labels]:
    """The origins of the keys from which it draws more numbers for more rows."""
    return samples.differing(region, region.twin or region)


def _shift(fact: Fact, by: int) -> Fact:
    rows = fact.rows and fact.rows._replace(axis=fact.rows.axis + by)
    return fact._replace(rows=rows, positions=frozenset())


def _cotangent(fact: Fact) -> Fact:
    """Each microbatch has a part of a shared value's cotangent, and all of a mean's."""
    return Fact(fact.rows, not (fact.rows or fact.averaged))


def _fits(fact: Fact, like: Fact) -> bool:
    """Whether a value of `fact` may be taken for one that is `like`."""
    if like.rows:
        return layouts.common([like.rows, fact.rows]) == like.rows
    return not fact.rows and like.averaged >= fact.averaged


def _join(node: Node, facts: Sequence[Fact]) -> Fact:
    """What holds for a value that may be any of several."""
    rows = layouts.common([x.rows for x in facts])
    clash = node.path if rows is None and any(x.rows for x in facts) else ()
    return Fact(
        rows,
        any(x.averaged for x in facts),
        next((x.met for x in facts if x.met), clash),
        any(x.trained for x in facts),
        any(x.active for x in facts),
        any(x.keyed for x in facts),
        counting.same_degree(facts),
        zero=all(x.zero for x in facts),
    )


def _inherit(node: Node, fact: Fact) -> Fact:
    given = [x.fact for x in node.inputs]
    return fact._replace(
        trained=any(x.trained for x in given),
        active=node.name != "stop_gradient" and any(x.active for x in given),
        keyed=node.name != "random_bits" and any(x.keyed for x in given),
    )
