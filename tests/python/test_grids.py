"""Further axes and tensors' own dtypes, in files and in a trainer's save."""

import pickle
from types import SimpleNamespace
from unittest import mock

import mapc
import pytest
import torch
from support import answer, assert_same, cli, cli_json, refused, source, weights

CASE = "megatron-deepseekv3-tp2-ep2-etp1"
SETTINGS = dict(make_vocab_size_divisible_by=16, moe_grouped_gemm=True)
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def plan():
    return mapc.compile("megatron.deepseek_v3", answer(CASE), tp=2, ep=2, etp=1, set=SETTINGS)


@pytest.fixture
def shards():
    """Megatron's own state dicts. Its `args` need its classes, so those become stand-ins."""
    paths = sorted(source(CASE).glob("*/mp_rank_*/*.pt"))
    states = [load_without_classes(path)["model"] for path in paths]
    return [{name: tensor for name, tensor in state.items() if "_extra_state" not in name} for state in states]


def load_without_classes(path):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return mock.MagicMock() if module.startswith("megatron") else super().find_class(module, name)

    return torch.load(path, weights_only=False, pickle_module=SimpleNamespace(Unpickler=Unpickler, __name__="inert"))


def rank(number):
    return {"tp": number, "ep": number, "etp": 0}


def test_each_rank_loads_what_megatron_had(plan, shards):
    for number, wanted in enumerate(shards):
        live = {name: torch.full_like(tensor, 7) for name, tensor in wanted.items()}
        plan.load(live, answer(CASE), rank=rank(number))
        # Megatron pads the vocabulary with copies of the last row, and mapc with zeros.
        for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
            live[name], wanted[name] = live[name][:42], wanted[name][:42]
        assert_same(live, wanted)


def test_a_save_needs_just_the_grids_ranks_and_keeps_the_routers_dtype(plan, shards, out):
    plan.save(shards[0], out, rank=rank(0), dtype="float16")
    with pytest.raises(mapc.RankTimeoutError, match="tp 1.*ep 1"):
        plan.finish(out, timeout=0)
    plan.save(shards[1], out, rank=rank(1), dtype="float16")
    plan.finish(out)
    original = weights(answer(CASE))
    assert_same(out, {name: t if name.endswith("correction_bias") else t.half() for name, t in original.items()})


def test_a_rank_that_the_grid_lacks_is_refused(plan, shards, out):
    with pytest.raises(mapc.UsageError):
        plan.save(shards[0], out, rank={"tp": 0, "ep": 1, "etp": 0})
    assert not out.exists()


def test_dtype_spares_a_tensor_that_has_its_own(out):
    cli("convert", source(CASE), "--to", "hf", "--dtype", "float16", "-o", out)
    written = weights(out)
    assert torch.equal(written[BIAS], weights(answer(CASE))[BIAS]) and written[BIAS].dtype == torch.float32
    assert written["lm_head.weight"].dtype == torch.float16


@pytest.mark.parametrize(("tp", "ep", "etp", "files"), [(2, 2, 1, 2), (4, 2, 2, 4), (2, 4, 1, 4), (1, 2, 2, 4)])
def test_plain_rank_files_count_the_grids_processes(tmp_path, out, tp, ep, etp, files):
    degrees = dict(tp=tp, ep=ep, etp=etp)
    ranks = tmp_path / "ranks"
    flags = [word for axis, degree in degrees.items() for word in (f"--{axis}", degree)]
    cli("convert", source(CASE), "--to", "megatron", *flags, "--format", "safetensors", "-o", ranks)
    assert len(list(ranks.glob("rank_*"))) == files
    stated = [word for axis, degree in degrees.items() for word in (f"--from-{axis}", degree)]
    cli("convert", ranks, "--to", "hf", *stated, "-o", out)
    assert_same(out, answer(CASE))


def test_inspect_shows_the_further_axis():
    assert cli_json("inspect", source(CASE))["axes"] == {"etp": 1}


def test_degrees_that_megatrons_file_names_cannot_tell_apart_are_refused(out):
    refused("convert", answer(CASE), "--to", "megatron", "--etp", 2, "-o", out, mentions="cannot hold")
