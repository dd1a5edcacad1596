"""A window of gradients: what enters it, when it closes, and what closing does."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaccum._base import checks, mapped
from jaccum._base.arrays import cast_like, on_device, store_like, vary_like
from jaccum._base.types import (
    Axes,
    Path,
    PyTree,
    Shaped,
    Tree,
)
from jaccum._core import accumulator, align
from jaccum._core import sums as _sums
from jaccum._core.accumulator import Offer
from jaccum._core.rules import Largest, ReduceOp
from jaccum._core.sums import LeafSum
from jaccum._optimizer import gate, keywords, lookahead
from jaccum._optimizer import inner as _inner
from jaccum._optimizer.calls import OfLoss
from jaccum._optimizer.inner import Leaves
from jaccum._optimizer.lazy import holds_lazy
from jaccum._optimizer.state import WindowState, new_window
from jaccum._rows import merging, slices
from jaccum._rows.buffer import is_buffer
from jaccum._rows.updates import apply_updates

Every = ArrayLike | Callable[[Array], ArrayLike]
Divisor = Callable[[Array], Array]
ShouldSkip = Callable[[PyTree, Array, PyTree], tuple[ArrayLike, object]]

# The fields that only a closing call changes, once the gradient is added.
_CLOSING_FIELDS = (
    "global_step",
    "inner_state",
    "value_sum",
    "value_weight",
    "last_value",
)


class Decision(NamedTuple):
    """What all replicas agree on in one call.

    Attributes:
        ready: Whether the window closes.
        run: Whether it closes with some weight, so that the inner optimizer runs.
        weight: What the sum of all replicas' gradients is divided by.
        dropped: How many replicas dropped this call's gradient.
        divisor: The loss's guard on its count, which `weight` has been through.
    """

    ready: Array
    run: Array
    weight: Array
    dropped: Array
    divisor: Divisor | None


def check_every(name: str, every: object) -> ArrayLike:
    every = checks.scalar(
        name, every, "a number of gradients", jnp.integer, jnp.floating
    )
    too_small = checks.on_host(every) and not every >= 1 - 1e-6
    return checks.count(name, every if too_small else accumulator.ceil_count(every))


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """The settings of one `accumulate`, and the steps that they define.

    `add` is one replica's work, and communicates nothing. `emit` and `apply` join the
    replicas: the mapped `axes`, or the leading axis of a state that has one.
    """

    inner: optax.GradientTransformationExtraArgs
    every: Every
    reduction: ReduceOp
    dtype: object
    axes: Axes
    should_skip: ShouldSkip | None
    max_rows: object
    per_row: bool
    frozen: object
    keep_max: object

    def init(self, params: optax.Params) -> WindowState:
        inner_state = self.inner.init(params)
        empty = accumulator.empty(
            lookahead.unwrap(params, inner_state).params,
            self.dtype,
            0,
            self.axes,
            self.max_rows,
            self.frozen,
            self.keep_max,
        )
        # `optax.tree_map_params` calls this on a node that holds nothing, and maps what
        # is made of it. A sum with row buffers, maxima or gaps has to stay whole.
        special = jax.tree.leaves([self.max_rows, self.frozen, self.keep_max])
        if any(special) and _is_bare_node(params):
            empty = empty._replace(sum=0)
        return new_window(empty, inner_state)

    @property
    def is_single(self) -> bool:
        """Whether every call closes it."""
        every = self.every
        return not callable(every) and checks.on_host(every) and bool(every == 1)

    def check_loss(self, loss: OfLoss) -> None:
        """Refuses the loss of a `train_step` that this window cannot add up."""
        if loss.is_read and self.is_single:
            return
        if loss.obstacle:
            raise ValueError(loss.obstacle)
        ours, theirs = self.reduction.value, loss.reduction.value
        if loss.reduction is not self.reduction:
            raise ValueError(
                f"The loss is a {theirs} over rows, but the window takes the {ours} of "
                "its calls, which is not the big batch's gradient. Pass "
                f'reduction="{theirs}" to `accumulate`. If the {ours} of the calls\' '
                f'losses is meant, pass reduction="{ours}" to `train_step`, and to any '
                "`reduce_loss`."
            )

    def total_weight(self, state: WindowState) -> Array:
        """That of all replicas' open windows."""
        return self._total([state.grad_weight], state)[0]

    def leaves(self, state: WindowState, params: object, *grads: object) -> Leaves:
        """Reads the masks, and refuses a state that was made with other ones."""
        trained, depth = lookahead.unwrap(params, state.inner_state)
        held = dict(jax.tree.leaves_with_path(trained))
        given = {
            path: x
            for part in grads
            for path, x in jax.tree.leaves_with_path(part, slices.is_sparse)
            if checks.is_numeric(x) or slices.is_sparse(x)
        }

        sums = state.accumulator.sum

        def like(path: Path, total: LeafSum | None) -> object:
            x = (
                held[path]
                if checks.is_numeric(held.get(path))
                else given.get(path, total)
            )
            if slices.is_sparse(x) or _sums.is_total(x):
                return jax.ShapeDtypeStruct(slices.shape_of(x), slices.dtype_of(x))
            return x

        def masked(name: str, mask: object) -> dict[Path, Shaped]:
            if mask is None:
                return {}
            tree = jax.tree.map_with_path(like, sums, is_leaf=_inner.is_slot)
            flags = checks.mask(name, mask, tree)
            pairs = zip(jax.tree.leaves_with_path(tree), flags, strict=True)
            return dict(pair for pair, flag in pairs if flag)

        frozen = masked("frozen", self.frozen)
        largest = masked("keep_max", self.keep_max)
        for path, total in jax.tree.leaves_with_path(sums, _inner.is_slot):
            if path in frozen or (total is None and path not in given):
                continue
            if total is None or isinstance(total, Largest) != (path in largest):
                raise ValueError(
                    f"The state's sum for {checks.leaf_name('grads', path)} was made "
                    "with another `frozen` or `keep_max`, or without this leaf. When "
                    "a window has just closed, give the state this optimizer's sums: "
                    "`state._replace(grad_sum=tx.init(params).grad_sum)`."
                )
        dtypes = {path: slices.dtype_of(x) for path, x in given.items()}
        return Leaves(held, dtypes, frozen, depth)

    def offer(
        self,
        state: WindowState,
        grads: object,
        params: object,
        local_step: ArrayLike | None,
        weight: ArrayLike | None,
    ) -> tuple[Offer, PyTree]:
        """Checks a gradient, and splits it into the summed and the frozen leaves."""
        check_state(state)
        opened = state.accumulator
        accumulator.check_state(opened)
        frozen = None
        if self.frozen is not None:
            paths = self.leaves(state, params, grads).frozen
            frozen, grads = _partition(grads, lambda path, _: path in paths)
        offered = accumulator.offer(opened, grads, local_step, weight)
        per_replica = mapped.checked(mapped.bound_axes(self.axes))
        if not checks.is_host_zero(offered.weight):
            align.refuse_presummed(offered.grads, per_replica)
        return offered, frozen

    def check_skip(self, state: WindowState, offered: Offer, params: object) -> Offer:
        """Lets `should_skip` decide on a gradient."""
        if holds_lazy(state.inner_state):
            _require_buffers(state.grad_sum, offered.grads)
        if self.should_skip is None:
            return offered
        grads = merging.values_only(offered.grads)
        if self.should_skip is optax.skip_not_finite:
            # optax counts the bad values, in an int32 copy of the whole gradient.
            finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(grads)]
            return offered._replace(where=jnp.all(jnp.array(finite, bool)))
        skip, _ = self.should_skip(grads, state.global_step, on_device(params))
        skip = checks.flag("should_skip(...)[0]", skip)
        return offered._replace(where=jnp.logical_not(skip))

    def add(
        self, state: WindowState, offered: Offer, value: Array | None
    ) -> WindowState:
        """Adds one replica's gradient and value to its open window."""
        before = state.accumulator
        sums, count, _, weight = accumulator.add(before, offered)
        state = state._replace(grad_sum=sums, grad_count=count, grad_weight=weight)
        if value is None:
            return state
        values = before._replace(sum=state.value_sum, weight=state.value_weight)
        values = accumulator.add(values, offered._replace(grads=value))
        return state._replace(value_sum=values.sum, value_weight=values.weight)

    def emit(
        self,
        state: WindowState,
        offered: Offer,
        frozen: object,
        params: object,
        value: Array | None,
        extra_args: dict[str, object],
        flush: Array,
        divisor: Divisor | None,
    ) -> tuple[PyTree, WindowState]:
        """optax's `update`: returns the updates, which are zeros on an idle call."""
        old, offered = fetch(state), on_device(offered)
        leaves = self.leaves(old, params, offered.grads, frozen)
        offered = self.check_skip(old, offered, params)
        # The gate chooses when to add dense gradients. Rows are added in place, now.
        dense, rows = _partition(offered.grads, lambda _, x: not slices.is_sparse(x))
        new = self.add(old, offered._replace(grads=rows), value)
        *_, factor = accumulator.admit(old.accumulator, offered)
        decision = self._agree(old, new, flush, divisor)

        def close(sums: object) -> tuple[PyTree, PyTree]:
            total, valued = _sums.over_replicas(sums, self.axes), value is not None
            return self._close(new, total, decision, params, leaves, valued, extra_args)

        updates, sums, kept = gate.emit(
            decision.run,
            lambda sums: _sums.add(sums, dense, factor),
            lambda sums: self._divide(sums, decision),
            close,
            new.grad_sum,
            _closing_fields(new),
            mapped.varying(params),
        )
        sums = _sums.clear(sums, decision.ready)
        new = _end_call(new._replace(grad_sum=sums, **kept), decision, state)
        return leaves.replace_untrained(updates, _sums.nothing_like), new

    def apply(
        self,
        old: WindowState,
        new: WindowState,
        params: object,
        leaves: Leaves,
        join: Callable[[object], object],
        flush: ArrayLike,
        extra_args: dict[str, object],
        divisor: Divisor | None,
        vanishes: bool,
    ) -> tuple[PyTree, WindowState]:
        """Ends a call that has added to `old`, and updates `params` if it closes.

        An idle call neither reads nor writes them.

        Args:
            old: The state that the call began with.
            new: That state after `fetch` and `add`.
            params: The parameters.
            leaves: What is known of the gradient.
            join: Makes one sum of all replicas' sums.
            flush: Whether to close the window, however full it is.
            extra_args: The caller's keywords for the inner optimizer.
            divisor: From the total weight, what the sum is divided by.
            vanishes: Whether a window of weight 0 is sure to hold zeros.
        """
        decision = self._agree(fetch(old), new, flush, divisor)
        moving = leaves.replace_untrained(params, lambda _: None)

        def close(total: object) -> PyTree:
            given, start = (
                _inner.like_gradients(on_device(x), total, leaves.depth)
                for x in (params, moving)
            )
            updates, kept = self._close(
                new, total, decision, given, leaves, True, extra_args
            )
            updates = leaves.replace_untrained(updates, lambda _: None)
            return cast_like(apply_updates(start, updates), moving), kept

        sums, (moved, kept) = gate.replace(
            decision.run,
            join,
            lambda sums: self._divide(sums, decision),
            close,
            new.grad_sum,
            (moving, _closing_fields(new)),
        )
        if not vanishes:
            sums = gate.discard(decision.ready & ~decision.run, sums)
        return moved, _end_call(new._replace(grad_sum=sums, **kept), decision, old)

    def _total(self, scalars: Sequence[ArrayLike], state: WindowState) -> list[Array]:
        """Sums scalars over the replicas, in one collective."""
        like, bound = state.grad_weight, tuple(filter(mapped.is_bound, self.axes))
        if like.ndim:
            rows = [jnp.astype(x, like.dtype) + jnp.zeros_like(like) for x in scalars]
            scalars = list(_sums.over_leading_axis(jnp.stack(rows, 1)))
        return mapped.psum_scalars(list(scalars), like.dtype, bound)

    def _agree(
        self,
        old: WindowState,
        new: WindowState,
        flush: ArrayLike,
        divisor: Divisor | None,
    ) -> Decision:
        every = self.every
        if callable(every):
            every = check_every("every(step)", every(old.global_step))
        dtype = new.grad_weight.dtype
        surplus = new.grad_count.astype(dtype) - jnp.astype(every, dtype)
        dropped = 1 - (new.grad_count - old.grad_count)
        surplus, flushes, weight, dropped = self._total(
            [surplus, flush, new.grad_weight, dropped], new
        )
        ready = (surplus >= 0) | (flushes > 0)
        return Decision(
            ready,
            ready & (weight > 0),
            divisor(weight) if divisor else weight,
            dropped.astype(jnp.int32),
            divisor,
        )

    def _divide(self, sums: Tree, decision: Decision) -> Tree:
        """Finishes the dense sums of a closing window, which keep their types."""
        weight = jnp.where(decision.run, decision.weight, 1)
        return _sums.map_sums(
            lambda x: (
                x if _sums.is_total(x) else _sums.finish(x, weight, self.reduction)
            ),
            sums,
        )

    @jax.named_scope("jaccum.close_window")
    def _close(
        self,
        state: WindowState,
        total: object,
        decision: Decision,
        params: object,
        leaves: Leaves,
        valued: bool,
        extra_args: dict[str, object],
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """Runs the inner optimizer on the replicas' joined and divided `total`.

        Returns its updates, and the new `_CLOSING_FIELDS` fields.
        """
        total = _sums.map_sums(
            lambda x: (
                _sums.finish(x, decision.weight, self.reduction, self.per_row)
                if _sums.is_total(x)
                else x
            ),
            total,
        )
        values = [state.value_sum, state.value_weight]
        value_sum, value_weight = self._total(values, state)
        value_weight = (
            decision.divisor(value_weight) if decision.divisor else value_weight
        )
        value = _sums.finish(value_sum, value_weight, self.reduction)
        updates, inner_state = keywords.update(
            self.inner,
            _inner.gradient(total, leaves, state.inner_state),
            on_device(state.inner_state),
            on_device(params),
            {"value": value} if valued else {},
            extra_args,
        )
        value_sum, value_weight = _sums.clear(values, decision.run)
        closed = state._replace(
            global_step=state.global_step + 1,
            inner_state=_inner.keep_types(inner_state, state.inner_state, leaves),
            value_sum=value_sum,
            value_weight=value_weight,
            last_value=value,
        )
        return updates, _closing_fields(closed)


def check_state(state: object) -> None:
    if not isinstance(state, WindowState):
        raise TypeError(
            f"`state` is {checks.describe(state)}. Pass the `WindowState` from "
            "this transformation's `init`, or from `jaccum.from_multi_steps`."
        )


def _is_bare_node(x: object) -> bool:
    """Whether `x` is a pytree node without children, and no empty container."""
    structure = jax.tree.structure(x)
    is_empty = (structure.num_nodes, structure.num_leaves) == (1, 0)
    return is_empty and not isinstance(x, Collection | None)


def _closing_fields(state: WindowState) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in _CLOSING_FIELDS}


