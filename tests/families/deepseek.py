"""DeepSeek's mixtures with latent attention."""

import copy
import json
import shlex
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn import Module
from transformers import conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from .family import (
    ABSENT,
    COMMON,
    COMMON_OPTIONS,
    PLAIN,
    Config,
    Family,
    Fields,
    Flagship,
    listed,
    read_tensors,
    with_changes,
)

ROUTED = dict(
    n_routed_experts=4,
    moe_intermediate_size=10,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=0,
)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=18,
    kv_lora_rank=14,
    qk_nope_head_dim=10,
    qk_rope_head_dim=6,
    v_head_dim=8,
)

# Two equal stages, and a vocabulary that the trainer does not pad, as Megatron-Bridge needs at tp 1.
PIPED = dict(num_hidden_layers=4, vocab_size=96)
YARN = dict(
    type="yarn",
    factor=40,
    original_max_position_embeddings=4096,
    beta_fast=32,
    beta_slow=1,
    mscale=1.0,
    mscale_all_dim=1.0,
)
# As published, but for `quantization_config` and `auto_map`.
V3 = dict(
    architectures=["DeepseekV3ForCausalLM"],
    hidden_size=7168,
    intermediate_size=18432,
    num_hidden_layers=61,
    num_attention_heads=128,
    num_key_value_heads=128,
    vocab_size=129280,
    max_position_embeddings=163840,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rope_theta=10000,
    rope_scaling=YARN,
    first_k_dense_replace=3,
    moe_layer_freq=1,
    n_routed_experts=256,
    n_shared_experts=1,
    moe_intermediate_size=2048,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    ep_size=1,
    aux_loss_alpha=0.001,
    seq_aux=True,
    num_nextn_predict_layers=1,
    attention_bias=False,
    attention_dropout=0.0,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
    initializer_range=0.02,
    pretraining_tp=1,
    bos_token_id=0,
    eos_token_id=1,
    torch_dtype="bfloat16",
    use_cache=True,
)


def setting(**fields: Any) -> str:
    """Changes to the tiny config, as a proof's options."""
    return shlex.join(word for key, value in fields.items() for word in ("--set", f"{key}={json.dumps(value)}"))


