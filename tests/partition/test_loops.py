"""Loops and solves under `vmap`, and operations that JAX defines by a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import hijax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

import jaccum
from tests.partition import reading
from tests.partition.reading import assert_meets, assert_splits, in_layers, normal
from tests.support import assert_close

slow = pytest.mark.slow


def halvings(x, limit=0.3):
    """Rows take different numbers of trips, and one trip more changes the result."""
    _, count = lax.while_loop(
        lambda carry: abs(carry[0]).max() > limit,
        lambda carry: (carry[0] / 2, carry[1] + 1),
        (lax.stop_gradient(x), 0),
    )
    return x * (1 + count)


def with_a_shared_test(h):
    def one(x, limit):
        step = lambda carry: (carry[0] + 1, carry[1] / 2)  # noqa: E731
        start = 0, lax.stop_gradient(x)
        return x * lax.while_loop(lambda carry: carry[0] < limit, step, start)[1]

    return jax.vmap(one)(h, np.arange(len(h)) % 4)


def matrices(h):
    return h @ h.mT / 4 + jnp.eye(h.shape[-2])


def cube_root(x):
    return lax.custom_root(
        lambda y: y**3 + y - x,
        jnp.zeros_like(x),
        lambda f, y: lax.fori_loop(0, 20, lambda _, y: y - f(y) / (3 * y**2 + 1), y),
        lambda g, y: y / g(jnp.ones_like(y)),
    )


def diagonal_solve(h, matvec=lambda x: x, solve=lambda x: x, transposed=lambda x: x):
    """A solve by rows, but for what the caller puts into one of its programs."""
    d = 2 + jnp.sin(h)
    return lax.custom_linear_solve(
        lambda x: matvec(d * x),
        h,
        lambda _, b: solve(b / d),
        lambda _, b: transposed(b / d),
    )


def with_extras(h):
    d = 2 + jnp.sin(h)
    solve = lambda _, b: (b / d, (b > 0).sum(-1))  # noqa: E731
    x, count = lax.custom_linear_solve(lambda x: d * x, h, solve, solve, has_aux=True)
    return x * count[..., None]


def iterative(solver):
    return jax.vmap(lambda x: solver(matrices(x), x[0], tol=1e-7)[0] + x)


def rematerialized(fun, pull):
    wrapped = jax.custom_vjp(fun)
    wrapped.defvjp(
        lambda x: (fun(x), pull(x)), lambda y, g: (g * y,), optimize_remat=True
    )
    return wrapped


def roll(x):
    return jnp.roll(x, 1, 0)


EDGES = np.linspace(-1, 1, 5, dtype=np.float32)
BY_ROW = {
    "while": jax.vmap(halvings),
    "solve": lambda h: jnp.linalg.solve(matrices(h), h),
    "root": jax.vmap(cube_root),
    "optimize_remat": rematerialized(jnp.sin, lambda x: 2 * jnp.cos(x)),
    "interp": lambda h: jnp.interp(h, EDGES, EDGES**2),
}
MORE_BY_ROW = {
    "while for each position": jax.vmap(jax.vmap(halvings)),
    "while with rows second": jax.vmap(jax.vmap(halvings), 1, 1),
    "while on merged rows": lambda h: jax.vmap(halvings)(h.reshape(-1, 3)).reshape(
        h.shape
    ),
    "while with a shared test": with_a_shared_test,
    "inv": lambda h: jnp.linalg.inv(matrices(h)),
    "det": lambda h: (
        h * jnp.linalg.det(matrices(jnp.tile(h, (1, 2, 1))))[:, None, None]
    ),
    "one matrix": jax.vmap(lambda x: jnp.linalg.solve(matrices(normal(3, 3)), x)),
    "one vector": jax.vmap(lambda x: jnp.linalg.solve(matrices(x), EDGES[:3]) + x),
    "cho_solve": jax.vmap(
        lambda x: jax.scipy.linalg.cho_solve(
            jax.scipy.linalg.cho_factor(matrices(x)), x
        )
    ),
    "expm": jax.vmap(lambda x: jax.scipy.linalg.expm(x / 4)),
    "cg": iterative(cg),
    "bicgstab": iterative(bicgstab),
    "gmres": iterative(gmres),
    "a custom solve": diagonal_solve,
    "a solve with extras": with_extras,
    "a root without vmap": cube_root,
    "ldexp": lambda h: jnp.ldexp(jnp.frexp(h)[0], 2),
    "own edges": jax.vmap(lambda x: jnp.interp(x, jnp.sort(x[0]) * 2, x[1])),
    "nonzero": jax.vmap(lambda x: x[jnp.nonzero(x[0] > 0, size=3)[0]]),
}


@pytest.mark.parametrize(
    "name", [*BY_ROW, *(pytest.param(x, marks=slow) for x in MORE_BY_ROW)]
)
def test_it_splits_inside_layers(name):
    assert_splits(in_layers((BY_ROW | MORE_BY_ROW)[name]), (3, 3))


@pytest.mark.parametrize("name", MORE_BY_ROW)
def test_it_is_proved(name):
    assert reading.meetings(MORE_BY_ROW[name], (3, 3)) == []


LOOK_ALIKES = {
    "one loop for all rows": halvings,
    "a loop for each position": jax.vmap(halvings, 1, 1),
    "a solver that mixes": lambda h: diagonal_solve(h, solve=roll),
    "a product that mixes": lambda h: diagonal_solve(h, matvec=roll),
    "a transpose that mixes": lambda h: diagonal_solve(h, transposed=roll),
    "a forward rule that mixes": rematerialized(jnp.sin, roll),
    "edges from all rows": lambda h: jnp.interp(h, jnp.sort(h[:, 0, 0]), h[:, 0, 1]),
    "one matrix of all rows": lambda h: jnp.linalg.solve(matrices(h[:, 0]), h[:, 1]),
    "one cg for all rows": lambda h: cg(lambda x: (2 + jnp.sin(h)) * x, h, maxiter=2)[
        0
    ],
    "least squares over rows": lambda h: jnp.linalg.lstsq(h[:, 0], h[:, 1])[0],
    "one root of all rows": lambda h: cube_root(h - roll(h)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not_proved(name):
    assert reading.meetings(LOOK_ALIKES[name], (3, 3))


@slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_exact(name):
    assert_meets(LOOK_ALIKES[name], (3, 3))


class Scaled(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    """A sine, with a backward rule that is not its derivative."""

    def __init__(self, aval, pull):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {"pull": pull}
        super().__init__()

    def expand(self, x):
        return jnp.sin(x)

    def vjp_fwd(self, _, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (self.pull(g * x),)


def test_a_high_level_operation_keeps_its_backward_rule():
    assert_splits(lambda h: Scaled(jax.typeof(h), jnp.negative)(h), (3,))
    assert_meets(lambda h: Scaled(jax.typeof(h), roll)(h), (3,))


@slow
@pytest.mark.parametrize("name", ["solve", "root", "interp"])
def test_a_second_derivative(name):
    loss, (w, x) = reading.loss_of(BY_ROW[name]), reading.arguments((3, 3))
    split = jaccum.value_and_grad(loss, microbatch_size=2)
    expected = jax.jit(jax.hessian(loss))(w, x)
    assert_close(jax.jit(jax.jacfwd(lambda w: split(w, x)[1]))(w), expected, 1e-4)
