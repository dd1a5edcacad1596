"""Finding, in one microbatch's program, the usual ways in which it is not the batch's.

Only one shape is traced, so this cannot be sure of the axis of the rows. Where it is in
doubt it finds nothing: a false alarm teaches people to ignore it.
"""

import enum
from collections.abc import Collection, Hashable
from typing import NamedTuple

from jaccum._core.loss import ADDED_SCALAR
from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation, Program

ROWS = "rows"  # It has values from each row.
_ONE_ROW = "one row"
_STATISTIC = "statistic"  # It comes from a scalar that the rows were reduced to.
_STRETCHED = "stretched"  # A lone row was broadcast to the size of the batch.
_BEHIND = "behind"  # It has just got a new axis in front of its rows.
OWN_KEY = "own key"  # It comes from a key that differs by microbatch.
FROM_BATCH = frozenset({ROWS, _ONE_ROW, _STATISTIC})

_REDUCTIONS = ("argmax", "argmin", "dot_general")
_SELECTIONS = ("dynamic_slice", "gather", "slice", "split", "squeeze", "unstack")
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Unsplit(NamedTuple):
    """Labels an array that has the batch's number of rows, and is not split."""

    name: str


class Seed(NamedTuple):
    """Labels integers that every microbatch shares."""

    name: str


class Kind(enum.Enum):
    DIVIDES = "divides by a statistic of the batch"
    ADDS = "adds a scalar from the batch to a `Loss`"
    BROADCASTS = "broadcasts one row against an array that was not split"
    DRAWS = "draws random numbers from a key that every microbatch shares"


class Slip(NamedTuple):
    """Labels all that comes from a suspect operation. `name` is the argument in it."""

    kind: Kind
    location: str
    name: str = ""


def follow(
    program: Program,
    inputs: list[Labels],
    rows: int,
    batch: int,
    axes: Collection[int],
    whole_over: Collection[Hashable],
) -> list[Labels]:
    """Labels the outputs of a program for `rows` of a `batch`'s rows, along `axes`.

    A statistic that is summed over all the axes in `whole_over` is the whole batch's.
    """
    return _Slips(rows, batch, axes, {*whole_over}).run(program, inputs)


def _as(labels: Labels, old: str, new: str) -> Labels:
    return labels - {old} | {new} if old in labels else labels


def _divisor(eqn: Equation) -> int | None:
    name = jaxprs.name(eqn)
    if name == "pow" and jaxprs.is_literal(power := eqn.invars[1]):
        return 0 if not power.aval.shape and power.val < 0 else None
    inverts = name == "rsqrt" or (name == "integer_pow" and eqn.params["y"] < 0)
    return 1 if name == "div" else 0 if inverts else None


class _Slips(flow.Flow):
    def __init__(
        self, rows: int, batch: int, axes: Collection[int], whole_over: set[Hashable]
    ) -> None:
        super().__init__()
        self._rows, self._batch, self._whole_over = rows, batch, whole_over
        self._axes = {0, *axes}

    def _slip(self, kind: Kind, eqn: Equation, name: str = "") -> set[Slip]:
        return {Slip(kind, jaxprs.location(*self.enclosing, eqn), name)}

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        scan = jaxprs.as_scan(eqn)
        if not scan or scan.options["length"] % self._rows:
            return super().step(eqn, operands)
        # It may run along the rows or their tokens: a scalar inside is one row's.
        first = scan.num_consts + scan.num_carry
        sliced = [_as(x, ROWS, _ONE_ROW) for x in operands[first:]]
        outputs = super().step(eqn, [*operands[:first], *sliced])
        return [
            _as(x, _ONE_ROW, ROWS if getattr(y.aval, "shape", ()) else _STATISTIC)
            for x, y in zip(outputs, eqn.outvars, strict=True)
        ]

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        labels, name = flow.union(operands), jaxprs.name(eqn)
        if name == "optimization_barrier":
            return operands
        if not (labels and eqn.outvars):
            return [labels] * len(eqn.outvars)
        shapes = [getattr(x.aval, "shape", ()) for x in eqn.invars]
        shape = getattr(eqn.outvars[0].aval, "shape", ())
        if (i := _divisor(eqn)) is not None and operands[i] & FROM_BATCH == {
            _STATISTIC
        }:
            labels |= self._slip(Kind.DIVIDES, eqn)
        elif jaxprs.parameters(eqn).get("name") == ADDED_SCALAR and labels & FROM_BATCH:
            labels |= self._slip(Kind.ADDS, eqn)
        elif name in ("random_bits", "random_gamma", "threefry2x32"):
            differs = labels & {*FROM_BATCH, OWN_KEY}
            for seed in (x for x in labels if isinstance(x, Seed) and not differs):
                labels |= self._slip(Kind.DRAWS, eqn, seed.name)
        elif name.startswith("psum") and self._whole_over <= {*eqn.params["axes"]}:
            return [x - {_STATISTIC} if self._whole_over else x for x in operands]
        elif (name.startswith("reduce_") or name in _REDUCTIONS) and not shape:
            labels = _as(labels, ROWS, _STATISTIC)
        elif name in _SELECTIONS and any(
            shapes[0][a : a + 1] == (self._rows,) != shape[a : a + 1]
            for a in self._axes
        ):
            labels = _as(labels, ROWS, _ONE_ROW)
        labels -= {_BEHIND}
        if name == "broadcast_in_dim" and 0 not in eqn.params["broadcast_dimensions"]:
            labels |= {_BEHIND} if ROWS in labels else set()
        elif self._rows == 1 and shape[:1] == (self._batch,) and name not in _PRODUCTS:
            labels |= self._broadcast(eqn, operands, shapes)
        elif _STRETCHED in labels:
            labels -= {_STRETCHED}
        return [labels] * len(eqn.outvars)

    def _broadcast(
        self, eqn: Equation, operands: list[Labels], shapes: list[tuple[int, ...]]
    ) -> set[Hashable]:
        """Follows a lone row into a result that has the batch's number of rows."""
        pairs, name = list(zip(operands, shapes, strict=True)), jaxprs.name(eqn)
        lone = any(x & {ROWS, _BEHIND} == {ROWS} and s[:1] == (1,) for x, s in pairs)
        if name == "broadcast_in_dim":
            return {_STRETCHED} if lone else set()
        if not (lone or any(_STRETCHED in x for x in operands)):
            return set()
        unsplit = (
            label.name
            for x, shape in pairs
            if shape[:1] == (self._batch,) and ROWS not in x
            for label in x
            if isinstance(label, Unsplit)
        )
        return {y for x in unsplit for y in self._slip(Kind.BROADCASTS, eqn, x)}
