"""Reading `fun`: its trace for the whole batch, partitioned into loops."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaccum._base import checks, jit, keys, mapped
from jaccum._base.types import Axes, PyTree, Shaped
from jaccum._call import results
from jaccum._call.call import Call, Inputs
from jaccum._call.settings import Settings
from jaccum._core.loss import Loss, is_loss
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import effects, jaxprs
from jaccum._jaxpr.jaxprs import Program, Structure
from jaccum._loop import prepare
from jaccum._partition import constants, graph, outside, regions, rewrites, twins
from jaccum._partition.graph import Fact, Graph, Node, Rows, Value
from jaccum._partition.partition import Partition
from jaccum._partition.replay import Batch
from jaccum._partition.stages import Stages


class Returned(NamedTuple):
    """What `fun` returns for the whole batch. `microbatch`'s has only an `aux`.

    Attributes:
        total: The loss as one scalar.
        state: It is `None` if it is carried.
        aux: It has `None` for the leaves that are asked of each microbatch.
    """

    loss: PyTree
    total: PyTree
    state: PyTree
    aux: PyTree


class LossTerm(NamedTuple):
    """A term of a `Loss`, in a program."""

    value: Value
    weight: Value
    reduction: ReduceOp


def own_rules(settings: Settings, aux: object) -> list[str | None]:
    """For each leaf of `aux` that is not to be the whole batch's, its rule."""
    given = checks.broadcast_prefix(
        "aux_reduction", settings.aux_reduction, "aux", aux, is_loss
    )
    return [x if x == "stack" or settings.skip_empty else None for x in given]


def run_whole(call: Call, inputs: Inputs) -> PyTree:
    """`call.run` on the whole batch, as the only replica if `fun` has collectives."""
    try:
        return call.run(inputs)
    except NameError:
        if not call.replicas.unbound:
            raise

    def alone(axes: Axes) -> object:
        if not axes:
            return jit.hide(call.run(inputs), checks.is_array)
        one = jax.vmap(lambda: alone(axes[1:]), axis_name=axes[0], axis_size=1)
        return jax.tree.map(lambda x: x[0], one())

    return jit.reveal(alone(call.replicas.unbound))


def scalar(loss: Loss | Array) -> Array:
    terms = loss.terms if isinstance(loss, Loss) else [Loss(loss, 1)]
    for term in terms:
        results.check_loss("The loss", term.value, term.weight)
        results.check_float(term.value)
    return jnp.asarray(loss.value if isinstance(loss, Loss) else loss)


def trace(call: Call, types: Inputs) -> tuple[Program, Structure]:
    """The program of a `Returned`, whose inputs are the leaves of `Inputs`."""
    settings = call.settings

    def returned(inputs: Inputs) -> Returned:
        result = run_whole(call, inputs)
        if call.num_rows == 1 or lax.axis_size(call.replicas.bound) > 1:
            result = jit.numbers_to_arrays(result, jit.is_number)  # Such as `len(x)`.
        if not settings.has_loss:
            return jit.hide(Returned(None, None, None, result), checks.is_array)
        loss, state, aux = results.unpack(settings, result)
        total, state = scalar(loss), None if settings.carry_state else state
        leaves, structure = jax.tree.flatten(aux, is_loss)
        pairs = zip(leaves, own_rules(settings, aux), strict=True)
        aux = structure.unflatten(ASKED if rule else x for x, rule in pairs)
        loss, state = jit.numbers_to_arrays((loss, state))
        return jit.hide(Returned(loss, total, state, aux), checks.is_array)

    return jaxprs.trace(returned, types)


ASKED = "asked of each microbatch"


def with_rows(call: Call, types: Inputs, count: int, also: dict[int, Rows]) -> Inputs:
    """The `types` for `count` rows, which some shared inputs `also` have."""

    def resize(x: Shaped, rows: Rows) -> ShapedArray:
        shape = list(x.shape)
        shape[rows.axis] = shape[rows.axis] // rows.total * count
        return mapped.type_of(x).update(shape=tuple(shape))

    total = types.rows[0].shape[call.row_axes[0]]
    pairs = zip(types.rows, call.row_axes, strict=True)
    return types._replace(
        rows=[resize(x, Rows(total, axis)) for x, axis in pairs],
        shared=[
            resize(x, also[i]) if i in also else x for i, x in enumerate(types.shared)
        ],
    )


