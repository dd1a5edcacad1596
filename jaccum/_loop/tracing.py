"""Tracing a loop's body, once for each shape of microbatch.

The loop needs it forwards, backwards and without its side effects. All three come from
the one trace, so Python sees no more calls than there are shapes.
"""

import functools
from collections.abc import Collection
from typing import cast

import jax
from jax import Array
from jax.core import ShapedArray

from jaccum._base import arrays
from jaccum._call.call import Inputs
from jaccum._jaxpr import casts, jaxprs
from jaccum._loop import results
from jaccum._loop.loop import Loop
from jaccum._loop.model import Model, Traced, Variant
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.results import Result
from jaccum._loop.views import View


class Tracing:
    """Traces one loop's body under one view.

    Attributes:
        inputs: The loop's, with the arrays that the body closes over among the shared.
        plan: The loop's, which `model` may revise.
    """

    def __init__(self, loop: Loop, inputs: Inputs, plan: Plan, view: View) -> None:
        self._loop, self.plan, self._view = loop, plan, view
        self.inputs = inputs._replace(shared=list(inputs.shared))
        self._given = len(inputs.shared)
        self._state = list(map(view.type_of, inputs.state))

    def snapshot(self) -> Inputs:
        """The inputs, without what a later trace adds to them."""
        return self.inputs._replace(shared=list(self.inputs.shared))

    def model(self, cast_once: Collection[int] | None) -> Model:
        """Casts of the shared inputs in `cast_once` may be made before the loop."""
        full = self.plan.shapes[0]
        first = self.variant(full)
        if self._settle_state(first.traced.types()):
            first = self.variant(full)
        if self._loop.revise:
            self.plan = self._loop.revise(self.plan, first.traced.program)
        others = self.plan.shapes[1:]
        variants = {full: first} | {shape: self.variant(shape) for shape in others}
        for shape in others:
            own = variants[shape].traced.types()
            results.check_shapes(first.traced.types(), own, shape.cut)
        found: dict[int, set[str]] = {}
        for x in () if cast_once is None else variants.values():
            wanted = zip(x.positions, casts.wanted(x.traced.program), strict=False)
            for i, dtypes in wanted:
                allowed = i in (cast_once or ()) or i >= self._given
                if dtypes and allowed and arrays.is_on_device(self.inputs.shared[i]):
                    found.setdefault(i, set()).update(dtypes)
        shared = list(map(self._view.type_of, self.inputs.shared))
        again = self._call_again if self._loop.can_retrace else None
        return Model(self._view, variants, shared, found, again, self._loop.tile_size)

    def _call_again(self, shape: Shape, inputs: Inputs, _: Collection[int]) -> Result:
        return self._body(shape, inputs)

    def _body(self, shape: Shape, inputs: Inputs) -> Result:
        shared = self.plan.cut("shared", inputs.shared, shape)
        return self._loop.body(inputs._replace(shared=shared), shape)

    def variant(self, shape: Shape) -> Variant:
        types = self._types(shape)
        program, structure = self._view.trace(
            functools.partial(self._body, shape), types
        )
        program, closed = jaxprs.with_closure(program)
        positions = [*map(self._share, closed), *range(self._given)]
        return Variant(Traced(program, structure), positions, types)

    def _share(self, x: Array) -> int:
        """The position of an array that `fun` closes over, among the shared inputs."""
        shared = self.inputs.shared
        if not any(x is y for y in shared[self._given :]):
            shared.append(x)
        return next(i for i in range(self._given, len(shared)) if shared[i] is x)

    def _settle_state(self, result: Result) -> bool:
        """Gives the state the types that it comes back with. Says if they differ."""

        def key(x: ShapedArray) -> object:
            return x.dtype, x.manual_axis_type, arrays.sharded_over(x)

        settled = [
            old.update(
                dtype=new.dtype,
                weak_type=False,
                sharding=new.sharding,
                manual_axis_type=max(
                    old.manual_axis_type,
                    new.manual_axis_type,
                    key=lambda x: len(x.varying),
                ),
            )
            for old, new in zip(self._state, map(jax.typeof, result.state), strict=True)
        ]
        changed = list(map(key, self._state)) != list(map(key, settled))
        self._state = settled if changed else self._state
        return changed

    def _types(self, shape: Shape) -> Inputs:
        """The types of one microbatch's inputs, as the view has them."""
        view, plan, inputs = self._view, self.plan, self.inputs
        rows = shape.rows * plan.shards
        sizes = [
            jax.ShapeDtypeStruct((*x.shape[:a], rows, *x.shape[a + 1 :]), bool)
            for x, a in zip(inputs.rows, plan.row_axes, strict=True)
        ]
        sizes = jax.eval_shape(functools.partial(plan.cut, "rows", shape=shape), sizes)
        gathered = plan.count > 1 and plan.shards == 1
        parts = [
            view.type_of_rows(x, size.shape, axis, gathered)
            for x, size, axis in zip(inputs.rows, sizes, plan.row_axes, strict=True)
        ]
        shared = list(map(view.type_of, inputs.shared[: self._given]))
        types = shared, parts, list(map(view.type_of, inputs.keys)), self._state
        return Inputs(*cast(tuple[list[Array], ...], types), narrow={})
