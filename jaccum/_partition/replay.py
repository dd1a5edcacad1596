"""Running the whole batch's program on the rows of one microbatch.

Each proved equation is bound again with its axis of rows shortened, and all else as the
whole batch has it: the same literals, positions and random numbers. A sum over rows is
the sum over the microbatch's own.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding

from jaccum._base import arrays, mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import high_level, jaxprs, localize
from jaccum._partition import (
    blocks,
    custom_rules,
    draws,
    graph,
    hints,
    kernels,
    layouts,
    ragged,
    regions,
    samples,
    solves,
)
from jaccum._partition.graph import COPY, PRINTS, SCOPE, Fact, Graph, Node, Rows, Value

Values = dict[Value, Array]

# The parameters that have an entry for each axis, and grow with the rows.
_SIZES = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "empty"), ("shape",)),
    "reshape": ("new_sizes",),
    "slice": ("start_indices", "limit_indices"),
    "dynamic_slice": ("slice_sizes",),
}


def as_traced(node: Node, args: list[Array]) -> list[Array]:
    """Runs a node on arrays of the shapes that it was traced with."""
    if node.members:
        env = dict(zip(node.inputs, args, strict=True))
        jaxprs.evaluate(node.members, env, as_traced)
        return [env[x] for x in node.outputs]
    if node.name == COPY:
        return args
    if node.bodies:  # A rule may index a NumPy constant, which a call used to hide.
        args = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
    pairs = zip(args, node.inputs, strict=True)
    if node.name == "pvary":
        return mapped.vary(args, mapped.varying(node.outputs[0].aval))
    if any(_varies(x) for x in node.inputs):
        args = [
            mapped.vary(y, mapped.varying(x.aval)) if _varies(x) else y
            for y, x in pairs
        ]
    return jaxprs.bind(node.eqn, args)


def _varies(x: Value) -> bool:
    return bool(getattr(getattr(x.aval, "manual_axis_type", None), "varying", None))


class Batch(NamedTuple):
    """A batch that has another number of rows than was traced.

    Attributes:
        traced: The rows of the trace.
        twin: Those of its twin, if it has one.
        rows: Those of all replicas together.
    """

    traced: int
    twin: int | None
    rows: int

    def number(self, x: Value) -> Array:
        """What a constant would be, in a trace of all the rows."""
        assert x.constant is not None
        if x.exponent == 0 or x.number is None:
            return x.constant
        if x.exponent is None:
            assert x.twin is not None
            return x.twin.val if self.twin == self.rows else x.constant
        a, b = (self.rows, self.traced)[:: x.exponent]
        return jnp.asarray(np.asarray(x.number * a / b).astype(x.aval.dtype))


@dataclasses.dataclass(frozen=True)
class Replay:
    """One microbatch.

    Attributes:
        ids: The positions of its rows in the whole batch, over all replicas.
        mesh: The mesh that the whole batch was traced under.
        batch: The whole batch, unless that is the one that was traced.
        gathered: The Explicit axes that shard the batch's rows, but not its own.
        fold_in: Derives a key from a key and a number.
        own_regions: Each region's counterpart in the microbatch's own trace.
        silent: Whether to leave out what only prints.
        is_differentiated: Whether custom rules, not their functions, give the values.
        once: Its part of what is added to a sum once. By default the first has it all.
        jitted: The blocks that have been traced, by their signatures.
    """

    ids: Array
    mesh: AbstractMesh
    fold_in: Callable[[Array, Array], Array]
    batch: Batch | None = None
    gathered: Axes = ()
    own_regions: Mapping[Node, Node] = dataclasses.field(default_factory=dict)
    silent: bool = True
    is_differentiated: bool = False
    once: Array | None = None
    jitted: dict[Hashable, Callable[..., list[Array]]] = dataclasses.field(
        default_factory=dict
    )

    def share(self, node: Node) -> float:
        """Its share of the rows that `node` works on."""
        total = self.batch.rows if self.batch else node.total
        return len(self.ids) / total if total else 1

    def _ids(self) -> Array:
        """Those of all its rows, on the current mesh: JAX draws under Auto axes."""
        mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(self.ids).sharding.mesh
        if own.empty or mesh.empty or own.explicit_axes == mesh.explicit_axes:
            return arrays.replicate(self.ids)
        return jax.sharding.reshard(self.ids, NamedSharding(mesh, jax.P()))

    def _fewer(self, size: int, rows: Rows) -> int:
        return int(size) * len(self.ids) // rows.total

    def _resize(self, sizes: Sequence[int], rows: Rows) -> tuple[int, ...]:
        own = self._fewer(sizes[rows.axis], rows)
        return (*sizes[: rows.axis], own, *sizes[rows.axis + 1 :])

    def shape(self, x: Value) -> tuple[int, ...]:
        return self._resize(x.shape, x.fact.rows) if x.fact.rows else x.shape

    def step(self, node: Node, args: list[Array]) -> list[Array]:
        """Runs a proved node. A mean that enters or leaves a region is its own."""
        if node.name == COPY:
            return args
        if self.silent and node.name in PRINTS:
            return []
        pairs = zip(node.inputs, node.operands, args, strict=True)
        args = [self.convert(y, x, operand.fact) for x, operand, y in pairs]
        with self._context(node):
            return self._node(node, args)

    def _step_in_body(self, node: Node, args: list[Array]) -> list[Array]:
        """Like `step`, where a region's mean is carried on as a part of a sum."""
        if not node.members:
            return self.step(node, args)
        share = self.share(node)
        pairs = zip(node.inputs, args, strict=True)
        args = [_scale(y, 1 / share) if x.fact.summed else y for x, y in pairs]
        results = zip(node.outputs, self.step(node, args), strict=True)
        return [_scale(y, share) if x.fact.summed else y for x, y in results]

    def run(
        self,
        nodes: Sequence[Node],
        env: Values,
        results: Sequence[Value],
        step: Callable[[Node, list[Array]], list[Array]],
    ) -> None:
        """Adds `results` to `env`. `step` runs the nodes that are in no block."""
        with_ids = self._detached()

        def run_block(
            block: Graph, ids: Array, once: Array | None, args: list[Array]
        ) -> list[Array]:
            return dataclasses.replace(with_ids(ids), once=once).call(block, args)

        for x in blocks.group(nodes, results):
            if isinstance(x, Node):
                jaxprs.evaluate([x], env, step)
                continue
            if x.signature not in self.jitted:
                self.jitted[x.signature] = jax.jit(
                    functools.partial(run_block, x.graph)
                )
            found = self.jitted[x.signature](
                self.ids, self.once, [env[y] for y in x.graph.inputs]
            )
            env.update(zip(x.graph.outputs, found, strict=True))

    def call(
        self, body: Graph, args: Sequence[Array], wanted: Sequence[Fact] = ()
    ) -> list[Array]:
        """Runs a body. Its first results are converted to have the `wanted` facts."""
        env = dict(zip(body.inputs, args, strict=False))
        nodes, _ = graph.needed(body.nodes, body.outputs, keep=lambda x: x.has_effects)
        self.run(nodes, env, body.outputs, self._step_in_body)
        facts = [*wanted, *(x.fact for x in body.outputs[len(wanted) :])]
        pairs = zip(body.outputs, facts, strict=True)
        return [
            jnp.asarray(self.convert(jaxprs.read(env, x), x, fact)) for x, fact in pairs
        ]

    def convert(self, array: Array, x: Value, wanted: Fact) -> Array:
        """Takes this microbatch's part of a shared `x`, if rows or a sum are wanted."""
        if self.batch and x.constant is not None:
            array = self.batch.number(x)
        if self.mesh.manual_axes and x.number is not None and array is x.constant:
            # JAX's own literals are typed with the mesh that they were traced under.
            array = jnp.asarray(np.asarray(array, x.aval.dtype))
        if wanted.is_shared or not x.fact.is_shared:
            return array
        array = jnp.asarray(array)
        if wanted.rows:
            rows = wanted.rows.definite(x.shape)
            own = self._positions(x, rows, self._ids() % rows.total, rows.total)
            whole = arrays.replicate(array, rows.axis)
            taken = jnp.take(whole, own, rows.axis, mode="clip")
            return self.place(taken, x, has_rows=True)
        if x.fact.zero:
            return array
        if self.once is not None:
            return (array * self.once.astype(array.dtype)).astype(array.dtype)
        return self.if_first(array)

    def if_first(self, x: Array) -> Array:
        """`x` in the first microbatch, and zeros in all others."""
        return jnp.where(jnp.any(self._ids() == 0), x, jnp.zeros_like(x))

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

    def place(self, x: Array, like: Value, has_rows: bool = False) -> Array:
        """Shards `x` as the whole batch's trace had it."""
        if (sharding := arrays.explicit_sharding(like.aval)) is None:
            return x
        sharding = self._sharding(sharding, has_rows or bool(like.fact.rows))
        same = jax.typeof(x).sharding.spec == sharding.spec
        fits = same or not sharding.mesh.explicit_axes
        return x if fits else jax.sharding.reshard(x, sharding)

    def _bind(
        self, node: Node, args: Sequence[Array], **changes: object
    ) -> list[Array]:
        eqn, has_rows = node.eqn, any(x.fact.rows for x in node.outputs)
        params = eqn.params
        if not self.mesh.empty:
            params = jaxprs.map_params(
                eqn,
                lambda x: isinstance(x, NamedSharding),
                lambda x: self._sharding(x, has_rows),
            )
        params = eqn.primitive.get_bind_params(params | changes)
        results = eqn.primitive.bind(*args, **params)
        return list(results) if eqn.primitive.multiple_results else [results]

    def _node(self, node: Node, args: list[Array]) -> list[Array]:
        if node.adapter:
            return node.adapter(self._node, args)
        if node.name == SCOPE:
            return self._region(node, args)
        if node.name == "pvary":  # Each operation varies its own operands.
            return args
        axes = self._varying(node, args)
        args = mapped.vary(args, axes) if axes else args
        if node.bodies:
            return self._nested(node, args, functools.partial(mapped.vary, axes=axes))
        rows = node.outputs[0].fact.rows if node.outputs else None
        is_draw = node.name in hints.DRAWS and not node.operands[0].fact.rows
        if is_draw and (rows or node.full):
            return [self._draw(node, args[0], rows)]
        if rows and node.name == "iota" and node.eqn.params["dimension"] == rows.axis:
            return [self._iota(node.outputs[0], rows)]
        return self._primitive(node, args, rows)

    def _varying(self, node: Node, args: list[Array]) -> frozenset[object]:
        """The checked axes of a `shard_map` over which its operands have to vary."""
        if not self.mesh.manual_axes:
            return frozenset()
        has_parts = node.bodies and not all(x.fact.is_shared for x in node.outputs)
        return mapped.varying([args, self.ids if has_parts else ()])

    def _nested(
        self, node: Node, args: list[Array], vary: Callable[[list[Array]], list[Array]]
    ) -> list[Array]:
        facts = [x.fact for x in node.outputs]

        def call(body: Graph, *args: Array) -> list[Array]:
            return vary(self.call(body, args, facts))

        calls = [functools.partial(call, body) for body in node.bodies]
        if node.name in graph.CUSTOM:
            return custom_rules.run(self._detached(), self.ids, node, args, vary)
        if node.name == solves.NAME:
            return self._solve(node, args, vary)
        if node.name == "cond":
            if (platforms := node.eqn.params.get("branches_platforms")) is None:
                return lax.switch(args[0], calls, *args[1:])
            pairs = zip(platforms, calls, strict=True)
            named = {name: f for names, f in pairs for name in names or ["default"]}
            return lax.platform_dependent(*args[1:], **named)
        if (options := jaxprs.remat_options(node.eqn)) is not None:
            return jax.checkpoint(calls[0], **options)(*args)
        scan, count = jaxprs.as_scan(node.eqn), len(node.outputs)
        first = scan.num_consts if scan else len(args) - count
        count = scan.num_carry if scan else count
        starts = zip(args[first:], node.operands[first:], facts[:count], strict=False)
        carry = vary([self.convert(*x) for x in starts])
        if scan is None:
            tested = node.eqn.params["cond_nconsts"]
            step = functools.partial(calls[1], *args[tested:first])
            return self._while(node, args[:tested], step, carry)
        options, xs = dict(scan.options), args[first + count :]
        options["length"] = (
            len(xs[0]) if xs else (node.full or node).eqn.params["length"]
        )

        def trip(
            carry: list[Array], xs: list[Array]
        ) -> tuple[list[Array], list[Array]]:
            given = [*args[:first], *carry, *xs]
            results = vary(self.call(node.bodies[0], given, facts[:count]))
            return results[:count], results[count:]

        carry, ys = lax.scan(trip, carry, xs, **options)
        return [*carry, *ys]

    def _while(
        self,
        node: Node,
        tested: list[Array],
        step: Callable[..., list[Array]],
        carry: list[Array],
    ) -> list[Array]:
        """Where the test has axes, each entry keeps its values once it has stopped."""
        test = node.bodies[0]
        rank = len(test.outputs[0].shape)
        rows = node.outputs[0].fact.rows if rank else None
        wanted = [Fact(rows if rows and rows.axis < rank else None)]

        def goes_on(carry: list[Array]) -> Array:
            return self.call(test, [*tested, *carry], wanted)[0]

        def step_some(carry: list[Array]) -> list[Array]:
            on = goes_on(carry)
            return [
                jnp.where(lax.expand_dims(on, range(rank, old.ndim)), new, old)
                for new, old in zip(step(*carry), carry, strict=True)
            ]

        if rank:
            return lax.while_loop(lambda x: goes_on(x).any(), step_some, carry)
        return lax.while_loop(goes_on, lambda x: step(*x), carry)

    def _solve(
        self, node: Node, args: list[Array], vary: Callable[[list[Array]], list[Array]]
    ) -> list[Array]:
        first, with_ids = solves.first_vector(node.eqn), self._detached()
        facts = [x.fact for x in node.outputs]
        vectors = zip(args[first:], node.operands[first:], facts, strict=False)
        args = [*args[:first], *vary([self.convert(*x) for x in vectors])]

        def call(i: int, ids: Array, args: Sequence[Array]) -> list[Array]:
            body = node.bodies[i]
            return vary(with_ids(ids).call(body, args, facts[: len(body.outputs)]))

        return solves.run(node.eqn, call, self.ids, args)

    def _detached(self) -> Callable[[Array], "Replay"]:
        """A rule runs after the trace that called it, and so is handed `ids` anew."""
        fields = {k: x for k, x in vars(self).items() if k not in ("ids", "once")}
        return lambda ids: Replay(ids=ids, **fields)

    def _primitive(
        self, node: Node, args: list[Array], rows: Rows | None
    ) -> list[Array]:
        params, changes = node.eqn.params, dict[str, object]()
        if "indices_are_sorted" in params and node.operands[1].fact.rows:
            changes["indices_are_sorted"] = False  # Rows may come in any order.
            if (column := layouts.own_column(node)) is not None:
                args[1] = _count_locally(args[1], node.operands[1], column)
        if remake := high_level.elementwise(node.eqn):
            return jax.tree.leaves(remake(*args))
        if rows is None:
            return self._bind(node, args, **changes)
        if ragged.is_along_rows(node):
            own = self._positions(node.outputs[0], rows, self._ids(), rows.total)
            return [ragged.at(own, functools.partial(self._bind, node), args)]
        if node.name == kernels.NAME:
            changes |= kernels.resized(node, self.shape, args)
        if groups := layouts.groups_by_row(node):
            changes[groups] = self._fewer(params[groups], rows)
        changes |= {k: self._resize(params[k], rows) for k in _SIZES.get(node.name, ())}
        ours = next((x.fact.rows for x in node.operands), None)
        if node.name == "tile" and not ours:
            changes["reps"] = self._resize(params["reps"], rows)
        if node.name == "split" and params["axis"] == rows.axis:
            changes["sizes"] = tuple(self._fewer(n, rows) for n in params["sizes"])
        if node.name == "pad":
            config = list(params["padding_config"])
            config[rows.axis] = tuple(self._fewer(n, rows) for n in config[rows.axis])
            changes["padding_config"] = tuple(config)
        if node.name == "gather" and ours and not node.operands[1].fact.rows:
            changes["slice_sizes"] = self._resize(params["slice_sizes"], ours)
        return self._bind(node, args, **changes)

    def _positions(self, x: Value, rows: Rows, ids: Array, total: int) -> Array:
        """Where the entries of the rows `ids` lie, along an axis of `total` rows."""
        inner = rows.inner or 1
        outer = x.shape[rows.axis] // (rows.total * inner)
        starts = jnp.arange(outer, dtype=ids.dtype)[:, None] * total + ids[None]
        return (
            starts.reshape(-1, 1) * inner + jnp.arange(inner, dtype=ids.dtype)[None]
        ).ravel()

    def _total(self, rows: Rows) -> int:
        return self.batch.rows if self.batch else rows.total

    def _iota(self, x: Value, rows: Rows) -> Array:
        own = self._positions(x, rows, self._ids(), self._total(rows)).astype(
            x.aval.dtype
        )
        return self.place(lax.broadcast_in_dim(own, self.shape(x), (rows.axis,)), x)

    def _draw(self, node: Node, key: Array, rows: Rows | None) -> Array:
        """This microbatch's random numbers: new ones, or its rows of the batch's."""
        (x,), full = node.outputs, node.full or node
        if node.name == "random_bits" and node.inputs[0].fact.keyed and rows:
            own = self.fold_in(key, self._ids()[0])
            return self._bind(node, [own], shape=self.shape(x)[key.ndim :])[0]
        shape = list(full.outputs[0].shape)
        positions = [
            jnp.arange(n) + node.offsets.get(a, 0) for a, n in enumerate(x.shape)
        ]
        if rows:
            positions[rows.axis] = self._positions(
                x, rows, self._ids(), self._total(rows)
            )
            shape[rows.axis] = shape[rows.axis] // rows.total * self._total(rows)
        if draws.is_counted(full, shape):
            return self.place(draws.at(full, key, shape, positions), x)
        changes = {k: None for k in full.eqn.params if k == "out_sharding"}
        (whole,) = self._bind(full, [key], shape=tuple(shape[key.ndim :]), **changes)
        return self.place(whole[jnp.ix_(*positions)], x)

    def _region(self, node: Node, args: list[Array]) -> list[Array]:
        given = dict(zip(node.inputs, args, strict=True))

        def shape(x: Value) -> tuple[int, ...]:
            return jnp.shape(given[x]) if x in given else self.shape(x)

        found = regions.match(node, self.own_regions.get(node), shape)
        if regions.draws_by_row(node):
            first = self._ids()[0]
            for x in node.inputs:
                if x.fact.keyed and samples.is_key(x) and not x.fact.rows:
                    given[x] = self.fold_in(given[x], first)
        env = {
            own: given[x] if own is x else _reshape(given[x], own.shape)
            for own, x in found.inputs.items()
        }
        nodes = [x for x in found.nodes if not (self.silent and x.name in PRINTS)]
        jaxprs.evaluate(nodes, env, as_traced)
        results = zip(found.outputs, node.outputs, strict=True)
        return [_reshape(jaxprs.read(env, own), self.shape(x)) for own, x in results]


def _retyped(here: AbstractMesh, there: AbstractMesh) -> AbstractMesh:
    """The mesh `here`, with the types from `there` for the axes that are not mapped."""
    if here.axis_names != there.axis_names:
        return here
    types = zip(there.axis_names, there.axis_types, strict=True)
    return here.update_axis_types({k: x for k, x in types if k not in here.manual_axes})


def _scale(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    scaled = x.astype(arrays.at_least_float32(x.dtype)) * factor
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return (scaled if is_float else jnp.round(scaled)).astype(x.dtype)


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    return x if jnp.shape(x) == shape else jnp.reshape(x, shape)


def _count_locally(indices: Array, like: Value, column: int) -> Array:
    """Puts each row's position in the microbatch into one column of `indices`."""
    assert like.fact.rows is not None
    sharding = arrays.explicit_sharding(indices)
    shape, last = (*indices.shape[:-1], 1), indices.ndim - 1
    own = lax.broadcasted_iota(
        indices.dtype, shape, like.fact.rows.axis, out_sharding=sharding
    )
    parts = indices[..., :column], own, indices[..., column + 1 :]
    return jnp.concatenate([x for x in parts if x.shape[last]], last)
