"""Values change only as asked, the config describes them, and advice is safe to follow."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import (
    answer,
    assert_same,
    cli,
    cli_json,
    copy,
    edit_config,
    logits,
    refused,
    source,
    tiny_model,
    weights,
    write_files,
)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def apply(tmp_path, tensor, operations):
    save_file({"w": tensor}, tmp_path / "in.safetensors")
    (tmp_path / "m.map").write_text(f"a -> b:\n  w: {operations}\n")
    return ["apply", tmp_path / "m.map", tmp_path / "in.safetensors", "-o", tmp_path / "out"]


@pytest.mark.parametrize(
    ("value", "dtype", "operations", "options"),
    [
        (1e5, torch.float32, "rename", "--dtype float16"),
        (-65520.0, torch.float32, 'cast("float16")', ""),
        (3.4e38, torch.float32, "transpose", "--dtype bfloat16"),
        (1e39, torch.float64, "rename", "--dtype float32"),
        (60000.0, torch.float16, "scale(2)", ""),
    ],
)
def test_a_finite_weight_never_becomes_infinite(tmp_path, value, dtype, operations, options):
    tensor = torch.ones(300, 7, dtype=dtype)
    tensor[211, 5] = value
    refused(*apply(tmp_path, tensor, operations), *options.split(), mentions=["w", "infinit"])


def test_a_weight_that_is_infinite_already_stays_so(tmp_path, out):
    tensor = torch.tensor([-torch.inf, 65519.0])
    cli(*apply(tmp_path, tensor, "rename"), "--dtype", "float16")
    assert_same(out, {"w": tensor.half()})


def test_keep_dtype_spares_what_it_names(tmp_path, out):
    model = tiny_model("llama", tmp_path / "model")
    command = ["convert", model, "--to", "hf", "--dtype", "bf16", "--keep-dtype", "*norm*", "--keep-dtype", "typo"]
    assert "'typo' matches no tensor" in cli(*command, "-o", out).stderr
    assert_same(out, {name: t if "norm" in name else t.bfloat16() for name, t in weights(model).items()})
    assert config_of(out)["dtype"] == "bfloat16"


def test_each_sub_config_keeps_the_dtype_of_its_own_part(tmp_path, out):
    stated = {"text_config": {"dtype": "bfloat16"}, "vision_config": {"dtype": "float16"}, "dtype": "float16"}
    model = write_files(tmp_path / "in", {"config.json": json.dumps(stated)})
    tensors = {"language_model.w": torch.ones(4).bfloat16(), "vision_tower.w": torch.ones(64).half()}
    save_file(tensors | {"text_projection.w": torch.ones(8)}, model / "model.safetensors")
    cli("convert", model, "--to", "hf", "-o", out)
    assert config_of(out) == stated
    refused("convert", model, "--to", "hf", "--set", "dtype=float32", "--force", "-o", out, mentions="--dtype float32")


@pytest.mark.parametrize("is_quantised", [False, True])
def test_only_a_quantised_model_has_scales(tmp_path, out, is_quantised):
    scales = {name: torch.tensor(0.1) for name in ("attn.k_scale", "attn.prob_scale", "b.weight_quantizer._scale")}
    weight = torch.ones(4).to(torch.float8_e4m3fn if is_quantised else torch.bfloat16)
    save_file(scales | {"b.weight": weight}, tmp_path / "model.safetensors")
    cli("convert", tmp_path / "model.safetensors", "--to", "hf", "--dtype", "bf16", "-o", out)
    assert {weights(out)[name].dtype for name in scales} == {torch.float32 if is_quantised else torch.bfloat16}


def test_a_cast_down_and_up_again_rounds(tmp_path, out):
    tensor = torch.tensor([1.001, 3.1415])
    cli(*apply(tmp_path, tensor, 'cast("bfloat16", from="float32"), cast("float32", from="bfloat16")'))
    assert_same(out, {"w": tensor.bfloat16().float()})


def test_casts_around_a_pad_take_the_dtype_that_is_there(tmp_path, out):
    operations = 'cast("bfloat16", from="float32"), pad(dim=0, to=4), cast("float32", from="bfloat16")'
    cli(*apply(tmp_path, torch.tensor([1.0, 3.0]).half(), operations))
    assert_same(out, {"w": torch.tensor([1.0, 3.0, 0.0, 0.0])})


def test_a_packed_axis_stays_last(tmp_path, out):
    packed = torch.arange(24, dtype=torch.uint8).view(2, 3, 4)
    refused(*apply(tmp_path, packed.view(torch.float4_e2m1fn_x2), "transpose"), mentions="two values in each byte")
    cli(*apply(tmp_path, packed.view(torch.float4_e2m1fn_x2), "transpose(0, 1)"))
    assert torch.equal(weights(out)["w"].view(torch.uint8), packed.transpose(0, 1))


def test_transformers_reads_the_rotary_base_after_a_scaling_is_set(out):
    case = source("report-rope-scaling-set")
    cli("convert", case, "--to", "hf", "--set", 'rope_scaling={"rope_type": "linear", "factor": 2.0}', "-o", out)
    wanted = {"rope_type": "linear", "factor": 2.0, "rope_theta": 700000.0}
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters == wanted


def moe(folder, **changes):
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=12, head_dim=8)
    return tiny_model("qwen3_moe", folder, **sizes | changes)


@pytest.mark.parametrize("word", ["false", "no", "off", "Off", "0"])
def test_no_spelling_of_false_is_true(tmp_path, out, word):
    model = moe(tmp_path / "model")
    fields = {key: json.dumps(value) for key, value in config_of(model).items()}
    fields |= dict(norm_topk_prob=word, use_sliding_window=word, sliding_window=16)
    (path := tmp_path / "model.yaml").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
    cli("convert", model, "--config", path, "--to", "megatron", "--format", "safetensors", "-o", out)
    args = json.loads((out / "framework_args.json").read_text())
    assert args["moe_router_pre_softmax"] is True and args["window_size"] is None


def test_an_invalid_byte_changes_nothing_else(tmp_path, out):
    model = copy(source("hf-tied"), tmp_path / "in")
    text = (model / "config.json").read_bytes().replace(b"{", '{"label": "模型", "note": "caf?",'.encode(), 1)
    (model / "config.json").write_bytes(text.replace(b"caf?", b"caf\xe9"))
    assert "config.json has bytes that are not valid" in cli("convert", model, "--to", "hf", "-o", out).stderr
    assert (config_of(out)["label"], config_of(out)["note"]) == ("模型", "caf\ufffd")


def test_metas_unrecorded_rope_factor_is_asked_for(tmp_path, out):
    scaling = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
    scaling |= dict(original_max_position_embeddings=8192, rope_theta=500000.0)
    model, meta = tiny_model("llama", tmp_path / "model", rope_parameters=scaling), tmp_path / "meta"
    cli("convert", model, "--to", "meta", "--set", "rope_scaling_factor=32", "-o", meta)
    (meta / "config.json").unlink()
    assert "rope_scaling_factor=32" in cli("convert", meta, "--to", "hf", "-o", out).stderr
    cli("convert", meta, "--to", "hf", "--from-set", "rope_scaling_factor=32", "--force", "-o", out)
    assert torch.equal(logits(out), logits(model))


def test_qwens_window_is_read_from_args(tmp_path, out):
    model, shards = moe(tmp_path / "model", use_sliding_window=True, sliding_window=5), tmp_path / "shards"
    cli("convert", model, "--to", "megatron", "-o", shards)
    (shards / "config.json").unlink()
    cli("convert", shards, "--to", "hf", "-o", out)
    assert torch.equal(logits(out), logits(model))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("report-added-tokens-hint", []),
        ("report-added-tokens-cut", ["--from", "colossalai"]),
        ("report-added-tokens-in-padding", []),
    ],
)
def test_the_advice_on_added_tokens_keeps_them(out, case, options):
    command = ["convert", source(case), "--to", "hf", *options, "-o", out]
    message = refused(*command, mentions="--from-set vocab_size=53")
    assert "--from colossalai" not in message
    cli(*command, *re.search(r"--from-set \S+", message)[0].split())
    assert_same(out, answer(case))


@pytest.mark.parametrize(
    "files",
    [
        {"vocab.txt": "token\n" * 53},
        {"tokenizer.model": "\n\x03\n\x01a" * 53 + "\x12\x00"},
        {"added_tokens.json": '{"<tool>": 52}'},
        {"tokenizer_config.json": '{"added_tokens_decoder": {"52": {}}}'},
        {"tokenizer.json": json.dumps({"model": {"vocab": [["a", 0.0]] * 53}})},
    ],
)
def test_any_of_the_tokenizers_files_protects_its_rows(tmp_path, out, files):
    folder = copy(source("report-added-tokens-cut"), tmp_path / "in")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    command = ["convert", folder, "--from", "colossalai", "--to", "hf"]
    assert "vocab_size=53" in cli(*command, "--dry-run").stderr
    write_files(folder, files)
    refused(*command, "-o", out, mentions="vocabulary of 53")
    assert "vocabulary of 53" in cli("diff", folder, answer("hf-tied"), "--from", "colossalai", status=2).stderr


def test_dropping_is_not_advised_for_a_part_of_the_model(tmp_path, out):
    model = tiny_model("llama", tmp_path / "model", attention_bias=True)
    for change in (dict(attention_bias=False), dict(attention_bias=True, num_hidden_layers=3)):
        message = refused("convert", edit_config(model, **change), "--to", "hf", "-o", out, mentions="the config")
        assert "--drop '" not in message


def test_lora_and_quantised_input_are_called_by_their_names(tmp_path, out):
    refused("convert", source("report-float8-scales-cast"), "--to", "megatron", "-o", out, mentions="quantised")
    state = {f"base_model.model.{name}": tensor for name, tensor in weights(answer("hf-tied")).items()}
    adapter = load_file(source("report-adapter-folder") / "adapter_model.safetensors")
    folder = copy(source("hf-tied"), tmp_path / "in")
    save_file(state | adapter, folder / "model.safetensors")
    refused("convert", folder, "--to", "hf", "-o", out, mentions="LoRA")
    refused("apply", "megatron.llama", folder, "--reverse", "-o", out, mentions="LoRA")
    assert "quantised" in cli("convert", source("report-float8-scales-cast"), "--to", "hf", "-o", out).stderr


def test_hugging_faces_names_are_not_written_into_megatrons_files(out):
    refused("convert", source("hf-tied"), "--to", "hf", "--format", "megatron", "-o", out, mentions="--to megatron")


def test_diff_refuses_copies_that_differ(tmp_path, out):
    drifted = source("mishap-replica-differs")
    cli("convert", drifted, "--from", "colossalai", "--to", "hf", "--replicas", "first", "-o", out)
    assert "differ" in cli("diff", drifted, out, "--from", "colossalai", status=2).stderr
    assert cli_json("diff", drifted, out, "--from", "colossalai", "--replicas", "first")["equal"]
    # Here the store itself finds the copies, and in either checkpoint.
    index = {"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}
    folder = write_files(tmp_path / "twice", {"model.safetensors.index.json": json.dumps(index)})
    for value, (name, file) in enumerate(index["weight_map"].items()):
        save_file({name: torch.ones(2), "w": torch.full((2,), float(value))}, folder / file)
    assert "copies of w" in cli("diff", out, folder, status=2).stderr


def test_stated_degrees_hold_where_expert_ranks_have_different_names(tmp_path, out):
    (path := tmp_path / "m.map").write_text(
        "a -> b:\n  l.{i within pp}.e.{e within ep}: rename\n  s.{s over ep}: rename\n"
    )
    (ranks := tmp_path / "ranks").mkdir()
    for rank, (pp, ep) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        tensors = {"l.0.e.0": torch.tensor([pp, ep]), f"s.{ep}": torch.tensor([ep])}
        save_file(tensors, ranks / f"rank_{rank}.safetensors")
    cli("apply", path, ranks, "--from-tp", 1, "--from-pp", 2, "--from-ep", 2, "-o", out)
    wanted = {f"l.{pp}.e.{ep}": torch.tensor([pp, ep]) for pp in range(2) for ep in range(2)}
    assert_same(out, wanted | {f"s.{ep}": torch.tensor([ep]) for ep in range(2)})


def test_a_longer_list_on_one_stage_does_not_move_another_lists_layers(tmp_path, out):
    depths = {"text": 4, "vision": 8}
    save_file(
        {f"{tower}.{i}": torch.tensor([i]) for tower in depths for i in range(depths[tower])},
        tmp_path / "in.safetensors",
    )
    (path := tmp_path / "m.map").write_text(
        "a -> b:\n  text.{i within pp}: rename\n  on first stage:\n    vision.{i}: rename\n"
    )
    cli("apply", path, tmp_path / "in.safetensors", "--reverse", "--pp", 2, "-o", out)
    assert_same(load_file(out / "rank_1.safetensors"), {"text.0": torch.tensor([2]), "text.1": torch.tensor([3])})
