"""Qwen's model with an audio encoder."""

from typing import Any

import torch
import transformers
from torch import Tensor

from .family import ABSENT, COMMON, LENGTH, Config, Family, Flagship


class Qwen2Audio(Family):
    model_type = "qwen2_audio"
    tiny = dict(
        audio_token_index=89,
        text_config=COMMON | dict(model_type="qwen2", num_hidden_layers=2, num_key_value_heads=2),
        audio_config=dict(
            model_type="qwen2_audio_encoder",
            d_model=16,
            encoder_layers=2,
            encoder_attention_heads=2,
            encoder_ffn_dim=22,
            num_mel_bins=7,
            max_source_positions=12,
        ),
    )
    options = {
        "text_config.hidden_size": [40, ABSENT],
        "text_config.intermediate_size": [56, ABSENT],
        "text_config.vocab_size": [90, ABSENT],
        "text_config.num_key_value_heads": [2, None],
        "audio_config.d_model": [16, ABSENT],
        "audio_config.encoder_ffn_dim": [22, ABSENT],
        "audio_config.num_mel_bins": [7, ABSENT],
        "audio_config.max_source_positions": [12, ABSENT],
    }
    proofs = ["--writer bridge --format torch_dist --tp 2", "--writer bridge --tp 2 --pp 2"]
    flagship = Flagship(
        "Qwen2-Audio-7B",
        dict(
            audio_token_index=151646,
            vocab_size=156032,
            audio_config=dict(
                model_type="qwen2_audio_encoder",
                activation_function="gelu",
                d_model=1280,
                encoder_attention_heads=20,
                encoder_ffn_dim=5120,
                encoder_layers=32,
                max_source_positions=1500,
                num_mel_bins=128,
                scale_embedding=False,
            ),
            text_config=dict(
                model_type="qwen2",
                intermediate_size=11008,
                max_position_embeddings=8192,
                rms_norm_eps=1e-5,
                rope_theta=10000,
                sliding_window=32768,
                vocab_size=156032,
            ),
        ),
        billions=8.4,
        options="--tp 2 --pp 2",
    )

    def auto_class(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM

    def inputs(self, config: Config) -> dict[str, Tensor]:
        """One sequence that holds a sound. The encoder gives one token for four frames."""
        tokens, frames = (
            torch.randint(config.audio_token_index, (1, LENGTH)),
            2 * config.audio_config.max_source_positions,
        )
        tokens[0, 3 : 3 + frames // 4] = config.audio_token_index
        sound = torch.randn(1, config.audio_config.num_mel_bins, frames)
        return dict(
            input_ids=tokens, input_features=sound, feature_attention_mask=torch.ones(1, frames, dtype=torch.long)
        )
