"""Judges a checkpoint by transformers' logits and by Megatron-Bridge's export."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from models import bridge, load
from originals import LENGTH, Config, Options, auto_class, read_tensors
from torch import Tensor
from torch.nn import Module

PLAIN = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")


def sample(config: Config) -> dict[str, Tensor]:
    """Two sequences of tokens, or for a vision model one that holds an image of 4 by 6 patches."""
    torch.manual_seed(0)
    if not hasattr(config, "vision_config"):
        return dict(input_ids=torch.randint(config.vocab_size, (2, LENGTH)))
    tokens, vision = torch.randint(config.image_token_id, (1, LENGTH)), config.vision_config
    tokens[0, 3:11] = torch.tensor(
        [config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id]
    )
    pixels = torch.randn(24, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
    return dict(input_ids=tokens, pixel_values=pixels, image_grid_thw=torch.tensor([[1, 4, 6]]))


def next_token_states(folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
    """The multi-token layer's output, from transformers' decoder layer and DeepSeek's published formula."""
    config, tensors = transformers.AutoConfig.from_pretrained(folder), read_tensors(folder)
    last = config.num_hidden_layers
    config.num_hidden_layers += 1
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with mock.patch.object(kind, "_keys_to_ignore_on_load_unexpected", None):
        model = kind.from_pretrained(folder, config=config, **PLAIN).model

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], tensors[f"model.layers.{last}.{name}.weight"].float(), config.rms_norm_eps)

    joined = torch.cat([norm(model.embed_tokens(tokens[:, 1:]), "enorm"), norm(hidden[:, :-1], "hnorm")], -1)
    model.layers, model.norm = model.layers[last:], torch.nn.Identity()
    mixed = F.linear(joined, tensors[f"model.layers.{last}.eh_proj.weight"].float())
    return norm(model(inputs_embeds=mixed, use_cache=False).last_hidden_state, "shared_head.norm")


def require_close(what: str, got: Tensor, want: Tensor) -> None:
    error = (got - want).abs().max().item()
    print(f"rank {dist.get_rank()}: {what} differ by {error:.1e} (largest {want.abs().max():.1f})", file=sys.stderr)
    assert error < 1e-4, f"{what} differ by {error:.1e}"


def require_same_export(o: Options, chunks: list[Module]) -> None:
    """Logits miss rounding and idle experts, so also have Megatron-Bridge convert back."""
    exported = dict(bridge(o).export_hf_weights(chunks, show_progress=False))
    for name, want in read_tensors(o.hf).items():
        assert torch.equal(exported[name][: len(want)].float(), want.float()), f"{name} differs"


def check(o: Options) -> None:
    config = transformers.AutoConfig.from_pretrained(o.hf)
    judge(o, config, load(o, config))


def judge(o: Options, config: Config, chunks: list[Module]) -> None:
    from megatron.core import parallel_state, tensor_parallel

    inputs = sample(config)
    if config.model_type != "qwen2_moe":
        require_same_export(o, chunks)
    tokens, mask = inputs["input_ids"], torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    where = dict(position_ids=torch.arange(LENGTH).expand_as(tokens), attention_mask=mask)
    scattered, predicted = o.tp if chunks[0].config.sequence_parallel else 1, []
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(LENGTH // scattered, len(tokens), chunk.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        if getattr(chunk, "mtp_process", False):
            chunk.mtp.layers[0].final_layernorm.register_forward_hook(lambda _, __, out: predicted.append(out))
        out = chunk.eval()(**inputs, **({} if "pixel_values" in inputs else where))
        if not chunk.post_process:
            sending = dist.isend(out.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if not chunks[-1].post_process:
        return sending.wait()
    original = auto_class(config).from_pretrained(o.hf, **PLAIN)
    if "pixel_values" in inputs:
        inputs["mm_token_type_ids"] = (tokens == config.image_token_id).int()
        for merger in [original.model.visual.merger, *original.model.visual.deepstack_merger_list]:
            merger.act_fn = torch.nn.GELU("tanh")  # Megatron-Bridge approximates here; transformers does not
    want = original(**inputs, use_cache=False, output_hidden_states=True)
    logits = tensor_parallel.gather_from_tensor_model_parallel_region(out[0] if isinstance(out, tuple) else out)
    require_close("logits", logits[..., : want.logits.shape[-1]], want.logits)
    for states in predicted:
        states = tensor_parallel.gather_from_sequence_parallel_region(states) if scattered > 1 else states
        reference = next_token_states(o.hf, tokens, want.hidden_states[-1])
        require_close("multi-token states", states[:-1].transpose(0, 1), reference)
