"""transformers' own model classes judge every layout."""

import json
import random
import re

import mapc
import pytest
import torch
from families import FAMILIES
from families.family import with_changes
from safetensors.torch import save_file
from support import assert_same, cli, cli_json, weights
from transformers.core_model_loading import revert_weight_conversion

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def random_configs(family):
    """Every value of every option occurs, in random company."""
    generator = random.Random(family.model_type)
    count = 2 + max(len(values) for values in family.options.values())
    columns = {key: generator.sample((values * count)[:count], count) for key, values in family.options.items()}
    for row in range(count):
        fields = with_changes(family.tiny, {key: values[row] for key, values in columns.items()})
        yield family.complete(fields) | {"model_type": family.model_type}


def on_meta(family, fields):
    """The model, and what its releases have besides."""
    config = family.config(fields)
    with torch.device("meta"):
        return family.auto_class().from_config(config, dtype=torch.bfloat16), family.ignored_tensors(config)


def saved_form(model, tensors):
    """Under the names that `save_pretrained` gives, and without second names for one tensor."""
    return revert_weight_conversion(model, {name: tensors[name] for name in tensors if name not in tied_names(model)})


def tied_names(model):
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def float32_tensors(family, model):
    kept = set(model._keep_in_fp32_modules_strict or ()) - set(family.widened_on_load)
    kept |= set(family.published_in_float32)
    patterns = [pattern.replace("*", ".*") for pattern in kept]
    tensors = model.state_dict()
    return {name: tensors[name] for name in tensors if any(re.search(pattern, name) for pattern in patterns)}


def layout_of(fields, folder):
    """Its shapes in order, and its float32 tensors."""
    (folder / "config.json").write_text(json.dumps(fields))
    cli("compile", f"hf.{fields['model_type']}", "--config", folder / "config.json", "-o", folder / "model.plan")
    layout = cli_json("explain", folder / "model.plan")["layout"]
    shapes = {tensor["name"]: tensor["shape"] for tensor in layout}
    return shapes, {tensor["name"] for tensor in layout if tensor["own_dtype"]}


@each_family
def test_a_layout_is_the_model_on_the_meta_device(family, tmp_path):
    for fields in random_configs(family):
        model, ignored = on_meta(family, fields)
        shapes, float32 = layout_of(fields, tmp_path)
        saved = saved_form(model, model.state_dict())
        assert shapes == {name: list(tensor.shape) for name, tensor in (saved | ignored).items()}, fields
        assert float32 - ignored.keys() == saved_form(model, float32_tensors(family, model)).keys(), fields

        # A parameter that is saved in several pieces stands where the first of them does.
        place = {name: number for number, name in enumerate(shapes)}
        starts = {}
        for name, parameter in model.named_parameters():
            starts[name] = min(place[piece] for piece in revert_weight_conversion(model, {name: parameter}))
        assert sorted(starts, key=starts.get) == list(starts), fields


@each_family
def test_a_live_state_dict_converts_to_what_transformers_saves(family, tmp_path, out):
    torch.manual_seed(0)
    model = family.random_model(family.config(family.tiny))
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "live")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "live/model.safetensors")
    choices = cli_json("convert", tmp_path / "saved", "--to", "hf", "--dry-run")["choices"]
    settings = [f"--set={key}={value}" for key, value in choices.items()]
    report = cli_json("convert", tmp_path / "live", "--to", "hf", *settings, "-o", out)
    assert report["from"] == f"hf.{family.model_type}"
    assert_same(out, weights(tmp_path / "saved"))


@each_family
def test_a_plan_recognises_the_live_model(family, tmp_path, out):
    torch.manual_seed(0)
    config = family.config(family.tiny)
    model, fresh = family.random_model(config), family.random_model(config)
    model.save_pretrained(tmp_path / "saved")
    plan = mapc.compile(f"hf.{family.model_type}", tmp_path / "saved")
    plan.load(fresh, tmp_path / "saved")
    assert_same(fresh.state_dict(), model.state_dict())
    plan.save(fresh, out, sync=False)
    plan.finish(out, sync=False)
    assert_same(out, tmp_path / "saved")


