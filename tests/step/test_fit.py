"""`fit_microbatch_size`."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from tests import support

SIZES = [256, 4, 64, 16, 64]


@functools.cache
def lower(size):
    def loss(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T).mean()

    shapes = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(8, 512), (1024, 8)])
    return jax.jit(jaccum.value_and_grad(loss, microbatch_size=size)).lower(*shapes)


def peak(size):
    stats = lower(size).compile().memory_analysis()
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes
    return held + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes


def test_the_largest_size_that_fits_is_chosen():
    for size, smaller in [(256, 64), (64, 16)]:
        assert jaccum.fit_microbatch_size(lower, SIZES, memory=peak(size)) == size
        assert (
            jaccum.fit_microbatch_size(lower, SIZES, memory=peak(size) - 1) == smaller
        )
    with pytest.raises(ValueError, match=f"Size 4 needs {peak(4):,} .* is 1,000 bytes"):
        jaccum.fit_microbatch_size(lower, np.array(SIZES), memory=1e3)
    with pytest.raises(ValueError, match=r"needs [\d,]+ bytes.*Pass `memory`"):
        jaccum.fit_microbatch_size(lower, SIZES)


@pytest.mark.parametrize(("donate", "expected"), [((), 1), (0, 2)])
def test_memory_is_per_device_and_a_donated_buffer_counts_once(donate, expected):
    sharding = jax.NamedSharding(support.make_mesh(data=4), jax.P("data"))

    def lower(size):  # Each device holds `size` MiB of the argument.
        x = jax.ShapeDtypeStruct((size * 2**20,), jnp.float32, sharding=sharding)
        return jax.jit(jnp.sin, donate_argnums=donate).lower(x)

    assert jaccum.fit_microbatch_size(lower, [1, 2, 4], memory=2.5 * 2**20) == expected


class Device:
    def __init__(self, limit):
        self.memory_stats = lambda: {"bytes_limit": limit}


class Program:
    """What a compiler for two accelerators reports about a program."""

    def __init__(self, size, error=None):
        self.size, self.error = size, error
        sharding = types.SimpleNamespace(device_set={Device(900), Device(500)})
        self.input_shardings = self.output_shardings = sharding

    def compile(self):
        if self.error:
            raise jax.errors.JaxRuntimeError(self.error)
        return self

    def memory_analysis(self):
        sizes = {"argument": 30, "output": 20, "alias": 15, "generated_code": 7}
        sizes["temp"] = self.size
        return types.SimpleNamespace(
            **{f"{k}_size_in_bytes": n for k, n in sizes.items()}
        )


def test_the_devices_limit_is_found_by_bisection():
    tried = []
    size = jaccum.fit_microbatch_size(
        lambda n: tried.append(n) or Program(n), range(1, 1024)
    )
    assert size == 500 - 42
    assert len(tried) <= 10


def test_only_the_compilers_memory_error_means_that_it_does_not_fit():
    def fit(error, sizes):
        return jaccum.fit_microbatch_size(lambda n: Program(n, n > 2 and error), sizes)

    full = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 99G of 95G."
    assert fit(full, [1, 2, 3, 4, 5]) == 2
    for tuner in [
        "INTERNAL: Failed to profile configs: Out of memory while trying to allocate.",
        "UNKNOWN: Autotuning failed:\nCUDA_ERROR_OUT_OF_MEMORY",
        "INTERNAL: Failed to allocate 17179869184 bytes for the redzone",
    ]:
        assert fit(tuner, [1, 2, 3, 4, 5]) == 2
    with pytest.raises(ValueError, match=r"size 3 .* Used 99G of 95G"):
        fit(full, [3, 4])
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        fit("INTERNAL: no such kernel", [1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sizes": []}, ValueError, "`sizes` is empty"),
        ({"sizes": 8}, TypeError, "Pass a list"),
        ({"sizes": [1, 0]}, ValueError, r"`sizes\[1\]` is 0"),
        ({"sizes": [1.5]}, TypeError, r"`sizes\[0\]`"),
        ({"memory": "8GiB"}, TypeError, "`memory`"),
        ({"memory": 0}, ValueError, "`memory` is 0"),
        ({"lower": lambda n: jax.jit(jnp.sin)}, TypeError, "lowered program"),
        ({"lower": None}, TypeError, "`lower`"),
    ],
)
def test_misuse_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jaccum.fit_microbatch_size(**{"lower": Program, "sizes": [1]} | arguments)
