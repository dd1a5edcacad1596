"""What is known of the positions that a value has lost, and how to put them back."""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaccum._base import arrays

START, END = 1, -1
"""The ends of an axis. Other numbers stand for unknown ones, and `-x` for the other."""

_MASKED = -1e4  # A score this low is gone after `exp`, whatever is added to it.


class Lost(enum.Enum):
    DATA = "made of the batch's padding, which the caller has promised not to matter"
    FILL = "the same at all positions of a row's padding"
    PATTERN = "different at each position, whatever the padding is, as `arange` is"


class Axis(NamedTuple):
    """An axis that is shorter than at full length, and equal to it where it is kept.

    Attributes:
        lost: What the positions that are cut off hold.
        end: Which end they are at. It is 0 if the value is the same all along the axis.
        positions: How many there are at full length, or 0 if they have been pooled.
        outer: How often they repeat, if earlier axes have been merged into this one.
        fill: With `Lost.FILL`, the value if it is known.
        has_data: Whether it comes from an axis of the batch.
        spare: How many positions of padding each row surely keeps, beyond the margin.
        tail: How many entries at the cut end are instead those of the full axis's very
            end, as after `roll`.
        is_offset: For data, whether something was added since it may have been masked.
        slope: For a pattern that counts positions, its step.
    """

    lost: Lost
    end: int
    positions: int
    outer: int = 1
    fill: float | None = None
    has_data: bool = False
    spare: int = 0
    tail: int = 0
    is_offset: bool = False
    slope: float | None = None

    def holding(self, lost: Lost, fill: float | None = None) -> "Axis":
        spare = max(self.spare, 0) if lost is Lost.DATA else self.spare
        return self._replace(lost=lost, fill=fill, slope=None, spare=spare)

    def mixed(self) -> "Axis":
        """After an operation that is not followed, such as a layer."""
        if self.has_data:
            return self._replace(is_offset=False).holding(Lost.DATA)
        return self.holding(self.lost)


class State(NamedTuple):
    """A value for shorter rows, beside the one for full rows.

    Attributes:
        axes: Those that are cut.
        number: What all its entries are, if that is known.
        of_rows: Whether it depends on the batch.
    """

    axes: dict[int, Axis]
    number: float | None = None
    of_rows: bool = False


class Ends:
    """Works out at which end each axis is cut, from the axes that it meets."""

    def __init__(self, padded: int) -> None:
        self.padded = padded
        self._named: dict[Hashable, int] = {}
        self._equal: dict[int, int] = {}

    def unknown(self, name: Hashable) -> int:
        return self._named.setdefault(name, len(self._named) + 2)

    def _find(self, end: int) -> int:
        while abs(end) in self._equal:
            end = self._equal[abs(end)] * (1 if end > 0 else -1)
        return end

    def is_known(self, end: int) -> bool:
        return self._find(end) in (START, END)

    def equate(self, a: int, b: int) -> bool:
        """Says whether they can be the same end."""
        a, b = sorted((self._find(a), self._find(b)), key=abs)
        if a and abs(a) != abs(b):
            self._equal[abs(b)] = a if b > 0 else -a
        return not a or a != -b

    def settle(self, end: int) -> int:
        """`START` or `END`. One that is still open becomes that of the padding."""
        if not self.is_known(end):
            self.equate(end, self.padded)
        return self._find(end) or self.padded


