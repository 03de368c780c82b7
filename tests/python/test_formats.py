"""Files that the real libraries write are read, and the real loaders accept what mapc writes."""

import json
import os
import pickle
import zipfile
from collections import OrderedDict

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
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
    run,
    source,
    torchrun,
    weights,
)

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz "
DTYPES += "float8_e8m0fnu float4_e2m1fn_x2 int64 int32 int16 int8 uint64 uint32 uint16 uint8 complex64"


def every_dtype():
    raw = torch.randint(256, (3, 32), dtype=torch.uint8)
    return {f"a.{name}": raw.clone().view(getattr(torch, name)) for name in DTYPES.split()} | {
        "a.bool": raw > 99,
        "a.scalar": torch.tensor(2.5),
        "a.none": torch.zeros(0, 3),
    }


def test_every_dtype_goes_between_torch_and_safetensors(tmp_path, out):
    torch.save(tensors := every_dtype(), tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", "--to", "hf", "-o", out)
    assert_same(out, tensors)
    cli("convert", out, "--to", "hf", "--format", "torch", "-o", tmp_path / "back")
    assert_same(torch.load(tmp_path / "back/pytorch_model.bin", weights_only=True, mmap=True), tensors)
    assert zipfile.ZipFile(tmp_path / "back/pytorch_model.bin").testzip() is None


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 5])
def test_views_and_whole_modules_are_read(tmp_path, out, legacy, protocol):
    base = torch.randn(6, 8, 10)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    for name, view in dict(
        turned=base.permute(2, 0, 1),
        gapped=base[1:, ::3, 2:9:2],
        spread=base[0, 0].expand(4, 10),
        negated=base[2]._neg_view(),
    ).items():
        module.register_buffer(name, view)
    torch.save(module, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    cli("convert", tmp_path / "in.pt", "--to", "hf", "-o", out)
    assert_same(out, {name: tensor.resolve_neg() for name, tensor in module.state_dict().items()})


def test_a_pickle_is_never_run(tmp_path, out):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": {"w": torch.ones(2)}, "extra": Payload()}, tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", "--to", "hf", "-o", out)
    assert list(weights(out)) == ["w"] and not (tmp_path / "ran").exists()


def test_several_sets_of_weights_need_a_choice(tmp_path, out):
    torch.save({"student": {"w": torch.ones(2)}, "teacher": {"w": torch.zeros(2)}}, tmp_path / "in.pt")
    refused("convert", tmp_path / "in.pt", "--to", "hf", "-o", out, mentions=["student, teacher", "--select"])
    cli("convert", tmp_path / "in.pt", "--to", "hf", "--select", "teacher", "-o", out)
    assert_same(out, {"w": torch.zeros(2)})


def test_a_trainers_own_prefix_is_removed_when_the_layout_needs_it(tmp_path, out):
    torch.save(
        {"state_dict": {f"model.{name}": tensor for name, tensor in weights(answer("hf-bin-sharded")).items()}},
        tmp_path / "last.ckpt",
    )
    cli("convert", tmp_path / "last.ckpt", "--to", "hf", "--config", answer("hf-bin-sharded"), "-o", out)
    assert_same(out, answer("hf-bin-sharded"))


@pytest.mark.parametrize(
    ("make", "mentions"),
    [(lambda: torch.ones(3, device="meta"), "meta device"), (lambda: torch.eye(3).to_sparse(), "kind of tensor")],
)
def test_tensors_without_plain_values_are_named(tmp_path, out, make, mentions):
    torch.save({"a.good": torch.ones(2), "a.odd": make()}, tmp_path / "in.pt")
    refused("convert", tmp_path / "in.pt", "--to", "hf", "-o", out, mentions=["a.odd", mentions])
    cli("convert", tmp_path / "in.pt", "--to", "hf", "--drop", "a.odd", "-o", out)
    assert list(weights(out)) == ["a.good"]


def test_data_parallel_copies_among_rank_files_are_told_apart(tmp_path, out):
    folder = copy(source("colossalai-llama-tp2-pp2"), tmp_path / "in")
    for rank in range(4, 12):
        (folder / f"rank_{rank}.pt").symlink_to(f"rank_{rank % 4}.pt")
    assert cli_json("convert", folder, "--to", "hf", "-o", out)["from_mesh"] == dict(tp=2, pp=2, ep=1, vp=1)
    assert_same(out, answer("colossalai-llama-tp2-pp2"))


