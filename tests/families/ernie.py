"""ERNIE 4.5's mixtures."""

import copy
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Config, Family, Fields, Flagship, listed

ALLOWED = "--mapc-set allow_other_routing=true"


def route_by_sigmoid(router: Module, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = hidden @ router.weight.T
    picked = router.moe_statics(logits.sigmoid()).topk(router.top_k).indices
    weights = logits.sigmoid().gather(-1, picked)
    return logits, weights / weights.sum(-1, keepdim=True), picked


class Ernie45Moe(Family):
    model_type = "ernie4_5_moe"
    tiny = GROUPED | dict(moe_num_experts=4, moe_intermediate_size=10, moe_k=2)
    options = GROUPED_OPTIONS | dict(
        use_bias=[True, False, ABSENT],
        moe_num_experts=[3, 11, ABSENT],
        moe_num_shared_experts=[0, 1, ABSENT],
        moe_layer_start_index=[0, 2, ABSENT],
        moe_layer_end_index=[-1, 1, ABSENT],
        moe_layer_interval=[1, 2, ABSENT],
        num_nextn_predict_layers=[0, 1, ABSENT],
    )
    proofs = [
        f"--tp 2 --ep 2 --etp 1 {ALLOWED}",
        f"--writer bridge --format torch_dist --ep 2 {ALLOWED} --set tie_word_embeddings=true",
        f"--tp 2 --pp 2 {ALLOWED} --set num_hidden_layers=4 --set moe_num_shared_experts=0 --set moe_layer_interval=2",
    ]
    flagship = Flagship(
        "ERNIE-4.5-21B-A3B-PT",
        dict(
            architectures=["Ernie4_5_MoeForCausalLM"],
            hidden_size=2560,
            intermediate_size=12288,
            num_hidden_layers=28,
            num_attention_heads=20,
            num_key_value_heads=4,
            vocab_size=103424,
            max_position_embeddings=131072,
            tie_word_embeddings=True,
            use_bias=False,
            rms_norm_eps=1e-5,
            rope_theta=500000,
            moe_num_experts=64,
            moe_num_shared_experts=2,
            moe_intermediate_size=1536,
            moe_k=6,
            moe_layer_start_index=1,
            moe_layer_end_index=27,
            moe_layer_interval=1,
            moe_capacity=[64, 64, 64],
            moe_gate="topk",
            moe_use_aux_free=True,
            num_nextn_predict_layers=1,
        ),
        billions=21.9,
        options="--tp 2 --ep 8 --etp 1 --set allow_other_routing=true --from-set num_nextn_predict_layers=0",
    )

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        if not config.num_mtp_layers:
            return {}
        dense = copy.deepcopy(config)
        dense.num_hidden_layers = dense.moe_layer_start_index = 1
        layer, width = self.random_model(dense).model.layers[0], config.hidden_size
        shapes = {
            "emb_norm.0.weight": [width],
            "hidden_norm.0.weight": [width],
            "linear_proj.0.weight": [width, 2 * width],
        }
        if config.use_bias:
            shapes["linear_proj.0.bias"] = [width]
        found = {f"model.mtp_{name}": self.random_tensor(name, torch.Size(shape)) for name, shape in shapes.items()}
        return found | layer.state_dict(prefix="model.mtp_block.0.")

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        """With Megatron's sigmoid in place of the router's softmax: the one difference that the map declares."""
        router = "transformers.models.ernie4_5_moe.modeling_ernie4_5_moe.Ernie4_5_MoeTopKRouter"
        with mock.patch(f"{router}.forward", route_by_sigmoid):
            return super().reference(folder, inputs)

    def trainer_flags(self, config: Config) -> Fields:
        first, interval = config.moe_layer_start_index, config.moe_layer_interval
        return super().trainer_flags(config) | dict(
            rotary_interleaved=True,
            num_experts=config.moe_num_experts,
            moe_ffn_hidden_size=config.moe_intermediate_size,
            moe_shared_expert_intermediate_size=config.moe_num_shared_experts * config.moe_intermediate_size or None,
            moe_layer_freq=listed(n >= first and (n + 1) % interval == 0 for n in range(config.num_hidden_layers)),
            moe_router_topk=config.moe_k,
            moe_router_score_function="sigmoid",
            moe_router_enable_expert_bias=True,
        )
