"""Seeded random maps, in both directions, against NumPy."""

import re

import numpy
import pytest
from random_maps import RandomMap
from safetensors.numpy import load_file, save_file
from support import cli

SEEDS = range(150)
OPERATIONS = "rename concat split stack unstack same rearrange transpose reorder reshape trim pad drop cast add scale"


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    save_file({name: numpy.ascontiguousarray(tensor) for name, tensor in tensors.items()}, path)


def assert_equal(path, wanted, text):
    got = load_file(path)
    assert sorted(got) == sorted(wanted), text
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype and numpy.array_equal(got[name], tensor), f"{name} of\n{text}"


@pytest.mark.parametrize("seed", SEEDS)
def test_both_directions_agree_with_numpy(tmp_path, seed):
    case = RandomMap(seed)
    (path := tmp_path / "random.map").write_text(text := case.text())
    save(case.whole, tmp_path / "whole/model.safetensors")
    (tmp_path / "whole/config.json").write_text("{}")
    for rank, tensors in enumerate(case.ranks.values()):
        save(tensors, tmp_path / f"ranks/rank_{rank}.safetensors")
    common = ["--config", tmp_path / "whole/config.json", "--no-sync", "--memory", case.rng.choice(["4KiB", "8MiB"])]

    degrees = ["--from-tp", case.tp, "--from-pp", case.pp, "--from-ep", case.ep]
    cli("apply", path, tmp_path / "ranks", *degrees, *common, "-o", tmp_path / "gathered")
    assert_equal(tmp_path / "gathered/model.safetensors", case.whole, text)

    degrees = ["--tp", case.tp, "--pp", case.pp, "--ep", case.ep]
    cli("apply", path, tmp_path / "whole", "--reverse", *degrees, *common, "-o", tmp_path / "split")
    for rank, tensors in enumerate(case.ranks.values()):
        name = f"rank_{rank}" if len(case.ranks) > 1 else "model"
        assert_equal(tmp_path / f"split/{name}.safetensors", tensors, text)


def test_the_seeds_use_every_operation_with_pp_and_ep_together():
    cases = [case for case in map(RandomMap, SEEDS) if min(case.tp, case.pp, case.ep) > 1]
    words = {word for case in cases for word in re.findall(r"\w+", case.text())}
    assert {*OPERATIONS.split(), "groups", "distinct"} <= words
