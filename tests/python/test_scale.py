"""Costs follow the share: what is planned, opened and read. `scripts/bench scale` measures time and memory."""

import json
import os
import pickle
import re
import subprocess
from pathlib import Path

import mapc
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support import MAPC, ROOT, answer, assert_same, cli, copy, edit_config, refused, source, weights
from test_workers import workers

CASE = "megatron-mixtral-ep2"
EXPERTS = dict(
    model_type="qwen3_moe",
    hidden_size=16,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=4,
    head_dim=4,
    intermediate_size=8,
    moe_intermediate_size=8,
    num_experts=384,
    vocab_size=8,
)


def bytes_read(*arguments):
    process = subprocess.Popen([MAPC, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    count = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    assert process.wait() == 0
    return count


def with_map(folder, *rules):
    (path := folder / "job.map").write_text("a -> b:\n" + "".join(f"  {rule}\n" for rule in rules))
    return path


def test_a_plans_file_does_not_grow_with_the_model_or_the_ranks(tmp_path):
    mapc.compile("megatron.qwen3_moe", EXPERTS | dict(num_hidden_layers=1, num_experts=2)).write(tmp_path / "small")
    plan = mapc.compile("megatron.qwen3_moe", EXPERTS, tp=2, pp=4, ep=16)
    plan.write(tmp_path / "large")
    assert (tmp_path / "large").stat().st_size < (tmp_path / "small").stat().st_size + 100
    shapes = mapc.Plan.read(tmp_path / "large").shapes(dict(tp=1, pp=2, ep=15))
    fc2 = {name: shape for name, shape in shapes.items() if name.endswith("linear_fc2.weight")}
    names = [f"decoder.layers.{i}.mlp.experts.local_experts.{e}.linear_fc2.weight" for i in range(2) for e in range(24)]
    assert fc2 == dict.fromkeys(names, (16, 4))


def test_a_fault_in_the_last_of_many_uses_is_found_by_compiling():
    text = "layout b:\n  w.{i in 0..5000}: [3 if i == 4999 else 4]\na -> b: concat(dim=0) over tp\n"
    with pytest.raises(mapc.MapcError, match="axis of 3 into 2"):
        mapc.compile(text, tp=2)


def test_a_plan_is_proven_whole_before_it_is_stored(tmp_path):
    rules = ["x.{i + 1} -> w.{i}: rename", "x.1500 -> v: rename"]
    text = "layout b:\n  v: [2]\n  w.{i in 0..2000}: [2]\na -> b:\n  " + "\n  ".join(rules)
    with pytest.raises(mapc.MapcError, match="two rules claim x.1500"):
        mapc.compile(text).write(tmp_path / "a.plan")
    assert not (tmp_path / "a.plan").exists()


def test_the_last_of_many_tensors_is_compared_with_the_built_in_map():
    config = dict(model_type="llama", hidden_size=8, num_attention_heads=2, intermediate_size=8, vocab_size=8)
    right = (ROOT / "mappings/llama/collie.map").read_text().replace("../common/", "common/")
    wrong = re.sub(r"mlp.down_proj.weight:.*", r"\g<0>, scale(2) if i == 199", right)
    with pytest.warns(mapc.MapcWarning, match="other bytes .* for .*layers.199.mlp.down_proj.weight"):
        mapc.compile(wrong, config | dict(num_hidden_layers=200))


def test_a_plans_default_choices_do_not_count_as_given():
    lines = ["choose c in x, y", 'if given("c"):', "  u -> w: rename", "else:", "  v -> w: rename"]
    text = "layout b:\n  w: [2]\na -> b:\n  " + "\n  ".join(lines)
    assert list(mapc.compile(text).shapes()) == ["v"]
    assert list(mapc.compile(text, set={"c": "x"}).shapes()) == ["u"]


def test_a_degree_is_refused_with_all_that_divide(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS))
    command = ["compile", "megatron.qwen3_moe", "--config", tmp_path, "--ep", 7, "-o", tmp_path / "a.plan"]
    refused(*command, mentions="--ep can be 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128")


def load_first_rank(model):
    plan = mapc.compile("megatron.mixtral", answer(CASE), ep=2)
    plan.load({name: np.zeros(shape, "f4") for name, shape in plan.shapes({"ep": 0}).items()}, model, rank={"ep": 0})


def test_a_rank_refuses_a_checkpoint_that_is_faulty_in_anothers_share(tmp_path):
    model, tensors = copy(answer(CASE), tmp_path / "model"), weights(answer(CASE))
    load_first_rank(model)
    last = max(name for name in tensors if ".experts." in name)
    for changed in ({last: tensors[last][1:]}, {last.replace("weight", "bias"): torch.zeros(2)}):
        save_file(tensors | changed, model / "model.safetensors")
        with pytest.raises(mapc.MapcError, match=re.escape(next(iter(changed)))):
            load_first_rank(model)


def test_a_rank_refuses_a_model_with_more_layers_than_its_plan(tmp_path):
    model, tensors = copy(answer(CASE), tmp_path / "model"), weights(answer(CASE))
    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    first = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.0." in name}
    further = {name.replace(".layers.0.", f".layers.{layers}."): tensor for name, tensor in first.items()}
    save_file(tensors | further, model / "model.safetensors")
    edit_config(model, num_hidden_layers=layers + 1)
    with pytest.raises(mapc.MapcError, match="no place for"):
        load_first_rank(model)


def test_the_limit_on_rules_counts_each_once(tmp_path):
    cli("check", with_map(tmp_path, *(f"a{n}.w: rename" for n in range(60_000))))


@pytest.mark.parametrize(
    "rule, shape, expected",
    [
        ("w -> w.{e}: unstack(e, dim=-1)", (64, 128, 384), lambda w: {f"w.{e}": w[..., e] for e in range(384)}),
        ("w: transpose", (2048, 5632), lambda w: {"w": w.T}),
    ],
)
def test_the_input_is_read_once(tmp_path, out, rule, shape, expected):
    whole, file = torch.randn(shape).half(), tmp_path / "in.safetensors"
    save_file({"w": whole}, file)
    assert bytes_read("apply", with_map(tmp_path, rule), file, "-o", out) < 1.05 * file.stat().st_size
    assert_same(out, expected(whole))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_many_stacked_tensors_go_in_small_tiles(tmp_path, out, dim):
    parts = torch.randn(300, 5, 7)
    save_file({f"w.{n}": part.clone() for n, part in enumerate(parts)}, tmp_path / "in.safetensors")
    rules = with_map(tmp_path, f"w.{{n}} -> w: stack(n, dim={dim})")
    cli("apply", rules, tmp_path / "in.safetensors", "-o", out, "--memory", "8KiB")
    assert_same(out, {"w": torch.stack(list(parts), dim)})


def flip_a_bit(path, tensor):
    raw = bytearray(path.read_bytes())
    raw[raw.index(tensor.contiguous().numpy().tobytes())] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_workers_that_each_take_columns_verify_the_whole(tmp_path, out, format):
    """Each row is a run of its own, and no worker reads more than a third of any."""
    whole, folder = torch.randn(600, 3 * 1200), tmp_path / "in"
    folder.mkdir()
    if format == "torch":
        torch.save({"w": whole}, file := folder / "pytorch_model.bin")
    else:
        dcp.save({"w": whole}, checkpoint_id=folder, no_dist=True)
        file = folder / "__0_0.distcp"
    command = ["apply", with_map(tmp_path, "w: split(dim=1) over tp"), folder, "--tp", 3, "--distributed", "-o"]
    assert [status for _, status in workers([*command, tmp_path / "intact"], 3)] == [0, 0, 0]
    flip_a_bit(file, whole[500, 2000:2004])
    assert all(status == 2 and "checksum" in text for text, status in workers([*command, out], 3))
    assert not out.exists()


@pytest.mark.parametrize("memory", ["4KiB", "256MiB"])
def test_a_chunk_is_verified_and_may_be_a_view(tmp_path, out, memory):
    state = {"plain": torch.randn(40, 50), "turned": torch.randn(50, 40).T}
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    cli("convert", tmp_path / "in", "--to", "hf", "--memory", memory, "-o", out)
    assert_same(out, state)
    flip_a_bit(tmp_path / "in/__0_0.distcp", state["plain"][20])
    refused("convert", tmp_path / "in", "--to", "hf", "--memory", memory, mentions="checksum")


def test_a_chunk_of_another_size_than_its_metadata_is_refused(tmp_path):
    dcp.save({"a": torch.ones(2), "b": torch.ones(4)}, checkpoint_id=tmp_path / "in", no_dist=True)
    metadata = pickle.loads((tmp_path / "in/.metadata").read_bytes())
    metadata.state_dict_metadata["b"] = metadata.state_dict_metadata["a"]
    (tmp_path / "in/.metadata").write_bytes(pickle.dumps(metadata))
    refused("convert", tmp_path / "in", "--to", "hf", mentions="where the metadata has 2 elements")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_metadata_may_share_its_objects_in_any_way(tmp_path, out, protocol):
    folder = copy(source("dcp-llama-fsdp3"), tmp_path / "in")
    metadata, shared = pickle.loads((folder / ".metadata").read_bytes()), {}
    for tensor in metadata.state_dict_metadata.values():
        for at, chunk in enumerate(getattr(tensor, "chunks", [])):
            chunk.offsets = shared.setdefault(chunk.offsets, chunk.offsets)
            tensor.chunks[at] = shared.setdefault(repr(chunk), chunk)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata, protocol))
    cli("convert", folder, "--to", "hf", "-o", out)
    assert_same(out, answer("dcp-llama-fsdp3"))
