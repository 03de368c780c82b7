"""llama.cpp runs what mapc writes, and transformers runs what mapc reads from llama.cpp's files."""

import json
import re

import pytest
import torch
import transformers
from families import FAMILIES
from llama_cpp_cases import (
    PROGRAMS,
    PROMPT,
    TEMPLATE,
    TOKENS,
    TOLERANCES,
    distance,
    in_llama_cpp,
    last_logits,
    model_with_tokenizer,
    sentence_piece,
    tokenized,
)
from support import SMOL, assert_same, cli, cli_json, logits, refused, run, trained

LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=32)
GEMMA = dict(num_hidden_layers=7, sliding_window=8, query_pre_attn_scalar=16)
GEMMA_ROPE = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=50000.0),
    sliding_attention=dict(rope_type="default", rope_theta=300.0),
)
MODELS = {
    "llama3": ("llama", "llama-bpe", dict(rope_parameters=LLAMA3 | dict(original_max_position_embeddings=48))),
    "llama-biases": ("llama", "LlamaTokenizer", dict(attention_bias=True, mlp_bias=True, head_dim=12)),
    "llama-linear": ("llama", "dbrx", dict(rope_parameters=dict(rope_type="linear", factor=4))),
    # The field at the top counts, and a factor that is left out follows from it.
    "llama-yarn": (
        "llama",
        "dbrx",
        dict(rope_parameters=YARN | dict(factor=None), original_max_position_embeddings=32),
    ),
    "llama-tied": ("llama", "smollm", dict(tie_word_embeddings=True, hidden_act="swish")),
    "mistral": ("mistral", "tekken", dict(sliding_window=None)),
    "mixtral": ("mixtral", "LlamaTokenizer+json", dict(num_local_experts=3)),
    "qwen2-yarn": ("qwen2", "qwen2", dict(rope_parameters=YARN)),
    "qwen2-moe": ("qwen2_moe", "qwen2", EXPERTS | dict(shared_expert_intermediate_size=64, tie_word_embeddings=True)),
    "qwen3": ("qwen3", "gpt-2", dict(head_dim=24, use_sliding_window=True, sliding_window=256, max_window_layers=1)),
    "qwen3-moe": ("qwen3_moe", "qwen2", EXPERTS | dict(norm_topk_prob=True)),
    "gemma3": ("gemma3_text", "GemmaTokenizer", GEMMA | dict(rope_parameters=GEMMA_ROPE)),
    "gemma3-capped": ("gemma3_text", "GemmaTokenizer+json", GEMMA | dict(final_logit_softcapping=2.0)),
    "gemma3-unwindowed": ("gemma3_text", "GemmaTokenizer", GEMMA | dict(layer_types=["full_attention"] * 7)),
    # llama.cpp has another scale for this many layers.
    "gemma3-62": ("gemma3_text", "GemmaTokenizer", GEMMA | dict(num_hidden_layers=62, head_dim=8)),
}


@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_gives_transformers_ids_and_logits_and_the_file_reads_back(tmp_path, out, case):
    (family, tokenizer, changes), original, file = MODELS[case], tmp_path / "hf", tmp_path / "model.gguf"
    ids = model_with_tokenizer(original, family, tokenizer, **changes)
    assert cli_json("convert", original, "--to", "gguf", "-o", file)["warnings"] == []
    their_ids, their_logits = in_llama_cpp(file)
    wanted = last_logits(original, ids)
    assert their_ids == ids
    # llama.cpp looks Gemma's activation up in a table of float16, and 62 layers add that up.
    assert distance(their_logits, wanted) < TOLERANCES["bf16" if "gemma" in case else "f32"]

    assert cli_json("convert", file, "--to", "hf", "-o", out)["warnings"] == []
    assert distance(last_logits(out, ids), wanted) < 1e-4
    again = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert (again(PROMPT).input_ids, again.chat_template) == (ids, TEMPLATE)
    assert again.decode(ids, skip_special_tokens=True) == PROMPT


