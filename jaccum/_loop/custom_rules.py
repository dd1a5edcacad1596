"""What a model's custom backward rules need, for microbatches to add up to the batch.

A rule that is not linear, such as a clip, has to get the cotangent that the whole batch
would give it. A rule that injects a mean's gradient would then count once for each
microbatch, so its result has to be weighed instead. One that injects a gradient for
each row adds up by itself.
"""

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from jaccum._jaxpr import custom, jaxprs, linearity
from jaccum._jaxpr.flow import Labels
from jaccum._loop.backward import Backward
from jaccum._loop.model import Model, Variant
from jaccum._loop.plan import Shape


class Kind(enum.Enum):
    """What a rule does beyond being linear."""

    NONLINEAR = "is not linear in its cotangent"
    INJECTS_MEAN = "injects a gradient of its own"
    INJECTS_ROWS = "injects a gradient for each row"
    UNCLEAR = "injects a gradient that may be a sum or a mean over rows"
    UNKNOWN = "has an operation that jaccum cannot read"
    UNTRACEABLE = "cannot be traced by itself"


# Each row gets a gradient, but the number of rows goes into it, as into a mean's.
_DIVIDED = {Kind.INJECTS_MEAN, Kind.UNCLEAR}
_Found = list[tuple[custom.Use, dict[int, Labels] | None]]


class Rule(NamedTuple):
    name: str
    kinds: frozenset[Kind]


class Needs(NamedTuple):
    """What the rules, taken together, need of the loop.

    Attributes:
        is_linear: Whether they are all proved to be.
        row_weights: Whether a microbatch's gradient has to be weighed by its rows.
        injects: Whether a microbatch may have a gradient though it weighs 0.
    """

    is_linear: bool = True
    row_weights: bool = False
    injects: bool = False


def may_matter(model: Model, passes: Mapping[Shape, Backward]) -> bool:
    """Whether the model has a rule, and its backward pass is not plainly linear."""
    if not any(jaxprs.has_rule(e) for x in model.programs for e in jaxprs.walk(x)):
        return False
    return not (passes and all(x.labels <= linearity.LINEAR for x in passes.values()))


def read(
    model: Model,
    summed: Collection[int] | None,
    twice: Callable[[], Variant],
) -> list[Rule]:
    """Traces each rule that lies between the loss and the shared inputs in `summed`.

    With `None`, it is each rule between any output and any input. `twice` traces the
    model for twice the rows, which shows whether an injected gradient has them.
    """
    rules, evidence = [], _Evidence(model.full, summed, twice)
    # A rule is Python, and may do for a remainder what it does not for the others.
    for variant in model.variants.values():
        found = _cotangents(variant, summed)
        for i, (use, labels) in enumerate(found):
            kinds = {Kind.UNTRACEABLE} if labels is None else set()
            for operand, own in (labels or {}).items():
                kinds |= _kinds(own)
                if not linearity.offsets(own):
                    continue
                if variant is model.full:
                    kinds |= evidence.injection(found, i, operand, own)
                elif not any(x.name == use.describe() and x.kinds for x in rules):
                    kinds.add(Kind.UNCLEAR)  # Or else the full one has told its kind.
            rules.append(Rule(use.describe(), frozenset(kinds)))
    return [x for x in rules if x.kinds]


def _cotangents(variant: Variant, summed: Collection[int] | None) -> _Found:
    program = variant.traced.program
    inputs, outputs = range(len(program.inputs)), range(len(program.outputs))
    if summed is not None:
        inputs = {i for i, at in enumerate(variant.positions) if at in summed}
        outputs = {*variant.differentiated_positions()}
    found = []
    for use in custom.uses(program, inputs, outputs):
        try:
            found.append((use, custom.cotangents(use)))
        except Exception:  # It closes over the model's values, or has no derivative.
            found.append((use, None))
    return found


class _Evidence:
    """What the model around a rule says of it. Each part is read once, if needed."""

    def __init__(
        self,
        full: Variant,
        summed: Collection[int] | None,
        twice: Callable[[], Variant],
    ) -> None:
        self._full, self._summed, self._twice = full, summed, twice
        self._numbers: list[Callable[[custom.Use], list[Labels]]] = []

    @functools.cached_property
    def _doubled(self) -> tuple[Variant | None, _Found]:
        try:
            return (twin := self._twice()), _cotangents(twin, self._summed)
        except Exception:  # The model takes one number of rows alone.
            return None, []

    def injection(self, found: _Found, i: int, operand: int, own: Labels) -> set[Kind]:
        """Tells a mean from a sum for rule `i`, by what changes with twice the rows."""
        use, (twin, others) = found[i][0], self._doubled
        other, theirs = others[i] if len(others) == len(found) else (use, None)
        if twin is None or theirs is None or operand not in theirs:
            return {Kind.UNCLEAR}
        if use.extent(operand) == other.extent(operand):
            return _shared_injection(own, theirs[operand])
        if not self._numbers:
            programs = self._full.traced.program, twin.traced.program
            self._numbers = list(map(custom.numbers, programs))
        ours, its = self._numbers
        differ = ours(use)[operand] != its(other)[operand]
        counts = differ or _counts_rows(own, theirs[operand])
        return _DIVIDED if counts else {Kind.INJECTS_ROWS}


def _kinds(labels: Labels) -> set[Kind]:
    names = {linearity.NONLINEAR: Kind.NONLINEAR, linearity.UNKNOWN: Kind.UNKNOWN}
    return {kind for label, kind in names.items() if label in labels}


def _counts_rows(own: Labels, twice: Labels) -> bool:
    """Whether a number in the rule changes with twice the rows, as a mean's does."""
    a, b = ({x.number for x in linearity.offsets(y)} for y in (own, twice))
    return a != b


def _shared_injection(own: Labels, twice: Labels) -> set[Kind]:
    """Tells a mean from a sum, for an operand without rows."""
    a, b = ({x.shape for x in linearity.offsets(y)} for y in (own, twice))
    is_sum = a != b and not _counts_rows(own, twice)
    return {Kind.INJECTS_ROWS, Kind.UNCLEAR} if is_sum else {Kind.INJECTS_MEAN}


def needs(rules: Sequence[Rule], passes: Mapping[Shape, Backward]) -> Needs:
    """Weighs the rules against each other."""
    whole = frozenset().union(*(x.labels for x in passes.values() if rules))
    # The backward pass as a whole has to speak for a rule that cannot be read alone.
    instead = _kinds(whole) | ({Kind.UNCLEAR} if linearity.offsets(whole) else set())
    # It also shows what reaches no gradient that was asked for.
    possible = {*Kind} if instead - {Kind.NONLINEAR} else instead
    found = set[Kind]().union(
        *(instead if Kind.UNTRACEABLE in x.kinds else x.kinds & possible for x in rules)
    )
    needs_whole_cotangent = found & {Kind.NONLINEAR, Kind.INJECTS_ROWS}
    doubtful = bool(found & {Kind.UNKNOWN, Kind.UNCLEAR}) and not needs_whole_cotangent
    return Needs(
        is_linear=not found,
        row_weights=Kind.INJECTS_MEAN in found or doubtful,
        injects=bool(found & {Kind.INJECTS_MEAN, Kind.INJECTS_ROWS, Kind.UNCLEAR}),
    )
