"""A tiny language model, and the ways in which people write its last layer and loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaccum
from jaccum._jaxpr import jaxprs

ROWS, LENGTH, WIDTH, VOCABULARY = 8, 7, 6, 44
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def make_params():
    rng = np.random.default_rng(0)
    shapes = {
        "table": (VOCABULARY, WIDTH),
        "mix": (WIDTH, WIDTH),
        "out": (WIDTH, VOCABULARY),
        "bias": (VOCABULARY,),
        "down": (WIDTH, 2),
        "up": (2, VOCABULARY),
        "temperature": (),
    }
    return {
        k: jnp.asarray(rng.normal(size=x) / 2, "float32") for k, x in shapes.items()
    }


def make_batch(rows=ROWS, length=LENGTH):
    """A prompt, an answer and padding in each row, but for one row with no answer."""
    rng = np.random.default_rng(1)
    start, end = (
        rng.integers(0, length // 2, (rows, 1)),
        rng.integers(length // 2 + 1, length + 1, (rows, 1)),
    )
    mask = (np.arange(length) >= start) & (np.arange(length) < end)
    mask[2] = False
    return {
        "x": rng.integers(0, VOCABULARY, (rows, length), np.int32),
        "y": rng.integers(0, VOCABULARY, (rows, length), np.int32),
        "mask": mask.astype(np.float32),
        "score": rng.normal(size=rows).astype(np.float32),
    }


def hidden(p, x):
    return jnp.tanh(jnp.cumsum(p["table"][x], axis=-2) @ p["mix"])


def logits(p, b):
    return hidden(p, b["x"]) @ p["out"]


def masked(losses, mask):
    return (losses * mask).sum() / mask.sum()


def picked(scores, labels):
    return jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]


def untied(p, b):
    return masked(cross_entropy(logits(p, b), b["y"]), b["mask"])


def tied(p, b):
    return masked(cross_entropy(hidden(p, b["x"]) @ p["table"].T, b["y"]), b["mask"])


def unmasked(p, b):
    return cross_entropy(logits(p, b), b["y"]).mean()


def adapter_cap_and_temperature(p, b):
    h = hidden(p, b["x"])
    z = jnp.einsum("bld,vd->blv", h, p["table"]) + h @ p["down"] @ p["up"] + p["bias"]
    z = 3 * jnp.tanh(z / 3) / jnp.exp(p["temperature"])
    return masked(-picked(jax.nn.log_softmax(z), b["y"]), b["mask"])


def shifted(p, b):
    return masked(cross_entropy(logits(p, b)[:, :-1], b["x"][:, 1:]), b["mask"][:, 1:])


def flattened(p, b):
    z = logits(p, b)[:, :-1].reshape(-1, VOCABULARY)
    return masked(cross_entropy(z, b["x"][:, 1:].ravel()), b["mask"][:, 1:].ravel())


def flat_product(p, b):
    z = hidden(p, b["x"]).reshape(-1, WIDTH) @ p["out"]
    scores = jax.nn.log_softmax(z)[jnp.arange(len(z)), b["y"].ravel()]
    return masked(-scores, b["mask"].ravel())


def matrix_on_the_left(p, b):
    z = p["table"] @ hidden(p, b["x"]).reshape(-1, WIDTH).T
    return masked(cross_entropy(z.T, b["y"].ravel()), b["mask"].ravel())


def indexed(p, b):
    rows, length = b["y"].shape
    scores = jax.nn.log_softmax(logits(p, b))
    return masked(
        -scores[jnp.arange(rows)[:, None], jnp.arange(length), b["y"]], b["mask"]
    )


def mapped_over_tokens(p, b):
    def token(h, y):
        return -jax.nn.log_softmax(p["table"] @ h + p["bias"])[y]

    return masked(jax.vmap(jax.vmap(token))(hidden(p, b["x"]), b["y"]), b["mask"])


def time_major(p, b):
    z = jnp.swapaxes(logits(p, b), 0, 1)
    return masked(cross_entropy(z, b["y"].T), b["mask"].T)


def smoothed(p, b):
    labels = optax.smooth_labels(jax.nn.one_hot(b["y"], VOCABULARY), 0.1)
    return masked(optax.softmax_cross_entropy(logits(p, b), labels), b["mask"])


def one_sum(p, b):
    labels = jax.nn.one_hot(b["y"], VOCABULARY) * b["mask"][..., None]
    return -jnp.sum(labels * jax.nn.log_softmax(logits(p, b))) / b["mask"].sum()


def z_loss(p, b):
    z = logits(p, b)
    total = cross_entropy(z, b["y"]) + 0.1 * jax.nn.logsumexp(z, -1) ** 2
    return masked(total, b["mask"]) + 0.01 * jnp.mean(z**2)


def ignored_labels(p, b):
    labels = jnp.where(b["mask"] > 0, b["y"], -100)
    losses = cross_entropy(logits(p, b), jnp.maximum(labels, 0))
    return jnp.where(labels == -100, 0.0, losses).sum() / (labels != -100).sum()


def weights_in_a_product(p, b):
    return cross_entropy(logits(p, b), b["y"]).ravel() @ b["mask"].ravel() / 40


def banned_tokens(p, b):
    z = jnp.where(jnp.arange(VOCABULARY) < 40, logits(p, b), -1e9)
    return masked(cross_entropy(z[..., :42], b["y"] % 40), b["mask"])


def last_position(p, b):
    return cross_entropy(logits(p, b)[:, -1], b["y"][:, 0]).mean()


def teacher(p, b):
    target = jax.lax.stop_gradient(hidden(p, b["y"]) @ p["table"].T)[:, 1:]
    losses = optax.kl_divergence(
        jax.nn.log_softmax(logits(p, b)[:, :-1]), jax.nn.softmax(target)
    )
    return masked(losses, b["mask"][:, 1:])


def each_label(p, b):
    labels = jax.nn.one_hot(b["y"], VOCABULARY)
    return masked(
        optax.sigmoid_binary_cross_entropy(logits(p, b), labels).sum(-1), b["mask"]
    )


@jax.custom_vjp
def _with_own_rule(z, labels):
    return jax.nn.logsumexp(z, -1) - (z * labels).sum(-1)


_with_own_rule.defvjp(
    lambda z, labels: (_with_own_rule(z, labels), (z, labels)),
    # Twice the true derivative, which shows that the rule is what runs.
    lambda saved, g: (2 * g[..., None] * (jax.nn.softmax(saved[0]) - saved[1]), None),
)


def custom_rule(p, b):
    return masked(
        _with_own_rule(logits(p, b), jax.nn.one_hot(b["y"], VOCABULARY)), b["mask"]
    )


def under_jit_and_checkpoint(p, b):
    head = jax.checkpoint(jax.jit(lambda w, h: h @ w))
    return jax.jit(lambda z: masked(cross_entropy(z, b["y"]), b["mask"]))(
        head(p["out"], hidden(p, b["x"]))
    )


def several_heads_in_one_product(p, b):
    w = jnp.stack([p["out"], p["table"].T], 1)
    z = jnp.einsum("bld,dkv->blkv", hidden(p, b["x"]), w)
    return masked(cross_entropy(z, jnp.stack([b["x"], b["y"]], -1)).sum(-1), b["mask"])


def largest_logit(p, b):
    """Many entries tie, and share the derivative."""
    z = logits(p, b)
    return (z - jax.lax.stop_gradient(z) + jnp.round(z)).max()


def mask_over_the_vocabulary(p, b):
    labels, where = jax.nn.one_hot(b["y"], VOCABULARY), b["mask"][..., None] > 0
    return jnp.sum(labels * logits(p, b), where=where) / b["mask"].sum()


def infinite_at_a_dropped_position(p, b):
    """The last position, which only the z-loss has, bans the first one's label."""
    is_last = jnp.arange(LENGTH)[:, None] == LENGTH - 1
    z = jnp.where(is_last & (jnp.arange(VOCABULARY) == 0), -1e9, logits(p, b))
    labels = b["y"][:, :-1].at[:, 0].set(0)
    losses = jnp.exp(cross_entropy(z[:, :-1], labels) * p["temperature"] ** 2 - 4)
    return losses.mean() + jax.nn.logsumexp(z, -1).mean()


