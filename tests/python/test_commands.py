"""The command line on maps, plans and options. `tests/tools/check_corpus.py` covers the corpus itself."""

import json
import os
import pty
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    CORPUS,
    MAPC,
    ROOT,
    answer,
    assert_same,
    cli,
    cli_json,
    contents,
    copy,
    edit_config,
    logits,
    refused,
    source,
    tiny_model,
    weights,
)
from torch.distributed.checkpoint import FileSystemReader

TP2, MAP = "collie-llama-tp2", ROOT / "mappings/llama/collie.map"


def test_transformers_gives_the_logits_of_the_original(out):
    cli("apply", MAP, source("collie-llama-16bit-2023"), "-o", out)
    assert torch.equal(logits(out), logits(answer("collie-llama-16bit-2023")))


def test_the_default_output_lies_beside_the_input_with_its_tokenizer(tmp_path):
    checkpoint = copy(source(TP2), tmp_path / "чекпоинт 1")
    (checkpoint / "tokenizer.json").write_text("{}")
    before = contents(checkpoint)
    summary = cli("apply", MAP, ".", cwd=checkpoint).stdout
    assert "collie.llama at tp 2" in summary and "39 written, 4 dropped, 0 cast" in summary
    assert sorted(contents(tmp_path / "чекпоинт 1-hf")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert contents(checkpoint) == before


def test_a_map_without_layout_or_config_runs_both_ways(tmp_path, out):
    (tmp_path / "plan.map").write_text("collie.toy -> hf.toy: rename, concat(dim=0) over tp\n")
    (shards := tmp_path / "shards").mkdir()
    whole = torch.randn(24, 5)
    for rank, part in enumerate(whole.chunk(12)):
        torch.save({"w": part}, shards / f"rank_{rank}.pt")
    assert "shapes were not checked" in cli("apply", tmp_path / "plan.map", shards, "-o", out).stderr
    assert_same(out, {"w": whole})
    cli("apply", tmp_path / "plan.map", out, "--reverse", "--tp", 3, "--format", "torch", "-o", tmp_path / "back")
    assert torch.equal(torch.load(tmp_path / "back/rank_2.pt")["w"], whole[16:])


def test_the_one_line_map_is_told_what_it_gets_wrong(tmp_path, out):
    (tmp_path / "one.map").write_text("collie.llama -> hf.llama: rename, concat(dim=0) over tp\n")
    message = refused(
        "apply", tmp_path / "one.map", source(TP2), "-o", out, mentions=["o_proj", "input_layernorm", "other bytes"]
    )
    assert "q_proj" in message.partition("other bytes")[2] and "k_proj" in message.partition("other bytes")[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_mean_the_same(tmp_path, out, encoding):
    text = "# café\n" + MAP.read_text().replace("\n    ", "\n\t\t").replace("\n\t\t  ", "\n\t\t\t").replace(
        "\n  ", "\n\t"
    ).replace("\n", "  \r\n")
    (tmp_path / "my.map").write_bytes(text.encode(encoding))
    config = json.loads((source(TP2) / "config.json").read_text())
    (tmp_path / "config.yaml").write_bytes(
        "".join(f"{key}: {json.dumps(value)}\r\n" for key, value in config.items()).encode(encoding)
    )
    said = cli("apply", tmp_path / "my.map", source(TP2), "--config", tmp_path / "config.yaml", "-o", out).stderr
    assert "my.map has bytes that are not valid text" in said if encoding == "cp1252" else said == ""
    assert_same(out, answer(TP2))
    assert json.loads((out / "config.json").read_text()) == config


def test_a_plan_runs_and_refuses_another_model_or_mesh(tmp_path, out):
    plan = tmp_path / "llama.plan"
    cli("compile", MAP, "--config", source(TP2) / "config.json", "--tp", 2, "-o", plan)
    refused("apply", plan, source("collie-llama-tp2-pp2"), "-o", out, mentions=["the plan is for tp 2", "pp 2"])
    refused(
        "apply",
        plan,
        edit_config(copy(source(TP2), tmp_path / "other"), num_hidden_layers=3),
        "-o",
        out,
        mentions="another model",
    )
    cli("apply", plan, source(TP2), "-o", out)
    assert_same(out, answer(TP2))
    assert cli_json("apply", plan, out, "--reverse")["mesh"]["tp"] == 2
    plan.write_bytes(plan.read_bytes().replace(b'"tp":2', b'"tp":4', 1))
    refused("apply", plan, source(TP2), "-o", tmp_path / "again", mentions="checksum")


def test_shards_have_an_index_that_transformers_reads(out):
    cli("convert", source(TP2), "--to", "hf", "--max-shard-size", "20kB", "--memory", "4KiB", "-o", out)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 3
    assert torch.equal(logits(out), logits(answer(TP2)))


@pytest.mark.parametrize("to", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_as_torch_does(tmp_path, out, to):
    patterns = torch.randint(-(2**63), 2**63 - 1, (1 << 16,), generator=torch.Generator().manual_seed(0))
    tensors = {str(dtype): patterns.view(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)} | {
        "double": torch.randn(9999, dtype=torch.float64)
    }
    for name, tensor in tensors.items():
        tensors[name] = tensor[tensor.to(getattr(torch, to)).isfinite() | tensor.isinf()]
    save_file(tensors | {"count": patterns}, tmp_path / "model.safetensors")
    cli("convert", tmp_path / "model.safetensors", "--to", "hf", "--dtype", to, "-o", out)
    assert_same(out, {name: tensor.to(getattr(torch, to)) for name, tensor in tensors.items()} | {"count": patterns})


def test_unclaimed_tensors_are_kept_or_dropped_on_request(tmp_path, out):
    arguments = ["convert", source("mishap-value-head"), "--to", "hf"]
    assert cli_json(*arguments, "--drop", "v_head.*", "-o", out)["dropped"] == [
        "v_head.summary.weight",
        "v_head.summary.bias",
    ]
    assert_same(out, answer("hf-tied"))
    cli(*arguments, "--keep", "v_head.*", "--force", "-o", out)
    original = torch.load(source("mishap-value-head") / "pytorch_model.bin")
    assert_same(out, {name: tensor for name, tensor in original.items() if name != "lm_head.weight"})


def test_drifted_replicas_are_accepted_on_request_and_measured(out):
    first, second = (torch.load(source("mishap-replica-differs") / f"rank_{rank}.pt") for rank in (0, 1))
    name = next(name for name in first if "norm" in name and not torch.equal(first[name], second[name]))
    warning = cli("convert", source("mishap-replica-differs"), "--to", "hf", "--replicas", "first", "-o", out).stderr
    assert float(warning.partition("by up to ")[2].split()[0]) == pytest.approx(
        (first[name].double() - second[name]).abs().max().item(), 1e-3
    )
    assert torch.equal(weights(out)[name], first[name])


def test_force_replaces_a_checkpoint_and_nothing_else(tmp_path, out):
    arguments = ["convert", copy(source(TP2), tmp_path / "run/in"), "--to", "hf", "-o"]
    cli(*arguments, out, "--max-shard-size", "20kB")
    refused(*arguments, out, mentions="--force")
    cli(*arguments, out, "--force")
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]
    (out / "notes.txt").write_text("mine")
    refused(*arguments, out, "--force", mentions="notes.txt")
    (tmp_path / "link").symlink_to(tmp_path / "run/in")
    for place in ("run/in", "run", "run/in/global_step0", "link"):
        refused(*arguments, tmp_path / place, "--force", mentions="holds the input")


def test_the_working_folder_can_be_the_output(out):
    out.mkdir()
    cli("convert", source(TP2), "--to", "hf", "--max-shard-size", "20kB", "-o", ".", cwd=out)
    cli("convert", source(TP2), "--to", "hf", "--force", "-o", ".", cwd=out)
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


def test_a_dry_run_writes_nothing(tmp_path, out):
    assert cli_json("convert", source(TP2), "--to", "megatron", "--dry-run", "-o", out)["bytes"] > 70_000
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("case", "options", "mentions"),
    [
        (TP2, "--to collie --tp 3", "--tp can be 1, 2"),
        (TP2, "--to megatron --pp 3", "--pp can be 1, 2, 4"),
        ("megatron-mixtral-ep2", "--to megatron --ep 5", "--ep can be 1, 2, 3, 4, 6, 12"),
        ("meta-llama3-theta-tp2", "--to collie", "rope_theta"),
        ("megatron-qwen3-tp2", "--to collie", "no built-in map between collie and qwen3"),
        ("collie-llama-16bit", "--to hf", "--from hf or --from collie"),
        (TP2, "--to hf --tp 2", "never split"),
        (TP2, "--to megatorn", "did you mean `megatron`"),
        (TP2, "--to megatron --set transformer_imp=local", "did you mean `transformer_impl`"),
        (TP2, "--to hf --from-tp 4", "the checkpoint has tp 2"),
        (TP2, "--to hf --dtype int8", "cannot cast"),
        (TP2, "--to collie --tp 0", "at least 1"),
        ("hf-tied", "--to hf --optimizer", "no Adam moments"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(out, case, options, mentions):
    refused("convert", source(case), *options.split(), "-o", out, mentions=mentions)


def megatron_with(folder, case, **changes):
    cli("convert", answer(case), "--to", "megatron", "-o", folder)
    path = next(folder.rglob("*.pt"))
    saved = torch.load(path, weights_only=False)
    vars(saved["args"]).update(changes)
    torch.save(saved, path)
    return folder


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        (dict(rotary_percent=0.5), "rotary_percent"),
        (dict(attention_output_gate=True), "attention_output_gate"),
        (dict(normalization="LayerNorm"), "normalization"),
        (dict(rotary_base=5), "rope_theta"),
        (dict(moe_router_load_balancing_type="sinkhorn"), "sinkhorn"),
        (dict(moe_router_load_balancing_type=["aux_loss", "sinkhorn"]), "sinkhorn"),
    ],
)
def test_megatron_options_that_change_the_meaning_are_refused(tmp_path, out, change, mentions):
    checkpoint = megatron_with(tmp_path / "in", "megatron-mixtral-ep2", **change)
    refused("convert", checkpoint, "--to", "hf", "-o", out, mentions=mentions)


def test_megatrons_args_that_may_mislead_draw_warnings(tmp_path, out):
    changes = dict(tokenizer_type="NullTokenizer", use_rope_scaling=True, rope_scaling_factor=32.0)
    (megatron_with(tmp_path / "in", TP2, **changes) / "config.json").unlink()
    warnings = cli("convert", tmp_path / "in", "--to", "hf", "-o", out).stderr
    assert "NullTokenizer has one token beyond" in warnings and "scales rope by 8" in warnings


def test_a_resharded_release_skips_no_data(tmp_path, out):
    cli("convert", megatron_with(tmp_path / "in", TP2, consumed_train_samples=99), "--to", "megatron", "-o", out)
    assert torch.load(next(out.rglob("*.pt")), weights_only=False)["args"].consumed_train_samples == 0


def test_transformer_engines_norms_get_their_extra_state(out):
    cli("convert", answer("megatron-qwen3moe-ep2"), "--to", "megatron", "--format", "dcp", "-o", out)
    keys = FileSystemReader(out / "release").read_metadata().state_dict_metadata
    norms = {key.partition("._extra_state/")[0].rpartition(".")[2] for key in keys if "norm._extra_state/" in key}
    assert norms == {"final_layernorm", "q_layernorm", "k_layernorm", "pre_mlp_layernorm"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", dict(sliding_window=8)),
        ("qwen2", {}),
        ("qwen3", dict(head_dim=16)),
        ("mixtral", {}),
        ("qwen3_moe", dict(num_experts=9, moe_intermediate_size=12)),
    ],
)
def test_megatrons_args_alone_give_the_family_and_its_config(tmp_path, out, family, changes):
    model = tiny_model(family, tmp_path / "model", **changes)
    cli("convert", model, "--to", "megatron", "--tp", 2, "--pp", 2, "-o", tmp_path / "shards")
    (tmp_path / "shards/config.json").unlink()
    cli("convert", tmp_path / "shards", "--to", "hf", "-o", out)
    assert json.loads((out / "config.json").read_text())["model_type"] == family
    assert torch.equal(logits(out), logits(model))


def test_resharding_zero_centred_norms_does_not_round(tmp_path, out):
    cli("convert", source("mishap-zero-centred-norms"), "--to", "megatron", "--tp", 1, "--pp", 2, "-o", out)
    ours, theirs = (
        torch.load(next(folder.rglob("mp_rank_00_001/*.pt")), weights_only=False)
        for folder in (out, source("mishap-zero-centred-norms"))
    )
    assert ours["args"].layernorm_zero_centered_gamma
    assert_same(
        *(
            {name: tensor for name, tensor in saved["model"].items() if "norm" in name and name.endswith("weight")}
            for saved in (ours, theirs)
        )
    )


def test_more_padding_than_the_formula_is_refused(tmp_path, out):
    stale = edit_config(copy(source("colossalai-gpt2-tp2"), tmp_path / "in"), vocab_size=100)
    refused("convert", stale, "--to", "hf", "-o", out, mentions="added tokens")


def test_meta_repeats_key_and_value_heads_across_ranks(tmp_path, out):
    cli("convert", answer("meta-llama-tp2"), "--to", "meta", "--tp", 4, "-o", out)
    for rank in range(4):
        ours, theirs = (
            torch.load(out / f"consolidated.0{rank}.pth"),
            torch.load(source("meta-llama-tp2") / f"consolidated.0{rank // 2}.pth"),
        )
        assert all(
            torch.equal(ours[f"layers.3.attention.{name}.weight"], theirs[f"layers.3.attention.{name}.weight"])
            for name in ("wk", "wv")
        )
    cli("convert", out, "--to", "hf", "-o", tmp_path / "back")
    assert_same(tmp_path / "back", answer("meta-llama-tp2"))


@pytest.mark.parametrize("case", ["megatron-mixtral-ep2", "megatron-qwen3moe-ep2"])
def test_fused_experts_are_those_of_transformers_5(tmp_path, out, case):
    import transformers

    fused = transformers.AutoModelForCausalLM.from_pretrained(answer(case)).state_dict()
    cli("convert", source(case), "--to", "hf", "--set", "expert_weights=fused", "-o", out)
    assert_same(out, dict(fused))
    cli("convert", out, "--to", "hf", "--set", "expert_weights=separate", "-o", tmp_path / "separate")
    assert_same(tmp_path / "separate", answer(case))


def test_moments_follow_their_weights_into_shards_and_back(tmp_path, out):
    case = "deepspeed-zero3-dp2"
    cli("convert", source(case), "--to", "megatron", "--tp", 2, "--pp", 2, "--optimizer", "-o", tmp_path / "shards")
    cli("convert", tmp_path / "shards", "--to", "hf", "--optimizer", "-o", out)
    assert_same(*(load_file(folder / "optimizer.safetensors") for folder in (out, answer(case))))


def test_inspect_opens_every_intact_case_and_check_agrees_with_convert():
    for path in CORPUS.glob("*/case.json"):
        case, folder = json.loads(path.read_text()), path.parent / "input"
        if case.get("job") == "average":
            continue  # Its input is a folder of checkpoints.
        if case.keys() & {"args", "job"}:
            # These depend on the options of their own command.
            assert cli("inspect", folder, status=None).returncode == 0 or case["expect"] == "refuse", folder
            continue
        if case["expect"] == "convert":
            found = cli_json("inspect", folder)
            assert found["bytes"] > 0 and bool(found["maps"]) == (case["family"] != "phi"), folder
        assert bool(cli_json("check", folder, status=int(case["expect"] == "refuse"))["faults"]) == (
            case["expect"] == "refuse"
        ), folder


def test_inspect_folds_layers():
    found = cli_json("inspect", source("megatron-llama-tp2-pp2"))
    assert (found["store"], found["mesh"]["tp"], found["mesh"]["pp"], found["step"], found["maps"]) == (
        "megatron",
        2,
        2,
        1,
        ["megatron.llama"],
    )
    assert "decoder.layers.*.mlp.linear_fc1.weight" in [tensor["name"] for tensor in found["tensors"]]


def test_check_reports_every_fault_in_one_run(tmp_path):
    folder = copy(source("mishap-replica-differs"), tmp_path / "in")
    state = torch.load(folder / "rank_1.pt")
    state["lm_head.weight"][3, 3] = float("inf")
    state["model.layers.1.mlp.up_proj.weight"][:] = 0.123
    torch.save(state, folder / "rank_1.pt")
    raw = bytearray((folder / "rank_1.pt").read_bytes())
    raw[raw.index(b"\xfc\x3d" * 64)] ^= 1
    (folder / "rank_1.pt").write_bytes(raw)
    faults = " ".join(fault["message"] for fault in cli_json("check", folder, status=1)["faults"])
    assert all(word in faults for word in ("checksum", "infinity in lm_head.weight", "post_attention_layernorm"))


def test_errors_are_json_on_request_and_names_cannot_drive_the_terminal(tmp_path, out):
    folder = copy(answer(TP2), tmp_path / "in")
    save_file(weights(folder) | {"evil\x1b[2J\x9bname": torch.ones(1)}, folder / "model.safetensors")
    failed = cli("convert", folder, "--to", "hf", "--json", "-o", out, status=2)
    assert json.loads(failed.stdout)["error"] == "map"
    tools = [("inspect", folder), ("diff", folder, answer(TP2)), ("infer", folder, folder), ("check", folder)]
    for done in (failed, *(cli(*command, status=None) for command in tools)):
        assert "evil" in done.stdout + done.stderr and not {"\x1b", "\x9b"} & set(done.stdout + done.stderr)


def test_a_terminal_gets_a_progress_bar(tmp_path, out):
    save_file({"w": torch.zeros(1 << 25)}, tmp_path / "model.safetensors")
    reader, terminal = pty.openpty()
    command = [
        MAPC,
        "convert",
        tmp_path / "model.safetensors",
        "--to",
        "hf",
        "--dtype",
        "float64",
        "--memory",
        "4KiB",
        "-o",
        out,
    ]
    with subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        seen = b""
        while b"/268.44 MB" not in seen:
            seen += os.read(reader, 4096)
        process.terminate()


def test_completions_and_the_manual_know_the_options(tmp_path):
    assert "--max-shard-size" in cli("completions", "bash").stdout
    cli("man", tmp_path)
    assert r"max\-shard\-size" in (tmp_path / "mapc-convert.1").read_text()


@pytest.mark.parametrize(
    "target", ["megatron --tp 2", "megatron --format dcp", "colossalai --pp 2", "meta", "collie --pp 2"]
)
def test_force_replaces_whatever_mapc_wrote(tmp_path, out, target):
    model = tiny_model("llama", tmp_path / "model", vocab_size=102)
    cli("convert", model, "--to", *target.split(), "-o", out)
    cli("convert", model, "--to", "hf", "--force", "-o", out)
    assert_same(out, model)


def test_options_that_change_meaning_travel_with_any_format(tmp_path, out):
    model, shards = tiny_model("llama", tmp_path / "model"), tmp_path / "shards"
    convert = ["convert", model, "--to", "megatron", "--format", "safetensors", "-o", shards, "--set"]
    refused(*convert, "rotary_interleaved=no", mentions="true or false")
    cli(*convert, "rotary_interleaved=true")
    cli("convert", shards, "--to", "hf", "-o", out)
    assert_same(out, model)
    assert not (out / "framework_args.json").exists()


@pytest.mark.parametrize("framework", ["megatron", "meta"])
def test_a_config_may_not_add_rope_scaling_to_the_checkpoints_own_record(tmp_path, out, framework):
    cli("convert", tiny_model("llama", tmp_path / "model"), "--to", framework, "-o", shards := tmp_path / "shards")
    scaling = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
    edit_config(shards, rope_scaling=scaling | dict(rope_type="llama3"))
    refused("convert", shards, "--to", "hf", "-o", out, mentions="rope_scaling")


def test_select_is_refused_where_it_would_do_nothing(out):
    refused(
        "convert",
        source("deepspeed-zero2-aligned-dp3"),
        "--select",
        "ema",
        "--to",
        "hf",
        "-o",
        out,
        mentions="--select ema",
    )


@pytest.mark.parametrize("start", ["model-", "model_"])
def test_one_shard_stands_for_all_without_an_index(tmp_path, out, start):
    folder = copy(source("hf-safetensors-sharded"), tmp_path / "in")
    next(folder.glob("*.index.json")).unlink()
    first, *_, last = (
        path.rename(folder / path.name.replace("model-", start)) for path in sorted(folder.glob("model-*"))
    )
    cli("convert", first, "--to", "hf", "-o", out)
    assert_same(out, answer("hf-safetensors-sharded"))
    last.unlink()
    refused("convert", first, "--to", "hf", "-o", tmp_path / "again", mentions="other shards may be missing")
