"""Makes a program for shorter rows compute the full one's values, less some positions.

The trace for shorter rows gives the shapes. Its constants are replaced by those of the
full trace, and `rules` follows the cut axes through each operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaccum._jaxpr import jaxprs, linearity
from jaccum._partition import graph, hints, kernels, solves
from jaccum._partition.graph import Graph, Node, Value
from jaccum._partition.matching import Mismatch
from jaccum._positions import links, padding, pairs, rules, ties
from jaccum._positions.padding import END, START, Axis, Cut, Ends, Lost, State
from jaccum._positions.pairs import Pairs
from jaccum._positions.step import MOVES, Demands, Step, cut_of

_SEALED = "uses the length or positions inside `rowwise` or a custom rule"
_STEPS = "counts the steps of a loop over the positions"
_MOVE_ENTRIES = ("broadcast_in_dim", "reshape", "rev", "slice", "squeeze", "transpose")
_SHAPES = ("limit_indices", "new_sizes", "padding", "shape", "sizes", "slice_sizes")
_ROUNDS = 6  # For a loop's carries to settle.
States = dict[Value, State]


def cut_axes(x: Value, own: Value, node: Node) -> list[int]:
    """The axes along which `own` is shorter than `x`."""
    sizes = list(zip(x.shape, own.shape, strict=False))
    if len(x.shape) != len(own.shape) or any(b > a or a > b == 0 for a, b in sizes):
        raise Mismatch(node, MOVES)
    return [axis for axis, (a, b) in enumerate(sizes) if a != b]


class Cropping:
    """Follows one program, and changes it in `finish`.

    Code is `sealed` if it will run as it was traced, and so has to be right as it is.
    """

    def __init__(self, padded: int) -> None:
        self.ends = Ends(padded)
        self.demands = Demands(self.ends)
        self._changes: dict[Node | tuple[Value, bool], Callable[[], None]] = {}

    def finish(self) -> None:
        for end, node in self.demands.untied.items():
            if not self.ends.is_known(end):
                raise Mismatch(node, "makes a mask that meets no array of the batch")
        for change in self._changes.values():
            change()

    def pattern(self, x: Value, own: Value, node: Node) -> tuple[State, list[Cut]]:
        """A value that is made at full length, and can be cut at either end."""
        axes, cuts, rows = {}, [], x.fact.rows
        for axis in cut_axes(x, own, node):
            outer = rows.total if rows and rows.axis == axis else 1
            end = self.ends.unknown((own, axis))
            axes[axis] = Axis(Lost.PATTERN, end, x.shape[axis] // outer, outer)
            cuts.append(cut_of(x, own, axis, axes[axis]))
        if None in cuts:
            raise Mismatch(node, MOVES)
        return State(axes), cuts

    def run(
        self,
        found: Pairs,
        nodes: Iterable[Node],
        states: States,
        live: set[Value],
        sealed: bool = False,
    ) -> None:
        """Adds the results of `nodes` to `states`. Something reads the `live` ones."""
        for own in nodes:
            if own not in found.nodes:
                given = self.state(found, states, own.inputs[0], own, sealed)
                states[own.outputs[0]] = self._extra(found, own, given, sealed)
                continue
            full = found.nodes[own]
            given = [self.state(found, states, x, full, sealed) for x in own.inputs]
            self._changes.pop(own, None)
            step = Step(full, own, given, self.demands, sealed)
            results = self._step(step, live, sealed)
            of_rows = any(x.of_rows for x in given)
            for x, y, state in zip(full.outputs, own.outputs, results, strict=True):
                if cut_axes(x, y, full) != sorted(state.axes):
                    step.refuse()
                states[y] = state._replace(of_rows=of_rows or state.of_rows)

    def state(
        self, found: Pairs, states: States, own: Value, node: Node, sealed: bool
    ) -> State:
        if own not in states:
            states[own] = self._constant(found.values[own], own, node, sealed)
        return states[own]

    def _constant(self, x: Value, own: Value, node: Node, sealed: bool) -> State:
        if x.constant is None or x.aval.dtype != own.aval.dtype:
            raise Mismatch(node)
        state, cuts = self.pattern(x, own, node)
        table, traced = _on_host(x), dataclasses.replace(own)
        if table is not None and table.size and table.dtype.kind in "biuf":
            state = _of_table(state, table)

        def cropped() -> Array:
            if not cuts:
                return x.val
            if table is None:
                raise Mismatch(node)
            at = [slice(None)] * table.ndim
            for axis, full, short, _, end in cuts:
                first = full - short if self.ends.settle(end) == START else 0
                at[axis] = slice(first, first + short)
            return table[tuple(at)]  # pyright: ignore[reportReturnType] - as it came.

        def change() -> None:
            if not sealed:
                own.constant, own.exponent, own.twin = cropped(), x.exponent, x.twin
            elif traced.constant is not x.constant and not (
                table is not None
                and _are_equal(np.asarray(cropped()), _on_host(traced))
            ):
                raise Mismatch(node, _SEALED)

        self._changes[own, sealed] = change
        return state

    def _extra(self, found: Pairs, own: Node, given: State, sealed: bool) -> State:
        """A node that would do nothing at full length, as in `table[:length]`."""
        (y,), x = own.outputs, found.values[own.outputs[0]]
        if y.shape == own.inputs[0].shape and own.name != "pad":
            return given
        if own.name not in ("slice", "dynamic_slice") or given.axes:
            raise Mismatch(own)
        state, cuts = self.pattern(x, y, own)
        self._crop(own, None, [cuts], sealed)
        return state._replace(of_rows=given.of_rows)

    def _crop(
        self, own: Node, full: Node | None, cuts: list[list[Cut]], sealed: bool
    ) -> None:
        """Has `own` give the results of `full`, or else its operand, with `cuts`."""
        starts = [x and x.eqn.params.get("start_indices") for x in (own, full)]
        is_prefix = own.name == "iota" or (
            own.name == "slice"
            and starts[0] == (starts[1] or (0,) * len(own.inputs[0].shape))
            and not any(x and x.eqn.params["strides"] for x in (own, full))
        )

        def adapter(run: graph.Run, args: list[Array]) -> list[Array]:
            results = zip(run(full, args) if full else args[:1], cuts, strict=True)
            return [padding.crop(x, own, self.ends) for x, own in results]

        def change() -> None:
            ends = {x.axis: self.ends.settle(x.end) for x in cuts[0]}
            if is_prefix and START not in ends.values():
                return
            if sealed:
                raise Mismatch(own, _SEALED)
            if full and own.name in hints.DRAWS and not own.operands[0].fact.rows:
                own.full = full
                own.offsets = {
                    x.axis: x.full - x.short for x in cuts[0] if ends[x.axis] == START
                }
            else:
                own.adapter = adapter

        self._changes[own] = change

    def _step(self, step: Step, live: set[Value], sealed: bool) -> list[State]:
        full, own = step.full, step.own
        if own.members:
            return self._body(
                step, pairs.opened(full), pairs.opened(own), step.given, True
            )
        if own.bodies:
            return self._nested(step, live, sealed)
        if own.name in ("device_put", "optimization_barrier"):
            return list(step.given)
        if own.name in graph.PRINTS:
            return []
        is_cut = any(x.axes for x in step.given)
        if not is_cut and own.name != "broadcast_in_dim":
            return self._source(step, sealed)
        if own.name == "reshape":
            return [State(rules.reshape(step), step.given[0].number)]
        if (found := links.of(full)) is None:
            return self._kernel(step, sealed)
        results = self._follow(step, found)
        if step.before or step.after:
            if sealed:
                step.refuse(_SEALED)
            adapter = functools.partial(_adapted, step)
            self._changes[own] = lambda: setattr(own, "adapter", adapter)
        return results

    def _follow(self, step: Step, found: Sequence[links.Link]) -> list[State]:
        number = _number(step)
        results = [State({}, number) for _ in step.own.outputs]
        linked = {x for link in found for x in link.operands}
        cut = {(i, axis) for i, x in enumerate(step.given) for axis in x.axes}
        if not (linked >= cut and _has_same_options(step)):
            step.refuse()
        for link in found:
            axes: Sequence[Axis | None] = ()
            if not cut.isdisjoint(link.operands):
                axes = rules.follow(step, link)
            elif step.name == "broadcast_in_dim" and link.result is not None:
                size, short = (
                    x.outputs[0].shape[link.result] for x in (step.full, step.own)
                )
                axes = [Axis(Lost.FILL, 0, size, fill=number)] * (size != short)
            for state, axis in zip(results, axes, strict=False):
                if axis:
                    state.axes[
                        step.refuse() if link.result is None else link.result
                    ] = axis
        return results

    def _source(self, step: Step, sealed: bool) -> list[State]:
        """A node whose operands are those of the full one."""
        full, own = step.full, step.own
        made = zip(full.outputs, own.outputs, strict=True)
        found = [self.pattern(x, y, full) for x, y in made]
        states, cuts = [x for x, _ in found], [x for _, x in found]
        if not any(cuts) and _has_same_options(step) and _has_same_numbers(full, own):
            return [State({}, _number(step))] * len(states)
        if own.name == "iota":
            along = own.eqn.params["dimension"]
            axes = {
                a: x._replace(slope=1)
                if a == along
                else x._replace(lost=Lost.FILL, end=0)
                for a, x in states[0].axes.items()
            }
            states = [State(axes)]
            cuts = [[x._replace(end=axes[x.axis].end) for x in cuts[0]]]
            if along not in axes:
                return states
        is_keyed = own.name == "random_bits" and own.inputs[0].fact.keyed
        if is_keyed and (sealed or own.outputs[0].fact.rows):
            return states  # Its numbers are new for each microbatch.
        if any(x.outer != 1 for state in states for x in state.axes.values()):
            step.refuse()
        self._crop(own, full, cuts, sealed)
        return states

    def _kernel(self, step: Step, sealed: bool) -> list[State]:
        """An unknown primitive is trusted with the batch's own order of positions."""
        full, own = step.full, step.own
        is_kernel = own.name.startswith((kernels.NAME, "dot_product_attention"))
        if not (sealed or is_kernel):
            step.refuse()
        found = step.join(
            [step.plain(i, a) for i, x in enumerate(step.given) for a in x.axes]
        )
        step.equate(found.end, self.ends.padded)
        moves = any(jaxprs.name(x) in ("rev", "sort") for x in own.equations())
        if found.tail or moves or not found.has_data:
            step.refuse()
        if not (_has_same_numbers(full, own) and _floats(full) == _floats(own)):
            step.refuse(_SEALED)
        return [
            State(
                {
                    a: found._replace(positions=x.shape[a]).mixed()
                    for a in cut_axes(x, y, full)
                }
            )
            for x, y in zip(full.outputs, own.outputs, strict=True)
        ]

    def _body(
        self, step: Step, full: Graph, own: Graph, given: Sequence[State], sealed: bool
    ) -> list[State]:
        full, own = (x._replace(nodes=_live(x)) for x in (full, own))
        found = Pairs(full, own, step.full)
        if len(given) != len(own.inputs):
            step.refuse()
        states = dict(zip(own.inputs, given, strict=True))
        if step.own.members:  # A key that need only match in distribution stays one.
            _mark_keys(own)
        live = {*own.outputs, *(x for node in own.nodes for x in node.inputs)}
        self.run(found, own.nodes, states, live, sealed)
        return [self.state(found, states, x, step.full, sealed) for x in own.outputs]

    def _nested(self, step: Step, live: set[Value], sealed: bool) -> list[State]:
        full, own = step.full, step.own
        if len(full.bodies) != len(own.bodies):
            raise Mismatch(full)
        if own.name in ("scan", "while"):
            return self._loop(step, live, sealed)
        if own.name == solves.NAME:
            if any(x.axes for x in step.given):
                step.refuse()
            for pair in zip(full.bodies, own.bodies, strict=True):
                self._body(step, *pair, step.given, True)
            return [State({})] * len(own.outputs)
        if own.name in graph.CUSTOM:
            sealed = True
            for active in full.derivatives.keys() & own.derivatives.keys():
                ours, theirs = full.derivatives[active], own.derivatives[active]
                if list(map(_numbers_in, ours)) != list(map(_numbers_in, theirs)):
                    step.refuse(_SEALED)
        given = step.given[own.name == "cond" :]
        bodies = zip(full.bodies, own.bodies, strict=True)
        results = [self._body(step, *x, given, sealed) for x in bodies]
        return [_either(step, x) for x in zip(*results, strict=True)]

    def _loop(self, step: Step, live: set[Value], sealed: bool) -> list[State]:
        full, own, given = step.full, step.own, list(step.given)
        first, count = ties.carries(own)
        last, steps = first + count, None
        if own.name == "scan":
            steps = self._steps(step, live, sealed)
            given[last:] = [_shifted(x, -1) for x in given[last:]]
        for _ in range(_ROUNDS):
            states, results = dict(zip(own.inputs[:first], given, strict=False)), []
            for i, operands in enumerate(ties.operands_of_bodies(own)):
                consts = operands[: len(operands) - len(given) + first]
                inputs = [*(states[x] for x in consts), *given[first:]]
                results = self._body(
                    step, full.bodies[i], own.bodies[i], inputs, sealed
                )
            carry = [
                _either(step, x) for x in zip(given[first:last], results, strict=False)
            ]
            if carry == given[first:last]:
                stacked = [_shifted(x, 1) for x in results[count:]]
                more = {0: steps} if steps else {}
                return [*carry, *(State(x.axes | more) for x in stacked)]
            given[first:last] = carry
        step.refuse()

    def _steps(self, step: Step, live: set[Value], sealed: bool) -> Axis | None:
        """The axis of a scan's steps, if it runs over the positions."""
        full, own = step.full, step.own
        if full.eqn.params["length"] == own.eqn.params["length"]:
            return None
        first, count = ties.carries(own)
        axes = [x.axes[0] for x in step.given[first + count :]]
        if not axes:  # As `fori_loop` does. It takes all its steps.
            if sealed or len(own.outputs) > count:
                step.refuse(_STEPS)
            self._changes[own] = lambda: setattr(own, "full", full)
            return None
        found = step.join(axes)
        found = found._replace(end=found.end or self.ends.unknown(own))
        counters = _counters(own.bodies[0], first, count, [x.has_data for x in axes])
        if counters or not found.has_data:  # Steps may only be left out at the end.
            step.equate(found.end, START if own.eqn.params["reverse"] else END, _STEPS)
        if any(own.outputs[i] in live for i in counters):
            step.refuse(_STEPS)
        return found.holding(Lost.DATA if found.has_data else Lost.PATTERN)


