"""The quantisation formats as plain torch formulas, in the order of operations of the libraries that own them."""

import json

import torch
from safetensors.torch import save_file
from support import copy, edit_config, tiny_model, weights
from torch.nn.functional import pad

SCHEMES = ["fp8", "fp8-ue8m0", "fp8-channel", "int4"]
E4M3 = torch.float8_e4m3fn
SHIFTS = torch.arange(0, 32, 4)


def llama(folder, **changes):
    """Its input widths are 128 and 192, so its block is 64."""
    sizes = dict(hidden_size=128, intermediate_size=192, num_attention_heads=4, num_hidden_layers=2, vocab_size=102)
    return tiny_model("llama", folder, torch.bfloat16, **sizes | changes)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write_weights(folder, tensors):
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def changed(folder, to, changes):
    """A copy of a model with some tensors replaced. `None` removes one."""
    return write_weights(copy(folder, to), weights(folder) | changes)


def with_element(tensor, value):
    """A copy whose last element is `value`."""
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


def with_nan_code(codes):
    return with_element(codes.view(torch.uint8), 0x7F).view(E4M3)


def spread(scales, shape, block):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def largest_in_blocks(weight, block):
    padded = pad(weight.abs(), (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))


def pack(nibbles):
    return (nibbles.long().unflatten(-1, (-1, 8)) << SHIFTS).sum(-1).int()


def unpack(words):
    return (words[..., None] >> SHIFTS & 15).flatten(-2)


def encode_as_transformers(weight, size, is_ue8m0):
    weight, block = weight.float(), (size, size)
    largest = largest_in_blocks(weight, block)
    factors = torch.where(largest > 0, 448.0 / largest, 1.0)
    scales = 1.0 / factors
    if is_ue8m0:
        scales = (2.0 ** scales.log2().ceil()).to(torch.float8_e8m0fnu)
        factors = 1.0 / scales.float()
    codes = (weight * spread(factors, weight.shape, block)).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale_inv": scales}


def divide_as_llm_compressor(weight, width, limit):
    """Both the scale and the quotient are rounded to the weight's own dtype."""
    scales = largest_in_blocks(weight, (1, width)) / limit
    scales[scales == 0] = torch.finfo(weight.dtype).eps
    return weight / scales.repeat_interleave(width, 1), scales


def encode(weight, scheme, size):
    """One weight's stored tensors, by the last part of their names."""
    if scheme == "fp8-channel":
        quotients, scales = divide_as_llm_compressor(weight, weight.shape[1], 448)
        return {"weight": quotients.clamp(-448, 448).to(E4M3), "weight_scale": scales}
    if scheme == "int4":
        quotients, scales = divide_as_llm_compressor(weight, size, 7.5)
        words = pack(quotients.clamp(-8, 7).round() + 8)
        return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return encode_as_transformers(weight, size, scheme == "fp8-ue8m0")


def is_projection(name):
    return name.endswith("_proj.weight")


def quantise(tensors, scheme, size, chosen=is_projection):
    stored = {name: tensor for name, tensor in tensors.items() if not chosen(name)}
    for name in filter(chosen, tensors):
        parts = encode(tensors[name], scheme, size)
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return stored


def dequantise(stored, size, dtype=torch.bfloat16):
    """The dense form of tensors in any of `SCHEMES`, whatever their modules are called."""
    tensors = dict(stored)
    for name in stored:
        module, _, suffix = name.rpartition(".")
        if suffix not in ("weight_scale", "weight_scale_inv"):
            continue
        scales = tensors.pop(name)
        if f"{module}.weight_packed" in stored:
            codes, block = unpack(tensors.pop(f"{module}.weight_packed")) - 8, (1, size)
            assert tensors.pop(f"{module}.weight_shape").tolist() == list(codes.shape), module
        else:
            codes = tensors[f"{module}.weight"]
            block = (size, size) if suffix == "weight_scale_inv" else (1, codes.shape[1])
        assert list(scales.shape) == [-(-n // step) for n, step in zip(codes.shape, block, strict=True)], name
        tensors[f"{module}.weight"] = (codes.float() * spread(scales, codes.shape, block)).to(dtype)
    return tensors


def dequantise_gptq(stored, offset=1):
    tensors = dict(stored)
    for module in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        words, zeros, scales, groups = (tensors.pop(f"{module}.{s}") for s in ("qweight", "qzeros", "scales", "g_idx"))
        steps = unpack(words.T) - (unpack(zeros) + offset)[groups].T
        tensors[f"{module}.weight"] = (steps * scales.float()[groups].T).half()
    return tensors


def quantization_config(scheme, size):
    if scheme in ("fp8", "fp8-ue8m0"):
        config = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[size, size])
        return config | dict(modules_to_not_convert=["lm_head"], scale_fmt="float" if scheme == "fp8" else "ue8m0")
    if scheme == "int4":
        format, arguments = "pack-quantized", dict(num_bits=4, type="int", strategy="group", group_size=size)
    else:
        format, arguments = "float-quantized", dict(num_bits=8, type="float", strategy="channel")
    group = dict(targets=["Linear"], format=format, weights=arguments | dict(symmetric=True, dynamic=False))
    return dict(
        quant_method="compressed-tensors",
        format=format,
        quantization_status="compressed",
        config_groups={"group_0": group},
        ignore=["lm_head", "re:.*embed_tokens$"],
    )


def quantised_model(dense, to, scheme, size, chosen=is_projection):
    """A quantised folder that mapc had no part in."""
    write_weights(copy(dense, to), quantise(weights(dense), scheme, size, chosen))
    return edit_config(to, quantization_config=quantization_config(scheme, size))


def dense_model(quantised, to, size):
    config = {key: value for key, value in config_of(quantised).items() if key != "quantization_config"}
    write_weights(to, dequantise(weights(quantised), size))
    (to / "config.json").write_text(json.dumps(config))
    return to


def rank_tensors(folder):
    """The tensors in each of Megatron's or Meta's rank files."""
    ranks = [torch.load(path, weights_only=False) for path in sorted(folder.rglob("*.pt*"))]
    return [{name: t for name, t in rank.get("model", rank).items() if torch.is_tensor(t)} for rank in ranks]
