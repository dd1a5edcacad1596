"""Fine-tunes a pretrained GPT-2 on prompts and answers, of which the answers count.

    python examples/finetune.py --text notes.txt --checkpoint run/

The loss is a plain masked mean. `trim` skips the padding, and the prompts get no
logits. Run it again with the same `--checkpoint` to resume.
"""

import argparse
import contextlib
import functools
import pathlib

import gpt2
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pairs
import pretrained
from tqdm import trange

import jaccum

# Attention is causal and padding comes last, so cutting it changes no token's loss.
TRIM = jaccum.Trim(lambda batch: batch["real"])


def load_model(name):
    """Returns the weights, config and tokenizer in a folder or on huggingface.co."""
    arrays, config, tokenizer = pretrained.load(name)
    # Published files also hold causal masks, and may repeat the tied output layer.
    extras = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    weights = {
        key.removeprefix("transformer."): jax.numpy.array(array, "float32")
        for key, array in arrays.items()
        if not key.endswith(extras)
    }
    return weights, config, tokenizer


def read_pairs(path):
    """Paragraphs, each of which is a prompt, a tab and an answer, or just an answer."""
    if path is None:
        return list(pairs.code_and_docstrings())
    paragraphs = path.read_text("utf-8-sig").split("\n\n")
    return [x.split("\t", 1) if "\t" in x else ("", x) for x in paragraphs]


def tokenize(texts, tokenizer, length):
    """Returns shuffled rows of `length + 1` padded tokens, and masks of their targets.

    A row that is too long loses the end of its prompt, down to half of the row.
    """
    rows = []
    for pair in dict.fromkeys(tuple(" ".join(x.split()) for x in y) for y in texts):
        prompt = tokenizer.encode(pair[0]).ids
        answer = tokenizer.encode(" " * bool(prompt) + pair[1]).ids
        prompt = prompt[: max(length // 2, length + 1 - len(answer))]
        if answer and len(prompt + answer) > 1:
            rows.append(((prompt + answer)[: length + 1], max(1, len(prompt))))
    np.random.default_rng(0).shuffle(rows)
    tokens = np.zeros((len(rows), length + 1), np.int32)
    real, answers = np.zeros((2, len(rows), length), np.float32)
    for i, (ids, start) in enumerate(rows):
        tokens[i, : len(ids)], real[i, : len(ids) - 1] = ids, 1
        answers[i, start - 1 : len(ids) - 1] = 1
    return {"tokens": tokens, "real": real, "answers": answers}


def take(data, rows):
    return {name: x[rows] for name, x in data.items()}


def loss_fn(weights, batch, num_heads):
    losses = gpt2.token_losses(weights, batch["tokens"], num_heads)
    return (losses * batch["answers"]).sum() / batch["answers"].sum()


def make_optimizer(learning_rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    add("--text", type=pathlib.Path, help="UTF-8 paragraphs; else Python's library")
    add("--checkpoint", type=pathlib.Path, help="a folder to save to and resume from")
    add("--steps", type=int, default=20, help="updates in all")
    add("--save-every", type=int, default=10, help="updates between checkpoints")
    add("--batch-size", type=int, default=32, help="rows in an update")
    add("--microbatch-size", type=int, default=8, help="full rows at once")
    add("--length", type=int, default=256, help="the most tokens in a row")
    add("--no-trim", action="store_true", help="run the padding too")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's")
    return parser


def main(argv=None):
    parser = make_parser()
    args = parser.parse_args(argv)
    if min(args.save_every, args.batch_size, args.microbatch_size, args.length) < 1:
        parser.error("sizes, --length and --save-every must be at least 1")
    try:
        texts = read_pairs(args.text)
        weights, config, tokenizer = load_model(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\n--text is UTF-8; --model holds {pretrained.FILES}.")
    if args.length > config["n_positions"]:
        parser.error(f"--length can be at most {config['n_positions']} for this model")
    data = tokenize(texts, tokenizer, args.length)
    if (count := len(data["tokens"])) < 2:
        parser.error("--text needs two paragraphs or more, with blank lines between")
    held_out = min(args.batch_size, max(1, count // 10))

    loss = functools.partial(loss_fn, num_heads=config["n_head"])
    tx, size = make_optimizer(args.learning_rate), args.microbatch_size
    trim = None if args.no_trim else TRIM
    train_step = jaccum.train_step(
        loss, tx, microbatch_size=size, trim=trim, donate=True
    )
    evaluate = jaccum.microbatch(loss, microbatch_size=size)
    test = take(data, slice(held_out))

    run, first = {"weights": weights, "optimizer": train_step.init(weights)}, 0
    with contextlib.ExitStack() as stack:
        if args.checkpoint:
            options = ocp.CheckpointManagerOptions(max_to_keep=1)
            manager = ocp.CheckpointManager(args.checkpoint.resolve(), options=options)
            stack.enter_context(manager)
            if first := manager.latest_step() or 0:
                run = manager.restore(first, args=ocp.args.StandardRestore(run))
                print(f"Resuming from step {first}.")
        weights, state = run["weights"], run["optimizer"]
        before = float(evaluate(weights, test))
        bar = trange(first, args.steps, initial=first, total=args.steps)
        for step in bar:
            # The rows follow from the step alone, so a resumed run sees the same ones.
            rows = step * args.batch_size + np.arange(args.batch_size)
            rows = held_out + rows % (count - held_out)
            batch = take(data, rows)
            weights, state, value = train_step(weights, state, batch)
            bar.set_postfix(loss=float(value), tokens=int(batch["answers"].sum()))
            done = step + 1
            if args.checkpoint and (done % args.save_every == 0 or done == args.steps):
                run = {"weights": weights, "optimizer": state}
                manager.save(done, args=ocp.args.StandardSave(run))
                manager.wait_until_finished()  # The next step donates these arrays.
    after = float(evaluate(weights, test))
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")
    return weights, before, after


if __name__ == "__main__":
    main()
