"""Reading a loss as one mean or one sum: what parts of a batch can give without more.

Each value is described as a sum of `Term`s. The loss is one mean if its terms are sums
over rows that all divide by the same count, or else functions of the parameters alone.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import flow, jaxprs, linearity
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition import derivatives, graph, layouts, ragged, solves, twins
from jaccum._partition.counts import Count, Counts
from jaccum._partition.graph import COPY, CUSTOM, Graph, Node, Value
from jaccum._partition.partition import Partition

_Kind = Literal["shared", "rows", "sum", "positions"]


class Term(NamedTuple):
    """A part of a value.

    Attributes:
        kind: It reads no row, is each row's own, is a sum of that over the rows, or is
            the rows' positions in the batch.
        exponent: The power of the batch size that it is multiplied by.
        divisor: The key of the count that it is divided by.
    """

    kind: _Kind
    exponent: int = 0
    divisor: Hashable = None


class Obstacle(NamedTuple):
    """Why a value is no such sum. `order` is that in which they were found."""

    order: int
    reason: str
    location: str


class NotOneMean(Exception):
    """Its text completes "the loss ..."."""


_Form = frozenset[Term | Obstacle]
_SHARED, _ROWS = Term("shared"), Term("rows")
_PLAIN: _Form = frozenset({_SHARED, _ROWS})
_MEET = "has rows that meet"
_BENT = f"{_MEET} in a sum, a mean or a count, which it then changes nonlinearly,"
_INSIDE = "adds a term that reads no row, in a loop or a branch,"
_NONLINEAR = "has a backward rule that is not linear"
_SIZE = "depends on the number of rows, or on their positions,"


class Mean(NamedTuple):
    """A loss, and what to change in its program to get the part of some rows.

    Attributes:
        value: The loss.
        nodes: Its program.
        counts: The count, wherever it is divided by. A plain mean has none.
        guard: A count whose guard all terms have.
        tests: The values that test the count for 0, and their results if it is not.
        penalties: The operands that read no row, where they are added to a sum.
        nested: The nodes that have such an operand inside.
        is_penalty: Whether all of the loss reads no row.
    """

    reduction: ReduceOp
    value: Value
    nodes: list[Node]
    counts: list[Count]
    guard: Count | None
    tests: dict[Value, bool]
    penalties: set[tuple[Node, int]]
    nested: set[Node]
    is_penalty: bool

    @property
    def has_penalty(self) -> bool:
        return bool(self.penalties or self.nested or self.is_penalty)


def read(partition: Partition, loss: Value) -> Mean:
    """Raises `NotOneMean` unless `loss` is one mean, or one sum."""
    return _Reader(partition).mean(loss)


def last_count(partition: Partition, loss: Value) -> Count | None:
    """The count that a loss last divides by, in a mean or after its sums."""
    with contextlib.suppress(NotOneMean):
        return next(
            (x for x in read(partition, loss).counts if x.total in partition.makers),
            None,
        )
    counts, whole = Counts(partition.makers), {loss}
    for node in reversed(partition.kinds):
        if not (whole.isdisjoint(node.outputs) or node.total):
            if node.name == "div" and (count := counts.read(node.inputs[1])):
                return count
            whole.update(node.inputs)
    return None


class _Reader:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._counts = partition, Counts(partition.makers)
        self._forms: dict[Value, _Form] = {}
        self._nodes: list[Node] = []
        self._found: list[Count] = []
        self._tested: list[Count] = []
        self._tests: dict[Value, bool] = {}
        self._penalties: set[tuple[Node, int]] = set()
        self._nested: set[Node] = set()
        self._order, self._depth = itertools.count(), 0

    def mean(self, loss: Value) -> Mean:
        self._splice(graph.needed(list(self._partition.kinds), [loss])[0])
        form = self._form(loss)
        if obstacles := [x for x in form if isinstance(x, Obstacle)]:
            raise NotOneMean(f"{min(obstacles).reason} at {min(obstacles).location}")
        terms = {x for x in form if isinstance(x, Term)} - {_SHARED}
        where = jaxprs.location(*self._last_path())
        keys = {x.divisor for x in terms} | {x.key for x in self._tested}
        if len(keys) > 1 or len({x.exponent for x in terms}) > 1:
            raise NotOneMean(f"adds terms that have different counts at {where}")
        if len(terms) > 1:
            raise NotOneMean(f"adds a term that reads no row to a sum at {where}")
        (term,) = terms or [Term("sum", -1)]
        is_sum = term == Term("sum")
        if term.kind != "sum" or not (
            is_sum or term.exponent == -(term.divisor is None)
        ):
            raise NotOneMean(f"{_SIZE} at {where}")
        if is_sum and _SHARED in form:
            raise NotOneMean(f"adds a term that reads no row to a sum at {where}")
        counts = [x for x in self._found if x.key == term.divisor]
        return Mean(
            ReduceOp.SUM if is_sum else ReduceOp.MEAN,
            loss,
            graph.needed(self._nodes, [loss])[0],
            counts,
            _common_guard(counts, where),
            self._tests,
            self._penalties,
            self._nested,
            is_penalty=not terms,
        )

    def _last_path(self) -> tuple[Equation, ...]:
        """That of the last operation in the caller's own code."""
        paths = (x.path for x in reversed(self._nodes))
        return next((x for x in paths if jaxprs.location(*x) != jaxprs.NOWHERE), ())

    def _splice(self, nodes: Sequence[Node]) -> None:
        """Reads `nodes`, and for a branch on the count its side for a positive one."""
        for node in nodes:
            body, given = None, node.inputs
            if node.name == "cond" and (test := self._test(node.inputs[0])) is not None:
                body, given = node.bodies[test], node.inputs[1:]
            elif node.bodies and jaxprs.remat_options(node.eqn):
                body = node.bodies[0]
            if body is None or node.total or node in self._partition.mixed_at:
                self._nodes.append(node)
                self._node(node)
                continue
            enter = [_copy(*x) for x in zip(given, body.inputs, strict=True)]
            leave = [_copy(*x) for x in zip(body.outputs, node.outputs, strict=True)]
            inside = [*enter, *body.nodes, *leave]
            self._counts.makers |= {x: own for own in inside for x in own.outputs}
            self._splice(inside)

    def _test(self, x: Value) -> bool | None:
        if self._depth or (test := self._counts.test(x)) is None:
            return None
        self._tested.append(test[0])
        return self._tests.setdefault(x, test[1])

    def _obstacle(self, reason: str, path: Sequence[Equation]) -> _Form:
        location = jaxprs.location(*self._last_path(), *path)
        return frozenset({Obstacle(next(self._order), reason, location)})

    def _form(self, x: Value) -> _Form:
        if x in self._forms:
            return self._forms[x]
        if x.number == 0 and x.exponent == 0:
            return frozenset()
        return frozenset({_ROWS if x.fact.rows else Term("shared", x.exponent or 0)})

    def _node(self, node: Node) -> None:
        given = list(map(self._form, node.inputs))
        if node in self._partition.mixed_at and any(x.fact.rows for x in node.inputs):
            found = [self._mixed(node, given)]
        elif any(
            x.exponent is None or twins.is_irregular(x)
            for x in (*node.inputs, *node.outputs)
        ):
            found = [flow.union(given) | self._obstacle(_SIZE, node.path)]
        elif node.name == COPY:
            found = given
        elif node in self._partition.mixed_at:
            found = [self._mixed(node, given)]
        elif node.members and not _quantizes(node) and derivatives.is_nonlinear(node):
            found = [self._obstacle(_NONLINEAR, node.path)]
        elif node.members:
            found = [self._region(node, given, x) for x in node.outputs]
        elif node.bodies:
            found = self._enter(node, given)
        else:
            found = [self._primitive(node, given)]
        for x, form in zip(node.outputs, itertools.cycle(found), strict=False):
            self._forms[x] = self._by_rows(node, form) if x.fact.rows else form

    def _by_rows(self, node: Node, form: _Form) -> _Form:
        if form <= _PLAIN:
            return frozenset({_ROWS}) if form else form
        if any(isinstance(x, Term) and x.kind == "sum" for x in form):
            return form | self._obstacle(_MEET, node.path)
        return _with_kind(form, "shared", "rows")

    def _plain(self, node: Node, given: Sequence[_Form]) -> _Form:
        """The result of an operation that is not linear."""
        every = flow.union(given)
        if obstacles := frozenset(x for x in every if isinstance(x, Obstacle)):
            return obstacles
        if every <= _PLAIN:
            return frozenset({_SHARED})
        meets = any(
            isinstance(x, Term) and (x.kind == "sum" or x.divisor) for x in every
        )
        return self._obstacle(_BENT if meets else _SIZE, node.path)

    def _mixed(self, node: Node, given: Sequence[_Form]) -> _Form:
        if not any(x.fact.rows or x.fact.active for x in node.inputs):
            return self._plain(node, given)
        path = self._partition.mixed_at[node]
        reason = f"{_MEET}, or that cannot be followed, in `{jaxprs.name(path[-1])}`"
        obstacles = frozenset(x for x in flow.union(given) if isinstance(x, Obstacle))
        return obstacles | self._obstacle(reason, path)

    def _region(self, node: Node, given: Sequence[_Form], x: Value) -> _Form:
        pairs = list(zip(node.inputs, given, strict=True))
        form = self._plain(node, [form for y, form in pairs if not y.fact.summed])
        if not x.fact.summed or form != {_SHARED}:
            return form
        return flow.union(form for y, form in pairs if y.fact.summed) | {
            Term("sum", -1)
        }

    def _primitive(self, node: Node, given: list[_Form]) -> _Form:
        operands = zip(node.operands, given, strict=True)
        given = [
            _with_kind(x, "shared", "rows") if y.fact.rows else x for y, x in operands
        ]
        out = node.outputs[0]
        if node.name in ("ge", "gt", "ne") and self._test(out):
            return frozenset({_SHARED})
        if out.fact.positions:
            return self._positions(node, given)
        rows = out.fact.rows if node.name == "iota" else None
        if rows and rows.inner and node.eqn.params["dimension"] == rows.axis:
            return self._obstacle(_SIZE, node.path)
        if ragged.is_along_rows(node):
            return flow.union(given) | self._obstacle(_SIZE, node.path)
        if (
            "indices_are_sorted" in node.eqn.params
            and layouts.own_column(node) is not None
            and len(node.operands[1].fact.positions) == 1
        ):
            given[1] -= {Term("positions")}
        form = self._linear(node, given)
        return _with_kind(form, "rows", "sum") if out.fact.summed else form

    def _positions(self, node: Node, given: list[_Form]) -> _Form:
        if node.name == "iota":
            return frozenset({Term("positions")})
        return given[1] if node.name == "select_n" else flow.union(given)

    def _linear(self, node: Node, given: list[_Form]) -> _Form:
        name = node.name
        if name == "div" or (name == "integer_pow" and node.eqn.params["y"] == -1):
            top = given[0] if name == "div" else frozenset({_SHARED})
            return self._product(node, top, self._inverse(node, given[-1]))
        if name in layouts.PRODUCTS:
            return self._product(node, *given)
        if name == "select_n" and (test := self._test(node.inputs[0])) is not None:
            return given[1 + test]
        added = {*layouts.addends(node)}
        is_cast = name == "convert_element_type" and node.inputs[0].is_inexact
        rounds = is_cast and not node.outputs[0].is_inexact
        if not added or (rounds and not flow.union(given) <= _PLAIN):
            return self._plain(node, given)
        pairs = list(zip(node.operands, given, strict=True))
        others = self._plain(node, [form for x, form in pairs if x not in added])
        form = flow.union(form for x, form in pairs if x in added) | others - {_SHARED}
        if Term("positions") in form:
            return self._plain(node, [form])
        if any(isinstance(x, Term) and x.kind == "sum" for x in form):
            for i, (x, own) in enumerate(pairs):
                if x in added and own == {_SHARED} and not x.fact.summed:
                    if self._depth:
                        return self._obstacle(_INSIDE, node.path)
                    self._penalties.add((node, i))
        return form

    def _inverse(self, node: Node, form: _Form) -> _Form:
        divisor = node.inputs[-1]
        if not node.outputs[0].is_inexact:
            return self._plain(node, [form])
        count = self._counts.read(divisor)
        if count and self._counts.makers[count.total].name == COPY:
            self._found.append(count)
            return frozenset({Term("shared", -count.exponent, count.key)})
        match list(form):
            case [Term("shared" | "rows" as kind, exponent, None)]:
                return frozenset({Term(kind, -exponent)})
        if divisor.fact.trained and any(
            isinstance(x, Term) and x.kind == "sum" for x in form
        ):
            return self._obstacle(
                "divides by weights that depend on the parameters", node.path
            )
        return self._plain(node, [form])

    def _product(self, node: Node, left: _Form, right: _Form) -> _Form:
        def products() -> Iterator[Term | Obstacle]:
            for a, b in itertools.product(left, right):
                if not (isinstance(a, Term) and isinstance(b, Term)):
                    continue
                kinds = {a.kind, b.kind} - {"shared"}
                if a.divisor is not None and b.divisor is not None:
                    yield from self._obstacle("divides by two counts", node.path)
                elif "positions" in kinds or abs(a.exponent + b.exponent) > 2:
                    yield from self._obstacle(_SIZE, node.path)
                elif len(kinds) > 1 or a.kind == b.kind == "sum":
                    yield from self._obstacle(_MEET, node.path)
                else:
                    count = b.divisor if a.divisor is None else a.divisor
                    kind = b.kind if a.kind == "shared" else a.kind
                    yield Term(kind, a.exponent + b.exponent, count)

        return frozenset(
            [*(x for x in left | right if isinstance(x, Obstacle)), *products()]
        )

    def _enter(self, node: Node, given: list[_Form]) -> list[_Form]:
        self._depth += 1
        found = self._nested_forms(node, given)
        self._depth -= 1
        pairs = zip(node.outputs, found, strict=True)
        if not self._depth and any(x.fact.summed and _SHARED in y for x, y in pairs):
            self._nested.add(node)
        return found

    def _nested_forms(self, node: Node, given: list[_Form]) -> list[_Form]:
        count = len(node.outputs)
        if node.name in CUSTOM:
            if (form := self._plain(node, given)) != {_SHARED}:
                return [form] * count
            if linearity.NONLINEAR in node.linearity and not _quantizes(node):
                return [self._obstacle(_NONLINEAR, node.path)] * count
            return self._body(node.bodies[0], given, node.inputs)
        if node.name == solves.NAME:
            inside = (x for body in node.bodies for x in self._body(body, given, ()))
            return [self._plain(node, [*given, *inside])] * count
        if node.name == "cond" and node.inputs[0] in self._tests:
            branch = node.bodies[self._tests[node.inputs[0]]]
            return self._body(branch, given[1:], node.inputs[1:])
        if node.name == "cond":
            index = self._plain(node, given[:1]) - {_SHARED}
            branches = [self._body(x, given[1:], node.inputs[1:]) for x in node.bodies]
            return [
                self._either(node, x, own) | index
                for x, *own in zip(node.outputs, *branches, strict=True)
            ]
        if jaxprs.remat_options(node.eqn):
            return self._body(node.bodies[0], given, node.inputs)
        return self._loop(node, given)

    def _either(self, node: Node, x: Value, forms: Sequence[_Form]) -> _Form:
        form = flow.union(forms)
        if {_SHARED} in forms and not form <= _PLAIN and x.fact.is_shared:
            return self._obstacle(_INSIDE, node.path)
        return form

    def _loop(self, node: Node, given: list[_Form]) -> list[_Form]:
        scan, body = jaxprs.as_scan(node.eqn), node.bodies[-1]
        inputs, given = node.inputs[-len(body.inputs) :], given[:]
        tested = given[: len(given) - len(inputs)]
        given = given[len(given) - len(inputs) :]
        count = scan.num_carry if scan else len(node.outputs)
        first = scan.num_consts if scan else len(inputs) - count

        def step(carry: list[_Form]) -> list[_Form]:
            forms = [*given[:first], *carry, *given[first + count :]]
            return self._body(body, forms, inputs[:first])

        def join(old: _Form, new: _Form) -> _Form:
            return old if any(isinstance(x, Obstacle) for x in old) else old | new

        found = flow.fixed_point(step, given[first : first + count], join)
        if scan is None:
            goes_on = self._body(node.bodies[0], [*tested, *found], ())
            return [x | self._plain(node, goes_on) - {_SHARED} for x in found]
        twin = node.twin and jaxprs.as_scan(node.twin.eqn)
        is_map = any(
            x.fact.rows and not x.fact.rows.axis for x in node.operands[first + count :]
        )
        if twin and twin.options["length"] != scan.options["length"] and not is_map:
            return [self._obstacle(_SIZE, node.path)] * len(found)
        return found

    def _body(
        self, body: Graph, given: Sequence[_Form], same: Sequence[Value]
    ) -> list[_Form]:
        """The body's first inputs are the `same` as these values outside it."""
        self._forms.update(zip(body.inputs, given, strict=True))
        for x, own in zip(same, body.inputs, strict=False):
            self._counts.makers[own] = _copy(x, own)
        for node in graph.needed(body.nodes, body.outputs)[0]:
            if node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
                self._counts.makers[node.outputs[0]] = node  # No guard is read in here.
            self._node(node)
        return list(map(self._form, body.outputs))


def _quantizes(node: Node) -> bool:
    return any(x.fact.record for x in node.inputs)


def _copy(x: Value, own: Value) -> Node:
    return Node(COPY, (), [x], [own], operands=[x])


def _with_kind(form: _Form, old: _Kind, new: _Kind) -> _Form:
    return frozenset(
        x._replace(kind=new) if isinstance(x, Term) and x.kind == old else x
        for x in form
    )


def _common_guard(counts: Sequence[Count], where: str) -> Count | None:
    if len({x.guard for x in counts}) <= 1:
        return next((x for x in counts if x.guard), None)
    if all(x.is_nearly_unguarded for x in counts):
        return None
    raise NotOneMean(f"guards one count in different ways, before {where}")
