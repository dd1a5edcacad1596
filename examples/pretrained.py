"""Loading a published model's files, from a folder or from huggingface.co."""

import json
import pathlib

import huggingface_hub
import safetensors.numpy
import tokenizers

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def find(name):
    """Returns the paths of `FILES`, downloading them if `name` is not a folder."""
    if (folder := pathlib.Path(name)).is_dir():
        return [folder / file for file in FILES]
    return [pathlib.Path(huggingface_hub.hf_hub_download(name, file)) for file in FILES]


def load(name):
    """Returns a model's arrays, its config, and a tokenizer that does not pad."""
    config, arrays, spec = find(name)
    spec = json.loads(spec.read_text("utf-8")) | {"padding": None, "truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    # From tokenizers 1.0 on, only a compiled one encodes. transformers needs an older.
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    config = json.loads(config.read_text("utf-8"))
    return safetensors.numpy.load_file(arrays), config, tokenizer
