"""Reading a compiled program: its temporaries and its collectives."""

import math
import re
from typing import NamedTuple

import jax

_KINDS = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    nbytes: int
    in_branch: bool
    in_loop: bool


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def collectives(compiled):
    """Every collective in the optimized HLO, and where it sits."""
    bodies, entry = {}, None
    pattern = r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}"
    for is_entry, name, body in re.findall(pattern, compiled.as_text(), re.M | re.S):
        bodies[name] = body.splitlines()
        entry = name if is_entry else entry

    def visit(name, in_branch, in_loop):
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                size = sum(
                    int(bits or 8)
                    // 8
                    * math.prod(int(n) for n in dims.split(",") if n)
                    for bits, dims in _ARRAY.findall(match[1])
                )
                yield Collective(match[2], size, in_branch, in_loop)
            for callee in re.findall(r"%([\w.\-]+)", line.partition(" = ")[2]):
                if callee in bodies:
                    branch, loop = " conditional(" in line, " while(" in line
                    yield from visit(callee, in_branch or branch, in_loop or loop)

    return list(visit(entry, False, False))
