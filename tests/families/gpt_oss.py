"""OpenAI's gpt-oss."""

from typing import Any

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Config, Family, Fields, Flagship, listed

IRREGULAR = (
    """--set 'layer_types=["full_attention","sliding_attention"]' --set 'rope_parameters={"rope_type":"default"}'"""
)


class GptOss(Family):
    model_type = "gpt_oss"
    # down_proj is square, as in the releases, so only values show a missing transpose. The low limit clamps often.
    tiny = GROUPED | dict(
        num_hidden_layers=2,
        intermediate_size=40,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=7,
        swiglu_limit=1.5,
        max_position_embeddings=131072,
    )
    options = GROUPED_OPTIONS | dict(
        intermediate_size=[14, 40], num_local_experts=[3, 11, ABSENT], attention_bias=[True, False, ABSENT]
    )
    proofs = [
        "--tp 2 --ep 2 --etp 1",
        "--writer bridge --format torch_dist --ep 2 --set intermediate_size=14",
        f"--pp 2 --vocab-multiple 1 --sequential {IRREGULAR}",
    ]
    # The release has a quantization_config besides, for its MXFP4 experts.
    flagship = Flagship(
        "gpt-oss-120b",
        dict(
            attention_bias=True,
            experts_per_token=4,
            head_dim=64,
            hidden_act="silu",
            hidden_size=2880,
            initial_context_length=4096,
            intermediate_size=2880,
            layer_types=["sliding_attention", "full_attention"] * 18,
            max_position_embeddings=131072,
            num_attention_heads=64,
            num_experts_per_tok=4,
            num_hidden_layers=36,
            num_key_value_heads=8,
            num_local_experts=128,
            rms_norm_eps=1e-5,
            rope_scaling=dict(
                rope_type="yarn",
                factor=32.0,
                beta_fast=32.0,
                beta_slow=1.0,
                original_max_position_embeddings=4096,
                truncate=False,
            ),
            rope_theta=150000,
            router_aux_loss_coef=0.9,
            sliding_window=128,
            swiglu_limit=7.0,
            tie_word_embeddings=False,
            vocab_size=201088,
        ),
        billions=117,
        options="--tp 2 --pp 4 --ep 16",
    )

    def trainer_flags(self, config: Config) -> Fields:
        flags = super().trainer_flags(config) | dict(
            num_experts=config.num_local_experts,
            moe_router_topk=config.num_experts_per_tok,
            disable_bias_linear=False,
            no_bias_dropout_fusion=True,
            no_bias_gelu_fusion=True,  # in ungrouped experts, the fused kernel clamps before it adds the bias
            swiglu=False,
            quick_geglu=True,
            glu_linear_offset=1.0,
            activation_func_clamp_value=config.swiglu_limit,
            softmax_type="learnable",
            window_size=f"{config.sliding_window - 1},0",
            window_attn_skip_freq=listed(kind == "sliding_attention" for kind in config.layer_types),
        )
        rope = config.rope_parameters
        if rope["rope_type"] != "yarn":
            return flags
        return flags | dict(
            position_embedding_type="yarn",
            rotary_scaling_factor=rope["factor"],
            yarn_beta_fast=rope["beta_fast"],
            yarn_beta_slow=rope["beta_slow"],
            yarn_original_max_position_embeddings=rope["original_max_position_embeddings"],
            no_yarn_correction_range_round_to_int=not rope["truncate"],
        )

    def adjust_provider(self, provider: Any, config: Config) -> None:
        provider.activation_func_clamp_value = config.swiglu_limit
