"""Dequantising, quantising, merging and averaging give the same bytes however and wherever they run."""

import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from adapters import adapted, edit_adapter, saved
from schemes import (
    changed,
    dense_model,
    dequantise,
    llama,
    quantise,
    quantised_model,
    rank_tensors,
    with_nan_code,
)
from support import MAPC, answer, assert_same, cli, cli_json, contents, copy, run, source, weights
from test_average import mean, other_step
from test_cuda import FAKE
from test_s3 import bucket, moto_port  # noqa: F401
from test_workers import workers

JOBS = ["dequantise", "dequantise int4", "quantise", "quantise int4", "merge", "merge dora", "average"]
SHARDS = ["--max-shard-size", "600kB"]
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The MLP's matrices do not fit in the smallest budget, and each head is one block."""
    folder = tmp_path_factory.mktemp("inputs")
    dense = llama(folder / "dense", hidden_size=256, intermediate_size=1280, num_attention_heads=2)
    return SimpleNamespace(
        dense=dense,
        later=other_step(dense, folder / "later", 1),
        fp8=quantised_model(dense, folder / "fp8", "fp8", 128),
        int4=quantised_model(dense, folder / "int4", "int4", 128),
        lora=saved(adapted(dense, target_modules="all-linear"), folder / "lora"),
        dora=saved(adapted(dense, target_modules="all-linear", use_dora=True), folder / "dora"),
    )


def command(name, inputs):
    return {
        "dequantise": ["convert", inputs.fp8, "--dequantize"],
        "dequantise int4": ["convert", inputs.int4, "--dequantize"],
        "quantise": ["convert", inputs.dense, "--quantize", "fp8"],
        "quantise int4": ["convert", inputs.dense, "--quantize", "int4"],
        "merge": ["convert", inputs.lora, "--lora", "merge", "--base", inputs.dense],
        "merge dora": ["convert", inputs.dora, "--lora", "merge", "--base", inputs.dense],
        "average": ["average", inputs.dense, inputs.later, "--weights", "0.3,0.7"],
    }[name]


@pytest.fixture(scope="module", params=JOBS)
def job(request, inputs, tmp_path_factory):
    """A job, and what it writes when it is run in the plainest way."""
    start, plain = command(request.param, inputs), tmp_path_factory.mktemp("plain") / "out"
    words = [*start, "--to", "hf", *SHARDS]
    report = cli_json(*words, "-o", plain)
    return SimpleNamespace(name=request.param, start=start, words=words, plain=plain, report=report)


def assert_same_files(got, wanted):
    got, wanted = (side if isinstance(side, dict) else contents(side) for side in (got, wanted))
    assert sorted(got) == sorted(wanted)
    assert [name for name in wanted if got[name] != wanted[name]] == []


def test_the_plain_run_is_right(job, inputs):
    if job.name.startswith("merge"):
        exact = adapted(inputs.dense, target_modules="all-linear", use_dora="dora" in job.name).merge_and_unload()
        got = {name: tensor.float() for name, tensor in weights(job.plain).items()}
        torch.testing.assert_close(got, dict(exact.state_dict()), rtol=2**-7, atol=1e-6)
    elif job.name == "average":
        assert_same(job.plain, mean([inputs.dense, inputs.later], [0.3, 0.7]))
    else:
        stored = weights(inputs.int4 if "int4" in job.name else inputs.fp8)
        assert_same(job.plain, dequantise(stored, 128) if job.name.startswith("dequantise") else stored)


@pytest.mark.parametrize("threads", [1, 3])
def test_in_little_memory(job, out, threads):
    cli(*job.words, "--memory", "1MiB", "--threads", threads, "-o", out)
    assert_same_files(out, job.plain)


def test_on_the_gpu_runtime(job, out):
    run(FAKE, MAPC, *job.words, "--device", "cuda", "-o", out)
    assert_same_files(out, job.plain)


@pytest.mark.full
def test_on_the_gpu_runtime_in_little_memory(job, out):
    run(FAKE, MAPC, *job.words, "--device", "cuda", "--memory", "1MiB", "--threads", 3, "-o", out)
    assert_same_files(out, job.plain)


def test_among_workers(job, out):
    results = workers([*job.words, "--threads", 1, "--distributed", "-o", out], 3)
    assert [status for _, status in results] == [0] * 3, results
    assert_same_files(out, job.plain)
    if job.name.startswith("quantise"):
        assert job.report["largest_error"]["tensor"] in results[0][0]


