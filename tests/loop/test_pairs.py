"""Every pair of options, front ends and ways to replicate, against the big batch."""

import contextlib
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaccum
from tests import declared, support
from tests.support import assert_close

FLAGS = "axes names skip_empty sparse keep_max dtype grad_dtype state aux keys terms"
FLAGS += " transform frozen grad_sharding remainder"
FACTORS = dict.fromkeys(FLAGS.split(), (False, True)) | {
    "front": ("value_and_grad", "train_step", "window", "microbatch"),
    "replicas": (None, "auto", "explicit", "checked"),
}
OFFERED_BY_MICROBATCH = {"axes", "names", "aux", "keys", "terms", "remainder"}


def is_allowed(case):
    on = {flag for flag in FLAGS.split() if case[flag]}
    return not (
        (case["front"] == "microbatch" and on - OFFERED_BY_MICROBATCH)
        or ("terms" in on and ("transform" in on or case["front"] == "window"))
        or ("frozen" in on and case["front"] != "window")
        or ("grad_sharding" in on and case["replicas"] not in ("auto", "explicit"))
    )


def covering_cases():
    """Few cases, in which every allowed pair of values occurs."""
    rng = random.Random(0)

    def draw():
        case = {name: rng.choice(values) for name, values in FACTORS.items()}
        if case["front"] == "microbatch":
            case |= dict.fromkeys({*FLAGS.split()} - OFFERED_BY_MICROBATCH, False)
        return case

    pool = list(filter(is_allowed, (draw() for _ in range(2000))))
    pairs = [set(itertools.combinations(case.items(), 2)) for case in pool]
    missing = set().union(*pairs)
    while missing:
        best = max(range(len(pool)), key=lambda i: len(pairs[i] & missing))
        missing -= pairs[best]
        yield pool[best]


@jax.custom_vjp
def record_amax(x, amax):
    """As an FP8 layer does, this reports its largest cotangent as a gradient."""
    return x


record_amax.defvjp(lambda x, _: (x, None), lambda _, g: (g, jnp.abs(g).max()))

RNG = np.random.default_rng(0)
PARAMS = {
    "table": RNG.normal(size=(40, 4)).astype("float32"),
    "w": RNG.normal(size=(4, 4)).astype("float32") / 2,
    "base": RNG.normal(size=4).astype("float32"),
    "amax": np.zeros((), "float32"),
}
IDS = RNG.integers(0, 40, (12, 2))
MASK = np.float32([0, 0, 1, 3, 2, 1, 1, 1, 0, 0, 0, 0])
RULES = {"rows": "concat", "low": "min", "sum": "sum"}


def only(name, value, other=None):
    return {k: value if k == name else other for k in PARAMS}


def model(case):
    def fun(params, batch, key, tokens):
        ids, mask = batch["ids"].T if case["axes"] else batch["ids"], batch["mask"]
        x = params["table"][ids].sum(1) * params["base"][None]
        x = record_amax(x, params["amax"]) if case["keep_max"] else x
        errors = jnp.sum(jnp.tanh(x @ params["w"]) ** 2, 1)
        if case["keys"]:
            errors += jax.random.uniform(key) > 2
        loss = jaccum.reduce_loss(errors * batch.get("scale", 2), mask)
        if case["terms"]:
            loss += jaccum.reduce_loss(errors**2, mask > 1)
        aux = {
            "rows": errors * mask,
            "low": jnp.min(-errors * mask),
            "sum": errors @ mask,
        }
        result = [loss, tokens + mask.sum()][: 1 + case["state"]] + [aux] * case["aux"]
        return tuple(result) if len(result) > 1 else loss

    return fun