COPIES = ("convert_element_type", "copy", "jaccum.copy", "name", "pvary", "reshard")
COPIES += ("sharding_constraint", "stage", "stop_gradient")
_Rule = Callable[..., ArrayLike]
_ON_NUMBERS: dict[str, _Rule] = {
    **dict.fromkeys(COPIES, np.positive),
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_ON_BOOLEANS: dict[str, _Rule] = {
    "and": np.logical_and,
    "not": np.logical_not,
    "or": np.logical_or,
}


def is_masked(number: float | None) -> bool:
    return number is not None and number <= _MASKED


def result(name: str, dtype: np.dtype, given: Sequence[float | None]) -> float | None:
    """What an elementwise primitive makes of numbers, of which some are not known."""
    known = [x for x in given if x is not None]
    if name == "select_n":
        cases = given[1:] if given[0] is None else [given[1 + int(given[0])]]
        return cases[0] if len({*cases}) == 1 else None
    if len(known) < len(given) or (name == "div" and given[0] == 0):
        return next((given[i] for i in deciding(name, given)), None)
    rules = _ON_NUMBERS | (_ON_BOOLEANS if dtype == jnp.bool_ else {})
    rule = rules.get(name)
    if name == "integer_pow" and known == [0]:
        return 0.0
    if rule is None or not (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number)):
        return None
    with np.errstate(all="ignore"):
        found = float(np.real(np.asarray(rule(*known)).astype(dtype)))
    return None if math.isnan(found) else found


def deciding(name: str, given: Sequence[float | None]) -> list[int]:
    """The operands that decide the result alone, as a factor of 0 does."""
    first = 1 if name in ("div", "sub") else len(given)
    if name in ("and", "div", "dot_general", "mul"):
        return [i for i, x in enumerate(given[:first]) if x == 0]
    if name in ("add", "sub"):
        return [i for i, x in enumerate(given[:first]) if is_masked(x)]
    return []


def is_neutral(name: str, fill: float | None) -> bool:
    """Whether a reduction, or a cumulative one, is the same without such entries."""
    if fill is None:
        return False
    if name.endswith(("max", "logsumexp")):
        return is_masked(fill)
    if name.endswith("min"):
        return is_masked(-fill)
    return fill == (1 if name.endswith(("prod", "and")) else 0)


class Cut(NamedTuple):
    """How an array loses positions along one axis, whatever its number of rows.

    Attributes:
        full: The entries of one run of positions. A merged axis has several runs.
        short: Those that are kept.
        width: Those of one position.
        end: Where the others are.
    """

    axis: int
    full: int
    short: int
    width: int
    end: int


def _by_run(x: Array, axis: int, size: int, width: int) -> Array:
    return arrays.regroup(x, axis, 1, (x.shape[axis] // size, size // width, width))


def _joined(x: Array, axis: int) -> Array:
    return arrays.regroup(x, axis, 3, (math.prod(x.shape[axis : axis + 3]),))


def crop(x: Array, cuts: Sequence[Cut], ends: Ends) -> Array:
    for axis, full, short, _, end in cuts:
        start = full - short if ends.settle(end) == START else 0
        if x.shape[axis] == full:
            x = lax.slice_in_dim(x, start, start + short, axis=axis)
        else:
            runs = _by_run(x, axis, full, 1)
            x = _joined(lax.slice_in_dim(runs, start, start + short, 1, axis + 1), axis)
    return x


def extend(x: Array, cuts: Sequence[Cut], ends: Ends, zeros: bool = False) -> Array:
    """Puts the positions back, as `zeros` or as copies of the last one that is kept."""
    for axis, full, short, width, end in cuts:
        at_start, count = ends.settle(end) == START, (full - short) // width
        is_merged = width > 1 or x.shape[axis] != short
        x, own = (_by_run(x, axis, short, width), axis + 1) if is_merged else (x, axis)
        edge = lax.index_in_dim(x, 0 if at_start else -1, own)
        shape = (*x.shape[:own], count, *x.shape[own + 1 :])
        fill = jnp.broadcast_to(jnp.zeros_like(edge) if zeros else edge, shape)
        x = lax.concatenate([fill, x] if at_start else [x, fill], own)
        x = _joined(x, axis) if is_merged else x
    return x


def reindex(index: Array, cut: Cut, ends: Ends) -> Array:
    """An index into the full axis, for the short one. The last kept stands for all."""
    lost = cut.full - cut.short
    first = lost if ends.settle(cut.end) == START else 0
    inside = jnp.clip(index, first, first + cut.short - 1) - first
    return jnp.where(
        index < 0, index, jnp.where(index < cut.full, inside, index - lost)
    )