def _adapted(step: Step, run: graph.Run, args: list[Array]) -> list[Array]:
    args = list(args)
    for i, edit in step.before:
        args[i] = edit(jnp.asarray(args[i]))
    results = run(dataclasses.replace(step.own, adapter=None), args)
    for edit in step.after:
        results = list(map(edit, results))
    return results


def _live(program: Graph) -> list[Node]:
    return graph.needed(program.nodes, program.outputs, keep=lambda x: x.has_effects)[0]


def _mark_keys(program: Graph) -> None:
    for node in program.nodes:
        keyed = node.name != "random_bits" and any(x.fact.keyed for x in node.inputs)
        for x in node.outputs:
            x.fact = x.fact._replace(keyed=keyed)


def _counters(body: Graph, first: int, count: int, has_data: list[bool]) -> list[int]:
    """The carries of a scan that change with each step, whatever the batch holds."""
    carried = body.inputs[first : first + count]
    scanned = zip(body.inputs[first + count :], has_data, strict=True)
    data, size = {x for x, on in scanned if on}, -1
    while size != (size := len(data)):
        for node in body.nodes:
            data.update(() if data.isdisjoint(node.inputs) else node.outputs)
        data.update(x for x, y in zip(carried, body.outputs, strict=False) if y in data)
    return [
        i for i, x in enumerate(carried) if x not in data and body.outputs[i] is not x
    ]


