"""TII's Falcon-H1."""

from typing import Any

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Family, Flagship

SWITCH = [True, False, ABSENT]


class FalconH1(Family):
    model_type = "falcon_h1"
    tiny = GROUPED | dict(
        num_hidden_layers=2,
        mamba_d_ssm=32,
        mamba_n_heads=8,
        mamba_n_groups=2,
        mamba_d_state=5,
        mamba_chunk_size=8,
        mamba_rms_norm=True,
        mamba_norm_before_gate=False,
        embedding_multiplier=1.7,
        lm_head_multiplier=0.6,
        key_multiplier=0.8,
        attention_in_multiplier=1.1,
        attention_out_multiplier=0.7,
        ssm_in_multiplier=0.9,
        ssm_out_multiplier=1.2,
        ssm_multipliers=[0.5, 1.3, 0.75, 1.4, 0.65],
        mlp_multipliers=[1.5, 0.4],
    )
    options = GROUPED_OPTIONS | dict(
        mamba_d_ssm=[32, None, ABSENT],
        mamba_expand=[3, ABSENT],
        mamba_n_groups=[2, ABSENT],
        mamba_d_state=[5, ABSENT],
        mamba_d_conv=[3, ABSENT],
        mamba_conv_bias=SWITCH,
        mamba_proj_bias=SWITCH,
        mamba_rms_norm=SWITCH,
        projectors_bias=SWITCH,
        attention_bias=SWITCH,
        mlp_bias=SWITCH,
    )
    proofs = [
        "--writer bridge --format torch_dist",
        "--writer bridge --tp 2",
        "--writer bridge --pp 2 --set mamba_rms_norm=false --set mamba_d_conv=3",
    ]
    flagship = Flagship(
        "Falcon-H1-3B-Instruct",
        dict(
            attention_bias=False,
            attention_in_multiplier=1.0,
            attention_out_multiplier=0.15,
            attn_layer_indices=None,
            embedding_multiplier=5.656854249492381,
            head_dim=128,
            hidden_act="silu",
            hidden_size=2560,
            intermediate_size=6144,
            key_multiplier=0.044194173824159216,
            lm_head_multiplier=0.015625,
            mamba_chunk_size=128,
            mamba_conv_bias=True,
            mamba_d_conv=4,
            mamba_d_head=128,
            mamba_d_ssm=4096,
            mamba_d_state=256,
            mamba_expand=2,
            mamba_n_groups=1,
            mamba_n_heads=32,
            mamba_norm_before_gate=False,
            mamba_proj_bias=False,
            mamba_rms_norm=True,
            mamba_use_mlp=True,
            max_position_embeddings=131072,
            mlp_bias=False,
            mlp_expansion_factor=8,
            mlp_multipliers=[0.3535533905932738, 0.078125],
            num_attention_heads=10,
            num_hidden_layers=32,
            num_key_value_heads=2,
            num_logits_to_keep=1,
            projectors_bias=False,
            rms_norm_eps=1e-5,
            rope_scaling=None,
            rope_theta=1e11,
            ssm_in_multiplier=0.5,
            ssm_multipliers=[0.3535533905932738, 0.25, 0.1767766952966369, 0.5, 0.3535533905932738],
            ssm_out_multiplier=0.08838834764831845,
            tie_word_embeddings=False,
            vocab_size=65537,
        ),
        billions=3.15,
        options="--pp 2",
    )

    def prepare_megatron(self) -> None:
        """Megatron-Bridge saves the norms without their tp group, so that every rank would claim to be the first."""
        from megatron.core import parallel_state
        from megatron.core.transformer import utils

        describe = utils.make_sharded_tensors_for_checkpoint

        def with_group(*args: Any, tp_group: Any = None, **kwargs: Any) -> Any:
            return describe(*args, tp_group=tp_group or parallel_state.get_tensor_model_parallel_group(), **kwargs)

        utils.make_sharded_tensors_for_checkpoint = with_group
