"""NVIDIA's Nemotron-4, and its hybrids with Mamba."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .deepseek import ROUTED, sigmoid_router_flags
from .family import ABSENT, GROUPED, GROUPED_OPTIONS, PLAIN, Config, Family, Fields, Flagship, read_tensors

SWITCH = [True, False, ABSENT]
SQUARED_RELU = dict(swiglu=False, squared_relu=True, no_bias_gelu_fusion=True)


class Nemotron(Family):
    model_type = "nemotron"
    has_centred_norms = True
    options = GROUPED_OPTIONS | dict(attention_bias=SWITCH, mlp_bias=SWITCH)
    proofs = [
        "--tp 2",
        "--writer bridge --format torch_dist --set partial_rotary_factor=0.34",
        "--pp 2 --vocab-multiple 1 --format torch_dist --set num_hidden_layers=2",
    ]
    flagship = Flagship(
        "Minitron-4B-Base",
        dict(
            hidden_act="relu2",
            hidden_size=3072,
            initializer_range=0.0134,
            intermediate_size=9216,
            max_position_embeddings=4096,
            num_attention_heads=24,
            num_hidden_layers=32,
            num_key_value_heads=8,
            norm_eps=1e-5,
            rope_theta=10000,
            partial_rotary_factor=0.5,
            tie_word_embeddings=False,
            vocab_size=256000,
        ),
        billions=4.19,
        options="--tp 2 --pp 2",
    )

    def trainer_flags(self, config: Config) -> Fields:
        norms = dict(normalization="LayerNorm", apply_layernorm_1p=True, norm_epsilon=config.norm_eps)
        return super().trainer_flags(config) | SQUARED_RELU | norms | dict(disable_bias_linear=not config.mlp_bias)

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.rotary_percent = config.rope_parameters["partial_rotary_factor"]


class NemotronH(Family):
    model_type = "nemotron_h"
    tiny = {key: value for key, value in (GROUPED | ROUTED).items() if key != "num_hidden_layers"} | dict(
        hybrid_override_pattern="M-*EM-",
        mamba_num_heads=8,
        mamba_head_dim=6,
        n_groups=4,
        ssm_state_size=5,
        chunk_size=8,
        moe_shared_expert_intermediate_size=28,
        moe_shared_expert_overlap=False,
    )
    options = GROUPED_OPTIONS | dict(
        tie_word_embeddings=[False, ABSENT],
        hybrid_override_pattern=["M-*EM-", "MM*E", ABSENT],
        layers_block_type=[
            ["mamba", "attention", "moe"],
            ["linear_attention", "mlp", "full_attention"],
            ABSENT,
            ABSENT,
        ],
        n_groups=[2, ABSENT],
        ssm_state_size=[5, ABSENT],
        conv_kernel=[3, ABSENT],
        use_conv_bias=SWITCH,
        use_bias=SWITCH,
        mlp_bias=SWITCH,
        attention_bias=SWITCH,
        n_routed_experts=[3, ABSENT],
        moe_latent_size=[14, None, ABSENT],
        num_nextn_predict_layers=[0, 1, 2],
        mtp_hybrid_override_pattern=["*E", "-", ABSENT],
    )
    proofs = [
        """--tp 2 --set 'hybrid_override_pattern="M-*M"'""",
        "--tp 2 --ep 2 --etp 1 --set moe_latent_size=14 --set num_nextn_predict_layers=1",
        "--writer bridge --format torch_dist --ep 2 --set moe_latent_size=14 --set num_nextn_predict_layers=1",
        "--pp 2 --vocab-multiple 1 --set num_nextn_predict_layers=1",
    ]
    flagship = Flagship(
        "NVIDIA-Nemotron-3-Super-120B-A12B",
        dict(
            attention_bias=False,
            chunk_size=128,
            conv_kernel=4,
            expand=2,
            head_dim=128,
            hidden_dropout=0.0,
            hidden_size=4096,
            hybrid_override_pattern="MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
            intermediate_size=2688,
            layer_norm_epsilon=1e-5,
            mamba_head_dim=64,
            mamba_hidden_act="silu",
            mamba_num_heads=128,
            mamba_proj_bias=False,
            mamba_ssm_cache_dtype="float32",
            max_position_embeddings=262144,
            mlp_bias=False,
            mlp_hidden_act="relu2",
            moe_intermediate_size=2688,
            moe_latent_size=1024,
            moe_shared_expert_intermediate_size=5376,
            moe_shared_expert_overlap=False,
            mtp_hybrid_override_pattern="*E",
            n_group=1,
            n_groups=8,
            n_routed_experts=512,
            n_shared_experts=1,
            norm_eps=1e-5,
            norm_topk_prob=True,
            num_attention_heads=32,
            num_experts_per_tok=22,
            num_hidden_layers=88,
            num_key_value_heads=2,
            num_logits_to_keep=1,
            num_nextn_predict_layers=1,
            partial_rotary_factor=1.0,
            rescale_prenorm_residual=True,
            residual_in_fp32=False,
            rope_theta=10000,
            routed_scaling_factor=5.0,
            sliding_window=None,
            ssm_state_size=128,
            tie_word_embeddings=False,
            time_step_floor=0.0001,
            time_step_max=0.1,
            time_step_min=0.001,
            topk_group=1,
            use_bias=False,
            use_conv_bias=True,
            use_mamba_kernels=True,
            vocab_size=131072,
        ),
        billions=123.6,
        options="--tp 4 --pp 2 --ep 8 --etp 1",
    )

    def prediction_config(self, config: Config) -> Config:
        """The config of a model whose layers are those of the prediction block."""
        config = copy.deepcopy(config)
        config.layers_block_type = config.mtp_layers_block_type
        return config

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        if not config.num_nextn_predict_layers:
            return {}
        model, width = self.random_model(self.prediction_config(config)), config.hidden_size
        saved = revert_weight_conversion(model, model.state_dict())
        found = {
            name.replace("backbone", "mtp"): tensor.clone() for name, tensor in saved.items() if ".layers." in name
        }
        last = len(config.mtp_layers_block_type) - 1
        shapes = {"0.enorm": [width], "0.hnorm": [width], "0.eh_proj": [width, 2 * width]}
        for name, shape in (shapes | {f"{last}.final_layernorm": [width]}).items():
            found[f"mtp.layers.{name}.weight"] = self.random_tensor(f"{name}.weight", torch.Size(shape))
        return found

    def prediction_states(self, folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
        """From transformers' own layers, fed as DeepSeek's published formula says."""
        config, tensors = self.prediction_config(self.read_config(folder)), read_tensors(folder)
        block = {
            name.removeprefix("mtp."): tensor.float() for name, tensor in tensors.items() if name.startswith("mtp.")
        }
        enorm, hnorm, eh_proj = (block.pop(f"layers.0.{name}.weight") for name in ("enorm", "hnorm", "eh_proj"))
        block["norm_f.weight"] = block.pop(f"layers.{config.num_hidden_layers - 1}.final_layernorm.weight")
        state = {
            name: tensor for name, tensor in tensors.items() if name.startswith(("lm_head", "backbone.embeddings"))
        }
        state |= {f"backbone.{name}": tensor for name, tensor in block.items()}
        kind = self.auto_class()._model_mapping[type(config)]
        model = kind.from_pretrained(None, config=config, state_dict=state, **PLAIN).model

        def norm(x: Tensor, weight: Tensor) -> Tensor:
            return F.rms_norm(x, weight.shape, weight, config.layer_norm_epsilon)

        joined = torch.cat([norm(model.embeddings(tokens[:, 1:]), enorm), norm(hidden[:, :-1], hnorm)], -1)
        return model(inputs_embeds=F.linear(joined, eh_proj), use_cache=False).last_hidden_state

    def trainer_flags(self, config: Config) -> Fields:
        predictions = config.num_nextn_predict_layers
        pattern = config.hybrid_override_pattern + f"/{config.mtp_hybrid_override_pattern}" * predictions
        flags = super().trainer_flags(config) | SQUARED_RELU
        flags |= dict(
            num_layers=None,
            hybrid_layer_pattern=pattern,
            mtp_use_repeated_layer=predictions > 1,
            position_embedding_type="none",
            rotary_base=None,
            norm_epsilon=config.layer_norm_epsilon,
            mamba_num_heads=config.mamba_num_heads,
            mamba_head_dim=config.mamba_head_dim,
            mamba_num_groups=config.n_groups,
            mamba_state_dim=config.ssm_state_size,
        )
        if "E" in pattern:
            flags |= sigmoid_router_flags(config) | dict(
                moe_shared_expert_intermediate_size=config.moe_shared_expert_intermediate_size,
                moe_latent_size=config.moe_latent_size,
            )
        return flags
