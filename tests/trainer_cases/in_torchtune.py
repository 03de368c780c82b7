"""torchtune, with its own checkpointer. Its sizes are code, so they come from the config. See `jobs.py`."""

from pathlib import Path

from jobs import Config, run_jobs
from torch import Tensor
from torch.nn import Module
from torchtune.models.llama3 import llama3
from torchtune.models.llama3_2 import llama3_2
from torchtune.training import FullModelTorchTuneCheckpointer


def build(config: Config) -> Module:
    rope, tied = config.rope_parameters, config.tie_word_embeddings
    sizes = dict(
        vocab_size=config.vocab_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        embed_dim=config.hidden_size,
        intermediate_dim=config.intermediate_size,
        max_seq_len=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope_base=rope["rope_theta"],
    )
    if config.model_type == "qwen3":
        from torchtune.models.qwen3._component_builders import qwen3

        biases = dict(q_proj_bias=False, k_proj_bias=False, v_proj_bias=False)
        return qwen3(**sizes, **biases, head_dim=config.head_dim, q_norm=True, k_norm=True, tie_word_embeddings=tied)
    if rope["rope_type"] == "llama3":
        return llama3_2(**sizes, scale_factor=rope["factor"], tie_word_embeddings=tied)
    return llama3(**sizes)


def judge(job: Path, config: Config, tokens: Tensor) -> Tensor:
    files = ["model-00001-of-00001.bin"]
    checkpointer = FullModelTorchTuneCheckpointer(str(job / "written"), files, "LLAMA3", str(job / "epochs"))
    model = build(config).eval()
    model.load_state_dict(checkpointer.load_checkpoint()["model"])
    checkpointer.save_checkpoint({"model": model.state_dict()}, epoch=0)
    (job / "epochs/epoch_0").replace(job / "saved")
    return model(tokens)


if __name__ == "__main__":
    run_jobs(judge)
