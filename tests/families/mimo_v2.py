"""Xiaomi's MiMo-V2."""

import copy
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from torch.nn import Module

from .deepseek import ROUTED, Predicting, setting
from .family import ABSENT, GROUPED, GROUPED_OPTIONS, PLAIN, Config, Fields, Flagship, read_tensors

FULL, WINDOWED = "full_attention", "sliding_attention"
# From the names in a decoder layer to those in a released prediction layer.
RENAMED = {
    "self_attn.sinks": "self_attn.attention_sink_bias",
    "post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
}


def rope(theta: float) -> Fields:
    return dict(rope_type="default", rope_theta=theta, partial_rotary_factor=0.5)


class MiMoV2Flash(Predicting):
    model_type = "mimo_v2_flash"
    prediction_norm = "final_layernorm"
    widened_on_load = ["mlp.gate.weight"]
    for_transformers = dict(v_head_dim=8, sliding_window=7, rope_parameters={FULL: rope(900.0), WINDOWED: rope(50.0)})
    tiny = GROUPED | ROUTED | for_transformers
    options = GROUPED_OPTIONS | dict(
        num_key_value_heads=[1, 2],
        v_head_dim=[8, ABSENT],
        attention_bias=[True, False, ABSENT],
        layer_types=[[WINDOWED, FULL, WINDOWED], None, ABSENT],
        mlp_layer_types=[["sparse", "dense", "sparse"], None, ABSENT],
        num_nextn_predict_layers=[0, 1, 3],
    )
    # Megatron-Bridge reads only the releases' spelling.
    released = dict(
        rope_theta=900.0,
        swa_rope_theta=50.0,
        sliding_window_size=6,
        swa_num_key_value_heads=4,
        layernorm_epsilon=1e-5,
        scoring_func="sigmoid",
    )
    short = released | dict(hybrid_layer_pattern=[0, 1, 1], moe_layer_freq=[0, 1, 1])
    piped = released | dict(hybrid_layer_pattern=[0, 1, 1, 1], moe_layer_freq=[0, 1, 1, 1], num_hidden_layers=4)
    proofs = [
        f"--writer bridge --format torch_dist --ep 2 {setting(**short, num_nextn_predict_layers=2)}",
        f"--writer bridge --tp 2 --ep 2 --etp 1 {setting(**short)}",
        f"--writer bridge --pp 2 {setting(**piped, num_nextn_predict_layers=1)}",
    ]
    flagship = Flagship(
        "MiMo-V2-Flash",
        dict(
            architectures=["MiMoV2FlashForCausalLM"],
            hidden_size=4096,
            intermediate_size=16384,
            num_hidden_layers=48,
            num_attention_heads=64,
            num_key_value_heads=4,
            head_dim=192,
            v_head_dim=128,
            vocab_size=152576,
            max_position_embeddings=262144,
            layernorm_epsilon=1e-5,
            attention_value_scale=0.707,
            hybrid_layer_pattern=[int(n > 0 and n % 6 != 5) for n in range(48)],
            sliding_window=128,
            sliding_window_size=128,
            attention_chunk_size=128,
            swa_num_attention_heads=64,
            swa_num_key_value_heads=8,
            swa_head_dim=192,
            swa_v_head_dim=128,
            add_swa_attention_sink_bias=True,
            add_full_attention_sink_bias=False,
            partial_rotary_factor=0.334,
            rope_theta=5000000,
            swa_rope_theta=10000,
            moe_layer_freq=[0] + [1] * 47,
            n_routed_experts=256,
            n_shared_experts=None,
            moe_intermediate_size=2048,
            num_experts_per_tok=8,
            n_group=1,
            topk_group=1,
            norm_topk_prob=True,
            scoring_func="sigmoid",
            topk_method="noaux_tc",
            routed_scaling_factor=None,
        ),
        billions=310,
        options="--tp 2 --pp 2 --ep 8 --etp 1",
    )

    def one_layer(self, config: Config) -> Config:
        """The config of a model whose only layer is like a prediction layer's."""
        config = copy.deepcopy(config)
        config.num_hidden_layers, config.layer_types, config.mlp_layer_types = 1, [WINDOWED], ["dense"]
        return config

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        found = {}
        # The release has three, and its config does not say so.
        for number in range(getattr(config, "num_nextn_predict_layers", 3)):
            prefix, layer = f"model.mtp.layers.{number}.", self.random_model(self.one_layer(config)).model.layers[0]
            found |= {prefix + RENAMED.get(name, name): tensor for name, tensor in layer.state_dict().items()}
            found |= self.random_mixer(config, prefix)
        return found

    def predictor(self, folder: Path) -> tuple[Module, str]:
        tensors, prefix = read_tensors(folder), "model.mtp.layers.0."
        model = transformers.AutoModel.from_config(self.one_layer(self.read_config(folder)), **PLAIN).eval()
        model.embed_tokens.load_state_dict({"weight": tensors["model.embed_tokens.weight"]})
        [layer] = model.layers
        layer.load_state_dict({name: tensors[prefix + RENAMED.get(name, name)] for name in layer.state_dict()})
        return model, prefix

    def adjust_provider(self, provider: Any, config: Config) -> None:
        """Megatron-Bridge's window is one token shorter than transformers'."""
        provider.window_size = config.sliding_window
        provider.rotary_percent = config.rope_parameters[FULL]["partial_rotary_factor"]
        provider.sequence_parallel = provider.tensor_model_parallel_size > 1
