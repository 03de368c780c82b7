"""The real frameworks, on CPU ranks, load what mapc wrote and reproduce transformers' logits."""

import pytest
import torch
from safetensors.torch import save_file
from support import GPT2, ROOT, SMOL, cli, logits, python_of, run, tiny_model, trained

ENVIRONMENTS = dict(collie="collie", colossalai="colossalai", megatron="main", meta="main")
LOCAL, DIST = "--set transformer_impl=local", "--format dcp"
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)
SCALED = dict(rope_parameters=LLAMA3, max_position_embeddings=16384)
EXPERTS = dict(num_experts=12, moe_intermediate_size=12, num_experts_per_tok=4, head_dim=16)


def load_in(framework, model, out, options, degrees):
    tokens = torch.arange(48).view(2, 24) * 7 % 90
    save_file({"tokens": tokens, "logits": logits(model, tokens)}, reference := out.with_suffix(".reference"))
    cli("convert", model, "--to", framework, *options.split(), "--no-sync", "-o", out)
    printed = run(
        python_of(ENVIRONMENTS[framework]), ROOT / f"tests/interop/load_in_{framework}.py", out, reference, *degrees
    ).stdout
    assert "logits match" in printed


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("framework", "family", "changes", "options", "degrees"),
    [
        ("collie", "llama", dict(vocab_size=102), "--tp 2 --pp 2", (2, 2)),
        full("collie", "llama", dict(vocab_size=102), "--tp 2", (2, 1)),
        full("collie", "llama", dict(tie_word_embeddings=True, num_hidden_layers=11), "--pp 3", (1, 3)),
        ("colossalai", "llama", dict(num_hidden_layers=5), "--tp 2 --pp 2", (2, 2)),
        ("colossalai", "gpt2", {}, "--tp 3", (3, 1)),
        full("colossalai", "gpt2", dict(num_hidden_layers=11), "--pp 3", (1, 3)),
        full("colossalai", "mistral", {}, "--tp 2", (2, 1)),
        full("colossalai", "qwen2", dict(vocab_size=102), "--tp 2", (2, 1)),
        full("colossalai", "bloom", {}, "--tp 2", (2, 1)),
        full("colossalai", "opt", dict(ffn_dim=60, word_embed_proj_dim=24), "--tp 2", (2, 1)),
        ("megatron", "llama", SCALED, f"--tp 2 --pp 2 --vp 2 {LOCAL} --set rotary_interleaved=true", (2, 2, 1)),
        ("megatron", "mixtral", {}, f"{DIST} {LOCAL}", (2, 1, 2)),
        (
            "megatron",
            "qwen3",
            dict(head_dim=16, tie_word_embeddings=True),
            f"--pp 2 {LOCAL} --set decoder_first_pipeline_num_layers=1 --set rotary_interleaved=true",
            (1, 2, 1),
        ),
        full("megatron", "llama", {}, DIST, (2, 2, 1)),
        full(
            "megatron",
            "llama",
            dict(attention_bias=True, mlp_bias=True, num_attention_heads=4),
            f"--tp 4 {LOCAL}",
            (4, 1, 1),
        ),
        full("megatron", "mistral", dict(sliding_window=8), f"--tp 2 {LOCAL}", (2, 1, 1)),
        full("megatron", "qwen2", {}, f"{DIST} --set hetereogenous_dist_checkpoint=true", (2, 1, 1)),
        full("megatron", "mixtral", {}, f"--tp 2 --ep 2 {LOCAL}", (2, 1, 2)),
        full("megatron", "qwen3_moe", EXPERTS, f"--ep 3 {LOCAL}", (1, 1, 3)),
        full(
            "megatron",
            "qwen3_moe",
            EXPERTS | dict(norm_topk_prob=True),
            f"{DIST} {LOCAL} --set hetereogenous_dist_checkpoint=true",
            (1, 2, 2),
        ),
        ("meta", "llama", SCALED | dict(vocab_size=102), "--tp 2", (2,)),
    ],
)
def test_the_framework_reproduces_the_logits(tmp_path, out, framework, family, changes, options, degrees):
    load_in(framework, tiny_model(family, tmp_path / "model", **changes), out, options, degrees)


def generate(folder):
    import transformers

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    return tokenizer.decode(
        model.generate(
            **tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=12, do_sample=False
        )[0]
    )


@pytest.mark.parametrize(
    ("name", "options"), [(SMOL, "--to megatron --tp 3 --pp 2"), (GPT2, "--to colossalai --tp 4 --pp 3")]
)
def test_a_trained_model_says_the_same_after_sharding(tmp_path, out, name, options):
    cli("convert", trained(name), *options.split(), "--no-sync", "-o", tmp_path / "shards")
    cli("convert", tmp_path / "shards", "--to", "hf", "--no-sync", "-o", out)
    assert generate(out) == generate(trained(name))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "framework", "options", "degrees"),
    [
        (SMOL, "megatron", f"--tp 3 {LOCAL}", (3, 1, 1)),
        (SMOL, "meta", "--tp 3", (3,)),
        (GPT2, "colossalai", "--tp 2", (2, 1)),
    ],
)
def test_a_trained_model_runs_in_the_framework(out, name, framework, options, degrees):
    load_in(framework, trained(name), out, options, degrees)
