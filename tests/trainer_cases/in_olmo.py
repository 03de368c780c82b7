"""OLMo-core, which builds its model from the experiment config that mapc wrote. See `jobs.py`.

It saves with a config of its own making, in the form that OLMo's training scripts give, and that must compute the same.
"""

import json
from pathlib import Path

import torch
from jobs import Config, run_jobs
from olmo_core.data import TokenizerConfig
from olmo_core.distributed.checkpoint import load_model_and_optim_state, save_model_and_optim_state
from olmo_core.nn.attention import SlidingWindowAttentionConfig
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.rope import YaRNRoPEScalingConfig
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
from torch import Tensor
from torch.nn import Module


def own_config(config: Config, tokenizer: TokenizerConfig) -> TransformerConfig:
    rope, windows = config.rope_parameters.get("full_attention", config.rope_parameters), None
    if config.model_type == "olmo3":
        # OLMo 3 forces the last layer to be full. Without that, the first is forced, to have both cases.
        is_last_full = config.layer_types[-1] == "full_attention"
        windows = SlidingWindowAttentionConfig([config.sliding_window] * 3 + [-1], not is_last_full, is_last_full)
    model = TransformerConfig.llama_like(
        d_model=config.hidden_size,
        vocab_size=tokenizer.padded_vocab_size(),
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None),
        block_name=TransformerBlockType.reordered_norm,
        qk_norm=True,
        layer_norm_eps=config.rms_norm_eps,
        rope_theta=int(rope["rope_theta"]),
        sliding_window=windows,
        feed_forward=FeedForwardConfig(hidden_size=config.intermediate_size, bias=False),
        tie_word_embeddings=config.tie_word_embeddings,
    )
    model.block.sequence_mixer.bias = config.attention_bias
    if rope["rope_type"] != "yarn":
        return model
    yarn = YaRNRoPEScalingConfig(factor=rope["factor"], old_context_len=rope["original_max_position_embeddings"])
    return model.with_rope_scaling(yarn)


def loaded(config: TransformerConfig, step: Path) -> Module:
    model = config.build().eval()
    load_model_and_optim_state(step / "model_and_optim", model)
    return model


def judge(job: Path, config: Config, tokens: Tensor) -> Tensor:
    experiment = json.loads((job / "written/config.json").read_text())
    tokenizer = TokenizerConfig.from_dict(experiment["dataset"]["tokenizer"])
    logits = loaded(TransformerConfig.from_dict(experiment["model"]), job / "written")(tokens)

    own = own_config(config, tokenizer)
    model = loaded(own, job / "written")
    torch.testing.assert_close(model(tokens), logits, rtol=0, atol=0)
    save_model_and_optim_state(job / "saved/model_and_optim", model, torch.optim.AdamW(model.parameters()))
    experiment = dict(model=own.as_config_dict(), dataset=dict(tokenizer=tokenizer.as_config_dict()))
    (job / "saved/config.json").write_text(json.dumps(experiment))
    return logits[..., : tokenizer.vocab_size]


if __name__ == "__main__":
    run_jobs(judge)
