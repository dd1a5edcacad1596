"""The row buffers that `max_rows` asks for."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jaccum
from jaccum import IndexedSlices
from tests import support


def test_a_buffer_gives_sorted_unique_padded_rows():
    state = jaccum.init(jnp.zeros(10), max_rows=4)
    state = jaccum.apply(
        state, IndexedSlices([1.0, 2, 9, 1], [-1, 2, 10, 9], (10,)), weight=3
    )
    state = jaccum.apply(state, IndexedSlices([np.nan] * 4, [0, 1, 3, 4], (10,)), -1)
    state = jaccum.apply(
        state, IndexedSlices([np.nan] * 4, [0, 1, 3, 4], (10,)), weight=0
    )
    state = pickle.loads(
        pickle.dumps(jaccum.apply(state, IndexedSlices([4.0], [5], (10,))))
    )

    def taken(*args, **options):
        rows = jaccum.take(state, *args, **options)[0]
        return rows.values.tolist(), rows.indices.tolist()

    assert taken() == ([1.5, 1, 1.5, 0], [2, 5, 9, 10])
    assert taken(per_row=True) == ([2, 4, 2, 0], [2, 5, 9, 10])
    assert taken(9) == ([0] * 4, [10] * 4)


@pytest.mark.parametrize(
    "calls", [[[3, 4, 5]], [[3, 4], [5], [3]], [[3, 4], [5], [0], []]]
)
def test_an_overflow_is_nan_for_that_window_alone(calls):
    state = jaccum.init(jnp.zeros(9), max_rows=2)
    for rows in calls:
        state = jaccum.apply(state, IndexedSlices(np.ones(len(rows)), rows, (9,)))
    grads, _, state = jaccum.take(state)
    assert np.isnan(grads.values).all()
    grads, _, _ = jaccum.take(
        jaccum.apply(state, IndexedSlices([1.0, 2], [8, 0], (9,)))
    )
    assert grads.values.tolist() == [2, 1]


@pytest.mark.parametrize("mapping", support.MAPS)
def test_replicas_rows_count_together(mapping):
    @support.MAPS[mapping]
    def mean(row):
        state = jaccum.init(jnp.zeros(9), max_rows=2, axis_name="data")
        state = jaccum.apply(state, IndexedSlices(1.0 * row[None], row[None], (9,)))
        return jaccum.take(state, 4, axis_name="data", per_row=True)[0].values

    assert mean(jnp.array([7, 2, 7, 7])).tolist() == [[2, 7]] * 4
    assert np.isnan(mean(jnp.array([7, 2, 7, 1]))).all()