def two_heads(p, b):
    return untied(p, b) + 0.5 * tied(p, b | {"y": b["x"]})


def preferences(p, b):
    chosen, rejected = (
        (-cross_entropy(hidden(p, b[k]) @ p["out"], b[k][:, ::-1]) * b["mask"]).sum(1)
        for k in "xy"
    )
    return -jax.nn.log_sigmoid(0.3 * (chosen - rejected)).mean()


def policy(p, b):
    scores = -cross_entropy(logits(p, b), b["y"])
    ratio = jnp.exp((scores * b["mask"]).sum(1) / 10)
    return -jnp.minimum(
        ratio * b["score"], jnp.clip(ratio, 0.2, 0.3) * b["score"]
    ).mean()


def with_metrics(p, b):
    z = logits(p, b)
    losses, scores = cross_entropy(z, b["y"]), jax.nn.log_softmax(z)
    return masked(losses, b["mask"]), {
        "accuracy": masked(z.argmax(-1) == b["y"], b["mask"]),
        "entropy": -(jnp.exp(scores) * scores).sum(-1).mean(),
        "largest": z.max(),
        "has_nan": jnp.isnan(z).any(),
        "losses": losses,
        "best": jax.lax.top_k(z, 3)[1],
    }


def declared(p, b):
    return jaccum.reduce_loss(cross_entropy(logits(p, b), b["y"]), b["mask"])


