"""Record what TensorFlow's gradient accumulators do on random operation sequences.

    python record.py SEED COUNT OUTPUT.json

Needs TensorFlow. Every "count" and "result" is read back from TensorFlow.

Format: {"source", "cases", "densify", "average_loss"}

cases: {"kind": "dense"|"sparse", "shape", "dtype", "reduction": "mean"|"sum", "ops"}
  Each case starts from a new accumulator. A sparse "shape" is the full dense
  shape, rows first. Every op carries "count", num_accumulated after it.
    {"op": "apply", "local_step", "grad"}                 dense
    {"op": "apply", "local_step", "indices", "values"}    sparse; sorted, unique
    {"op": "set_step", "step"}
    {"op": "take", "num_required", "ready", "result"}
  A take that would block is not run: "ready" is false and "result" is null.
  A sparse result is {"indices", "values"}. An empty "values" is written [];
  its real shape is [0, *shape[1:]].
densify: {"indices", "values", "dense_shape", "result"}, float32.
average_loss: {"per_example_loss", "sample_weight", "global_batch_size", "result"},
  float32, one replica.

Inputs are multiples of 1/8 in [-4, 4], so all sums are exact even in float16
and only a division can round. Results are written without further rounding.
"""

import argparse
import json
import math
import random

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

CONFIG = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
TIMEOUT = v1.RunOptions(
    timeout_in_ms=30_000
)  # an unexpected block fails instead of hanging
DENSE_SHAPES = [(), (), (1,), (3,), (4,), (2, 2), (2, 3), (2, 1, 2)]
SPARSE_SHAPES = [(4,), (6,), (1, 2), (3, 2), (5, 2), (6, 3), (4, 2, 2)]
DTYPES = ["float32", "float32", "float16", "float32", "float32", "float64", "float32"]


def eighths(rng, shape, dtype="float32", low=-32, high=32):
    flat = [rng.randint(low, high) / 8 for _ in range(math.prod(shape))]
    return np.array(flat, dtype).reshape(shape)


def sparse_gradient(rng, shape, dtype):
    size = 0 if rng.random() < 0.1 else rng.randint(1, min(shape[0], 4))
    indices = sorted(rng.sample(range(shape[0]), size))
    values = eighths(rng, (size, *shape[1:]), dtype)
    if size and rng.random() < 0.15:
        values[rng.randrange(size)] = 0  # a row that is present but zero
    return indices, values


def record_case(rng, kind, dtype, reduction):
    sparse = kind == "sparse"
    shape = rng.choice(SPARSE_SHAPES if sparse else DENSE_SHAPES)
    ops = []
    with tf.Graph().as_default(), v1.Session(config=CONFIG) as sess:
        cls = v1.SparseConditionalAccumulator if sparse else v1.ConditionalAccumulator
        acc = cls(tf.as_dtype(dtype), shape=shape, reduction_type=reduction.upper())
        values_in = v1.placeholder(dtype)
        indices_in = v1.placeholder(tf.int64, [None])
        step_in = v1.placeholder(tf.int64, [])
        required_in = v1.placeholder(tf.int32, [])
        if sparse:
            apply_op = acc.apply_grad(indices_in, values_in, shape, local_step=step_in)
        else:
            apply_op = acc.apply_grad(values_in, local_step=step_in)
        set_step_op = acc.set_global_step(step_in)
        take_op = acc.take_grad(required_in)
        count_op = acc.num_accumulated()

        # TensorFlow has no getter for the step. `near` only steers the random
        # steps towards the stale/fresh boundary; no recorded output uses it.
        near, count = 0, 0
        length = rng.randint(8, 30)
        for position in range(length):
            action = rng.choices(["apply", "take", "set_step"], [65, 24, 11])[0]
            if action == "take" and count == 0 and rng.random() < 0.7:
                action = "apply"
            drain = position == length - 1 and count > 0  # show what is left inside
            if drain or action == "take":
                choices = (
                    [1, count]
                    if drain
                    else [1, count - 1, count, count, count + 1, count + 2]
                )
                required = max(1, rng.choice(choices))
                op = {
                    "op": "take",
                    "num_required": required,
                    "ready": count >= required,
                    "result": None,
                }
                if op["ready"]:
                    out = sess.run(take_op, {required_in: required}, options=TIMEOUT)
                    if sparse:
                        op["result"] = {
                            "indices": out.indices.tolist(),
                            "values": out.values.tolist(),
                        }
                    else:
                        op["result"] = out.tolist()
                    near += 1
            elif action == "set_step":
                near = max(0, near + rng.choice([-3, -2, -1, 0, 1, 1, 2, 5]))
                sess.run(set_step_op, {step_in: near})
                op = {"op": "set_step", "step": near}
            else:
                step = max(0, near + rng.choice([-3, -1, -1, 0, 0, 0, 0, 0, 1, 4]))
                op = {"op": "apply", "local_step": step}
                if sparse:
                    indices, values = sparse_gradient(rng, shape, dtype)
                    sess.run(
                        apply_op,
                        {indices_in: indices, values_in: values, step_in: step},
                    )
                    op.update(indices=indices, values=values.tolist())
                else:
                    grad = eighths(rng, shape, dtype)
                    sess.run(apply_op, {values_in: grad, step_in: step})
                    op["grad"] = grad.tolist()
            op["count"] = count = int(sess.run(count_op))
            ops.append(op)
    return {
        "kind": kind,
        "shape": list(shape),
        "dtype": dtype,
        "reduction": reduction,
        "ops": ops,
    }


