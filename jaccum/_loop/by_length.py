"""A plan that sorts the rows by length, and has a segment for each length.

Microbatches are filled from the short end, and the rows that do not fill one move up to
the next length. So no row is invented, and the only remainder is the usual one. Only
the segments' numbers of microbatches depend on the data.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._call.call import Inputs
from jaccum._call.trim import Trim
from jaccum._loop.plan import Plan, Rows, Segment, Shape


class Cut(NamedTuple):
    """An array that loses positions.

    Attributes:
        field: With `position`, its place in `Inputs`.
        is_guess: Whether its `axes` have only been found by their sizes.
        fill: What its padding holds, if the mask shows that.
    """

    name: str
    field: str
    position: int
    axes: tuple[int, ...]
    is_guess: bool = False
    fill: float | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLength(Plan):
    """Short rows go into larger microbatches.

    Attributes:
        lengths: Each row's.
        full: The length that they are padded to.
        shorter: The shapes below that length, the shortest first.
        left: Whether the padding comes first.
        order: On a replica, each shard's rows from short to long, and a spare entry.
        fitting: On a replica, how many rows of every shard fit each of `shorter`.
    """

    lengths: Array
    full: int = dataclasses.field(metadata={"static": True})
    shorter: tuple[Shape, ...] = dataclasses.field(metadata={"static": True})
    cuts: tuple[Cut, ...] = dataclasses.field(metadata={"static": True})
    left: bool = dataclasses.field(metadata={"static": True})
    order: Array | None = None
    fitting: Array | None = None

    @property
    def shapes(self) -> list[Shape]:
        return [*super().shapes, *reversed(self.shorter)]

    def on_replica(self, axes: Axes) -> "ByLength":
        lengths = Rows(self, 0).by_shard(self.lengths)
        limits = jnp.array([self.full - x.cut for x in self.shorter], jnp.int32)
        fits = lengths[..., None] <= limits[None, None]
        fitting = jnp.min(jnp.sum(fits, axis=1, dtype=jnp.int32), axis=0)
        # A device that ran another segment would hang the rest in a collective.
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if together := tuple(dict.fromkeys((*axes, *manual))):
            fitting = lax.pmin(mapped.vary(fitting, mapped.checked(together)), together)
        # A slice of all the rows would not depend on where it starts. XLA would then
        # move that segment's forward pass out of its loop, and run it for any batch.
        # `test_a_segment_of_all_the_rows_stays_in_its_loop` notices.
        order = jnp.pad(jnp.argsort(lengths, axis=1, dtype=jnp.int32), [(0, 0), (0, 1)])
        return dataclasses.replace(self, order=order, fitting=fitting)

    def segments(self) -> list[Segment]:
        assert self.fitting is not None
        segments, done = [], 0
        for shape, fitting in zip(self.shorter, self.fitting, strict=True):
            segments.append(Segment(shape, (fitting - done) // shape.rows))
            done += segments[-1].microbatches * shape.rows
        (full, count), *rest = super().segments()
        return [*segments, Segment(full, count - done // self.size), *rest]

    def cut(self, field: str, values: list[Array], shape: Shape) -> list[Array]:
        values = list(values)
        for _, own, i, axes, *_ in self.cuts if shape.cut else ():
            for axis in axes if own == field else ():
                start = shape.cut * self.left
                stop = start + values[i].shape[axis] - shape.cut
                values[i] = lax.slice_in_dim(values[i], start, stop, axis=axis)
        return values

    def with_cuts(self, cuts: tuple[Cut, ...]) -> Plan:
        """The plan if only these arrays are cut."""
        if cuts:
            return dataclasses.replace(self, cuts=cuts)
        return Plan(self.shards, self.length, self.size, self.row_axes)

    def describe(self, shape: Shape) -> str:
        what = ", ".join(
            f"{x.name} along {'axis' if len(x.axes) == 1 else 'axes'} "
            + " and ".join(map(str, x.axes))
            for x in self.cuts
        )
        return f"{shape.cut} of {self.full} positions off {what}"

    def along(self, axis: int) -> Rows:
        return _SortedRows(self, axis)


@dataclasses.dataclass(frozen=True)
class _SortedRows(Rows):
    plan: ByLength

    def _by_index(
        self, fun: Callable[..., Array], start: Array, rows: int, *given: Array
    ) -> Array:
        """Runs `fun(indices, *given)` on each shard, with the rows along axis 0."""
        assert self.plan.order is not None
        chosen = lax.dynamic_slice_in_dim(self.plan.order, start, rows, 1)

        def on_shard(indices: Array, *given: Array) -> Array:
            moved = (jnp.moveaxis(x, self.axis, 0) for x in given)
            return jnp.moveaxis(fun(indices, *moved), 0, self.axis)

        each = jax.vmap(on_shard, (0, *[self.axis] * len(given)), self.axis)
        if (sharding := arrays.explicit_sharding(given[0])) is None:
            return each(chosen, *given)
        # JAX cannot type the sharding of a gather or a scatter under `vmap`.
        mesh = sharding.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh):
            each = jax.sharding.auto_axes(
                each, axes=mesh.explicit_axes, out_sharding=sharding
            )
            return cast(Callable[..., Array], each)(chosen, *given)

    def _read(self, whole: Array, start: Array, rows: int) -> Array:
        return self._by_index(lambda i, x: x.at[i].get(**_DISTINCT), start, rows, whole)

    def _write(self, whole: Array, start: Array, part: Array) -> Array:
        missing = [a - b for a, b in zip(whole.shape, part.shape, strict=True)]
        missing[self.axis + 1] = 0
        if any(missing):
            part = jnp.pad(
                part, [(n, 0) if self.plan.left else (0, n) for n in missing]
            )

        def put(indices: Array, whole: Array, part: Array) -> Array:
            return whole.at[indices].set(part, **_DISTINCT)

        return self._by_index(put, start, part.shape[self.axis + 1], whole, part)


_DISTINCT = {"mode": "promise_in_bounds", "unique_indices": True}


def trimmed(
    plan: Plan,
    trim: Trim,
    lengths: Array,
    full: int,
    cuts: tuple[Cut, ...],
    inputs: Inputs,
) -> Plan:
    """Adds the segments of shorter rows to a plan, for rows of these `lengths`."""
    shortest = min(
        getattr(inputs, x.field)[x.position].shape[a] for x in cuts for a in x.axes
    )
    by_cut: dict[int, Shape] = {}
    for halving in range(1, min(trim.halvings, plan.length.bit_length()) + 1):
        rows, cut = plan.size << halving, full + (-full >> halving)
        if rows <= plan.length and 0 < cut < shortest:
            by_cut.setdefault(cut, Shape(rows, cut))
    if not by_cut:
        return plan
    shorter, left = tuple(reversed(by_cut.values())), trim.side == "left"
    fields = plan.shards, plan.length, plan.size, plan.row_axes
    return ByLength(*fields, lengths, full, shorter, cuts, left)
