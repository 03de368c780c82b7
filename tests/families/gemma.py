"""Google's Gemma, as Megatron-Bridge's own providers build it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, LENGTH, Config, Family, Flagship

BRIDGE = "--writer bridge"
# Megatron-Bridge gives the norms after attention and after the MLP this epsilon, whatever the config says.
POST_NORM_EPSILON = dict(rms_norm_eps=1e-5)
RELEASED = dict(
    attention_bias=False,
    attention_dropout=0.0,
    bos_token_id=2,
    eos_token_id=1,
    pad_token_id=0,
    initializer_range=0.02,
    rms_norm_eps=1e-6,
    torch_dtype="bfloat16",
    use_cache=True,
)


class Gemma(Family):
    model_type = "gemma"
    has_centred_norms = True
    tiny = GROUPED | dict(num_hidden_layers=2, tie_word_embeddings=True)
    options = GROUPED_OPTIONS | dict(
        attention_bias=[True, False, ABSENT], intermediate_size=[56, ABSENT], vocab_size=[90, 101, ABSENT]
    )
    proofs = [f"{BRIDGE} --format torch_dist --tp 2 --set num_key_value_heads=1", f"{BRIDGE} --tp 2 --pp 2"]
    flagship = Flagship(
        "gemma-7b",
        RELEASED
        | dict(
            architectures=["GemmaForCausalLM"],
            head_dim=256,
            hidden_act="gelu",
            hidden_size=3072,
            intermediate_size=24576,
            max_position_embeddings=8192,
            num_attention_heads=16,
            num_hidden_layers=28,
            num_key_value_heads=16,
            rope_scaling=None,
            rope_theta=10000.0,
            vocab_size=256000,
        ),
        billions=8.54,
        options="--tp 2 --pp 2",
    )


class Gemma2(Gemma):
    model_type = "gemma2"
    # The caps are low enough to change the logits.
    tiny = (
        Gemma.tiny
        | POST_NORM_EPSILON
        | dict(sliding_window=7, query_pre_attn_scalar=20, attn_logit_softcapping=3.0, final_logit_softcapping=4.0)
    )
    options = Gemma.options | dict(num_key_value_heads=[1, 2, ABSENT], num_hidden_layers=[2, ABSENT])
    proofs = [
        f"{BRIDGE} --format torch_dist --tp 2",
        f"{BRIDGE} --tp 2 --pp 2 --set num_hidden_layers=6 --set attn_logit_softcapping=null",
    ]
    flagship = Flagship(
        "gemma-2-27b",
        RELEASED
        | dict(
            architectures=["Gemma2ForCausalLM"],
            attn_logit_softcapping=50.0,
            cache_implementation="hybrid",
            final_logit_softcapping=30.0,
            head_dim=128,
            hidden_act="gelu_pytorch_tanh",
            hidden_activation="gelu_pytorch_tanh",
            hidden_size=4608,
            intermediate_size=36864,
            max_position_embeddings=8192,
            num_attention_heads=32,
            num_hidden_layers=46,
            num_key_value_heads=16,
            query_pre_attn_scalar=144,
            rope_theta=10000.0,
            sliding_window=4096,
            sliding_window_size=4096,
            vocab_size=256000,
            _attn_implementation="eager",
        ),
        billions=27.2,
        options="--tp 8 --pp 2",
    )


class Gemma3Text(Gemma2):
    model_type = "gemma3_text"
    tiny = (
        Gemma.tiny
        | POST_NORM_EPSILON
        | dict(
            num_hidden_layers=6, sliding_window=7, query_pre_attn_scalar=20, rope_theta=5e4, rope_local_base_freq=300.0
        )
    )
    proofs = [
        f"{BRIDGE} --format torch_dist --tp 2 --set num_key_value_heads=1",
        f"""{BRIDGE} --tp 2 --pp 2 --set 'rope_scaling={{"rope_type": "linear", "factor": 8.0}}'""",
    ]
    flagship = Flagship(
        "gemma-3-1b-it",
        RELEASED
        | dict(
            architectures=["Gemma3ForCausalLM"],
            attn_logit_softcapping=None,
            cache_implementation="hybrid",
            eos_token_id=[1, 106],
            final_logit_softcapping=None,
            head_dim=256,
            hidden_activation="gelu_pytorch_tanh",
            hidden_size=1152,
            intermediate_size=6912,
            max_position_embeddings=32768,
            num_attention_heads=4,
            num_hidden_layers=26,
            num_key_value_heads=1,
            query_pre_attn_scalar=256,
            rope_local_base_freq=10000,
            rope_scaling=None,
            rope_theta=1000000,
            sliding_window=512,
            sliding_window_pattern=6,
            vocab_size=262144,
        ),
        billions=1.0,
        options="--pp 2",
    )


class Gemma3(Family):
    model_type = "gemma3"
    tiny = dict(
        text_config=Gemma3Text.tiny | dict(rope_scaling=dict(rope_type="linear", factor=8.0)),
        vision_config=dict(
            hidden_size=16,
            intermediate_size=22,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=12,
            patch_size=3,
            vision_use_head=False,
        ),
        mm_tokens_per_image=4,
        boi_token_index=87,
        eoi_token_index=88,
        image_token_index=89,
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "text_config.num_attention_heads": [4, ABSENT],
        "text_config.vocab_size": [90, ABSENT],
        "vision_config.hidden_size": [16, ABSENT],
        "vision_config.image_size": [13, ABSENT],
        "vision_config.intermediate_size": [22, ABSENT],
        "vision_config.num_channels": [1, ABSENT],
        "vision_config.num_hidden_layers": [1, ABSENT],
        "vision_config.patch_size": [3, ABSENT],
        "vision_config.vision_use_head": [True, False, ABSENT],
    }
    proofs = [f"{BRIDGE} --format torch_dist --tp 2", f"{BRIDGE} --tp 2 --pp 2"]
    flagship = Flagship(
        "gemma-3-27b-it",
        dict(
            architectures=["Gemma3ForConditionalGeneration"],
            boi_token_index=255999,
            eoi_token_index=256000,
            eos_token_id=[1, 106],
            image_token_index=262144,
            initializer_range=0.02,
            mm_tokens_per_image=256,
            text_config=dict(
                head_dim=128,
                hidden_size=5376,
                intermediate_size=21504,
                model_type="gemma3_text",
                num_attention_heads=32,
                num_hidden_layers=62,
                num_key_value_heads=16,
                query_pre_attn_scalar=168,
                rope_scaling=dict(factor=8.0, rope_type="linear"),
                sliding_window=1024,
            ),
            torch_dtype="bfloat16",
            transformers_version="4.50.0.dev0",
            vision_config=dict(
                hidden_size=1152,
                image_size=896,
                intermediate_size=4304,
                model_type="siglip_vision_model",
                num_attention_heads=16,
                num_hidden_layers=27,
                patch_size=14,
                vision_use_head=False,
            ),
        ),
        billions=27.4,
        options="--tp 8 --pp 2",
    )

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in tensors.items()}

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds an image."""
        tokens, vision = torch.randint(config.boi_token_index, (1, LENGTH)), config.vision_config
        image = [
            config.boi_token_index,
            *[config.image_token_index] * config.mm_tokens_per_image,
            config.eoi_token_index,
        ]
        tokens[0, 3 : 3 + len(image)] = torch.tensor(image)
        return dict(input_ids=tokens, pixel_values=torch.randn(1, 3, vision.image_size, vision.image_size))

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        is_image = inputs["input_ids"] == self.read_config(folder).image_token_index
        return super().reference(folder, inputs | dict(token_type_ids=is_image.long()))

    def adjust_provider(self, provider: Any, config: Config) -> None:
        projector, vision = provider.vision_projector_config, config.vision_config
        projector.image_size, projector.patch_dim = vision.image_size, vision.patch_size
        projector.tokens_per_image = config.mm_tokens_per_image
        provider.vision_config.dtype = provider.params_dtype
