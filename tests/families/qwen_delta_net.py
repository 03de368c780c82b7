"""Qwen3-Next and Qwen3.5, in which most layers are gated delta nets."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import revert_weight_conversion

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, PLAIN, Config, Family, Fields, Flagship, listed, read_tensors
from .qwen_moe import DENSE_LAYER_OPTIONS, EXPERT_OPTIONS, EXPERTS, expert_flags
from .qwen_vision import IMAGE_TOKENS, MROPE, TOWER, QwenVision

LINEAR, FULL = "linear_attention", "full_attention"
# Each rank has two key heads at tp 2, so that rows which run head by head differ from those that do not.
DELTA_NET = GROUPED | dict(
    num_hidden_layers=2,
    head_dim=16,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=6,
    linear_value_head_dim=10,
    layer_types=[LINEAR, FULL],
)
DELTA_NET_OPTIONS = GROUPED_OPTIONS | dict(
    attention_bias=[True, False, ABSENT],
    num_key_value_heads=[1, 2, ABSENT],
    layer_types=[[FULL, LINEAR], ABSENT, ABSENT],
    full_attention_interval=[1, 2, ABSENT],
    linear_num_key_heads=[2, ABSENT],
    linear_num_value_heads=[16, ABSENT],
    linear_key_head_dim=[6, ABSENT],
    linear_value_head_dim=[10, ABSENT],
    linear_conv_kernel_dim=[3, ABSENT],
    mtp_num_hidden_layers=[0, 1, ABSENT],
)
# Megatron-LM's builder refuses a prediction layer in a model with delta nets.
PREDICTING = "--writer bridge --set mtp_num_hidden_layers=1"

PUBLISHED = dict(
    attention_dropout=0.0,
    full_attention_interval=4,
    head_dim=256,
    hidden_act="silu",
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_value_head_dim=128,
    max_position_embeddings=262144,
    num_attention_heads=16,
    partial_rotary_factor=0.25,
    rms_norm_eps=1e-6,
    use_cache=True,
)
PUBLISHED_3_5 = PUBLISHED | dict(
    attention_bias=False,
    attn_output_gate=True,
    dtype="bfloat16",
    eos_token_id=248044,
    mamba_ssm_dtype="float32",
    mtp_num_hidden_layers=1,
    mtp_use_dedicated_embeddings=False,
    rope_parameters=dict(
        mrope_interleaved=True,
        mrope_section=[11, 11, 10],
        partial_rotary_factor=0.25,
        rope_theta=10000000,
        rope_type="default",
    ),
    vocab_size=248320,
)
TEXT_4B = PUBLISHED_3_5 | dict(
    hidden_size=2560,
    initializer_range=0.02,
    intermediate_size=9216,
    layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 8,
    mlp_only_layers=[],
    num_hidden_layers=32,
    num_key_value_heads=4,
    tie_word_embeddings=True,
)
TEXT_35B = PUBLISHED_3_5 | dict(
    hidden_size=2048,
    layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 10,
    moe_intermediate_size=512,
    num_experts=256,
    num_experts_per_tok=8,
    num_hidden_layers=40,
    num_key_value_heads=2,
    output_router_logits=False,
    shared_expert_intermediate_size=512,
    tie_word_embeddings=False,
)


class DeltaNet(Family):
    has_centred_norms = True

    def random_tensor(self, name: str, shape: torch.Size) -> Tensor:
        if name.endswith("linear_attn.norm.weight"):
            return (0.5 + torch.rand(shape)).bfloat16()  # Megatron stores it minus 1, which is exact from 0.5 to 2
        return super().random_tensor(name, shape)

    def predictor(self, config: Config) -> Module:
        """A text model whose one layer is like the prediction layer, which transformers neither builds nor saves."""
        config = copy.deepcopy(config.get_text_config())
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        return transformers.AutoModel.from_config(config, **PLAIN)

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        if not getattr(config.get_text_config(), "mtp_num_hidden_layers", 0):
            return {}
        model, width = self.predictor(config), config.get_text_config().hidden_size
        saved = revert_weight_conversion(model, model.state_dict())
        shapes = {name: tensor.shape for name, tensor in saved.items() if name != "embed_tokens.weight"}
        shapes |= {f"pre_fc_norm_{of}.weight": torch.Size([width]) for of in ("embedding", "hidden")}
        shapes["fc.weight"] = torch.Size([width, 2 * width])
        return {f"mtp.{name}": self.random_tensor(name, shape) for name, shape in shapes.items()}

    def prediction_states(self, folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
        """From transformers' decoder layer and DeepSeek's published formula."""
        tensors = {name: tensor.float() for name, tensor in read_tensors(folder).items()}
        own = {name.removeprefix("mtp."): tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
        [embedding] = [tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")]
        blank = self.predictor(self.read_config(folder))
        model = type(blank).from_pretrained(None, config=blank.config, state_dict=own, **PLAIN)

        def norm(x: Tensor, of: str) -> Tensor:
            return F.rms_norm(x, x.shape[-1:], 1 + own[f"pre_fc_norm_{of}.weight"], model.config.rms_norm_eps)

        joined = torch.cat([norm(embedding[tokens[:, 1:]], "embedding"), norm(hidden[:, :-1], "hidden")], -1)
        mixed, positions = F.linear(joined, own["fc.weight"]), self.positions(folder, tokens)[..., :-1]
        return model(inputs_embeds=mixed, position_ids=positions, use_cache=False).last_hidden_state

    def positions(self, folder: Path, tokens: Tensor) -> Tensor:
        return torch.arange(tokens.shape[1]).expand_as(tokens)

    def trainer_flags(self, config: Config) -> Fields:
        sizes = {key: value for key, value in config.to_dict().items() if key.startswith("linear_")}
        flags = super().trainer_flags(config) | sizes | (expert_flags(config) if "num_experts" in self.tiny else {})
        return flags | dict(
            experimental_attention_variant="gated_delta_net",
            linear_attention_freq=listed(kind == LINEAR for kind in config.layer_types),
            attention_output_gate=True,
            qk_layernorm=True,
            apply_layernorm_1p=True,
        )


class Qwen3Next(DeltaNet):
    model_type = "qwen3_next"
    tiny = DELTA_NET | EXPERTS
    options = DELTA_NET_OPTIONS | EXPERT_OPTIONS | DENSE_LAYER_OPTIONS
    args_suffice = False  # Megatron has the same model for Qwen3.5-MoE
    proofs = ["--tp 2 --ep 2 --etp 1", f"{PREDICTING} --format torch_dist --pp 2 --ep 2"]
    flagship = Flagship(
        "Qwen3-Next-80B-A3B-Instruct",
        PUBLISHED
        | dict(
            architectures=["Qwen3NextForCausalLM"],
            bos_token_id=151643,
            decoder_sparse_step=1,
            eos_token_id=151645,
            hidden_size=2048,
            initializer_range=0.02,
            intermediate_size=5120,
            mlp_only_layers=[],
            moe_intermediate_size=512,
            norm_topk_prob=True,
            num_experts=512,
            num_experts_per_tok=10,
            num_hidden_layers=48,
            num_key_value_heads=2,
            output_router_logits=False,
            rope_scaling=None,
            rope_theta=10000000,
            router_aux_loss_coef=0.001,
            shared_expert_intermediate_size=512,
            tie_word_embeddings=False,
            torch_dtype="bfloat16",
            use_sliding_window=False,
            vocab_size=151936,
        ),
        billions=81.3,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The release has a prediction layer that its config does not announce."""
        with torch.device("meta"):
            return tensors | self.ignored_tensors(self.config(self.flagship.config | dict(mtp_num_hidden_layers=1)))

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.rotary_percent = config.rope_parameters["partial_rotary_factor"]


