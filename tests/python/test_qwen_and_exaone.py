"""Configs and names of Qwen's, EXAONE's and Mistral's models that transformers does not write today."""

import json

import pytest
import torch
from families import FAMILIES
from families.family import ABSENT, read_tensors, with_changes
from safetensors.torch import save_file
from support import assert_same, cli, cli_json, copy, refused, weights

TEXT_MODEL = "model.language_model."


def saved(folder, model_type, changes=None, rename=lambda name: name):
    """A tiny model, with changes to its saved config. A tensor whose new name is None is left out."""
    FAMILIES[model_type].save(folder, FAMILIES[model_type].tiny)
    config = folder / "config.json"
    config.write_text(json.dumps(with_changes(json.loads(config.read_text()), changes or {})))
    tensors = {rename(name): tensor for name, tensor in read_tensors(folder).items() if rename(name)}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("repeats", [0, 1, 2])
def test_a_tower_that_was_saved_under_the_text_model_is_read(tmp_path, out, repeats):
    def nested(name):
        name = name.replace(TEXT_MODEL, TEXT_MODEL + "language_model." * repeats)
        return name.replace("model.visual.", TEXT_MODEL + "visual.")

    torch.manual_seed(0)
    usual = saved(tmp_path / "usual", "qwen3_5")
    torch.manual_seed(0)
    cli("convert", saved(tmp_path / "in", "qwen3_5", rename=nested), "--to", "hf", "--set", "names=saved", "-o", out)
    assert_same(out, weights(usual))


@pytest.mark.parametrize("changes", [dict(vision_config=ABSENT), dict(language_model_only=True)])
def test_a_model_without_its_tower_keeps_its_names(tmp_path, out, changes):
    model = saved(tmp_path / "in", "qwen3_5", changes, lambda name: None if "visual" in name else name)
    cli("convert", model, "--to", "hf", "-o", out)
    assert_same(out, weights(model))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("qwen2_moe", dict(rope_theta=7.0), "two values of rope_theta"),
        ("qwen2_moe", dict(rope_parameters=dict(type="yarn", factor=4.0)), "yarn"),
        ("exaone_moe", dict(sliding_windows=[7, 3, 0, 7]), "sliding_windows"),
        ("mistral3", {"text_config.rope_parameters.mscale": 0.0}, "mscale"),
    ],
)
def test_positions_that_megatron_would_compute_otherwise_are_refused(tmp_path, out, model_type, changes, cause):
    refused("convert", saved(tmp_path / "in", model_type, changes), "--to", "megatron", "-o", out, mentions=cause)


def test_the_rotary_share_in_rope_scaling_reaches_megatron(tmp_path, out):
    changes = dict(rope_parameters=ABSENT, rope_scaling=dict(rope_type="default", partial_rotary_factor=0.5))
    cli("convert", saved(tmp_path / "in", "qwen3_5_text", changes), "--to", "megatron", "-o", out)
    assert torch.load(next(out.rglob("*.pt")), weights_only=False)["args"].rotary_percent == 0.5


@pytest.mark.parametrize(("kind", "window"), [("full_attention", 0), ("sliding_attention", 7)])
def test_a_prediction_layer_with_another_window_than_megatrons_is_named(tmp_path, kind, window):
    family = FAMILIES["exaone_moe"]
    fields = dict(num_nextn_predict_layers=1, mtp_layer_types=[kind], mtp_sliding_windows=[window])
    family.save(tmp_path, family.tiny | fields)
    warnings = cli_json("convert", tmp_path, "--to", "megatron", "--dry-run")["warnings"]
    assert any("mtp_layer_types" in warning["message"] for warning in warnings) == (kind == "full_attention")


def test_transformers_finds_the_head_of_a_tied_qwen2_audio(tmp_path, out):
    changes = {"text_config.tie_word_embeddings": True}
    model = saved(tmp_path / "in", "qwen2_audio", changes, lambda name: None if "lm_head" in name else name)
    cli("convert", model, "--to", "megatron", "-o", tmp_path / "run")
    cli("convert", tmp_path / "run", "--to", "hf", "-o", out)
    loaded = FAMILIES["qwen2_audio"].auto_class().from_pretrained(out)
    assert torch.equal(loaded.lm_head.weight, loaded.get_input_embeddings().weight)


def test_a_qwen2_audio_keeps_a_head_that_transformers_did_not_tie(tmp_path, out):
    model = saved(tmp_path / "in", "qwen2_audio", {"text_config.tie_word_embeddings": True})
    cli("convert", model, "--to", "hf", "-o", out)
    assert_same(out, weights(model))


def test_a_config_without_text_config_gives_the_checkpoint_that_is_proven(tmp_path):
    nested = saved(tmp_path / "nested", "qwen2_5_vl")
    text = json.loads((nested / "config.json").read_text())["text_config"]
    flat = copy(nested, tmp_path / "flat")
    config = json.loads((flat / "config.json").read_text())
    (flat / "config.json").write_text(json.dumps(text | with_changes(config, dict(text_config=ABSENT))))

    states = []
    for model, name in [(nested, "megatron.qwen2_5_vl"), (flat, "megatron.qwen2_5_vl_flat")]:
        out = model.with_suffix(".megatron")
        assert cli_json("convert", model, "--to", "megatron", "--tp", 2, "-o", out)["to"] == name
        states.append(torch.load(out / "release/mp_rank_01/model_optim_rng.pt", weights_only=False))
    assert_same(*({name: t for name, t in state["model"].items() if t is not None} for state in states))
    assert vars(states[0]["args"]) == vars(states[1]["args"])