def _shifted(x: State, by: int) -> State:
    return x._replace(axes={a + by: y for a, y in x.axes.items() if a + by >= 0})


def _either(step: Step, states: Sequence[State]) -> State:
    first = states[0]
    if all(x == first for x in states):
        return first
    axes = {a: step.either([x.axes[a] for x in states]) for a in first.axes}
    number = first.number if all(x.number == first.number for x in states) else None
    return State(axes, number, any(x.of_rows for x in states))


def _number(step: Step) -> float | None:
    numbers = [x.number for x in step.given]
    if step.name in _MOVE_ENTRIES:
        return numbers[0]
    if step.name not in links.ENTRYWISE or None in numbers:
        return None
    return padding.result(step.name, step.own.outputs[0].aval.dtype, numbers)


def _on_host(x: Value) -> np.ndarray | None:
    """A constant's numbers, unless it is a tracer or too large to fetch for this."""
    is_concrete = isinstance(x.constant, Array) and not isinstance(x.constant, Tracer)
    is_key = jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
    if is_concrete and not is_key and x.nbytes <= 2**20 and x.val.is_fully_addressable:
        return np.asarray(x.constant)
    return linearity.literal(x.constant)


def _are_equal(x: np.ndarray, y: np.ndarray | None) -> bool:
    return y is not None and x.shape == y.shape and x.tobytes() == y.tobytes()