class Qwen35Text(DeltaNet):
    model_type = "qwen3_5_text"
    tiny = DELTA_NET
    options = DELTA_NET_OPTIONS
    proofs = [
        "--tp 2 --set num_key_value_heads=1 --set partial_rotary_factor=0.5",
        f"{PREDICTING} --pp 2",
        f"{PREDICTING} --format torch_dist --tp 2 --set tie_word_embeddings=true",
    ]
    flagship = Flagship("Qwen3.5-4B's text model", TEXT_4B, billions=4.33, options="--tp 2 --pp 2")


class Qwen35MoeText(DeltaNet):
    model_type = "qwen3_5_moe_text"
    tiny = {key: value for key, value in DELTA_NET.items() if key != "intermediate_size"} | EXPERTS
    options = DELTA_NET_OPTIONS | EXPERT_OPTIONS
    args_suffice = False  # Megatron has the same model for Qwen3-Next
    proofs = ["--format torch_dist --tp 2 --pp 2", f"{PREDICTING} --tp 2 --ep 2 --etp 1"]
    flagship = Flagship("Qwen3.5-35B-A3B's text model", TEXT_35B, billions=35.5, options="--tp 2 --pp 2 --ep 8 --etp 1")


def with_tower(text: Fields) -> Fields:
    rope = MROPE | dict(partial_rotary_factor=0.75)
    return IMAGE_TOKENS | dict(text_config=text | dict(rope_parameters=rope), vision_config=TOWER)


