"""GLM's mixture with a vision tower."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from .deepseek import ROUTED
from .family import ABSENT, GROUPED, Config, Flagship
from .qwen_vision import QwenVision


class Glm4vMoe(QwenVision):
    model_type = "glm4v_moe"
    widened_on_load = ["gate.weight"]
    tiny = dict(
        image_token_id=86,
        video_token_id=87,
        text_config=GROUPED
        | ROUTED
        | dict(
            num_hidden_layers=4,
            use_qk_norm=False,
            partial_rotary_factor=0.5,
            rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[1, 1, 1]),
        ),
        vision_config=dict(
            depth=2, hidden_size=16, intermediate_size=22, num_heads=2, patch_size=3, image_size=15, out_hidden_size=40
        ),
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "text_config.attention_bias": [True, False, ABSENT],
        "text_config.first_k_dense_replace": [0, 2, ABSENT],
        "text_config.n_shared_experts": [1, 2, ABSENT],
        "vision_config.attention_bias": [True, False, ABSENT],
        "vision_config.image_size": [15, ABSENT],
        "vision_config.spatial_merge_size": [1, ABSENT],
    }
    proofs = ["--writer bridge --format torch_dist --ep 2", "--writer bridge --tp 2 --pp 2 --ep 2 --etp 1"]
    flagship = Flagship(
        "GLM-4.5V",
        dict(
            image_start_token_id=151339,
            image_end_token_id=151340,
            video_start_token_id=151341,
            video_end_token_id=151342,
            image_token_id=151363,
            video_token_id=151364,
            tie_word_embeddings=False,
            text_config=dict(
                model_type="glm4v_moe_text",
                attention_bias=True,
                first_k_dense_replace=1,
                head_dim=128,
                hidden_size=4096,
                intermediate_size=10944,
                max_position_embeddings=65536,
                moe_intermediate_size=1408,
                n_group=1,
                n_routed_experts=128,
                n_shared_experts=1,
                norm_topk_prob=True,
                num_attention_heads=96,
                num_experts_per_tok=8,
                num_hidden_layers=46,
                num_key_value_heads=8,
                partial_rotary_factor=0.5,
                rms_norm_eps=1e-5,
                rope_scaling=dict(rope_type="default", mrope_section=[8, 12, 12]),
                rope_theta=10000.0,
                routed_scaling_factor=1.0,
                topk_group=1,
                use_qk_norm=False,
                vocab_size=151552,
            ),
            vision_config=dict(
                model_type="glm4v_moe",
                attention_bias=False,
                depth=24,
                hidden_act="silu",
                hidden_size=1536,
                image_size=336,
                in_channels=3,
                intermediate_size=10944,
                num_heads=12,
                out_hidden_size=4096,
                patch_size=14,
                rms_norm_eps=1e-5,
                spatial_merge_size=2,
                temporal_patch_size=2,
            ),
        ),
        billions=107.7,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """Without the token 0, which Megatron-Bridge takes for padding."""
        inputs = super().inputs(config)
        return inputs | dict(input_ids=inputs["input_ids"].clamp(min=1))

    def megatron_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        return inputs | dict(mm_token_type_ids=(inputs["input_ids"] == self.tiny["image_token_id"]).int())

    def imitate_bridge(self, tower: Module) -> None:
        """Megatron-Bridge runs transformers' own tower."""

    def bridge(self, folder: Path) -> Any:
        """Megatron-Bridge reads a field that transformers has moved into `rope_parameters`."""
        bridge = super().bridge(folder)
        text = bridge.hf_pretrained.config.text_config
        text.partial_rotary_factor = text.rope_parameters["partial_rotary_factor"]
        return bridge

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.mrope_section = config.text_config.rope_parameters["mrope_section"]
        provider.image_token_id, provider.video_token_id = config.image_token_id, config.video_token_id
