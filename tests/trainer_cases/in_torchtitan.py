"""torchtitan 0.3 or 0.4, whichever is installed, in one process. See `jobs.py`.

Its sizes are code, so the model is built from the Hugging Face config with torchtitan's own layer builders.
"""

import importlib
import importlib.metadata
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
import torch.nn.functional as F
from jobs import Config, run_jobs
from torch import Tensor
from torch.nn import Module
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, RMSNorm, attention

IS_OLD = importlib.metadata.version("torchtitan").startswith("0.3.")
if IS_OLD:
    # A newer torch has this name, which only sharding uses. The older torch is the one that other environments share.
    torch.distributed.fsdp.DataParallelMeshDims = object
PACKAGES = dict(llama="llama3", qwen3="qwen3", qwen3_moe="qwen3", deepseek_v3="deepseek_v3")

# What each release asks for about its parallelism.
DENSE = {} if IS_OLD else dict(enable_sp=False)
SPARSE = (
    dict(moe_comm_backend="standard", non_blocking_capacity_factor=None) if IS_OLD else DENSE | dict(enable_ep=False)
)


def rope_fields(config: Config) -> dict[str, Any]:
    rope = config.rope_parameters
    length = "max_seq_len" if IS_OLD else "max_context_length"
    fields = {"dim": config.head_dim, "theta": rope["rope_theta"], length: config.max_position_embeddings}
    if rope["rope_type"] == "llama3":
        same = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        fields |= dict(scaling="llama", scaling_factor=rope["factor"]) | {key: rope[key] for key in same}
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        fields |= dict(scaling="yarn", rope_factor=rope["factor"], original_seq_len=original)
    return fields


def llama_layers(flavours: Any, config: Config, **sizes: Any) -> list[Any]:
    sizes |= dict(n_kv_heads=config.num_key_value_heads, rope=ComplexRoPE.Config(**rope_fields(config)))
    # The model takes any head_dim, but this builder has no argument for it.
    with mock.patch.object(flavours, "make_gqa_config", partial(flavours.make_gqa_config, head_dim=config.head_dim)):
        return flavours._build_llama3_layers(**sizes, **DENSE, hidden_dim=config.intermediate_size)


def qwen3_layers(flavours: Any, config: Config, **sizes: Any) -> list[Any]:
    rope = CosSinRoPE.Config(**rope_fields(config))
    sizes |= dict(n_kv_heads=config.num_key_value_heads, head_dim=config.head_dim, rope=rope)
    if IS_OLD:
        sizes["fuse_qkv"] = getattr(config, "fuse_qkv", True)
    dense = flavours._build_qwen3_layers(**sizes, **DENSE, hidden_dim=config.intermediate_size)
    if config.model_type == "qwen3":
        return dense
    sizes |= dict(num_experts=config.num_experts, top_k=config.num_experts_per_tok)
    sparse = flavours._build_qwen3_moe_layers(**sizes, **SPARSE, moe_hidden_dim=config.moe_intermediate_size)
    return [(dense if n in config.mlp_only_layers else sparse)[n] for n in range(config.num_hidden_layers)]


def deepseek_layers(flavours: Any, config: Config, **sizes: Any) -> list[Any]:
    same = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return flavours._build_dsv3_layers(
        **sizes,
        **SPARSE,
        **{key: getattr(config, key) for key in same},
        q_lora_rank=config.q_lora_rank or 0,
        rope=ComplexRoPE.Config(**rope_fields(config)),
        mscale=config.rope_parameters.get("mscale_all_dim", 1.0),
        n_dense_layers=config.first_k_dense_replace,
        dense_hidden_dim=config.intermediate_size,
        moe_hidden_dim=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        num_shared_experts=config.n_shared_experts,
        router_top_k=config.num_experts_per_tok,
        router_score_func="sigmoid" if IS_OLD else flavours.Sigmoid.Config(),
        router_num_expert_groups=config.n_group,
        router_num_limited_groups=config.topk_group,
        router_route_norm=config.norm_topk_prob,
        router_route_scale=config.routed_scaling_factor,
    )


