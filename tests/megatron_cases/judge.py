"""Judges a checkpoint by transformers' logits and by Megatron-Bridge's export."""

import sys

import torch
import torch.distributed as dist
from models import bridge, load
from options import LENGTH, Options, config_of, family_of, read_tensors
from torch import Tensor
from torch.nn import Module


def require_close(what: str, got: Tensor, want: Tensor) -> None:
    assert got.shape == want.shape, f"{what} have the shape {got.shape}, not {want.shape}"
    error = (got - want).abs().max().item()
    print(f"{what} differ by {error:.1e} (largest {want.abs().max():.1f})", file=sys.stderr)
    assert error < 1e-4, f"{what} differ by {error:.1e}"


def require_same_export(o: Options, chunks: list[Module]) -> None:
    """Logits miss rounding and idle experts, so also have Megatron-Bridge convert back."""
    exported = dict(bridge(o).export_hf_weights(chunks, show_progress=False))
    for name, want in read_tensors(o.hf).items():
        got = exported[name][: len(want)] if want.dim() else exported[name]  # the vocabulary may be padded
        assert torch.equal(got.float(), want.float()), f"{name} differs"
    print("Megatron-Bridge's export is the same", file=sys.stderr)


def check(o: Options) -> None:
    judge(o, load(o))


def judge(o: Options, chunks: list[Module]) -> None:
    family = family_of(o)
    assert family.is_in_bridge or family.runs_on_cpu
    if family.is_in_bridge:
        require_same_export(o, chunks)
    if family.runs_on_cpu:
        require_same_logits(o, chunks)


def require_same_logits(o: Options, chunks: list[Module]) -> None:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

    family = family_of(o)
    torch.manual_seed(0)
    inputs = family.inputs(config_of(o))
    tokens = inputs["input_ids"]
    scattered, predicted = o.tp if chunks[0].config.sequence_parallel else 1, []
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(LENGTH // scattered, len(tokens), chunk.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        predictors = [module for module in chunk.modules() if isinstance(module, MultiTokenPredictionLayer)]
        if predictors:
            predictors[0].final_layernorm.register_forward_hook(lambda _, __, out: predicted.append(out))
        out = chunk.eval()(**family.megatron_inputs(inputs))
        out = out[0] if isinstance(out, tuple) else out
        assert predicted or not predictors, "the prediction layer did not run"
        if not chunk.post_process:
            sending = dist.isend(out.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if not chunks[-1].post_process:
        return sending.wait()
    want = family.reference(o.hf, inputs)
    logits = tensor_parallel.gather_from_tensor_model_parallel_region(out)
    require_close("logits", logits[..., : want.logits.shape[-1]], want.logits)
    for states in predicted[:1]:
        states = tensor_parallel.gather_from_sequence_parallel_region(states) if scattered > 1 else states
        reference = family.prediction_states(o.hf, tokens, want.hidden_states[-1])
        require_close("multi-token states", states[:-1].transpose(0, 1), reference)
