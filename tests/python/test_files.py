"""Every file and entry of the input is converted, carried, a trainer's clutter, or named. The corpus has more."""

import io
import pickle
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support import (
    answer,
    assert_same,
    cli,
    cli_json,
    contents,
    copy,
    logits,
    refused,
    source,
    tiny_model,
    weights,
    write_files,
)
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

VERL = "report-verl-step-folder"


def test_each_file_is_carried_named_or_clutter(tmp_path, out):
    carried = ["README.md", "tekken.json", "processing_x.py", "pkg/deep/util.py", "additional_chat_templates/a.jinja"]
    carried += ["resampler.safetensors", "target_scaler.pkl", "modules.json"]
    named = ["tf_model.h5", "onnx/model.onnx", "model_epoch1.pt", "checkpoint-5/model.safetensors", ".env"]
    named += ["metadata.json", "custom_checkpoint_0.pkl", "mp_rank_00/model_optim_rng.pt"]
    clutter = ["train.log", "optimizer.pt", "rng_state_0.pth", "trainer_state.json", "runs/events", ".gitattributes"]
    model = write_files(copy(source("hf-tied"), tmp_path / "in"), dict.fromkeys(carried + named + clutter, "x"))
    with open(model / "corpus.txt", "w") as large:
        large.truncate(65 << 20)
    report = cli_json("convert", model, "--to", "hf", "-o", out)
    assert set(carried) <= set(report["carried"]) <= contents(out).keys()
    assert not set(named + clutter) & contents(out).keys()
    left = {".env", "checkpoint-5/", "corpus.txt", "model_epoch1.pt", "onnx/", "tf_model.h5"}
    left |= {"metadata.json", "custom_checkpoint_0.pkl", "mp_rank_00/"}
    assert set(report["files_left"]) == left
    summary = cli("convert", model, "--to", "hf", "--force", "-o", out).stdout
    assert all(name in summary for name in left)


def test_a_lone_file_brings_nothing_private_along(tmp_path, out):
    folder = write_files(tmp_path / "project", {"secrets.json": "{}", "tokenizer.json": "{}"})
    (folder / "config.json").write_bytes((source("hf-tied") / "config.json").read_bytes())
    torch.save(weights(answer("hf-tied")), folder / "best.pt")
    cli("convert", folder / "best.pt", "--to", "hf", "-o", out)
    assert sorted(contents(out)) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize("to", ["megatron --tp 2", "colossalai --tp 2", "meta"])
def test_carried_files_survive_the_way_through_another_framework(tmp_path, out, to):
    model = write_files(tiny_model("llama", tmp_path / "in", vocab_size=102), {"scaling.py": "pass"})
    save_file({"v_head.weight": torch.ones(3)}, model / "value_head.safetensors")
    cli("convert", model, "--to", *to.split(), "-o", tmp_path / "shards")
    assert cli_json("convert", tmp_path / "shards", "--to", "hf", "-o", out)["files_left"] == []
    assert {"scaling.py", "value_head.safetensors"} <= contents(out).keys()
    assert_same(out, model)


def test_entries_that_are_not_weights_are_named(tmp_path, out):
    state = {"a.weight": torch.ones(2), "a._extra_state": {"alpha": 3}}
    torch.save({"model": state, "labels": ["cat"], "epoch": 3, "optimizer": {}}, tmp_path / "best.pt")
    report = cli_json("convert", tmp_path / "best.pt", "--to", "hf", "-o", out)
    assert report["entries_left"] == ["labels", "model.a._extra_state"]
    save_file({"w": torch.ones(2)}, tmp_path / "w.safetensors", {"format": "pt", "alpha": "16"})
    assert "__metadata__.alpha" in cli("convert", tmp_path / "w.safetensors", "--to", "hf", "--force", "-o", out).stdout
    dcp.save({"model": {"a.weight": torch.ones(2)}, "labels": "cat"}, checkpoint_id=tmp_path / "dcp")
    assert cli_json("convert", tmp_path / "dcp", "--to", "hf", "--force", "-o", out)["entries_left"] == ["labels"]


@pytest.mark.parametrize(
    ("case", "options", "name"),
    [
        ("report-adapter-folder", "--max-shard-size 100B", "adapter_model.safetensors"),
        ("report-adapter-folder", "--format torch", "adapter_model.bin"),
        ("report-diffusers-name", "--max-shard-size 4kB", "diffusion_pytorch_model.safetensors.index.json"),
    ],
)
def test_weights_keep_the_name_that_their_library_loads(tmp_path, out, case, options, name):
    cli("convert", source(case), "--to", "hf", *options.split(), "-o", out)
    assert (out / name).exists()
    cli("convert", out, "--to", "hf", "-o", tmp_path / "again")
    cli("diff", tmp_path / "again", source(case))
    cli("convert", source(case), "--to", "hf", "--force", "-o", out)


def test_config_takes_a_folders_tokenizer_but_never_mixes_two(tmp_path, out):
    folder = write_files(copy(answer("hf-tied"), tmp_path / "original"), {"vocab.json": "{}", "merges.txt": ""})
    (run := tmp_path / "run").mkdir()
    torch.save(weights(folder), run / "last.pt")
    cli("convert", run, "--to", "hf", "--config", folder, "-o", out)
    assert {"vocab.json", "merges.txt"} <= contents(out).keys()
    write_files(run, {"tokenizer.json": "{}"})
    cli("convert", run, "--to", "hf", "--config", folder, "--force", "-o", out)
    assert "tokenizer.json" in contents(out) and "vocab.json" not in contents(out)


