"""The examples under torchrun: each trains a step and saves through mapc, to equal the framework's own gather."""

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, logits, tiny_model, torchrun, weights


@pytest.mark.parametrize(
    ("framework", "environment", "family", "ranks", "arguments"),
    [
        ("fsdp2", "main", "llama", 3, []),
        ("deepspeed", "main", "llama", 3, []),
        ("megatron", "main", "llama", 4, []),
        pytest.param("collie", "collie", "llama", 2, [2, 1], marks=pytest.mark.full),
        ("collie", "collie", "llama", 4, [2, 2]),
        ("colossalai", "colossalai", "gpt2", 2, ["shardformer"]),
        ("colossalai", "colossalai", "llama", 2, ["gemini"]),
    ],
)
def test_a_save_equals_the_frameworks_own_gather(tmp_path, out, framework, environment, family, ranks, arguments):
    # With dropout, CPU ranks draw different masks and their copies drift apart, which `finish` refuses.
    steady = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0) if family == "gpt2" else {}
    start = tiny_model(family, tmp_path / "model", vocab_size=102, **steady)
    torchrun(
        ranks,
        ROOT / "tests/interop/run_example.py",
        framework,
        start,
        out,
        *arguments,
        environment=environment,
        cwd=tmp_path,
    )
    saved, before, gathered = weights(out), weights(start), load_file(f"{out}.gathered")
    assert saved.keys() == before.keys() and logits(out).isfinite().all()
    for name, tensor in saved.items():
        assert torch.equal(tensor, gathered[name]), name
        # A few small steps away from the start shows that loading worked, and training.
        assert (tensor.float() - before[name]).abs().max() < 0.06, name
    assert (
        sum(not torch.equal(tensor, before[name].to(tensor.dtype)) for name, tensor in saved.items()) > len(saved) / 2
    )