def evaluate(build):
    with tf.Graph().as_default(), v1.Session(config=CONFIG) as sess:
        return sess.run(build()).tolist()


def record_densify(rng, number):
    shape = rng.choice(SPARSE_SHAPES)
    size = 0 if number % 15 == 14 else rng.randint(1, 7)
    indices = [rng.randrange(shape[0]) for _ in range(size)]
    values = eighths(rng, (size, *shape[1:]))
    result = evaluate(
        lambda: tf.convert_to_tensor(
            tf.IndexedSlices(
                tf.constant(values), tf.constant(indices, tf.int64), tf.constant(shape)
            )
        )
    )
    return {
        "indices": indices,
        "values": values.tolist(),
        "dense_shape": list(shape),
        "result": result,
    }


def record_average_loss(rng, number):
    batch = 0 if number % 15 == 14 else rng.randint(1, 6)
    shape = (batch, rng.randint(2, 3)) if batch and number % 3 == 2 else (batch,)
    loss = eighths(rng, shape, low=0)
    weight_shape = rng.choice([None, None, (), (batch,), (batch,), shape])
    weight = (
        None if weight_shape is None else eighths(rng, weight_shape, low=0, high=16)
    )
    size = (
        0
        if number % 15 == 7
        else rng.choice([None, None, batch, 2 * batch, rng.randint(1, 24)])
    )
    result = evaluate(lambda: tf.nn.compute_average_loss(loss, weight, size))
    return {
        "per_example_loss": loss.tolist(),
        "sample_weight": None if weight is None else weight.tolist(),
        "global_batch_size": size,
        "result": result,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, help="number of accumulator cases")
    parser.add_argument("output")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    extras = range(max(1, args.count // 2))
    tables = {
        # The periods 2, 7 and 3 are coprime: 42 cases cover every combination.
        "cases": [
            record_case(
                rng,
                ("dense", "sparse")[i % 2],
                DTYPES[i % 7],
                ("mean", "mean", "sum")[i % 3],
            )
            for i in range(args.count)
        ],
        "densify": [record_densify(rng, i) for i in extras],
        "average_loss": [record_average_loss(rng, i) for i in extras],
    }
    with open(args.output, "w", encoding="utf-8") as out:
        out.write('{"source":' + json.dumps(f"tensorflow {tf.__version__}"))
        for name, rows in tables.items():  # one record a line, for readable diffs
            lines = (
                json.dumps(row, separators=(",", ":"), allow_nan=False) for row in rows
            )
            out.write(f',\n"{name}":[\n' + ",\n".join(lines) + "\n]")
        out.write("}\n")


if __name__ == "__main__":
    main()
