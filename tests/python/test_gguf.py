"""GGUF's files, options and refusals. llama.cpp's `gguf` package and its converter's files give the answers."""

import json
import struct
from operator import methodcaller

import gguf
import mapc
import numpy as np
import pytest
import torch
from llama_cpp_cases import TEMPLATE, TOKENS, model_with_tokenizer, pieces
from support import answer, assert_same, cli, cli_json, copy, edit_config, refused, source, weights, write_files
from test_workers import workers

LLAMA, GEMMA, QWEN, EXPERTS = "gguf-llama3-q8_0", "gguf-gemma3-bf16", "gguf-qwen3-tied-bf16", "gguf-qwen3moe-f16"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def theirs(case):
    return answer(case) / "model.gguf"


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def messages(*arguments):
    return " ".join(warning["message"] for warning in cli_json(*arguments)["warnings"])


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_blocks_have_the_bytes_and_the_values_of_llama_cpps_package(tmp_path, file, out, kind):
    original, scheme = tmp_path / "hf", gguf.GGMLQuantizationType[kind]
    experts = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=96, norm_topk_prob=True)
    model_with_tokenizer(original, "qwen3_moe", "qwen2", torch.bfloat16, **experts)
    cli("convert", original, "--to", "gguf", "--dtype", "f32", "-o", dense := tmp_path / "dense.gguf")
    # Shards of 48 columns end in the middle of a block, and the small memory makes many tiles.
    cli("convert", original, "--to", "megatron", "--tp", 2, "-o", shards := tmp_path / "shards")
    report = cli_json("convert", shards, "--to", "gguf", "--quantize", kind, "--memory", "16KiB", "-o", file)
    ours, errors = tensors_of(file), {}
    for name, tensor in tensors_of(dense).items():
        if tensor.data.ndim == 1 or "gate_inp" in name:
            assert ours[name].tensor_type == gguf.GGMLQuantizationType.F32
        else:
            assert np.array_equal(ours[name].data, gguf.quantize(tensor.data, scheme)), name
            error = gguf.dequantize(ours[name].data, scheme) - tensor.data
            errors[name] = np.linalg.norm(error) / np.linalg.norm(tensor.data)
    worst = max(errors, key=errors.get)
    assert report["largest_error"] == dict(tensor=worst, relative=pytest.approx(errors[worst], rel=1e-3))
    assert keys_of(file)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]

    assert cli_json("convert", file, "--to", "hf", "-o", out)["dequantised"] == len(errors)
    decoded = gguf.dequantize(ours["blk.1.ffn_down_exps.weight"].data, scheme)
    assert np.array_equal(weights(out)["model.layers.1.mlp.experts.2.down_proj.weight"], decoded[2])


@pytest.mark.parametrize("case", [GEMMA, QWEN])
def test_the_converters_file_gives_the_original_weights(out, case):
    cli("convert", theirs(case), "--to", "hf", "--dtype", "bf16", "-o", out)
    assert_same(out, source(case))
    assert "no differences" in cli("diff", source(case), theirs(case)).stdout


def test_the_rope_scaling_is_solved_from_its_tensor_or_refused(tmp_path, file, out):
    cli("convert", theirs(LLAMA), "--to", "hf", "-o", out)
    wanted = json.loads((source(LLAMA) / "config.json").read_text())["rope_parameters"]
    assert json.loads((out / "config.json").read_text())["rope_scaling"] | dict(rope_theta=500000.0) == wanted

    unusual = wanted | dict(low_freq_factor=0.1, high_freq_factor=8.0)
    original = edit_config(copy(source(LLAMA), tmp_path / "hf"), rope_parameters=unusual)
    cli("convert", original, "--to", "gguf", "-o", file)
    back = ["convert", file, "--to", "hf", "-o", tmp_path / "back"]
    refused(*back, mentions=["rope_freqs.weight does not hold", "--config"])
    refused(*back, "--config", source(LLAMA), mentions="rope_freqs.weight does not hold")
    cli(*back, "--config", original)