def test_a_verl_run_opens_at_its_latest_step(tmp_path, out):
    step = copy(source(VERL), tmp_path / "run/global_step_20")
    copy(step / "actor", step / "critic")
    write_files(step.parent, {"latest_checkpointed_iteration.txt": "20", "global_step_10/data.pt": ""})
    report = cli_json("convert", step.parent, "--to", "hf", "-o", out)
    assert report["files_left"] == ["global_step_20/critic/", "global_step_10/"] and report["shapes_checked"]
    assert_same(out, answer(VERL))
    assert "tokenizer.json" in contents(out)


def accelerates_folder(tmp_path):
    """As its `save_state` lays one out under FSDP with a sharded state dict."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama", tmp_path / "start"))
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens := torch.arange(24).view(2, 12), labels=tokens).loss.backward()
    optimizer.step()
    step = tmp_path / "run/checkpoint-10"
    dcp.save({"model": model.state_dict()}, checkpoint_id=step / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=step / "optimizer_0")
    model.config.save_pretrained(step)
    write_files(step, dict.fromkeys(["sampler.bin", "dl_state_dict.bin", "scheduler.bin", "random_states_0.pkl"], ""))
    return model, optimizer, step


def test_accelerates_folder_opens_with_its_optimizer(tmp_path, out):
    model, optimizer, step = accelerates_folder(tmp_path)
    for given in (step.parent, step, step / "pytorch_model_fsdp_0"):
        report = cli_json("convert", given, "--to", "hf", "--optimizer", "--force", "-o", out)
        assert report["shapes_checked"] and report["files_left"] == []
        assert_same(out, model.state_dict())
        moments = load_file(out / "optimizer.safetensors")
        for name, parameter in model.named_parameters():
            assert torch.equal(moments[f"{name}.exp_avg_sq"], optimizer.state[parameter]["exp_avg_sq"])


def test_weights_beside_shards_must_be_the_same_model(tmp_path, out):
    model, _, step = accelerates_folder(tmp_path)
    save_file(weights(tmp_path / "start"), step / "model.safetensors")
    refused("convert", step, "--to", "hf", "-o", out, mentions=["different weights", "pytorch_model_fsdp_0"])
    model.bfloat16().save_pretrained(step)
    assert cli("convert", step, "--to", "hf", "-o", out).stderr == ""
    assert torch.equal(logits(out), logits(step))


def test_a_trainers_own_copy_beside_zeros_partitions_converts(tmp_path, out):
    step = copy(source("report-older-weights-beside-shards"), tmp_path / "step")
    trained = weights(answer("report-older-weights-beside-shards"))
    save_file({name: tensor.bfloat16() for name, tensor in trained.items()}, step / "model.safetensors")
    assert cli("convert", step, "--to", "hf", "-o", out).stderr == ""


def test_a_pointer_that_leads_in_a_circle_ends(tmp_path, out):
    cli("convert", write_files(copy(source("hf-tied"), tmp_path / "in"), {"latest": "."}), "--to", "hf", "-o", out)
    assert_same(out, answer("hf-tied"))


@pytest.mark.parametrize("case", ["report-autotp", "report-autotp-no-layout"])
def test_autotps_moments_are_joined_as_its_weights_are(out, case):
    cli("convert", source(case), "--to", "hf", "--optimizer", "-o", out)
    moments, name = load_file(out / "optimizer.safetensors"), "model.layers.0.self_attn.o_proj.weight"
    assert moments[f"{name}.exp_avg"].shape == weights(answer(case))[name].shape
    # After one step, both moments come from the same gradient.
    assert torch.allclose((moments[f"{name}.exp_avg"] / 0.1) ** 2, moments[f"{name}.exp_avg_sq"] / 0.001, rtol=1e-3)


def test_autotp_without_its_record_needs_the_base(tmp_path, out):
    case = "report-autotp-no-layout"
    step = copy(source(case), tmp_path / "in")
    for path in step.glob("*/*_model_states.pt"):
        state = torch.load(path, weights_only=False)
        del state["universal_checkpoint_info"]
        torch.save(state, path)
    command = ["convert", step, "--to", "hf", "--dtype", "bf16", "-o", out]
    refused(*command, "--replicas", "first", mentions=["AutoTP", "--base"])
    cli(*command, "--base", answer(case))
    assert_same(out, answer(case))


def test_any_shard_or_the_index_of_a_variant_stands_for_all(out):
    for path in source("report-variant-shards").glob("model.*"):
        cli("convert", path, "--to", "hf", "--force", "-o", out)
        assert_same(out, answer("report-variant-shards"))


def test_storage_keys_may_be_integers(tmp_path, out):
    tensor = torch.arange(6.0).view(2, 3)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, 7, "cpu", 6) if isinstance(value, torch.TypedStorage) else None

    Pickler(data := io.BytesIO(), 2).dump({"a.weight": tensor})
    with zipfile.ZipFile(path := tmp_path / "model.pt", "w") as archive:
        for name, stored in {"data.pkl": data.getvalue(), "data/7": tensor.numpy().tobytes(), "version": "3"}.items():
            archive.writestr(f"archive/{name}", stored)
    cli("convert", path, "--to", "hf", "-o", out)
    assert_same(out, torch.load(path, weights_only=False))


def test_a_lightning_module_with_several_attributes_needs_a_choice(tmp_path, out):
    folder = copy(source("report-lightning-prefix"), tmp_path / "in")
    state = torch.load(folder / "last.ckpt", weights_only=False)
    state["state_dict"]["loss.weight"] = torch.ones(3)
    torch.save(state, folder / "last.ckpt")
    refused("convert", folder, "--to", "hf", "-o", out, mentions="--select state_dict.model")
    for options in (["--select", "state_dict.model"], ["--drop", "loss.*"]):
        cli("convert", folder, "--to", "hf", *options, "--force", "-o", out)
        assert_same(out, answer("report-lightning-prefix"))
