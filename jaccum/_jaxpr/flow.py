"""Following labels through a program, from its inputs to its outputs."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Program, Variable

Labels = frozenset[Hashable]
NONE: Labels = frozenset()
_T = TypeVar("_T")


def union(labels: Iterable[frozenset[_T]]) -> frozenset[_T]:
    return frozenset().union(*labels)


def fixed_point(
    step: Callable[[list[_T]], Sequence[_T]],
    carry: Sequence[_T],
    join: Callable[[_T, _T], _T],
) -> list[_T]:
    """Joins what `step` makes of `carry` to it, until that changes nothing.

    Returns:
        The last carry, and then any further outputs that `step` gave for it.
    """
    carry = list(carry)
    while True:
        outputs = step(carry)
        joined = [join(a, b) for a, b in zip(carry, outputs, strict=False)]
        if joined == carry:
            return [*carry, *outputs[len(carry) :]]
        carry = joined


class Flow:
    """Gives each value a set of labels. A subclass says what an operation does to them.

    Calls, branches and loops are entered, and loops run until nothing changes.

    Attributes:
        enclosing: The equations whose bodies are being read, outermost first.
    """

    def __init__(self) -> None:
        self.enclosing: list[Equation] = []
        self._known: dict[Hashable, tuple[Program, list[Labels]]] = {}

    def constant(self, value: object) -> Labels:
        return NONE

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        """The labels of the results of an equation that is not entered."""
        return [union(operands)] * len(eqn.outvars)

    def choice(self, predicate: Labels, cases: Sequence[Labels]) -> Labels:
        """The labels of a value that is one of `cases`."""
        return predicate | union(cases)

    def run(self, program: Program, inputs: Sequence[Labels]) -> list[Labels]:
        """The labels of a program's outputs."""
        env = self.environment(program, inputs)
        return [self._read(env, x) for x in program.outputs]

    def environment(
        self, program: Program, inputs: Sequence[Labels]
    ) -> dict[Variable, Labels]:
        """The labels of all its variables."""
        env = {x: self.constant(value) for x, value in program.constants.items()}
        env.update(zip(program.inputs, inputs, strict=True))
        for eqn in program.equations:
            operands = [self._read(env, x) for x in eqn.invars]
            env.update(zip(eqn.outvars, self.step(eqn, operands), strict=True))
            for x in jaxprs.variables(eqn.invars) if eqn.effects else ():
                if jaxprs.is_reference(x):  # Any operand may have been written to it.
                    env[x] = union(operands)
        return env

    def _read(self, env: dict[Variable, Labels], x: Variable) -> Labels:
        return self.constant(x.val) if jaxprs.is_literal(x) else env[x]

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.passes_operands(eqn):
            return self.enter(eqn, jaxprs.body(eqn), operands)
        if jaxprs.is_branch(eqn):
            cases = [self.enter(eqn, x, operands[1:]) for x in jaxprs.subprograms(eqn)]
            return [self.choice(operands[0], x) for x in zip(*cases, strict=True)]
        if scan := jaxprs.as_scan(eqn):
            body = jaxprs.body(eqn)
            return self._loop(eqn, body, operands, scan.num_consts, scan.num_carry)
        if jaxprs.name(eqn) == "while":
            test, body = (jaxprs.program(eqn.params[f"{x}_jaxpr"]) for x in _WHILE)
            tested, fixed = (eqn.params[f"{x}_nconsts"] for x in _WHILE)
            carry = self._loop(eqn, body, operands[tested:], fixed, len(eqn.outvars))
            (goes_on,) = self.enter(eqn, test, [*operands[:tested], *carry])
            return [self.choice(goes_on, [x]) for x in carry]
        return self.operation(eqn, operands)

    def enter(self, eqn: Equation, body: Program, inputs: list[Labels]) -> list[Labels]:
        key = id(body.equations), tuple(map(id, body.outputs)), tuple(inputs)
        if key not in self._known:  # Layers often share one jitted block.
            self.enclosing.append(eqn)
            self._known[key] = body, self.run(body, inputs)
            self.enclosing.pop()
        return self._known[key][1]

    def _loop(
        self, eqn: Equation, body: Program, inputs: list[Labels], first: int, count: int
    ) -> list[Labels]:
        """The body's inputs from `first` on are the `count` values that it carries."""
        before, after = inputs[:first], inputs[first + count :]
        return fixed_point(
            lambda carry: self.enter(eqn, body, [*before, *carry, *after]),
            inputs[first : first + count],
            operator.or_,
        )


class Recording(Flow):
    """Keeps the labels of each equation's operands, by its `id`."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, list[Labels]] = {}

    def step(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        old = self.operands.get(id(eqn), operands)
        self.operands[id(eqn)] = [a | b for a, b in zip(old, operands, strict=True)]
        return super().step(eqn, operands)


_WHILE = ("cond", "body")
