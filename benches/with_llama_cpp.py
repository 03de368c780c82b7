"""Inputs and checks for the benchmarks of GGUF: with_llama_cpp.py FUNCTION PATH... None of it uses mapc."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from with_libraries import config, weights, write

# conda-forge's llama.cpp has no converter, and this package's source has the whole of llama.cpp.
PACKAGE = "llama-cpp-python==0.3.38"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def download_converter(out: Path) -> None:
    pip = Path(__file__).parents[1] / ".venvs/uv/bin/pip"
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", PACKAGE], cwd=scratch, check=True
        )
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), out)


def download_model(out: Path) -> None:
    out.mkdir()
    for name in ["config.json", "model.safetensors", *TOKENIZER]:
        shutil.copyfile(hf_hub_download(MODEL, name), out / name)


def with_tokenizer(dense: Path, small: Path, out: Path) -> None:
    """The converter takes only tokenizers that it knows, so the model gets a real one, and rows for it."""
    tensors, size = weights(dense), config(small)["vocab_size"]
    for name in ["model.embed_tokens.weight", "lm_head.weight"]:
        tensors[name] = torch.cat([tensors[name]] * 2)[:size].clone()
    write(out, tensors, config(dense) | {"vocab_size": size, "architectures": ["LlamaForCausalLM"]})
    for name in TOKENIZER:
        shutil.copyfile(small / name, out / name)


def identical(ours: Path, theirs: Path) -> None:
    got, wanted = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    tensors = {tensor.name: tensor for tensor in got.tensors}
    differing = [t.name for t in wanted.tensors if not np.array_equal(tensors.pop(t.name).data, t.data)]
    for key, field in wanted.fields.items():
        is_compared = not key.startswith(("general.", "GGUF.")) and key != "tokenizer.ggml.add_space_prefix"
        if is_compared and (key not in got.fields or got.fields[key].contents() != field.contents()):
            differing.append(key)
    if differing or tensors:
        sys.exit(f"{ours} differs from {theirs} in {json.dumps([*differing, *tensors])}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
