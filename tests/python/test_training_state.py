"""`optimizer=` and `state=`: what comes back is what torch's own objects held, or it is named."""

import collections
import itertools
import json
import random
import shutil
import sys
import warnings

import mapc
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT, answer, assert_same, cli, cli_json, refused, run, source, tiny_model, weights
from torch.distributed.checkpoint.state_dict import get_state_dict

PLAN = mapc.compile("hf")


def layers(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 3))


def adam(model, **settings):
    groups = [dict(params=model[0].parameters()), dict(params=model[1].parameters(), weight_decay=0.5)]
    return torch.optim.AdamW(groups, **settings)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()


def saved(path, model, **given):
    PLAN.save(model, path, sync=False, **given)
    PLAN.finish(path, sync=False, timeout=0)
    return path


def said(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return "\n".join(
        str(warning.message) for warning in caught if "shapes were not checked" not in str(warning.message)
    )


def assert_same_optimizer(ours, theirs):
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("steps", [0, 3])
def test_a_fresh_optimizer_and_scheduler_become_the_saved_ones(out, steps):
    def build(seed, **settings):
        optimizer = adam(model := layers(seed), **settings)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2, 5])

    model, optimizer, scheduler = build(0, lr=0.3, betas=(0.7, 0.8), eps=1e-5)
    for _ in range(steps):
        step(model, optimizer)
        scheduler.step()
    PLAN.save_async(model, out, optimizer=optimizer, state={"scheduler": scheduler}).result()
    PLAN.finish(out)
    other, fresh, anew = build(1)
    assert said(lambda: PLAN.load(other, out, optimizer=fresh, state={"scheduler": anew})) == ""
    assert_same_optimizer(fresh, optimizer)
    assert anew.state_dict() == scheduler.state_dict() and isinstance(anew.milestones, collections.Counter)


def test_values_keep_their_types_and_generators_go_on(out):
    values = {
        "numbers": [0, -(2**80), 0.1, float("inf"), True, None, "é\ud800", b"\0\xff", ("tuple", 1), {1: {2}}, []],
        "tensors": [torch.tensor(1.5, dtype=torch.bfloat16), torch.arange(6).view(2, 3).t(), torch.empty(0, 2)],
        "arrays": [numpy.arange(6, dtype="u4").reshape(2, 3).T, numpy.float32(0.1), numpy.float64(2)],
    }

    def generators(seed):
        own = dict(python=random.Random(seed), numpy=numpy.random.default_rng(seed), old=numpy.random.RandomState(seed))
        return own | dict(torch=torch.Generator().manual_seed(seed))

    def draws(all):
        return [all[name].random() for name in ("python", "numpy", "old")] + torch.rand(
            1, generator=all["torch"]
        ).tolist()

    ours, state = generators(1), generators(2)
    PLAN.load(layers(), saved(out, layers(), state=values | ours), state=state)
    assert draws(state) == draws(ours)
    assert repr([state[name] for name in values]) == repr(list(values.values()))


def test_what_would_need_a_pickle_is_refused_by_its_place(out):
    with pytest.raises(mapc.UsageError, match=r"loader\['files'\]\[1\] is a PosixPath"):
        PLAN.save(layers(), out, state={"loader": {"files": ["a", out]}})
    assert not out.exists()


def test_a_load_that_lacks_something_changes_nothing(out):
    saved(out, layers(), state={"step": 3})
    model = layers(1)
    with pytest.raises(mapc.CheckpointError, match="no state for epoch"):
        PLAN.load(model, out, state={"step": 0, "epoch": 0})
    with pytest.raises(mapc.CheckpointError, match="no Adam moments"):
        PLAN.load(model, out, optimizer=(fresh := adam(model)))
    assert not fresh.state
    torch.testing.assert_close(model.state_dict(), layers(1).state_dict(), rtol=0, atol=0)


def test_damaged_state_is_noticed(out):
    file = saved(out, layers(), state={"step": 12345}) / "training-state.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"6")
    with pytest.raises(mapc.CheckpointError, match="`step` is damaged"):
        PLAN.load(layers(), out, state={})


CONFIG = dict(
    model_type="llama", hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, vocab_size=8
)


def zeros(plan, rank):
    return {name: torch.zeros(shape) for name, shape in plan.shapes(rank).items()}


