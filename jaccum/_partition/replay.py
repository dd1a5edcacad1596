"""Running the whole batch's program on the rows of one microbatch.

Each proved equation is bound again with its axis of rows shortened, and all else as the
whole batch has it: the same literals, positions and random numbers.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AbstractMesh, NamedSharding

from jaccum._base import arrays
from jaccum._base.types import Axes
from jaccum._jaxpr import jaxprs, localize
from jaccum._partition import (
    derivatives,
    draws,
    graph,
    layouts,
    proof,
    regions,
    samples,
)
from jaccum._partition.graph import SCOPE, Graph, Node, Rows, Value

Values = dict[Value, Array]

# The parameters that have an entry for each axis, and grow with the rows.
_SIZES = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "empty"), ("shape",)),
    "reshape": ("new_sizes",),
    "slice": ("start_indices", "limit_indices"),
    "dynamic_slice": ("slice_sizes",),
}


def read(env: Mapping[Value, Array], x: Value) -> Array:
    return env[x] if x in env or x.constant is None else x.constant


def run_whole(nodes: Sequence[Node], env: Values) -> None:
    """Runs `nodes` as they were traced, and adds their results to `env`."""
    for node in nodes:
        for x in node.members or [node]:
            args = [read(env, y) for y in x.inputs]
            results = args if x.name == graph.COPY else jaxprs.bind(x.eqn, args)
            env.update(zip(x.outputs, results, strict=True))


def by_row(x: Array, rows: Rows, count: int) -> Array:
    """Puts the `count` rows along axis 0, and the rest of their axis along axis 1."""
    size = x.shape[rows.axis] // count
    inner = rows.inner or size
    x = jnp.moveaxis(x, rows.axis, 0)
    if size == inner:
        return x if size == 1 else arrays.regroup(x, 0, 1, (count, size))
    x = arrays.regroup(arrays.replicate(x, 0), 0, 1, (size // inner, count, inner))
    return arrays.regroup(jnp.swapaxes(x, 0, 1), 1, 2, (size,))


def from_rows(x: Array, rows: Rows, rank: int) -> Array:
    """Undoes `by_row`, for an array that had `rank` axes."""
    if x.ndim > rank:
        count, size = x.shape[:2]
        if (inner := rows.inner or size) != size:
            x = arrays.regroup(arrays.replicate(x, 0), 1, 1, (size // inner, inner))
            x = arrays.regroup(jnp.swapaxes(x, 0, 1), 0, 3, (count * size,))
        else:
            x = arrays.regroup(x, 0, 2, (count * size,))
    return jnp.moveaxis(x, 0, rows.axis)


@dataclasses.dataclass(frozen=True)
class Replay:
    """One microbatch.

    Attributes:
        ids: The positions of its rows in the whole batch.
        mesh: The mesh that the whole batch was traced under.
        gathered: The Explicit axes that shard the batch's rows, but not its own.
        fold_in: Derives a key from a key and a number.
        own_regions: Each region's counterpart in the microbatch's own trace.
        cuts_start: Whether rows that are trimmed lose their first positions.
        silent: Whether to leave out what only prints.
    """

    proof: proof.Proof
    ids: Array
    mesh: AbstractMesh
    gathered: Axes
    fold_in: Callable[[Array, Array], Array]
    own_regions: Mapping[Node, Node]
    cuts_start: bool
    silent: bool

    @property
    def share(self) -> float:
        return len(self.ids) / self.proof.total

    def _fewer(self, size: int) -> int:
        return int(size) * len(self.ids) // self.proof.total

    def _resize(self, sizes: Sequence[int], axis: int) -> tuple[int, ...]:
        return (*sizes[:axis], self._fewer(sizes[axis]), *sizes[axis + 1 :])

    def shape(self, x: Value) -> tuple[int, ...]:
        return self._resize(x.shape, x.fact.rows.axis) if x.fact.rows else x.shape

    def run(self, nodes: Sequence[Node], env: Values, plain_sums: bool = False) -> None:
        """Runs proved `nodes`, and adds their results to `env`.

        A sum over rows is scaled up to stand for the whole batch's, so that it is
        averaged like any mean. With `plain_sums` it is left as it is.
        """
        for node in nodes:
            if not (self.silent and node.name in proof.PRINTS):
                args = [read(env, x) for x in node.inputs]
                with self._context(node):
                    results = self._node(node, args, plain_sums)
                env.update(zip(node.outputs, results, strict=True))

    def _call(self, body: Graph, *args: Array) -> list[Array]:
        env = dict(zip(body.inputs, args, strict=True))
        nodes, _ = graph.needed(body.nodes, body.outputs, keep=proof.has_effects)
        self.run(nodes, env)
        return [jnp.asarray(read(env, x)) for x in body.outputs]

    @contextlib.contextmanager
    def _context(self, node: Node) -> Iterator[None]:
        """The equation's settings, on the mesh of the replica that runs it."""
        here = jax.sharding.get_abstract_mesh()
        with jaxprs.context(node.eqn):
            there = jax.sharding.get_abstract_mesh()
            if here == there or here == self.mesh:
                yield
                return
            with localize.using(_retyped(here, there)):
                yield

    def _sharding(self, x: NamedSharding, has_rows: bool) -> NamedSharding:
        """`x` for the current mesh, where the loop may have mapped some axes."""
        here = jax.sharding.get_abstract_mesh()
        if has_rows and self.gathered:
            x = x.update(spec=localize.without(x.spec, self.gathered))
        if here == self.mesh or here.axis_names != x.mesh.axis_names:
            return x
        mesh = _retyped(here, x.mesh.abstract_mesh)
        return x.update(mesh=mesh, spec=localize.without(x.spec, mesh.manual_axes))

    def place(self, x: Array, like: Value) -> Array:
        """Shards `x` as the whole batch's trace had it."""
        if (sharding := arrays.explicit_sharding(like.aval)) is None:
            return x
        sharding = self._sharding(sharding, bool(like.fact.rows))
        same = jax.typeof(x).sharding.spec == sharding.spec
        fits = same or not sharding.mesh.explicit_axes
        return x if fits else jax.sharding.reshard(x, sharding)

    def _bind(
        self, node: Node, args: Sequence[Array], **changes: object
    ) -> list[Array]:
        eqn, has_rows = node.eqn, any(x.fact.rows for x in node.outputs)
        params = jaxprs.map_params(
            eqn,
            lambda x: isinstance(x, NamedSharding),
            lambda x: self._sharding(x, has_rows),
        )
        params = eqn.primitive.get_bind_params(params | changes)
        results = eqn.primitive.bind(*args, **params)
        return list(results) if eqn.primitive.multiple_results else [results]

    def _node(self, node: Node, args: list[Array], plain_sums: bool) -> list[Array]:
        calls = [functools.partial(self._call, body) for body in node.bodies]
        if node.name == SCOPE:
            return self._region(node, args)
        if node.name == "scan":
            return self._scan(node, args)
        if node.name == "cond":
            if (platforms := node.eqn.params.get("branches_platforms")) is None:
                return lax.switch(args[0], calls, *args[1:])
            pairs = zip(platforms, calls, strict=True)
            named = {name: f for names, f in pairs for name in names or ["default"]}
            return lax.platform_dependent(*args[1:], **named)
        if node.name == "while":
            tested, carried = node.eqn.params["cond_nconsts"], len(node.outputs)
            return lax.while_loop(
                lambda carry: calls[0](*args[:tested], *carry)[0],
                lambda carry: calls[1](*args[tested:-carried], *carry),
                args[-carried:],
            )
        if node.name == "custom_jvp_call":
            return self._custom_jvp(node, args)
        if node.name == "custom_vjp_call":
            return self._custom_vjp(node, args)
        if (options := jaxprs.remat_options(node.eqn)) is not None:
            return jax.checkpoint(calls[0], **options)(*args)
        if is_sum(node):
            return [self._sum(node, args, plain_sums)]
        rows = node.outputs[0].fact.rows if node.outputs else None
        if (
            node.name in proof.DRAWS
            and not node.inputs[0].fact.rows
            and (rows or node.full)
        ):
            return [self._draw(node, args[0], rows)]
        if node.full and node.full.outputs[0].shape != node.outputs[0].shape:
            return [self._cropped(node, node.full, args[0])]
        if rows is None:
            return self._bind(node, args)
        if node.name == "iota" and node.eqn.params["dimension"] == rows.axis:
            return [self._iota(node.outputs[0], rows)]
        return self._primitive(node, args, rows)

    def _primitive(self, node: Node, args: list[Array], rows: Rows) -> list[Array]:
        params, ours = node.eqn.params, next((x.fact.rows for x in node.inputs), None)
        changes: dict[str, object] = {
            k: self._resize(params[k], rows.axis) for k in _SIZES.get(node.name, ())
        }
        if node.name == "split" and params["axis"] == rows.axis:
            changes["sizes"] = tuple(map(self._fewer, params["sizes"]))
        if node.name == "pad":
            config = list(params["padding_config"])
            config[rows.axis] = tuple(map(self._fewer, config[rows.axis]))
            changes["padding_config"] = tuple(config)
        if node.name == "gather" and ours and not node.inputs[1].fact.rows:
            changes["slice_sizes"] = self._resize(params["slice_sizes"], ours.axis)
        if "indices_are_sorted" in params:  # Rows may come in any order.
            changes["indices_are_sorted"] = False
            if (column := layouts.own_column(node)) is not None:
                args[1] = _count_locally(args[1], node.inputs[1], column)
        return self._bind(node, args, **changes)

    def _sum(self, node: Node, args: list[Array], plain: bool) -> Array:
        if node.name == "scatter-add":
            args[2] = _scale(args[2], 1 / self.share)
            return self._bind(node, args, indices_are_sorted=False)[0]
        (total,) = self._bind(node, args)
        return total if plain else _scale(total, 1 / self.share)

    def _positions(self, x: Value, rows: Rows) -> Array:
        """Where this microbatch's entries lie along the whole batch's axis of rows."""
        inner, ids = x.shape[rows.axis] // self.proof.total, arrays.replicate(self.ids)
        return (ids[:, None] * inner + jnp.arange(inner, dtype=ids.dtype)[None]).ravel()

    def _iota(self, x: Value, rows: Rows) -> Array:
        own = self._positions(x, rows).astype(x.aval.dtype)
        return self.place(lax.broadcast_in_dim(own, self.shape(x), (rows.axis,)), x)

    def _draw(self, node: Node, key: Array, rows: Rows | None) -> Array:
        """This microbatch's random numbers: new ones, or its rows of the batch's."""
        (x,), full = node.outputs, node.full or node
        if node.name == "random_bits" and node.inputs[0].fact.keyed and rows:
            own = self.fold_in(key, arrays.replicate(self.ids)[0])
            return self._bind(node, [own], shape=self.shape(x)[key.ndim :])[0]
        sizes = zip(x.shape, full.outputs[0].shape, strict=True)
        positions = [jnp.arange(n) + (m - n) * self.cuts_start for n, m in sizes]
        if rows:
            positions[rows.axis] = self._positions(x, rows)
        if draws.is_counted(full):
            return self.place(draws.at(full, key, positions), x)
        whole = {k: None for k in full.eqn.params if k == "out_sharding"}
        return self.place(self._bind(full, [key], **whole)[0][jnp.ix_(*positions)], x)

    def _cropped(self, node: Node, full: Node, keys: Array) -> Array:
        """What each row's own key draws at full length, less the positions cut."""
        (drawn,), shape = self._bind(full, [keys]), self.shape(node.outputs[0])
        starts = [
            (m - n) * self.cuts_start for n, m in zip(shape, drawn.shape, strict=True)
        ]
        return drawn[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))]

    def _scan(self, node: Node, args: list[Array]) -> list[Array]:
        scan = jaxprs.as_scan(node.eqn)
        assert scan is not None
        consts, count = args[: scan.num_consts], scan.num_carry
        moving, options = args[scan.num_consts :], dict(scan.options)
        if proof.mapped_rows(node):
            options["length"] = self._fewer(options["length"])

        def step(
            carry: list[Array], xs: list[Array]
        ) -> tuple[list[Array], list[Array]]:
            results = self._call(node.bodies[0], *consts, *carry, *xs)
            return results[:count], results[count:]

        carry, ys = lax.scan(step, moving[:count], moving[count:], **options)
        return [*carry, *ys]

    def _region(self, node: Node, args: list[Array]) -> list[Array]:
        given = dict(zip(node.inputs, args, strict=True))
        found = regions.match(node, self.own_regions.get(node), self.shape)
        if proof.draws_by_row(node):
            first = arrays.replicate(self.ids)[0]
            for x in node.inputs:
                if x.fact.keyed and samples.is_key(x) and not x.fact.rows:
                    given[x] = self.fold_in(given[x], first)
        env = {
            own: given[x] if own is x else _reshape(given[x], own.shape)
            for own, x in found.inputs.items()
        }
        run_whole(
            [x for x in found.nodes if not (self.silent and x.name in proof.PRINTS)],
            env,
        )
        results = zip(found.outputs, node.outputs, strict=True)
        return [_reshape(read(env, own), self.shape(x)) for own, x in results]

    def _derivative(self, node: Node, varied: Sequence[bool]) -> tuple[bool, ...]:
        """The inputs to differentiate by: those that were proved, if they will do."""
        active = proof.differentiated(node)
        is_proved = any(x.fact.active for x in node.inputs)
        if is_proved and all(map(bool.__ge__, active, varied)):
            return active
        results = [x.fact for x in node.outputs]
        if met := self.proof.rule(node, tuple(varied), results):
            raise ValueError(
                f"Rows meet in a derivative at {jaxprs.location(*met)}, which "
                'reduction="auto" had no reason to read. To differentiate this far, '
                'use `jaccum.microbatch(..., out_reduction="auto")`.'
            )
        return tuple(varied)

    def _detached(self) -> Callable[[Array], "Replay"]:
        """A rule runs after the trace that called it, and so is handed `ids` anew."""
        fields = {k: x for k, x in vars(self).items() if k != "ids"}
        return lambda ids: Replay(ids=ids, **fields)

    def _custom_jvp(self, node: Node, args: list[Array]) -> list[Array]:
        with_ids = self._detached()

        @jax.custom_jvp
        def fun(ids: Array, *args: Array) -> list[Array]:
            return with_ids(ids)._call(node.bodies[0], *args)

        def rule(
            given: Sequence[Array], tangents: Sequence[Array]
        ) -> tuple[list[Array], list[Array]]:
            varied = [not isinstance(x, SymbolicZero) for x in tangents[1:]]
            active = with_ids(given[0])._derivative(node, varied)
            (both,), count = derivatives.of(node, active), len(node.outputs)
            moved = map(_instantiate, itertools.compress(tangents[1:], active))
            results = with_ids(given[0])._call(both, *given[1:], *moved)
            pushed = iter(results[count:])
            return results[:count], [
                next(pushed) if proof.is_inexact(x) else _no_tangent(y)
                for x, y in zip(node.outputs, results, strict=False)
            ]

        fun.defjvp(rule, symbolic_zeros=True)
        return fun(self.ids, *args)

    def _custom_vjp(self, node: Node, args: list[Array]) -> list[Array]:
        is_shared = not any(x.fact.rows or x.fact.averaged for x in node.inputs)
        count, share = len(node.outputs), 1 if is_shared else self.share
        active, with_ids = proof.differentiated(node), self._detached()

        @jax.custom_vjp
        def fun(ids: Array, *args: Array) -> list[Array]:
            return with_ids(ids)._call(node.bodies[0], *args)

        def forward(ids: Array, *args: Array) -> tuple[list[Array], list[Array]]:
            first, _ = derivatives.of(node, with_ids(ids)._derivative(node, active))
            results = with_ids(ids)._call(first, *args)
            return results[:count], [ids, *results[count:]]

        def backward(
            saved: list[Array], cotangents: list[Array]
        ) -> tuple[Array | None, ...]:
            ids, *kept = saved
            # Without rows, a microbatch's cotangent is its share of the batch's.
            given = [
                _scale(y, 1 if x.fact.rows else 1 / share)
                for x, y in zip(node.outputs, cotangents, strict=True)
                if proof.is_inexact(x)
            ]
            second = derivatives.of(node, active)[1]
            grads = iter(with_ids(ids)._call(second, *kept, *given))
            return None, *(
                _scale(next(grads), 1 if x.fact.rows else share) if on else None
                for x, on in zip(node.inputs, active, strict=True)
            )

        fun.defvjp(forward, backward)
        return fun(self.ids, *args)


