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
    # The manual lists these as beyond it: stacked experts on the tensor ranks, and arithmetic.
    del cases["vllm-qwen3moe-tp2-ep2"], cases["mishap-zero-centred-norms"]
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


def fused_on_each_rank(model, folder, tp):
    """What a trainer writes that puts each rank's q, k and v one after the other."""
    folder.mkdir()
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    for rank in range(tp):
        own = {
            name: tensor.chunk(tp)[rank].clone() if tensor.dim() > 1 else tensor
            for name, tensor in weights(model).items()
        }
        for name in [name for name in own if "q_proj" in name]:
            own[name.replace("q_proj", "qkv")] = torch.cat([own.pop(name.replace("q_", f"{x}_")) for x in "qkv"])
        torch.save(own, folder / f"rank_{rank}.pt")
    return folder


def test_ranks_that_fuse_their_own_heads_are_not_taken_for_groups(tmp_path, out):
    sizes = dict(num_attention_heads=8, num_key_value_heads=4, vocab_size=100)
    model, maps = tiny_model("llama", tmp_path / "model", **sizes), tmp_path / "maps"
    maps.mkdir()
    shards = fused_on_each_rank(model, tmp_path / "tp2", 2)
    assert "the framework `my-lab`" in cli("infer", shards, model, "-o", maps / "my-lab.map").stdout
    cli("convert", shards, "--from", "my-lab", "--to", "my-lab", "--tp", 4, "--maps", maps, "-o", out)
    wanted = fused_on_each_rank(model, tmp_path / "tp4", 4)
    assert_same(torch.load(out / "rank_3.pt"), torch.load(wanted / "rank_3.pt"))
    assert cli_json("inspect", model, "--maps", maps)["splits"]["my-lab.my_llama"] == {"tp": [1, 2, 4]}

    # With one group on each rank, nothing tells the two apart.
    assert "tied to tp 4" in cli("infer", wanted, model, "--force", "-o", maps / "my-lab.map").stderr
    refused(
        "convert", model, "--to", "my-lab", "--tp", 2, "--maps", maps, "-o", tmp_path / "x", mentions="did not tell"
    )


def test_resharding_by_a_draft_leaves_no_stale_args(tmp_path, out):
    case = "megatron-llama-tp2-pp2"
    maps = inferred(source(case), answer(case), tmp_path).parent
    said = cli("convert", source(case), "--to", "new", "--pp", 4, "--maps", maps, "-o", out).stderr
    assert "args are left out" in said
    cli("diff", out, answer(case), "--from", "megatron", "--from-pp", 4)


def matrices(*names, shape=(8, 8), dtype=torch.float32):
    return {name: (100 * torch.randn(shape)).to(dtype) for name in names}


def test_names_and_shapes_of_other_kinds_of_model(tmp_path):
    torch.manual_seed(0)
    fused, plain = matrices("qkv.w", shape=(24, 8)), matrices("a", "b")
    steps = matrices(*(f"net.{2 * n}.weight" for n in range(40)))
    pairs = [
        (fused, {f"p.{n}.w": part for n, part in enumerate(fused["qkv.w"].chunk(3))}),
        (fused, {f"l/{x}/kernel": part for x, part in zip("qkv", fused["qkv.w"].chunk(3), strict=True)}),
        (plain, {"l.α.w": plain["a"], "l.β.w": plain["b"]}),
        (steps, {f"layers.{n}.weight": tensor for n, tensor in enumerate(steps.values())}),
        [matrices("conv.weight", shape=(8, 8, 3, 3))] * 2,
        [matrices("codes", dtype=torch.int32)] * 2,
    ]
    for number, sides in enumerate(pairs):
        a, b = (saved(tmp_path / f"{number}-{at}", side) for at, side in enumerate(sides))
        (a / "config.json").write_text('{"hidden_size": 8}')
        assert cli_json("infer", a, b)["has_layout"], number
    refused("infer", saved(tmp_path / "odd", matrices("dense/kernel:0")), b, mentions="cannot hold the name")


def test_expert_ranks_that_were_not_stated_are_suspected(tmp_path, out):
    model = answer("megatron-qwen3moe-ep2")
    cli("convert", model, "--to", "megatron", "--ep", 2, "--format", "ranks", "-o", out)
    (out / "framework_args.json").unlink(missing_ok=True)
    assert "--from-ep" in cli("infer", out, model).stderr
    cli("infer", out, model, "--from-ep", 2)
    cli("diff", out, out, "--from-ep", 2)