@pytest.mark.parametrize(
    ("degrees", "rank", "wanted"),
    [
        (dict(tp=2), dict(tp=1, dp=0, copies=2), dict(step=7, loader=0, noise=[1, 0])),
        (dict(pp=2), dict(pp=0, dp=1, copies=2), dict(step=7, loader=1, noise=None)),
        (dict(tp=2), dict(tp=1, dp=2, copies=3), dict(step=7, loader=None, noise=None)),
    ],
)
def test_state_that_differs_between_processes_goes_only_to_their_matches(out, degrees, rank, wanted):
    plan = mapc.compile("megatron.llama", CONFIG, tp=2)
    for tp, dp in itertools.product(range(2), range(2)):
        with pytest.raises(mapc.RankTimeoutError):
            plan.finish(out, timeout=0)
        state = dict(step=7, loader=dp, noise=[tp, dp])
        plan.save(zeros(plan, {"tp": tp}), out, state=state, rank=dict(tp=tp, dp=dp, copies=2))
    plan.finish(out, timeout=0)
    plan, state = mapc.compile("megatron.llama", CONFIG, **degrees), dict.fromkeys(wanted)
    message = said(lambda: plan.load(zeros(plan, rank), out, state=state, rank=rank))
    assert state == wanted and [name in message for name in wanted] == [value is None for value in wanted.values()]


def test_weights_alone_replace_the_earlier_state_but_not_a_trainers_own_file(out):
    model = layers()
    step(model, optimizer := adam(model))
    saved(out, model, optimizer=optimizer, state={"step": 1}, dtype="bfloat16")
    PLAN.save(model, out)
    with pytest.raises(mapc.CheckpointError, match="made without `optimizer=`"):
        PLAN.load(model, out, optimizer=optimizer)
    PLAN.finish(out)
    assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]
    save_file({"own": torch.ones(1)}, out / "optimizer.safetensors")
    assert (saved(out, model) / "optimizer.safetensors").exists()


@pytest.mark.parametrize("caster", ["save", "finish"])
def test_a_cast_keeps_the_precise_weights_apart(out, caster):
    model = layers()
    step(model, optimizer := adam(model))
    PLAN.save(model, out, optimizer=optimizer, dtype="bfloat16" if caster == "save" else None)
    PLAN.finish(out, dtype="bfloat16" if caster == "finish" else None)
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.bfloat16}
    PLAN.load(other := layers(1), out, optimizer=adam(other))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_other_groups_take_what_their_weights_agree_on_and_name_the_rest(out):
    model = layers()
    model[0].bias.requires_grad_(False)
    step(model, optimizer := adam(model, lr=0.3))
    saved(out, model, optimizer=optimizer)
    other = layers(1)
    other[0].bias.requires_grad_(False)
    fresh = torch.optim.Adam(other.parameters(), lr=torch.tensor(1.0), weight_decay=0.25)
    message = said(lambda: PLAN.load(other, out, optimizer=fresh))
    assert "keeps its own decoupled_weight_decay, weight_decay" in message and "no moments for 0.bias" in message
    [group] = fresh.param_groups
    assert (group["lr"], group["weight_decay"]) == (torch.tensor(0.3), 0.25) and other[0].bias not in fresh.state


@pytest.mark.parametrize("is_used", [True, False])
def test_a_weight_that_had_no_moments_does_not_hinder_later_saves(out, is_used):
    model = layers()
    model[0].bias.requires_grad_(False)
    step(model, optimizer := adam(model))
    saved(out, model, optimizer=optimizer)
    PLAN.load(other := layers(1), out, optimizer=(fresh := adam(other)))
    other[0].bias.requires_grad_(is_used)
    step(other, fresh)
    PLAN.load(model, saved(out, other, optimizer=fresh), optimizer=optimizer)
    assert optimizer.state[model[1].bias]["step"] == 2
    assert optimizer.state[model[0].bias]["exp_avg"].any() == is_used


