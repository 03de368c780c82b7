"""Mistral's models with Pixtral's vision tower."""

from typing import Any

import torch
from torch import Tensor

from .family import ABSENT, GROUPED, LENGTH, Config, Family, Flagship

# The original length is short, so that the compared sequence goes beyond it.
YARN = dict(
    rope_type="yarn",
    rope_theta=1e3,
    factor=8.0,
    original_max_position_embeddings=8,
    beta_fast=4.0,
    beta_slow=0.25,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)


class Mistral3(Family):
    model_type = "mistral3"
    tiny = dict(
        image_token_index=89,
        tie_word_embeddings=False,
        text_config=GROUPED | dict(model_type="ministral3", num_hidden_layers=2, rope_parameters=YARN),
        vision_config=dict(
            model_type="pixtral",
            hidden_size=16,
            intermediate_size=22,
            num_hidden_layers=2,
            num_attention_heads=2,
            patch_size=3,
            image_size=24,
            hidden_act="silu",
        ),
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "multimodal_projector_bias": [True, False, ABSENT],
        "spatial_merge_size": [1, 3, ABSENT],
        "vision_feature_layer": [-2, [0, -1], ABSENT],
        "text_config.model_type": ["mistral", "ministral3"],
        "text_config.head_dim": [12, ABSENT],
        "vision_config.patch_size": [3, ABSENT],
        "vision_config.num_channels": [1, ABSENT],
    }
    proofs = [
        "--writer bridge --format torch_dist --tp 2",
        "--writer bridge --tp 2 --pp 2 --set tie_word_embeddings=true --set text_config.tie_word_embeddings=true"
        " --set text_config.rope_parameters.mscale_all_dim=0.0",
        """--writer bridge --set 'text_config.model_type="mistral"' --set text_config.rope_parameters=null"""
        " --set text_config.sliding_window=7 --set multimodal_projector_bias=true",
    ]
    flagship = Flagship(
        "Mistral-Small-3.1-24B-Instruct-2503",
        dict(
            image_token_index=10,
            multimodal_projector_bias=False,
            projector_hidden_act="gelu",
            spatial_merge_size=2,
            torch_dtype="bfloat16",
            vision_feature_layer=-1,
            text_config=dict(
                model_type="mistral",
                head_dim=128,
                hidden_act="silu",
                hidden_size=5120,
                intermediate_size=32768,
                max_position_embeddings=131072,
                num_attention_heads=32,
                num_hidden_layers=40,
                num_key_value_heads=8,
                rms_norm_eps=1e-5,
                rope_theta=1e9,
                sliding_window=None,
                vocab_size=131072,
            ),
            vision_config=dict(
                model_type="pixtral",
                head_dim=64,
                hidden_act="silu",
                hidden_size=1024,
                image_size=1540,
                intermediate_size=4096,
                num_attention_heads=16,
                num_channels=3,
                num_hidden_layers=24,
                patch_size=14,
                rope_theta=10000.0,
            ),
        ),
        billions=24.0,
        options="--tp 4 --pp 2",
    )

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """It has a head of its own, though its config leaves the default, which is to tie."""
        return tensors | {"language_model.lm_head.weight": tensors["language_model.model.embed_tokens.weight"]}

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds an image of 4 by 6 patches."""
        tokens, patch = torch.randint(config.image_token_index, (1, LENGTH)), config.vision_config.patch_size
        tokens[0, 3:9] = config.image_token_index
        size = [4 * patch, 6 * patch]
        return dict(input_ids=tokens, pixel_values=torch.randn(1, 3, *size), image_sizes=torch.tensor([size]))

    def adjust_provider(self, provider: Any, config: Config) -> None:
        """Megatron-Bridge takes every such model for a Ministral 3 with the releases' rope and epsilon."""
        from megatron.bridge.models.gpt_provider import default_layer_spec

        text, rope = config.text_config, config.text_config.rope_parameters
        provider.layernorm_epsilon = text.rms_norm_eps
        provider.window_size = (text.sliding_window - 1, 0) if text.sliding_window else None
        if text.model_type == "mistral":
            provider.transformer_layer_spec, provider.position_embedding_type = default_layer_spec, "rope"
            return
        provider.yarn_rotary_scaling_factor = rope["factor"]
        provider.yarn_correction_range_round_to_int = rope.get("truncate", True)
        for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            setattr(provider, f"yarn_{name}", rope[name])
