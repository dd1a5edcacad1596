"""Gives every value of a graph its `Fact`, through loops, branches and custom rules."""

import dataclasses
import itertools
from collections.abc import Sequence

from jaccum._jaxpr import flow, high_level, jaxprs
from jaccum._jaxpr.custom import StaleRuleError
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition import (
    derivatives,
    hints,
    layouts,
    positions,
    ragged,
    regions,
    solves,
)
from jaccum._partition.graph import (
    CUSTOM,
    PRINTS,
    SCOPE,
    Fact,
    Graph,
    Node,
    Rows,
    Value,
)

_EXTREMES = ("reduce_max", "reduce_min")


def can_run_per_microbatch(node: Node) -> bool:
    """For a node that has been through the proof."""
    if any(x.fact.mixed_at for x in (*node.inputs, *node.outputs)):
        return False
    if node.name in PRINTS:
        return not any(x.fact.summed for x in node.inputs)
    return bool(node.outputs) or not node.has_effects


@dataclasses.dataclass
class Proof:
    """Applies the rules of `layouts`.

    Attributes:
        twin_sizes: The rows of the trace and of its twin, if it has one.
        is_hinting: Whether it notes hints, and hopes that they will be met.
        has_hinted: Whether it has noted a new one, so that it has to be run again.
        is_quantizing: Whether it reads a rule of a `keep_max` leaf, in which a maximum
            is each microbatch's own.
        is_whole: Whether it reads all of a batch, at full length.
    """

    twin_sizes: tuple[int, int] | None = None
    is_hinting: bool = False
    has_hinted: bool = False
    is_quantizing: bool = False
    is_whole: bool = False
    traced: derivatives.Traced = dataclasses.field(default_factory=dict)

    def graph(self, graph: Graph, facts: Sequence[Fact]) -> list[Fact]:
        """The facts of the outputs, from those of the inputs."""
        for x, fact in zip(graph.inputs, facts, strict=True):
            x.fact = fact
        for node in graph.nodes:
            self.node(node)
        _note_zeros(graph.outputs)
        # What is run for its effect alone cannot be left out as unused.
        effects = (x for x in graph.nodes if x.has_effects)
        if node := next(itertools.filterfalse(can_run_per_microbatch, effects), None):
            facts = [x.fact for x in graph.outputs]
            return [x._replace(mixed_at=x.mixed_at or node.path) for x in facts]
        return [x.fact for x in graph.outputs]

    def node(self, node: Node) -> None:
        _note_zeros(node.inputs)
        node.operands = node.inputs
        mixed_at = next((x.fact.mixed_at for x in node.inputs if x.fact.mixed_at), ())
        facts = None if mixed_at else self._facts(node)
        mixed_at = mixed_at or next((x.mixed_at for x in facts or () if x.mixed_at), ())
        if facts is None or mixed_at:
            mixed = inherit(node, Fact(mixed_at=mixed_at or node.path))
            facts = [mixed] * len(node.outputs)
        for x, fact in zip(node.outputs, facts, strict=True):
            rows = fact.rows
            if rows and rows.inner != 1 and x.shape[rows.axis] == rows.total:
                fact = fact._replace(rows=rows._replace(inner=1))
            if fact.active and not x.is_inexact:
                fact = fact._replace(active=False)
            x.fact = fact

    def _facts(self, node: Node) -> list[Fact] | None:
        if node.name == SCOPE:
            return regions.facts(node, inherit)
        if node.name == "scan":
            return self._scan(node)
        if node.name == "while":
            return self._while(node)
        if node.name == "cond":
            return self._cond(node)
        if node.name == solves.NAME:
            return self._solve(node)
        if node.name in CUSTOM:
            return self._custom(node)
        if node.bodies:
            return self.graph(node.bodies[0], [x.fact for x in node.inputs])
        return None if node.has_effects else self._primitive(node)

    def _hint(self, x: Value, rows: Rows | None) -> None:
        if self.is_hinting and rows and x.fact.is_shared and not x.hint:
            x.hint, self.has_hinted = rows, True

    def _primitive(self, node: Node) -> list[Fact] | None:
        rows = next((x.fact.rows for x in node.inputs if x.fact.rows), None)
        if any(x.fact.summed for x in node.inputs):
            if not self._adds_to_sums(node, rows):
                return None
            facts = [Fact(summed=True)] * len(node.outputs)
        elif rows is None:
            unknown = itertools.filterfalse(high_level.elementwise, node.equations())
            hides_rule = map(jaxprs.has_rule, unknown)
            if any(x.fact.active for x in node.inputs) and any(hides_rule):
                return None
            facts = [Fact(hints.new_rows(node, x)) for x in node.outputs]
        elif found := self._follow(node, rows):
            if not self.is_whole and ragged.is_along_rows(node):
                return None
            is_sum = found[0] is layouts.SUMMED
            if is_sum and node.name == "scatter-add":
                node.operands = [_once(node.operands[0]), *node.operands[1:]]
            facts = [
                Fact(summed=True) if x is layouts.SUMMED else Fact(x) for x in found
            ]
        elif self.is_quantizing and node.name in _EXTREMES:
            facts = [Fact()]
        else:
            return None
        return [positions.annotate(node, inherit(node, x)) for x in facts]

    def _adds_to_sums(self, node: Node, rows: Rows | None) -> bool:
        """Whether the results are sums too. What is added to a sum is added once."""
        if rows:  # Only a scatter can add more rows to a sum.
            total, *others = node.inputs
            node.operands = [Value(total.aval), *others]
            adds = node.name == "scatter-add" and not any(x.fact.summed for x in others)
            adds = adds and layouts.follow(node) == [layouts.SUMMED]
            node.operands = node.inputs
            return adds
        if not layouts.is_linear_in_sums(node):
            return False
        added = {*layouts.addends(node)}
        node.operands = [_once(x) if x in added else x for x in node.inputs]
        return True

    def _follow(self, node: Node, rows: Rows) -> Sequence[Rows | None] | None:
        """The results' layouts, with shared operands taken by rows if that helps."""
        found = layouts.follow(node)
        # A sum that is indexed by the rows' positions would be as large as the batch.
        is_wasteful = found == [layouts.SUMMED] and node.name == "scatter-add"
        if found and not is_wasteful:
            return found

        def accepts(trial: Node) -> bool:
            for x, operand in zip(trial.inputs, trial.operands, strict=True):
                if (
                    self.is_hinting
                    and operand is not x
                    and not (x.is_inexact or x.hint)
                ):
                    operand.fact = operand.fact._replace(positions=positions.EVERY)
            return bool(layouts.follow(trial))

        node.operands = hints.search(node, rows, accepts) or node.inputs
        for x, operand in zip(node.inputs, node.operands, strict=True):
            self._hint(x, operand.fact.rows)
        return layouts.follow(node)

    def _join(self, node: Node, values: Sequence[Value], *facts: Fact) -> Fact:
        """What holds for a value that may be any of several `values`."""
        given = [x.rows for x in facts if x.rows]
        rows, summed = layouts.common(given), any(x.summed for x in facts)
        clash = node.path if given and (summed or rows is None) else ()
        if rows and len(given) < len(facts):
            for x in values:
                self._hint(x, rows)
            rows = rows.definite(values[0].shape)
        return Fact(
            rows,
            summed,
            next((x.mixed_at for x in facts if x.mixed_at), clash),
            any(x.trained for x in facts),
            any(x.active for x in facts),
            any(x.keyed for x in facts),
            zero=all(x.zero for x in facts),
        )

    def _cond(self, node: Node) -> list[Fact] | None:
        index, *given = (x.fact for x in node.inputs)
        if not index.is_shared:
            return None
        branches = zip(*(self.graph(x, given) for x in node.bodies), strict=True)
        values = zip(*(x.outputs for x in node.bodies), strict=True)
        joined = (
            self._join(node, a, *b) for a, b in zip(values, branches, strict=True)
        )
        return [x._replace(trained=x.trained or index.trained) for x in joined]

    def _loop(
        self, node: Node, body: Graph, given: list[Fact], start: int, count: int
    ) -> list[Fact]:
        """Widens the facts of the `count` carries in `given` until they hold."""
        before, after = given[:start], given[start + count :]
        first = node.inputs[len(node.inputs) - len(given) + start :]

        def step(carry: list[tuple[int, Fact]]) -> list[tuple[int, Fact]]:
            facts = [*before, *(x for _, x in carry), *after]
            return list(enumerate(self.graph(body, facts)))

        def join(old: tuple[int, Fact], new: tuple[int, Fact]) -> tuple[int, Fact]:
            i, values = old[0], (first[old[0]], body.outputs[old[0]])
            return (
                old
                if old[1].mixed_at
                else (i, self._join(node, values, old[1], new[1]))
            )

        carry = list(enumerate(given[start : start + count]))
        return [x for _, x in flow.fixed_point(step, carry, join)]

    def _scan(self, node: Node) -> list[Fact] | None:
        scan = jaxprs.as_scan(node.eqn)
        assert scan is not None
        first = scan.num_consts + scan.num_carry
        along = [x.fact.rows for x in node.inputs[first:] if x.fact.rows]
        if any(x.axis == 0 for x in along):
            return self._map(node, scan, layouts.common(along))
        given = [x.fact for x in node.inputs]
        given[first:] = [_shift(x, -1) for x in given[first:]]
        found = self._loop(node, node.bodies[0], given, scan.num_consts, scan.num_carry)
        return found[: scan.num_carry] + [_shift(x, 1) for x in found[scan.num_carry :]]

    def _map(
        self, node: Node, scan: jaxprs.Scan, rows: Rows | None
    ) -> list[Fact] | None:
        """A scan along the rows that carries nothing, as `lax.map` is."""
        consts, scanned = node.inputs[: scan.num_consts], node.inputs[scan.num_consts :]
        if rows is None or scan.num_carry or any(x.fact.summed for x in scanned):
            return None
        if not all(x.fact.is_shared for x in consts):
            return None
        for x in scanned:
            self._hint(x, rows)
        taken = [x if x.fact.rows else hints.by_rows(x, rows) for x in scanned]
        if (rows := layouts.common([x.fact.rows for x in taken])) is None:
            return None
        node.operands = [*consts, *taken]
        inside = [
            x.fact._replace(rows=None, positions=frozenset()) for x in node.inputs
        ]
        found = self.graph(node.bodies[0], inside)
        if not all(x.is_shared for x in found):
            return None
        return [x._replace(rows=rows) for x in found]

    def _while(self, node: Node) -> list[Fact] | None:
        given, (test, body) = [x.fact for x in node.inputs], node.bodies
        tested, consts = (node.eqn.params[k] for k in ("cond_nconsts", "body_nconsts"))
        found = self._loop(node, body, given[tested:], consts, len(node.outputs))
        (goes_on,) = self.graph(test, [*given[:tested], *found])
        # Under `vmap` the test has leading axes, each of whose entries stops by itself.
        shape, first = test.outputs[0].shape, tested + consts
        along = (x.rows for x in (goes_on, *found) if x.rows)
        if rows := next(
            (x.definite(shape) for x in along if x.axis < len(shape)), None
        ):
            for i, x in enumerate(node.inputs[first:], first):
                given[i] = self._join(node, [x], given[i], Fact(rows))
            found = self._loop(node, body, given[tested:], consts, len(node.outputs))
            (goes_on,) = self.graph(test, [*given[:tested], *found])
            if any(x.rows != rows and not x.mixed_at for x in found):
                return None
        if goes_on.mixed_at or not _fits(goes_on, Fact(rows)):
            return None
        return [x._replace(trained=x.trained or goes_on.trained) for x in found]

    def _solve(self, node: Node) -> list[Fact] | None:
        """All of its programs have to keep the layouts of the right-hand side."""
        first, given = solves.first_vector(node.eqn), [x.fact for x in node.inputs]
        if any(x.summed for x in given):
            return None
        # A vector may be the same for all rows, or zero, where its tangent is not.
        vectors = [inherit(node, Fact(x.rows)) for x in given[first:]]
        vectors = list(map(definite, node.outputs, vectors))
        bodies = list(zip(node.bodies, solves.are_products(node.eqn), strict=True))

        def step(vectors: list[Fact]) -> list[Fact]:
            facts = [*given[:first], *vectors]
            inactive = [x._replace(active=False) for x in facts]
            found = [self.graph(x, facts if on else inactive) for x, on in bodies]
            triples = zip(node.inputs[first:], vectors, *found, strict=False)
            return [
                own
                if own.mixed_at
                else definite(x, self._join(node, [x], own, *others))
                for x, own, *others in triples
            ]

        vectors = flow.fixed_point(step, vectors, lambda _, new: new)
        extras = [x.fact for x in node.bodies[0].outputs[len(vectors) :]]
        found = [*vectors, *(inherit(node, Fact(x.rows, x.summed)) for x in extras)]
        inside = (*vectors, *(x.fact for body in node.bodies for x in body.outputs))
        if mixed_at := next((x.mixed_at for x in inside if x.mixed_at), ()):
            return [inherit(node, Fact(mixed_at=mixed_at))] * len(found)
        has_rows = any(x.rows for x in (*given, *found))
        if any(x.summed for x in found) or has_rows > all(x.rows for x in vectors):
            return None
        return found

    def _custom(self, node: Node) -> list[Fact] | None:
        (body,), given = node.bodies, [x.fact for x in node.inputs]
        if len(body.inputs) != len(given) or any(x.summed for x in given):
            return None
        # The rule has the derivative, whatever the function's own would be.
        own = self._for_rule(node)
        found = own.graph(body, [x._replace(active=False) for x in given])
        self.has_hinted |= own.has_hinted
        if any(x.active for x in given) and not any(x.mixed_at for x in found):
            # A value may be the same for all rows, where its cotangent is not.
            found = list(map(definite, node.outputs, found))
            active = derivatives.differentiated(node)
            if (mixed_at := self.rule(node, active, found)) is not None:
                return [inherit(node, Fact(mixed_at=mixed_at))] * len(found)
            found = [x._replace(active=True, trained=True, zero=False) for x in found]
        return found

    def _for_rule(self, node: Node) -> "Proof":
        is_quantizing = self.is_quantizing or any(x.fact.record for x in node.inputs)
        return dataclasses.replace(self, is_quantizing=is_quantizing, is_whole=False)

    def rule(
        self, node: Node, active: tuple[bool, ...], results: Sequence[Fact]
    ) -> tuple[Equation, ...] | None:
        """Where rows meet in a custom rule's derivative by the `active` inputs."""
        try:
            graphs = derivatives.of(node, active, self.twin_sizes, self.traced)
        except StaleRuleError:
            raise
        except Exception:  # JAX may never need it, and otherwise will raise this too.
            return node.path
        own, given = self._for_rule(node), [x.fact for x in node.inputs]
        given = [x._replace(active=False) for x in given]
        varied = tangents(node, active)
        expected = list(map(definite, node.outputs, results))
        floats = list(
            itertools.compress(expected, (x.is_inexact for x in node.outputs))
        )
        if node.name == "custom_jvp_call":
            found = own.graph(graphs[0], given + varied)
            expected += floats
        else:
            found = own.graph(graphs[0], given)
            saved = found[len(results) :]
            grads = own.graph(graphs[1], [*saved, *map(cotangent, floats)])
            found = [*found[: len(results)], *grads]
            expected += map(cotangent, varied)
            if derivatives.injects(node.linearity) and not own.is_quantizing:
                return node.path
        self.has_hinted |= own.has_hinted
        for fact, like in zip(found, expected, strict=True):
            if fact.mixed_at or not _fits(fact, like):
                return fact.mixed_at or node.path
        return None


