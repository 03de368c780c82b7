"""Ai2's OLMoE."""

from typing import Any

from .family import ABSENT, COMMON, COMMON_OPTIONS, Config, Family, Flagship


class Olmoe(Family):
    model_type = "olmoe"
    tiny = COMMON | dict(num_hidden_layers=2, intermediate_size=14, num_experts=4, num_experts_per_tok=2)
    options = COMMON_OPTIONS | dict(
        num_key_value_heads=[1, 2, ABSENT], attention_bias=[True, False, ABSENT], num_experts=[3, 11, ABSENT]
    )
    # Only Megatron-Bridge has the attention, and it cannot split that over tp.
    proofs = ["--writer bridge --format torch_dist --ep 2", "--writer bridge --pp 2 --ep 2 --set norm_topk_prob=true"]
    flagship = Flagship(
        "OLMoE-1B-7B-0125-Instruct",
        dict(
            attention_bias=False,
            clip_qkv=None,
            hidden_act="silu",
            hidden_size=2048,
            intermediate_size=1024,
            max_position_embeddings=4096,
            norm_topk_prob=False,
            num_attention_heads=16,
            num_experts=64,
            num_experts_per_tok=8,
            num_hidden_layers=16,
            num_key_value_heads=16,
            rms_norm_eps=1e-5,
            rope_scaling=None,
            rope_theta=10000.0,
            tie_word_embeddings=False,
            vocab_size=50304,
        ),
        billions=6.9,
        options="--ep 8",
    )

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.moe_router_pre_softmax = not config.norm_topk_prob