def test_inspect_and_diff_see_the_blocks():
    found = cli_json("inspect", theirs(LLAMA))
    assert (found["store"], found["model_type"], found["maps"]) == ("gguf", "llama", ["gguf.llama"])
    assert found["dtypes"]["q8_0"] == sum(t.n_bytes for t in tensors_of(theirs(LLAMA)).values() if t.tensor_type == 8)
    differences = cli_json("diff", theirs(LLAMA), source(LLAMA), status=1)["differences"]
    assert {difference["kind"] for difference in differences} <= {"changed", "recast"}
    assert min(difference.get("similarity", 1) for difference in differences) > 0.999


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        (GEMMA, dict(query_pre_attn_scalar=24), "query_pre_attn_scalar"),
        (GEMMA, dict(layer_types=["sliding_attention", "full_attention"] * 3 + ["full_attention"]), "layer_types"),
        (GEMMA, dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (GEMMA, dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        (EXPERTS, dict(norm_topk_prob=False), "norm_topk_prob"),
        (LLAMA, dict(hidden_act="gelu"), "activation"),
        (LLAMA, dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "rope_scaling"),
        (LLAMA, dict(rope_parameters=dict(rope_type="yarn", factor=2.0, beta_fast=16)), "YaRN"),
        (LLAMA, dict(model_type="mistral", sliding_window=16), "--set max_position_embeddings=16"),
        (QWEN, dict(rope_parameters=dict(rope_type="llama3", factor=8.0)), "rope_scaling"),
        (QWEN, dict(use_sliding_window=True, sliding_window=16, max_window_layers=1), "sliding window"),
        (QWEN, dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, file, case, changes, cause):
    original = edit_config(copy(source(case), tmp_path / "hf"), **changes)
    refused("convert", original, "--to", "gguf", "-o", file, mentions=cause)


def test_the_advice_for_a_window_works_and_an_unknown_field_is_named(tmp_path, file):
    original = edit_config(copy(source(LLAMA), tmp_path / "hf"), model_type="mistral", sliding_window=16, logit_scale=2)
    assert "logit_scale" in messages(
        "convert", original, "--to", "gguf", "--set", "max_position_embeddings=16", "-o", file
    )
    assert keys_of(file)["llama.context_length"] == 16


def test_keys_have_their_types_however_the_config_spells_numbers(tmp_path, file):
    original = edit_config(
        copy(source(QWEN), tmp_path / "hf"), rope_parameters=dict(rope_theta=10000), num_hidden_layers=3.0
    )
    cli("convert", original, "--to", "gguf", "-o", file)
    fields = gguf.GGUFReader(file).fields
    assert [fields[f"qwen3.{key}"].types[0].name for key in ("rope.freq_base", "block_count")] == ["FLOAT32", "UINT32"]


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+"),
        lambda fields: fields["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
        lambda fields: fields["model"].update(ignore_merges=True),
        lambda fields: fields.update(normalizer=dict(type="Lowercase")),
    ],
)
def test_unknown_splitting_rules_need_a_name(tmp_path, file, change):
    edit_json(copy(source(QWEN), tmp_path / "hf") / "tokenizer.json", change)
    command = ["convert", tmp_path / "hf", "--to", "gguf", "-o", file]
    refused(*command, mentions="--set pre_tokenizer=NAME")
    cli(*command, "--set", "pre_tokenizer=falcon")
    assert keys_of(file)["tokenizer.ggml.pre"] == "falcon"
    assert "pre-tokenizer `falcon`" in messages("convert", file, "--to", "hf", "-o", tmp_path / "back")
    assert not (tmp_path / "back/tokenizer.json").exists()


def test_a_tokenizer_that_is_missing_or_not_the_models_is_refused(tmp_path, file):
    original = copy(source(GEMMA), tmp_path / "hf")
    command = ["convert", original, "--to", "gguf", "-o", file]
    for proto, cause in [
        (pieces(), "the embedding has only 340 rows"),
        (pieces(model_type="unigram", vocab_size=330), "type BPE"),
        (pieces(normalization_rule_name="nfkc", vocab_size=330), "normalises"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"IQ== 0\n", "not SentencePiece's"),
    ]:
        (original / "tokenizer.model").write_bytes(proto)
        refused(*command, mentions=cause)
    for name in ["tokenizer.model", "tokenizer_config.json"]:
        (original / name).unlink()
    write_files(original, {"special_tokens_map.json": "{}"})
    refused(*command, "--base", source(GEMMA), mentions="beside special_tokens_map.json")
    (original / "special_tokens_map.json").unlink()
    refused(*command, mentions="--base")
    cli(*command, "--base", source(GEMMA))
    assert keys_of(file)["tokenizer.ggml.tokens"] == keys_of(theirs(GEMMA))["tokenizer.ggml.tokens"]


def test_tokens_that_were_added_after_training_the_pieces_count(tmp_path, file):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "LlamaTokenizer")
    (original / "added_tokens.json").write_text(json.dumps({"<tool>": TOKENS, "<|im_end|>": TOKENS + 1, "<far>": 999}))
    edit_json(original / "tokenizer_config.json", lambda fields: fields.update(eos_token=dict(content="<|im_end|>")))
    assert "no rows for the added tokens <far>" in messages("convert", original, "--to", "gguf", "-o", file)
    keys = {name.removeprefix("tokenizer.ggml."): value for name, value in keys_of(file).items()}
    assert keys["tokens"][TOKENS:] == ["<tool>", "<|im_end|>", f"[PAD{TOKENS + 2}]", f"[PAD{TOKENS + 3}]"]
    assert (keys["token_type"][TOKENS:], keys["eos_token_id"]) == ([4, 3, 5, 5], TOKENS + 1)


