"""LG's EXAONE models, in which only the layers with a window have rotary positions."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn import Module

from .family import (
    ABSENT,
    GROUPED,
    GROUPED_OPTIONS,
    LENGTH,
    PLAIN,
    Config,
    Family,
    Fields,
    Flagship,
    listed,
    read_tensors,
)
from .qwen_vision import IMAGE_TOKENS, QwenVision

WINDOWS = dict(num_hidden_layers=4, sliding_window=7, sliding_window_pattern=3)
RELEASED_PERIOD = ["sliding_attention"] * 3 + ["full_attention"]
RELEASED_32B = dict(
    head_dim=128,
    hidden_act="silu",
    hidden_size=5120,
    intermediate_size=27392,
    layer_types=RELEASED_PERIOD * 16,
    max_position_embeddings=131072,
    num_attention_heads=40,
    num_hidden_layers=64,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    rope_scaling=dict(
        factor=16.0,
        high_freq_factor=4.0,
        low_freq_factor=1.0,
        original_max_position_embeddings=8192,
        rope_type="llama3",
    ),
    rope_theta=1000000,
    sliding_window=4096,
    sliding_window_pattern="LLLG",
    tie_word_embeddings=False,
    torch_dtype="bfloat16",
    vocab_size=102400,
)


def has_windows(config: Config) -> list[bool]:
    return [kind == "sliding_attention" for kind in config.layer_types]


class Exaone4(Family):
    model_type = "exaone4"
    tiny = GROUPED | WINDOWS
    proofs = [
        "--writer bridge --format torch_dist --tp 2",
        "--writer bridge --tp 2 --pp 2 --set tie_word_embeddings=true --set sliding_window=null"
        """ --set 'layer_types=["full_attention","full_attention"]' --set num_hidden_layers=2""",
    ]
    flagship = Flagship(
        "EXAONE-4.0-32B",
        RELEASED_32B,
        billions=32.0,
        options="--tp 4 --pp 2",
    )

    def prepare_megatron(self) -> None:
        """Megatron-Bridge knows only the smaller release, whose head is tied."""
        from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
        from megatron.bridge.models.conversion.param_mapping import AutoMapping
        from megatron.bridge.models.exaone.exaone4.exaone4_bridge import Exaone4Bridge

        known, head = Exaone4Bridge.mapping_registry, AutoMapping("output_layer.weight", "lm_head.weight")
        Exaone4Bridge.mapping_registry = lambda bridge: MegatronMappingRegistry(*known(bridge).mappings, head)

    def adjust_provider(self, provider: Any, config: Config) -> None:
        if config.sliding_window:
            provider.window_size = (config.sliding_window - 1, 0)
            provider.window_attn_skip_freq = [int(mark) for mark in has_windows(config)]
            provider.no_rope_freq = [int(not mark) for mark in has_windows(config)]


class PredictingExaone(Family):
    """A dense prediction layer under `mtp`, which transformers neither builds nor saves."""

    def predictor(self, config: Config) -> Module:
        """A model whose only layer is like the prediction layer, to which Megatron gives the first layer's window."""
        config = copy.deepcopy(config.get_text_config())
        config.num_hidden_layers, config.layer_types, config.mlp_layer_types = 1, config.layer_types[:1], ["dense"]
        return transformers.AutoModel.from_config(config, **PLAIN).eval()

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        config = config.get_text_config()
        if not getattr(config, "num_nextn_predict_layers", 0):
            return {}
        width, tensors = config.hidden_size, self.predictor(config).state_dict()
        shapes = {name: tensor.shape for name, tensor in tensors.items() if "embed_tokens" not in name}
        shapes |= {f"pre_fc_norm_{name}.weight": torch.Size([width]) for name in ("embedding", "hidden")}
        shapes["fc.weight"] = torch.Size([width, 2 * width])
        return {f"mtp.{name}": self.random_tensor(name, shape) for name, shape in shapes.items()}

    def prediction_states(self, folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
        """From transformers' decoder layer and DeepSeek's published formula."""
        config = self.read_config(folder).get_text_config()
        tensors = {name.removeprefix("mtp."): tensor.float() for name, tensor in read_tensors(folder).items()}
        model = self.predictor(config)
        tensors["embed_tokens.weight"] = next(tensors[name] for name in tensors if "embed_tokens" in name)
        model.load_state_dict({name: tensors[name] for name in model.state_dict()})

        def norm(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x, x.shape[-1:], tensors[f"pre_fc_norm_{name}.weight"], config.rms_norm_eps)

        joined = torch.cat([norm(model.embed_tokens(tokens[:, 1:]), "embedding"), norm(hidden[:, :-1], "hidden")], -1)
        return model(inputs_embeds=F.linear(joined, tensors["fc.weight"]), use_cache=False).last_hidden_state


class ExaoneMoe(PredictingExaone):
    model_type = "exaone_moe"
    tiny = (
        GROUPED | WINDOWS | dict(num_experts=4, moe_intermediate_size=10, num_experts_per_tok=2, num_shared_experts=2)
    )
    options = GROUPED_OPTIONS | dict(
        num_experts=[3, 11, ABSENT],
        num_shared_experts=[1, 2, ABSENT],
        first_k_dense_replace=[0, 2, ABSENT],
        mlp_layer_types=[["sparse", "dense", "sparse", "dense"], ABSENT, ABSENT],
        num_nextn_predict_layers=[0, 1, ABSENT],
    )
    proofs = [
        "--tp 2 --ep 2 --etp 1",
        "--writer bridge --format torch_dist --ep 2 --set num_nextn_predict_layers=1",
        "--writer bridge --tp 2 --pp 2 --set num_nextn_predict_layers=1",
    ]
    flagship = Flagship(
        "K-EXAONE-236B-A23B",
        dict(
            dtype="bfloat16",
            first_last_k_dense_replace=1,
            head_dim=128,
            hidden_act="silu",
            hidden_size=6144,
            intermediate_size=18432,
            is_moe_layer=[False] + [True] * 47,
            layer_types=RELEASED_PERIOD * 12,
            max_position_embeddings=262144,
            moe_intermediate_size=2048,
            mtp_layer_types=["full_attention"],
            mtp_sliding_windows=[0],
            n_group=1,
            norm_topk_prob=True,
            num_attention_heads=64,
            num_experts=128,
            num_experts_per_tok=8,
            num_hidden_layers=48,
            num_key_value_heads=8,
            num_nextn_predict_layers=1,
            num_shared_experts=1,
            rms_norm_eps=1e-5,
            rope_scaling=None,
            rope_theta=1000000,
            routed_scaling_factor=2.5,
            scoring_func="sigmoid",
            sliding_window=128,
            sliding_window_pattern="LLLG",
            sliding_windows=[128, 128, 128, 0] * 12,
            tie_word_embeddings=False,
            tokenizer_class="GPT2Tokenizer",
            topk_group=1,
            topk_method="noaux_tc",
            vocab_size=153600,
        ),
        billions=237,
        options="--tp 4 --pp 2 --ep 8 --etp 1",
    )

    def trainer_flags(self, config: Config) -> Fields:
        return super().trainer_flags(config) | dict(
            qk_layernorm=True,
            window_size=f"{config.sliding_window - 1},0",
            window_attn_skip_freq=listed(has_windows(config)),
            no_rope_freq=listed(not mark for mark in has_windows(config)),
            num_experts=config.num_experts,
            moe_layer_freq=listed(kind == "sparse" for kind in config.mlp_layer_types),
            moe_ffn_hidden_size=config.moe_intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_score_function="sigmoid",
            moe_router_dtype="fp32",
            moe_router_enable_expert_bias=True,
            moe_router_topk_scaling_factor=config.routed_scaling_factor,
            moe_shared_expert_intermediate_size=config.num_shared_experts * config.moe_intermediate_size,
        )


class Exaone45(QwenVision, PredictingExaone):
    model_type = "exaone4_5"
    tiny = IMAGE_TOKENS | dict(
        text_config=GROUPED | WINDOWS | dict(model_type="exaone4"),
        vision_config=dict(
            depth=2,
            hidden_size=32,
            intermediate_size=22,
            num_heads=4,
            num_key_value_heads=2,
            patch_size=3,
            out_hidden_size=40,
            fullatt_block_indexes=[1],
        ),
    )
    options = {
        "tie_word_embeddings": [True, False, ABSENT],
        "text_config.num_nextn_predict_layers": [0, 1, ABSENT],
        "vision_config.num_key_value_heads": [1, 2, 4],
        "vision_config.patch_size": [3, ABSENT],
    }
    proofs = [
        "--writer bridge --format torch_dist --tp 2",
        "--writer bridge --tp 2 --pp 2 --set tie_word_embeddings=true",
        "--writer bridge --format torch_dist --set text_config.num_nextn_predict_layers=1",
    ]
    flagship = Flagship(
        "EXAONE-4.5-33B",
        dict(
            image_token_id=67,
            video_token_id=68,
            vision_end_token_id=74,
            vision_start_token_id=73,
            vision_token_id=67,
            vocab_size=153600,
            text_config=RELEASED_32B
            | dict(
                model_type="exaone4_5_text",
                max_window_layers=64,
                num_nextn_predict_layers=1,
                reorder_qk_norm=True,
                vocab_size=153600,
            ),
            vision_config=dict(
                model_type="exaone4_5_vision",
                depth=28,
                fullatt_block_indexes=[6, 13, 20, 27],
                hidden_act="silu",
                hidden_size=2048,
                in_channels=3,
                in_chans=3,
                intermediate_size=5120,
                num_heads=32,
                num_key_value_heads=8,
                out_hidden_size=5120,
                patch_size=14,
                spatial_merge_size=2,
                spatial_patch_size=14,
                temporal_patch_size=2,
                tokens_per_second=2,
                window_size=112,
            ),
        ),
        billions=34.4,
        options="--tp 4 --pp 2",
    )

    def imitate_bridge(self, tower: Module) -> None:
        for module in tower.modules():
            if hasattr(module, "variance_epsilon"):
                module.variance_epsilon = 1e-5  # transformers has 1e-6

    def prepare_megatron(self) -> None:
        """Megatron-Bridge keeps the tokens from its text model, whose prediction layer needs them."""
        from megatron.bridge.models.exaone.exaone45.modelling_exaone45.model import Exaone45Model

        forward = Exaone45Model.forward

        def with_tokens(model: Module, **inputs: Tensor) -> Tensor:
            tokens = dict(input_ids=inputs["input_ids"], position_ids=torch.arange(LENGTH)[None])
            with model.language_model.register_forward_pre_hook(lambda _, a, k: (a, k | tokens), with_kwargs=True):
                return forward(model, **inputs)

        Exaone45Model.forward = with_tokens
