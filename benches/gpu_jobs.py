"""The conversions that `gpu.py` times, each as a map and as one would write it in torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mapc
import torch
from machine import IS_STAND_IN, PLACE

State = dict[str, Any]

TP, BLOCK = 4, 128
HIDDEN, FFN, VOCAB, LAYERS = (512, 1024, 1024, 1) if IS_STAND_IN else (4096, 14336, 128256, 32)
HEADS, KV_HEADS = (8, 4) if IS_STAND_IN else (32, 8)
HEAD = HIDDEN // HEADS
# Of the single matrices, which are far larger than any cache.
ROWS, COLUMNS = (512, 1024) if IS_STAND_IN else (57344, 16384)


@dataclass
class Job:
    title: str
    plan: mapc.Plan
    inputs: list[State]
    in_torch: Callable[[], list[State]]
    must_match_memcpy: bool = False
    options: dict[str, Any] = field(default_factory=dict)


def config(layers: int = LAYERS) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "vocab_size": VOCAB,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
    }


def llama(layers: int = LAYERS) -> State:
    """Random weights with the shapes of Llama 3 8B."""
    shapes = mapc.compile("hf.llama", config(layers)).shapes()
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=PLACE) for name, shape in shapes.items()}


def split_axis(name: str) -> int:
    return 1 if "o_proj" in name or "down_proj" in name else 0


def rotary(name: str, tensor: Any, within_head: tuple[int, int]) -> Any:
    if "q_proj" not in name and "k_proj" not in name:
        return tensor
    return tensor.view(-1, *within_head, HIDDEN).transpose(1, 2).reshape(-1, HIDDEN)


def split_in_torch(whole: State) -> list[State]:
    shards: list[State] = [{} for _ in range(TP)]
    for name, tensor in whole.items():
        parts = [tensor] * TP
        if tensor.dim() == 2:
            parts = rotary(name, tensor, (2, HEAD // 2)).chunk(TP, split_axis(name))
        for shard, part in zip(shards, parts, strict=True):
            shard[name] = part.clone(memory_format=torch.contiguous_format)
    return shards


def gather_in_torch(shards: list[State]) -> list[State]:
    whole = {}
    for name, first in shards[0].items():
        if first.dim() == 2:
            joined = torch.cat([shard[name] for shard in shards], split_axis(name))
            whole[name] = rotary(name, joined, (HEAD // 2, 2))
        else:
            whole[name] = first.clone()
    return [whole]


def gather() -> Job:
    plan, shards = mapc.compile("collie.llama", config(), tp=TP), split_in_torch(llama())
    return Job("Llama 8B, gather from tp 4", plan, shards, lambda: gather_in_torch(shards), must_match_memcpy=True)


def split() -> Job:
    plan, whole = mapc.compile("collie.llama", config(), tp=TP).inverse(), llama()
    return Job("Llama 8B, split to tp 4", plan, [whole], lambda: split_in_torch(whole), must_match_memcpy=True)


def transpose() -> Job:
    matrices = {name: tensor for name, tensor in llama().items() if tensor.dim() == 2}

    def in_torch() -> list[State]:
        return [{name: tensor.t().contiguous() for name, tensor in matrices.items()}]

    plan = mapc.compile("a -> b: transpose")
    return Job("Llama 8B, every matrix transposed", plan, [matrices], in_torch, must_match_memcpy=True)


def in_blocks(tensor: Any) -> Any:
    return tensor.view(-1, BLOCK, tensor.shape[1] // BLOCK, BLOCK)


def quantised_in_torch(dense: State) -> list[State]:
    """As transformers does it."""
    stored = {}
    for name, tensor in dense.items():
        if name.endswith("proj.weight"):
            blocks = in_blocks(tensor.float())
            multipliers = 1 / blocks.abs().amax((1, 3), keepdim=True) * 448
            stored[name] = (blocks * multipliers).clamp(-448, 448).to(torch.float8_e4m3fn).view(tensor.shape)
            stored[f"{name}_scale_inv"] = 1 / multipliers[:, 0, :, 0]
        else:
            stored[name] = tensor.clone()
    return [stored]


def quantise() -> Job:
    plan, dense = mapc.compile("hf.llama", config()), llama()
    return Job("Llama 8B, to block FP8", plan, [dense], lambda: quantised_in_torch(dense), options={"quantize": "fp8"})


def dequantise() -> Job:
    [stored] = quantised_in_torch({name: tensor for name, tensor in llama().items() if name.endswith("proj.weight")})

    def in_torch() -> list[State]:
        dense = {}
        for name, codes in stored.items():
            if name.endswith("weight"):
                blocks = in_blocks(codes.float()) * stored[f"{name}_scale_inv"][:, None, :, None]
                dense[name] = blocks.bfloat16().view(codes.shape)
        return [dense]

    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    plan = mapc.compile("hf", {"quantization_config": scheme, "dtype": "bfloat16"})
    return Job("Llama 8B's projections, from block FP8", plan, [stored], in_torch, True, {"dequantize": True})


def matrix(dtype: Any, odd: int = 0) -> Any:
    shape = (ROWS + odd, COLUMNS + odd)
    if dtype == torch.uint8:
        return torch.randint(256, shape, dtype=dtype, device=PLACE)
    return torch.randn(shape, dtype=dtype, device=PLACE)


def single(title: str, operations: str, in_torch: Callable[[Any], Any], dtype: Any, odd: int = 0) -> Job:
    state = {"w": matrix(dtype, odd)}
    return Job(title, mapc.compile(f"a -> b: {operations}"), [state], lambda: [{"w": in_torch(state["w"])}])


def interleave() -> Job:
    state = {"gate": matrix(torch.bfloat16), "up": matrix(torch.bfloat16)}
    plan = mapc.compile(f"a -> b:\n  {{gate,up}} -> w: concat(dim=1, groups={COLUMNS})\n")
    return Job("Interleave columns", plan, [state], lambda: [{"w": torch.stack([*state.values()], 2).flatten(1)}])


def deinterleave() -> Job:
    state = {"w": matrix(torch.bfloat16)}
    plan = mapc.compile(f"a -> b:\n  w -> {{gate,up}}: split(dim=1, parts=2, groups={COLUMNS // 2})\n")

    def in_torch() -> list[State]:
        return [{"gate": state["w"][:, 0::2].contiguous(), "up": state["w"][:, 1::2].contiguous()}]

    return Job("Separate interleaved columns", plan, [state], in_torch)


def turned(tensor: Any) -> Any:
    return tensor.t().contiguous()


def turned_to_bfloat16(tensor: Any) -> Any:
    return tensor.t().to(torch.bfloat16, memory_format=torch.contiguous_format)


def rotary_columns(tensor: Any) -> Any:
    return tensor.view(ROWS, -1, HEAD // 2, 2).transpose(2, 3).reshape(ROWS, -1)


ROTARY_COLUMNS = f'rearrange("r (h t two) -> r (h two t)", t={HEAD // 2}, two=2)'
SINGLES = [
    ("Cast float32 to bfloat16", 'cast(to="bfloat16")', lambda w: w.bfloat16(), torch.float32),
    ("Cast bfloat16 to float32", 'cast(to="float32")', lambda w: w.float(), torch.bfloat16),
    ("Cast bfloat16 to float16", 'cast(to="float16")', lambda w: w.half(), torch.bfloat16),
    ("`add(1)`", "add(1)", lambda w: w + 1, torch.bfloat16),
    ("Transpose float32", "transpose", turned, torch.float32),
    ("Transpose bytes", "transpose", turned, torch.uint8),
    ("Transpose float32 to bfloat16", 'transpose, cast(to="bfloat16")', turned_to_bfloat16, torch.float32),
    ("Transpose with odd sizes", "transpose", turned, torch.bfloat16, 1),
    ("Trim to an odd width", f"trim(dim=1, to={COLUMNS - 1})", lambda w: w[:, :-1].contiguous(), torch.bfloat16),
    ("Rotary order within rows", ROTARY_COLUMNS, rotary_columns, torch.bfloat16),
]
# Each is made when its turn comes, since they do not fit on a GPU together.
ALL: list[Callable[[], Job]] = [
    gather,
    split,
    transpose,
    dequantise,
    quantise,
    *(functools.partial(single, *arguments) for arguments in SINGLES),
    interleave,
    deinterleave,
]
