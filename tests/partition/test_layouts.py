"""The rules for single primitives, each beside a look-alike in which rows meet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tests.partition import reading
from tests.partition.reading import ROWS, assert_meets, assert_splits, normal

slow = pytest.mark.slow
SHAPE = 4, 4


def forward(op):
    """For an operation that has no derivative."""
    return lambda h: (h, op(lax.stop_gradient(h)))


def convolve(images, kernel, features=1, batches=1):
    counts = {"feature_group_count": features, "batch_group_count": batches}
    return lax.conv_general_dilated(images, kernel, (1,), "SAME", **counts)


def keys(h, impl="threefry2x32"):
    return jax.random.split(jax.random.key(0, impl=impl), len(h))


def tridiagonal_solve(x):
    low, high = x[0].at[0].set(0), x[1].at[-1].set(0)
    return lax.linalg.tridiagonal_solve(low, 9 + x[2], high, x)


def ragged(x, y, sizes):
    return lax.ragged_dot(x, jnp.stack([y, -2 * y]), sizes)


def ragged_in_each_row(h):
    count = (h[:, 0] > 0).sum(1)
    sizes = jnp.stack([count, h.shape[1] - count], 1)
    numbers = lax.RaggedDotDimensionNumbers((([2], [2]), ([0], [1])), [1], [0])
    return lax.ragged_dot_general(h, jnp.stack([h, -2 * h]), sizes, numbers)


def by_one_matrix(vectors, left_side):
    matrix = normal(*[vectors.shape[0 if left_side else 1]] * 2) / 4
    return lax.linalg.triangular_solve(
        matrix, vectors, left_side=left_side, unit_diagonal=True
    )


BY_ROW = {
    "own kernels": jax.vmap(lambda x: convolve(x[None], x.reshape(2, 4, 2))),
    "own grouped kernels": jax.vmap(lambda x: convolve(x[None], x[:, None], 4)),
    "own kernels, batch groups": jax.vmap(
        lambda x: convolve(x[:, None], x[:, None], batches=2)
    ),
    "one image": jax.vmap(lambda x: convolve(normal(1, 4, 5), x[None])),
    "one image, groups": jax.vmap(lambda x: convolve(normal(1, 2, 5), x[:, None], 2)),
    "one kernel, batch groups": jax.vmap(
        lambda x: convolve(x[:, None], normal(2, 1, 3), batches=2)
    ),
    "tridiagonal_solve": jax.vmap(tridiagonal_solve),
    "right-hand sides": lambda h: by_one_matrix(h.reshape(-1, 4).T, True),
    "left-hand sides": lambda h: by_one_matrix(h[:, 0], False),
    "eigvals": lambda h: abs(jnp.linalg.eigvals(h)),
    "eigvals, rows second": lambda h: abs(jnp.linalg.eigvals(jnp.stack([h, -h]))),
    "hessenberg": forward(jax.scipy.linalg.hessenberg),
    "schur": forward(lambda h: abs(jax.scipy.linalg.schur(h)[0])),
    "householder": forward(lambda h: lax.linalg.householder_product(h, h[:, 0])),
    "approx_max_k": lambda h: lax.approx_max_k(h, 2)[0],
    "poisson": forward(lambda h: jax.vmap(jax.random.poisson)(keys(h), h**2)),
    "gamma": lambda h: jax.vmap(jax.random.gamma)(keys(h), 1 + h**2),
    "ragged_dot": forward(ragged_in_each_row),
    "polyval": lambda h: jnp.polyval(normal(3), h),
}
LOOK_ALIKES = {
    "rows as positions": lambda h: convolve(h.transpose(1, 2, 0), normal(2, 4, 3)),
    "two rows in a group": lambda h: convolve(
        h.swapaxes(0, 1), h[:, :2], features=ROWS // 2
    ),
    "another row's kernel": lambda h: convolve(
        h.reshape(1, -1, 4), h.swapaxes(0, 1).reshape(-1, 1, 4), 4 * ROWS
    ),
    "rows in batch groups": lambda h: convolve(h, normal(2, 4, 3), batches=2),
    "kernels in groups": lambda h: convolve(normal(1, 8, 5), h, 2),
    "a system across rows": lambda h: lax.linalg.tridiagonal_solve(
        h[:, 0, 0], 9 + h[:, 0, 1], h[:, 0, 2], h[:, 1]
    ),
    "a triangle across rows": lambda h: by_one_matrix(h[:, 0], True),
    "eigvals of all rows": lambda h: abs(
        jnp.linalg.eigvals(h.reshape(ROWS, -1)[:, :6])
    ),
    "the largest rows": lambda h: lax.approx_max_k(h, 2, reduction_dimension=0)[0],
    "one key": forward(lambda h: jax.random.poisson(jax.random.key(0), h**2)),
    "rbg keys": lambda h: jax.vmap(jax.random.gamma)(keys(h, "rbg"), 1 + h**2),
    "ragged rows": lambda h: ragged(h[:, 0], normal(4, 4), np.array([1, ROWS - 1])),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_it_is_proved(name):
    reading.assert_traces(BY_ROW[name], SHAPE)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (i > 1)) for i, x in enumerate(BY_ROW)]
)
def test_it_is_exact(name):
    assert_splits(BY_ROW[name], SHAPE, size=4)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not_proved(name):
    assert reading.meetings(LOOK_ALIKES[name], SHAPE)


@slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_exact(name):
    assert_meets(LOOK_ALIKES[name], SHAPE)


def scaled_matmul(a, b):
    scales = (abs(x[..., :2]).astype(jnp.float8_e8m0fnu) for x in (a, b))
    factors = (x.astype(jnp.float8_e4m3fn) for x in (a, b))
    return jax.nn.scaled_matmul(*factors, *scales)


def scaled_dot(a, b):
    a_scale, b_scale = (abs(x[..., :2]).astype(jnp.float8_e8m0fnu) for x in (a, b))
    return lax.scaled_dot(
        *(x.astype(jnp.float8_e4m3fn) for x in (a, b)),
        lhs_scale=a_scale,
        rhs_scale=b_scale,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
    )


@pytest.mark.parametrize("product", [scaled_matmul, scaled_dot])
def test_a_product_with_scales(product):
    table, shape = jnp.asarray(normal(2, 3, 32)), (2, 32)
    for op in (
        lambda h: product(h, h),
        lambda h: product(h.swapaxes(0, 1), table),
        lambda h: product(table, h.swapaxes(0, 1)),
    ):
        reading.assert_traces(forward(op), shape)
    pairs = forward(lambda h: product(h.swapaxes(0, 1), h.swapaxes(0, 1)))
    assert reading.meetings(pairs, shape)


def test_another_library_s_batching_rule_proves_nothing():
    centered = Primitive("centered")  # Along its last axis, whatever its rank.
    centered.def_abstract_eval(lambda x: x)
    lowering = mlir.lower_fun(lambda x: x - x.mean(-1, keepdims=True), False)
    mlir.register_lowering(centered, lowering)
    ad.deflinear2(centered, lambda g, _: [centered.bind(g)])
    batching.defvectorized(centered)
    assert_meets(lambda h: centered.bind(h[:, 0]), (2,))
