"""Megatron's record, on the files of Megatron-LM, Megatron-Bridge, verl and ms-swift."""

import argparse
import json
import shutil

import pytest
import torch
from support import ROOT, answer, assert_same, cli, cli_json, copy, edit_config, logits, refused, source, write_files

LLAMA, DEEPSEEK = "megatron-llama-dist", "megatron-deepseekv3-tp2-ep2-etp1"


def with_args(tmp_path, change):
    folder = copy(source(LLAMA), tmp_path / "in")
    path = next(folder.rglob("common.pt"))
    common = torch.load(path, weights_only=False)
    torch.save(common | {"args": change(common["args"])}, path)
    return folder


def changed(**fields):
    return lambda args: argparse.Namespace(**vars(args) | fields)


def unknown_fields(report):
    return [warning["facts"]["fields"] for warning in report["warnings"] if warning["code"] == "uncovered_fields"]


def test_a_field_that_no_line_covers_is_named_on_either_side(tmp_path):
    folder = with_args(tmp_path, changed(logit_cap=30.0, switched_off=False))
    assert unknown_fields(cli_json("convert", folder, "--to", "hf", "--dry-run")) == [["logit_cap"]]
    model = edit_config(copy(answer(LLAMA), tmp_path / "model"), residual_multiplier=0.2)
    assert unknown_fields(cli_json("convert", model, "--to", "megatron", "--dry-run")) == [["residual_multiplier"]]


@pytest.mark.parametrize("field", ["rotary_base", "rotary_percent", "rotary_interleaved"])
def test_a_value_that_cannot_be_read_is_not_absent(tmp_path, out, field):
    refused("convert", with_args(tmp_path, changed(**{field: 1j})), "--to", "hf", "-o", out, mentions=field)


def test_ms_swifts_args_are_not_taken_for_megatrons(tmp_path, out):
    theirs = argparse.Namespace(tuner_type="full", lora_rank=8, tensor_model_parallel_size=2, padded_vocab_size=None)
    folder = with_args(tmp_path, lambda _: theirs)
    shutil.copy(answer(LLAMA) / "config.json", folder)
    report = cli_json("convert", folder, "--to", "hf", "-o", out)
    assert unknown_fields(report) == [] and any("not of the kind" in one["message"] for one in report["warnings"])
    assert_same(out, answer(LLAMA))
    assert torch.equal(logits(out), logits(answer(LLAMA)))


@pytest.mark.parametrize("case", [DEEPSEEK, "megatron-llama-layout", "megatron-qwen3-verl"])
def test_the_record_alone_gives_a_config_with_the_originals_logits(tmp_path, out, case):
    folder = copy(source(case), tmp_path / "in")
    for config in folder.rglob("config.json"):
        config.unlink()
    cli("convert", folder, "--to", "hf", "-o", out)
    ours, theirs = (logits(model, experts_implementation="eager") for model in (out, answer(case)))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("case", "name"),
    [("megatron-qwen3vl-bridge", "run_config.yaml"), ("megatron-qwen3-verl", "transformer_config.json")],
)
def test_a_librarys_record_must_agree_with_the_config(tmp_path, out, case, name):
    folder = copy(source(case), tmp_path / "in")
    shutil.copy(answer(case) / "config.json", folder)
    record = next(folder.rglob(name))
    record.write_text(record.read_text().replace("1.0e-06", "1.0e-03").replace("1e-06", "1e-03"))
    refused("convert", folder, "--to", "hf", "-o", out, mentions=["norm_eps", "0.001"])


def test_a_record_without_a_rotary_base_says_so(tmp_path):
    folder = with_args(tmp_path, changed(rotary_base=None))
    assert "rotary_base" not in cli("convert", folder, "--to", "hf", "--dry-run").stderr
    (folder / "config.json").unlink()
    assert "rotary_base" in cli("convert", folder, "--to", "hf", "--dry-run").stderr


def test_a_run_config_that_describes_no_model_is_said_to_be_unread(tmp_path, out):
    step = copy(source(LLAMA), tmp_path / "in")
    common = next(step.rglob("common.pt"))
    torch.save({"iteration": 1}, common)
    write_files(common.parent, {"run_config.yaml": "model: {}", "tokenizer/tokenizer.json": json.dumps({})})
    assert "run_config.yaml" in cli("convert", step, "--to", "hf", "-o", out).stderr
    assert (out / "tokenizer.json").exists()


def test_a_fault_in_json_has_a_code_facts_and_a_place(tmp_path):
    folder = with_args(tmp_path, changed(rotary_percent=0.5))
    [fault] = cli_json("convert", folder, "--to", "hf", "--dry-run", status=2)["diagnostics"]
    assert (fault["code"], fault["facts"]) == ("requirement", {"field": "rotary_percent", "found": 0.5})
    [span] = fault["spans"]
    line = (ROOT / "mappings/common/megatron.map").read_text().splitlines()[span["line"] - 1]
    assert span["file"].endswith("common/megatron.map") and line[span["column"] - 1 :].startswith("rotary_percent")