ONCE = [
    untied, tied, unmasked, adapter_cap_and_temperature, shifted, flattened,
    flat_product, matrix_on_the_left, indexed, mapped_over_tokens, time_major, smoothed,
    one_sum, z_loss, ignored_labels, weights_in_a_product, banned_tokens, last_position,
    teacher, each_label, custom_rule, under_jit_and_checkpoint, two_heads,
    largest_logit, mask_over_the_vocabulary, infinite_at_a_dropped_position,
]  # fmt: skip
TWICE = [preferences, policy]


def softmax_over_positions(p, b):
    return -picked(jax.nn.log_softmax(logits(p, b), axis=1), b["y"]).mean()


def neighbours(p, b):
    z = logits(p, b)
    return jnp.mean((z[:, 1:] - z[:, :-1]) ** 2)


def centred(p, b):
    z = logits(p, b)
    return cross_entropy(z - z.mean(1, keepdims=True), b["y"]).mean()


def scaled_by_its_own_loss(p, b):
    z = logits(p, b)
    scale = cross_entropy(z, b["y"]).mean(1)[:, None, None]
    return cross_entropy(z / scale, b["y"]).mean()


def other_positions(p, b):
    rows, length = b["y"].shape
    scores = jax.nn.log_softmax(logits(p, b))
    return -scores[
        jnp.arange(rows)[:, None], length - 1 - jnp.arange(length), b["y"]
    ].mean()


def scrambled(p, b):
    z = logits(p, b).reshape(len(b["y"]), VOCABULARY, -1)
    return cross_entropy(jnp.swapaxes(z, 1, 2), b["y"]).mean()


MEETING = [
    softmax_over_positions,
    neighbours,
    centred,
    scaled_by_its_own_loss,
    other_positions,
    scrambled,
]


def equations(fun, *args):
    """Those that run, at any depth."""
    return list(jaxprs.walk(jaxprs.trace(fun, *args)[0]))


def most_positions(fun, *args):
    """How many positions' logits the largest array has. A layer counts as `WIDTH`."""
    sizes = (
        x.aval.shape
        for eqn in equations(fun, *args)
        for x in eqn.outvars
        if hasattr(x.aval, "shape")
    )
    return max(np.prod(x) // VOCABULARY for x in sizes if VOCABULARY in x)