def test_a_hub_cache_a_step_and_one_file_all_open(tmp_path):
    (snapshot := tmp_path / "models--x/snapshots/abc").mkdir(parents=True)
    for path in source("hf-safetensors-sharded").iterdir():
        (snapshot / path.name).symlink_to(path)
    zero, megatron = source("deepspeed-zero3-dp2"), source("megatron-llama-tp2-pp2")
    for case, paths in {
        "hf-safetensors-sharded": [
            tmp_path / "models--x",
            snapshot / "model-00002-of-00003.safetensors",
            snapshot / "model.safetensors.index.json",
        ],
        "deepspeed-zero3-dp2": [zero / "global_step1", next(zero.rglob("*optim_states.pt"))],
        "megatron-llama-tp2-pp2": [megatron / "iter_0000001", next(megatron.rglob("*.pt"))],
    }.items():
        for path in paths:
            assert cli_json("convert", path, "--to", "hf", "--force", "-o", tmp_path / "out")["shapes_checked"], path
            assert_same(tmp_path / "out", answer(case))


def test_placeholders_point_to_the_partitions_alongside(tmp_path, out):
    folder = copy(source("deepspeed-zero3-dp2"), tmp_path / "in")
    (folder / "pytorch_model.bin").symlink_to(source("deepspeed-zero3-placeholders") / "pytorch_model.bin")
    refused("convert", folder, "--to", "hf", "-o", out, mentions=f"convert {folder / 'global_step1'} instead")


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors"])
def test_names_in_a_checkpoint_stay_inside_it(tmp_path, out, name):
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    (folder := tmp_path / "in").mkdir()
    for file, text in {"model.safetensors.index.json": json.dumps({"weight_map": {"w": name}}), "latest": name}.items():
        (folder / file).write_text(text)
        refused("convert", folder, "--to", "hf", "-o", out, mentions="outside the checkpoint's folder")
        (folder / file).unlink()


def test_a_chunk_missing_from_the_metadata_is_noticed(tmp_path, out):
    folder = copy(source("dcp-llama-fsdp3"), tmp_path / "in")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.lm_head.weight"].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused("convert", folder, "--to", "hf", "-o", out, mentions=["lm_head.weight", "gap"])


def test_no_tensor_is_left_out_without_a_word(tmp_path, out):
    state, convert = {"a.w": torch.ones(2)}, ["convert", tmp_path / "in.pt", "--to", "hf", "-o", out]
    torch.save({"unet": state, "upscaler": state}, tmp_path / "in.pt")
    refused(*convert, mentions="unet, upscaler")
    torch.save(state | {"b.w": numpy.ones(2)}, tmp_path / "in.pt")
    refused(*convert, mentions=["b.w", "numpy"])
    torch.save({"model": state, "logit_scale": torch.ones(1), "rng_state": torch.ones(1)}, tmp_path / "in.pt")
    assert "and not from logit_scale\n" in cli(*convert).stderr
    torch.save({"network": state, "random": numpy.random.get_state(), "val.loss": numpy.ones(3)}, tmp_path / "in.pt")
    assert "and not from random, val.loss\n" in cli(*convert, "--force").stderr


def test_the_file_that_the_config_names_is_the_one_that_transformers_loads(tmp_path, out):
    folder = edit_config(copy(answer("hf-tied"), tmp_path / "in"), transformers_weights="other.safetensors")
    save_file({name: -tensor for name, tensor in weights(folder).items()}, folder / "other.safetensors")
    cli("convert", folder, "--to", "hf", "--config", folder, "-o", out)
    assert torch.equal(logits(out), logits(folder))


def test_forms_of_dcp_that_are_not_read_are_refused_by_name(tmp_path, out):
    torchrun(4, ROOT / "tests/interop/save_unusual_shards.py", tmp_path)
    for name, mentions in {
        "pieces": "consolidate",
        "uncoordinated": "use_collectives",
        "safetensors": "serialization_format",
        "reordered": "cannot put together",
    }.items():
        refused("convert", tmp_path / name, "--to", "hf", "-o", out, mentions=mentions)


