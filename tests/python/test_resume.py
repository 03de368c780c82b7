"""Real frameworks train three steps and save. Resumed anywhere, they give the next three losses."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, python_of, run, tiny_model, weights

# What differing orders of summation come to, in a loss of about 4.
ROUNDING = 2e-5


def fsdp(ranks, **more):
    return dict(framework="fsdp", ranks=ranks, **more)


def zero(stage, ranks, options=None, **more):
    return dict(framework="deepspeed", ranks=ranks, zero={"stage": stage} | (options or {}), **more)


def megatron(ranks, **more):
    return dict(framework="megatron", ranks=ranks, **more)


def losses_of(folder, family="llama", changes=None, **runs):
    """No run may warn, unless it says what of."""
    # Megatron would pad a smaller vocabulary, and count the padding in its softmax.
    tiny_model(family, folder / "start", vocab_size=256, **changes or {})
    described = [json.dumps(dict(name=name, **each)) for name, each in runs.items()]
    run(python_of("main"), ROOT / "tests/interop/resume.py", folder, *described, cwd=folder)
    results = {name: json.loads((folder / f"{name}.json").read_text()) for name in runs}
    for name, result in results.items():
        assert [runs[name].get("warns", "\0") in text for text in result["warnings"]] == [True] * (
            "warns" in runs[name]
        )
    return {name: result["losses"] for name, result in results.items()}


def assert_resumed(losses, within=ROUNDING):
    unbroken, control = losses.pop("unbroken"), losses.pop("control", None)
    assert losses == {name: pytest.approx(unbroken, abs=within, rel=0) for name in losses}
    assert control is None or abs(control[-1] - unbroken[-1]) > 100 * ROUNDING


def test_fsdp2_resumes_on_more_ranks(tmp_path):
    runs = dict(unbroken=fsdp(2), more=fsdp(3), control=fsdp(2, weights_only=True))
    assert_resumed(losses_of(tmp_path, changes=dict(tie_word_embeddings=True), **runs))
    assert not (tmp_path / "save/optimizer-masters.safetensors").exists()


def test_megatron_resumes_on_stages_and_in_fsdp2(tmp_path):
    runs = dict(stages=megatron(2, pp=2), undivided=megatron(2, distributed=False), in_fsdp=fsdp(3))
    assert_resumed(losses_of(tmp_path, unbroken=megatron(4, tp=2), **runs))


def test_zero3_resumes_in_megatron_and_in_zero2_from_a_save_that_is_not_finished(tmp_path):
    unbroken = zero(3, 3, {"sub_group_size": 5000}, finish=False)
    runs = dict(in_megatron=megatron(2, tp=2), in_zero2=zero(2, 2, {"round_robin_gradients": True}))
    assert_resumed(losses_of(tmp_path, unbroken=unbroken, **runs))


def test_experts_resume_on_other_ranks_and_fused_in_transformers(tmp_path):
    runs = dict(unbroken=megatron(2, ep=2), on_one=megatron(1), in_fsdp=fsdp(2))
    assert_resumed(losses_of(tmp_path, "mixtral", dict(num_local_experts=4, num_hidden_layers=2), **runs))


@pytest.mark.parametrize(
    "trainer",
    [
        zero(3, 2, bf16=True),
        megatron(2, bf16=True),
        pytest.param(zero(1, 3, bf16=True), marks=pytest.mark.full),
        pytest.param(zero(0, 2, bf16=True), marks=pytest.mark.full),
        pytest.param(megatron(2, tp=2, bf16=True, distributed=False), marks=pytest.mark.full),
    ],
)
def test_a_run_in_16_bits_resumes_exactly_from_its_master_weights(tmp_path, trainer):
    assert_resumed(losses_of(tmp_path, unbroken=trainer, again=trainer), within=0)
    model, masters = weights(tmp_path / "save"), load_file(tmp_path / "save/optimizer-masters.safetensors")
    assert masters.keys() == model.keys()
    for name, master in masters.items():
        assert torch.equal(master.bfloat16(), model[name]) and not torch.equal(master, model[name].float()), name


def test_deepspeed_resumes_by_itself_from_a_megatron_run(tmp_path):
    convert = dict(to="hf", format="universal")
    # With two groups, stage 2 would pass over the weights of the second if the file had only one.
    runs = {f"stage{stage}": zero(stage, 5 - stage, universal=True, convert=convert) for stage in (2, 3)}
    assert_resumed(losses_of(tmp_path, unbroken=megatron(2, tp=2), **runs))


def test_megatron_resumes_by_itself_from_a_zero3_run(tmp_path):
    convert = dict(to="megatron", format="fully_reshardable", set=dict(global_batch_size=6, lr=0.01))
    assert_resumed(losses_of(tmp_path, unbroken=zero(3, 2), resumed=megatron(4, tp=2, convert=convert)))
