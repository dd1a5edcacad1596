"""One stage of a program that has been read, as a loop's inputs and its body."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, checks, jit, keys
from jaccum._base.types import PyTree
from jaccum._call import replicas as _replicas
from jaccum._call.call import Inputs
from jaccum._jaxpr import effects, jaxprs
from jaccum._loop import plan as _plan
from jaccum._loop.loop import Loop
from jaccum._loop.plan import Shape
from jaccum._loop.results import Output, Result, output
from jaccum._lower import reading as _reading
from jaccum._lower.reading import Reading
from jaccum._lower.trimming import Trimming
from jaccum._partition import arrange, graph, regions
from jaccum._partition.graph import Fact, Node, Value
from jaccum._partition.replay import Replay, Values
from jaccum._partition.stages import Stage


class Slot(NamedTuple):
    """Where an array is among a loop's inputs."""

    field: str
    position: int


def own_ids(reading: Reading, count: int) -> Array:
    """The positions of this replica's `count` rows, among those of all replicas."""
    ids, axes = jnp.arange(count, dtype=jnp.int32), reading.shared_axes
    return ids + lax.axis_index(axes) * count if axes else ids


class StageLoop:
    """Collects what a stage's microbatches get, and then makes its `Loop`.

    The inputs start with the call's own, so that the parameters keep their positions.
    """

    def __init__(
        self, reading: Reading, trimming: Trimming | None, stage: Stage
    ) -> None:
        self.reading, self.trimming, self.stage = reading, trimming, stage
        self.mesh = jax.sharding.get_abstract_mesh()
        given, values = reading.inputs, reading.by_role()
        self._is_main = stage.total == reading.partition.total
        self.count = reading.call.num_rows if self._is_main else stage.total
        self._inputs = Inputs(
            [*given.shared], [*given.rows] * self._is_main, [], [], {}
        )
        self.slots = {x: Slot("shared", i) for i, x in enumerate(values.shared)}
        self.slots |= {
            x: Slot("rows", i) for i, x in enumerate(values.rows) if self._is_main
        }
        for x, array in zip(
            [*values.keys, *values.state], [*given.keys, *given.state], strict=True
        ):
            self.slots[x] = self.add(array, has_rows=False)
        self.ids = self.add(own_ids(reading, self.count), has_rows=True)

    def add(self, array: Array, has_rows: bool) -> Slot:
        field = "rows" if has_rows else "shared"
        getattr(self._inputs, field).append(array)
        return Slot(field, len(getattr(self._inputs, field)) - 1)

    def add_like(self, x: Value, array: Array) -> Slot:
        """Adds `x`, or its cotangent, with any rows along axis 0."""
        if x.fact.rows:
            array = arrange.by_row(array, x.fact.rows, self.count)
        return self.add(array, has_rows=bool(x.fact.rows))

    def give(self, env: Values, values: Sequence[Value]) -> None:
        """Hands the microbatches those of `values` that were made outside the loop."""
        for x in values:
            if x not in self.slots and x.constant is None:
                self.slots[x] = self.add_like(x, env[x])

    def carry_state(self) -> None:
        self._inputs = self._inputs._replace(state=self.reading.inputs.state)
        state = self.reading.by_role().state
        self.slots |= {x: Slot("state", i) for i, x in enumerate(state)}

    def loop(self, body: Callable[["Microbatch"], Result], **options: PyTree) -> Loop:
        call, inputs = self.reading.call, self._inputs
        own = call.row_axes * self._is_main
        axes = [*own, *[0] * (len(inputs.rows) - len(own))]
        replicas = _replicas.find(call.settings.axes, call.replicas.mesh, self.count)
        plan = _plan.consecutive(
            inputs.rows, axes, call.settings.microbatch_size, replicas
        )
        if self.trimming:
            plan = dataclasses.replace(self.trimming.plan, row_axes=plan.row_axes)
        return Loop(
            lambda inputs, shape: body(Microbatch(self, inputs, shape)),
            inputs,
            plan,
            replicas,
            call.settings.optimize,
            call.settings.tile_size,
            own_axes=self.reading.own_axes,
            reads_rules=bool(self.reading.regions),
            **options,
        )

    def gathered(self, inputs: Inputs) -> tuple[object, ...]:
        """The Explicit axes that shard the batch's rows, but not a microbatch's."""
        call = self.reading.call
        axes = call.row_axes if self._is_main else []
        whole, ours = (
            {
                a
                for x, axis in zip(rows, axes, strict=False)
                for a in arrays.sharded_over(x)[axis]
            }
            for rows in (call.inputs.rows, inputs.rows)
        )
        return tuple(whole - ours - {*call.replicas.mapped})


