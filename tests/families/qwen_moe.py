"""Qwen2-MoE, whose gated shared expert later Qwen models also have."""

from .family import ABSENT, COMMON, GROUPED_OPTIONS, Config, Family, Fields, Flagship

EXPERTS = dict(num_experts=4, moe_intermediate_size=10, num_experts_per_tok=2, shared_expert_intermediate_size=28)
EXPERT_OPTIONS = dict(
    num_experts=[3, 11], moe_intermediate_size=[10, ABSENT], shared_expert_intermediate_size=[28, ABSENT]
)
DENSE_LAYER_OPTIONS = dict(decoder_sparse_step=[1, 2, ABSENT], mlp_only_layers=[[], [1], ABSENT])


def expert_flags(config: Config) -> Fields:
    return dict(
        num_experts=config.num_experts,
        moe_ffn_hidden_size=config.moe_intermediate_size,
        moe_router_topk=config.num_experts_per_tok,
        moe_router_pre_softmax=not getattr(config, "norm_topk_prob", True),
        moe_shared_expert_intermediate_size=config.shared_expert_intermediate_size,
        moe_shared_expert_gate=True,
    )


class Qwen2Moe(Family):
    model_type = "qwen2_moe"
    tiny = COMMON | EXPERTS | dict(num_key_value_heads=2, num_hidden_layers=2)
    options = GROUPED_OPTIONS | EXPERT_OPTIONS | DENSE_LAYER_OPTIONS | dict(qkv_bias=[True, False, ABSENT])
    is_in_bridge = False
    proofs = [
        "--tp 2 --ep 2 --etp 1",
        "--format torch_dist --tp 2 --pp 2 --set norm_topk_prob=true --set qkv_bias=false",
    ]
    flagship = Flagship(
        "Qwen2-57B-A14B",
        dict(
            architectures=["Qwen2MoeForCausalLM"],
            attention_dropout=0.0,
            bos_token_id=151643,
            decoder_sparse_step=1,
            eos_token_id=151643,
            hidden_act="silu",
            hidden_size=3584,
            initializer_range=0.02,
            intermediate_size=18944,
            max_position_embeddings=131072,
            max_window_layers=28,
            moe_intermediate_size=2560,
            norm_topk_prob=False,
            num_attention_heads=28,
            num_experts=64,
            num_experts_per_tok=8,
            num_hidden_layers=28,
            num_key_value_heads=4,
            output_router_logits=False,
            rms_norm_eps=1e-6,
            rope_theta=1e6,
            router_aux_loss_coef=0.001,
            shared_expert_intermediate_size=20480,
            sliding_window=131072,
            tie_word_embeddings=False,
            torch_dtype="bfloat16",
            use_cache=True,
            use_sliding_window=False,
            vocab_size=151936,
        ),
        billions=57.4,
        options="--tp 2 --pp 4 --ep 4 --etp 1",
    )

    def trainer_flags(self, config: Config) -> Fields:
        return super().trainer_flags(config) | expert_flags(config) | dict(add_qkv_bias=config.qkv_bias)