def build(config: Config) -> Module:
    """The debug flavour, with the config's sizes."""
    package, width = PACKAGES[config.model_type], config.hidden_size
    flavours = importlib.import_module(f"torchtitan.models.{package}{'' if IS_OLD else '.flavors'}")
    if IS_OLD:
        model = flavours.model_registry("debugmodel").model
    else:
        degrees = flavours.ParallelismConfig()
        model = flavours.build_model_config("debugmodel", parallelism=degrees, seq_len=config.max_position_embeddings)
        model.local_compile_regions = []

    layers = dict(llama3=llama_layers, qwen3=qwen3_layers, deepseek_v3=deepseek_layers)[package]
    sizes = dict(n_layers=config.num_hidden_layers, dim=width, n_heads=config.num_attention_heads)
    model.layers = layers(flavours, config, **sizes, attn_backend="varlen")
    if count := getattr(config, "num_nextn_predict_layers", 0):
        model.mtp_layers = flavours._build_mtp_layers(model.layers[-1], dim=width, num_mtp_layers=count, **DENSE)
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.norm.normalized_shape = width
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = config.vocab_size
    model.enable_weight_tying = config.tie_word_embeddings
    for _, norm, _, _ in model.traverse(RMSNorm.Config):
        norm.eps = config.rms_norm_eps

    built = model.build().eval()
    built.init_states()
    return built


def causal_attention(_: Module, *qkv: Tensor, scale: float | None = None, **__: Any) -> Tensor:
    """Stands in for a GPU kernel."""
    heads_first = (tensor.transpose(-3, -2) for tensor in qkv)
    return F.scaled_dot_product_attention(*heads_first, scale=scale, is_causal=True, enable_gqa=True).transpose(-3, -2)


def logits_of(model: Module, tokens: Tensor) -> Tensor:
    """With those of a prediction layer after the model's own, on the last axis."""
    predicts = bool(getattr(model, "mtp_layers", None))
    if IS_OLD:
        return torch.cat(model(tokens), -1) if predicts else model(tokens)
    # Release 0.4 takes one sequence, and leaves it to the trainer to shift the tokens.
    positions = torch.arange(tokens.shape[1])
    if not predicts:
        return torch.stack([model(row, positions) for row in tokens])
    masks = (positions < positions[-1],)
    return torch.stack([torch.cat(model((row, row.roll(-1)), positions, None, masks), -1) for row in tokens])


def stepped_optimizer(model: Module) -> Any:
    """After one step that moves nothing. Each first moment is half its weight, and each second the square of that."""
    settings = dict(lr=0.0, betas=(0.5, 0.75))
    if IS_OLD:
        from torchtitan.components.optimizer import default_adamw

        config = default_adamw(**settings)
    else:
        from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

        config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", **settings)])
    optimizer = config.build(model_parts=[model])
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


def judge(job: Path, config: Config, tokens: Tensor) -> Tensor:
    model = build(config)
    state = model.state_dict()
    # The loader passes over tensors that it does not ask for.
    assert dcp.FileSystemReader(job / "written").read_metadata().state_dict_metadata.keys() == state.keys()
    dcp.load(state, checkpoint_id=job / "written", no_dist=True)
    model.load_state_dict(state)
    dcp.save(model.state_dict() | {"optimizer": stepped_optimizer(model)}, checkpoint_id=job / "saved", no_dist=True)

    kernel = attention.VarlenAttention if IS_OLD else attention.VarlenInnerAttention
    # Experts would compute in bfloat16, whatever the model's dtype.
    with mock.patch.object(kernel, "forward", causal_attention), mock.patch.object(Tensor, "bfloat16", lambda x: x):
        return logits_of(model, tokens)


if __name__ == "__main__":
    run_jobs(judge)
