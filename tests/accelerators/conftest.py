"""These tests need an accelerator's compiler, and run only when one is named:

JACCUM_COMPILER=h100 python -m pytest tests/accelerators
"""

import os

import jax
import pytest

COMPILER = os.environ.get("JACCUM_COMPILER")

if COMPILER:
    from benchmarks.accelerators.targets import TARGETS

    jax.config.update("jax_disable_most_optimizations", False)
    # A stored program cannot be loaded without its device.
    jax.config.update("jax_enable_compilation_cache", False)
    if COMPILER not in TARGETS:
        raise pytest.UsageError(f"JACCUM_COMPILER must be one of {list(TARGETS)}.")
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def target():
    # The other tests ask for the highest precision, which changes the kernels.
    with jax.default_matmul_precision("default"):
        yield TARGETS[COMPILER]