def test_files_as_windows_saves_them_give_the_same_keys_and_other_files_are_named(tmp_path, file):
    original = copy(source(QWEN), tmp_path / "hf")
    for name, encoding in [("tokenizer.json", "utf-8-sig"), ("tokenizer_config.json", "utf-16")]:
        (original / name).write_text((original / name).read_text(), encoding=encoding)
    write_files(original, {"additional_chat_templates/tool-use.jinja": "tools", "generation_config.json": "{}"})
    (original / "chat_template.jinja").write_bytes("\ufeffone\r\ntwo".encode())
    assert cli_json("convert", original, "--to", "gguf", "-o", file)["files_left"] == ["generation_config.json"]
    ours, wanted = keys_of(file), keys_of(theirs(QWEN))
    assert all(ours[key] == wanted[key] for key in wanted if key.startswith("tokenizer.ggml."))
    assert [ours[f"tokenizer.chat_template{end}"] for end in ("", ".tool_use", "s")] == [
        "one\ntwo",
        "tools",
        ["tool_use"],
    ]


def test_the_template_is_the_one_that_the_tokenizer_uses(tmp_path, file):
    original = copy(source(QWEN), tmp_path / "hf")
    (original / "chat_template.jinja").unlink(missing_ok=True)
    write_files(original, {"chat_template.json": json.dumps(dict(chat_template="of the processor"))})
    command = ["convert", original, "--to", "gguf", "--force", "-o", file]
    for stated, wanted in [("edited", "edited"), (dict(default="named"), "named"), (None, "of the processor")]:
        edit_json(original / "tokenizer_config.json", methodcaller("update", chat_template=stated))
        cli(*command)
        assert keys_of(file)["tokenizer.chat_template"] == wanted
    write_files(original, {"chat_template.jinja": "version https://git-lfs.github.com/spec/v1\n"})
    refused(*command, mentions="Git LFS pointer")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda fields: fields["added_tokens"][-1].update(rstrip=True), "rstrip"),
        (lambda fields: fields["model"]["merges"].__delitem__(slice(40, None)), "never gives"),
        (lambda fields: fields["model"]["vocab"].update({"▁the▁the": TOKENS}), "never gives: ▁the▁the"),
    ],
)
@pytest.mark.parametrize("has_pieces", [False, True])
def test_what_llama_cpp_tokenizes_otherwise_is_named(tmp_path, file, change, warning, has_pieces):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "LlamaTokenizer+json")
    if has_pieces:
        (original / "tokenizer.model").write_bytes(pieces(add_dummy_prefix=True, user_defined_symbols="<turn>"))
    command = ["convert", original, "--to", "gguf", "--force", "-o", file]
    assert messages(*command) == ""
    edit_json(original / "tokenizer.json", change)
    assert warning in messages(*command)


