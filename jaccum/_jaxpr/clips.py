"""Finding a backward rule that clips what several rows have added up to.

That is a parameter's gradient, or a norm over rows. Only one shape is
traced, so where this is in doubt it finds nothing.
"""

import itertools
from collections.abc import Collection

from jaccum._jaxpr import custom, flow, jaxprs, linearity
from jaccum._jaxpr.custom import Use
from jaccum._jaxpr.flow import NONE, Labels
from jaccum._jaxpr.jaxprs import Equation, Program

_EACH: Labels = frozenset({"comes from each row's own cotangent"})
_MOVED: Labels = frozenset({"may no longer have the rows along axis 0"})
_POOLED: Labels = frozenset({"comes from all rows' cotangents"})
_CLIPPED: Labels = frozenset({"depends on the size of something pooled"})
_BY_SIZE = ("clamp", "ge", "gt", "le", "lt", "max", "min", "rsqrt", "sign", "tanh")


def follow(program: Program, batch: Collection[int]) -> flow.Recording:
    """Finds the operands that come from the inputs in `batch`."""
    reach = flow.Recording()
    given = [_EACH if i in batch else NONE for i in range(len(program.inputs))]
    reach.run(program, given)
    return reach


def clips_across_rows(use: Use, reach: flow.Recording, rows: int) -> bool:
    """`reach` has followed a microbatch of `rows` rows through the use's program."""
    backward, count = custom.backward(use)
    if any(map(_is_approximate, jaxprs.walk(backward))):
        return False
    if any(_may_map_rows(x, reach.operands[id(x)], rows) for x in use.enclosing):
        return False
    has_rows = any(reach.operands[id(use.eqn)])
    given = [NONE] * (len(backward.inputs) - count) + [
        _EACH if has_rows and x.aval.shape else _POOLED
        for x in backward.inputs[-count:]
    ]
    return flow.union(_Sizes(rows).run(backward, given)) >= _CLIPPED


def _is_approximate(eqn: Equation) -> bool:
    """A solver or a quantizer, whose results differ by no more than their own error."""
    name = jaxprs.name(eqn)
    if name == "convert_element_type":
        old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
        return linearity.rounds(new) and not linearity.rounds(old)
    return name in ("round", "while") or jaxprs.as_scan(eqn) is not None


def _may_map_rows(eqn: Equation, operands: list[Labels], rows: int) -> bool:
    """Whether it may loop over the rows. A loop over layers carries them instead."""
    scan = jaxprs.as_scan(eqn)
    if scan is None or scan.options["length"] != rows:
        return False
    moving = eqn.invars[scan.num_consts :], operands[scan.num_consts :]
    carried = itertools.islice(zip(*moving, strict=True), scan.num_carry)
    carries_rows = any(own and x.aval.shape[:1] == (rows,) for x, own in carried)
    return any(moving[1][scan.num_carry :]) or not carries_rows


class _Sizes(flow.Flow):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def _sums_rows(self, eqn: Equation, operands: list[Labels]) -> bool:
        name, summed = jaxprs.name(eqn), []
        if name == "dot_general":
            summed = eqn.params["dimension_numbers"][0]
        elif name in ("reduce_max", "reduce_min", "reduce_sum"):
            summed = [eqn.params["axes"]]
        return any(
            own == _EACH and 0 in axes and x.aval.shape[0] == self._rows
            for x, own, axes in zip(eqn.invars, operands, summed, strict=False)
        )

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        labels, name = flow.union(operands), jaxprs.name(eqn)
        sized = operands[1] if name == "div" else labels if name in _BY_SIZE else NONE
        if sized >= _POOLED:
            labels |= _CLIPPED
        if labels and name in ("dot_general", "transpose"):
            labels |= _MOVED
        if self._sums_rows(eqn, operands):
            labels |= _POOLED
        return [
            labels | _POOLED if labels and not getattr(x.aval, "shape", ()) else labels
            for x in eqn.outvars
        ]