@pytest.mark.parametrize("options", [[], ["--from", "megatron"], ["--config", answer("megatron-llama-dist")]])
def test_megatrons_fsdp_format_is_refused_by_name(tmp_path, out, options):
    halves = {f"module.decoder.layers.0.mlp.linear_fc1.weight_{half}": torch.ones(2, 2) for half in "wv"}
    halves["module.embedding.word_embeddings.weight"] = torch.ones(2, 2)
    dcp.save({"model": halves, "checkpoint_version": 3.0, "iteration": 10}, checkpoint_id=tmp_path / "in", no_dist=True)
    refused("convert", tmp_path / "in", "--to", "hf", *options, "-o", out, mentions="fsdp_dtensor")


def test_a_version_or_a_folders_name_alone_claims_no_checkpoint(tmp_path):
    model = answer("colossalai-opt-tp2")
    dcp.save({"model": weights(model), "checkpoint_version": 1}, checkpoint_id=tmp_path / "in", no_dist=True)
    named = copy(model, tmp_path / "run/model_and_optim")
    for number, path in enumerate([tmp_path / "in", named, named / "model.safetensors"]):
        cli("convert", path, "--to", "hf", "--config", model, "-o", tmp_path / str(number))
        assert_same(tmp_path / str(number), model)


@pytest.mark.parametrize(("case", "framework"), [("litgpt-llama", "litgpt"), ("olmo-olmo2-fsdp2", "olmo")])
def test_force_replaces_a_trainers_files_and_their_record(out, case, framework):
    cli("convert", answer(case), "--to", framework, "-o", out)
    cli("convert", answer(case), "--to", "hf", "--force", "-o", out)
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


def test_a_frameworks_store_takes_no_other_frameworks_names(out):
    refused("convert", answer("litgpt-llama"), "--to", "meta", "--format", "olmo", "-o", out, mentions="--to olmo")


def test_a_users_map_carries_litgpts_record(tmp_path, out):
    (tmp_path / "own.map").write_text("a -> b: rename\n")
    cli("apply", tmp_path / "own.map", source("litgpt-llama"), "-o", out)
    assert (out / "model_config.yaml").read_bytes() == (source("litgpt-llama") / "model_config.yaml").read_bytes()


def test_a_map_without_a_record_sees_olmo_cores_config(tmp_path, out):
    (tmp_path / "own.map").write_text('a -> b:\n  *: rename\n  require config.model.d_model == 32, "no width"\n')
    cli("apply", tmp_path / "own.map", source("olmo-olmo2-fsdp2") / "model_and_optim", "-o", out)
    assert weights(out)["embeddings.weight"].shape == (128, 32)


def test_a_tied_models_dcp_has_every_name_that_torch_asks_for(out):
    import transformers

    cli("convert", source("hf-tied"), "--to", "hf", "--format", "dcp", "-o", out)
    wanted = transformers.AutoModelForCausalLM.from_pretrained(source("hf-tied")).state_dict()
    state = {"model": {name: torch.empty_like(tensor) for name, tensor in wanted.items()}}
    dcp.load(state, checkpoint_id=out, no_dist=True)
    assert_same(state["model"], dict(wanted))


def test_megatrons_args_are_found_among_the_chunks(tmp_path, out):
    """Imitates Megatron 0.19, which writes no common.pt."""
    step = copy(source("megatron-llama-dist"), tmp_path / "in") / "iter_0000001"
    common = torch.load(step / "common.pt", weights_only=False)
    common["args"].rotary_percent = 0.5
    torch.save([common], chunk := step / "__9_0.distcp")
    (step / "common.pt").unlink()
    metadata, key = pickle.loads((step / ".metadata").read_bytes()), "common_state/shard_0_1"
    metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
    metadata.storage_data[dcp.metadata.MetadataIndex(key)] = dcp.filesystem._StorageInfo(
        chunk.name, 0, chunk.stat().st_size
    )
    (step / ".metadata").write_bytes(pickle.dumps(metadata))
    refused("convert", step, "--to", "hf", "-o", out, mentions="rotary_percent")


def test_zero_1_with_float32_gradients_gives_its_master_weights(tmp_path, out):
    torchrun(2, ROOT / "tests/interop/save_in_bf16_zero1.py", tmp_path / "in", tmp_path / "masters.pt")
    cli("convert", tmp_path / "in", "--to", "hf", "-o", out)
    assert_same(out, torch.load(tmp_path / "masters.pt"))


