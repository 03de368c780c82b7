"""GLM's mixtures, which have DeepSeek-V3's experts and prediction layers."""

from typing import Any

from .deepseek import LATENT, PIPED, ROUTED, DeepseekV3, Predicting, layer_flags, setting, sigmoid_router_flags
from .family import ABSENT, COMMON, GROUPED, GROUPED_OPTIONS, Config, Fields, Flagship

# transformers gives the latent norms this epsilon whatever the config says, and Megatron follows the config.
SAME_EPSILON = dict(rms_norm_eps=1e-6)


class Glm4Moe(Predicting):
    model_type = "glm4_moe"
    tiny = GROUPED | ROUTED | dict(attention_bias=True, use_qk_norm=True)
    options = GROUPED_OPTIONS | dict(
        attention_bias=[True, False, ABSENT],
        use_qk_norm=[True, False, ABSENT],
        first_k_dense_replace=[0, 2, ABSENT],
        n_shared_experts=[1, 2, ABSENT],
        num_nextn_predict_layers=[0, 1],
    )
    proofs = [
        "--tp 2 --ep 2 --etp 1 --set num_nextn_predict_layers=1",
        "--writer bridge --format torch_dist --ep 2 --set num_nextn_predict_layers=1",
        f"--pp 2 {setting(**PIPED, use_qk_norm=False, num_nextn_predict_layers=1)}",
    ]
    flagship = Flagship(
        "GLM-4.5-Air",
        dict(
            architectures=["Glm4MoeForCausalLM"],
            hidden_size=4096,
            intermediate_size=10944,
            num_hidden_layers=46,
            num_attention_heads=96,
            num_key_value_heads=8,
            head_dim=128,
            vocab_size=151552,
            max_position_embeddings=131072,
            attention_bias=True,
            use_qk_norm=False,
            rms_norm_eps=1e-5,
            partial_rotary_factor=0.5,
            rope_scaling=None,
            rope_theta=1000000,
            first_k_dense_replace=1,
            n_routed_experts=128,
            n_shared_experts=1,
            moe_intermediate_size=1408,
            num_experts_per_tok=8,
            n_group=1,
            topk_group=1,
            norm_topk_prob=True,
            routed_scaling_factor=1.0,
            num_nextn_predict_layers=1,
        ),
        billions=109,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def trainer_flags(self, config: Config) -> Fields:
        flags = super().trainer_flags(config) | sigmoid_router_flags(config) | layer_flags(config)
        return flags | dict(add_qkv_bias=config.attention_bias, qk_layernorm=config.use_qk_norm)

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.rotary_percent = config.rope_parameters["partial_rotary_factor"]


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    tiny = COMMON | ROUTED | LATENT | SAME_EPSILON
    options = DeepseekV3.options | dict(mlp_layer_types=[["sparse", "dense", "sparse"], None, ABSENT])
    proofs = [
        "--tp 2 --ep 2 --etp 1 --set num_nextn_predict_layers=1",
        "--writer bridge --format torch_dist --ep 2 --set num_nextn_predict_layers=1",
        f"--pp 2 {setting(**PIPED, mlp_layer_types=['dense', 'dense', 'sparse', 'sparse'])}",
    ]
    flagship = Flagship(
        "GLM-4.7-Flash",
        dict(
            architectures=["Glm4MoeLiteForCausalLM"],
            hidden_size=2048,
            intermediate_size=10240,
            num_hidden_layers=47,
            num_attention_heads=20,
            num_key_value_heads=20,
            vocab_size=154880,
            max_position_embeddings=202752,
            q_lora_rank=768,
            kv_lora_rank=512,
            qk_nope_head_dim=192,
            qk_rope_head_dim=64,
            v_head_dim=256,
            rms_norm_eps=1e-5,
            partial_rotary_factor=1.0,
            rope_scaling=None,
            rope_theta=1000000,
            first_k_dense_replace=1,
            n_routed_experts=64,
            n_shared_experts=1,
            moe_intermediate_size=1536,
            num_experts_per_tok=4,
            n_group=1,
            topk_group=1,
            topk_method="noaux_tc",
            norm_topk_prob=True,
            routed_scaling_factor=1.8,
            num_nextn_predict_layers=1,
        ),
        billions=30.6,
        options="--tp 2 --ep 8 --etp 1",
    )


class GlmMoeDsa(DeepseekV3):
    model_type = "glm_moe_dsa"
    # With few heads, the indexer's ReLU would leave ties between tokens.
    indexer = dict(index_n_heads=26, index_head_dim=12, index_topk=7, indexer_rope_interleave=True)
    tiny = DeepseekV3.tiny | indexer | SAME_EPSILON
    options = Glm4MoeLite.options | dict(
        q_lora_rank=[18, ABSENT],
        index_n_heads=[3, ABSENT],
        index_head_dim=[12, ABSENT],
        index_topk_freq=[1, 2, ABSENT],
        index_skip_topk_offset=[1, 3, ABSENT],
        index_topk_pattern=["FSS", ["full", "shared", "full"], None, ABSENT],
        indexer_types=[["full", "full", "shared"], None, ABSENT, ABSENT],
    )
    sharing = PIPED | dict(index_topk_freq=2, index_skip_topk_offset=1)
    proofs = [
        "--tp 2 --ep 2 --etp 1",
        "--writer bridge --format torch_dist --ep 2 --set num_nextn_predict_layers=1",
        f"--writer bridge --pp 2 {setting(**sharing, num_nextn_predict_layers=1)}",
    ]
    flagship = Flagship(
        "GLM-5.1",
        dict(
            architectures=["GlmMoeDsaForCausalLM"],
            hidden_size=6144,
            intermediate_size=12288,
            num_hidden_layers=78,
            num_attention_heads=64,
            num_key_value_heads=64,
            head_dim=64,
            vocab_size=154880,
            max_position_embeddings=202752,
            q_lora_rank=2048,
            kv_lora_rank=512,
            qk_head_dim=256,
            qk_nope_head_dim=192,
            qk_rope_head_dim=64,
            v_head_dim=256,
            index_head_dim=128,
            index_n_heads=32,
            index_topk=2048,
            indexer_rope_interleave=True,
            rms_norm_eps=1e-5,
            rope_interleave=True,
            rope_parameters=dict(rope_theta=1000000, rope_type="default"),
            first_k_dense_replace=3,
            moe_layer_freq=1,
            ep_size=1,
            n_routed_experts=256,
            n_shared_experts=1,
            moe_intermediate_size=2048,
            num_experts_per_tok=8,
            n_group=1,
            topk_group=1,
            scoring_func="sigmoid",
            topk_method="noaux_tc",
            norm_topk_prob=True,
            routed_scaling_factor=2.5,
            num_nextn_predict_layers=1,
        ),
        billions=754,
        options="--tp 2 --ep 8 --etp 1",
    )

    def deeper(self, config: Config) -> Config:
        config = super().deeper(config)
        config.indexer_types += ["full"] * config.num_nextn_predict_layers
        return config

    def trainer_flags(self, config: Config) -> Fields:
        return super().trainer_flags(config) | dict(
            experimental_attention_variant="dsa",
            dsa_indexer_n_heads=config.index_n_heads,
            dsa_indexer_head_dim=config.index_head_dim,
            dsa_indexer_topk=config.index_topk,
            dsa_indexer_topk_freq=getattr(config, "index_topk_freq", None),
            dsa_indexer_skip_topk_offset=getattr(config, "index_skip_topk_offset", 2),
            dsa_indexer_rope_interleaved=True,
            dsa_indexer_k_norm_epsilon=1e-6,
            no_dsa_indexer_rotate_activation=True,
        )

    def adjust_provider(self, provider: Any, config: Config) -> None:
        """Megatron-Bridge leaves out the prediction layer, and asks for a dispatcher that needs a GPU."""
        provider.mtp_num_layers = config.num_nextn_predict_layers or None
        provider.moe_token_dispatcher_type = "alltoall"
        provider.sequence_parallel = provider.tensor_model_parallel_size > 1
