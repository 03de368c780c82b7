"""Published variants of Gemma, gpt-oss, Nemotron-H, Falcon-H1 and OLMoE, and options that Megatron lacks for them."""

import json

import pytest
import torch
from families import FAMILIES
from families.family import ABSENT, with_changes
from safetensors.torch import save_file
from support import assert_same, cli_json, refused, weights

LLAMA3_SCALING = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
)


def saved(folder, model_type, changes=None):
    """A tiny model, whose config.json has the changes."""
    family = FAMILIES[model_type]
    family.save(folder, family.tiny)
    path = folder / "config.json"
    path.write_text(json.dumps(with_changes(json.loads(path.read_text()), changes or {})))
    return folder


def derived_config(model, folder):
    """What comes back from Megatron's args alone."""
    cli_json("convert", model, "--to", "megatron", "-o", folder / "megatron")
    (folder / "megatron/config.json").unlink()
    cli_json("convert", folder / "megatron", "--to", "hf", "-o", folder / "back")
    return json.loads((folder / "back/config.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("nemotron_h", dict(time_step_limit=[0.0, 1e308], time_step_rank=256, mamba_state_dim=5, mamba_num_groups=4)),
        ("gemma3", {"hidden_size": 40, "vision_config.tie_word_embeddings": True}),
        ("gemma4", {"vision_config.image_seq_length": 280, "vision_config.video_seq_length": 70}),
    ],
)
def test_odd_fields_of_published_configs_are_known(model_type, changes, tmp_path):
    report = cli_json("convert", saved(tmp_path, model_type, changes), "--to", "megatron", "--dry-run")
    assert "uncovered_fields" not in [warning["code"] for warning in report["warnings"]]


@pytest.mark.parametrize(
    ("model_type", "changes", "options", "cause"),
    [
        ("falcon_h1", {}, ["--set", "rotary_interleaved=true"], "does not pass rotary_interleaved"),
        ("falcon_h1", dict(rope_scaling=LLAMA3_SCALING), [], "cannot express the rope_scaling"),
        ("gpt_oss", {}, ["--set", "rotary_interleaved=true"], "does not support rotary_interleaved"),
        ("nemotron_h", dict(time_step_limit=[0.0, 100.0]), [], "cannot express the time_step_limit"),
        ("nemotron_h", {}, ["--pp", 2, "--set", "pipeline_model_parallel_layout=Ettt|tttL"], "takes its stages from"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(model_type, changes, options, cause, tmp_path, out):
    model = saved(tmp_path / "model", model_type, changes)
    refused("convert", model, "--to", "megatron", *options, "-o", out, mentions=cause)


@pytest.mark.parametrize("model_type", ["falcon_h1", "olmoe"])
def test_the_vocabulary_is_not_padded_for_megatron_bridge(model_type, tmp_path, out):
    cli_json("convert", saved(tmp_path / "model", model_type), "--to", "megatron", "-o", out)
    tensors = torch.load(next(out.rglob("*.pt")), weights_only=False)["model"]
    assert len(tensors["embedding.word_embeddings.weight"]) == FAMILIES[model_type].tiny["vocab_size"]


def test_gpt_oss_may_have_its_base_and_no_factor_in_rope_scaling(tmp_path):
    scaling = dict(rope_type="yarn", rope_theta=500.0, factor=None, original_max_position_embeddings=8192)
    model = saved(tmp_path / "model", "gpt_oss", dict(rope_parameters=ABSENT, rope_scaling=scaling))
    config = derived_config(model, tmp_path)
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500, 16)


def test_gemma3_may_call_its_image_token_an_id(tmp_path):
    model = saved(tmp_path / "model", "gemma3", dict(image_token_index=ABSENT, image_token_id=86))
    assert FAMILIES["gemma3"].config(derived_config(model, tmp_path)).image_token_id == 86


@pytest.mark.parametrize(
    ("version", "is_nested"), [("4.57.1", True), ("5.5.4", True), ("5.6.0", False), ("5.27.0", False)]
)
def test_gemma3_has_the_tower_names_of_its_transformers(version, is_nested, tmp_path, out):
    cli_json(
        "convert", saved(tmp_path / "model", "gemma3", dict(transformers_version=version)), "--to", "hf", "-o", out
    )
    assert ("vision_tower.vision_model.post_layernorm.weight" in weights(out)) == is_nested


def test_gemma3_is_read_with_the_tower_names_of_an_older_megatron_bridge(tmp_path, out):
    model, megatron = saved(tmp_path / "model", "gemma3"), tmp_path / "megatron"
    cli_json("convert", model, "--to", "megatron", "--set", "megatron_tower_names=nested", "-o", megatron)
    tensors = torch.load(next(megatron.rglob("*.pt")), weights_only=False)["model"]
    assert "vision_tower.vision_model.post_layernorm.weight" in tensors
    cli_json("convert", megatron, "--to", "hf", "-o", out)
    assert_same(out, model)


def test_a_quantised_nemotron_whose_config_does_not_say_so_keeps_its_names(tmp_path, out):
    model, name = saved(tmp_path / "model", "nemotron_h"), "backbone.layers.0.mixer.in_proj.weight"
    tensors = {name: tensor.clone() for name, tensor in weights(model).items()}
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())}
    save_file(tensors, model / "model.safetensors")
    cli_json("convert", model, "--to", "hf", "-o", out)
    assert weights(out).keys() == tensors.keys()
    refused("convert", model, "--to", "megatron", "-o", tmp_path / "megatron", mentions="is quantised")
