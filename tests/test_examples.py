"""Runs the example programs, offline."""

import json

import bert
import encoder
import finetune
import gpt2
import nnx_decoder
import numpy as np
import pairs
import pytest
import quickstart
import safetensors.numpy
from flax import nnx

from tests import support

pytestmark = pytest.mark.slow


def save_model(folder, arrays, text, **config):
    """Writes a model as it is published, with one token for each character."""
    vocabulary = {char: i for i, char in enumerate(sorted(set(text)))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def test_the_quickstart_learns_and_matches_big_batches():
    results = quickstart.main()
    accuracy, distance = results["jaccum.accumulate"]
    assert accuracy > 0.95
    assert distance < 1e-4 < results["optax.MultiSteps"][1]


def test_fine_tuning_learns_and_resumes_exactly(tmp_path):
    text = "\n\n".join(
        f"{i}\t" + "the quick brown fox"[: 3 + i % 17] for i in range(40)
    )
    (tmp_path / "text.txt").write_text(text)
    weights = gpt2.random_weights(vocabulary=256, width=16, layers=1, positions=16)
    saved = {f"transformer.{name}": np.asarray(x) for name, x in weights.items()}
    save_model(tmp_path, saved, text, n_head=2, n_positions=16)

    def run(*options):
        paths = ["--model", str(tmp_path), "--text", str(tmp_path / "text.txt")]
        return finetune.main([*paths, "--length=16", "--learning-rate=0.01", *options])

    unbroken, before, after = run("--steps=8")
    _, _, halfway = run("--steps=3", f"--checkpoint={tmp_path / 'run'}")
    resumed, restored, _ = run("--steps=8", f"--checkpoint={tmp_path / 'run'}")
    assert after < halfway == restored < before
    support.assert_same(resumed, unbroken)
    *_, padded = run("--steps=8", "--no-trim")
    assert after == pytest.approx(padded, rel=1e-4)


def test_only_the_answers_count(tmp_path):
    text = "ab\tcd\n\nabc\n\nabcdabcd\tdd"
    (tmp_path / "text.txt").write_text(text)
    save_model(tmp_path, {}, text + " ")
    _, _, tokenizer = finetune.load_model(str(tmp_path))
    data = finetune.tokenize(finetune.read_pairs(tmp_path / "text.txt"), tokenizer, 6)
    rows = zip(data["real"].sum(1), data["answers"].tolist(), strict=True)
    assert sorted(rows) == [
        (2, [1, 1, 0, 0, 0, 0]),
        (4, [0, 1, 1, 1, 0, 0]),
        (6, [0, 0, 0, 1, 1, 1]),
    ]


@pytest.fixture
def encoder_options(tmp_path):
    """A random BERT, and words to match with their capitals, which share no token."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijkl"), 3 + i % 6)) for i in range(300)]
    text = "\n".join(f"{word}\t{word.upper()}" for word in words)
    (tmp_path / "pairs.tsv").write_text(text)
    weights = bert.random_weights(vocabulary=32, width=16, layers=2, positions=8)
    config = {"num_attention_heads": 2, "max_position_embeddings": 8}
    save_model(tmp_path, bert.to_published(weights), text, model_type="bert", **config)
    paths = [f"--model={tmp_path}", f"--pairs={tmp_path / 'pairs.tsv'}"]
    return [*paths, "--length=8", "--batch-size=64", "--held-out=32"]


def test_the_encoder_learns_within_a_budget_that_the_batch_exceeds(
    encoder_options, tmp_path
):
    budget = 1 / 1024
    options = [f"--memory={budget}", "--steps=40", "--learning-rate=0.003"]
    run = encoder.main([*encoder_options, *options, f"--output={tmp_path / 'tuned'}"])

    assert run["split"] <= budget < run["unsplit"]
    assert run["before"] < 0.3
    assert run["after"] > 0.8
    saved = safetensors.numpy.load_file(tmp_path / "tuned/model.safetensors")
    support.assert_same(bert.from_published(saved), run["weights"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--batch-size=300", "distinct pairs: lower --held-out"),
        ("--length=9", "at most 8"),
        ("--pairs={}/config.json", "Line 1 of"),
        ("--output={}", "exists already"),
    ],
)
def test_the_encoder_explains_bad_options(
    encoder_options, option, message, tmp_path, capsys
):
    with pytest.raises(SystemExit):
        encoder.main([*encoder_options, option.format(tmp_path)])
    assert message in capsys.readouterr().err


def test_the_default_pairs_match_descriptions_with_names():
    found = pairs.from_standard_library()
    query = next(query for query, name in found if name == "bisect.insort_left")
    assert query.startswith("Insert item x in list a")


def test_the_nnx_decoder_learns_and_resumes_in_mid_window(tmp_path, capsys):
    whole = nnx_decoder.train(tmp_path / "whole", 123)
    log = capsys.readouterr().out
    stopped = nnx_decoder.train(tmp_path / "parts", 42)
    assert stopped["optimizer"].opt_state.accumulator.count == 2
    resumed = nnx_decoder.train(tmp_path / "parts", 123)

    assert capsys.readouterr().out == log
    assert float(log.split()[-1]) > 0.5  # The accuracy. Chance is 1 in 32.
    support.assert_same(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (resumed, whole)))
