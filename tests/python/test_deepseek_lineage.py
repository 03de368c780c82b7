"""What real checkpoints of DeepSeek's lineage have, and transformers' tiny models do not."""

import json

import pytest
import torch
from families import FAMILIES
from families.family import ABSENT, with_changes
from safetensors.torch import save_file
from support import assert_same, cli, cli_json, refused, weights

COUNT = "num_nextn_predict_layers"
each_predictor = pytest.mark.parametrize("model_type", ["deepseek_v3", "hy_v3", "ernie4_5_moe", "mimo_v2_flash"])


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def saved(folder, model_type, *, claims=None, **changes):
    """A tiny model. `claims` changes its config.json, and not its tensors."""
    family = FAMILIES[model_type]
    family.save(folder, family.tiny | changes)
    (folder / "config.json").write_text(json.dumps(with_changes(config_in(folder), claims or {})))
    return folder


@each_predictor
@pytest.mark.parametrize("count", [0, ABSENT])
def test_a_prediction_layer_that_the_config_does_not_count_is_kept(model_type, count, tmp_path, out):
    model = saved(tmp_path / "model", model_type, claims={COUNT: count}, **{COUNT: 1})
    assert f"{COUNT} becomes 1" in cli("convert", model, "--to", "hf", "-o", out).stderr
    assert_same(out, model)
    assert config_in(out)[COUNT] == 1


@each_predictor
def test_a_prediction_layer_is_left_out_on_request(model_type, tmp_path, out):
    model = saved(tmp_path / "model", model_type, **{COUNT: 1})
    tensors, family = weights(model), FAMILIES[model_type]
    ordinary = {
        name: tensors[name].clone() for name in tensors.keys() - family.ignored_tensors(family.read_config(model))
    }
    if model_type == "deepseek_v3":
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        tensors |= {f"model.layers.3.{copy}.weight": tensors[f"{of}.weight"].clone() for copy, of in copies.items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    assert "left out" in cli("convert", model, "--to", "hf", "--from-set", f"{COUNT}=0", "-o", out).stderr
    assert_same(out, ordinary)
    assert config_in(out)[COUNT] == 0


@pytest.mark.parametrize(
    ("model_type", "claims"),
    [
        ("deepseek_v2", dict(topk_method="noaux_tc")),
        ("deepseek_v2", dict(use_mla=False)),
        ("deepseek_v2", dict(n_routed_experts=None)),
        ("deepseek_v3", dict(topk_method="greedy")),
        ("deepseek_v3", dict(moe_layer_freq=2)),
        ("kimi_k2", dict(n_shared_experts=None)),
    ],
    ids=str,
)
def test_a_variant_that_only_remote_code_builds_keeps_its_own_names(model_type, claims, tmp_path, out):
    model = saved(tmp_path / "model", model_type, claims=claims)
    assert cli_json("convert", model, "--to", "hf", "-o", out)["from"] == "hf"
    assert_same(out, model)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        (dict(norm_topk_prob=None), "normalises"),
        (dict(rope_parameters=dict(rope_type="yarn", factor=None, original_max_position_embeddings=16)), "factor"),
    ],
    ids=["norm_topk_prob", "yarn"],
)
def test_a_null_is_not_taken_for_the_default(claims, cause, tmp_path, out):
    model = saved(tmp_path / "model", "deepseek_v3", claims=claims)
    refused("convert", model, "--to", "megatron", "-o", out, mentions=cause)


def test_empty_shared_experts_are_refused_by_name(tmp_path, out):
    with pytest.warns(UserWarning, match="zero-element"):
        model = saved(tmp_path / "model", "glm4_moe", n_shared_experts=0)
    refused("convert", model, "--to", "megatron", "-o", out, mentions="without shared experts")


def test_a_cast_spares_the_routing_bias_of_minimax(tmp_path, out):
    model = saved(tmp_path / "model", "minimax_m2")
    cli("convert", model, "--to", "hf", "--dtype", "bfloat16", "-o", out)
    assert weights(out)["model.layers.0.block_sparse_moe.e_score_correction_bias"].dtype == torch.float32


def test_a_stage_cannot_begin_with_a_shared_indexer(tmp_path, out):
    model = saved(tmp_path / "model", "glm_moe_dsa", num_hidden_layers=6, index_topk_freq=2, index_skip_topk_offset=1)
    command = ["convert", model, "--to", "megatron", "--format", "torch", "--pp", 2]
    for split in ([], ["--vp", 3], ["--set", "pipeline_model_parallel_layout=Et|t*5L"]):
        refused(*command, *split, "-o", out, mentions="has an indexer")
    for uneven in ("decoder_first_pipeline_num_layers=2", "decoder_last_pipeline_num_layers=2"):
        cli(*command, "--set", uneven, "--dry-run")
    cli(*command, "--set", "pipeline_model_parallel_layout=Et*4|t*2L", "--dry-run")


@pytest.mark.parametrize("model_type", ["minimax_m2", "mimo_v2_flash"])
def test_a_model_that_only_bridge_builds_is_not_padded(model_type, tmp_path, out):
    model = saved(tmp_path / "model", model_type)
    cli("convert", model, "--to", "megatron", "--format", "torch", "-o", out)
    [rank] = out.rglob("model_optim_rng.pt")
    embedding = torch.load(rank, weights_only=False)["model"]["embedding.word_embeddings.weight"]
    assert len(embedding) == config_in(model)["vocab_size"]
