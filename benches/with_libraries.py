"""Inputs, answers and usual tools for quantised weights, LoRA and averaging: with_libraries.py FUNCTION FOLDER...

None of it uses mapc. Each function imports its own library, since the usual tools are timed with their imports, and
llm-compressor has an environment of its own.
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file

PROJECTION = re.compile(r"_proj\.weight$")
Tensors = dict[str, torch.Tensor]


def weights(folder: Path) -> Tensors:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def write(out: Path, tensors: Tensors, fields: dict[str, Any]) -> None:
    out.mkdir()
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(fields, indent=2))


def fp8(dense: Path, out: Path) -> None:
    """`from_pretrained` quantises only on a GPU, so this calls its operation on each projection."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    scheme = FineGrainedFP8Config(weight_block_size=(128, 128), modules_to_not_convert=["lm_head"])
    operation, tensors = Fp8Quantize(SimpleNamespace(quantization_config=scheme)), {}
    for name, tensor in weights(dense).items():
        tensors |= operation.convert({name: tensor}) if PROJECTION.search(name) else {name: tensor}
    write(out, tensors, config(dense) | {"quantization_config": json.loads(scheme.to_json_string(use_diff=False))})


def mxfp4(out: Path) -> None:
    """gpt-oss at its real widths, with random codes. Dense, it has 2.2 GB, and 2.0 of them are experts."""
    from transformers import GptOssConfig, GptOssForCausalLM

    shape = GptOssConfig(num_hidden_layers=4, num_local_experts=10, vocab_size=2048, dtype="bfloat16")
    shape.architectures = ["GptOssForCausalLM"]
    with torch.device("meta"):
        model = GptOssForCausalLM(shape)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(117, 123, groups, dtype=torch.uint8)
        else:
            tensors[name] = (0.02 * torch.randn(tensor.shape)).bfloat16()
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    scheme = dict(quant_method="mxfp4", modules_to_not_convert=kept)
    write(out, tensors, json.loads(shape.to_json_string()) | {"quantization_config": scheme})


def dequantise(packed: Path, out: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    options = AutoConfig.from_pretrained(packed)
    options.quantization_config["dequantize"] = True
    model, faults = AutoModelForCausalLM.from_pretrained(packed, config=options, output_loading_info=True)
    assert not any(faults.values()), faults
    model.save_pretrained(out)


def compress(dense: Path, out: Path, scheme: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(dense, out, scheme=scheme, ignore=["lm_head", "re:.*embed_tokens$"], device="cpu")


def compress_fp8(dense: Path, out: Path) -> None:
    compress(dense, out, "FP8_BLOCK")


def compress_int4(dense: Path, out: Path) -> None:
    compress(dense, out, "W4A16")


def adapter(base: Path, out: Path) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    # By default B starts at zero, and a merge that did nothing would pass.
    options = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), options).save_pretrained(out)


def merge(base: Path, lora: Path, out: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), lora).merge_and_unload().save_pretrained(out)


def nudged(source: Path, out: Path) -> None:
    """As a later checkpoint of the same run."""
    tensors = {name: (old + 0.002 * torch.randn(old.shape)).to(old.dtype) for name, old in weights(source).items()}
    write(out, tensors, config(source))


def mean(first: Path, second: Path, out: Path) -> None:
    other = weights(second)
    tensors = {name: ((one.float() + other[name]) / 2).to(one.dtype) for name, one in weights(first).items()}
    write(out, tensors, config(first))


def is_within_two_ulps(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """An ulp is taken at the larger of the element and its tensor's root mean square."""
    wanted = theirs.float()
    _, exponent = torch.frexp(wanted.abs().clamp(min=wanted.square().mean().sqrt()))
    ulp = torch.finfo(theirs.dtype).eps * torch.exp2(exponent - 1.0)
    return bool(((ours.float() - wanted).abs() <= 2 * ulp).all())


def identical(ours: Path, theirs: Path, rounded: re.Pattern[str] | None = None) -> None:
    got, wanted = weights(ours), weights(theirs)
    assert got.keys() == wanted.keys(), sorted(got.keys() ^ wanted.keys())[:5]
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        if rounded and rounded.search(name):
            assert is_within_two_ulps(got[name], tensor), name
        else:
            assert torch.equal(got[name].view(torch.uint8), tensor.view(torch.uint8)), name


def close(ours: Path, theirs: Path) -> None:
    """A merged projection depends on the order of its sums. The other tensors are copies."""
    identical(ours, theirs, PROJECTION)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