def definite(x: Value, fact: Fact) -> Fact:
    return fact._replace(rows=fact.rows and fact.rows.definite(x.shape))


def tangents(node: Node, active: Sequence[bool]) -> list[Fact]:
    """The facts of the tangents of a custom rule's `active` inputs."""
    chosen = itertools.compress(node.inputs, active)
    return [definite(x, Fact(x.fact.rows, record=x.fact.record)) for x in chosen]


def cotangent(fact: Fact) -> Fact:
    """Each microbatch has a part of a shared value's cotangent, and all of a sum's."""
    return Fact(fact.rows, summed=fact.is_shared and not fact.record)


def _note_zeros(values: Sequence[Value]) -> None:
    for x in values:
        if x.constant is not None and not x.shape and x.number == 0:
            x.fact = Fact(zero=True)


def _once(x: Value) -> Value:
    """A stand-in for a shared `x` as a sum, to which only one microbatch adds."""
    return Value(x.aval, fact=x.fact._replace(summed=True)) if x.fact.is_shared else x


def _shift(fact: Fact, by: int) -> Fact:
    rows = fact.rows and fact.rows._replace(axis=fact.rows.axis + by)
    return fact._replace(rows=rows, positions=frozenset())


def _fits(fact: Fact, like: Fact) -> bool:
    """Whether a value of `fact` may be taken for one that is `like`."""
    if fact.rows:
        return (
            like.rows is not None
            and layouts.common([like.rows, fact.rows]) == like.rows
        )
    return like.summed >= fact.summed


def inherit(node: Node, fact: Fact) -> Fact:
    """Adds what a result has from any of the operands."""
    trained = active = keyed = False
    for x in node.inputs:
        trained, active = trained or x.fact.trained, active or x.fact.active
        keyed = keyed or x.fact.keyed
    is_record = len(node.inputs) == 1 and node.inputs[0].fact.record
    return fact._replace(
        trained=trained,
        active=active and node.name != "stop_gradient",
        keyed=keyed and node.name != "random_bits",
        record=is_record,
    )