class Predicting(Family):
    """Prediction layers numbered on from the last ordinary layer. transformers neither builds nor saves them."""

    widened_on_load = ["gate.weight"]
    prediction_norm = "shared_head.norm"

    def deeper(self, config: Config) -> Config:
        """The config of a model in which the prediction layers are ordinary ones."""
        config = copy.deepcopy(config)
        config.num_hidden_layers += config.num_nextn_predict_layers
        for name in ("mlp_layer_types", "layer_types"):
            if kinds := getattr(config, name, None):
                kinds += kinds[-1:] * config.num_nextn_predict_layers
        return config

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        if not getattr(config, "num_nextn_predict_layers", 0):
            return {}
        model, found = self.random_model(self.deeper(config)), {}
        for layer in range(config.num_hidden_layers, model.config.num_hidden_layers):
            prefix = f"model.layers.{layer}."
            live = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(prefix)}
            found |= {name: tensor.clone() for name, tensor in revert_weight_conversion(model, live).items()}
            found |= self.random_mixer(config, prefix)
        return found

    def random_mixer(self, config: Config, prefix: str) -> dict[str, Tensor]:
        """What a prediction layer has besides its decoder layer."""
        width = config.hidden_size
        shapes = {"enorm": [width], "hnorm": [width], self.prediction_norm: [width], "eh_proj": [width, 2 * width]}
        named = {f"{prefix}{name}.weight": torch.Size(shape) for name, shape in shapes.items()}
        return {name: self.random_tensor(name, shape) for name, shape in named.items()}

    def predictor(self, folder: Path) -> tuple[Module, str]:
        """A base model whose one layer is the first prediction layer's, and the prefix of that layer's names."""
        config = self.read_config(folder)
        last, kind = config.num_hidden_layers, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with mock.patch.object(kind, "_keys_to_ignore_on_load_unexpected", None):
            model = kind.from_pretrained(folder, config=self.deeper(config), **PLAIN).model
        model.layers = model.layers[last : last + 1]
        return model, f"model.layers.{last}."

    def prediction_states(self, folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
        """From transformers' decoder layer and DeepSeek's published formula."""
        (model, prefix), tensors = self.predictor(folder), read_tensors(folder)
        model.norm = torch.nn.Identity()

        def norm(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x, x.shape[-1:], tensors[f"{prefix}{name}.weight"].float(), model.config.rms_norm_eps)

        joined = torch.cat([norm(model.embed_tokens(tokens[:, 1:]), "enorm"), norm(hidden[:, :-1], "hnorm")], -1)
        mixed = F.linear(joined, tensors[f"{prefix}eh_proj.weight"].float())
        return norm(model(inputs_embeds=mixed, use_cache=False).last_hidden_state, self.prediction_norm)


def expert_flags(config: Config) -> Fields:
    is_grouped = (config.n_group or 1) > 1
    return dict(
        num_experts=config.n_routed_experts,
        moe_ffn_hidden_size=config.moe_intermediate_size,
        moe_router_topk=config.num_experts_per_tok,
        moe_router_dtype="fp32",
        moe_router_topk_scaling_factor=config.routed_scaling_factor,
        moe_shared_expert_intermediate_size=config.n_shared_experts * config.moe_intermediate_size,
        moe_router_num_groups=config.n_group if is_grouped else None,
        moe_router_group_topk=config.topk_group if is_grouped else None,
    )


def sigmoid_router_flags(config: Config) -> Fields:
    return expert_flags(config) | dict(moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True)


def layer_flags(config: Config) -> Fields:
    """Which layers have experts, and how many prediction layers follow."""
    if kinds := getattr(config, "mlp_layer_types", None):
        sparse = listed(kind == "sparse" for kind in kinds)
    else:
        sparse = listed(n >= config.first_k_dense_replace for n in range(config.num_hidden_layers))
    sparse = sparse if "0" in sparse else "1"
    return dict(moe_layer_freq=sparse, mtp_num_layers=getattr(config, "num_nextn_predict_layers", 0) or None)


def latent_attention_flags(config: Config) -> Fields:
    rope = config.rope_parameters
    return dict(
        multi_latent_attention=True,
        group_query_attention=False,
        num_query_groups=None,
        kv_channels=None,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_head_dim=config.qk_nope_head_dim,
        qk_pos_emb_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        qk_layernorm=True,
        rope_type="yarn" if rope["rope_type"] == "yarn" else "rope",
        rotary_scaling_factor=rope.get("factor"),
        mscale=rope.get("mscale"),
        mscale_all_dim=rope.get("mscale_all_dim"),
    )


class DeepseekV3(Predicting):
    model_type = "deepseek_v3"
    tiny = COMMON | ROUTED | LATENT | dict(first_k_dense_replace=1, n_shared_experts=2)
    options = COMMON_OPTIONS | dict(
        q_lora_rank=[18, None, ABSENT],
        first_k_dense_replace=[0, 1, ABSENT],
        n_shared_experts=[1, 2, ABSENT],
        attention_bias=[True, False, ABSENT],
        num_nextn_predict_layers=[0, 1],
    )
    proofs = [
        "--tp 2 --ep 2 --etp 1 --set num_nextn_predict_layers=1",
        "--writer bridge --format torch_dist --ep 2",
        f"--pp 2 --format torch_dist {setting(**PIPED, rope_scaling=YARN, num_nextn_predict_layers=1)}",
        "--format torch_dist --tp 2 --ep 2 --etp 1 --set first_k_dense_replace=0 --mapc-set stacked_layers=true",
    ]
    flagship = Flagship("DeepSeek-V3", V3, billions=683, options="--tp 2 --ep 8 --etp 1")

    def trainer_flags(self, config: Config) -> Fields:
        flags = super().trainer_flags(config) | latent_attention_flags(config)
        return flags | sigmoid_router_flags(config) | layer_flags(config)


class DeepseekV2(Family):
    model_type = "deepseek_v2"
    widened_on_load = ["gate.weight"]
    tiny = with_changes(DeepseekV3.tiny, dict(num_nextn_predict_layers=ABSENT))
    options = with_changes(DeepseekV3.options, dict(num_nextn_predict_layers=ABSENT, mlp_bias=[True, False, ABSENT]))
    groups = dict(topk_method="group_limited_greedy", n_routed_experts=8, n_group=4, topk_group=2)
    lite = dict(q_lora_rank=None, rope_scaling=YARN | dict(mscale=0.707, mscale_all_dim=0.707))
    proofs = [
        f"--tp 2 --ep 2 --etp 1 {setting(**groups, num_experts_per_tok=3)}",
        f"--writer bridge --format torch_dist {setting(**lite)}",
        f"--pp 2 --ep 2 {setting(**PIPED, **lite)}",
    ]
    flagship = Flagship(
        "DeepSeek-V2.5",
        with_changes(V3, dict(num_nextn_predict_layers=ABSENT))
        | dict(
            architectures=["DeepseekV2ForCausalLM"],
            hidden_size=5120,
            intermediate_size=12288,
            num_hidden_layers=60,
            vocab_size=102400,
            first_k_dense_replace=1,
            n_routed_experts=160,
            n_shared_experts=2,
            moe_intermediate_size=1536,
            num_experts_per_tok=6,
            topk_group=3,
            norm_topk_prob=False,
            routed_scaling_factor=16.0,
            scoring_func="softmax",
            topk_method="group_limited_greedy",
        ),
        billions=236,
        options="--pp 4 --ep 8 --set allow_other_routing=true",
    )

    def trainer_flags(self, config: Config) -> Fields:
        flags = super().trainer_flags(config) | latent_attention_flags(config) | expert_flags(config)
        return flags | layer_flags(config) | dict(moe_router_pre_softmax=True)


class KimiK2Config(transformers.DeepseekV3Config):
    model_type = "kimi_k2"


class KimiK2ForCausalLM(transformers.DeepseekV3ForCausalLM):
    """Stands in for the releases' remote code, which is DeepSeek-V3's."""

    config_class = KimiK2Config


transformers.AutoConfig.register("kimi_k2", KimiK2Config, exist_ok=True)
transformers.AutoModelForCausalLM.register(KimiK2Config, KimiK2ForCausalLM, exist_ok=True)
conversion_mapping.register_checkpoint_conversion_mapping(
    "kimi_k2", conversion_mapping.get_checkpoint_conversion_mapping("deepseek_v3"), overwrite=True
)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"
    # Megatron-Bridge's class for Kimi takes the kind of router from the config.
    tiny = DeepseekV3.tiny | dict(scoring_func="sigmoid")
    yarn = YARN | dict(factor=32.0, beta_fast=1.0)
    proofs = [
        f"--writer bridge --format torch_dist --ep 2 {setting(rope_scaling=yarn)}",
        f"--tp 2 --pp 2 --ep 2 --etp 1 {setting(num_hidden_layers=4)}",
    ]
    flagship = Flagship(
        "Kimi-K2-Base",
        V3
        | dict(
            num_attention_heads=64,
            num_key_value_heads=64,
            vocab_size=163840,
            max_position_embeddings=131072,
            rope_theta=50000.0,
            rope_scaling=yarn,
            first_k_dense_replace=1,
            n_routed_experts=384,
            n_group=1,
            topk_group=1,
            routed_scaling_factor=2.827,
            num_nextn_predict_layers=0,
        ),
        billions=1026,
        options="--tp 2 --ep 8 --etp 1",
    )
