"""What differs between the supported releases of JAX. No other file asks."""

from collections.abc import Hashable

import jax
from jax.sharding import PartitionSpec

# An array stays sharded over an Explicit axis that a `shard_map` does not map.
SHARD_MAP_KEEPS_EXPLICIT_AXES = jax.__version_info__ >= (0, 11, 2)


def partitions(spec: PartitionSpec) -> tuple[Hashable, ...]:
    """The entries of `spec`. JAX will not iterate over one that is also unreduced."""
    return tuple(getattr(spec, "partitions", spec))  # JAX 0.10.0 has no such field.
