"""Set-up shared by `tests/` and the docstrings' examples."""

import gc
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
import jaccum.testing

jaccum.testing.set_virtual_cpus_to_at_least(4)
# Accelerators multiply float32 matrices in less precision than the tolerances allow.
jax.config.update("jax_default_matmul_precision", "highest")
# The tests spend their time compiling. This spares LLVM's passes, and keeps XLA's.
jax.config.update("jax_disable_most_optimizations", True)

# The workers, and later runs, share every program, however small.
CACHE = pathlib.Path(__file__).parent / ".jax_cache"
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)

# XLA's older generator of CPU kernels compiles in half the time. Later releases have
# dropped it, and abort on the flag.
HAS_OLD_EMITTERS = jax.__version_info__ < (0, 11)
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false"
if HAS_OLD_EMITTERS:
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + OLD_EMITTERS

# Tracing makes many objects that JAX's caches keep, so collections find little.
gc.set_threshold(100_000, 50, 100)


@pytest.fixture(autouse=True, scope="session")
def _default_emitters_where_they_matter():
    """Subprocesses, and programs that a test reads, are compiled as a user's are."""
    if not HAS_OLD_EMITTERS:
        yield
        return
    compile_ = jax.stages.Lowered.compile

    def compile_as_by_default(self, compiler_options=None, **keywords):
        options = {"xla_cpu_use_fusion_emitters": True} | (compiler_options or {})
        return compile_(self, options, **keywords)

    jax.devices("cpu")  # XLA reads its flags once, by now.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(OLD_EMITTERS, ""))
        patch.setattr(jax.stages.Lowered, "compile", compile_as_by_default)
        yield


@pytest.fixture(autouse=True, scope="module")
def _freeze_earlier_objects():
    """JAX's check for leaked tracers would walk the whole heap, dozens of times."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jaccum=jaccum, jax=jax, jnp=jnp, np=np, optax=optax)
