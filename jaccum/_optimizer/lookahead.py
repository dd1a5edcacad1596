"""`optax.lookahead` has two copies of the parameters, and gradients of one."""

from typing import NamedTuple

import optax

from jaccum._base.checks import find
from jaccum._base.types import PyTree


class Trained(NamedTuple):
    """The parameters that gradients are of.

    Attributes:
        depth: A parameter or update at `path` has its gradient at `path[depth:]`.
    """

    params: PyTree
    depth: int


def unwrap(params: object, state: object) -> Trained:
    if isinstance(params, optax.LookaheadParams) and find(state, optax.LookaheadState):
        return Trained(params.fast, 1)
    return Trained(params, 0)