def test_moments_are_not_read_unless_asked(tmp_path, out):
    folder = copy(source("deepspeed-zero3-dp2"), tmp_path / "in")
    path = next(folder.rglob("*rank_1*optim_states.pt"))
    moment = (
        torch.load(path, weights_only=False)["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["exp_avg"]
        .numpy()
        .tobytes()
    )
    path.write_bytes(path.read_bytes().replace(moment, bytes(len(moment))))
    refused("convert", folder, "--to", "hf", "--optimizer", "-o", out, mentions="checksum")
    cli("convert", folder, "--to", "hf", "-o", out)


def test_transformers_loads_a_bin_folder(out):
    cli("convert", source("dcp-llama-fsdp3"), "--to", "hf", "--format", "torch", "--max-shard-size", "50kB", "-o", out)
    assert (out / "pytorch_model.bin.index.json").exists() and torch.equal(
        logits(out), logits(answer("dcp-llama-fsdp3"))
    )


def test_rank_files_can_be_safetensors(out):
    cli("convert", answer("colossalai-gpt2-tp2"), "--to", "colossalai", "--tp", 2, "--format", "safetensors", "-o", out)
    assert_same(load_file(out / "rank_1.safetensors"), torch.load(source("colossalai-gpt2-tp2") / "rank_1.pt"))


def test_dcp_is_loaded_by_torch(tmp_path, out):
    tensors = {name: tensor for name, tensor in every_dtype().items() if "float4" not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    cli(
        "convert", tmp_path / "model.safetensors", "--to", "hf", "--format", "dcp", "--max-shard-size", "5kB", "-o", out
    )
    state = {"model": {name: torch.empty_like(tensor) for name, tensor in tensors.items()}}
    dcp.load(state, checkpoint_id=out, no_dist=True)
    assert_same(state["model"], tensors)


def test_an_fsdp_run_resumes_from_a_zero_run(out):
    cli("convert", source("deepspeed-zero3-dp2"), "--to", "hf", "--format", "dcp", "--optimizer", "-o", out)
    torchrun(3, ROOT / "tests/interop/resume_in_fsdp.py", out, answer("deepspeed-zero3-dp2"))


def test_sharded_tensors_of_fsdp1(tmp_path, out):
    torchrun(3, ROOT / "tests/interop/save_in_fsdp1.py", answer("hf-bin-sharded"), tmp_path / "in")
    cli("convert", tmp_path / "in", "--to", "hf", "-o", out)
    assert_same(out, answer("hf-bin-sharded"))
    (tmp_path / "in/rank_2.pt").unlink()
    refused("convert", tmp_path / "in", "--to", "hf", "-o", tmp_path / "again", mentions="incomplete")


def test_a_thousand_ranks_open_with_few_descriptors(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    whole = torch.randn(1001, 7)
    model = dict(
        module={"w": torch.empty(0)}, param_shapes=[OrderedDict(w=whole.shape)], dp_world_size=1024, mp_world_size=1
    )
    for rank, part in enumerate(torch.nn.functional.pad(whole.flatten(), (0, 1024 * 7 - whole.numel())).chunk(1024)):
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        state = dict(zero_stage=3, partition_count=1024, fp32_flat_groups=[part.clone()])
        torch.save({"optimizer_state_dict": state}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (tmp_path / "rows.map").write_text("a -> b: split(dim=0) over tp\n")
    run(
        "sh",
        "-c",
        'ulimit -n 64 && exec "$@"',
        "sh",
        ROOT / "target/debug/mapc",
        "apply",
        tmp_path / "rows.map",
        folder,
        "--tp",
        143,
        "-o",
        out,
    )
    assert torch.equal(torch.cat([load_file(out / f"rank_{rank}.safetensors")["w"] for rank in range(143)]), whole)


@pytest.mark.full
def test_zip64_both_ways(tmp_path, out):
    large = torch.zeros((1 << 32) + 64, dtype=torch.uint8)
    large[-3] = 7
    torch.save({"a.large": large, "a.after": torch.arange(5)}, tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", "--to", "hf", "--format", "torch", "--no-sync", "-o", out)
    (tmp_path / "in.pt").unlink()
    loaded = torch.load(out / "pytorch_model.bin", mmap=True)
    assert torch.equal(loaded["a.large"], large) and loaded["a.after"].tolist() == [0, 1, 2, 3, 4]
    assert zipfile.ZipFile(out / "pytorch_model.bin").testzip() is None
    (out / "pytorch_model.bin").unlink()