def fetch(state: WindowState) -> WindowState:
    """Brings what every call needs out of host memory. The inner state can wait."""
    fetched = on_device(
        state._replace(grad_sum=state.accumulator.sum, inner_state=None)
    )
    return fetched._replace(inner_state=state.inner_state)


def _end_call(state: WindowState, decision: Decision, like: WindowState) -> WindowState:
    """Ends a call. A window of weight 0 has not run `_close`, to clear its value."""
    scalars = state.grad_count, state.grad_weight, state.value_sum
    count, weight, value_sum = _sums.clear(scalars, decision.ready)
    state = state._replace(
        value_sum=value_sum,
        grad_count=count,
        grad_weight=weight,
        updated=decision.run,
        dropped=state.dropped + decision.dropped,
    )
    state = jax.tree.structure(like).unflatten(jax.tree.leaves(state))
    return store_like(vary_like(state, like), like)


def _partition(
    grads: object, chosen: Callable[[Path, object], bool]
) -> tuple[PyTree, PyTree]:
    """Returns the chosen leaves and the others, each with `None` in the gaps."""

    def part(wanted: bool) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, x: x if chosen(path, x) == wanted else None,
            grads,
            is_leaf=slices.is_sparse,
        )

    return part(True), part(False)


def _require_buffers(sums: object, grads: object) -> None:
    def check(path: Path, total: LeafSum, grad: object) -> None:
        if slices.is_slices(grad) and not is_buffer(total):
            raise ValueError(
                f"{checks.leaf_name('grads', path)} is `IndexedSlices`, but its sum "
                "is dense, so `lazy` would update every row. Give it a `max_rows` in "
                "`accumulate`: the most distinct rows that one window can touch."
            )

    jax.tree.map_with_path(check, sums, grads, is_leaf=_sums.is_total)
