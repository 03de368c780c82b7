"""Gemma 4, whose dense models and whose mixture Megatron-Bridge builds in two ways."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .family import ABSENT, GROUPED, LENGTH, Config, Family, Fields, Flagship

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = GROUPED | dict(
    num_hidden_layers=6,
    layer_types=[SLIDING, SLIDING, FULL] * 2,
    sliding_window=7,
    global_head_dim=16,
    hidden_size_per_layer_input=6,
    vocab_size_per_layer_input=92,
    num_experts=4,
    top_k_experts=2,
    moe_intermediate_size=10,
    final_logit_softcapping=4.0,
    tie_word_embeddings=True,
    rope_parameters={
        SLIDING: dict(rope_type="default", rope_theta=300.0),
        FULL: dict(rope_type="proportional", rope_theta=2000.0, partial_rotary_factor=0.5),
    },
)
TEXT_OPTIONS: dict[str, list[Any]] = dict(
    attention_bias=[True, False, ABSENT],
    attention_k_eq_v=[True, False, ABSENT],
    enable_moe_block=[True, False, ABSENT],
    global_head_dim=[16, ABSENT],
    head_dim=[12, ABSENT],
    hidden_size_per_layer_input=[0, 6, ABSENT],
    layer_types=[[SLIDING, FULL, SLIDING] * 2, ABSENT],
    num_global_key_value_heads=[1, None, ABSENT],
    num_kv_shared_layers=[0, 2, ABSENT],
    use_double_wide_mlp=[True, False, ABSENT],
    vocab_size=[90, ABSENT],
    vocab_size_per_layer_input=[92, ABSENT],
)
# The dense provider pads the vocabulary to this multiple.
DENSE = "--writer bridge --mapc-set make_vocab_size_divisible_by=128"
KEYS_AS_VALUES = dict(attention_k_eq_v="true", num_global_key_value_heads=1)
# Megatron-Bridge gives the mixture's norm after attention this epsilon, whatever the config says.
MIXTURE = KEYS_AS_VALUES | dict(enable_moe_block="true", hidden_size_per_layer_input=0, rms_norm_eps=1e-5)

RELEASED_MIXTURE = dict(
    attention_bias=False,
    attention_dropout=0.0,
    attention_k_eq_v=True,
    bos_token_id=2,
    dtype="bfloat16",
    enable_moe_block=True,
    eos_token_id=1,
    final_logit_softcapping=30.0,
    global_head_dim=512,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    hidden_size=2816,
    hidden_size_per_layer_input=0,
    initializer_range=0.02,
    intermediate_size=2112,
    layer_types=([SLIDING] * 5 + [FULL]) * 5,
    max_position_embeddings=262144,
    model_type="gemma4_text",
    moe_intermediate_size=704,
    num_attention_heads=16,
    num_experts=128,
    num_global_key_value_heads=2,
    num_hidden_layers=30,
    num_key_value_heads=8,
    num_kv_shared_layers=0,
    pad_token_id=0,
    rms_norm_eps=1e-6,
    rope_parameters={
        FULL: dict(partial_rotary_factor=0.25, rope_theta=1e6, rope_type="proportional"),
        SLIDING: dict(rope_theta=1e4, rope_type="default"),
    },
    sliding_window=1024,
    tie_word_embeddings=True,
    top_k_experts=8,
    use_bidirectional_attention="vision",
    use_cache=True,
    use_double_wide_mlp=False,
    vocab_size=262144,
    vocab_size_per_layer_input=262144,
)


def settings(changes: Fields, prefix: str = "") -> str:
    return " ".join(f"--set {prefix}{key}={value}" for key, value in changes.items())


class Gemma4Text(Family):
    model_type = "gemma4_text"
    text_model = "model"
    tiny = TEXT
    options = TEXT_OPTIONS | dict(tie_word_embeddings=[True, False, ABSENT])
    proofs = [
        f"{DENSE} --format torch_dist --tp 2 --set num_kv_shared_layers=2",
        f"{DENSE} --tp 2 --set num_kv_shared_layers=2 --set use_double_wide_mlp=true {settings(KEYS_AS_VALUES)}",
        f"--writer bridge --format torch_dist --tp 2 --ep 2 --etp 1 {settings(MIXTURE)}",
        f"--writer bridge --tp 2 --pp 2 {settings(MIXTURE)}",
    ]
    flagship = Flagship("the text model of gemma-4-26B-A4B", RELEASED_MIXTURE, 25.2, "--tp 2 --pp 2 --ep 8 --etp 1")

    def complete(self, fields: Fields) -> Fields:
        text = fields.get("text_config", fields)
        if "layer_types" not in text:  # then no earlier layer has keys for the last one
            text["num_kv_shared_layers"] = 0
        return fields

    def random_tensor(self, name: str, shape: torch.Size) -> Tensor:
        return super().random_tensor(name, shape) + name.endswith(("scale", "scalar"))

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        """What the layers that reuse keys and values would have for their own."""
        text, shapes = config.get_text_config(), {}
        for n in range(text.num_hidden_layers - text.num_kv_shared_layers, text.num_hidden_layers):
            layer, prefix = text.per_layer_config[n], f"{self.text_model}.layers.{n}.self_attn"
            rows = layer.num_key_value_heads * layer.head_dim
            shapes[f"{prefix}.k_norm.weight"] = [layer.head_dim]
            for kind in "k" if text.attention_k_eq_v and text.layer_types[n] == FULL else "kv":
                shapes[f"{prefix}.{kind}_proj.weight"] = [rows, text.hidden_size]
                if text.attention_bias:
                    shapes[f"{prefix}.{kind}_proj.bias"] = [rows]
        return {name: self.random_tensor(name, torch.Size(shape)) for name, shape in shapes.items()}

    def bridge(self, folder: Path) -> Any:
        """Megatron-Bridge knows only the releases' spelling of the sizes that differ between layers."""
        bridge = super().bridge(folder)
        text = bridge.hf_pretrained.config.get_text_config()
        last = text.per_layer_config[text.num_hidden_layers - 1]
        text.allow_global_per_layer_attribute_access = True
        text.global_head_dim, text.num_global_key_value_heads = last.head_dim, last.num_key_value_heads
        return bridge


