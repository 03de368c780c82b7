"""Qwen's models with a vision tower."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .family import ABSENT, GROUPED, LENGTH, PLAIN, Config, Family

IMAGE_TOKENS = dict(image_token_id=86, video_token_id=87, vision_start_token_id=88, vision_end_token_id=89)
MROPE = dict(rope_type="default", rope_theta=5e5, mrope_section=[2, 2, 2], mrope_interleaved=True)
TOWER = dict(
    depth=2,
    hidden_size=16,
    intermediate_size=22,
    num_heads=2,
    patch_size=3,
    out_hidden_size=40,
    num_position_embeddings=25,
)


class QwenVision(Family):
    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds an image of 4 by 6 patches."""
        tokens, vision = torch.randint(config.image_token_id, (1, LENGTH)), config.vision_config
        image = [config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id]
        tokens[0, 3:11] = torch.tensor(image)
        pixels = torch.randn(24, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
        return dict(input_ids=tokens, pixel_values=pixels, image_grid_thw=torch.tensor([[1, 4, 6]]))

    def megatron_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        return inputs

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        model = self.auto_class().from_pretrained(folder, **PLAIN)
        tower = model.model.visual
        for merger in [tower.merger, *getattr(tower, "deepstack_merger_list", ())]:
            merger.act_fn = torch.nn.GELU("tanh")  # Megatron-Bridge approximates here; transformers does not
        kinds = (inputs["input_ids"] == model.config.image_token_id).int()
        return model(**inputs, mm_token_type_ids=kinds, use_cache=False, output_hidden_states=True)


class Qwen3Vl(QwenVision):
    model_type = "qwen3_vl"
    tiny = IMAGE_TOKENS | dict(
        text_config=GROUPED | dict(num_hidden_layers=2, rope_parameters=MROPE),
        vision_config=TOWER | dict(deepstack_visual_indexes=[0, 1]),
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "text_config.attention_bias": [True, False, ABSENT],
        "vision_config.deepstack_visual_indexes": [[0], [0, 1]],
    }
    proofs = ["--writer bridge --format torch_dist --tp 2"]