def is_sum(node: Node) -> bool:
    """Whether it is a primitive that sums over rows."""
    is_primitive = not (node.bodies or node.members)
    has_rows = any(x.fact.rows for x in node.inputs)
    return is_primitive and has_rows and any(x.fact.averaged for x in node.outputs)


def _retyped(here: AbstractMesh, there: AbstractMesh) -> AbstractMesh:
    """The mesh `here`, with the types from `there` for the axes that are not mapped."""
    if here.axis_names != there.axis_names:
        return here
    types = zip(there.axis_names, there.axis_types, strict=True)
    return here.update_axis_types({k: x for k, x in types if k not in here.manual_axes})


def _scale(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    return (x.astype(arrays.at_least_float32(x.dtype)) * factor).astype(x.dtype)


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    return x if jnp.shape(x) == shape else jnp.reshape(x, shape)


def _count_locally(indices: Array, like: Value, column: int) -> Array:
    """Puts each row's position in the microbatch into one column of `indices`."""
    assert like.fact.rows is not None
    sharding = arrays.explicit_sharding(indices)
    own, columns = (
        lax.broadcasted_iota(indices.dtype, indices.shape, axis, out_sharding=sharding)
        for axis in (like.fact.rows.axis, indices.ndim - 1)
    )
    return jnp.where(columns == column, own, indices)


def _instantiate(x: Array | SymbolicZero) -> Array:
    return (
        arrays.full_like(cast(ShapedArray, x.aval), 0)
        if isinstance(x, SymbolicZero)
        else x
    )


def _no_tangent(x: Array) -> Array:
    return cast(Array, SymbolicZero(jax.typeof(x).to_tangent_aval()))
