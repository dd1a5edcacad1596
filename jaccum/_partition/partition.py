"""Sorts the operations of the whole batch's program by what they do with its rows."""

import enum
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaccum._jaxpr import jaxprs, linearity
from jaccum._jaxpr.custom import StaleRuleError
from jaccum._jaxpr.jaxprs import Equation
from jaccum._partition import derivatives, graph, hints, layouts, proof, rewrites
from jaccum._partition.graph import COPY, Fact, Graph, Node, Rows, Value
from jaccum._partition.proof import Proof


class Kind(enum.Enum):
    SHARED = "reads no row, and so can run wherever its result is needed"
    BY_ROW = "treats each row by itself, or sums over rows"
    WHOLE = "needs all rows, or a result of them"


class Partition:
    """One program, with a `Kind` for each node.

    A `COPY` node stands wherever a value changes its fact: where a sum over rows is
    complete, where microbatches take their rows of what was made whole, and where
    all rows become a table that they look up.

    Attributes:
        kinds: The nodes, in order.
        makers: The node that makes each value.
        mixed_at: For each node in which rows meet, the equation where they do.
    """

    def __init__(
        self,
        program: Graph,
        facts: Sequence[Fact],
        total: int,
        *,
        twin_rows: int | None = None,
        are_replicas: bool = False,
        resumes: bool = True,
        is_whole: bool = False,
    ) -> None:
        """Reads a program of `total` rows, whose inputs have `facts`.

        Args:
            program: It is changed, and so serves one partition alone.
            facts: Those of its inputs.
            total: The number of rows.
            twin_rows: That of its twin, if it has one.
            are_replicas: Whether the rows are only one replica's.
            resumes: Whether to look for rows in a result of rows that have met.
            is_whole: Whether the rows are all of a batch, at full length.
        """
        self.inputs, self.total = program.inputs, total
        self._are_replicas, self._resumes = are_replicas, resumes
        self._proof = Proof(
            (total, twin_rows) if twin_rows else None,
            is_hinting=True,
            is_whole=is_whole,
        )
        self._given: dict[Node, list[Value]] = {}
        self._rewritten: dict[Node | Value, Graph] = {}
        self._copies: dict[Value, Value] = {}
        for x, fact in zip(self.inputs, facts, strict=True):
            x.fact = fact
        nodes = _live(program)
        self._sort(nodes, program.outputs)
        while self._proof.has_hinted:
            self._proof.has_hinted = False
            hints.spread(list(self.kinds))
            self._sort(nodes, program.outputs)
        for node in graph.walk(self.mixed_at):
            _check_closure(node)

    def nodes(self, *kinds: Kind) -> list[Node]:
        return [node for node, kind in self.kinds.items() if kind in kinds]

    def kind(self, x: Value) -> Kind:
        """That of the node which makes `x`. An input or a constant has none to do."""
        return self.kinds[self.makers[x]] if x in self.makers else Kind.SHARED

    def _sort(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        for node, inputs in self._given.items():
            node.inputs = inputs
        self.kinds: dict[Node, Kind] = {}
        self.makers: dict[Value, Node] = {}
        self.mixed_at: dict[Node, tuple[Equation, ...]] = {}
        self._renamed: dict[Value, Value] = {}
        # A copy keeps its hint, or each pass would note it again and ask for another.
        self._copy_hints = {k: x.hint for k, x in self._copies.items()}
        self._copies = {}
        self._rearranged: set[Value] = set()
        self._layouts: dict[tuple[int, ...], Rows] = {}
        for node in nodes:
            self._place(node)
        self.outputs = [self._complete(self._renamed.get(x, x)) for x in outputs]

    def _place(self, node: Node) -> None:
        inputs = [self._renamed.get(x, x) for x in node.inputs]
        if self._adds_to_means(node, inputs):
            return self._add(node, Kind.BY_ROW)
        inputs = list(map(self._complete, inputs))
        self._guess_rows(node, inputs)
        copies = list(map(self._by_rows, inputs))
        is_proved = self._prove(node, copies)
        if not is_proved and (body := self._in_parts(node)) is not None:
            self._renamed.update(
                zip(node.outputs, self._inline(body, inputs), strict=True)
            )
            return None
        # Another replica's rows are not in the original, but they would be meant.
        if not is_proved and copies != inputs and not self._are_replicas:
            is_proved = self._prove(node, inputs)
        if not is_proved and self._proof.is_whole and _looks_up_rows(node):
            table = self._all_rows(inputs[0], node.path)
            is_proved = self._prove(node, [table, *copies[1:]])
        if not is_proved:
            found = (x.fact.mixed_at for x in node.outputs if x.fact.mixed_at)
            self.mixed_at[node] = next(found, node.path)
            for x in node.outputs:
                fact = proof.inherit(node, Fact())
                x.fact = fact._replace(active=fact.active and x.is_inexact)
            return self._add(node, Kind.WHOLE)
        if node.total:
            return self._add(node, Kind.BY_ROW)
        is_whole = any(self.kind(x) is Kind.WHOLE for x in node.inputs)
        return self._add(
            node, Kind.WHOLE if is_whole or node.has_effects else Kind.SHARED
        )

    def _prove(self, node: Node, inputs: list[Value]) -> bool:
        changes = dict(zip(node.inputs, inputs, strict=True))
        for x in (node, *node.members):
            self._given.setdefault(x, x.inputs)
            x.inputs = [changes.get(y) or self._renamed.get(y, y) for y in x.inputs]
        self._proof.node(node)
        return proof.can_run_per_microbatch(node)

    def _add(self, node: Node, kind: Kind) -> None:
        self.kinds[node] = kind
        self.makers.update(dict.fromkeys(node.outputs, node))
        if kind is Kind.BY_ROW:
            self._layouts.update(
                {x.shape: x.fact.rows for x in node.outputs if x.fact.rows}
            )
        elif node.name != COPY and any(
            x.fact.rows or x in self._rearranged for x in node.inputs
        ):
            self._rearranged.update(node.outputs)

    def _adds_to_means(self, node: Node, inputs: list[Value]) -> bool:
        """Whether a region only adds to the means that earlier ones have left."""
        means = [x for x in inputs if x.fact.summed]
        if not (node.members and means and all(self.makers[x].members for x in means)):
            return False
        return self._prove(node, list(map(self._by_rows, inputs)))

    def _copy(self, x: Value, fact: Fact) -> Value:
        if x not in self._copies:
            hint = self._copy_hints.get(x)
            self._copies[x] = copy = Value(x.aval, fact=fact, hint=hint, twin=x.twin)
            self._add(Node(COPY, (), [x], [copy], operands=[x]), Kind.WHOLE)
        return self._copies[x]

    def _complete(self, x: Value) -> Value:
        """`x`, once all microbatches have added to it."""
        return self._copy(x, x.fact._replace(summed=False)) if x.fact.summed else x

    def _all_rows(self, x: Value, path: tuple[Equation, ...]) -> Value:
        """`x` for every microbatch to read. Its rows meet here, for the `path`."""
        copy = self._copy(x, proof.inherit(Node(COPY, (), [x], []), Fact()))
        self.mixed_at.setdefault(self.makers[copy], path)
        self._rearranged.add(copy)
        return copy

    def _by_rows(self, x: Value) -> Value:
        """`x` as a loop gets it, if it is given or made whole and has a hint."""
        if x.hint is None or not x.fact.is_shared:
            return x
        if self.kind(x) is Kind.SHARED and (x in self.makers or x.fact.trained):
            return x
        if _is_arange(x):  # NumPy's is proved, and counted on, as JAX's is.
            if x not in self._copies:
                iota = functools.partial(jnp.arange, x.hint.total, dtype=x.aval.dtype)
                body = self._rewrite(x, iota, (), ())
                body.outputs[0].hint, body.outputs[0].twin = x.hint, x.twin
                (self._copies[x],) = self._inline(body, [])
            return self._copies[x]
        return self._copy(x, hints.by_rows(x, x.hint).fact)

    def _guess_rows(self, node: Node, inputs: Sequence[Value]) -> None:
        """Hints that microbatches resume at a layer, or that a count is of rows."""
        is_layer = node.name in layouts.LAYERS or bool(node.bodies)
        for x in inputs if is_layer and self._resumes else ():
            first = next((a for a, n in enumerate(x.shape[:-1]) if n > 1), None)
            if x in self._rearranged and first is not None and not x.hint:
                axes = (a for a, n in enumerate(x.shape) if n and n % self.total == 0)
                rows = next(
                    (Rows(self.total, a, None) for a in axes),
                    Rows(x.shape[first], first),
                )
                x.hint = self._layouts.get(x.shape, rows).definite(x.shape)
                self._proof.has_hinted = True
        if node.name == "div" and self.kind(inputs[0]) is Kind.WHOLE:
            self._guess_count(inputs[1])

    def _guess_count(self, x: Value) -> None:
        """A sum is divided by `x`, which may be the sum of a mask outside the batch."""
        while self.kind(x) is Kind.SHARED and x in self.makers and not x.fact.trained:
            node = self.makers[x]
            x = max(node.inputs, key=lambda x: (x in self.makers, x.nbytes), default=x)
            if (
                node.name == "reduce_sum"
                and x.shape[:1] == (self.total,)
                and not (x.hint or x.twin)
            ):
                x.hint, self._proof.has_hinted = Rows(self.total, 0), True
            if x in node.outputs:
                return

    def _in_parts(self, node: Node) -> Graph | None:
        """Parts for a node in which rows meet, of which the first may split."""
        if jaxprs.remat_options(node.eqn) and not node.members:
            return node.bodies[0]
        fun = rewrites.in_parts(node, self._are_replicas)
        return fun and self._rewrite(node, fun, node.inputs, node.path)

    def _rewrite(
        self,
        old: Node | Value,
        fun: Callable[..., jax.Array],
        inputs: Sequence[Value],
        path: tuple[Equation, ...],
    ) -> Graph:
        if old not in self._rewritten:
            program, _ = jaxprs.trace(fun, *(x.aval for x in inputs))
            self._rewritten[old] = graph.build(program, path, regions=False)
        return self._rewritten[old]

    def _inline(self, body: Graph, inputs: Sequence[Value]) -> list[Value]:
        self._renamed.update(zip(body.inputs, inputs, strict=True))
        for node in _live(body):
            self._place(node)
        return [self._renamed.get(x, x) for x in body.outputs]


def _live(program: Graph) -> list[Node]:
    return graph.needed(program.nodes, program.outputs, keep=lambda x: x.has_effects)[0]


def _looks_up_rows(node: Node) -> bool:
    """Whether it gathers from rows, which are no more to hold than its result."""
    if node.name != "gather" or node.members:
        return False
    table, (result,) = node.inputs[0], node.outputs
    return bool(table.fact.rows) and table.is_inexact and table.nbytes <= result.nbytes


def _is_arange(x: Value) -> bool:
    if x.constant is None or len(x.shape) != 1 or x.is_inexact or x.hint is None:
        return False
    array = linearity.literal(x.constant)
    return array is not None and np.array_equal(array, np.arange(x.hint.total))


def _check_closure(node: Node) -> None:
    """Raises `StaleRuleError` for a rule that the proof had no reason to trace."""
    if node.name in graph.CUSTOM and any(x.fact.active for x in node.inputs):
        try:
            derivatives.of(node, derivatives.differentiated(node))
        except StaleRuleError:
            raise
        except Exception:  # If JAX needs the rule, it will raise this too.
            return
