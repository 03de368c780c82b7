"""A block FP8 model goes to Megatron in one command, and the real Megatron judges it."""

import torch
from families import FAMILIES
from safetensors.torch import save_file
from support import ROOT, cli, copy, edit_config, python_of, run, weights

BLOCK = 16
LARGEST = torch.finfo(torch.float8_e4m3fn).max


def spread(scales, shape):
    """Each block's scale at each of its elements."""
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def quantise(weight):
    """The codes, and a scale for each block. The last block of a row or column may be partial."""
    weight = weight.float()
    scales = torch.tensor([[block.abs().max() for block in rows.split(BLOCK, 1)] for rows in weight.split(BLOCK)])
    scales /= LARGEST
    return (weight / spread(scales, weight.shape)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scales


def write_models(folder):
    """A tiny DeepSeek-V3 as block FP8, and the dense model that its codes stand for."""
    torch.manual_seed(0)
    family, dense = FAMILIES["deepseek_v3"], folder / "dense"
    family.save(dense, family.tiny)
    fp8 = copy(dense, folder / "fp8")
    stored, restored = weights(dense), weights(dense)
    # As in releases, the embedding, the head, norms and routers stay dense.
    for name in [name for name in stored if "_proj" in name]:
        codes, scales = quantise(stored[name])
        stored |= {name: codes, f"{name}_scale_inv": scales}
        restored[name] = (codes.float() * spread(scales, codes.shape)).bfloat16()
    save_file(stored, fp8 / "model.safetensors", {"format": "pt"})
    save_file(restored, dense / "model.safetensors", {"format": "pt"})
    scheme = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK])
    return edit_config(fp8, quantization_config=scheme), dense


def test_megatron_gives_the_dequantised_logits(tmp_path, out):
    fp8, dense = write_models(tmp_path)
    cli("convert", fp8, "--to", "megatron", "--dequantize", "--ep", 2, "-o", out)
    judge = [python_of("megatron"), ROOT / "tests/megatron_cases/cases.py"]
    said = run(*judge, "check", out, dense, "--ep", 2, "--saved-args").stderr
    assert "logits differ by" in said and "export is the same" in said
