"""infer. Its maps are applied to what frameworks wrote, and to models that it has not seen."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support import CORPUS, answer, assert_same, cli, cli_json, copy, refused, source, tiny_model, weights


def saved(folder, tensors):
    folder.mkdir()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def inferred(a, b, folder, *options):
    cli("infer", a, b, *options, "-o", folder / "new.map")
    return folder / "new.map"


class WithoutMegatron:
    """Stands in for `pickle`. The args in a rank's file have classes of releases that are not installed."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return (lambda *_: None) if module.startswith("megatron") else super().find_class(module, name)


def tensors_of_rank(path):
    file = torch.load(path, weights_only=False, pickle_module=WithoutMegatron)
    chunks = [(key, chunk) for key, chunk in file.items() if key.startswith("model")]
    return {
        (key, name): tensor for key, chunk in chunks for name, tensor in chunk.items() if "_extra_state" not in name
    }


def inferable():
    cases = {path.parent.name: json.loads(path.read_text()) for path in sorted(CORPUS.glob("*/case.json"))}
    # Its ranks have unequal numbers of stacked experts.
    del cases["vllm-qwen3moe-tp2-ep2"]
    return [
        name for name, case in cases.items() if case["expect"] == "convert" and not case.keys() & {"args", "job", "to"}
    ]


@pytest.mark.parametrize("case", inferable())
def test_infer_writes_a_short_exact_map(tmp_path, out, case):
    written = inferred(source(case), answer(case), tmp_path)
    assert len(written.read_text().splitlines()) <= (90 if case.endswith("vl-bridge") else 80)
    cli("apply", written, source(case), "-o", out)
    assert_same(out, answer(case))
    assert cli("check", written).stderr == ""
    cli("fmt", "--check", written)


@pytest.mark.parametrize(
    ("case", "degrees"),
    [
        ("megatron-deepseekv3-mtp-pp2", ["--pp", 2]),
        ("megatron-deepseekv3-tp2-ep2-etp1", ["--tp", 2, "--ep", 2]),
        ("megatron-llama-layout", ["--pp", 2, "--vp", 2]),
        ("megatron-mixtral-ep2", ["--tp", 2, "--ep", 2]),
    ],
)
def test_backwards_it_writes_what_megatron_did(tmp_path, out, case, degrees):
    cli("apply", inferred(source(case), answer(case), tmp_path), answer(case), "--reverse", *degrees, "-o", out)
    theirs, ours = (sorted(folder.rglob("model_optim_rng.pt")) for folder in (source(case), out))
    assert [path.parent.name for path in ours] == [path.parent.name for path in theirs]
    for own, original in zip(ours, theirs, strict=True):
        assert_same(tensors_of_rank(own), tensors_of_rank(original))


def test_the_draft_holds_for_another_model_and_other_degrees(tmp_path, out):
    case, maps = "megatron-llama-te-tp2-pp2", tmp_path / "maps"
    maps.mkdir()
    inferred(source(case), answer(case), maps)
    sizes = dict(num_hidden_layers=12, num_attention_heads=12, num_key_value_heads=6, head_dim=10, vocab_size=150)
    model = tiny_model("llama", tmp_path / "model", torch.bfloat16, **sizes)
    cli("convert", model, "--to", "new", "--tp", 3, "--pp", 4, "--maps", maps, "-o", out)
    # The built-in map, which Megatron's own files have proven, reads it.
    cli("convert", out, "--from", "megatron", "--from-pp", 4, "--to", "hf", "-o", tmp_path / "back")
    assert_same(tmp_path / "back", model)
    refused("convert", model, "--to", "new", "--ep", 2, "--maps", maps, "-o", tmp_path / "x", mentions="inferred at")


def test_without_a_config_there_is_no_layout(tmp_path):
    case = "megatron-llama-args-only"
    assert "with --config, one is drafted" in cli("infer", source(case), answer(case)).stderr
    assert "layout hf." in cli("infer", source(case), answer(case), "--config", answer(case)).stdout


def test_an_inferred_map_runs_backwards_and_names_the_configs_fields(tmp_path, out):
    cli("infer", answer("colossalai-gpt2-tp2"), source("colossalai-gpt2-tp2"), "-o", tmp_path / "new.map")
    assert "config.vocab_size" in (tmp_path / "new.map").read_text()
    cli(
        "apply",
        tmp_path / "new.map",
        answer("colossalai-gpt2-tp2"),
        "--reverse",
        "--tp",
        2,
        "--format",
        "torch",
        "-o",
        out,
    )
    assert_same(torch.load(out / "rank_1.pt"), torch.load(source("colossalai-gpt2-tp2") / "rank_1.pt"))


def test_what_it_failed_to_match_is_not_dropped(tmp_path, out):
    tensors = weights(answer("hf-tied"))
    a = saved(tmp_path / "a", tensors | {"scrambled": torch.randn(8, 8)})
    b = saved(
        tmp_path / "b", {f"x.{name}": tensor.t() for name, tensor in tensors.items()} | {"head": torch.randn(8, 8)}
    )
    found = cli_json("infer", a, b, "-o", tmp_path / "new.map", status=1)
    assert (found["unexplained"], found["unmatched"], found["dropped"]) == (["head"], ["scrambled"], [])
    refused("apply", tmp_path / "new.map", a, "-o", out, mentions="no rule claims scrambled")


def test_a_match_among_equal_values_is_marked(tmp_path):
    a = copy(answer("hf-tied"), tmp_path / "a")
    tensors = {name: torch.ones_like(tensor) if "norm" in name else tensor for name, tensor in weights(a).items()}
    save_file(tensors, a / "model.safetensors")
    text = cli("infer", a, saved(tmp_path / "b", {f"x.{name}": tensor for name, tensor in tensors.items()})).stdout
    marked = [line.split(":")[0].strip() for line in text.splitlines() if "matched by name" in line]
    assert marked == [
        "model.norm.weight -> x.model.norm.weight",
        "input_layernorm.weight",
        "post_attention_layernorm.weight",
    ]


def test_layers_of_two_kinds_under_one_name(tmp_path, out):
    torch.manual_seed(0)
    tensors = {f"layers.{n}.{name}": torch.randn(12, 20) for n in range(12) for name in "abc"}
    turned = {
        name: tensor.t() if name.endswith("a") and int(name.split(".")[1]) % 3 else tensor
        for name, tensor in tensors.items()
    }
    a, b = saved(tmp_path / "a", tensors), saved(tmp_path / "b", turned)
    written = inferred(a, b, tmp_path)
    assert "if i in [0, 3, 6, 9]:" in written.read_text() and len(written.read_text().splitlines()) <= 12
    cli("apply", written, a, "-o", out)
    assert_same(out, b)
