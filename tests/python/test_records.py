"""Megatron's record, on the files of Megatron-LM, Megatron-Bridge, verl and ms-swift."""

import argparse
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import (
    ROOT,
    answer,
    assert_same,
    cli,
    cli_json,
    copy,
    edit_config,
    logits,
    refused,
    source,
    weights,
    write_files,
)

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


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_yarn_is_carried_or_refused_in_either_spelling(tmp_path, out, spelling):
    yarn = dict(rope_type="yarn", factor=40, mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=4096)
    model = copy(answer(DEEPSEEK), tmp_path / "model")

    def configured(**changes):
        return edit_config(model, **{"rope_parameters": None, spelling: yarn | changes})

    assert cli_json("convert", configured(), "--to", "megatron", "--dry-run")["warnings"] == []
    report = cli_json("convert", configured(warp=2), "--to", "megatron", "--dry-run")
    assert unknown_fields(report) == [[f"{spelling}.warp"]]
    for field, value in dict(attention_factor=2.0, truncate=False, mscale=0).items():
        refused("convert", configured(**{field: value}), "--to", "megatron", "-o", out, mentions=field)


def test_qwen3_vls_record_gives_the_releases_spelling_which_draws_no_warning(tmp_path, out):
    case = "megatron-qwen3vl-bridge"
    folder = copy(source(case), tmp_path / "in")
    for config in folder.rglob("config.json"):
        config.unlink()
    cli("convert", folder, "--to", "hf", "-o", out)
    ours, theirs = (transformers.AutoConfig.from_pretrained(model).text_config for model in (out, answer(case)))
    assert ours.rope_parameters == theirs.rope_parameters
    assert json.loads((out / "config.json").read_text())["text_config"]["rope_scaling"]["mrope_interleaved"]
    assert cli_json("convert", out, "--to", "megatron", "--dry-run")["warnings"] == []


def test_resharding_renews_what_args_derive_from_the_degrees(out):
    options = ["--tp", 1, "--dtype", "float16", "--format", "torch_dist"]
    assert cli_json("convert", source(DEEPSEEK), "--to", "megatron", *options, "-o", out)["warnings"] == []
    args = torch.load(out / "release/common.pt", weights_only=False)["args"]
    assert (args.tensor_parallel_num_weight_shards, args.sequence_parallel) == (1, False)
    assert (args.fp16, args.bf16, args.params_dtype) == (True, False, torch.float16)


@pytest.mark.parametrize(
    ("layout", "cause"), [("Et|t|L", "one m"), ("Et|m|tL", "after every t"), ("Et|x|tmL", "`x` cannot stand there")]
)
def test_a_pipeline_that_megatron_refuses_is_one_error(layout, cause):
    options = ["--pp", 3, "--set", f"pipeline_model_parallel_layout={layout}", "--dry-run"]
    model = answer("megatron-deepseekv3-mtp-pp2")
    [fault] = cli_json("convert", model, "--to", "megatron", *options, status=2)["diagnostics"]
    assert cause in fault["message"]


def test_a_map_from_before_records_keeps_its_own_names(tmp_path, out):
    (tmp_path / "mine.map").write_text(
        "layout hf.mine extends hf.mixtral:\n  let ffn = config.intermediate_size * 1\n"
        "mine -> hf.mine extends megatron.mixtral:\n  let etp = 1\n"
    )
    case, shards = "megatron-mixtral-ep2", tmp_path / "shards"
    cli("apply", tmp_path / "mine.map", answer(case), "--reverse", "--tp", 2, "--ep", 2, "-o", shards)
    (shards / "config.json").unlink()
    cli("apply", tmp_path / "mine.map", shards, "-o", out)
    assert_same(out, answer(case))


def test_a_stale_copy_in_the_prediction_layer_can_be_left_out(tmp_path, out):
    model, head = answer("megatron-deepseekv3-mtp-pp2"), "model.layers.2.shared_head.head.weight"
    kept = tmp_path / "kept"
    cli("convert", model, "--to", "hf", "--set", "prediction_copies=kept", "-o", kept)
    save_file(weights(kept) | {head: weights(kept)[head] + 1}, kept / "model.safetensors")
    refused("convert", kept, "--to", "hf", "-o", out, mentions=[head, "a choice of the map"])
    cli("convert", kept, "--to", "hf", "--from-set", "prediction_copies=dropped", "-o", out)
    assert_same(out, model)


def test_a_fault_in_json_has_a_code_facts_and_a_place(tmp_path):
    folder = with_args(tmp_path, changed(rotary_percent=0.5))
    [fault] = cli_json("convert", folder, "--to", "hf", "--dry-run", status=2)["diagnostics"]
    assert (fault["code"], fault["facts"]) == ("requirement", {"field": "rotary_percent", "found": 0.5})
    [span] = fault["spans"]
    line = (ROOT / "mappings/common/megatron_features.map").read_text().splitlines()[span["line"] - 1]
    assert span["file"].endswith("common/megatron_features.map") and line[span["column"] - 1 :].startswith(
        "rotary_percent"
    )
