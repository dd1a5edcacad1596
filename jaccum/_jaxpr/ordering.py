"""Moving some operations of a program together, so that they can run as one."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from jaccum._jaxpr import jaxprs

_Node = TypeVar("_Node", bound=jaxprs.Node)


def around(
    nodes: Sequence[_Node], group: Sequence[_Node], has_effects: Callable[[_Node], bool]
) -> tuple[list[_Node], list[_Node]] | None:
    """The other nodes: those that can run before `group`, and those that wait for it.

    Effects keep their order. It is `None` if a member waits for one of the latter.
    """
    members, before, after = {*map(id, group)}, [], []
    made, late, has_waited = set[Hashable](), set[Hashable](), False
    for node in nodes:
        read = [x for x in node.invars if not jaxprs.is_literal(x)]
        waits = not late.isdisjoint(read)
        if id(node) in members:
            if waits:
                return None
            made.update(node.outvars)
        elif waits or not made.isdisjoint(read) or (has_waited and has_effects(node)):
            late.update(node.outvars)
            has_waited |= has_effects(node)
            after.append(node)
        else:
            before.append(node)
    return before, after
