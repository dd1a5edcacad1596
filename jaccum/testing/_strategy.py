"""`Strategy`: one way of distributing a training step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaccum._base import checks, jit
from jaccum._base.types import PyTree, Tree
from jaccum.testing import _devices

modes = ("eager", "jit")
"""The ways to run a strategy: operation by operation, or compiled."""

_AXIS = "replica"


@dataclasses.dataclass(frozen=True, repr=False)
class Strategy:
    """One way of distributing a step. It finds its devices when it runs.

    Attributes:
        name: What it prints as.

    Examples:
        >>> strategy = jaccum.testing.one_device_strategy
        >>> def step(total, batch):
        ...     return total + batch.sum(), batch.max()
        >>> carry, outputs = strategy.run(step, lambda: 0.0, [np.ones(2), np.ones(4)])
        >>> carry.tolist(), outputs.tolist()
        ([6.0], [[1.0, 1.0]])
    """

    name: str
    _platform: str | None = None
    _positions: tuple[int, ...] | None = (
        0,
    )  # `None` is all of the platform's devices.
    _mapping: Literal["shard_map", "pmap"] | None = None
    _carry_on_host: bool = False
    _steps_per_scan: int | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def axis_name(self) -> str | None:
        """The axis that the step is mapped over, or `None` if it is not mapped."""
        return None if self._mapping is None else _AXIS

    @property
    def num_replicas(self) -> int:
        """How many copies of the step run; 1 if it is not mapped."""
        if self._mapping is None:
            return 1
        return len(self._positions or _devices.available(self._platform)) or 1

    def run(
        self,
        step: Callable[[object, object], tuple[object, object]],
        init: Callable[[], object],
        batches: Sequence[object],
        *,
        mode: str = "jit",
    ) -> tuple[PyTree, PyTree]:
        """Runs `init`, and then `step` on each batch, on every replica.

        Args:
            step: `step(carry, batch) -> (carry, out)`. Where it is mapped, `jax.grad`
                inside it gives one replica's gradient.
            init: `init() -> carry`.
            batches: Global batches, which are split over the devices along axis 0.
            mode: One of `modes`.

        Returns:
            `(carry, outputs)` as NumPy arrays, shaped `[replica, ...]` and
                `[replica, step, ...]`. Random keys come back as their key data.

        Raises:
            unittest.SkipTest: If the hardware is absent.
        """
        if mode not in modes:
            raise ValueError(f"mode={mode!r} is not a mode. Pass one of {modes}.")
        devices = _devices.require(self.name, self._platform, self._positions)
        batches = list(batches)
        _check_batches(batches, len(devices))
        mesh = Mesh(np.array(devices), (_AXIS,))
        spec = PartitionSpec() if self._mapping is None else PartitionSpec(_AXIS)

        def hidden_step(carry: object, batch: object) -> PyTree:
            carry, out = step(jit.reveal(carry), batch)
            return _as_carry(carry), out

        def advance(carry: object, stacked: object) -> PyTree:
            if self._steps_per_scan:
                return jax.lax.scan(hidden_step, carry, stacked)
            carry, out = hidden_step(carry, _drop_axis(stacked))
            return carry, _add_axis(out)

        start = self._distribute(lambda: _as_carry(init()), mesh, mode)
        advance = self._distribute(advance, mesh, mode)
        outputs = []
        with jax.default_device(devices[0]):
            carry = start()
            for group in _groups(batches, self._steps_per_scan or 1):
                if self._carry_on_host:
                    carry = jax.device_put(carry, jax.local_devices(backend="cpu")[0])
                carry = jax.device_put(carry, NamedSharding(mesh, spec))
                carry, out = advance(carry, self._place(group, mesh))
                outputs.append(_to_numpy(out))
        joined = jax.tree.map(lambda *steps: np.concatenate(steps, axis=1), *outputs)
        return jit.reveal(_to_numpy(carry)), joined

    def _distribute(
        self, fun: Callable[..., object], mesh: Mesh, mode: str
    ) -> Callable[..., object]:
        """Maps `fun` over a leading replica axis of its arguments and results."""
        if self._mapping == "pmap":
            mapped = jax.pmap(
                lambda _, *args: fun(*args), _AXIS, devices=list(mesh.devices)
            )
            mapped = functools.partial(mapped, np.zeros(mesh.size))
            return mapped if mode == "jit" else jax.disable_jit()(mapped)

        def replica(*args: object) -> PyTree:
            return _add_axis(fun(*_drop_axis(args)))

        mapped = replica
        if self._mapping == "shard_map":
            # Without the checks, as under `pmap`, no gradient is summed implicitly.
            spec = PartitionSpec(_AXIS)
            mapped = jax.shard_map(
                replica, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
            )
        return jax.jit(mapped) if mode == "jit" else mapped

    def _place(self, group: list[object], mesh: Mesh) -> PyTree:
        """Lays out batches as `[replica, step, row, ...]` on the devices."""
        n = self.num_replicas
        spec = (None, None, _AXIS) if self._mapping is None else (_AXIS,)

        def stack(*steps: jax.Array) -> jax.Array:
            x = jnp.stack(steps)
            return x.reshape(len(x), n, x.shape[1] // n, *x.shape[2:]).swapaxes(0, 1)

        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.device_put(jax.tree.map(stack, *group), sharding)


def _as_carry(tree: Tree) -> Tree:
    """Hides what is not a number, such as an Equinox model's activation function."""
    return jit.hide(jit.numbers_to_arrays(tree))


def _add_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def _drop_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], tree)


def _to_numpy(tree: Tree) -> Tree:
    def convert(x: jax.Array) -> np.ndarray:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(convert, tree)


def _groups(batches: list[object], size: int) -> list[list[PyTree]]:
    """Runs of up to `size` batches of the same shapes, which can be stacked."""
    runs = itertools.groupby(batches, lambda batch: jax.tree.map(np.shape, batch))
    alike = [list(run) for _, run in runs]
    return [run[i : i + size] for run in alike for i in range(0, len(run), size)]


def _check_batches(batches: list[object], num_devices: int) -> None:
    if not batches:
        raise ValueError(
            "`batches` is empty. Pass a list of at least one global batch."
        )
    for path, leaf in jax.tree.leaves_with_path(batches):
        shape = np.shape(leaf)
        if not shape or shape[0] % num_devices:
            raise ValueError(
                f"{checks.leaf_name('batches', path)} has shape {shape}, which cannot "
                f"be split over {num_devices} device(s). Make axis 0 a multiple of "
                f"{num_devices}, with a mask for any padding."
            )
