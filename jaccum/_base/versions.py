"""What differs between the supported releases of JAX. No other file asks."""

from collections.abc import Hashable

from jax.sharding import PartitionSpec


def partitions(spec: PartitionSpec) -> tuple[Hashable, ...]:
    """The entries of `spec`. JAX will not iterate over one that is also unreduced."""
    return tuple(getattr(spec, "partitions", spec))  # JAX 0.10.0 has no such field.