def test_a_live_model_lacks_the_prediction_layer_of_its_release(tmp_path, out):
    family = FAMILIES["deepseek_v3"]
    family.save(tmp_path / "release", family.tiny | dict(num_nextn_predict_layers=1))
    original = family.auto_class().from_pretrained(tmp_path / "release")
    original.save_pretrained(tmp_path / "plain")
    plan = mapc.compile("hf.deepseek_v3", tmp_path / "release")

    model = family.random_model(original.config)
    with pytest.warns(mapc.MapcWarning, match="no place for model.layers.3"):
        plan.load(model, tmp_path / "release")
    assert all(torch.equal(model.state_dict()[name].float(), t.float()) for name, t in original.state_dict().items())
    plan.save(original, out)
    with pytest.warns(mapc.MapcWarning, match="num_nextn_predict_layers becomes 0"):
        plan.finish(out)
    assert_same(out, tmp_path / "plain")
    with pytest.warns(mapc.MapcWarning, match="num_nextn_predict_layers becomes 0"):
        plan.load(model, tmp_path / "plain")


def test_a_fault_in_a_live_model_is_named_in_its_own_form(out):
    family = FAMILIES["qwen3_moe"]
    config = family.config(family.tiny)
    tensors = family.random_model(config).state_dict()
    del tensors["model.layers.1.mlp.experts.down_proj"]
    with pytest.raises(mapc.MapcError, match=r"does not have: model.layers.1.mlp.experts.down_proj\s"):
        mapc.compile("hf.qwen3_moe", config).save(tensors, out)
    assert not out.exists()


def test_a_map_from_before_a_familys_layout_still_saves_and_loads(tmp_path, out):
    family = FAMILIES["qwen2_moe"]
    config = family.config(family.tiny)
    model, fresh = family.random_model(config), family.random_model(config)
    (tmp_path / "own.map").write_text("mine -> hf.qwen2_moe:\n  *: rename\n")
    plan = mapc.compile(tmp_path / "own.map", config)
    with pytest.warns(mapc.MapcWarning, match="does not fit the built-in layout|were not checked"):
        plan.save(model, out)
        plan.finish(out)
        plan.load(fresh, out)
    assert_same(out, model.state_dict())
    assert_same(fresh.state_dict(), model.state_dict())


def write_sparse(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = {torch.bfloat16: "BF16", torch.float32: "F32"}[tensor.dtype]
        header[name] = dict(dtype=dtype, shape=list(tensor.shape), data_offsets=[end, end + tensor.nbytes])
        end += tensor.nbytes
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def flagships():
    for family in FAMILIES.values():
        if family.flagship:
            marks = pytest.mark.full if family.flagship.billions > 40 else ()
            yield pytest.param(family, id=family.model_type, marks=marks)


@pytest.mark.parametrize("family", flagships())
def test_a_flagship_is_planned_at_full_size(family, tmp_path):
    fields = family.flagship.config | {"model_type": family.model_type}
    model, ignored = on_meta(family, fields)
    live = model.state_dict() | {name: tensor.float() for name, tensor in float32_tensors(family, model).items()}
    tensors = family.as_released(saved_form(model, live) | ignored)
    assert sum(tensor.numel() for tensor in tensors.values()) == pytest.approx(family.flagship.billions * 1e9, rel=0.02)
    write_sparse(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    for form in ("torch", "torch_dist"):
        options = ["--to", "megatron", "--format", form, *family.flagship.options.split()]
        report = cli_json("convert", tmp_path, *options, "--dry-run")
        assert report["to"] == f"megatron.{family.flagship.map_name or family.model_type}"
        assert [warning for warning in report["warnings"] if warning["code"] == "uncovered_fields"] == []