def with_tower_options(text: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {f"text_config.{key}": values for key, values in text.items()} | dict(
        tie_word_embeddings=[True, False, ABSENT]
    )


def published_with_tower(model_type: str, text: Fields, **tower: int) -> Fields:
    return dict(
        image_token_id=248056,
        video_token_id=248057,
        vision_start_token_id=248053,
        vision_end_token_id=248054,
        tie_word_embeddings=text["tie_word_embeddings"],
        text_config=text | dict(model_type=f"{model_type}_text"),
        vision_config=dict(
            deepstack_visual_indexes=[],
            hidden_act="gelu_pytorch_tanh",
            in_channels=3,
            initializer_range=0.02,
            model_type=model_type,
            num_heads=16,
            num_position_embeddings=2304,
            out_hidden_size=text["hidden_size"],
            patch_size=16,
            spatial_merge_size=2,
            temporal_patch_size=2,
            **tower,
        ),
    )


class DeltaNetWithTower(QwenVision, DeltaNet):
    def positions(self, folder: Path, tokens: Tensor) -> Tensor:
        """In time, height and width."""
        model = self.auto_class().from_config(self.read_config(folder)).model
        kinds, grid = (tokens == model.config.image_token_id).int(), self.inputs(model.config)["image_grid_thw"]
        return model.get_rope_index(tokens, mm_token_type_ids=kinds, image_grid_thw=grid)[0]


class Qwen35(DeltaNetWithTower):
    model_type = "qwen3_5"
    tiny = with_tower(Qwen35Text.tiny)
    options = with_tower_options(Qwen35Text.options)
    proofs = [
        "--writer bridge --format torch_dist --tp 2 --set tie_word_embeddings=true",
        "--writer bridge --pp 2 --set text_config.mtp_num_hidden_layers=1",
    ]
    flagship = Flagship(
        "Qwen3.5-4B",
        published_with_tower("qwen3_5", TEXT_4B, depth=24, hidden_size=1024, intermediate_size=4096),
        billions=4.66,
        options="--tp 2",
    )


class Qwen35Moe(DeltaNetWithTower):
    model_type = "qwen3_5_moe"
    tiny = with_tower(Qwen35MoeText.tiny)
    options = with_tower_options(Qwen35MoeText.options)
    proofs = [
        "--writer bridge --format torch_dist --pp 2 --set text_config.mtp_num_hidden_layers=1",
        "--writer bridge --tp 2 --ep 2 --etp 1",
    ]
    flagship = Flagship(
        "Qwen3.5-35B-A3B",
        published_with_tower("qwen3_5_moe", TEXT_35B, depth=27, hidden_size=1152, intermediate_size=4304),
        billions=35.95,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The experts are fused, but for the prediction layer's."""
        with torch.device("meta"):
            model = self.auto_class().from_config(self.config(self.flagship.config), dtype=torch.bfloat16)
        return model.state_dict() | {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