class Microbatch:
    """One microbatch of a stage, while it is being traced.

    Its values come and go as `arrange.by_row` lays them out, and at full length.
    """

    def __init__(self, owner: StageLoop, inputs: Inputs, shape: Shape) -> None:
        self._owner, self._inputs = owner, inputs
        reading, trimming = owner.reading, owner.trimming
        self._shorter = trimming.shorter.get(shape.cut) if trimming else None
        self.rows = len(self[owner.ids])
        self.replay = Replay(
            self[owner.ids],
            owner.mesh,
            keys.fold_in,
            reading.batch,
            owner.gathered(inputs),
            is_differentiated=reading.trained is not None,
        )

    def __getitem__(self, slot: Slot) -> Array:
        return getattr(self._inputs, slot.field)[slot.position]

    def given(self) -> Values:
        return {x: self[slot] for x, slot in self._owner.slots.items()}

    def run(
        self, results: Sequence[Value], prints: bool, given: Values | None = None
    ) -> list[Array]:
        """This microbatch's rows, or its part, of each of the stage's `results`."""
        owner, given = self._owner, self.given() if given is None else given
        shorter = self._shorter
        reading, own = (
            (shorter.reading, shorter.values) if shorter else (owner.reading, None)
        )
        wanted = [own[x] for x in results] if own else results
        nodes, reads = reading.stages.body(owner.stage, wanted, prints)
        names = {own[x]: x for x in given if x in own} if own else {x: x for x in given}
        env = {x: self._enter(names[x], given[names[x]]) for x in reads if x in names}
        replay = dataclasses.replace(
            self.replay, own_regions=self._own_regions(reading, nodes)
        )
        loud = dataclasses.replace(replay, silent=False)

        def step(node: Node, args: list[Array]) -> list[Array]:
            is_loud = prints and reading.stages.looped.get(node) == owner.stage
            return (loud if is_loud else replay).step(node, args)

        replay.run(nodes, env, wanted, step)
        found = []
        for x, short in zip(results, wanted, strict=True):
            array = jaxprs.read(env, short)
            array = shorter.extend(x, arrange.as_numbers(array)) if shorter else array
            array = arrange.export(x, array, self.rows)
            maker = owner.reading.partition.makers.get(x)
            if x.fact.summed and maker and maker.members:  # It is a mean.
                array = array.astype(
                    arrays.at_least_float32(array.dtype)
                ) * replay.share(maker)
            found.append(array)
        return found

    def once(self, x: Value, array: Array) -> Array:
        """Of what all microbatches have alike, the loop's sum takes the first's."""
        return self.replay.if_first(array) if x.fact.is_shared else array

    def exported(self, x: Value, array: Array, vanishes: bool = False) -> Output:
        """`x` as an output that the loop puts together again."""
        rule = "concat" if x.fact.rows else "sum"
        found = output("", self.once(x, array), jnp.zeros(()), rule)
        return dataclasses.replace(found, vanishes=vanishes)

    def _enter(self, x: Value, array: Array) -> Array:
        if x not in self._owner.reading.partition.makers:
            return array
        if x.fact.rows:
            array = self.replay.place(
                arrange.from_rows(array, x.fact.rows, len(x.shape)), x
            )
        return self._shorter.crop(x, array) if self._shorter else array

    @functools.cached_property
    def _arguments(self) -> Inputs:
        """The call's arrays, as `fun` would get them for this microbatch."""
        reading, given = self._owner.reading, self.given()
        if self._shorter:
            reading, own = self._shorter.reading, self._shorter.values
            given = {own[x]: y for x, y in given.items() if x in own}
        first = arrays.replicate(self.replay.ids)[0]

        def argument(x: Value) -> Array:
            if x.fact.keyed:
                return keys.fold_in(given[x], first)
            has_rows = x.hint and x.fact.is_shared and not x.fact.trained
            return (
                self.replay.convert(given[x], x, Fact(x.hint)) if has_rows else given[x]
            )

        return jax.tree.map(argument, reading.by_role())

    def call_fun(self, select: Callable[[PyTree], PyTree]) -> PyTree:
        """A part of what `fun` itself returns for this microbatch, without prints."""
        call, arguments = self._owner.reading.call, self._arguments

        def hidden(inputs: Inputs) -> object:
            return jit.hide(select(call.run(inputs)), checks.is_array)

        with _explaining(
            self.rows,
            "`carry_state=True`, 'stack' and the rules beside `skip_empty` need it",
        ):
            program, structure = jaxprs.trace(hidden, arguments)
        _refuse_draws(self._owner.reading, program)
        leaves = jaxprs.run(effects.silence(program), jax.tree.leaves(arguments))
        return jit.reveal(structure.unflatten(leaves))

    def _own_regions(self, reading: Reading, nodes: Sequence[Node]) -> dict[Node, Node]:
        """Each region's counterpart in a trace of this very microbatch."""
        if not (reading.regions and any(x.members for x in graph.walk(nodes))):
            return {}
        types = jax.tree.map(jax.typeof, self._arguments)
        with _explaining(
            self.rows, "The code inside `jaccum.rowwise()` is taken from it"
        ):
            own = regions.find(graph.build(_reading.trace(reading.call, types)[0]))
        return (
            dict(zip(reading.regions, own, strict=True))
            if len(own) == len(reading.regions)
            else {}
        )


def _refuse_draws(reading: Reading, own: jaxprs.Program) -> None:
    """A microbatch's `own` program would draw the first rows' numbers every time."""

    def draws(nodes: Iterable[Node]) -> list[Node]:
        return [x for x in graph.walk(nodes) if x.name == "random_bits"]

    total, every = reading.partition.total, draws(reading.partition.kinds)
    by_row = [x for x in every if any(n % total == 0 for n in x.outputs[0].shape)]
    if all(x.inputs[0].fact.keyed for x in by_row):
        return
    program = graph.build(own, regions=False)
    if found := draws(graph.needed(program.nodes, program.outputs)[0]):
        raise ValueError(
            "A carried state, or a leaf of `aux` with a rule, reads the random numbers "
            f"at {jaxprs.location(*found[0].path)}, and each microbatch would repeat "
            "the first one's. Name the key in `key_argnums`, or pass "
            'reduction="mean".'
        )


@contextlib.contextmanager
def _explaining(rows: int, reason: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        error.add_note(
            f"This is in a trace of `fun` for a microbatch of {rows} rows. {reason}. "
            "Pass all arrays with rows as arguments, take the number of rows from "
            "their shapes, and choose a `microbatch_size` for which `fun` can be "
            "traced, the last microbatch too."
        )
        raise