class Gemma4(Gemma4Text):
    model_type = "gemma4"
    text_model = "model.language_model"
    tiny = dict(
        text_config=TEXT | dict(vocab_size=128),  # with vision, Megatron-Bridge cannot import one that needs padding
        vision_config=dict(
            hidden_size=16,
            intermediate_size=22,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=12,
            patch_size=3,
            pooling_kernel_size=2,
            position_embedding_size=9,
            standardize=True,
        ),
        audio_config=dict(
            hidden_size=24,
            num_hidden_layers=1,
            num_attention_heads=2,
            subsampling_conv_channels=[20, 7],
            output_proj_dims=26,
        ),
        image_token_id=87,
        video_token_id=88,
        audio_token_id=89,
    )
    options = {f"text_config.{key}": values for key, values in TEXT_OPTIONS.items()} | {
        "tie_word_embeddings": [True, False, ABSENT],
        "vision_config.standardize": [True, False, ABSENT],
        "vision_config.use_clipped_linears": [True, False, ABSENT],
        "audio_config.use_clipped_linears": [True, False, ABSENT],
        "audio_config.conv_kernel_size": [3, ABSENT],
    }
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "head_dim", "patch_size"):
        options[f"vision_config.{key}"] = [tiny["vision_config"][key], ABSENT]
    for key in ("hidden_size", "num_hidden_layers", "subsampling_conv_channels", "output_proj_dims"):
        options[f"audio_config.{key}"] = [tiny["audio_config"][key], ABSENT]
    proofs = [
        f"{DENSE} --format torch_dist --tp 2 --set text_config.num_kv_shared_layers=2",
        f"--writer bridge --pp 2 --ep 2 --set audio_config=null {settings(MIXTURE, 'text_config.')}",
    ]
    flagship = Flagship(
        "gemma-4-26B-A4B",
        dict(
            architectures=["Gemma4ForConditionalGeneration"],
            audio_config=None,
            audio_token_id=258881,
            boa_token_id=256000,
            boi_token_id=255999,
            dtype="bfloat16",
            eoa_token_id=258883,
            eoa_token_index=258883,
            eoi_token_id=258882,
            image_token_id=258880,
            initializer_range=0.02,
            text_config=RELEASED_MIXTURE,
            tie_word_embeddings=True,
            video_token_id=258884,
            vision_config=dict(
                attention_bias=False,
                attention_dropout=0.0,
                chunk_size_feed_forward=0,
                default_output_length=280,
                dtype="bfloat16",
                global_head_dim=72,
                head_dim=72,
                hidden_activation="gelu_pytorch_tanh",
                hidden_size=1152,
                initializer_range=0.02,
                intermediate_size=4304,
                is_encoder_decoder=False,
                max_position_embeddings=131072,
                model_type="gemma4_vision",
                num_attention_heads=16,
                num_hidden_layers=27,
                num_key_value_heads=16,
                patch_size=16,
                pooling_kernel_size=3,
                position_embedding_size=10240,
                return_dict=True,
                rms_norm_eps=1e-6,
                rope_parameters=dict(rope_theta=100.0, rope_type="default"),
                standardize=True,
                use_clipped_linears=False,
            ),
            vision_soft_tokens_per_image=280,
        ),
        billions=25.8,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def random_tensor(self, name: str, shape: torch.Size) -> Tensor:
        """The bounds of a clipped layer lie on either side of zero."""
        return super().random_tensor(name, shape) + 2 * (name.endswith("_max") - name.endswith("_min"))

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds an image of 4 by 4 patches, and a sound if the model has a tower for it."""
        tokens = torch.randint(config.image_token_id, (1, LENGTH))
        tokens[0, 3:7] = config.image_token_id
        inputs = dict(
            input_ids=tokens,
            pixel_values=torch.rand(1, 16, 3 * config.vision_config.patch_size**2),
            image_position_ids=torch.cartesian_prod(torch.arange(4), torch.arange(4))[None],
        )
        if config.audio_config:
            tokens[0, 10:13] = config.audio_token_id
            inputs["input_features"] = torch.randn(1, 12, config.audio_config.subsampling_conv_channels[0])
        return inputs

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        if "input_features" in inputs:
            inputs = inputs | dict(input_features_mask=torch.ones(inputs["input_features"].shape[:2], dtype=torch.bool))
        return super().reference(folder, inputs)
