"""MiniMax's mixtures."""

from typing import Any
from unittest import mock

import torch

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Config, Family, Flagship


class MiniMaxM2(Family):
    model_type = "minimax_m2"
    tiny = GROUPED | dict(intermediate_size=14, num_local_experts=4, num_experts_per_tok=2, rotary_dim=6)
    options = GROUPED_OPTIONS | dict(num_local_experts=[3, 11, ABSENT])
    published_in_float32 = ["e_score_correction_bias"]
    proofs = [
        "--writer bridge --format torch_dist --ep 2",
        "--writer bridge --tp 2 --ep 2 --etp 1",
        "--writer bridge --tp 2 --pp 2 --set num_key_value_heads=1 --set num_hidden_layers=2",
    ]
    flagship = Flagship(
        "MiniMax-M2",
        dict(
            architectures=["MiniMaxM2ForCausalLM"],
            hidden_size=3072,
            intermediate_size=1536,
            num_hidden_layers=62,
            num_attention_heads=48,
            num_key_value_heads=8,
            head_dim=128,
            vocab_size=200064,
            max_position_embeddings=196608,
            attn_type_list=[1] * 62,
            use_qk_norm=True,
            qk_norm_type="per_layer",
            rms_norm_eps=1e-6,
            rope_theta=5000000,
            rotary_dim=64,
            num_local_experts=256,
            num_experts_per_tok=8,
            scoring_func="sigmoid",
            use_routing_bias=True,
            shared_intermediate_size=0,
            shared_moe_mode="sigmoid",
            mlp_intermediate_size=8192,
            use_mtp=True,
            num_mtp_modules=3,
            mtp_transformer_layers=1,
        ),
        billions=229,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def prepare_megatron(self) -> None:
        """Megatron-Bridge names a GPU when it splits the norms of q and k."""
        from megatron.bridge.models.minimax_m2 import minimax_m2_bridge

        minimax_m2_bridge.torch = mock.Mock(wraps=torch, device=lambda *_: "cpu")

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.rotary_percent = config.rope_parameters.get("partial_rotary_factor", 1.0)
        provider.sequence_parallel = provider.tensor_model_parallel_size > 1