def test_what_cannot_go_on_as_it_was_is_named(out):
    def build(model, order):
        optimizer = torch.optim.AdamW([dict(params=model[index].parameters(), lr=0.1 + index) for index in order])
        return dict(optimizer=optimizer, state={"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer)})

    step(model := layers(), (given := build(model, [0, 1]))["optimizer"])
    saved(out, model, **given)
    assert "'scheduler' keeps its rates by the positions" in said(lambda: PLAN.load(model, out, **build(model, [1, 0])))
    half = layers().half()
    assert "rounded to float16" in said(lambda: PLAN.load(half, out, optimizer=adam(half)))
    with pytest.raises(mapc.CheckpointError, match="'scheduler' does not take its saved state"):
        PLAN.load(model, out, optimizer=(fresh := adam(model)), state={"scheduler": torch.Generator()})
    assert fresh.state[model[0].bias]["step"] == 1
    save_file(load_file(out / "optimizer.safetensors"), out / "optimizer.safetensors", {"step": "many"})
    assert "does not say how many steps" in said(lambda: PLAN.load(model, out, optimizer=adam(model)))


def test_master_weights_that_are_missing_or_of_other_weights_are_noticed(out):
    step(model := layers(), optimizer := adam(model))
    saved(out, model, optimizer=optimizer, dtype="bfloat16")
    save_file(layers(1).bfloat16().state_dict(), out / "model.safetensors")
    with pytest.raises(mapc.CheckpointError, match="0.weight differs from its master copy"):
        PLAN.load(model, out, optimizer=optimizer)
    (out / "optimizer-masters.safetensors").unlink()
    assert "lacks master weights" in said(lambda: PLAN.load(model, out, optimizer=optimizer))


def test_a_later_step_does_not_get_the_state_of_the_converted_one(tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama", tmp_path / "start"))
    plan, optimizer = mapc.compile("hf.llama", model.config), torch.optim.AdamW(model.parameters())
    plan.save(model, tmp_path / "save", optimizer=optimizer, state={"step": 1})
    cli("convert", tmp_path / "save", "--to", "megatron", "--optimizer", "-o", out)
    plan.load(model, out, optimizer=optimizer, state={"step": 0})
    shutil.copytree(next(path for path in out.iterdir() if path.is_dir()), out / "iter_0000500")
    (out / "latest_checkpointed_iteration.txt").write_text("500")
    for wanted in (dict(optimizer=optimizer), dict(state={"step": 0})):
        with pytest.raises(mapc.CheckpointError, match="no state for step|no Adam moments"):
            plan.load(model, out, **wanted)


def test_a_loaders_state_does_not_pass_between_data_and_tensor_parallel_ranks(out):
    run(sys.executable, ROOT / "tests/interop/state_in_meshes.py", out)


def test_groups_follow_their_weights_through_a_map(tmp_path, out):
    """Each layer has a rate of its own, and Megatron numbers the layers of both stages from 0."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama", tmp_path / "start"))
    blocks = list(model.model.layers)
    optimizer = torch.optim.AdamW([dict(params=block.parameters(), lr=0.1 * (n + 1)) for n, block in enumerate(blocks)])
    model(torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    mapc.compile("hf.llama", model.config).save(model, out, optimizer=optimizer, state={"step": 1})
    cli("convert", out, "--to", "megatron", "--tp", 2, "--pp", 2, "--optimizer", "-o", tmp_path / "shards")
    fresh, state = torch.optim.AdamW([dict(params=block.parameters()) for block in blocks]), {}
    mapc.compile("hf.llama", model.config).load(model, tmp_path / "shards", optimizer=fresh, state=state)
    assert_same_optimizer(fresh, optimizer)
    assert state == {"step": 1}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "not that of a SGD"),
        (lambda model: adam(model, amsgrad=True), "AMSGrad"),
        (lambda _: adam(layers()), "that the model lacks"),
    ],
)
def test_an_optimizer_that_cannot_be_carried_is_refused(out, make, cause):
    with pytest.raises(mapc.UsageError, match=cause):
        PLAN.save(model := layers(), out, optimizer=make(model))


def test_unequal_steps_are_refused(out):
    step(model := layers(), optimizer := adam(model))
    optimizer.state[model[1].bias]["step"] += 1
    with pytest.raises(mapc.UsageError, match="0.weight 1, and 1.bias 2"):
        PLAN.save(model, out, optimizer=optimizer)


@pytest.mark.parametrize("form", ["save", "finished"])
def test_a_stored_save_with_state_resumes(form):
    stored = ROOT / "tests/compat/3"
    model = {"w": torch.nn.Parameter(torch.zeros(4, 3))}
    optimizer, state = torch.optim.AdamW(model.values()), {}
    mapc.compile(stored / "toy.map", stored / "model").load(model, stored / form, optimizer=optimizer, state=state)
    wanted = json.loads((stored / "expected.json").read_text())
    own = {key: value.tolist() for key, value in optimizer.state[model["w"]].items()}
    assert own | dict(w=model["w"].tolist(), lr=optimizer.param_groups[0]["lr"], epoch=state["epoch"]) == wanted


def test_a_distributed_checkpoint_passes_its_other_entries_on(tmp_path, out):
    step(model := layers(), optimizer := adam(model))
    further = dict(loader=dict(files=["a", "b"], order=random.Random(3)), rng=torch.get_rng_state(), epoch=4)
    further["workers"] = [dict(seen=5), dict(seen=6)]
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state | further, checkpoint_id=tmp_path / "in", no_dist=True)
    assert (
        cli_json("convert", tmp_path / "in", "--to", "hf", "--optimizer", "--format", "dcp", "-o", out)["entries_left"]
        == []
    )
    got = dict(loader=dict(files=None, order=None), rng=torch.zeros_like(further["rng"]), epoch=None)
    got["workers"] = [dict(seen=None), dict(seen=None)]
    dcp.load(got, checkpoint_id=out, no_dist=True)
    assert got["loader"]["order"].random() == further["loader"]["order"].random() and torch.equal(
        got["rng"], further["rng"]
    )
    assert (got["loader"]["files"], got["epoch"], got["workers"]) == (["a", "b"], 4, further["workers"])
    assert dcp.FileSystemReader(out).read_metadata().planner_data["workers.1.seen"] == ("workers", 1, "seen")
    left = cli_json("convert", tmp_path / "in", "--to", "hf", "--optimizer", "-o", tmp_path / "plain")["entries_left"]
    assert {"rng", "epoch", "loader.files"} <= set(left)


def test_master_weights_are_the_weights_of_a_distributed_checkpoint(tmp_path, out):
    cli("convert", source("deepspeed-zero3-dp2"), "--to", "hf", "--optimizer", "--dtype", "bfloat16", "-o", out)
    masters = weights(answer("deepspeed-zero3-dp2"))
    assert_same(load_file(out / "optimizer-masters.safetensors"), masters)
    cli("convert", out, "--to", "hf", "--optimizer", "--format", "dcp", "-o", tmp_path / "dcp")
    got = {"model": {name: torch.zeros_like(master) for name, master in masters.items()}}
    dcp.load(got, checkpoint_id=tmp_path / "dcp", no_dist=True)
    torch.testing.assert_close(got["model"], masters, rtol=0, atol=0)


def test_a_format_for_resuming_says_what_it_needs(tmp_path, out):
    zero3, megatron = source("deepspeed-zero3-dp2"), ["--to", "megatron", "--format", "fully_reshardable"]
    refused("convert", zero3, "--to", "hf", "--format", "universal", "-o", out, mentions="add --optimizer")
    refused("convert", zero3, *megatron, "--optimizer", "-o", out, mentions="--set global_batch_size=N")
    assert "--format fully_reshardable" in cli("convert", zero3, "--to", "megatron", "--optimizer", "--dry-run").stderr
    cli("convert", zero3, "--to", "hf", "--optimizer", "-o", tmp_path / "direct")
    for options in (["--to", "hf", "--format", "universal"], [*megatron, "--set", "global_batch_size=8"]):
        for _ in range(2):
            cli("convert", zero3, *options, "--optimizer", "--force", "-o", out)
        cli("convert", out, "--to", "hf", "--optimizer", "--force", "-o", tmp_path / "back")
        for file in ("model.safetensors", "optimizer.safetensors"):
            torch.testing.assert_close(
                *(load_file(tmp_path / name / file) for name in ("back", "direct")), rtol=0, atol=0
            )


def test_a_weights_name_cannot_lead_out_of_a_universal_checkpoint(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    save_file({"../../w": torch.ones(2)}, folder / "model.safetensors")
    moments = {f"../../w.{moment}": torch.ones(2) for moment in ("exp_avg", "exp_avg_sq")}
    save_file(moments, folder / "optimizer.safetensors", {"step": "1"})
    refused(
        "convert", folder, "--to", "hf", "--optimizer", "--format", "universal", "-o", out, mentions="name of a folder"
    )