@dataclasses.dataclass(frozen=True)
class Reading:
    """One call's program.

    Attributes:
        inputs: The call's arrays, with this replica's keys.
        types: Those that were traced.
        regions: Those of the code inside `rowwise`, in order.
        names_axis: Whether `fun` is written for one of the replicas that the caller
            has mapped over.
        batch: The whole batch, if it has other rows than were traced.
        also: The shared inputs that were traced with rows.
    """

    call: Call
    inputs: Inputs
    types: Inputs
    trained: Collection[int] | None
    structure: Structure
    partition: Partition
    stages: Stages
    regions: Sequence[Node]
    names_axis: bool
    batch: Batch | None
    program: Program
    also: Collection[int]

    @property
    def shared_axes(self) -> Axes:
        """The mapped axes whose replicas' rows are one batch."""
        bound = self.call.replicas.bound
        return () if self.names_axis or lax.axis_size(bound) == 1 else bound

    @property
    def own_axes(self) -> Axes:
        """Those whose replicas each have a batch of their own."""
        return () if self.shared_axes else self.call.replicas.bound

    @property
    def values(self) -> Returned:
        """What `fun` returns, with a `Value` for each array."""
        return self.returned(self.partition.outputs)

    @property
    def terms(self) -> list[LossTerm]:
        """Those of the loss, if it is a `Loss`."""
        found = self.values.loss.terms if is_loss(self.values[0]) else ()
        return [LossTerm(x.value, x.weight, x.reduction) for x in found]

    def returned(self, leaves: Sequence[object]) -> Returned:
        return jit.reveal(self.structure.unflatten(leaves))

    def by_role(self) -> PyTree:
        """An `Inputs` with the program's `Value` for each of the call's arrays."""
        return jax.tree.structure(self.inputs).unflatten(self.partition.inputs)


def read(
    call: Call, trained: Collection[int] | None, in_window: bool = False
) -> Reading:
    """Takes the positions of the `trained` shared inputs. `None` is every float."""
    bound, inputs = call.replicas.bound, call.inputs
    if bound:
        inputs = inputs._replace(
            keys=[keys.fold_in(x, lax.axis_index(bound)) for x in inputs.keys]
        )
    floats = {i for i, x in enumerate(inputs.shared) if checks.is_inexact_array(x)}
    varied = prepare.vary(inputs, floats if trained is None else trained, bound)
    types = jax.tree.map(jax.typeof, varied)
    is_part = in_window or lax.axis_size(bound) > 1
    # For one row JAX leaves out the very operations that show where the rows are.
    if is_part and call.num_rows == 1:
        first = (
            sum(x is not None for x in call.param_positions()) * call.settings.has_loss
        )
        single = {
            i: Rows(1, 0)
            for i, x in enumerate(types.shared)
            if i >= first and x.shape[:1] == (1,)
        }
        for also in [single, {}] if single else [{}]:
            with contextlib.suppress(Exception):
                two = with_rows(call, types, 2, also)
                found = for_types(call, inputs, two, trained, is_part, also)
                if not found.names_axis and first_meeting(found) is None:
                    return found
    return for_types(call, inputs, types, trained, is_part)


