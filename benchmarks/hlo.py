"""Reading a compiled program: its memory, its collectives and the work it does.

Memory and collectives are the compiler's decisions. Bytes moved and cycles are
estimates, and neither is a timing.
"""

import collections
import math
import re
from typing import NamedTuple

import jax

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)(.*)", re.M
)
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVES = {
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-permute",
    "reduce-scatter",
}
_BOOKKEEPING = {
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}


class Collective(NamedTuple):
    kind: str
    nbytes: int
    in_branch: bool
    in_loop: bool


class Work(NamedTuple):
    """What one call of a program does, over all trips of its loops."""

    moved: int  # Bytes, if each kernel reads its operands and writes its result once.
    cycles: int  # The TPU compiler's estimate. It omits collectives and some copies.
    communicated: int  # Bytes in the results of collectives.
    kernels: int


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def peak(compiled):
    """Arguments, results and temporaries on one device. Donated buffers count once."""
    m = compiled.memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return held + m.temp_size_in_bytes


def collectives(compiled):
    """Every collective in the optimized HLO, and where it sits."""
    program = _Program(compiled)

    def visit(name, in_branch, in_loop):
        for op in program.bodies[name]:
            if op.is_collective:
                kind = op.kind.removesuffix("-done")
                yield Collective(kind, op.nbytes, in_branch, in_loop)
            branch, loop = op.kind == "conditional", op.kind == "while"
            for callee in program.callees(op):
                yield from visit(callee, in_branch or branch, in_loop or loop)

    return list(visit(program.entry, False, False))


def work(compiled, *, closing=False, trips=None):
    """Counts one call of a program.

    A call takes the cheaper side of each conditional, and skips a loop of unknown
    length. A `closing` call takes the dearer side, and one trip of such a loop.
    `trips` gives the lengths of others, by a pattern for the scope that they are in.
    """
    program = _Program(compiled, trips)
    moved = cycles = communicated = kernels = 0
    for op, runs in program.schedule(program.entry, closing).items():
        if estimate := re.search(r'"estimated_cycles":"(\d+)"', op.attributes):
            cycles += runs * int(estimate[1])
        communicated += runs * program.communicated(op)
        if not op.kind.endswith("-start"):  # Counted where it is done.
            moved += runs * program.moved(op)
            kernels += runs
    return Work(moved, cycles, communicated, kernels)


class _Instruction(NamedTuple):
    name: str
    result: str
    kind: str
    arguments: str
    attributes: str

    @property
    def nbytes(self):
        return sum(
            max(1, int(bits or 8) // 8) * math.prod(map(int, re.findall(r"\d+", dims)))
            for bits, dims in _ARRAY.findall(self.result)
        )

    @property
    def is_collective(self):
        # Of an asynchronous pair, the start's result also lists its operands.
        return self.kind.removesuffix("-done") in _COLLECTIVES


class _Program:
    def __init__(self, compiled, trips=None):
        self.bodies, self.named, self.given_trips = {}, {}, trips or {}
        for is_entry, name, text in _COMPUTATION.findall(compiled.as_text()):
            body = [_Instruction(*fields) for fields in _INSTRUCTION.findall(text)]
            self.bodies[name] = body
            self.named |= {op.name: op for op in body}
            if is_entry:
                self.entry = name

    def operands(self, op):
        return [self.named[name] for name in _NAME.findall(op.arguments)]

    def callees(self, op):
        return [name for name in _NAME.findall(op.attributes) if name in self.bodies]

    def schedule(self, name, closing):
        """How often each kernel of a computation runs, through its control flow."""
        runs = collections.Counter()
        for op in self.bodies[name]:
            if op.kind == "while":
                condition, body = self.callees(op)
                trips = self.trips(op, condition, unknown=int(closing))
                for inner, count in self.schedule(body, closing).items():
                    runs[inner] += trips * count
            elif op.kind in ("conditional", "call"):
                sides = [self.schedule(side, closing) for side in self.callees(op)]
                sides.sort(key=lambda side: sum(n * x.nbytes for x, n in side.items()))
                runs += sides[-1 if closing else 0]
            elif op.kind not in _BOOKKEEPING:
                runs[op] += 1
        return runs

    def trips(self, loop, condition, unknown):
        for scope, count in self.given_trips.items():
            if re.search(rf'op_name="[^"]*{scope}\)*/while"', loop.attributes):
                return count
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        # The TPU compiler leaves only the bound that the counter is compared with.
        constants = [x for x in self.bodies[condition] if x.kind == "constant"]
        bounds = [int(x.arguments) for x in constants if x.arguments.isdigit()]
        return max(bounds, default=unknown)

    def parts(self, op):
        """The instructions fused into `op`, or `op` itself."""
        if "calls=%" not in op.attributes or op.kind in ("async-update", "async-done"):
            return [op]
        fused = re.search(r"calls=%([\w.\-]+)", op.attributes)[1]
        return [part for inner in self.bodies[fused] for part in self.parts(inner)]

    def communicated(self, op):
        # The TPU compiler spells a reduce-scatter as a fused all-reduce and slice.
        if "calls=%all-reduce-scatter" in op.attributes:
            return op.nbytes
        return sum(part.nbytes for part in self.parts(op) if part.is_collective)

    def moved(self, op):
        total = op.nbytes
        if op.kind.endswith("-done"):
            op = self.operands(op)[0]
        total += sum(x.nbytes for x in self.operands(op))
        # A slice reads only its part of an array, and an update writes only its part.
        indexed = set()
        for part in self.parts(op):
            match part.kind, self.operands(part):
                case "dynamic-slice" | "gather", [array, *_]:
                    total += part.nbytes
                case "dynamic-update-slice", [array, update, *_]:
                    total += update.nbytes - part.nbytes
                case "scatter", [array, _, update, *_]:
                    total += 2 * update.nbytes - part.nbytes
                case _:
                    continue
            indexed.add(array)
        return max(0, total - sum(array.nbytes for array in indexed))
