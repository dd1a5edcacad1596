"""Set-up shared by `tests/` and the docstrings' examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
import jaccum.testing

jaccum.testing.set_virtual_cpus_to_at_least(4)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(jaccum=jaccum, jax=jax, jnp=jnp, np=np, optax=optax)
