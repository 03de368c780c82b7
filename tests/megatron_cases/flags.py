"""A Hugging Face config as Megatron-LM's command line."""

from collections.abc import Iterator
from typing import Any

from originals import LENGTH, Config, Options


def trainer_flags(c: Config) -> dict[str, Any]:
    """The flags that describe the model. True stands for a flag without a value."""
    family, rope = c.model_type, getattr(c, "rope_parameters", None) or {}
    flags = dict(
        num_layers=c.num_hidden_layers,
        hidden_size=c.hidden_size,
        ffn_hidden_size=c.intermediate_size,
        num_attention_heads=c.num_attention_heads,
        vocab_size=c.vocab_size,
        normalization="RMSNorm",
        norm_epsilon=getattr(c, "rms_norm_eps", None),
        max_position_embeddings=c.max_position_embeddings,
        untie_embeddings_and_output_weights=not c.tie_word_embeddings,
        disable_bias_linear=True,
        swiglu=True,
        position_embedding_type="rope",
        rotary_base=int(rope.get("rope_theta", 10000)),
        rotary_percent=rope.get("partial_rotary_factor"),
        group_query_attention=True,
        num_query_groups=c.num_key_value_heads,
        kv_channels=getattr(c, "head_dim", None),
        qk_layernorm=family.startswith("qwen3"),
        mtp_num_layers=getattr(c, "num_nextn_predict_layers", 0) or None,
    )
    if family in ("deepseek_v3", "glm4_moe") or "moe" in getattr(c, "layers_block_type", ()):
        flags |= dict(
            num_experts=c.n_routed_experts,
            moe_ffn_hidden_size=c.moe_intermediate_size,
            moe_router_topk=c.num_experts_per_tok,
            moe_router_score_function="sigmoid",
            moe_router_dtype="fp32",
            moe_router_enable_expert_bias=True,
            moe_router_topk_scaling_factor=c.routed_scaling_factor,
            moe_shared_expert_intermediate_size=getattr(
                c, "moe_shared_expert_intermediate_size", c.n_shared_experts * c.moe_intermediate_size
            ),
        )
        if c.n_group > 1:
            flags |= dict(moe_router_num_groups=c.n_group, moe_router_group_topk=c.topk_group)
    if family in ("deepseek_v3", "glm4_moe"):
        flags["moe_layer_freq"] = listed(n >= c.first_k_dense_replace for n in range(c.num_hidden_layers))
    if family in ("qwen2_moe", "qwen3_moe", "qwen3_next"):
        flags |= dict(
            num_experts=c.num_experts,
            moe_ffn_hidden_size=c.moe_intermediate_size,
            add_qkv_bias=family == "qwen2_moe",
            moe_router_topk=c.num_experts_per_tok,
            moe_router_pre_softmax=not c.norm_topk_prob,
            moe_shared_expert_intermediate_size=getattr(c, "shared_expert_intermediate_size", None),
            moe_shared_expert_gate=family != "qwen3_moe",
        )
    if family in ("qwen3_next", "qwen3_5_text"):
        flags |= {key: value for key, value in c.to_dict().items() if key.startswith("linear_")}
        flags |= dict(
            experimental_attention_variant="gated_delta_net",
            attention_output_gate=True,
            apply_layernorm_1p=True,
            linear_attention_freq=listed(kind == "linear_attention" for kind in c.layer_types),
        )
    if family == "deepseek_v3":
        flags |= dict(
            multi_latent_attention=True,
            group_query_attention=False,
            num_query_groups=None,
            kv_channels=None,
            q_lora_rank=c.q_lora_rank,
            kv_lora_rank=c.kv_lora_rank,
            qk_head_dim=c.qk_nope_head_dim,
            qk_pos_emb_head_dim=c.qk_rope_head_dim,
            v_head_dim=c.v_head_dim,
            qk_layernorm=True,
            rope_type="yarn" if rope["rope_type"] == "yarn" else "rope",
            rotary_scaling_factor=rope.get("factor"),
            mscale=rope.get("mscale"),
            mscale_all_dim=rope.get("mscale_all_dim"),
        )
    if family == "glm4_moe":
        flags |= dict(add_qkv_bias=c.attention_bias, qk_layernorm=c.use_qk_norm)
    if family == "gpt_oss":
        flags |= dict(
            num_experts=c.num_local_experts,
            moe_ffn_hidden_size=c.intermediate_size,
            moe_router_topk=c.num_experts_per_tok,
            disable_bias_linear=False,
            swiglu=False,
            quick_geglu=True,
            glu_linear_offset=1.0,
            activation_func_clamp_value=c.swiglu_limit,
            softmax_type="learnable",
            window_size=f"{c.sliding_window - 1},0",
            window_attn_skip_freq=2,
            no_bias_dropout_fusion=True,
            position_embedding_type="yarn",
            rotary_scaling_factor=rope["factor"],
            yarn_beta_fast=rope["beta_fast"],
            yarn_beta_slow=rope["beta_slow"],
            no_yarn_correction_range_round_to_int=not rope["truncate"],
            yarn_original_max_position_embeddings=rope["original_max_position_embeddings"],
        )
    if family == "nemotron_h":
        letters = dict(linear_attention="M", full_attention="*", mlp="-", moe="E")
        flags |= dict(
            num_layers=None,
            hybrid_layer_pattern="".join(letters[kind] for kind in c.layers_block_type),
            position_embedding_type="none",
            rotary_base=None,
            swiglu=False,
            squared_relu=True,
            norm_epsilon=c.layer_norm_epsilon,
            mamba_num_heads=c.mamba_num_heads,
            mamba_head_dim=c.mamba_head_dim,
            mamba_num_groups=c.n_groups,
            mamba_state_dim=c.ssm_state_size,
        )
    return flags


def listed(marks: Iterator[bool]) -> str:
    return f"[{','.join(str(int(mark)) for mark in marks)}]"


def command_line(config: Config, o: Options) -> list[str]:
    flags = trainer_flags(config)
    experts = "num_experts" in flags
    flags |= dict(
        tensor_model_parallel_size=o.tp,
        pipeline_model_parallel_size=o.pp,
        expert_model_parallel_size=o.ep,
        expert_tensor_parallel_size=o.etp,
        pipeline_model_parallel_layout=o.layout,
        ckpt_format=o.format,
        make_vocab_size_divisible_by=o.vocab_multiple,
        transformer_impl="local" if o.local else None,
        moe_grouped_gemm=experts and not o.local and not o.sequential,
        moe_token_dispatcher_type="alltoall" if experts else None,
        sequence_parallel=o.tp > 1 and not o.local,
        tokenizer_type="NullTokenizer",
        seq_length=LENGTH,
        micro_batch_size=1,
        global_batch_size=12,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        no_save_rng=not o.rng,
        no_rope_fusion=True,
        no_masked_softmax_fusion=True,
        no_persist_layer_norm=o.local,
    )
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return words
