"""Pallas kernels, interpreted or only traced, and cuDNN's attention, traced."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaccum
from jaccum._jaxpr import jaxprs
from tests.partition import reading
from tests.partition.reading import ROWS, assert_meets, assert_splits, in_layers, normal

slow = pytest.mark.slow
OWN = pl.BlockSpec((1, 2, 4), lambda i: (i, 0, 0))


def centered(given, out):
    out[...] = 2 * given[...] - given[...].sum(keepdims=True) / 4


def call(h, *others, kernel=centered, given=(OWN,), out=OWN, grid=None, **options):
    shape = jax.ShapeDtypeStruct(h.shape, h.dtype)
    options |= {"in_specs": given, "out_specs": out, "grid": grid or (len(h),)}
    return pl.pallas_call(kernel, shape, interpret=True, **options)(h, *others)


def differentiable(fun):
    """With the kernel as its own backward rule, so that it runs in both passes."""
    wrapped = jax.custom_vjp(lambda h: fun(h))
    wrapped.defvjp(lambda h: (fun(h), None), lambda _, g: (fun(g),))
    return wrapped


def with_position(axis):
    def kernel(given, out):
        out[...] = given[...] * (1 + pl.program_id(axis))

    return kernel


def by_position(h, axis):
    block = pl.BlockSpec((None, 1, 4), lambda j, i: (i, j, 0))
    kernel = with_position(axis)
    return call(h, kernel=kernel, given=[block], out=block, grid=(2, len(h)))


def merged(h, size):
    block, flat = pl.BlockSpec((size, 4), lambda i: (i, 0)), h.reshape(-1, 4)
    found = call(flat, given=[block], out=block, grid=(len(flat) // size,))
    return found.reshape(h.shape)


def under_vmap(x):
    block = pl.BlockSpec((1, 4), lambda j: (j, 0))
    return call(x, kernel=with_position(0), given=[block], out=block)


def with_table(h, index=lambda i: (0, 0), writes=False):
    def kernel(given, table, out):
        out[...] = given[...] * table[...][None]
        if writes:
            table[...] += 1

    blocks = OWN, pl.BlockSpec((1, 4), index)
    return call(h, normal(len(h), 4), kernel=kernel, given=blocks)


def with_scratch(h, carries):
    def kernel(given, out, scratch):
        # Without `program_id`, only its data can tell a kernel where to start.
        starts = (given[0, 0, 0] > 50) | (not carries)
        scratch[...] = jnp.where(starts, 0, scratch[...]) + jnp.tanh(given[...])
        out[...] = scratch[...]

    semantics = ("arbitrary" if carries else "parallel",)
    return call(
        h + 100 * (jnp.arange(len(h)) == 0)[:, None, None] if carries else h,
        kernel=kernel,
        scratch_shapes=[pltpu.VMEM((1, 2, 4), h.dtype)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )


def in_place(h):
    def kernel(given, out):
        out[...] = given[...] * 3

    half = pl.BlockSpec((1, 1, 4), lambda i: (i, 0, 0))
    return call(h, kernel=kernel, given=[half], out=half, input_output_aliases={0: 0})


def with_count(given, out):
    out[...] = given[...] / pl.num_programs(0)


def at(index):
    return pl.BlockSpec((1, 2, 4), lambda i: (index(i), 0, 0))


BY_ROW = {
    "own blocks": call,
    "another axis's position": functools.partial(by_position, axis=0),
    "several blocks for a row": functools.partial(merged, size=1),
    "under vmap": jax.vmap(under_vmap),
    "a shared table": with_table,
    "a table with rows": functools.partial(with_table, index=lambda i: (i, 0)),
    "scratch on a parallel axis": functools.partial(with_scratch, carries=False),
    "in place": in_place,
    "the number of rows": functools.partial(call, kernel=with_count),
}
LOOK_ALIKES = {
    "the row's position": functools.partial(by_position, axis=1),
    "two rows in a block": functools.partial(merged, size=4),
    "a block across rows": functools.partial(merged, size=3),
    "reads another row": functools.partial(call, given=[at(lambda i: ROWS - 1 - i)]),
    "reads the first row": functools.partial(call, given=[at(lambda i: 0)]),
    "writes another row": functools.partial(call, out=at(lambda i: (i + 1) % ROWS)),
    "a table by position": functools.partial(with_table, index=lambda i: (i // 2, 0)),
    "writes a shared block": functools.partial(with_table, writes=True),
    "carries scratch": functools.partial(with_scratch, carries=True),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_a_kernel_splits(name):
    assert_splits(differentiable(BY_ROW[name]), (2, 4), size=2)


@slow
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", BY_ROW)
def test_a_kernel_splits_inside_layers(name, size):
    assert_splits(in_layers(differentiable(BY_ROW[name])), (2, 4), size=size)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not_proved(name):
    assert "pallas_call" in reading.meetings(differentiable(LOOK_ALIKES[name]), (2, 4))


@slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_exact(name):
    assert_meets(differentiable(LOOK_ALIKES[name]), (2, 4))


def ops(name):
    try:
        return importlib.import_module(f"jax.experimental.pallas.ops.{name}")
    except ImportError:
        pytest.skip(f"This JAX has no {name}.")


def grids(program):
    found = (x for x in jaxprs.walk(program) if jaxprs.name(x) == "pallas_call")
    return [x.params["grid_mapping"].grid for x in found]


def segments(h, axis):
    return jnp.cumsum(jnp.moveaxis(h, axis, 1)[:, :, 0, 0] > 1, axis=1)


def mha(h):
    attend = ops("gpu.attention").mha
    return attend(h, h / 2, -h, segments(h, 1), causal=True, interpret=True)


def flash(h):
    module, ids = ops("tpu.flash_attention"), segments(h, 2)
    ids, bias = module.SegmentIds(ids, ids), h @ h.mT
    return module.flash_attention(h, h / 2, -h, bias, ids, causal=True)


def splash(h, fused=False):
    module, ids, n = ops("tpu.splash_attention"), segments(h, 2), 128
    mask = module.MultiHeadMask([module.CausalMask((h.shape[2],) * 2)])
    others = {} if fused else {"block_q_dq": n, "block_kv_dq": n}
    sizes = module.BlockSizes(*[n] * 6, use_fused_bwd_kernel=fused, **others)
    with jax.ensure_compile_time_eval():
        attend = module.make_splash_mha_single_device(
            mask, block_sizes=sizes, interpret=True
        )
    return jax.vmap(attend)(h / 8, h / 2, -h, module.SegmentIds(ids, ids))


ATTENTION = {
    "mha": (mha, (128, 1, 16)),
    "flash": (flash, (1, 256, 128)),
    "splash": (splash, (1, 256, 128)),
    "fused splash": (functools.partial(splash, fused=True), (1, 256, 128)),
}


@pytest.mark.parametrize(
    "name", ["mha", "flash", "splash", pytest.param("fused splash", marks=slow)]
)
def test_jax_s_attention_kernels_split(name):
    op, shape = ATTENTION[name]
    found = grids(reading.assert_traces(in_layers(op), shape))
    assert len(found) > 1
    assert all(ROWS not in grid for grid in found)


@slow
@pytest.mark.parametrize("name", ["mha", "splash", "fused splash"])
def test_jax_s_attention_kernels_are_exact(name):
    op, shape = ATTENTION[name]
    reading.assert_exact(in_layers(op), shape, size=4, tol=1e-6)


@pytest.fixture
def cudnn(monkeypatch):
    """JAX's wrapper of the kernel, which asks for a GPU even while it is traced."""
    module = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(module, "check_cudnn_version", lambda: 99_999)
    monkeypatch.setattr(module, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(module, "check_is_flash_attention", lambda *_, **__: None)
    return module


def attention(h, **options):
    h = h.astype(jnp.bfloat16)
    return jax.nn.dot_product_attention(h, h, h, implementation="cudnn", **options)


def scores(h):
    return jnp.einsum("btnh,bsnh->bnts", h, h).astype(jnp.bfloat16)


def lengths(given):
    return {"query_seq_lengths": given, "key_value_seq_lengths": given}


CUDNN = {
    "causal": lambda h: attention(h, is_causal=True),
    "a bias for each row": lambda h: attention(h, bias=scores(h)),
    "a mask": lambda h: attention(h, mask=scores(h)[:, :1] > 0),
    "a shared mask": lambda h: attention(h, mask=np.tri(4, dtype=bool)),
    "lengths": lambda h: attention(h, **lengths((h[:, :, 0, 0] > 0).sum(1))),
    "given lengths": lambda h: attention(h, **lengths(jnp.arange(ROWS) % 4)),
    "a window": lambda h: attention(h, is_causal=True, local_window_size=(2, 0)),
    "under vmap": jax.vmap(attention),
}


def cudnn_batches(program):
    found = (x for x in jaxprs.walk(program) if "dot_product_att" in jaxprs.name(x))
    return {(jaxprs.name(x).split("_")[3], x.invars[0].aval.shape[0]) for x in found}


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn_attention_splits(name):
    program = reading.assert_traces(CUDNN[name], (4, 2, 8))
    assert cudnn_batches(program) == {("fwd", 2), ("bwd", 2)}


@pytest.mark.usefixtures("cudnn")
def test_cudnn_attention_sums_a_shared_bias_s_gradient():
    def loss(bias, h):
        return attention(h, bias=bias).astype(jnp.float32).mean()

    split = jaccum.value_and_grad(loss, microbatch_size=2)
    args = jnp.zeros((1, 2, 4, 4), jnp.bfloat16), normal(ROWS, 4, 2, 8)
    assert cudnn_batches(jaxprs.trace(split, *args)[0]) == {("fwd", 2), ("bwd", 2)}


def test_cudnn_attention_meets_across_rows_and_with_dropout(cudnn):
    def dropped(h):
        h = h.astype(jnp.bfloat16)
        return cudnn.dot_product_attention(h, h, h, dropout_rate=0.1)

    for op in (dropped, lambda h: attention(h.swapaxes(0, 1))):
        assert reading.meetings(op, (4, 2, 8)) == ["dot_product_attention_fwd_wrapper"]
