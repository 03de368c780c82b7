"""What real checkpoints of DeepSeek's lineage have, and transformers' tiny models do not."""

import json

import pytest
from families import FAMILIES
from families.family import ABSENT, with_changes
from safetensors.torch import save_file
from support import assert_same, cli, weights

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
    ordinary = {name: tensors[name].clone() for name in tensors.keys() - family.ignored_tensors(family.read_config(model))}
    if model_type == "deepseek_v3":
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        tensors |= {f"model.layers.3.{copy}.weight": tensors[f"{of}.weight"].clone() for copy, of in copies.items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    assert "left out" in cli("convert", model, "--to", "hf", "--from-set", f"{COUNT}=0", "-o", out).stderr
    assert_same(out, ordinary)
    assert config_in(out)[COUNT] == 0