@pytest.mark.parametrize("tokenizer", ["GemmaTokenizer", "GemmaTokenizer+json", "qwen2"])
def test_added_tokens_stay_whole_in_llama_cpp(tmp_path, tokenizer):
    model_with_tokenizer(tmp_path / "hf", "llama", tokenizer)
    cli("convert", tmp_path / "hf", "--to", "gguf", "-o", file := tmp_path / "model.gguf")
    prompt = "the<turn>fox</s><think> and<|end|> dog"
    assert tokenized(file, prompt) == transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(prompt).input_ids


def test_llamas_class_takes_its_space_prefix_from_its_config(tmp_path):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "LlamaTokenizer+json")
    settings = json.loads((original / "tokenizer_config.json").read_text())
    (original / "tokenizer_config.json").write_text(json.dumps(settings | dict(add_prefix_space=False)))
    cli("convert", original, "--to", "gguf", "-o", file := tmp_path / "model.gguf")
    assert tokenized(file, "the fox") == transformers.AutoTokenizer.from_pretrained(original)("the fox").input_ids


def test_generation_ends_at_the_same_tokens_in_llama_cpp_and_back(tmp_path, out):
    model_with_tokenizer(original := tmp_path / "hf", "llama", "qwen2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    tokenizer.add_special_tokens(dict(additional_special_tokens=["<|im_end|>", "<|a|>", "<|b|>", "<|c|>"]))
    tokenizer.save_pretrained(original)
    stops = tokenizer.convert_tokens_to_ids(["<|a|>", "<|end|>", "<|im_end|>", "<|b|>", "<|c|>"])
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(original)
    (warning,) = cli_json("convert", original, "--to", "gguf", "-o", file := tmp_path / "model.gguf")["warnings"]
    assert warning["message"].endswith("and not <|c|>")
    log = run(PROGRAMS / "llama-tokenize", "-m", file, "-p", "a", errors="replace").stderr
    assert {int(id) for id in re.findall(r"EOG token\s*= (\d+)", log)} == set(stops[:-1])
    cli("convert", file, "--to", "hf", "-o", out)
    assert set(transformers.GenerationConfig.from_pretrained(out).eos_token_id) == set(stops[:-1])


def test_gemma_with_vision_gives_its_text_model_and_gets_its_tower_back_from_the_base(tmp_path, out):
    family, original, file = FAMILIES["gemma3"], tmp_path / "hf", tmp_path / "model.gguf"
    text = dict(vocab_size=TOKENS, num_hidden_layers=7, query_pre_attn_scalar=16, head_dim=16, layer_types=None)
    fields = family.tiny | dict(text_config=family.tiny["text_config"] | text | dict(sliding_window_pattern=6))
    torch.manual_seed(0)
    family.save(original, fields | dict(image_token_index=TOKENS + 1))
    ids = sentence_piece(original, "GemmaTokenizer")
    report = cli_json("convert", original, "--to", "gguf", "--dtype", "f32", "-o", file)
    assert [warning["message"][:32] for warning in report["warnings"]] == ["the output has the text model al"]
    assert "multi_modal_projector.mm_soft_emb_norm.weight" in report["dropped"]
    assert distance(in_llama_cpp(file)[1], last_logits(original, ids)) < TOLERANCES["f16"]

    back = ["convert", file, "--to", "hf", "--base", original, "--dtype", "bf16", "-o", out]
    refused(*back, mentions=["never holds", "--fill"])
    cli(*back, "--fill", "vision_tower.*", "--fill", "multi_modal_projector.*")
    assert_same(out, original)


def test_llama_quantize_agrees_on_the_blocks_and_goes_on_to_k_quants(tmp_path, out):
    original, dense = tmp_path / "hf", tmp_path / "dense.gguf"
    model_with_tokenizer(
        original, "llama", "llama-bpe", torch.bfloat16, hidden_size=256, intermediate_size=256, head_dim=64
    )
    cli("convert", original, "--to", "gguf", "-o", dense)
    for kind in ["q8_0", "q4_0", "q4_k_m"]:
        run(PROGRAMS / "llama-quantize", "--pure", dense, tmp_path / f"{kind}.gguf", kind, 1, errors="replace")
    cli("convert", original, "--to", "gguf", "--quantize", "q8_0", "-o", ours := tmp_path / "ours.gguf")
    assert "no differences" in cli("diff", ours, tmp_path / "q8_0.gguf").stdout

    # What mapc decodes from llama.cpp's 4 bits is the model that llama.cpp runs, but for rounding activations.
    cli("convert", tmp_path / "q4_0.gguf", "--to", "hf", "-o", out)
    ids, theirs = in_llama_cpp(tmp_path / "q4_0.gguf")
    assert distance(theirs, last_logits(out, ids)) < distance(theirs, last_logits(original, ids)) / 3

    assert "q4_k" in cli_json("inspect", tmp_path / "q4_k_m.gguf")["dtypes"]
    refused(
        "convert", tmp_path / "q4_k_m.gguf", "--to", "hf", "-o", tmp_path / "no", mentions=["q4_k", "llama-quantize"]
    )


def test_a_file_that_llama_cpp_has_split_is_read_whole(tmp_path, out):
    model_with_tokenizer(original := tmp_path / "hf", "qwen3", "qwen2")
    cli("convert", original, "--to", "gguf", "-o", file := tmp_path / "model.gguf")
    (parts := tmp_path / "parts").mkdir()
    run(PROGRAMS / "llama-gguf-split", "--split-max-tensors", 10, file, parts / "model")
    cli("convert", parts, "--to", "hf", "-o", out)
    assert_same(out, original)
    (parts / "model-00002-of-00003.gguf").rename(tmp_path / "second.gguf")
    refused("inspect", parts / "model-00001-of-00003.gguf", mentions="lacks model-00002-of-00003.gguf")
    refused("inspect", tmp_path / "second.gguf", mentions="is one of 3 files")


def test_smollm2_from_the_hub_and_from_megatron_runs_in_llama_cpp(tmp_path):
    original, prompt = trained(SMOL), "In 1889, the capital of France was"
    ids = transformers.AutoTokenizer.from_pretrained(original)(prompt).input_ids
    wanted = logits(original, torch.tensor([ids]))[0, -1]

    empty = dict(HF_HUB_CACHE=tmp_path / "cache")
    cli("convert", f"hf://{SMOL}", "--to", "gguf", "-o", tmp_path / "bf16.gguf", env=empty)
    assert not (tmp_path / "cache").exists()
    cli("convert", f"hf://{SMOL}", "--to", "megatron", "--tp", 3, "--pp", 2, "-o", shards := tmp_path / "megatron")
    # A trainer's checkpoint has neither a config nor a tokenizer.
    for path in [*shards.glob("*.json"), shards / "merges.txt"]:
        path.unlink()
    to_gguf = ["convert", shards, "--base", f"hf://{SMOL}", "--to", "gguf"]
    cli(*to_gguf, "--quantize", "q8_0", "-o", tmp_path / "q8_0.gguf")
    cli(*to_gguf, "-o", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "bf16.gguf").read_bytes()

    chat = "<|im_start|>user\nIt's 12345 steps, naïvely.<|im_end|>\n"
    assert (
        tokenized(tmp_path / "q8_0.gguf", chat) == transformers.AutoTokenizer.from_pretrained(original)(chat).input_ids
    )
    for kind, tolerance in dict(bf16=0.008, q8_0=0.05).items():
        their_ids, their_logits = in_llama_cpp(tmp_path / f"{kind}.gguf", prompt)
        print(json.dumps({kind: distance(their_logits, wanted)}))
        assert their_ids == ids and distance(their_logits, wanted) < tolerance
