"""Finding a backward rule that clips what several rows have added up to.

That is a parameter's gradient, or a norm of a whole cotangent. Only one shape is
traced, so where this is in doubt it finds nothing.
"""

from collections.abc import Collection

from jaccum._programs import custom, flow, jaxprs, linearity
from jaccum._programs.custom import Use
from jaccum._programs.flow import NONE, Labels
from jaccum._programs.jaxprs import Equation, Program

_EACH: Labels = frozenset({"comes from each row's own cotangent"})
_POOLED: Labels = frozenset({"comes from all rows' cotangents"})
_CLIPPED: Labels = frozenset({"depends on the size of something pooled"})
_BY_SIZE = ("clamp", "ge", "gt", "le", "lt", "max", "min", "rsqrt", "sign", "tanh")


def clips_across_rows(
    use: Use, program: Program, batch: Collection[int], rows: int
) -> bool:
    """`batch` has the inputs of `program` that hold a microbatch of `rows` rows."""
    scans = filter(None, map(jaxprs.as_scan, use.enclosing))
    if any(x.options["length"] == rows for x in scans):  # It may get a row at a time.
        return False
    backward, count = custom.backward(use)
    if any(map(_is_approximate, jaxprs.walk(backward))):
        return False
    reach = _Reach()
    reach.run(
        program, [_EACH if i in batch else NONE for i in range(len(program.inputs))]
    )
    has_rows = id(use.eqn) in reach.equations
    given = [NONE] * (len(backward.inputs) - count) + [
        _EACH if has_rows and x.aval.shape else _POOLED
        for x in backward.inputs[-count:]
    ]
    return flow.union(_Sizes().run(backward, given)) >= _CLIPPED


def _is_approximate(eqn: Equation) -> bool:
    """A solver or a quantizer, whose results differ by no more than their own error."""
    name = jaxprs.name(eqn)
    if name == "convert_element_type":
        old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
        return linearity.rounds(new) and not linearity.rounds(old)
    return name in ("round", "while") or jaxprs.as_scan(eqn) is not None


class _Reach(flow.Flow):
    """Collects the equations that get a labelled operand."""

    def __init__(self) -> None:
        super().__init__()
        self.equations: set[int] = set()

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if any(operands):
            self.equations.add(id(eqn))
        return super().step(eqn, operands)


class _Sizes(flow.Flow):
    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        labels, name = flow.union(operands), jaxprs.name(eqn)
        sized = operands[1] if name == "div" else labels if name in _BY_SIZE else NONE
        if sized >= _POOLED:
            labels |= _CLIPPED
        return [
            labels | _POOLED if labels and not getattr(x.aval, "shape", ()) else labels
            for x in eqn.outvars
        ]