def test_from_and_to_s3(job, bucket):  # noqa: F811
    words = [bucket.upload(word, word.name) if isinstance(word, Path) else word for word in job.words]
    cli(*words, "-o", bucket.url("out"))
    assert_same_files(bucket.contents("out"), job.plain)


def kill(words, out, fault):
    """Leaves two finished files behind."""
    environment = fault(at=3, call="rename", signal=signal.SIGKILL)
    cli(*words, "--threads", 1, "-o", out, env=environment, status=-signal.SIGKILL)
    assert not out.exists()


def test_after_a_kill(job, out, fault):
    kill(job.words, out, fault)
    report = cli_json(*job.words, "-o", out)
    assert report["files_reused"] > 0
    assert_same_files(out, job.plain)
    if job.name.startswith("quantise"):
        assert report["largest_error"] == pytest.approx(job.report["largest_error"])


def assert_starts_afresh(words, out):
    assert cli_json(*words, "-o", out)["files_reused"] == 0
    cli(*words, "-o", out.with_name("fresh"))
    assert_same_files(out, out.with_name("fresh"))


def test_other_weights_reuse_nothing(inputs, out, fault):
    words = ["average", inputs.dense, inputs.later, *SHARDS, "--weights"]
    kill([*words, "0.3,0.7"], out, fault)
    assert_starts_afresh([*words, "0.7,0.3"], out)


def test_another_alpha_reuses_nothing(inputs, tmp_path, out, fault):
    adapter = copy(inputs.lora, tmp_path / "adapter")
    words = ["convert", adapter, "--to", "hf", "--lora", "merge", "--base", inputs.dense, *SHARDS]
    kill(words, out, fault)
    edit_adapter(adapter, lora_alpha=6)
    assert_starts_afresh(words, out)


def test_to_megatron_in_one_command_as_in_two(job, tmp_path, out):
    target = ["--to", "megatron", "--tp", 2]
    cli(*job.start, *target, "-o", out)
    cli("convert", job.plain, *target, "-o", tmp_path / "wanted")
    for got, wanted in zip(rank_tensors(out), rank_tensors(tmp_path / "wanted"), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.parametrize("name", ["merge", "average"])
def test_quantising_in_the_same_command(inputs, tmp_path, out, name, scheme):
    words = [*command(name, inputs), "--to", "hf"]
    cli(*words, "-o", tmp_path / "dense")
    cli(*words, "--quantize", scheme, "-o", out)
    assert_same(out, quantise(weights(tmp_path / "dense"), scheme, 128))


def test_quantising_from_megatron(inputs, tmp_path, out):
    cli("convert", inputs.dense, "--to", "megatron", "--tp", 2, "-o", tmp_path / "run")
    cli("convert", tmp_path / "run", "--to", "hf", "--quantize-like", inputs.fp8, "-o", out)
    assert_same(out, inputs.fp8)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_diff_compares_the_values_that_codes_stand_for(inputs, tmp_path, scheme):
    quantised, original = getattr(inputs, scheme), weights(inputs.dense)
    own = dense_model(quantised, tmp_path / "own", 128)
    cli("diff", quantised, own)
    cli("diff", own, quantised)
    error = max((tensor.float() - original[name].float()).abs().max().item() for name, tensor in weights(own).items())
    cli("diff", quantised, inputs.dense, "--atol", 1.1 * error)
    cli("diff", quantised, inputs.dense, "--atol", 0.5 * error, status=1)


@pytest.mark.parametrize(
    "case", ["dequant-gptq-actorder-llama", "dequant-mxfp4-gptoss", "dequant-bnb-nf4-nested-qwen3"]
)
def test_diff_and_check_know_formats_with_other_names_and_shapes(case):
    cli("diff", source(case), answer(case))
    cli("check", source(case))


@pytest.mark.parametrize("fault_in", ["weight", "weight_scale_inv"])
def test_check_finds_a_nan_code_and_a_missing_scale(inputs, tmp_path, fault_in):
    cli("check", inputs.fp8)
    tensor = with_nan_code(weights(inputs.fp8)[f"{UP}.weight"]) if fault_in == "weight" else None
    done = cli("check", changed(inputs.fp8, tmp_path / "faulty", {f"{UP}.{fault_in}": tensor}), status=None)
    assert done.returncode in (1, 2) and UP in done.stdout + done.stderr