def test_tokens_across_the_spaces_that_metaspace_splits_at_are_named(tmp_path, file):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "LlamaTokenizer+json")
    fields = json.loads((original / "tokenizer.json").read_text())
    fields["model"]["vocab"]["▁▁"] = TOKENS
    fields["model"]["merges"].append(["▁", "▁"])
    for splits in (False, True):
        steps = dict(normalizer=None, pre_tokenizer=dict(type="Metaspace", prepend_scheme="first", split=splits))
        (original / "tokenizer.json").write_text(json.dumps(fields | steps))
        assert ("never gives: ▁▁" in messages("convert", original, "--to", "gguf", "--force", "-o", file)) == splits


def test_the_bases_tokenizer_is_kept_only_if_it_is_the_one_inside(tmp_path, file, out):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "LlamaTokenizer+json")
    cli("convert", original, "--to", "gguf", "-o", file)
    back = ["convert", file, "--to", "hf", "--base", original, "--force", "-o", out]
    assert messages(*back) == ""
    assert (out / "tokenizer.json").read_bytes() == (original / "tokenizer.json").read_bytes()
    write_files(original, {"chat_template.jinja": "from before tuning"})
    assert "in its chat template" in messages(*back)
    assert not (out / "chat_template.jinja").exists()
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE


def test_the_output_is_one_file_that_replaces_only_its_like(tmp_path, file):
    original = copy(source(QWEN), tmp_path / "qwen")
    command = ["convert", original, "--to", "gguf"]
    assert cli_json(*command, "--dtype", "f16")["output"] == str(tmp_path / "qwen-float16.gguf")
    cli(*command, "--dry-run", "-o", file)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["qwen", "qwen-float16.gguf"]
    cli(*command, "-o", file)
    first = file.read_bytes()
    refused(*command, "--dtype", "f32", "-o", file, mentions="--force")
    refused("convert", file, "--to", "gguf", "--force", "-o", file, mentions="never replaces")
    assert file.read_bytes() == first
    cli(*command, "--dtype", "f32", "--force", "-o", file)
    assert keys_of(file)["general.file_type"] == 0
    (notes := tmp_path / "notes.txt").write_text("mine")
    refused(*command, "--force", "-o", notes, mentions="is not a GGUF file")
    refused(*command, "--force", "-o", original, mentions="model.gguf")
    for folder in ("new/", "new/."):
        refused(*command, "-o", f"{tmp_path}/{folder}", mentions="model.gguf")
    # Beside the weights that it was made from, it does not take their place.
    cli(*command, "-o", original / "model.gguf")
    assert (cli_json("inspect", original)["store"], cli_json("inspect", original / "model.gguf")["store"]) == (
        "hf",
        "gguf",
    )


def test_a_failure_leaves_the_earlier_file(tmp_path, file):
    from safetensors.torch import save_file

    original = copy(source(LLAMA), tmp_path / "hf")
    cli("convert", original, "--to", "gguf", "-o", file)
    before, tensors = file.read_bytes(), weights(original)
    tensors["lm_head.weight"][7, 7] = torch.nan
    save_file(tensors, original / "model.safetensors")
    refused("convert", original, "--to", "gguf", "--quantize", "q4_0", "--force", "-o", file, mentions="output.weight")
    assert file.read_bytes() == before


