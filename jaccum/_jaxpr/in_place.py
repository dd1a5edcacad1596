"""Running a backward pass so that it adds each gradient to its sum where it is made.

No second tree of gradients then exists, and each sum is read and written once. What is
not recognized runs as it is, and its result is added afterwards.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, checks, mapped
from jaccum._base.types import Shaped
from jaccum._core import rules
from jaccum._jaxpr import jaxprs, primitives
from jaccum._jaxpr.jaxprs import Equation, Program, Variable
from jaccum._jaxpr.terms import Route, Terms
from jaccum._rows.slices import widen

_SUM = rules.Sum()
# These stand in a list of arrays, for one that is in its sum already, and for a loop's
# accumulator, which the sum has taken over.
_ADDED, _NOTHING = cast(Array, None), cast(Array, object())

_Carry = tuple[list[Array], dict[int, Array]]
_Rewritten = tuple[list[Array], dict[int, Array], dict[int, Array]]


def run(
    program: Program,
    args: Sequence[Array],
    sums: Mapping[int, Array],
    weight: Array | None,
    *,
    sharded: Mapping[int, frozenset[int]],
    reduced: bool,
) -> list[Array]:
    """Runs `program`, but gives `sums[i] + weight * output` for each output in `sums`.

    Args:
        program: A backward pass.
        args: Its inputs.
        sums: The sums, by the position of the output.
        weight: As for `rules.Sum.add`: 0 keeps NaN out, and `None` is 1.
        sharded: The axes of some sums that are sharded, though their types hide it.
        reduced: Whether the compiler may be reducing each term over devices.
    """

    def route(key: int, total: Array) -> Route:
        axes = range(total.ndim)
        whole = {a for a, names in enumerate(arrays.sharded_over(total)) if names}
        whole = axes if arrays.unreduced(total) else whole | sharded.get(key, set())
        return Route(key, total, frozenset(whole), tuple(axes), in_blocks=not reduced)

    adder = _Adder(dict(sums), weight, reduced)
    outputs = adder.run(program, args, {i: route(i, x) for i, x in sums.items()})
    for key, term in adder.pooled.items():
        adder.sums[key] = _SUM.add(adder.sums[key], term, None)
    return [adder.sums.get(i, x) for i, x in enumerate(outputs)]


@dataclasses.dataclass
class _Adder:
    sums: dict[int, Array]
    weight: Array | None
    reduced: bool
    # With `reduced`, the terms of each sum that wait to be added together.
    pooled: dict[int, Array] = dataclasses.field(default_factory=dict)
    # The jitted rewrites of the bodies that several calls share.
    rewritten: dict[Hashable, Callable[..., _Rewritten]] = dataclasses.field(
        default_factory=dict
    )

    def run(
        self, program: Program, args: Sequence[Array], routes: Mapping[int, Route]
    ) -> list[Array]:
        """Adds the outputs that have `routes`, and returns `_ADDED` in their place."""
        found, env = Terms(program, routes), program.environment(args)

        def add_terms(pairs: Iterable[tuple[Variable, Array]]) -> None:
            for variable, x in pairs:
                for route in found.routes.get(variable, ()):
                    self.add(route, x)

        def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
            results = self._step(eqn, inputs, found)
            add_terms(zip(eqn.outvars, results, strict=True))
            return results

        add_terms(env.items())
        for x, route in found.literals:
            self.add(route, jnp.asarray(x))
        needed = (x for x in program.equations if id(x) not in found.skipped)
        jaxprs.evaluate(needed, env, step)
        outputs = enumerate(program.outputs)
        return [_ADDED if i in routes else jaxprs.read(env, x) for i, x in outputs]

    def add(self, route: Route, x: Array) -> None:
        if x is not _ADDED and x is not _NOTHING:
            route, (x,) = _own_index(route, [x])
            self._write(route, x)

    def _write(self, route: Route, x: Array) -> None:
        if self.reduced and not route.starts:
            return self._pool(
                route, x if self.weight is None else rules.weigh(x, self.weight)
            )
        total, x = self.sums[route.key], route.arrange(x)
        if not route.starts:
            self.sums[route.key] = _SUM.add(total, x, self.weight)
            return
        starts = [jnp.int32(route.starts.get(axis, 0)) for axis in range(total.ndim)]
        part = lax.dynamic_slice(total, starts, x.shape, allow_negative_indices=False)
        self.sums[route.key] = lax.dynamic_update_slice(
            total, _SUM.add(part, x, self.weight), starts, allow_negative_indices=False
        )

    def _pool(self, route: Route, x: Array) -> None:
        """Keeps a weighed term, so that its sum gets one plain add at the end.

        XLA joins the terms' all-reduces only if they are added to each other, and moves
        that out of the loop only if nothing but an add follows it. They are added in
        the program's own dtype, so that XLA treats them as it does a plain gradient.
        """
        x = arrays.to_memory(route.arrange(x), jax.memory.Space.Device)
        if (others := self.pooled.get(route.key)) is not None:
            dtype = arrays.promote(x.dtype, others.dtype, route.added_in or x.dtype)
            x = others.astype(dtype) + arrays.shard_like(x.astype(dtype), others)
        self.pooled[route.key] = x

    def _guard_operands(
        self, eqn: Equation, inputs: list[Array], found: Terms
    ) -> Array:
        """Keeps NaN out of a term before devices reduce it. `weight` is a flag."""
        for i, (atom, x) in enumerate(zip(eqn.invars, inputs, strict=True)):
            if checks.is_inexact_array(x) and not found.is_zero(atom):
                inputs[i] = rules.fill(x, self.weight == 0, 0)
        return jaxprs.bind(eqn, inputs)[0]

    def _step(self, eqn: Equation, inputs: list[Array], found: Terms) -> list[Array]:
        """Runs one equation. A result that it has added already is `_ADDED`."""
        routes = {
            i: route
            for i, x in enumerate(eqn.outvars)
            if (route := found.only_route(x)) and found.is_plain(eqn, route)
        }
        if not routes:
            return jaxprs.bind(eqn, inputs)
        remat = jaxprs.remat_options(eqn)
        with jaxprs.context(eqn):
            if jaxprs.is_call(eqn) or remat:
                inputs = _barrier(inputs) if remat and remat["prevent_cse"] else inputs
                shared = found.is_shared(eqn) and all(
                    x.is_static for x in routes.values()
                )
                call = self._call if shared else self.run
                return call(jaxprs.body(eqn), inputs, routes)
            if scan := jaxprs.as_scan(eqn):
                return self._scan(eqn, scan, inputs, routes, found)
            route = routes.get(0)
            flagged = self.weight is not None and self.weight.dtype == jnp.bool_
            if route and self.reduced:
                if flagged and not route.starts and primitives.sums_products(eqn):
                    self._pool(route, self._guard_operands(eqn, inputs, found))
                    return [_ADDED]
            elif route:
                if product := primitives.as_product(eqn):
                    route, operands = _own_index(route, inputs)
                    self._write(route, self._product(product, eqn, route, *operands))
                    return [_ADDED]
                if self._scatter(eqn, route, inputs, found):
                    return [_ADDED]
            if route and primitives.is_update(eqn) and found.is_zero(eqn.invars[0]):
                whole, x, *starts = inputs
                room = [a - b for a, b in zip(whole.shape, x.shape, strict=True)]
                starts = {
                    a: jnp.clip(widen(starts[a]), 0, n) for a, n in enumerate(room) if n
                }
                if route.in_blocks and route.has_parts(starts):
                    self.add(route.part(starts), x)
                    return [_ADDED]
        return jaxprs.bind(eqn, inputs)

    def _call(
        self, body: Program, inputs: list[Array], routes: Mapping[int, Route]
    ) -> list[Array]:
        """Like `run`, but layers that share a block share its rewrite too."""
        keys = list(dict.fromkeys(x.key for x in routes.values()))
        own = {i: x.renumbered(keys.index(x.key)) for i, x in routes.items()}
        carried = [i for i, x in enumerate(inputs) if x is _NOTHING]

        def block(
            inputs: list[Array],
            sums: dict[int, Array],
            pooled: dict[int, Array],
            weight: Array | None,
        ) -> _Rewritten:
            adder = _Adder(
                dict(sums), weight, self.reduced, dict(pooled), self.rewritten
            )
            given = [_NOTHING if i in carried else x for i, x in enumerate(inputs)]
            return adder.run(body, given, own), adder.sums, adder.pooled

        key = (
            id(body.equations),
            *carried,
            *((i, x.signature()) for i, x in own.items()),
        )
        outputs, sums, pooled = self.rewritten.setdefault(key, jax.jit(block))(
            [_ADDED if x is _NOTHING else x for x in inputs],
            *(
                {i: d[k] for i, k in enumerate(keys) if k in d}
                for d in (self.sums, self.pooled)
            ),
            self.weight,
        )
        self.sums |= {keys[i]: x for i, x in sums.items()}
        self.pooled |= {keys[i]: x for i, x in pooled.items()}
        return outputs

    def _product(
        self,
        product: primitives.Product,
        eqn: Equation,
        route: Route,
        a: Array,
        b: Array,
    ) -> Array:
        """A weight's gradient, in the form that each compiler best joins to its add."""
        own, total = eqn.outvars[0].aval.dtype, self.sums[route.key]
        widens = a.dtype == b.dtype == own and own in (jnp.bfloat16, jnp.float16)
        wide = jnp.float32 if widens else own

        def on_gpu() -> Array:
            # cuBLAS adds a float32 product to the sum itself, if the barrier keeps XLA
            # from merging it with its siblings. Where a kernel of its own has to add
            # it, a narrow product is fewer bytes.
            joins = not route.starts and self.weight is None and total.dtype == wide
            x, y = _barrier([a, b])
            return product(x, y, wide if joins else own).astype(wide)

        def on_cpu() -> Array:  # Some narrow products with a wide result crash there.
            x, y = (z.astype(wide) if widens else z for z in (a, b))
            return (primitives.as_flat_product(eqn) or product)(x, y, wide)

        return lax.platform_dependent(
            cpu=on_cpu, tpu=lambda: product(a, b, wide), default=on_gpu
        )

    def _scatter(
        self, eqn: Equation, route: Route, inputs: list[Array], found: Terms
    ) -> bool:
        """Adds the gradient of a look-up to the rows that it read, if `eqn` is one."""
        scatter_add, total = primitives.as_scatter_add(eqn), self.sums[route.key]
        if not (scatter_add and route.is_direct and _is_wide(total)):
            return False
        if any(
            any(arrays.sharded_over(x)) or arrays.unreduced(x) for x in (*inputs, total)
        ):
            return False
        operand, indices, rows = inputs
        self.add(route, _ADDED if found.is_zero(eqn.invars[0]) else operand)
        rows = rows if self.weight is None else rules.weigh(rows, self.weight)
        self.sums[route.key] = scatter_add(
            self.sums[route.key], indices, rows.astype(total.dtype)
        )
        return True

    def _scan(
        self,
        eqn: Equation,
        scan: jaxprs.Scan,
        inputs: list[Array],
        routes: Mapping[int, Route],
        found: Terms,
    ) -> list[Array]:
        """Carries the sums through a loop, in place of its stacks and accumulators."""
        body, first, count = jaxprs.body(eqn), scan.num_consts, scan.num_carry
        stacked = {i: x for i, x in routes.items() if i >= count and x.has_parts([0])}
        carried = {
            i: route
            for i, route in routes.items()
            if i < count and route.in_blocks and _accumulates(body, first + i, i, route)
        }
        if not (stacked or carried) or not scan.options["length"]:
            return jaxprs.bind(eqn, inputs)
        carry = inputs[first : first + count]
        for i, route in carried.items():
            self.add(
                route, _ADDED if found.is_zero(eqn.invars[first + i]) else carry[i]
            )
            carry[i] = _ADDED

        def step(
            state: _Carry, sliced: tuple[Array, list[Array]]
        ) -> tuple[_Carry, list[Array]]:
            (carry, sums), (row, xs) = state, sliced
            adder = _Adder(dict(sums), self.weight, self.reduced)
            rows = {i: route.part({0: row}, 0) for i, route in stacked.items()}
            carry = [_NOTHING if i in carried else x for i, x in enumerate(carry)]
            outputs = adder.run(body, [*inputs[:first], *carry, *xs], carried | rows)
            return (outputs[:count], adder.sums), outputs[count:]

        sums = {x.key: self.sums[x.key] for x in (stacked | carried).values()}
        xs = (
            jnp.arange(scan.options["length"], dtype=jnp.int32),
            inputs[first + count :],
        )
        (carry, sums), ys = lax.scan(step, (carry, sums), xs, **scan.options)
        self.sums |= sums
        return [*carry, *ys]


