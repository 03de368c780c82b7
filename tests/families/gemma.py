"""Google's Gemma, as Megatron-Bridge's own providers build it."""

from .family import ABSENT, GROUPED, GROUPED_OPTIONS, Family, Flagship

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
