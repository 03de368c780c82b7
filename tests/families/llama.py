"""Llama, and the families that differ little from it."""

from .family import ABSENT, COMMON_OPTIONS, GROUPED, GROUPED_OPTIONS, Config, Family, Fields, Flagship

BIAS = dict(attention_bias=[True, False, ABSENT])


class Llama(Family):
    model_type = "llama"
    options = GROUPED_OPTIONS | BIAS | dict(mlp_bias=[True, False, ABSENT], num_key_value_heads=[1, 2, 4, ABSENT])


class Mistral(Family):
    model_type = "mistral"


class Mixtral(Family):
    model_type = "mixtral"
    options = GROUPED_OPTIONS | dict(num_local_experts=[3, 11, ABSENT])


class Qwen2(Family):
    model_type = "qwen2"


class Qwen3(Family):
    model_type = "qwen3"
    options = GROUPED_OPTIONS | BIAS

    def trainer_flags(self, config: Config) -> Fields:
        return super().trainer_flags(config) | dict(qk_layernorm=True)


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    tiny = GROUPED | dict(num_experts=4, moe_intermediate_size=10, num_experts_per_tok=2, norm_topk_prob=True)
    options = Qwen3.options | dict(num_experts=[3, 11], decoder_sparse_step=[1, 2, ABSENT], mlp_only_layers=[[], [1]])
    proofs = ["--tp 2 --ep 2 --etp 1", "--writer bridge --format torch_dist --ep 2"]
    flagship = Flagship(
        "Qwen3-235B-A22B",
        dict(
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=94,
            num_attention_heads=64,
            num_key_value_heads=4,
            head_dim=128,
            vocab_size=151936,
            max_position_embeddings=40960,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=1536,
            norm_topk_prob=True,
            rope_theta=1e6,
        ),
        billions=235,
        options="--tp 4 --pp 2 --ep 8 --etp 1",
    )

    def trainer_flags(self, config: Config) -> Fields:
        return super().trainer_flags(config) | dict(
            num_experts=config.num_experts,
            moe_ffn_hidden_size=config.moe_intermediate_size,
            moe_router_topk=config.num_experts_per_tok,
            moe_router_pre_softmax=not config.norm_topk_prob,
        )


class Gpt2(Family):
    model_type = "gpt2"
    tiny = dict(n_embd=40, n_layer=2, n_head=4, vocab_size=90, n_positions=17)
    options = COMMON_OPTIONS | dict(n_inner=[56, None, ABSENT])


class Bloom(Family):
    model_type = "bloom"
    tiny = dict(hidden_size=40, n_layer=2, n_head=4, vocab_size=90)
    options = COMMON_OPTIONS


class Opt(Family):
    model_type = "opt"
    tiny = dict(
        hidden_size=40,
        ffn_dim=56,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=90,
        max_position_embeddings=17,
    )
    options = COMMON_OPTIONS | dict(
        word_embed_proj_dim=[24, 40, ABSENT],
        do_layer_norm_before=[True, False, ABSENT],
        enable_bias=[True, False, ABSENT],
        layer_norm_elementwise_affine=[True, False, ABSENT],
    )
