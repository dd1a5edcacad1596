"""Adding and removing the leading replica axis of a training state."""

from collections.abc import Callable
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
from jax.core import Tracer

from jaccum._base import checks
from jaccum._base.arrays import on_device, replicate
from jaccum._base.types import PyTree, Tree
from jaccum._core import sums as _sums
from jaccum._core.accumulator import AccumulatorState
from jaccum._optimizer.state import WindowState

# The fields that differ between replicas. An accumulator inside `inner_state` sees
# gradients that are already reduced, so it is copied like any other state.
_OPEN_WINDOW = {
    AccumulatorState: ("sum", "count", "weight"),
    WindowState: ("grad_sum", "grad_count", "grad_weight", "value_sum", "value_weight"),
}


def _is_state(x: object) -> TypeGuard[AccumulatorState | WindowState]:
    return type(x) in _OPEN_WINDOW


def open_window(state: object) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in _OPEN_WINDOW[type(state)]}


def _map_arrays(fun: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    return jax.tree.map(
        lambda x: (
            fun(cast(jax.Array, x)) if checks.is_array(x) or checks.is_numeric(x) else x
        ),
        tree,
    )


def _uncommit(x: object) -> jax.Array:
    """Frees a concrete array from its mesh, which `pmap` and other meshes refuse."""
    if isinstance(x, Tracer) or not isinstance(x, jax.Array):
        return jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _uncommit(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if x.committed and (x.is_fully_addressable or x.is_fully_replicated):
        return jnp.asarray(jax.device_get(x))
    return x


def split_replicas(tree: Tree, num_replicas: int) -> Tree:
    """Adds a leading replica axis, for `pmap` and `shard_map`.

    Every leaf is copied, but each accumulator's open window goes to replica 0 alone.
    Split the parameters along with the state. Outside `jit` the copies are made on the
    default device; call it under `jit` with `out_shardings` if they do not fit there.

    Args:
        tree: Parameters, optimizer states and accumulators, in any pytree.
        num_replicas: The size of the new axis.

    Returns:
        The same tree, with `num_replicas` as the first axis of every array.

    Examples:
        >>> state = jaccum.apply(jaccum.init(0.0, step=7), 5.0)
        >>> state = jaccum.split_replicas(state, 2)
        >>> state.sum.tolist(), state.step.tolist()
        ([5.0, 0.0], [7, 7])
    """
    n = checks.size("num_replicas", num_replicas)
    copies = _map_arrays(lambda x: jax.lax.broadcast(_uncommit(x), (n,)), tree)

    def keep_first(x: object) -> object:
        if not _is_state(x):
            return x
        return x._replace(**_sums.clear(open_window(x), jnp.arange(n) > 0))

    return jax.tree.map(keep_first, copies, is_leaf=_is_state)


def merge_replicas(tree: Tree) -> Tree:
    """Removes the leading replica axis, for a checkpoint or for evaluation.

    It takes replica 0 of every leaf, but adds up the open windows. The result resumes
    on any number of devices with nothing lost. It resumes exactly if `every * replicas`
    is unchanged and the new number of replicas divides the open window's count.

    Args:
        tree: A pytree laid out as `split_replicas` does.

    Returns:
        The same tree without the first axis.

    Examples:
        >>> state = jaccum.split_replicas(jaccum.init(0.0), 2)
        >>> state = jax.vmap(jaccum.apply)(state, jnp.array([1.0, 3.0]))
        >>> float(jaccum.take(jaccum.merge_replicas(state))[0])
        2.0
    """
    _check_replica_axis(tree)
    tree = _map_arrays(lambda x: replicate(on_device(jnp.asarray(x)), axis=0), tree)

    def merge(x: object) -> object:
        first = _map_arrays(lambda leaf: leaf[0], x)
        if not _is_state(first):
            return first
        return first._replace(**_sums.over_leading_axis(open_window(x)))

    return jax.tree.map(merge, tree, is_leaf=_is_state)


def _check_replica_axis(tree: object) -> None:
    expected = None
    for path, leaf in jax.tree.leaves_with_path(tree):
        if checks.is_array(leaf) or checks.is_numeric(leaf):
            shape = jnp.shape(leaf)
            expected = expected or shape[:1]
            if not shape or shape[:1] != expected:
                raise ValueError(
                    f"{checks.leaf_name('tree', path)} has shape {shape}, but every "
                    "leaf needs the same leading replica axis. Pass what "
                    "`jaccum.split_replicas` laid out, and merge it only once."
                )
