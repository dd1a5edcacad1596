"""What a release stored must open in every later one.

The files in `checkpoints/` are never rewritten. A new format gets a new folder, from
`python -m tests.test_checkpoints FOLDER`, and a migration for the old ones.
"""

import pathlib
import pickle
import subprocess
import sys

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaccum
from tests.support import assert_close, assert_same

PARAMS = {"table": jnp.zeros((5, 2)), "w": jnp.zeros(2, jnp.bfloat16)}
MAX_ROWS = {"table": 3, "w": None}
LAZY = jaccum.lazy(optax.sgd(1.0, momentum=0.5))
TX = jaccum.accumulate(LAZY, 2, max_rows=MAX_ROWS)
FLAGS = {"base": jnp.ones(2), "scale": jnp.ones(2), "w": jnp.ones(2)}
MASKED = jaccum.accumulate(
    optax.sgd(1.0, momentum=0.5),
    3,
    frozen={name: name == "base" for name in FLAGS},
    keep_max={name: name == "scale" for name in FLAGS},
)
# The entries that each format has and the first one lacks.
ADDED = {"0.2.0": {"masked", "terms"}}


def in_format(entries, folder, library):
    """Leaves out what was added after the release that wrote `folder`."""
    later = [names for release, names in ADDED.items() if release > folder.name]
    if library == "flax":  # It stores only the classes that it knows.
        later.append({"terms"})
    return {k: v for k, v in entries.items() if k not in set().union(*later)}


def gradient(row, value):
    rows = jaccum.IndexedSlices(jnp.full((1, 2), value), jnp.array([row]), (5, 2))
    return {"table": rows, "w": jnp.full(2, value, jnp.bfloat16)}


def full(value):
    return {name: jnp.full(2, value) for name in FLAGS}


def two_terms(x):
    return jaccum.reduce_loss(x) + jaccum.reduce_loss(x[:1], reduction="sum")


def fresh():
    return {
        "accumulator": jaccum.init(PARAMS, max_rows=MAX_ROWS),
        "window": TX.init(PARAMS),
        "lazy": LAZY.init(PARAMS),
        "masked": MASKED.init(FLAGS),
        "terms": two_terms(jnp.zeros(3)),
    }


def used():
    """Every state in mid-run, with values that tell its fields apart."""
    states = fresh()
    accumulator = jaccum.set_global_step(states["accumulator"], 7)
    window = states["window"]
    for row, value, local_step in [
        (1, 2.0, 0),
        (1, 6.0, 0),
        (0, 1.0, 0),
        (0, 1.0, 0),
        (0, 1.0, 0),
    ]:
        _, window = TX.update(
            gradient(row, value), window, value=value, local_step=local_step
        )
    _, window = TX.update(gradient(4, 8.0), window, weight=2, value=5.0)
    _, window = TX.update(gradient(4, 8.0), window, weight=0, local_step=0)
    masked = states["masked"]
    for value, weight in [(7.0, 1), (1.0, 3)]:
        _, masked = MASKED.update(full(value), masked, FLAGS, weight=weight)
    return {
        "accumulator": jaccum.apply(accumulator, gradient(3, 2.0), weight=4),
        "window": window,
        "lazy": LAZY.update(gradient(2, 3.0), states["lazy"])[1],
        "masked": masked,
        "terms": two_terms(jnp.array([1.0, 5.0])),
    }


def others():
    """What else holds our classes, and may stand beside the states in a pickle."""
    return {
        "loss": jaccum.reduce_loss(jnp.array([1.0, 3.0]), reduction="sum"),
        "rows": gradient(3, 2.0)["table"],
        "reduction": jaccum.ReduceOp.MEAN,
        "error": jaccum.AccumulatorClosedError("closed"),
    }


def save(folder):
    states = used()
    (folder / "states.pickle").write_bytes(pickle.dumps(states | others()))
    (folder / "flax.msgpack").write_bytes(
        flax.serialization.to_bytes(in_format(states, folder, "flax"))
    )
    eqx.tree_serialise_leaves(folder / "equinox.eqx", states)
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder / "orbax", states)


def load(folder, library):
    like = in_format(fresh(), folder, library)
    if library == "pickle":
        stored = pickle.loads((folder / "states.pickle").read_bytes())
        assert repr({name: stored.pop(name) for name in others()}) == repr(others())
        return stored
    if library == "flax":
        stored = (folder / "flax.msgpack").read_bytes()
        return flax.serialization.from_bytes(like, stored)
    if library == "equinox":
        return eqx.tree_deserialise_leaves(folder / "equinox.eqx", like)
    with ocp.StandardCheckpointer() as saver:
        return saver.restore(folder / "orbax", like)


STORED = sorted((pathlib.Path(__file__).parent / "checkpoints").iterdir())


@pytest.mark.grid
@pytest.mark.parametrize("library", ["flax", "equinox", "orbax", "pickle"])
@pytest.mark.parametrize(
    "folder", [*STORED, None], ids=lambda f: f.name if f else "new"
)
def test_a_checkpoint_opens_whole_and_continues(folder, library, tmp_path):
    if folder is None:
        (folder := tmp_path / "new").mkdir()
        save(folder)
    states = load(folder, library)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        states, in_format(fresh(), folder, library)
    )
    assert_same(states, in_format(used(), folder, library))

    grads, _, accumulator = jaccum.take(states["accumulator"])
    assert_close(jaccum.densify(grads), jaccum.densify(gradient(3, 2.0)))
    assert accumulator.step == 8
    assert (states["window"].value, states["window"].dropped) == (4, 4)
    updates, window = TX.update(gradient(1, 4.0), states["window"], weight=2, value=1.0)
    assert jaccum.densify(updates)["table"][:, 0].tolist() == [0, -4, 0, 0, -4]
    assert window.value == 3

    if "masked" in states:
        updates, _ = MASKED.update(full(5.0), states["masked"], FLAGS)
        assert {k: x[0] for k, x in updates.items()} == {
            "base": 0,
            "scale": -7,
            "w": -3,
        }
    if "terms" in states:
        terms = [(x.value, x.weight, x.reduction) for x in states["terms"].terms]
        assert terms == [(3, 2, "mean"), (1, 1, "sum")]


@pytest.mark.grid(folder=STORED[:1])
@pytest.mark.parametrize("folder", STORED, ids=lambda f: f.name)
def test_an_old_pickle_opens_before_jaccum_is_imported(folder):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['loss'].value)"
    stored = (folder / "states.pickle").read_bytes()
    command = [sys.executable, "-c", program]
    assert float(subprocess.check_output(command, input=stored, timeout=120)) == 4


def test_a_new_pickle_names_no_private_module():
    stored = pickle.dumps((used(), others()))
    assert b"jaccum" in stored
    assert b"jaccum." not in stored
    assert pickle.loads(stored)[0]["terms"].value == 4


def test_nor_does_a_pickled_class_or_structure():
    classes = [type(x) for x in (*others().values(), jaccum.init(0.0))]
    given = classes, jax.tree.structure((MASKED.init(FLAGS), others()))
    stored = pickle.dumps(given)
    assert b"jaccum." not in stored
    assert pickle.loads(stored) == given


class Subclass(jaccum.Loss):
    pass


def test_a_subclass_is_pickled_under_its_own_name():
    assert type(pickle.loads(pickle.dumps(Subclass(1.0, 2)))) is Subclass


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1]).resolve()
    target.mkdir()
    save(target)
