"""Microbatches by length, against the whole padded batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaccum
from benchmarks import hlo
from tests import declared, support
from tests.support import assert_close

FULL, RNG = 11, np.random.default_rng(0)
PARAMS = {
    "table": RNG.normal(size=(400, 4)).astype("float32"),
    "w": RNG.normal(size=(4, 4)).astype("float32"),
}
LENGTHS = [2, 11, 1, 0, 6, 3, 7, 2, 1, 2, 5, 3, 1, 4, 2, 9, 1, 2, 2, 6]
TRIM = jaccum.Trim(lambda batch: batch["mask"])


def make_batch(lengths=LENGTHS, side="right"):
    mask = np.arange(FULL) < np.array(lengths)[:, None]
    mask[1, 4] = False  # A hole does not end a row.
    ids = np.random.default_rng(1).integers(0, 400, (len(lengths), FULL + 1))
    mask = mask if side == "right" else mask[:, ::-1]
    return {"ids": ids, "mask": np.float32(mask), "reward": np.float32(lengths) - 3}


def errors(params, batch):
    """Each position reads those before it, and predicts the next."""
    x = params["table"].at[batch["ids"]].get(out_sharding=spec_of(batch["ids"]))
    h = jnp.cumsum(x[:, :-1] * batch["mask"][..., None], 1)
    each = jnp.sum((jnp.tanh(h @ params["w"]) - x[:, 1:]) ** 2, -1)
    return each * batch["reward"][:, None] * batch["mask"]


def spec_of(x):
    sharding = jax.typeof(x).sharding
    return sharding.spec if sharding.mesh.explicit_axes else None


def loss(params, batch):
    each = errors(params, batch)
    return jaccum.reduce_loss(each, batch["mask"]), each


def masked_mean(params, batch):
    return loss(params, batch)[0]


@jax.jit
def whole(params, batch):
    def scalar(params):
        each = errors(params, batch)
        return jnp.sum(each * batch["mask"]) / batch["mask"].sum(), each

    return jax.value_and_grad(scalar, has_aux=True)(params)


def ours(size, trim=TRIM, fun=loss, **options):
    grad_fn = declared.value_and_grad(
        fun,
        microbatch_size=size,
        trim=trim,
        has_aux=True,
        aux_reduction="concat",
        **options,
    )

    def run(*args):
        (value, each), grads = grad_fn(*args)
        return (value.value, each), jaccum.densify(grads)

    return run


@pytest.mark.grid(size=[3])
@pytest.mark.parametrize(
    ("size", "side", "options"),
    [
        (1, "right", {}),
        (3, "right", {"optimize": False}),
        (2, "left", {"skip_empty": True}),
        (3, "left", {"sparse": {"table": True, "w": False}}),
        (40, "right", {}),
    ],
)
def test_any_lengths_give_the_whole_batch(size, side, options):
    grad_fn = ours(size, jaccum.Trim(TRIM.mask, side=side), **options)
    rng = np.random.default_rng(size)
    tops = rng.integers(1, FULL + 1, 6)
    others = [[FULL] * 20, [1] * 20, *(rng.integers(0, n + 1, 20) for n in tops)]
    for lengths in [LENGTHS, *others]:
        batch = make_batch(lengths, side)
        assert_close(grad_fn(PARAMS, batch), whole(PARAMS, batch), 1e-4)


def test_each_length_is_traced_once_and_each_row_runs_once_at_the_shortest():
    traced, ran = [], []

    def noting(params, batch):
        traced.append(shape := batch["mask"].shape)
        jax.debug.callback(
            lambda x: ran.append((shape, sorted(x + 3))), batch["reward"]
        )
        return loss(params, batch)

    grad_fn = ours(2, fun=noting)
    grad_fn(PARAMS, make_batch([*LENGTHS, 8]))
    jax.effects_barrier()
    assert sorted(ran, key=lambda x: x[1]) == [
        ((8, 3), [0, 1, 1, 1, 1, 2, 2, 2]),
        ((4, 6), [2, 2, 2, 3]),
        ((4, 6), [3, 4, 5, 6]),
        ((2, 11), [6, 7]),
        ((2, 11), [8, 9]),
        ((1, 11), [11]),
    ]
    grad_fn(PARAMS, make_batch([1] * 21))
    assert traced == [(2, 11), (1, 11), (4, 6), (8, 3), (16, 2)]


def test_a_segment_of_all_the_rows_stays_in_its_loop():
    text = jax.jit(ours(5)).lower(PARAMS, make_batch()).compile().as_text()
    assert "f32[20,3,4]" in text
    assert "f32[20,3,4]" not in text.partition("\nENTRY")[2]


def test_microbatch_has_derivatives_by_the_parameters_and_the_rows():
    def each(w, x, mask):
        return jnp.tanh(jnp.cumsum(x, 1) @ w) * mask[..., None]

    def total(fun, w, x):
        y = fun(w, x, make_batch()["mask"])
        return jnp.sum(jnp.sin(y.sum(1) @ y[:, 0].T)), y

    trimmed = jaccum.microbatch(
        each,
        microbatch_size=3,
        batch_argnums=(1, 2),
        out_reduction="concat",
        trim=jaccum.Trim(lambda x, mask: mask, halvings=2),
    )
    args = PARAMS["w"], RNG.normal(size=(20, FULL, 4)).astype("float32")
    found, expected = (
        jax.jit(jax.grad(functools.partial(total, f), (0, 1), has_aux=True))(*args)
        for f in (trimmed, each)
    )
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(
    "axes", ["auto", {"x": 0, "pairs": (1, -1), "position": 0, "pair": (None, 1)}]
)
def test_time_major_square_and_shared_leaves_are_cut(axes):
    mask = make_batch()["mask"]
    batch = {
        "x": mask.T * RNG.normal(size=mask.T.shape).astype("float32"),
        "pairs": mask[:, None] * mask[..., None],
        "position": np.arange(FULL, dtype="float32"),
        "pair": (np.ones(20, "float32"), mask),
    }

    def fun(w, b):
        mixed = jnp.einsum("nst,tn,t->ns", b["pairs"], b["x"], b["position"])
        return jaccum.reduce_loss(jnp.sin(w * mixed), b["pair"][1])

    grad_fn = declared.value_and_grad(
        fun,
        microbatch_size=4,
        batch_axes={"x": 1, "pairs": 0, "position": None, "pair": 0},
        trim=jaccum.Trim(lambda b: b["pair"][1], axes=axes),
    )
    w = jnp.array(0.1)
    assert_close(grad_fn(w, batch)[1], jax.grad(lambda w: fun(w, batch).value)(w), 1e-4)


def test_keys_differ_and_the_state_is_carried_from_short_to_long():
    def fun(w, mask, key, longest):
        noise = jnp.full(len(mask), jax.random.uniform(key))
        return jaccum.reduce_loss(w * mask, mask), 100 * longest + mask.shape[1], noise

    grad_fn = declared.value_and_grad(
        fun,
        microbatch_size=2,
        key_argnums=2,
        state_argnum=3,
        has_aux=True,
        aux_reduction="concat",
        trim=jaccum.Trim(lambda mask: mask, halvings=1),
    )
    mask = make_batch([9, 1, 1, 9, 1, 1, 9, 9])["mask"]
    (_, order, noise), _ = grad_fn(jnp.ones(()), mask, jax.random.key(0), 0)
    assert (order, len(np.unique(noise))) == (6_11_11, 3)


def test_a_window_of_trimmed_calls():
    tx = jaccum.accumulate(optax.sgd(1.0), 2)
    step = declared.train_step(masked_mean, tx, microbatch_size=2, trim=TRIM)
    batches = [make_batch(LENGTHS[:9]), make_batch(LENGTHS[9:18])]
    params, state = PARAMS, step.init(PARAMS)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    expected = whole(PARAMS, support.concat(batches))[1]
    assert_close(optax.tree.sub(PARAMS, params), expected, 1e-4)


UNEVEN = [1, 2, 1, 3, 2, 1, 1, 2, 6, 1, 9, 11, 2, 1, 5, 11, 3, 1, 10, 2]


@pytest.mark.grid
@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("sizes", "axis_name"),
    [({"data": 2}, None), ({"data": 2}, "data"), ({"data": 2, "model": 2}, "data")],
)
def test_on_a_mesh_rows_stay_where_they_are(explicit, sizes, axis_name):
    batch, mesh = make_batch(UNEVEN), support.make_mesh(explicit, **sizes)
    specs = {"table": P(), "w": P(None, "model") if "model" in sizes else P()}
    with jax.set_mesh(mesh):
        args = jax.device_put((PARAMS, batch), (specs, P("data")))
        compiled = jax.jit(ours(2, axis_name=axis_name)).lower(*args).compile()
        found = compiled(*args)
    assert_close(found, whole(PARAMS, batch), 1e-4)
    if "model" not in sizes:
        assert {x.kind for x in hlo.collectives(compiled)} == {"all-reduce"}


@pytest.mark.grid(mapping=["checked"])
@pytest.mark.parametrize("mapping", support.MAPS)
def test_replicas_that_exchange_values_run_the_same_segments(mapping):
    def exchanging(params, batch):
        value, each = loss(params, batch)
        return value * (jax.lax.psum(batch["mask"].sum(), "data") >= 0), each

    batch = make_batch([1] * 5 + UNEVEN[5:])
    grad_fn = functools.partial(ours(1, fun=exchanging, axis_name="data"), PARAMS)
    (value, each), grads = support.MAPS[mapping](grad_fn)(support.by_replica(batch))
    found = (value[0], np.concatenate(each)), support.replica(grads)
    assert_close(found, whole(PARAMS, batch), 1e-4)


def with_positions(params, batch):
    return loss(params, batch | {"mask": batch["mask"] * np.ones((1, FULL))})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trim": TRIM.mask}, TypeError, "jaccum.Trim"),
        ({"microbatch_size": None}, ValueError, "needs a `microbatch_size`"),
        ({"transform": abs}, ValueError, "`transform`"),
        ({"aux_reduction": "stack"}, ValueError, "'stack'.*'concat'"),
        ({"aux_reduction": "sum"}, ValueError, r"\(2, 11\).*cut by 5"),
        ({"mask": lambda b: b["reward"]}, ValueError, r"\(20,\).*\(rows, length\)"),
        ({"mask": lambda b: b["mask"].T}, ValueError, "20 rows.*rows first"),
        ({"mask": lambda b: b["mask"][:, :5]}, ValueError, "nothing to cut"),
        ({"mask": np.ones((20, FULL))}, TypeError, "function of the batch"),
        ({"axes": 1}, ValueError, r"\['reward'\].*does not have"),
        ({"axes": 0}, ValueError, "holds its rows"),
        ({"axes": {"ids": 1}}, ValueError, "does not match the batch"),
        ({"axes": "all"}, TypeError, "'all'"),
        ({"side": "up"}, ValueError, "'left' or 'right'"),
        ({"halvings": -1}, ValueError, "0 or more"),
        ({"fun": with_positions}, ValueError, r"\['ids'\] along axis 1.*axes="),
    ],
)
def test_misuse_names_the_remedy(options, error, message):
    def run():
        given = {"fun": loss, "microbatch_size": 2, "aux_reduction": "concat"} | options
        own = {
            k: given.pop(k) for k in ("mask", "axes", "side", "halvings") if k in given
        }
        given.setdefault("trim", jaccum.Trim(**{"mask": TRIM.mask} | own))
        declared.value_and_grad(**given, has_aux=True)(PARAMS, make_batch())

    with pytest.raises(error, match=message):
        run()
