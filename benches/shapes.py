"""The configs and tensors of the models that the benchmarks imitate."""

from typing import Any

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

DEEPSEEK_V3: Config = dict(
    model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"], torch_dtype="bfloat16", hidden_size=7168,
    intermediate_size=18432, moe_intermediate_size=2048, vocab_size=129280, num_hidden_layers=61,
    first_k_dense_replace=3, num_nextn_predict_layers=0, num_attention_heads=128, num_key_value_heads=128,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, n_group=8, topk_group=4, norm_topk_prob=True,
    routed_scaling_factor=2.5, scoring_func="sigmoid", topk_method="noaux_tc", hidden_act="silu", rms_norm_eps=1e-6,
    tie_word_embeddings=False, attention_bias=False, max_position_embeddings=163840, rope_theta=10000,
    rope_scaling=dict(
        type="yarn", factor=40, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1, mscale=1.0,
        mscale_all_dim=1.0,
    ),
)  # fmt: skip
# In float16, since NumPy has no bfloat16.
KIMI_K2: Config = DEEPSEEK_V3 | dict(
    model_type="kimi_k2", torch_dtype="float16", vocab_size=163840, first_k_dense_replace=1, num_attention_heads=64,
    num_key_value_heads=64, n_routed_experts=384, n_group=1, topk_group=1,
)  # fmt: skip


def llama_config(layers: int, hidden: int, ffn: int, vocab: int, dtype: str) -> Config:
    return dict(
        model_type="llama", architectures=["LlamaForCausalLM"], num_hidden_layers=layers, hidden_size=hidden,
        intermediate_size=ffn, vocab_size=vocab, num_attention_heads=hidden // 128, num_key_value_heads=8,
        tie_word_embeddings=False, torch_dtype=dtype,
    )  # fmt: skip


def llama_shapes(layers: int, hidden: int, ffn: int, kv: int, vocab: int, experts: int = 0) -> Shapes:
    mlp: Shapes = {
        "gate_proj.weight": (ffn, hidden),
        "up_proj.weight": (ffn, hidden),
        "down_proj.weight": (hidden, ffn),
    }
    block: Shapes = {f"self_attn.{name}_proj.weight": (kv if name in "kv" else hidden, hidden) for name in "qkvo"}
    block |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if experts:
        block |= {
            "self_attn.q_norm.weight": (128,),
            "self_attn.k_norm.weight": (128,),
            "mlp.gate.weight": (experts, hidden),
        }
    for prefix in [f"mlp.experts.{expert}." for expert in range(experts)] or ["mlp."]:
        block |= {prefix + name: shape for name, shape in mlp.items()}
    ends: Shapes = {
        "model.embed_tokens.weight": (vocab, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocab, hidden),
    }
    return ends | {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}


def gated_mlp(prefix: str, hidden: int, ffn: int) -> Shapes:
    shapes = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def deepseek_layer(config: Config, is_dense: bool) -> Shapes:
    hidden, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    query_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes: Shapes = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (query_rank, hidden),
        "self_attn.q_a_layernorm.weight": (query_rank,),
        "self_attn.q_b_proj.weight": (heads * (plain + rotary), query_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_rank + rotary, hidden),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
        "self_attn.kv_b_proj.weight": (heads * (plain + value), kv_rank),
        "self_attn.o_proj.weight": (hidden, heads * value),
        "post_attention_layernorm.weight": (hidden,),
    }
    if is_dense:
        return shapes | gated_mlp("mlp", hidden, config["intermediate_size"])
    shapes |= {"mlp.gate.weight": (experts, hidden), "mlp.gate.e_score_correction_bias": (experts,)}
    for name in ["shared_experts", *(f"experts.{expert}" for expert in range(experts))]:
        shapes |= gated_mlp(f"mlp.{name}", hidden, config["moe_intermediate_size"])
    return shapes
