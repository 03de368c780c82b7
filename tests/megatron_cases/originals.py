"""Tiny Hugging Face models with random values."""

import argparse
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.nn import Module

Options = argparse.Namespace
Config = transformers.PretrainedConfig
LENGTH = 24  # tokens in each of the two sequences that are compared


COMMON = dict(
    hidden_size=40,
    intermediate_size=56,
    num_hidden_layers=3,
    num_attention_heads=4,
    vocab_size=90,
    max_position_embeddings=64,
    tie_word_embeddings=False,
)
GROUPED = COMMON | dict(num_key_value_heads=2, head_dim=12)
ROUTED = dict(
    n_routed_experts=4,
    moe_intermediate_size=10,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=0,
)
SHARED = dict(num_experts=4, moe_intermediate_size=10, num_experts_per_tok=2, shared_expert_intermediate_size=28)
DELTA = dict(
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=6,
    linear_value_head_dim=10,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
)
TINY: dict[str, dict[str, Any]] = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | dict(num_experts=4, moe_intermediate_size=10, num_experts_per_tok=2, norm_topk_prob=True),
    "deepseek_v3": COMMON
    | ROUTED
    | dict(
        num_key_value_heads=4,
        q_lora_rank=18,
        kv_lora_rank=14,
        qk_nope_head_dim=10,
        qk_rope_head_dim=6,
        v_head_dim=8,
        first_k_dense_replace=1,
        n_shared_experts=2,
    ),
    "glm4_moe": GROUPED | ROUTED | dict(attention_bias=True, use_qk_norm=True),
    "qwen2_moe": COMMON | SHARED | dict(num_key_value_heads=2, num_hidden_layers=2),
    "gpt_oss": GROUPED
    | dict(
        num_hidden_layers=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        intermediate_size=14,
        sliding_window=7,
        max_position_embeddings=131072,
    ),
    "gemma3_text": GROUPED
    | dict(
        num_hidden_layers=6,
        hidden_size=24,
        intermediate_size=28,
        sliding_window=7,
        query_pre_attn_scalar=20,
        tie_word_embeddings=True,
        rms_norm_eps=1e-5,
    ),
    "qwen3_next": GROUPED | SHARED | DELTA,
    "qwen3_5_text": GROUPED | DELTA,
    "nemotron_h": {k: v for k, v in (GROUPED | ROUTED).items() if k != "num_hidden_layers"}
    | dict(
        layers_block_type=["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
        mamba_num_heads=8,
        mamba_head_dim=6,
        n_groups=4,
        ssm_state_size=5,
        chunk_size=8,
        moe_shared_expert_intermediate_size=28,
    ),
    "qwen3_vl": dict(
        text_config=GROUPED
        | dict(
            num_hidden_layers=2,
            rope_parameters=dict(rope_type="default", rope_theta=5e5, mrope_section=[2, 2, 2], mrope_interleaved=True),
        ),
        vision_config=dict(
            depth=2,
            hidden_size=16,
            intermediate_size=22,
            num_heads=2,
            patch_size=3,
            out_hidden_size=40,
            num_position_embeddings=25,
            deepstack_visual_indexes=[0, 1],
        ),
        image_token_id=86,
        video_token_id=87,
        vision_start_token_id=88,
        vision_end_token_id=89,
    ),
}


def auto_class(config: Config) -> Any:
    vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM


def random_model(config: Config) -> Module:
    """Every value is random, and all are bfloat16 but the routers' balancing biases, as in releases."""
    model = auto_class(config).from_config(config).bfloat16()
    centred = config.model_type.startswith(("gemma", "qwen3_next", "qwen3_5"))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("e_score_correction_bias"):
            tensor.data = 0.2 * torch.randn(tensor.shape)
        elif name.endswith("linear_attn.norm.weight"):
            tensor.data.uniform_(0.5, 1.5)  # Megatron stores this minus 1, which is exact from 0.5 to 2
        else:
            tensor.data.normal_(float("norm" in name and name.endswith("weight") and not centred), 0.2)
    return model


def write_original(folder: Path, o: Options) -> None:
    torch.manual_seed(o.seed)
    sizes = TINY[o.family] | {key: json.loads(value) for key, value in (s.split("=", 1) for s in o.set)}
    config = transformers.AutoConfig.for_model(o.family, **sizes)
    if not sizes.get("num_nextn_predict_layers"):
        return random_model(config).save_pretrained(folder)
    # transformers does not save a multi-token layer: draw one layer more, and add what releases have in it.
    last, width = config.num_hidden_layers, config.hidden_size
    deeper = random_model(transformers.AutoConfig.for_model(o.family, **sizes | dict(num_hidden_layers=last + 1)))
    deeper.save_pretrained(folder)
    deeper.config.num_hidden_layers = last
    deeper.config.save_pretrained(folder)
    extra = {f"{name}.weight": 1 + 0.2 * torch.randn(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra["eh_proj.weight"] = 0.2 * torch.randn(width, 2 * width)
    tensors = read_tensors(folder) | {f"model.layers.{last}.{name}": t.bfloat16() for name, t in extra.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {
        name: t.clone()
        for path in sorted(folder.glob("model*.safetensors"))
        for name, t in safetensors.torch.load_file(path).items()
    }
