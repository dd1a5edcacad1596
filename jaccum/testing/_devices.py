"""Finding devices, and making virtual ones."""

import os
import re
import unittest
from typing import Any, TypeAlias

import jax

from jaccum._base import checks

Device: TypeAlias = Any
"""A `jax.Device`, which type checkers do not take for a class."""


def available(platform: str | None) -> list[Device]:
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:  # JAX has no back end for this platform.
        return []


def require(
    user: str, platform: str | None, positions: tuple[int, ...] | None
) -> list[Device]:
    """The devices at `positions`, or all of them. Skips the test if they are absent."""
    devices = available(platform)
    needed = 1 if positions is None else max(positions) + 1
    if len(devices) < needed:
        kind = str(platform).upper()
        reason = f"{user} needs {needed} {kind} device(s), found {len(devices)}."
        if platform == "cpu":
            reason += (
                f" Call `jaccum.testing.set_virtual_cpus_to_at_least({needed})` first, "
                "in conftest.py."
            )
        raise unittest.SkipTest(reason)
    return devices if positions is None else [devices[i] for i in positions]


def set_virtual_cpus_to_at_least(n: int) -> None:
    """Makes JAX show at least `n` CPU devices.

    It never lowers a count that came from JAX's config or from `XLA_FLAGS`. Call it
    before the first JAX operation, as in `conftest.py`.

    Args:
        n: The number of devices needed.

    Raises:
        RuntimeError: If JAX has already started with fewer.

    Examples:
        >>> jaccum.testing.set_virtual_cpus_to_at_least(1)
    """
    n = checks.size("n", n)
    flags = os.environ.get("XLA_FLAGS", "")
    flagged = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    # The config reads -1 until it is set, and then overrides the flag.
    wanted = max(n, jax.config.values["jax_num_cpu_devices"], *map(int, flagged[-1:]))
    try:
        jax.config.update("jax_num_cpu_devices", wanted)
    except RuntimeError:  # JAX has started.
        if (found := len(available("cpu"))) < n:
            raise RuntimeError(
                f"JAX has already started with {found} CPU device(s), and {n} are "
                "needed. Call `set_virtual_cpus_to_at_least` before the first JAX "
                f"operation, as in conftest.py, or set JAX_NUM_CPU_DEVICES={n}."
            ) from None
