"""Qwen's models with a vision tower."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import Module

from .family import ABSENT, COMMON, GROUPED, LENGTH, PLAIN, Config, Family, Fields, Flagship, read_tensors, with_changes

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

# Megatron-Bridge needs a layer in the first stage for each of the tower's deepstack outputs.
TWO_STAGES = "--pp 2 --set text_config.num_hidden_layers=4"

RELEASED_TOKENS = dict(
    image_token_id=151655, video_token_id=151656, vision_start_token_id=151652, vision_end_token_id=151653
)
RELEASED_TEXT = dict(
    attention_bias=False,
    attention_dropout=0.0,
    dtype="bfloat16",
    head_dim=128,
    hidden_act="silu",
    max_position_embeddings=262144,
    num_attention_heads=32,
    rms_norm_eps=1e-6,
    rope_scaling=dict(mrope_interleaved=True, mrope_section=[24, 20, 20], rope_type="default"),
    rope_theta=5000000,
    vocab_size=151936,
)
RELEASED_TOWER = dict(
    deepstack_visual_indexes=[8, 16, 24],
    depth=27,
    hidden_act="gelu_pytorch_tanh",
    hidden_size=1152,
    in_channels=3,
    intermediate_size=4304,
    num_heads=16,
    num_position_embeddings=2304,
    patch_size=16,
    spatial_merge_size=2,
    temporal_patch_size=2,
)


class QwenVision(Family):
    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds an image of 4 by 6 patches."""
        tokens, vision = torch.randint(config.image_token_id, (1, LENGTH)), config.vision_config
        start, end = IMAGE_TOKENS["vision_start_token_id"], IMAGE_TOKENS["vision_end_token_id"]
        image = [start, *[config.image_token_id] * 6, end]
        tokens[0, 3:11] = torch.tensor(image)
        pixels = torch.randn(24, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
        return dict(input_ids=tokens, pixel_values=pixels, image_grid_thw=torch.tensor([[1, 4, 6]]))

    def megatron_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        return inputs

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        model = self.auto_class().from_pretrained(folder, **PLAIN)
        self.imitate_bridge(model.model.visual)
        kinds = (inputs["input_ids"] == model.config.image_token_id).int()
        return model(**inputs, mm_token_type_ids=kinds, use_cache=False, output_hidden_states=True)

    def imitate_bridge(self, tower: Module) -> None:
        for merger in [tower.merger, *getattr(tower, "deepstack_merger_list", ())]:
            merger.act_fn = torch.nn.GELU("tanh")  # Megatron-Bridge approximates here; transformers does not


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
    proofs = [
        "--writer bridge --format torch_dist --tp 2",
        f"--writer bridge --tp 2 {TWO_STAGES} --set tie_word_embeddings=true",
    ]
    flagship = Flagship(
        "Qwen3-VL-8B-Instruct",
        RELEASED_TOKENS
        | dict(
            tie_word_embeddings=False,
            text_config=RELEASED_TEXT
            | dict(
                model_type="qwen3_vl_text",
                hidden_size=4096,
                intermediate_size=12288,
                num_hidden_layers=36,
                num_key_value_heads=8,
            ),
            vision_config=RELEASED_TOWER | dict(model_type="qwen3_vl", out_hidden_size=4096),
        ),
        billions=8.77,
        options="--tp 4 --pp 2",
    )


class Qwen3VlMoe(Qwen3Vl):
    model_type = "qwen3_vl_moe"
    tiny = with_changes(
        Qwen3Vl.tiny,
        {"text_config.num_experts": 4, "text_config.moe_intermediate_size": 10, "text_config.num_experts_per_tok": 2},
    )
    options = Qwen3Vl.options | {
        "text_config.num_experts": [3, 11, ABSENT],
        "text_config.head_dim": [12, ABSENT],
        "text_config.moe_intermediate_size": [10, 20, 40],
        "text_config.decoder_sparse_step": [1, 2, ABSENT],
        "text_config.mlp_only_layers": [[], [0]],
    }
    proofs = ["--writer bridge --format torch_dist --ep 2", f"--writer bridge --tp 2 {TWO_STAGES} --ep 2 --etp 1"]
    flagship = Flagship(
        "Qwen3-VL-30B-A3B-Instruct",
        RELEASED_TOKENS
        | dict(
            tie_word_embeddings=False,
            text_config=RELEASED_TEXT
            | dict(
                model_type="qwen3_vl_moe_text",
                hidden_size=2048,
                intermediate_size=6144,
                num_hidden_layers=48,
                num_key_value_heads=4,
                decoder_sparse_step=1,
                mlp_only_layers=[],
                moe_intermediate_size=768,
                norm_topk_prob=True,
                num_experts=128,
                num_experts_per_tok=8,
            ),
            vision_config=RELEASED_TOWER | dict(model_type="qwen3_vl_moe", out_hidden_size=2048),
        ),
        billions=31.07,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}

    def save(self, folder: Path, fields: Fields) -> None:
        """As the releases are: transposed, and with transformers 4's spelling of rope."""
        super().save(folder, fields)
        tensors = {name: tensor.contiguous() for name, tensor in self.as_released(read_tensors(folder)).items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        text = config["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
        (folder / "config.json").write_text(json.dumps(config))


class Qwen25Vl(QwenVision):
    model_type = "qwen2_5_vl"
    tiny = IMAGE_TOKENS | dict(
        text_config=COMMON
        | dict(
            num_hidden_layers=2,
            num_key_value_heads=2,
            rope_parameters=dict(rope_type="default", rope_theta=5e5, mrope_section=[1, 2, 2]),
        ),
        vision_config=dict(
            depth=2,
            hidden_size=16,
            intermediate_size=22,
            num_heads=2,
            patch_size=3,
            out_hidden_size=40,
            window_size=12,
            fullatt_block_indexes=[1],
        ),
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "text_config.tie_word_embeddings": [True, False, ABSENT],
        "vision_config.depth": [1, 2, ABSENT],
        "vision_config.patch_size": [3, ABSENT],
        "vision_config.spatial_merge_size": [1, ABSENT],
        "vision_config.temporal_patch_size": [1, ABSENT],
        "vision_config.in_channels": [1, ABSENT],
    }
    proofs = Qwen3Vl.proofs
    flagship = Flagship(
        "Qwen2.5-VL-7B-Instruct",
        RELEASED_TOKENS
        | dict(
            vision_token_id=151654,
            hidden_act="silu",
            hidden_size=3584,
            intermediate_size=18944,
            max_position_embeddings=128000,
            max_window_layers=28,
            num_attention_heads=28,
            num_hidden_layers=28,
            num_key_value_heads=4,
            rms_norm_eps=1e-6,
            rope_scaling=dict(type="mrope", mrope_section=[16, 24, 24]),
            rope_theta=1e6,
            sliding_window=32768,
            tie_word_embeddings=False,
            torch_dtype="bfloat16",
            use_sliding_window=False,
            vocab_size=152064,
            vision_config=dict(
                depth=32,
                fullatt_block_indexes=[7, 15, 23, 31],
                hidden_act="silu",
                hidden_size=1280,
                in_chans=3,
                intermediate_size=3420,
                num_heads=16,
                out_hidden_size=3584,
                patch_size=14,
                spatial_merge_size=2,
                spatial_patch_size=14,
                temporal_patch_size=2,
                tokens_per_second=2,
                window_size=112,
            ),
        ),
        billions=8.29,
        options="--tp 2 --pp 2",
        map_name="qwen2_5_vl_flat",
    )

    def imitate_bridge(self, tower: Module) -> None:
        """Megatron-Bridge runs transformers' own tower."""

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.mrope_section = config.text_config.rope_parameters["mrope_section"]
