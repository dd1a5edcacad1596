"""The primitives of the installed JAX, and which of them have no rule."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.lax import linalg

from jaccum._partition import layouts
from tests.partition import reading

NEWEST_READ = (0, 12, 2)

# The proof reads their programs, or follows their operands by itself.
READ = """call closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call
device_put eval_jaxpr jit optimization_barrier remat2 scan while"""
NO_ROWS = "after_all axis_index create_token dce_sink empty2 iota"
# Collectives, references, and generators whose numbers depend on the whole shape.
ROWS_MEET = """all_gather all_to_all custom_lin get pmax pmin ppermute psum
psum_invariant ragged_all_to_all rng_bit_generator rng_uniform swap"""
# JAX gives these no leading axes.
ONE_MATRIX = "cholesky_update symmetric_product"

AS_MAPPED = {
    "eig": linalg.eig,
    "hessenberg": linalg.hessenberg,
    "householder_product": lambda h: linalg.householder_product(h, h[:, 0]),
    "lu_pivots_to_permutation": lambda h: linalg.lu_pivots_to_permutation(
        h[:, 0].astype(jnp.int32), 3
    ),
    "ormqr": lambda h: linalg.ormqr(h, h[:, 0], h),
    "schur": linalg.schur,
    "tridiagonal": linalg.tridiagonal,
    "tridiagonal_solve": lambda h: linalg.tridiagonal_solve(*[h[:, 0]] * 3, h),
}


def without_a_rule():
    found = (x for module in (lax, linalg, primitives) for x in vars(module).values())
    names = {x.name for x in found if isinstance(x, Primitive)}
    return names - layouts.ELEMENTWISE - {*layouts._RULES}


def test_each_primitive_without_a_rule_has_a_reason():
    known = {*AS_MAPPED, *f"{READ} {NO_ROWS} {ROWS_MEET} {ONE_MATRIX}".split()}
    others = sorted(without_a_rule() - known)
    if others and jax.__version_info__ > NEWEST_READ:
        pytest.skip(f"These split only where `vmap` makes them as they are: {others}")
    assert others == []


@pytest.mark.parametrize("name", AS_MAPPED)
def test_what_vmap_makes_needs_no_rule(name):
    if name not in without_a_rule():
        pytest.skip("This JAX does not export it.")
    assert reading.meetings(AS_MAPPED[name], (3, 3)) == []


def test_a_primitive_that_is_missing_from_the_list_is_still_proved(monkeypatch):
    monkeypatch.setattr(layouts, "ELEMENTWISE", layouts.ELEMENTWISE - {"tanh"})
    assert "tanh" in without_a_rule()
    assert reading.meetings(jnp.tanh, (3,)) == []


@pytest.mark.parametrize("name", ["cumsum", "rev", "sort", "fft", "cholesky"])
def test_what_runs_along_the_rows_is_not_taken_for_mapped(monkeypatch, name):
    ops = {
        "cumsum": lambda h: jnp.cumsum(h, 0),
        "rev": lambda h: h[::-1],
        "sort": lambda h: jnp.sort(h, 0),
        "fft": lambda h: jnp.fft.fft(h[:, 0]),
        "cholesky": lambda h: linalg.cholesky(h, symmetrize_input=False),
    }
    monkeypatch.delitem(layouts._RULES, name)
    assert name in reading.meetings(ops[name], (reading.ROWS,))
