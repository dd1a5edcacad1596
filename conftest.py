"""Set-up shared by `tests/` and the docstrings' examples."""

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


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jaccum=jaccum, jax=jax, jnp=jnp, np=np, optax=optax)
