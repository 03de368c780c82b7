"""Megatron-Core 0.19, its trainer and Megatron-Bridge judge what mapc writes. They run on CPU ranks."""

import json

import mapc
import pytest
import torch
import transformers
from support import ROOT, answer, assert_same, cli, python_of, refused, run

DEEPSEEK = answer("megatron-deepseekv3-tp2-ep2-etp1")
PREDICTING = answer("megatron-deepseekv3-mtp-pp2")
FOLDED = "--tp 2 --ep 2 --etp 1"
GROUPED = "--set moe_grouped_gemm=true"
DIST = "--format torch_dist"


def megatron(script, *arguments):
    return run(python_of("megatron"), ROOT / "tests/megatron_cases" / script, *arguments)


def write(model, out, options):
    words = f"--to megatron --set make_vocab_size_divisible_by=16 {options} --no-sync".split()
    cli("convert", model, *words, "-o", out)
    return out


def piped(layout):
    stages = f"--pp {layout.count('|') + 1}"
    ours = f"{stages} {GROUPED} --set pipeline_model_parallel_layout={layout}"
    return PREDICTING, ours, f"{stages} --layout {layout} --saved-args"


# Each has a model, mapc's options, and those of the judge.
USUAL = [
    (DEEPSEEK, f"{FOLDED} {GROUPED}", f"{FOLDED} --saved-args"),
    (answer("megatron-qwen3vl-bridge"), DIST, "--tp 2 --writer bridge"),
    piped("Ett|mL"),
]
FURTHER = [
    (DEEPSEEK, f"{FOLDED} {GROUPED}", FOLDED),
    (DEEPSEEK, "--tp 2 --ep 2", "--tp 2 --ep 2 --sequential"),
    (DEEPSEEK, f"{DIST} --tp 2", f"{FOLDED} {DIST} --saved-args"),
    (PREDICTING, DIST, "--writer bridge"),
    piped("E|t|tmL"),
    piped("Et|t|mL"),
]


@pytest.mark.parametrize("jobs", [USUAL, pytest.param(FURTHER, marks=pytest.mark.full)], ids=["usual", "further"])
def test_megatron_gives_transformers_logits(tmp_path, jobs):
    lines = [
        f"check {write(model, tmp_path / str(number), options)} {model} {judges}\n"
        for number, (model, options, judges) in enumerate(jobs)
    ]
    (tmp_path / "batch").write_text("".join(lines))
    assert megatron("cases.py", "batch", tmp_path / "batch").stderr.count("logits differ by") >= len(jobs)


@pytest.mark.parametrize("form", [DIST, pytest.param("--format torch", marks=pytest.mark.full)])
def test_the_trainer_and_bridge_accept_the_args(out, form):
    run_options = "add_position_embedding=false tokenizer_type=NullTokenizer data_parallel_random_init=true"
    write(DEEPSEEK, out, f"{FOLDED} {form} " + " ".join(f"--set {option}" for option in run_options.split()))
    megatron("saved_args.py", out, DEEPSEEK, *FOLDED.split(), *form.split(), "--", "--no-position-embedding")


def test_a_live_model_on_a_folded_grid_loads_saves_and_finishes(out):
    assert "logits differ by" in megatron("live.py", out, DEEPSEEK, *FOLDED.split()).stderr
    assert_same(out, DEEPSEEK)


def unclassified(folder, args, fields):
    """Those of `fields` that mapc does not know when they are switched on. One that it refuses, it knows."""
    (folder / "framework_args.json").write_text(json.dumps(args | dict.fromkeys(fields, True)))
    done = cli("convert", folder, "--from", "megatron", "--to", "hf", "--dry-run", "--json", status=None)
    if done.returncode == 0:
        warnings = json.loads(done.stdout)["warnings"]
        return [field for one in warnings if one["code"] == "uncovered_fields" for field in one["facts"]["fields"]]
    assert fields, done.stderr
    if len(fields) == 1:
        return []
    half = len(fields) // 2
    return unclassified(folder, args, fields[:half]) + unclassified(folder, args, fields[half:])


def test_every_field_of_megatron_is_classified(tmp_path):
    megatron("fields.py", tmp_path / "fields.json")
    fields = json.loads((tmp_path / "fields.json").read_text())
    assert len(fields) > 700 and "rotary_percent" in fields
    found = {}
    for case in ("megatron-llama-tp2-pp2", "megatron-qwen3moe-ep2", "megatron-deepseekv3-tp2-ep2-etp1"):
        folder = write(answer(case), tmp_path / case, "--format safetensors")
        args = json.loads((folder / "framework_args.json").read_text())
        assert unclassified(folder, args, []) == []
        found[case] = unclassified(folder, args, [*fields, "an_option_of_a_later_release"])
    assert found == dict.fromkeys(found, ["an_option_of_a_later_release"])


@pytest.mark.parametrize("degrees", [FOLDED, pytest.param("--tp 1 --ep 2 --etp 2", marks=pytest.mark.full)])
def test_the_trainer_resumes_from_what_torchs_own_optimizer_held(tmp_path, out, degrees):
    start, save = DEEPSEEK, tmp_path / "save"
    model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.95), weight_decay=0.1)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    plan = mapc.compile("hf.deepseek_v3", model.config)
    plan.save(model, save, optimizer=optimizer, dtype="bfloat16")
    plan.finish(save)
    write(save, out, f"{degrees} --optimizer --format fully_reshardable --set global_batch_size=12")
    megatron("resume.py", out, start, *degrees.split(), *DIST.split())

    # One is mapc's save of what Megatron held, and the other Megatron's own.
    for folder in (f"{out}.held", f"{out}.own"):
        other, state = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32), {}
        plan.load(other, folder, optimizer=(fresh := torch.optim.AdamW(other.parameters())), state=state)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
        assert fresh.param_groups[0]["betas"] == (0.8, 0.95)
    plan.load(other, f"{out}.held", state=state)
    assert (state["iteration"], state["samples"], state["scheduler"]["num_steps"]) == (2, 24, 24)

    weights_alone = ["convert", f"{out}.buckets", "--to", "hf", "-o", tmp_path / "weights"]
    refused(*weights_alone, "--optimizer", mentions="dp_reshardable")
    cli(*weights_alone)
    assert_same(tmp_path / "weights", save)
