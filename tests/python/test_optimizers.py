"""Adam's state arrives whole and with the right weights, or is refused. torch and DeepSpeed write the inputs."""

import json
import sys
from functools import partial

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import answer, assert_same, cli, copy, refused, run, source, weights
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

CARRY = ["--to", "hf", "--optimizer"]


def three_layers():
    """Equal shapes, in an order that is not that of their names."""
    return torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in "qkv"})


def trained(model, optimizer):
    optimizer.zero_grad()
    model.v(model.k(model.q(torch.randn(3, 4)))).square().sum().backward()
    optimizer.step()
    return optimizer


def save_together(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def save_distributed(model, optimizer, path, **options):
    state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=path, no_dist=True)
    return path


def assert_moments(out, model, optimizer):
    state = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    wanted = {f"{name}.{moment}": own[moment] for name, own in state.items() for moment in ("exp_avg", "exp_avg_sq")}
    assert_same(load_file(out / "optimizer.safetensors"), wanted)


def groups_in(folder):
    with safe_open(folder / "optimizer.safetensors", "pt") as file:
        return json.loads(file.metadata()["groups"])


def test_positions_count_in_one_group_alone(tmp_path, out):
    model = three_layers()
    groups = [{"params": [model.v.weight]}, {"params": [model.q.weight, model.k.weight]}]
    path = save_together(model, trained(model, torch.optim.AdamW(groups)), tmp_path / "in.pt")
    refused("convert", path, *CARRY, "-o", out, mentions="2 groups")
    optimizer = trained(model, torch.optim.AdamW(model.parameters()))
    cli("convert", save_together(model, optimizer, path), *CARRY, "-o", out)
    assert_moments(out, model, optimizer)


@pytest.mark.parametrize("wrapper", ["", "_orig_mod.module"])
def test_recorded_names_come_before_positions(tmp_path, out, wrapper):
    model = three_layers()
    named = sorted(model.named_parameters(wrapper))
    optimizer = trained(model, torch.optim.AdamW([{"params": named[:1]}, {"params": named[1:]}]))
    cli("convert", save_together(model, optimizer, tmp_path / "in.pt"), *CARRY, "-o", out)
    assert_moments(out, model, optimizer)


def test_positions_mean_nothing_beside_safetensors_without_a_layout(tmp_path, out):
    model = three_layers()
    (folder := tmp_path / "in").mkdir()
    torch.save(trained(model, torch.optim.AdamW(model.parameters())).state_dict(), folder / "optimizer.pt")
    save_file(model.state_dict(), folder / "model.safetensors")
    refused("convert", folder, *CARRY, "-o", out, mentions="keep their order")


@pytest.mark.parametrize("save", [save_together, partial(save_distributed, flatten_optimizer_state_dict=True)])
def test_a_third_moment_and_unequal_steps_are_refused(tmp_path, out, save):
    model = three_layers()
    path = save(model, trained(model, torch.optim.AdamW(model.parameters(), amsgrad=True)), tmp_path / "ams.pt")
    refused("convert", path, *CARRY, "-o", out, mentions="AMSGrad")
    optimizer = trained(model, torch.optim.AdamW(model.parameters()))
    optimizer.state[model.v.weight]["step"] += 9
    refused("convert", save(model, optimizer, tmp_path / "late.pt"), *CARRY, "-o", out, mentions="has taken 1 steps")


def test_a_flattened_state_gives_its_groups(tmp_path, out):
    model = three_layers()
    groups = [dict(params=[model.q.weight, model.v.weight]), dict(params=[model.k.weight], weight_decay=0.5)]
    optimizer = trained(model, torch.optim.AdamW(groups, lr=2e-5, weight_decay=0.0))
    path = save_distributed(model, optimizer, tmp_path / "in", flatten_optimizer_state_dict=True)
    cli("convert", path, *CARRY, "-o", out)
    assert_moments(out, model, optimizer)
    found = {group["settings"]["weight_decay"]: sorted(group["members"]) for group in groups_in(out)}
    assert found == {0.0: ["q.weight", "v.weight"], 0.5: ["k.weight"]}
    assert [group["settings"]["lr"] for group in groups_in(out)] == [2e-5, 2e-5]


@pytest.mark.parametrize(("rate", "is_flat"), [(numpy.float64(2e-5), True), (torch.tensor(2e-5), False)])
def test_settings_that_are_not_read_are_named_and_never_invented(tmp_path, out, rate, is_flat):
    model = three_layers()
    optimizer = trained(model, torch.optim.AdamW(model.parameters(), lr=rate))
    path = save_distributed(model, optimizer, tmp_path / "in", flatten_optimizer_state_dict=is_flat)
    assert "these settings: lr" in cli("convert", path, *CARRY, "--format", "dcp", "-o", out).stderr
    assert [key for key in dcp.FileSystemReader(out).read_metadata().state_dict_metadata if key.endswith("lr")] == []


def test_adam_from_before_torch_2_6_does_not_become_adamw(tmp_path, out):
    model = three_layers()
    optimizer = trained(model, torch.optim.Adam(model.parameters(), weight_decay=0.1))
    del optimizer.param_groups[0]["decoupled_weight_decay"]
    cli("convert", save_together(model, optimizer, tmp_path / "in.pt"), *CARRY, "--format", "dcp", "-o", out)
    state = {"optimizer": get_state_dict(model, torch.optim.Adam(model.parameters()))[1]}
    dcp.load(state, checkpoint_id=out, no_dist=True)
    group = state["optimizer"]["param_groups"][0]
    assert (group["weight_decay"], group["decoupled_weight_decay"]) == (0.1, False)


@pytest.mark.parametrize("case", ["deepspeed-zero3-subgroups-fp32-dp3", "deepspeed-zero2-frozen-tied-dp2"])
def test_a_universal_checkpoint_has_the_groups_and_weights_of_its_run(tmp_path, out, case):
    step = next(copy(source(case), tmp_path / "in").glob("global_step*"))
    folders = ["--input_folder", step, "--output_folder", universal := tmp_path / "in/universal"]
    workers = ["--num_extract_workers", 1, "--num_merge_workers", 1, "--inject_missing_state"]
    run(sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders, *workers)
    cli("convert", universal, *CARRY, "-o", out)
    cli("convert", step, *CARRY, "-o", tmp_path / "direct")
    assert_same(out, {name: weights(answer(case))[name] for name in weights(tmp_path / "direct")})
    assert [group["members"] for group in groups_in(out)] == [
        group["members"] for group in groups_in(tmp_path / "direct")
    ]


@pytest.mark.parametrize("flag", ["--keep", "--drop"])
def test_a_value_heads_moments_go_with_it_to_torchtitan(tmp_path, out, flag):
    model = copy(answer("torchtitan-llama3-training-fsdp2"), tmp_path / "in")
    save_file(weights(model) | {"v_head.weight": torch.ones(1, 4)}, model / "model.safetensors")
    moments = {f"v_head.weight.{moment}": torch.ones(1, 4) for moment in ("exp_avg", "exp_avg_sq")}
    save_file(load_file(model / "optimizer.safetensors") | moments, model / "optimizer.safetensors")
    cli("convert", model, "--to", "torchtitan", "--optimizer", flag, "v_head.*", "-o", out)
    keys = dcp.FileSystemReader(out).read_metadata().state_dict_metadata
    assert "optimizer.state.layers.0.attention.qkv_linear.wqkv.weight.exp_avg" in keys
    assert ("optimizer.state.v_head.weight.exp_avg" in keys) == (flag == "--keep")
