"""Megatron-Bridge saves LoRA adapters on CPU ranks. The logits of its adapted model judge what mapc makes of them."""

import json

import peft
import pytest
import torch
import transformers
from families.family import PLAIN
from safetensors.torch import load_file
from support import ROOT, assert_same, cli, logits, python_of, refused, run

USUAL = ["llama-tp2"]
FURTHER = [
    "llama-pp2",
    "llama-canonical",
    "llama-canonical-tp2",  # the saved rows of gate's and up's B are in an order that depends on tp
    "qwen3moe",
    "qwen3moe-ep2",
    "qwen3moe-ep2-unshared",
    "qwen3moe-tp2-ep2-etp1",
    "qwen3moe-normalized",  # the experts have a lower rank, and so another scale
]
CUT_EXPERTS = "qwen3moe-etp2"
VARIANTS = [*USUAL, *(pytest.param(name, marks=pytest.mark.full) for name in FURTHER)]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Gives a variant's folder. Importing Megatron takes half a minute, so one process makes many."""
    folder = tmp_path_factory.mktemp("bridge-lora")

    def made(name):
        if not (folder / name).exists():
            names = USUAL if name in USUAL else [*FURTHER, CUT_EXPERTS]
            run(python_of("megatron"), ROOT / "tests/megatron_cases/lora.py", folder, *names)
        return folder / name

    return made


def conversion(case, how, out):
    return "convert", case / "run", "--to", "hf", "--lora", how, "--base", case / "base", "-o", out


def megatrons_answer(case):
    saved = load_file(case / "logits.safetensors")
    return saved["tokens"], saved["logits"]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


def factors(folder):
    """Widened, since PEFT does that on loading."""
    return {name: tensor.float() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_peft_gives_megatrons_logits(sample, name, out):
    case = sample(name)
    cli(*conversion(case, "adapter", out))
    tokens, wanted = megatrons_answer(case)
    base = transformers.AutoModelForCausalLM.from_pretrained(case / "base", **PLAIN)
    with torch.no_grad():
        assert (base(tokens).logits - wanted).abs().max() > 1, "the adapter must matter"
        assert_close(peft.PeftModel.from_pretrained(base, out)(tokens).logits, wanted)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_adapter_equals_bridges_export(sample, name, out):
    case = sample(name)
    if json.loads((case / "export/adapter_config.json").read_text())["rank_pattern"]:
        pytest.skip("PEFT cannot load Bridge's export of several ranks, so only the logits can judge ours")
    cli(*conversion(case, "adapter", out))
    assert_same(factors(out), factors(case / "export"))
    ours, theirs = (json.loads((folder / "adapter_config.json").read_text()) for folder in (out, case / "export"))
    for key in ("peft_type", "r", "lora_alpha"):
        assert ours[key] == theirs[key], key


@pytest.mark.parametrize("name", VARIANTS)
def test_the_merged_model_gives_megatrons_logits(sample, name, out):
    case = sample(name)
    cli(*conversion(case, "merge", out))
    tokens, wanted = megatrons_answer(case)
    assert_close(logits(out, tokens, experts_implementation="eager"), wanted)


@pytest.mark.full
@pytest.mark.parametrize("how", ["adapter", "merge"])
def test_adapters_on_experts_cut_by_tensor_parallelism_are_refused(sample, how, out):
    """Bridge does not sum A's partial outputs in these experts' second layer, so the model it trains is not W + BA."""
    refused(*conversion(sample(CUT_EXPERTS), how, out), mentions="expert")


@pytest.mark.parametrize("name", VARIANTS)
def test_buckets_of_the_live_model_give_megatrons_logits_or_are_refused(sample, name):
    case = sample(name)
    if name not in ("llama-tp2", "llama-pp2"):
        assert "merged on the way" in (case / "live.txt").read_text() or "one rank" in (case / "live.txt").read_text()
        return
    tokens, wanted = megatrons_answer(case)
    assert_close(logits(case / "live", tokens), wanted)