def _is_wide(total: Shaped) -> bool:
    """Whether `total` can take many small additions in place of one large one."""
    return total.dtype == arrays.at_least_float32(total.dtype)


def _accumulates(body: Program, position: int, output: int, route: Route) -> bool:
    """Whether a loop only adds to what it carries: a weight that all trips share."""
    probe = Route(
        0, route.like, frozenset(), tuple(range(body.outputs[output].aval.ndim))
    )
    back = Terms(body, {output: probe}).only_route(body.inputs[position])
    return _is_wide(route.like) and back is not None and back.is_direct


def _barrier(xs: list[Array]) -> list[Array]:
    """An optimization barrier that changes no array's type."""
    groups: dict[frozenset[Hashable], dict[int, Array]] = {}
    for i, x in enumerate(xs):
        if isinstance(x, jax.Array) and not isinstance(x, jax.Ref):
            groups.setdefault(mapped.varying(x), {})[i] = x
    fenced = {
        k: x for g in groups.values() for k, x in lax.optimization_barrier(g).items()
    }
    return [fenced.get(i, x) for i, x in enumerate(xs)]


def _own_index(route: Route, xs: list[Array]) -> tuple[Route, list[Array]]:
    """Ties a row's index to what is added there, so that XLA cannot share it.

    Only then is the row sliced, added to and written back by one kernel.
    """
    traced = {a: i for a, i in route.starts.items() if isinstance(i, jax.Array)}
    if traced:
        traced, first = lax.optimization_barrier((traced, xs[0]))
        xs = [first, *xs[1:]]
    return dataclasses.replace(route, starts={**route.starts, **traced}), xs
