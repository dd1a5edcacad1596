"""Fine-tunes a sentence encoder with in-batch negatives, within a memory budget.

    python examples/encoder.py --pairs pairs.tsv --memory 1 --output tuned/

Every query is scored against every passage of its batch, so a mean of microbatches'
losses would be another loss. jaccum runs the encoder in microbatches, and scores once.
"""

import argparse
import functools
import pathlib
import shutil

import bert
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pairs
import pretrained
import safetensors.numpy
from tqdm import tqdm

import jaccum

GIB = 2**30
TEMPERATURE = 0.05


def similarities(weights, batch, num_heads):
    queries, passages = (bert.embed(weights, side, num_heads) for side in batch)
    return queries @ passages.T


def loss_fn(weights, batch, num_heads):
    logits = similarities(weights, batch, num_heads) / TEMPERATURE
    labels = jnp.arange(len(logits))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(weights, batch, num_heads):
    """The share of queries whose own passage is the nearest of all the batch's."""
    nearest = similarities(weights, batch, num_heads).argmax(axis=1)
    return jnp.mean(nearest == jnp.arange(len(nearest)))


def tokenize(texts, tokenizer, length):
    """Returns padded tokens and their mask. A text that is cut keeps its last token."""
    encoded = [e.ids for e in tokenizer.encode_batch(list(texts))]
    encoded = [ids[:-1][: length - 1] + ids[-1:] for ids in encoded]
    tokens = np.zeros((len(encoded), max(map(len, encoded))), np.int32)
    mask = np.zeros(tokens.shape, bool)
    for row, ids in enumerate(encoded):
        tokens[row, : len(ids)], mask[row, : len(ids)] = ids, True
    return tokens, mask


def peak(lowered):
    m = lowered.compile().memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return (held + m.temp_size_in_bytes) / GIB


def save(weights, model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    config, arrays, tokenizer = pretrained.find(model)
    safetensors.numpy.save_file(bert.to_published(weights), folder / arrays.name)
    for path in (config, tokenizer):
        shutil.copyfile(path, folder / path.name)


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, path = parser.add_argument, pathlib.Path
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder")
    add("--pairs", type=path, help="lines of query<TAB>passage; else Python's library")
    add("--output", type=path, help="a new folder for the tuned model")
    add("--memory", type=float, default=1.0, help="GiB that a step may take")
    add("--steps", type=int, default=8, help="updates in all")
    add("--batch-size", type=int, default=256, help="pairs in an update")
    add("--held-out", type=int, default=512, help="pairs kept for measuring accuracy")
    add("--length", type=int, default=24, help="the most tokens in a text")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's")
    return parser


def load(parser, args):
    """Returns the model, and the shuffled pairs as `(queries, passages)` of tokens."""
    if min(args.batch_size, args.held_out, args.length) < 2:
        parser.error("--batch-size, --held-out and --length must be at least 2")
    if args.output and args.output.exists():
        parser.error(f"--output {args.output} exists already: name a new folder")
    source = pairs.from_tsv(args.pairs) if args.pairs else pairs.from_standard_library()
    try:
        texts = list(pairs.distinct(source))
        arrays, config, tokenizer = pretrained.load(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\n--pairs is UTF-8; --model holds {pretrained.FILES}.")
    if config.get("model_type") != "bert":
        parser.error(f"--model must be a BERT, not {config.get('model_type')}")
    if args.length > (positions := config["max_position_embeddings"]):
        parser.error(f"--length can be at most {positions} for this model")
    if len(texts) < args.held_out + args.batch_size:
        parser.error(
            f"there are {len(texts)} distinct pairs: lower --held-out and --batch-size "
            "until they add up to no more"
        )
    np.random.default_rng(0).shuffle(texts)
    data = [tokenize(side, tokenizer, args.length) for side in zip(*texts, strict=True)]
    return bert.from_published(arrays), config, data, len(texts)


def main(argv=None):
    parser = make_parser()
    args = parser.parse_args(argv)
    weights, config, data, count = load(parser, args)

    def take(rows):
        return jax.tree.map(lambda x: x[rows], data)

    heads = config["num_attention_heads"]
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    state = tx.init(weights)

    @functools.cache
    def make_step(size):
        loss = functools.partial(loss_fn, num_heads=heads)
        return jaccum.train_step(loss, tx, microbatch_size=size, donate=True)

    @functools.cache
    def lower(size):
        return make_step(size).lower(weights, state, take(slice(args.batch_size)))

    print(f"{args.batch_size} pairs a step, within {args.memory:g} GiB. Compiling...")
    sizes = [2**i for i in range(args.batch_size.bit_length())]
    try:
        size = jaccum.fit_microbatch_size(lower, sizes, memory=int(args.memory * GIB))
    except ValueError as error:
        parser.error(f"{error}\nRaise --memory, or lower --length.")
    results = {"size": size, "unsplit": peak(lower(None)), "split": peak(lower(size))}
    print(f"Unsplit, a step would take {results['unsplit']:.2f} GiB.")
    print(f"In microbatches of {size}, it takes {results['split']:.2f} GiB.")

    evaluate = jaccum.microbatch(accuracy, microbatch_size=size)
    held_out = take(slice(args.held_out))
    before = float(evaluate(weights, held_out, heads))
    rng, training = np.random.default_rng(0), np.arange(args.held_out, count)
    unseen = training[:0]
    for _ in (bar := tqdm(range(args.steps), unit="step")):
        if len(unseen) < args.batch_size:  # A new epoch: no batch holds a pair twice.
            unseen = rng.permutation(training)
        rows, unseen = np.split(unseen, [args.batch_size])
        weights, state, loss = make_step(size)(weights, state, take(rows))
        bar.set_postfix(loss=float(loss))
    after = float(evaluate(weights, held_out, heads))
    print(
        f"Retrieval accuracy among {args.held_out} held-out pairs: "
        f"{before:.1%} before, {after:.1%} after."
    )
    if args.output:
        save(weights, args.model, args.output)
    return results | {"weights": weights, "before": before, "after": after}


if __name__ == "__main__":
    main()
