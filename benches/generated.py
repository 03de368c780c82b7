"""Safetensors inputs for the groups `scale`, `storage` and `headline`: generated.py KIND OUT [COUNT]

It needs only the standard library. Values are windows into pools of random numbers, the same on every run.
"""

import functools
import json
import math
import random
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from big_checkpoint import POOL, WINDOW, random_bf16
from shapes import DEEPSEEK_V3, KIMI_K2, Config, Shapes, deepseek_layer, llama_config, llama_shapes

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # The dtype and the shape.

WIDTHS = {"F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4}
BLOCK = 128
NARROW: Config = dict(
    hidden_size=16, intermediate_size=32, moe_intermediate_size=16, vocab_size=1024, q_lora_rank=8, kv_lora_rank=8,
    qk_nope_head_dim=2, qk_rope_head_dim=2, v_head_dim=2,
)  # fmt: skip


@functools.cache
def pool(dtype: str) -> memoryview:
    """Finite values."""
    if dtype == "F8_E4M3":
        return memoryview(random.Random(dtype).randbytes(POOL).replace(b"\x7f", b"\x70").replace(b"\xff", b"\xf0"))
    return random_bf16(dtype, POOL, b"\x38\x39" if dtype == "F32" else b"\x3b\x3c\xbb\xbc")


def values(dtype: str, size: int, draw: random.Random) -> Iterator[memoryview]:
    for done in range(0, size, WINDOW):
        start = 4 * draw.randrange((POOL - WINDOW) // 4)
        yield pool(dtype)[start : start + min(WINDOW, size - done)]


def write_file(path: Path, tensors: Tensors, is_sparse: bool) -> None:
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + WIDTHS[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if is_sparse:
            file.truncate(8 + len(text) + end)
            return
        draw = random.Random(path.name)
        for dtype, shape in tensors.values():
            file.writelines(values(dtype, WIDTHS[dtype] * math.prod(shape), draw))


def write_model(folder: Path, tensors: Tensors, config: Config, files: int, is_sparse: bool = False) -> None:
    """A Hugging Face folder, whose files have equally many tensors."""
    names, index = list(tensors), {}
    for number in range(files):
        file = f"model-{number + 1:05}-of-{files:05}.safetensors"
        own = names[number * len(names) // files : (number + 1) * len(names) // files]
        write_file(folder / file, {name: tensors[name] for name in own}, is_sparse)
        index |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def deepseek_tensors(config: Config, dtype: str) -> Tensors:
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table}
    for layer in range(config["num_hidden_layers"]):
        own = deepseek_layer(config, is_dense=layer < config["first_k_dense_replace"])
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes |= {"model.norm.weight": table[1:], "lm_head.weight": table}
    return {name: ("F32" if name.endswith("correction_bias") else dtype, shape) for name, shape in shapes.items()}


def kimi(folder: Path) -> None:
    """A trillion parameters in sparse files."""
    write_model(folder, deepseek_tensors(KIMI_K2, "F16"), KIMI_K2, files=61, is_sparse=True)


def narrow_kimi(folder: Path) -> None:
    """As many tensors, so small that copying them costs nothing."""
    write_model(folder, deepseek_tensors(KIMI_K2 | NARROW, "F16"), KIMI_K2 | NARROW, files=61)


def deepseek_fp8(folder: Path) -> None:
    """One dense layer, and one with the fewest experts that the router's eight groups allow."""
    config = DEEPSEEK_V3 | dict(num_hidden_layers=2, first_k_dense_replace=1, n_routed_experts=16)
    tensors: Tensors = {}
    for name, (dtype, shape) in deepseek_tensors(config, "BF16").items():
        if "_proj" in name:
            tensors[name] = ("F8_E4M3", shape)
            tensors[f"{name}_scale_inv"] = ("F32", tuple(math.ceil(size / BLOCK) for size in shape))
        else:
            tensors[name] = (dtype, shape)
    scheme = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK])
    write_model(folder, tensors, config | {"quantization_config": scheme}, files=2)


def wide_llama(folder: Path) -> None:
    """Three layers of Llama 3 8B, with a small vocabulary: 1.4 GB."""
    tensors = {name: ("F16", shape) for name, shape in llama_shapes(3, 4096, 14336, 1024, 8192).items()}
    write_model(folder, tensors, llama_config(3, 4096, 14336, 8192, "float16"), files=3)


def wide_attention(folder: Path) -> None:
    """One layer's attention of that model, and next to nothing else."""
    tensors = {name: ("F16", shape) for name, shape in llama_shapes(1, 4096, 8, 1024, 1024).items()}
    write_model(folder, tensors, llama_config(1, 4096, 8, 1024, "float16"), files=1)


def deep_llama(folder: Path) -> None:
    """291 tensors, as Llama 3 8B has, in 1.0 GB."""
    tensors = {name: ("F16", shape) for name, shape in llama_shapes(32, 1024, 3584, 1024, 8192).items()}
    write_model(folder, tensors, llama_config(32, 1024, 3584, 8192, "float16"), files=1)


def rules(folder: Path, count: int) -> None:
    """A map with a rule of its own for each tensor."""
    write_file(folder / "model.safetensors", {f"a{n}.w": ("F16", (2, 4)) for n in range(count)}, is_sparse=False)
    lines = [f"  a{n}.w -> b{n}.w: transpose\n" for n in range(count)]
    (folder / "job.map").write_text("a -> b:\n" + "".join(lines))


def stack(folder: Path, count: int) -> None:
    write_file(folder / "model.safetensors", {f"w.{n}": ("F16", (32, 64)) for n in range(count)}, is_sparse=False)
    (folder / "job.map").write_text("a -> b:\n  w.{e} -> w: stack(e)\n")


def unstack(folder: Path, count: int) -> None:
    """Too large for mapc to hold at once."""
    write_file(folder / "model.safetensors", {"w": ("F16", (512, 1024, count))}, is_sparse=False)
    (folder / "job.map").write_text("a -> b:\n  w -> w.{e}: unstack(e, dim=-1)\n")


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