def test_python_and_several_workers_write_the_same_file(tmp_path, file):
    mapc.convert(source(EXPERTS), "gguf", quantize="q8_0", output=file)
    shared = tmp_path / "shared.gguf"
    command = ["convert", source(EXPERTS), "--to", "gguf", "--quantize", "q8_0", "--distributed", "-o", shared]
    assert [status for _, status in workers(command, 2)] == [0, 0]
    assert shared.read_bytes() == file.read_bytes()


def test_options_that_do_not_go_with_gguf_are_refused_with_the_way_to_go(tmp_path, file):
    to_gguf = ["convert", source(LLAMA), "--to", "gguf", "-o", file]
    for options, advice in [
        (["--quantize", "Q4_K_M"], "llama-quantize"),
        (["--quantize", "f16"], "--dtype float16"),
        (["--quantize", "fp8"], "q8_0 or q4_0"),
        (["--dtype", "f64"], "float32, float16 or bfloat16"),
        (["--dtype", "q8_0"], "--quantize q8_0"),
        (["--tp", 2], "takes no degrees"),
    ]:
        refused(*to_gguf, *options, mentions=advice)
    refused("convert", source(LLAMA), "--to", "hf", "--quantize", "q8_0", "-o", file, mentions="--to gguf")

    cli("convert", source(LLAMA), "--to", "hf", "--quantize", "fp8", "-o", fp8 := tmp_path / "fp8")
    for quantised in [fp8, theirs(LLAMA)]:
        again = ["convert", quantised, "--to", "gguf", "--quantize", "q4_0", "--force", "-o", file]
        refused(*again, mentions="--dequantize")
        cli(*again, "--dequantize", "--keep-dtype", "output.weight")
        types = {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}
        assert types["token_embd.weight"] == "Q4_0" and types["output.weight"] in ("BF16", "F32")


def test_an_adapter_is_merged_on_the_way(tmp_path, file):
    case = source("lora-merge-patterns-llama")
    base = copy(case, tmp_path / "base")
    vocab = {chr(33 + number): number for number in range(20)}
    write_files(base, {"vocab.json": json.dumps(vocab), "merges.txt": '#version: 0.2\n! "\n'})
    to_gguf = ["--to", "gguf", "--set", "pre_tokenizer=gpt-2", "--base", base]
    cli("convert", case.parent / "adapter", "--lora", "merge", *to_gguf, "-o", file)
    cli("convert", case.parent / "adapter", "--lora", "merge", "--base", base, "--to", "hf", "-o", tmp_path / "merged")
    assert "no differences" in cli("diff", file, tmp_path / "merged").stdout
    assert keys_of(file)["tokenizer.ggml.merges"] == ['! "']


def header(*keys, tensors=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, len(keys)) + b"".join(keys)


def text(words):
    return struct.pack("<Q", len(words)) + words


def record(name, size, offset, kind=0):
    return text(name) + struct.pack("<IQIQ", 1, size, kind, offset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "web page"),
        (header(version=3 << 24), "big-endian"),
        (header(version=4), "version 4"),
        (header(tensors=1 << 40), "limit of 500000 tensors"),
        (header(text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 60)), "limit of 8000000 values"),
        (header(text(b"k") + struct.pack("<IQ", 8, 1 << 60)), "truncated"),
        (header(text(b"k") + struct.pack("<IIQ", 9, 9, 1)) + bytes(64), "array of arrays"),
        (header(*[text(b"k") + struct.pack("<II", 4, 1)] * 2), "key k twice"),
        (header(text(b"general.alignment") + struct.pack("<II", 4, 0)), "alignment"),
        (header(tensors=2) + record(b"a", 16, 0) + record(b"b", 16, 32) + bytes(200), "overlaps"),
        (header(tensors=1) + record(b"a", 33, 0, kind=8) + bytes(200), "whole blocks"),
        (theirs(LLAMA).read_bytes()[:-100], "truncated"),
        (theirs(QWEN).read_bytes().replace(b"qwen3", b"other"), "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause(file, out, content, cause):
    file.write_bytes(content)
    refused("convert", file, "--to", "hf", "-o", out, mentions=cause)
