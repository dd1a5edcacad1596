"""Choosing whether a program runs with its logits in tiles."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from jax import Array

from jaccum._base import warn
from jaccum._call.settings import TileSize
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop.views import View
from jaccum._tiles import rewrite, skipping
from jaccum._tiles.loops import Tiles

# The bytes of logits above which "auto" tiles them, if a tile is made once or twice.
_ONCE, _TWICE = 256 * 2**20, 2 * 2**30


class _Derived(Protocol):
    @property
    def program(self) -> Program: ...


_T = TypeVar("_T", bound=_Derived)


def apply(
    program: Program,
    active: Collection[int],
    size: TileSize,
    view: View,
    derive: Callable[[Program], _T],
) -> tuple[_T, list[Tiles]]:
    """What `derive` makes of `program`, or of its tiled form, and that one's loops.

    The `active` inputs are those that it differentiates.
    """

    def attempt(least: int) -> tuple[_T, list[Tiles]] | None:
        if not rewrite.may_apply(program, size, least):
            return None
        if not (found := view.call(lambda: rewrite.find(program, active, size, least))):
            return None
        tiles: list[Tiles] = []

        def tiled(*args: Array) -> list[Array]:
            results, tiles[:] = rewrite.run(found, args, view.mesh, view.axes)
            return results

        return derive(view.trace(tiled, *(x.aval for x in program.inputs))[0]), tiles

    try:
        found = attempt(_ONCE if size == "auto" else 0)
        if (
            found
            and size == "auto"
            and skipping.makes_twice(found[0].program, found[1])
        ):
            found = attempt(_TWICE)
    except Exception as error:
        plain = derive(program)  # If the fault is `fun`'s, this is its error.
        warn.warn(
            f"The logits stay whole, since their tiles cannot be traced: {error}\n"
            "The result is exact. Pass `tile_size=None` to accept that memory."
        )
        return plain, []
    return found or (derive(program), [])
