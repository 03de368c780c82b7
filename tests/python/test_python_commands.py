"""convert, inspect, check and diff as Python's functions."""

import inspect
import re
import typing

import mapc
import pytest
import torch
from mapc._spelling import in_python
from safetensors.torch import save_file
from support import ROOT, answer, assert_same, cli, cli_json, copy, source, weights

CASE = "collie-llama-tp2"
SPELLINGS = {"from": "source", "axis": "axes", "from_axis": "from_axes", "no_sync": "sync"}


@pytest.mark.parametrize("command", ["convert", "inspect", "check", "diff"])
def test_a_function_takes_every_option_of_its_command(command):
    options = {
        name.replace("-", "_") for name in re.findall(r"^ +(?:-\w, )?--([a-z-]+)", cli(command, "-h").stdout, re.M)
    }
    wanted = {SPELLINGS.get(name, name) for name in options - {"help", "json", "quiet"}}
    assert len(wanted) > 10 and wanted <= inspect.signature(getattr(mapc, command)).parameters.keys()
    flags = [f"--{name.replace('_', '-')}" for name in options - {"help", "json", "quiet", "no_sync", "output"}]
    assert [flag for flag in flags if in_python(flag) == flag] == []


def test_a_report_has_the_fields_of_its_type(out):
    report = mapc.convert(source(CASE), dry_run=True, threads=1, device="cpu", replicas="first", output=out)
    assert report.keys() == typing.get_type_hints(mapc.Report).keys() and report["dry_run"] and not out.exists()


@pytest.mark.parametrize("map", ["collie.llama", ROOT / "mappings/llama/collie.map", ROOT / "examples/llama.plan"])
def test_convert_by_one_map(map, out):
    mapc.convert(source(CASE), map=map, output=out)
    assert_same(out, answer(CASE))
    with pytest.raises(mapc.UsageError, match="leave out `to`"):
        mapc.convert(source(CASE), "megatron", map=map, output=out)


def test_convert_by_a_maps_text_in_reverse(out):
    mapc.convert(answer(CASE), map="a -> b:\n  x.* -> *: rename", reverse=True, output=out)
    assert_same(out, {f"x.{name}": tensor for name, tensor in weights(answer(CASE)).items()})


def test_inspect_gives_what_the_command_prints():
    found = mapc.inspect(source(CASE))
    assert (found.mesh["tp"], found.model_type, found.maps) == (2, "llama", ["collie.llama"])
    assert sum(group.copies for group in found.tensors) == 86 and f"{found}\n" == cli("inspect", source(CASE)).stdout


@pytest.mark.parametrize("case", [CASE, "megatron-qwen3moe-ep2"])
def test_inspect_lists_the_degrees_that_convert_takes(case, out):
    splits = next(axes for name, axes in mapc.inspect(answer(case)).splits.items() if name.startswith("megatron."))
    for axis in ("tp", "pp", "ep"):
        taken = []
        for degree in range(1, 14):
            try:
                mapc.convert(answer(case), "megatron", format="torch", dry_run=True, output=out, **{axis: degree})
                taken.append(degree)
            except mapc.MapcError:
                pass
        assert splits.get(axis, [1]) == taken, axis


def test_check_returns_faults(tmp_path):
    assert mapc.check(source(CASE)) and mapc.check(ROOT / "mappings/llama/collie.map").faults == []
    broken = copy(answer(CASE), tmp_path / "broken")
    tensors = weights(broken)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * torch.nan}, broken / "model.safetensors")
    findings = mapc.check(broken)
    assert not findings and "NaN or infinity in model.norm.weight" in findings.faults[0].message


def test_diff_names_the_repair():
    case = "collie-llama-16bit"
    found = mapc.diff(source(case), answer(case))
    rearranged = [one for one in found.differences if one.kind == "rearranged"]
    assert not found.equal and rearranged[0].exact and rearranged[0].distance.unequal == 0
    assert found.tensors_equal == cli_json("diff", source(case), answer(case), status=1)["tensors_equal"]
    assert mapc.diff(source(case), answer(case), source="collie").equal
    with pytest.raises(TypeError, match="equal"):
        bool(found)
    with pytest.raises(mapc.UsageError, match="`atol`"):
        mapc.diff(source(case), answer(case), atol=-1)


def test_errors_and_warnings_spell_options_as_arguments(out):
    with pytest.raises(mapc.MapError, match="`tp` can be 1, 2") as raised:
        mapc.convert(answer(CASE), "collie", tp=5, output=out)
    assert "--tp" not in str(raised.value) + str(raised.value.diagnostics)
    with pytest.warns(mapc.MapcWarning, match="base=FOLDER checks"):
        report = mapc.convert(source("deepspeed-phi-zero3-dp3"), output=out)
    assert "--base" not in str(report["warnings"])


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("say which: --from hf or --from collie", 'say which: source="hf" or source="collie"'),
        ("add --from-set tie_word_embeddings=false, or", 'add from_set={"tie_word_embeddings": False}, or'),
        ("--set expert_weights=separate", 'set={"expert_weights": "separate"}'),
        ("use --keep 'v_head.*' or --force", 'use keep=["v_head.*"] or force=True'),
        ("--dtype takes float64; pass --config FILE", "`dtype` takes float64; pass config=FILE"),
        ("`--select .` takes everything", '`select="."` takes everything'),
        ("hub/models--org--to x, and --use-distributed-optimizer", None),
        ("run `mapc convert --optimizer` on it", None),
    ],
)
def test_spelling(message, wanted):
    assert in_python(message) == (wanted or message)
