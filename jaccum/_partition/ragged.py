"""A ragged product on some of its entries, as experts' layers take sorted tokens.

An entry's group follows from its position in the whole batch, and from nothing that
the other entries hold.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaccum._base import arrays
from jaccum._partition.graph import Node

NAME = "ragged_dot_general"


def is_along_rows(node: Node) -> bool:
    """Whether it is a plain `ragged_dot`, whose groups divide the axis of the rows."""
    if node.name != NAME or len(node.operands) != 3:
        return False
    (left, right, sizes), params = node.operands, node.eqn.params
    numbers = params["ragged_dot_dimension_numbers"]
    return (
        [len(x.shape) for x in node.operands] == [2, 3, 1]
        and list(numbers.lhs_ragged_dimensions) == [0]
        and [list(x[0]) for x in numbers.dot_dimension_numbers] == [[1], []]
        and params.get("group_offset") is None
        and (left.fact.rows is not None and left.fact.rows.axis == 0)
        and (right.fact.is_shared and sizes.fact.is_shared)
        and not any(arrays.explicit_sharding(x.aval) for x in node.operands)
    )


def at(
    positions: Array, bind: Callable[[list[Array]], list[Array]], args: Sequence[Array]
) -> Array:
    """The product of the entries at `positions`, which may come in any order."""
    left, right, sizes = map(jnp.asarray, args)
    ends = (positions < jnp.cumsum(sizes, dtype=positions.dtype)[:, None]).sum(1)
    order = jnp.argsort(positions)
    own = jnp.diff(ends, prepend=0).astype(sizes.dtype)
    (result,) = bind([left[order], right, own])
    return result[jnp.argsort(order)]