def options_of(case):
    name = (lambda name, _: name) if case["names"] else (lambda _, position: position)
    options = {
        "microbatch_size": 4 if case["remainder"] else 2,
        "batch_argnums": name("batch", 1),
    }
    options["microbatch_size"] += case["remainder"] and not case["replicas"]
    for flag, given in {
        "axes": {"batch_axes": {"ids": -1, "mask": 0, "scale": None}},
        "keys": {"key_argnums": name("key", 2)},
        "replicas": {"axis_name": "data"},
        "skip_empty": {"skip_empty": True},
        "sparse": {"sparse": only("table", True, False)},
        "keep_max": {"keep_max": only("amax", True, False)},
        "dtype": {"dtype": only("w", jnp.bfloat16)},
        "grad_dtype": {"grad_dtype": only("w", jnp.float16)},
        "state": {"state_argnum": name("tokens", 3), "state_reduction": "sum"},
        "aux": {"has_aux": True, "aux_reduction": RULES},
        "transform": {"transform": lambda grads: optax.tree.scale(3, grads)},
        "grad_sharding": {"grad_sharding": only("w", jax.P("data"))},
    }.items():
        options |= given if case[flag] else {}
    return options


def front_end(case):
    """A function of `fun`'s arguments that gives `(value, gradient)`."""
    fun, options = model(case), options_of(case)
    if case["front"] == "value_and_grad":
        return declared.value_and_grad(fun, **options)
    if case["front"] == "microbatch":
        if options.pop("has_aux", False):
            options["out_reduction"] = None, options.pop("aux_reduction")
        return whole_batch(declared.microbatch(fun, **options))
    tx = jaccum.lazy(optax.sgd(1.0)) if case["sparse"] else optax.sgd(1.0)
    if case["front"] == "window":
        own = {k: options.pop(k, None) for k in ("dtype", "axis_name", "keep_max")}
        rows = only("table", 24) if case["sparse"] else None
        frozen = only("base", case["frozen"], False)
        tx = jaccum.accumulate(tx, 1, max_rows=rows, frozen=frozen, **own)
    step = declared.train_step(fun, tx, **options)

    def run(params, *args):
        state = tx.init(params) if case["replicas"] == "checked" else step.init(params)
        new, _, value = step(params, state, *args)
        return value, optax.tree.sub(params, new)

    return run


def whole_batch(fun):
    def scalar(*args):
        value = fun(*args)
        return (value[0] if isinstance(value, tuple) else value).value, value

    return lambda *args: jax.grad(scalar, has_aux=True)(*args)[::-1]


def describe(case):
    return "-".join(k if v is True else v for k, v in case.items() if v)


CASES = list(covering_cases())


@pytest.mark.grid(case=CASES[:4])
@pytest.mark.parametrize("case", CASES, ids=describe)
def test_options_together_equal_the_big_batch(case):
    batch, specs = (
        {"ids": IDS, "mask": MASK},
        {"ids": jax.P("data"), "mask": jax.P("data")},
    )
    if case["axes"]:
        batch |= {"ids": IDS.T, "scale": np.float32(2)}
        specs |= {"ids": jax.P(None, "data"), "scale": jax.P()}
    args = PARAMS, batch, jax.random.key(0) if case["keys"] else None, np.float32(5)
    value, grads = jax.device_get(jax.jit(whole_batch(model(case)))(*args))
    grads = optax.tree.scale(3 if case["transform"] else 1, grads)
    grads["base"] *= not case["frozen"]

    run, context = front_end(case), contextlib.nullcontext()
    mesh = support.make_mesh(case["replicas"] == "explicit", data=2)
    if case["replicas"] == "checked":
        value_specs = [jax.P()] * (1 + case["state"])
        value_specs += [
            {k: jax.P("data") if k == "rows" else jax.P() for k in RULES}
        ] * case["aux"]
        out_specs = tuple(value_specs) if len(value_specs) > 1 else jax.P(), jax.P()
        in_specs = jax.P(), specs, jax.P(), jax.P()
        run = jax.shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    elif case["replicas"]:
        context = jax.set_mesh(mesh)
    with context:
        found = jax.device_get(jax.jit(run)(*args))
    assert_close(found[0], value, 1e-4)
    narrow = case["dtype"] or case["grad_dtype"]
    assert_close(jaccum.densify(found[1]), grads, 2e-2 if narrow else 1e-4)