def _of_table(state: State, table: np.ndarray) -> State:
    """Adds what the numbers of a constant show."""
    axes = {}
    for axis, x in state.axes.items():
        steps = np.unique(np.diff(table.astype(float), axis=axis))
        axes[axis] = x._replace(slope=float(steps[0])) if len(steps) == 1 else x
    if (table != table.flat[0]).any():
        return State(axes)
    number = float(table.flat[0])
    return State(
        {a: x._replace(end=0).holding(Lost.FILL, number) for a, x in axes.items()},
        number,
    )


def _has_same_options(step: Step) -> bool:
    """Whether the parameters agree, but for shapes, and bounds that the rules read."""
    ours, theirs = (x.eqn.params if x.path else {} for x in (step.full, step.own))
    cut = step.given[0].axes if step.given else {}

    def off_cut_axes(x: Sequence[object] | None) -> list[object]:
        return [n for a, n in enumerate(x or ()) if a not in cut]

    for key, x in ours.items():
        if key in ("start_indices", "strides", "padding_config"):
            if off_cut_axes(x) != off_cut_axes(theirs[key]):
                return False
        elif key not in _SHAPES and _is_numbers(x) and repr(x) != repr(theirs[key]):
            return False
    return True


def _is_numbers(x: object) -> bool:
    is_tuple = isinstance(x, tuple) and all(map(_is_numbers, x))
    return is_tuple or isinstance(x, int | float)


def _floats(node: Node) -> str:
    """The parameters that may scale by the length, as a kernel's may."""
    leaves = jax.tree.leaves(list(jaxprs.parameters(node.eqn).values()))
    return str([x for x in leaves if isinstance(x, float)])


def _has_same_numbers(full: Node, own: Node) -> bool:
    """Whether the programs in their parameters have the same literals."""

    def literals(node: Node) -> set[bytes]:
        inside = (x for eqn in list(node.equations())[1:] for x in eqn.invars)
        return {np.asarray(x.val).tobytes() for x in inside if jaxprs.is_literal(x)}

    return literals(full) == literals(own)


def _numbers_in(program: Graph) -> set[str]:
    values = (x for node in graph.walk(program.nodes) for x in node.inputs)
    return {str(x.number) for x in values}
