"""A LoRA that was really trained under FSDP2 comes out as the model that the ranks computed."""

import shutil
import sys
from types import SimpleNamespace

import peft
import pytest
from adapters import assert_close, load, outputs
from safetensors.torch import load_file
from support import ROOT, SMOL, assert_same, cli, run, tiny_model, trained


@pytest.fixture(params=["tiny", pytest.param("SmolLM2", marks=pytest.mark.full)])
def training(request, tmp_path):
    base = trained(SMOL) if request.param == "SmolLM2" else tiny_model("llama", tmp_path / "base")
    run(sys.executable, ROOT / "tests/interop/train_lora_in_fsdp.py", base, tmp_path / "run")
    yield SimpleNamespace(base=base, folder=tmp_path / "run")
    # Several float32 copies of a real model are too large to keep.
    shutil.rmtree(tmp_path / "run")


def test_both_kinds_of_save_give_the_merge_and_the_adapter(training):
    base, folder = training.base, training.folder
    wanted = load_file(folder / "logits.safetensors")

    def logits(model):
        return outputs(model, input_ids=wanted["tokens"])

    assert (logits(load(base)) - wanted["logits"]).abs().max() > 0.05
    assert_close(logits(load(folder / "merge")), wanted["logits"])
    assert_close(logits(peft.PeftModel.from_pretrained(load(base), folder / "adapter")), wanted["logits"])

    given = ["--to", "hf", "--base", base, "--no-sync"]
    checkpoint = [folder / "dcp", *given, "--adapter-config", folder / "config/adapter_config.json"]
    cli("convert", *checkpoint, "--lora", "adapter", "-o", folder / "extracted")
    assert_same(*(load_file(folder / name / "adapter_model.safetensors") for name in ("extracted", "adapter")))
    for inputs in (checkpoint, [folder / "adapter", *given]):
        cli("convert", *inputs, "--lora", "merge", "--dtype", "float32", "-o", folder / "merged")
        assert_close(logits(load(folder / "merged")), wanted["logits"])
        shutil.rmtree(folder / "merged")