def for_types(
    call: Call,
    inputs: Inputs,
    types: Inputs,
    trained: Collection[int] | None,
    is_part: bool,
    also: Collection[int] = (),
) -> Reading:
    """Reads `fun` for `types`, in which some shared inputs `also` have rows.

    If the call `is_part` of a batch, a second trace shows which numbers count rows.
    """
    (program, structure), bound = trace(call, types), call.replicas.bound
    total, size = types.rows[0].shape[call.row_axes[0]], call.settings.microbatch_size
    names_axis = effects.names_axes(program, bound)
    rows = call.num_rows * (1 if names_axis else lax.axis_size(bound))
    are_replicas = rows > call.num_rows
    facts = _facts(call, types, trained, also)

    def partition(whole: Graph, twin_rows: int | None = None) -> Partition:
        for node in whole.nodes if trained is None else ():
            for x in node.inputs:  # `microbatch` differentiates what `fun` closes over.
                if isinstance(x.constant, Array) and x.is_inexact:
                    x.fact = Fact(trained=True, active=True)
        resumes = call.settings.trim is None
        return Partition(
            whole,
            facts,
            total,
            twin_rows=twin_rows,
            are_replicas=are_replicas,
            resumes=resumes,
            is_whole=resumes and not is_part,
        )

    whole, twin_rows = graph.build(program), None
    if (found := regions.find(whole)) or is_part:
        sizes = [rows] if rows > total else [2 * total, *[total // 2] * (total > 3)]
        others = [i for _, i in call.other_leaves() if is_part and not names_axis]
        reduced = outside.only_reduced(whole, others, total)
        given = {i: Rows(total, 0) for i in (*also, *reduced)}
        twin_rows = _pair_twin(call, types, whole, sizes, given)
        if twin_rows is None:
            hinted = partition(graph.build(program, regions=False)).inputs
            more = {
                i: x.hint
                for i, x in enumerate(hinted[: len(types.shared)])
                if x.hint and not x.fact.trained
            }
            twin_rows = (
                _pair_twin(call, types, whole, sizes, given | more) if more else None
            )
        if twin_rows is None and found:
            whole, found = graph.build(program, regions=False), []
    parts = partition(whole, twin_rows)
    batch = Batch(total, twin_rows, rows) if are_replicas or rows != total else None
    if are_replicas:
        constants.mark_means(list(parts.kinds), total)
    is_free = batch is None and call.settings.trim is None
    share = min(1, (size or total) * call.replicas.count(call.replicas.mapped) / total)
    stages = Stages(
        parts, share if is_free else None, stores=call.settings.trim is None
    )
    return Reading(
        call,
        inputs,
        types,
        trained,
        structure,
        parts,
        stages,
        found,
        names_axis,
        batch,
        program,
        also,
    )


def _facts(
    call: Call, types: Inputs, trained: Collection[int] | None, also: Collection[int]
) -> list[Fact]:
    total = types.rows[0].shape[call.row_axes[0]]
    records = (
        checks.mask("keep_max", call.settings.keep_max, call.params) if trained else []
    )
    records = (
        set(itertools.compress(call.param_positions(), records)) if trained else ()
    )

    def is_float(x: Shaped) -> bool:
        return Value(mapped.type_of(x)).is_inexact

    def shared(i: int, x: Shaped) -> Fact:
        on = is_float(x) if trained is None else i in trained
        return Fact(
            Rows(total, 0) if i in also else None,
            trained=on,
            active=on,
            record=i in records,
        )

    pairs = zip(types.rows, call.row_axes, strict=True)
    return [
        *itertools.starmap(shared, enumerate(types.shared)),
        *(
            Fact(Rows(total, a), active=trained is None and is_float(x))
            for x, a in pairs
        ),
        *[Fact(keyed=True)] * len(types.keys),
        # A carried state may come to depend on the parameters.
        *[Fact(trained=call.settings.carry_state)] * len(types.state),
    ]


def _pair_twin(
    call: Call, types: Inputs, whole: Graph, sizes: Sequence[int], also: dict[int, Rows]
) -> int | None:
    """Pairs `whole` with its trace for one of `sizes`, and returns that size.

    Half the rows serve a `fun` that caps the batch size, or slices its batch to one.
    """
    found: list[tuple[int, int, Graph]] = []
    for size in sizes:
        with contextlib.suppress(Exception):
            twin = graph.build(trace(call, with_rows(call, types, size, also))[0])
            found.append((abs(len(twin.nodes) - len(whole.nodes)), size, twin))
            if not found[-1][0]:
                break
    if not found:
        return None
    _, size, twin = min(found, key=lambda x: x[0])
    twins.pair(whole, twin, types.rows[0].shape[call.row_axes[0]], size)
    return size


def first_meeting(reading: Reading) -> tuple[jaxprs.Equation, ...] | None:
    """Where rows first meet in another way than in a sum, a maximum or a minimum."""
    batch, mixed_at = reading.batch, reading.partition.mixed_at
    has_numbers = batch is not None and batch.twin == batch.rows
    for node in graph.walk(reading.partition.kinds):
        has_rows = any(x.fact.rows for x in node.inputs)
        has_rows |= any(map(twins.growing, node.outputs))
        if node in mixed_at and has_rows and not rewrites.is_extreme(node):
            return mixed_at[node]
        values = (*node.inputs, *node.outputs)
        if node.path and any(
            twins.is_irregular(x) or (x.exponent is None and not has_numbers)
            for x in values
        ):
            return node.path
    return None
