"""`fun` as a program for each shape of microbatch, to be run forwards and backwards."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray, Tracer

from jaccum._base import arrays
from jaccum._base.types import Axes
from jaccum._call.call import Inputs
from jaccum._call.settings import TileSize
from jaccum._jaxpr import casts, effects, jaxprs
from jaccum._jaxpr.jaxprs import Program
from jaccum._loop import tiling
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Result
from jaccum._loop.views import View
from jaccum._tiles.loops import Tiles

_T = TypeVar("_T")
Apply = Callable[[Shape, Inputs, Collection[int]], Result]
"""Runs `fun` on a microbatch. The shared inputs at the positions have tangents."""


@dataclasses.dataclass(frozen=True)
class Traced(Generic[_T]):
    """A program, and the structure of its result."""

    program: Program
    structure: jaxprs.Structure

    def __call__(self, *args: object) -> _T:
        return self.structure.unflatten(jaxprs.run(self.program, jax.tree.leaves(args)))

    def types(self) -> _T:
        return self.structure.unflatten(map(jaxprs.type_of, self.program.outputs))


class Variant(NamedTuple):
    """`fun` for one shape of microbatch.

    Attributes:
        traced: Takes some shared inputs, and then the rows, the keys and the state.
        positions: Which shared inputs those are.
        types: Those of a microbatch's inputs.
    """

    traced: Traced[Result]
    positions: list[int]
    types: Inputs

    def arguments(self, inputs: Inputs) -> list[Array]:
        shared = (inputs.shared[i] for i in self.positions)
        return [*shared, *inputs.rows, *inputs.keys, *inputs.state]

    def _numbered(self) -> Result:
        structure = self.traced.structure
        return structure.unflatten(range(structure.num_leaves))

    def weight_positions(self) -> list[int]:
        """Where the terms' weights are, among the program's outputs."""
        return jax.tree.leaves([x.weight for x in self._numbered().terms])

    def differentiated_positions(self) -> list[int]:
        result = self._numbered()
        terms = [(x.value, x.weight) for x in result.terms]
        return jax.tree.leaves([x.value for x in result.seeds] or terms)


@dataclasses.dataclass(frozen=True)
class Model:
    """`fun` on one replica's microbatches. It holds programs, and no array.

    Attributes:
        variants: By shape, the full microbatch's first.
        shared: The types of the shared inputs, with what `fun` closes over.
        casts: The dtypes that every microbatch would cast a shared input to.
        call_again: Calls `fun` itself, where its program will not do.
    """

    view: View
    variants: dict[Shape, Variant]
    shared: list[ShapedArray]
    casts: dict[int, set[str]]
    call_again: Apply | None
    tile_size: TileSize

    @property
    def full(self) -> Variant:
        return next(iter(self.variants.values()))

    @property
    def programs(self) -> list[Program]:
        return [x.traced.program for x in self.variants.values()]

    def with_casts(self, inputs: Inputs) -> Inputs:
        """Makes the casts that every microbatch would, once."""
        narrow = {
            i: {dtype: inputs.shared[i].astype(dtype) for dtype in sorted(dtypes)}
            for i, dtypes in self.casts.items()
        }
        return inputs._replace(narrow=narrow)

    def apply(
        self, shape: Shape, inputs: Inputs, varied: Collection[int] = ()
    ) -> Result:
        variant = self.variants[shape]
        if not inputs.narrow:
            return variant.traced(variant.arguments(inputs))
        copies = {
            at: casts.Copies(inputs.narrow[i], i in varied)
            for at, i in enumerate(variant.positions)
            if i in inputs.narrow
        }
        outputs = casts.run(variant.traced.program, variant.arguments(inputs), copies)
        return variant.traced.structure.unflatten(outputs)

    def derive(
        self, shape: Shape, fun: Callable[..., _T], *types: object
    ) -> Traced[_T]:
        """Traces `fun(inputs, ...)` where the model was, for use on one replica."""
        shared = self.shared
        narrow = {
            i: {k: shared[i].update(dtype=jnp.dtype(k), weak_type=False) for k in names}
            for i, names in self.casts.items()
        }
        given = self.variants[shape].types._replace(shared=shared, narrow=narrow)
        return Traced(*self.view.derive(fun, given, *types))

    def with_tiles(
        self,
        shape: Shape,
        active: Collection[int],
        derive: Callable[["Model"], Traced[_T]],
    ) -> tuple[Traced[_T], list[Tiles]]:
        """`derive(self)`, with the logits in tiles where that applies, and their loops.

        `active` has the positions of the program's inputs that get gradients.
        """
        variant = self.variants[shape]

        def of(program: Program) -> Traced[_T]:
            if program is variant.traced.program:
                return derive(self)
            own = variant._replace(traced=Traced(program, variant.traced.structure))
            return derive(
                dataclasses.replace(self, variants={shape: own}, call_again=None)
            )

        return tiling.apply(
            variant.traced.program, active, self.tile_size, self.view, of
        )

    def differentiate(
        self, shape: Shape, fun: Callable[..., _T], *types: object
    ) -> Traced[_T]:
        """Derives `fun(apply, inputs, ...)`, which differentiates `apply`.

        A custom derivative's rule may close over the model's own values. Those ended
        with their trace, so such a model is called again.
        """
        replayed = functools.partial(fun, self.apply)
        if self.call_again is None:
            return self.derive(shape, replayed, *types)
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            traced = self.derive(shape, replayed, *types)
            constants = traced.program.constants.values()
            if not any(isinstance(x, Tracer) for x in constants):
                return traced
        return self.derive(shape, functools.partial(fun, self.call_again), *types)

    @functools.cached_property
    def forward(self) -> dict[Shape, tuple[Traced[Result], list[Tiles]]]:
        """For each shape, `result = traced(inputs)` and its loops over tiles."""

        def derive(shape: Shape, model: Model) -> Traced[Result]:
            return model.derive(shape, functools.partial(model.apply, shape))

        return {
            x: self.with_tiles(x, (), functools.partial(derive, x))
            for x in self.variants
        }

    def uses_axes(self, axes: Axes) -> bool:
        """Whether `fun` may exchange values over `axes`, so that replicas keep step."""
        return bool(axes) and any(effects.uses_axes(x, axes) for x in self.programs)

    def cast_state(self, state: list[Array]) -> list[Array]:
        """Gives a replica's state the types that the loop carries it in."""
        types = list(map(self.view.local_type, self.full.types.state))
        return arrays.cast_like(state, types)


class Replica(NamedTuple):
    """What one replica's loop starts from, with the bound axes that it reduces over."""

    model: Model
    plan: Plan
    inputs: Inputs
    axes: Axes

    @property
    def coupled_axes(self) -> Axes:
        """Its axes, if `fun` exchanges values over any of them."""
        return self.axes if self.model.uses_axes(self.axes) else ()

    def share_of_rows(self, shape: Shape) -> float:
        """One microbatch's share of all replicas' rows."""
        return shape.rows / (self.plan.length * lax.axis_size(self.axes))
