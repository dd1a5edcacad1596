"""A function of one position as a loop over tiles, and its derivative as another.

These loops are plain: they run every position, and the second makes each tile again.
Arrays have the positions along their first two axes, `[groups, positions, ...]`. A tile
takes as many from each group, so that devices which share the rows share every tile.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaccum._base import arrays, checks
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Program

_Carry = TypeVar("_Carry")


@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """One stretch's loops.

    Attributes:
        program: Runs one position.
        by_position: Whether each of its inputs has positions.
        is_read: Whether any result has each position. The others do not run.
        size: How many positions a tile takes from each group.
        name: Tells these loops from all others, in the scopes that they are traced in.
    """

    program: Program
    by_position: Sequence[bool]
    is_read: np.ndarray
    size: int
    name: str

    @property
    def scopes(self) -> tuple[str, str]:
        return f"{self.name}.forward", f"{self.name}.backward"

    def _run(self, args: Sequence[Array]) -> list[Array]:
        axes = [0 if on else None for on in self.by_position]
        one = functools.partial(jaxprs.run, self.program)
        return jax.vmap(jax.vmap(one, (axes,)), (axes,))(list(args))

    def _take(self, args: Sequence[Array], ids: Array) -> list[Array]:
        pairs = zip(args, self.by_position, strict=True)
        return [take(x, jnp.maximum(ids, ~ids)) if on else x for x, on in pairs]

    def _scan(
        self,
        scope: str,
        tile: Callable[[_Carry, Array], tuple[_Carry, list[Array]]],
        carry: _Carry,
        needed: Array,
    ) -> tuple[_Carry, list[Array]]:
        """Gives `tile` the ids of its positions. `~i` fills a gap with position `i`.

        The scan's last operands are those ids, and whether each position is `needed`.
        """
        count = needed.shape[1]
        padded = lax.pad(needed, False, [(0, 0, 0), (0, -count % self.size, 0)])
        is_read = np.pad(self.is_read, [(0, 0), (0, -count % self.size)])
        ids = np.where(is_read, np.arange(padded.shape[1]), ~is_read.argmax(1)[:, None])
        ids = arrays.shard_like(jnp.asarray(ids, jnp.int32), padded)
        ids = arrays.vary_like(ids, padded)

        def trip(carry: _Carry, xs: tuple[Array, Array]) -> tuple[_Carry, list[Array]]:
            carry, found = tile(carry, xs[0])
            return carry, [_unless_gap(x, xs[0]) for x in found]

        xs = in_tiles(ids, self.size), in_tiles(padded, self.size)
        with jax.named_scope(scope):
            carry, found = lax.scan(trip, carry, xs)
        return carry, [lax.slice_in_dim(in_groups(x), 0, count, axis=1) for x in found]

    def forward(self, args: Sequence[Array], needed: Sequence[Array]) -> list[Array]:
        """Each result is zero at the positions where it is not `needed`."""

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def tile(_: None, ids: Array) -> tuple[None, list[Array]]:
            return None, self._run(self._take(args, ids))

        return self._scan(self.scopes[0], tile, None, _any(needed))[1]

    def differentiable(
        self, args: Sequence[Array], needed: Sequence[Array]
    ) -> list[Array]:
        """`forward`, with `_backward` for its derivative."""

        def forward(
            args: list[CustomVJPPrimal], needed: list[CustomVJPPrimal]
        ) -> tuple[list[Array], object]:
            varied = {
                i: None
                for i, x in enumerate(args)
                if x.perturbed and checks.is_inexact_array(x.value)
            }
            given = [[x.value for x in xs] for xs in (args, needed)]
            return self.forward(*given), (*given, varied)

        fun = jax.custom_vjp(self.forward)
        fun.defvjp(forward, self._backward, symbolic_zeros=True)
        return fun(list(args), list(needed))

    def _backward(
        self,
        saved: tuple[list[Array], list[Array], dict[int, None]],
        cotangents: list[Array],
    ) -> tuple[list[Array | None], None]:
        """Its scan gives the forward results too, before the positions' cotangents."""
        args, needed, varied = saved
        given = {
            i: x
            for i, x in enumerate(cotangents)
            if not isinstance(x, SymbolicZero) and checks.is_inexact_array(x)
        }
        if not given:
            return [None] * len(args), None
        own = [i for i in varied if self.by_position[i]]

        def tile(
            sums: dict[int, Array], ids: Array
        ) -> tuple[dict[int, Array], list[Array]]:
            inputs = dict(enumerate(self._take(args, ids)))

            def run(moved: dict[int, Array]) -> tuple[dict[int, Array], list[Array]]:
                found = self._run(list((inputs | moved).values()))
                return {i: found[i] for i in given}, found

            _, pull_back, found = jax.vjp(
                run, {i: inputs[i] for i in varied}, has_aux=True
            )
            at = jnp.maximum(ids, ~ids)
            (grads,) = pull_back(
                {i: _unless_gap(take(x, at), ids) for i, x in given.items()}
            )
            sums = {i: x + grads[i].astype(x.dtype) for i, x in sums.items()}
            return sums, [*found, *(grads[i] for i in own)]

        sums = {
            i: arrays.full_like(
                jax.typeof(args[i]).to_ct_aval(),
                0,
                arrays.at_least_float32(args[i].dtype),
            )
            for i in varied
            if i not in own
        }
        weighs = [needed[i] & is_nonzero(x) for i, x in given.items()]
        sums, found = self._scan(self.scopes[1], tile, sums, _any(weighs))
        grads = {i: x.astype(args[i].dtype) for i, x in sums.items()}
        grads |= zip(own, found[len(cotangents) :], strict=True)
        return [grads.get(i) for i in range(len(args))], None


_names = itertools.count()


def new_name() -> str:
    return f"jaccum.tiles{next(_names)}"


def _any(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.or_, flags)


def is_nonzero(x: Array) -> Array:
    """For each position, whether any of its entries is not 0."""
    return jnp.any(x != jnp.zeros((), x.dtype), tuple(range(2, x.ndim)))


def take(x: Array, ids: Array) -> Array:
    """Some positions of each group."""

    def of_group(x: Array, ids: Array) -> Array:
        sharding = arrays.explicit_sharding(x)
        return x.at[ids].get(
            mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
        )

    return jax.vmap(of_group)(x, ids)


def _unless_gap(x: Array, ids: Array) -> Array:
    return jnp.where(arrays.along_rows(ids >= 0, x), x, jnp.zeros((), x.dtype))


def in_tiles(x: Array, size: int) -> Array:
    """From `[groups, positions, ...]` to `[tiles, groups, size, ...]`."""
    return jnp.swapaxes(arrays.regroup(x, 1, 1, (x.shape[1] // size, size)), 0, 1)


def in_groups(x: Array) -> Array:
    """Undoes `in_tiles`."""
    return arrays.regroup(jnp.swapaxes(x, 0, 1), 1, 2, (x.shape[0] * x.shape[2],))
