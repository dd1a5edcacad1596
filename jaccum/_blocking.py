"""`ConditionalAccumulator`: a lock and a queue around the pure state."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaccum._base import checks, shield
from jaccum._base.arrays import promote
from jaccum._base.public import Public
from jaccum._base.types import PyTree
from jaccum._core import accumulator
from jaccum._core import sums as _sums
from jaccum._core.accumulator import AccumulatorState, Offer
from jaccum._core.rules import ReduceOp
from jaccum._rows.buffer import RowBuffer, is_buffer

# The state is private, so each gradient can be added in place.
_add_in_place = jax.jit(accumulator.add, donate_argnums=0)


class AccumulatorClosedError(RuntimeError, metaclass=Public):
    """Raised by a `ConditionalAccumulator` that has been closed."""


@dataclasses.dataclass(eq=False)
class _Taker:
    num_required: int
    timeout: float | None
    done: threading.Event = dataclasses.field(default_factory=threading.Event)
    # Once served: its result, and the window behind it, in case it cannot be delivered.
    grads: PyTree = None
    window: AccumulatorState | None = None


@shield.shielded
def _new_taker(num_required: int, timeout: float | None) -> _Taker:
    num_required = jax.device_get(num_required)
    checks.count("num_required", num_required)
    if timeout is not None:
        checks.scalar("timeout", timeout, "seconds", jnp.integer, jnp.floating)
        if not timeout >= 0:
            raise ValueError(
                f"`timeout` is {timeout}. Pass seconds that are not negative, or "
                "None to wait without a limit."
            )
        timeout = min(float(timeout), threading.TIMEOUT_MAX)
    return _Taker(int(num_required), timeout)


class ConditionalAccumulator:
    """An accumulator for threads, whose `take_grad` waits for enough fresh gradients.

    Every method is safe from any thread. As a context manager, it closes on exit.

    - Of several threads that wait, the first is served first. It gets all the gradients
      there are, from the `apply_grad` that completes its count.
    - A timeout or a wrong shape is an error in that thread. The gradients stay.
    - A call that Ctrl-C interrupts has taken effect wholly or not at all. Gradients
      about to be returned go back in, and the step stays advanced. To keep signals from
      the sum, the main thread's calls run on a thread named `jaccum`.
    - After `close()`, waiting threads, and later calls that would change something, get
      `AccumulatorClosedError`.

    Args:
        params: A tree of arrays or `ShapeDtypeStruct`s. The sum lives where they do.
        dtype: The sum's dtype, as in `init`.
        reduction: Whether `take_grad` gives the weighted mean or the weighted sum.
        max_rows: Which leaves to sum in row buffers, as in `init`.
        per_row: Average buffered rows one by one, as in `take`.
        name: Appears in error messages.

    Examples:
        >>> with jaccum.ConditionalAccumulator(jnp.zeros(())) as acc:
        ...     print(acc.apply_grad(1.0, 0), acc.apply_grad(3.0, 0))
        ...     print(acc.take_grad(2, timeout=10), acc.apply_grad(5.0, 0))
        True True
        2.0 False
    """

    def __init__(
        self,
        params: object,
        *,
        dtype: object = None,
        reduction: ReduceOp | str = "mean",
        max_rows: object = None,
        per_row: bool = False,
        name: str = "accumulator",
    ) -> None:
        state = accumulator.init(params, dtype=dtype, max_rows=max_rows)
        accumulator.check_per_row(per_row, accumulator.has_buffers(state))
        self._name = name
        self._reduction = ReduceOp(reduction)
        self._per_row = per_row
        self._home = _home(params, state)
        self._state: AccumulatorState = jax.device_put(
            state, jax.tree.map(self._placement, state)
        )
        # Shapes and dtypes to check gradients against without holding the lock.
        self._template = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            self._state,
        )
        self._count = self._step = 0  # The host's copies of the state's.
        self._takers: collections.deque[_Taker] = collections.deque()
        self._closed = False
        self._lock = threading.Lock()
        self._x64 = jax.enable_x64.value
        shield.start()

    @property
    def name(self) -> str:
        """The name given to the constructor."""
        return self._name

    @property
    def dtype(self) -> np.dtype:
        """The sum's dtype; the widest, if its leaves differ."""
        dtypes = [x.dtype for x in jax.tree.leaves(self._template.sum, is_buffer)]
        return promote(*dtypes or [jnp.float32])

    @property
    @shield.shielded
    def global_step(self) -> int:
        """The step that workers should tag their gradients with."""
        with self._lock:
            return self._step

    @property
    @shield.shielded
    def state(self) -> AccumulatorState:
        """A copy of the state, which stays valid. It can be read after `close`."""
        with self._lock, self._own_settings():
            return jax.block_until_ready(jax.tree.map(jnp.copy, self._state))

    @shield.shielded
    def apply_grad(
        self,
        grads: object,
        local_step: ArrayLike | None = None,
        *,
        weight: ArrayLike | None = None,
    ) -> bool:
        """Adds a gradient unless it is stale, and serves the taker that it completes.

        Args:
            grads: As in `apply`, on the host or on any local device.
            local_step: The `global_step` that it was computed at. By default it is up
                to date.
            weight: As in `apply`.

        Returns:
            Whether it was accepted.

        Raises:
            AccumulatorClosedError: After `close`.
        """
        with self._own_settings():
            offered = accumulator.offer(self._template, grads, local_step, weight)
            # Deciding on the host means that no call waits for the device's answer.
            local_step, weight = (
                x if checks.on_host(x) else np.asarray(jax.device_get(x))
                for x in (offered.local_step, offered.weight)
            )
            grads = _sums.map_sums(self._fetch, self._template.sum, offered.grads)
            with self._lock:
                self._check_open()
                if not accumulator.accepts(self._step, local_step, weight):
                    return False
                self._state = _add_in_place(self._state, Offer(grads, weight=weight))
                self._count += 1
                if any(map(checks.on_host, jax.tree.leaves(grads))):
                    # JAX may read NumPy's memory in place, and the caller may reuse it.
                    self._state.count.block_until_ready()
                self._serve()
        return True

    def take_grad(self, num_required: int, timeout: float | None = None) -> PyTree:
        """Waits for enough gradients, takes them all, and advances the global step.

        Takers are served first come, first served. A timeout or an interrupt leaves
        every gradient in the accumulator.

        Args:
            num_required: How many accepted gradients to wait for.
            timeout: The longest wait, in seconds. By default there is no limit.

        Returns:
            The gradient, as from `take`.

        Raises:
            TimeoutError: If the time runs out first.
            AccumulatorClosedError: If the accumulator is closed first.
        """
        taker = _new_taker(num_required, timeout)
        withdraw = shield.prepare(lambda: self._withdraw(taker))
        try:
            self._enqueue(taker)
            shield.wait(taker.done, taker.timeout)
            return self._collect(taker)
        except BaseException:
            withdraw()
            shield.drain()
            raise

    @shield.shielded
    def num_accumulated(self) -> int:
        """Counts the gradients accepted since the last take."""
        with self._lock:
            return self._count

    @shield.shielded
    def set_global_step(self, step: ArrayLike) -> None:
        """Sets the global step, as `jaccum.set_global_step` does."""
        with self._lock, self._own_settings():
            self._check_open()
            self._store(accumulator.set_global_step(self._state, jax.device_get(step)))

    def close(self) -> None:
        """Wakes every taker with `AccumulatorClosedError`, and refuses further work.

        It waits for nothing, so a signal handler may call it.
        """
        shield.prepare(self._dismiss)()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _own_settings(self) -> Iterator[None]:
        """Sets aside the calling thread's mesh and precision, which may be others."""
        # A NaN check would raise after the sum has been donated, and so destroy it.
        with (
            jax.set_mesh(getattr(self._home, "mesh", None)),
            jax.enable_x64(self._x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            yield

    def _placement(self, x: jax.Array) -> jax.sharding.Sharding:
        """Keeps a dense sum's sharding, and puts all else on the same devices."""
        same = x.sharding.device_set == self._home.device_set
        return x.sharding if same else self._home

    def _fetch(self, total: jax.ShapeDtypeStruct | RowBuffer, value: object) -> object:
        """Moves what is on another device to the sum's."""
        target = self._home
        if isinstance(total, jax.ShapeDtypeStruct) and isinstance(value, jax.Array):
            target = total.sharding
        return jax.tree.map(
            lambda x: (
                x
                if checks.on_host(x) or x.sharding == target
                else jax.device_put(x, target)
            ),
            value,
        )

    @shield.shielded
    def _enqueue(self, taker: _Taker) -> None:
        with self._lock, self._own_settings():
            self._check_open()
            self._takers.append(taker)
            self._serve()

    @shield.shielded
    def _collect(self, taker: _Taker) -> PyTree:
        with self._lock:
            if taker.window is not None:
                return taker.grads
            self._check_open()
            # Leave the queue under this lock, or it could be served meanwhile.
            self._takers.remove(taker)
            raise TimeoutError(
                f"{self._name!r} holds {self._count} of {taker.num_required} "
                f"gradients after {taker.timeout} s. They are kept: call "
                "`take_grad` again, or require fewer."
            )

    def _dismiss(self) -> None:
        with self._lock:
            self._closed = True
            while self._takers:
                self._takers.popleft().done.set()

    def _withdraw(self, taker: _Taker) -> None:
        """Forgets a taker that has stopped waiting, and returns what it was served."""
        with self._lock, self._own_settings():
            if taker in self._takers:
                self._takers.remove(taker)
            taker.done.set()
            if taker.window is not None:
                self._store(accumulator.combine(self._state, taker.window))
            self._serve()

    # The caller of the methods below holds the lock.

    def _check_open(self) -> None:
        if self._closed:
            raise AccumulatorClosedError(
                f"{self._name!r} is closed. Its `state` holds what was not taken."
            )

    def _store(self, state: AccumulatorState) -> None:
        self._state, self._count, self._step = state, int(state.count), int(state.step)

    def _serve(self) -> None:
        # A take empties the accumulator, so at most one taker can be served.
        if self._takers and self._count >= self._takers[0].num_required:
            taker, window = self._takers[0], self._state
            grads, _, state = accumulator.take(
                window, reduction=self._reduction, per_row=self._per_row
            )
            self._store(state)
            taker.grads, taker.window = grads, window
            self._takers.popleft().done.set()


def _home(params: object, state: AccumulatorState) -> jax.sharding.Sharding:
    """The parameters' devices, each with a whole copy."""
    given = [getattr(x, "sharding", None) for x in jax.tree.leaves(params)]
    shardings = [s for s in given if s is not None] or [state.count.sharding]
    widest = max(shardings, key=lambda sharding: len(sharding.device_set))
    if isinstance(widest, NamedSharding):
        return NamedSharding(widest.mesh, PartitionSpec())
    return widest
