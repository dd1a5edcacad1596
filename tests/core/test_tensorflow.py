"""Replays what TensorFlow did. `tensorflow/record.py` describes the format."""

import json
import pathlib

import jax
import numpy as np
import pytest

import jaccum

RECORDINGS = json.loads(
    (pathlib.Path(__file__).parent / "tensorflow/recordings.json").read_text()
)
TOLERANCE = {"float16": 1e-3, "float32": 2e-7, "float64": 1e-15}


class Pure:
    """The pure functions behind the blocking accumulator's methods."""

    def __init__(self, params, max_rows, **options):
        self.state, self.options = jaccum.init(params, max_rows=max_rows), options

    def apply_grad(self, grads, local_step):
        self.state = jaccum.apply(self.state, grads, local_step)

    def set_global_step(self, step):
        self.state = jaccum.set_global_step(self.state, step)

    def num_accumulated(self):
        return jaccum.num_accumulated(self.state)

    def take_grad(self, num_required, timeout):
        grads, ready, self.state = jaccum.take(self.state, num_required, **self.options)
        if not ready:
            raise TimeoutError
        return grads


def gradient(op, shape, dtype):
    if "grad" in op:
        return np.array(op["grad"], dtype)
    # Padded to one size, so that each case compiles once.
    values, indices = np.ones((4, *shape[1:]), dtype), np.full(4, shape[0])
    n = len(op["indices"])
    values[:n], indices[:n] = np.reshape(op["values"], (n, *shape[1:])), op["indices"]
    return jaccum.IndexedSlices(values, indices, shape)


def check(result, expected, shape, tolerance):
    if isinstance(expected, dict):
        n = len(expected["indices"])
        values = np.zeros(shape)
        values[:n] = np.reshape(expected["values"], (n, *shape[1:]))
        indices = expected["indices"] + [shape[0]] * (shape[0] - n)
        if isinstance(result, jaccum.IndexedSlices):
            assert result.indices.tolist() == indices
            result, expected = result.values, values
        else:
            expected = np.zeros(shape)
            expected[indices[:n]] = values[:n]
    np.testing.assert_allclose(result, expected, rtol=tolerance)


def replay(case, make, buffered):
    shape, dtype = tuple(case["shape"]), case["dtype"]
    with jax.enable_x64(dtype == "float64"):
        acc = make(
            np.zeros(shape, dtype),
            max_rows=shape[0] if buffered else None,
            reduction=case["reduction"],
            per_row=buffered,
        )
        for op in case["ops"]:
            if op["op"] == "apply":
                acc.apply_grad(gradient(op, shape, dtype), op["local_step"])
            elif op["op"] == "set_step":
                acc.set_global_step(op["step"])
            elif op["ready"]:
                result = acc.take_grad(op["num_required"], timeout=0)
                check(result, op["result"], shape, TOLERANCE[dtype])
            else:
                with pytest.raises(TimeoutError):
                    acc.take_grad(op["num_required"], timeout=0)
            assert acc.num_accumulated() == op["count"]


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_accumulators_replay(kind):
    cases = [case for case in RECORDINGS["cases"] if case["kind"] == kind]
    assert cases
    for case in cases:
        for make in (Pure, jaccum.ConditionalAccumulator):
            replay(case, make, buffered=kind == "sparse")


def test_sparse_sums_replay_into_a_dense_sum():
    cases = [
        case
        for case in RECORDINGS["cases"]
        if (case["kind"], case["reduction"]) == ("sparse", "sum")
    ]
    assert cases
    for case in cases:
        replay(case, Pure, buffered=False)


def test_densify_replays():
    for case in RECORDINGS["densify"]:
        shape = case["dense_shape"]
        values = np.array(case["values"], "float32").reshape(-1, *shape[1:])
        slices = jaccum.IndexedSlices(values, case["indices"], shape)
        np.testing.assert_array_equal(jax.jit(jaccum.densify)(slices), case["result"])


def test_average_loss_is_our_sum_over_the_batch_size():
    for case in RECORDINGS["average_loss"]:
        losses, size = np.array(case["per_example_loss"]), case["global_batch_size"]
        weights = case["sample_weight"]
        weights = None if weights is None else np.array(weights)
        total = jaccum.reduce_loss(losses, weights, reduction="sum")
        size = len(losses) if size is None else size
        assert case["result"] == pytest.approx(float(total / size) if size else 0)
