"""Tencent's mixtures."""

from .deepseek import PIPED, Predicting, layer_flags, setting
from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Config, Fields, Flagship


class HyV3(Predicting):
    model_type = "hy_v3"
    prediction_norm = "final_layernorm"
    args_suffice = False
    tiny = GROUPED | dict(
        num_experts=4,
        moe_intermediate_size=10,
        num_experts_per_tok=2,
        first_k_dense_replace=1,
        num_nextn_predict_layers=0,
    )
    options = GROUPED_OPTIONS | dict(
        attention_bias=[True, False, ABSENT],
        mlp_bias=[True, False, ABSENT],
        num_shared_experts=[1, 2, ABSENT],
        mlp_layer_types=[["sparse", "dense", "sparse"], None, ABSENT],
        num_nextn_predict_layers=[0, 1],
    )
    proofs = [
        "--tp 2 --ep 2 --etp 1 --set num_nextn_predict_layers=1",
        "--writer bridge --format torch_dist --ep 2 --set num_nextn_predict_layers=1",
        f"--pp 2 {setting(**PIPED, num_shared_experts=2)}",
    ]
    flagship = Flagship(
        "Hy3-preview",
        dict(
            architectures=["HYV3ForCausalLM"],
            hidden_size=4096,
            intermediate_size=13312,
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
            head_dim=128,
            vocab_size=120832,
            max_position_embeddings=262144,
            qk_norm=True,
            rms_norm_eps=1e-5,
            rope_parameters=dict(rope_theta=11158840.0, rope_type="default"),
            first_k_dense_replace=1,
            num_experts=192,
            num_shared_experts=1,
            moe_intermediate_size=1536,
            expert_hidden_dim=1536,
            num_experts_per_tok=8,
            moe_router_use_sigmoid=True,
            moe_router_enable_expert_bias=True,
            route_norm=True,
            router_scaling_factor=2.826,
            use_grouped_mm=True,
            enable_attention_fp32_softmax=True,
            enable_moe_fp32_combine=True,
            enable_lm_head_fp32=True,
            num_nextn_predict_layers=1,
        ),
        billions=299,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def trainer_flags(self, config: Config) -> Fields:
        flags = super().trainer_flags(config) | layer_flags(config)
        return flags | dict(
            qk_layernorm=True,
            num_experts=config.num_experts,
            moe_ffn_hidden_size=config.moe_intermediate_size,
            moe_shared_expert_intermediate_size=config.num_shared_experts * config.moe_intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_score_function="sigmoid",
            moe_router_enable_expert_bias=True,
            moe_router_topk_scaling_factor=config.router_scaling_factor,
        )
