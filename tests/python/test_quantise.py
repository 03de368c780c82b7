"""`--quantize` and `--quantize-like`, against the libraries' formulas and transformers' own loading."""

import json
import re

import mapc
import pytest
import torch
import transformers
from families import FAMILIES
from schemes import (
    SCHEMES,
    changed,
    config_of,
    dense_model,
    dequantise,
    is_projection,
    llama,
    quantise,
    quantised_model,
    quantization_config,
    with_element,
)
from support import SMOL, answer, assert_same, cli, cli_json, refused, source, tiny_model, trained, weights
from transformers.core_model_loading import revert_weight_conversion

UP = "model.layers.1.mlp.up_proj.weight"
SPARING = """override let hf_dense = ["*head", "*self_attn*"]
layout hf.mine extends hf.llama:
  recognise config.model_type == "llama"
mine -> hf.mine:
  *: rename
"""


def command(model, out, *options):
    return ["convert", model, "--to", "hf", *options, "-o", out]


def size_in_config(folder):
    config = config_of(folder)["quantization_config"]
    if config["quant_method"] == "fp8":
        rows, columns = config["weight_block_size"]
        assert rows == columns
        return rows
    (group,) = config["config_groups"].values()
    return group["weights"]["group_size"]


def load(folder):
    """On a CPU, transformers dequantises `fp8` by itself, and compressed-tensors when it is asked to."""
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {}
    if getattr(config, "quantization_config", {}).get("quant_method") == "compressed-tensors":
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_and_scales_are_the_libraries_own(dense, out, scheme):
    assert cli_json(*command(dense, out, "--quantize", scheme))["quantised"] == 14
    assert_same(out, quantise(weights(dense), scheme, 64))
    assert_same(load(out).state_dict(), dequantise(weights(out), 64))


@pytest.mark.parametrize("scheme", ["fp8-channel", "int4"])
def test_compressed_tensors_runs_the_result_as_it_is_stored(dense, tmp_path, out, scheme):
    """Only this way of loading reads the targets and the exempt list."""
    cli(*command(dense, out, "--quantize", scheme))
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    tokens = torch.arange(24)[None]
    with torch.no_grad():
        got, wanted = model(tokens).logits, load(dense_model(out, tmp_path / "wanted", 64))(tokens).logits
    # With FP8 it may round the activations too.
    assert (got - wanted).norm() <= (0.5 if scheme == "fp8-channel" else 0) * wanted.norm()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_outliers_and_tiny_values(dense, tmp_path, out, scheme):
    weight = weights(dense)[UP].clone()
    weight[:64] = 0
    weight[64:128] *= 1e-12
    weight[130, 5], weight[131, 70], weight[132, :3] = 3e4, -3e4, -0.0
    model = changed(dense, tmp_path / "in", {UP: weight})
    cli(*command(model, out, "--quantize", scheme))
    assert_same(out, quantise(weights(model), scheme, 64))


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.parametrize(("width", "size"), [(256, 128), (192, 64), (96, 32), (80, 16)])
def test_the_size_is_the_largest_that_divides_every_input_width(tmp_path, out, scheme, width, size):
    model = llama(tmp_path / "in", intermediate_size=width)
    cli(*command(model, out, "--quantize", scheme))
    assert size_in_config(out) == size
    assert_same(out, quantise(weights(model), scheme, size))


def test_where_no_size_divides_fp8_has_partial_blocks_and_int4_refuses(tmp_path, out):
    model = llama(tmp_path / "in", intermediate_size=200)
    refused(*command(model, out, "--quantize", "int4"), mentions="down_proj")
    cli(*command(model, out, "--quantize", "fp8"))
    assert size_in_config(out) == 128
    assert_same(out, quantise(weights(model), "fp8", 128))


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_the_summary_names_the_largest_error(dense, tmp_path, out, scheme):
    # Outliers cost the rest of their int4 group its precision. In FP8 all tensors have nearly the same error.
    weight = weights(dense)[UP].clone()
    weight[:, ::64] = 3.0
    original = weights(model := changed(dense, tmp_path / "in", {UP: weight}))
    rounded = dequantise(quantise(original, scheme, 64), 64, torch.float32)
    errors = {name: ((rounded[name] - t.float()).norm() / t.float().norm()).item() for name, t in original.items()}
    largest = cli_json(*command(model, out, "--quantize", scheme))["largest_error"]
    assert largest["relative"] == pytest.approx(max(errors.values()), rel=0.01)
    assert errors[largest["tensor"]] == pytest.approx(max(errors.values()), rel=0.005)
    assert largest["tensor"] in cli(*command(model, out, "--quantize", scheme, "--force")).stdout


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_that_is_not_finite_is_named(dense, tmp_path, out, scheme, value):
    model = changed(dense, tmp_path / "in", {UP: with_element(weights(dense)[UP], value)})
    refused(*command(model, out, "--quantize", scheme), mentions=[UP.removesuffix(".weight"), "finite"])


def test_an_unknown_scheme_is_refused_with_the_known_ones(dense, out):
    refused(*command(dense, out, "--quantize", "int3"), mentions=["int3", "fp8-channel"])


def test_quantising_again_must_be_asked_for(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 32)
    refused(*command(model, out, "--quantize", "int4"), mentions="--dequantize")
    cli(*command(model, out, "--quantize", "int4", "--dequantize"))
    assert_same(out, quantise(dequantise(weights(model), 32), "int4", 64))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_like_a_config_gives_its_scheme_and_size(dense, tmp_path, out, scheme):
    config = quantization_config(scheme, 16)
    (tmp_path / "like.json").write_text(json.dumps(config_of(dense) | {"quantization_config": config}))
    cli(*command(dense, out, "--quantize-like", tmp_path / "like.json"))
    assert_same(out, quantise(weights(dense), scheme, 16))
    assert config_of(out)["quantization_config"] == config


@pytest.mark.parametrize(
    ("scheme", "key", "exempt"),
    [
        ("fp8", "modules_to_not_convert", ["lm_head", "model.layers.*.self_attn", "model.layers.1.mlp.up_proj"]),
        ("int4", "ignore", ["lm_head", r"re:.*self_attn\..*", "model.layers.1.mlp.up_proj"]),
    ],
)
def test_like_a_config_spares_its_exempt_modules(dense, tmp_path, out, scheme, key, exempt):
    config = quantization_config(scheme, 32) | {key: exempt}
    (tmp_path / "like.json").write_text(json.dumps(config_of(dense) | {"quantization_config": config}))
    cli(*command(dense, out, "--quantize-like", tmp_path / "like.json"))
    assert_same(out, quantise(weights(dense), scheme, 32, lambda name: ".mlp." in name and name != UP))


def like(folder, config):
    (folder / "like.json").write_text(json.dumps(config))
    return ["--quantize-like", folder / "like.json"]


@pytest.mark.parametrize("changes", [{"fmt": "float8_e4m3fn"}, {"ignored_layers": []}], ids=str)
def test_like_other_spellings_of_fp8(dense, tmp_path, out, changes):
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]} | changes
    cli(*command(dense, out, *like(tmp_path, config)))
    assert_same(out, quantise(weights(dense), "fp8", 16))


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [({"targets": ["Linear", "Embedding"]}, "Embedding"), ({"format": "int-quantized"}, "int-quantized")],
)
def test_like_a_config_that_would_not_describe_the_result_is_refused(dense, tmp_path, out, changes, mentions):
    config = quantization_config("int4", 16)
    next(iter(config["config_groups"].values())).update(changes)
    refused(*command(dense, out, *like(tmp_path, config)), mentions=mentions)


@pytest.mark.parametrize("target", ["re:.*down_proj$", "model.layers.0.mlp.down_proj"])
def test_like_a_config_whose_targets_overlap(dense, tmp_path, out, target):
    config = quantization_config("int4", 16) | {"format": "mixed-precision"}
    (wide,), (narrow,) = (one["config_groups"].values() for one in (config, quantization_config("fp8-channel", 16)))
    config["config_groups"] = {
        "group_0": wide | {"targets": ["re:.*proj$"], "format": "pack-quantized"},
        "group_1": narrow | {"targets": [target], "format": "float-quantized"},
    }
    cli(*command(dense, out, *like(tmp_path, config)))
    assert weights(out)["model.layers.0.mlp.down_proj.weight"].dtype == torch.float8_e4m3fn
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()) and model.model.layers[0].mlp.down_proj.quantization_scheme.weights.num_bits == 8


def test_like_a_config_that_quantises_a_tied_head_is_refused(tmp_path, out):
    model = tiny_model("llama", tmp_path / "in", intermediate_size=64, tie_word_embeddings=True)
    config = quantization_config("int4", 16) | {"ignore": []}
    refused(*command(model, out, *like(tmp_path, config)), mentions=["lm_head", "tied"])


def test_like_a_release_whose_experts_have_another_form_is_refused(out):
    case = "dequant-fp8-block128-deepseekv3"
    options = ["--quantize-like", source(case), "--set", "expert_weights=fused"]
    refused(*command(answer(case), out, *options), mentions="expert_weights=separate")


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_releases_config_does_not_make_a_run_quantised(dense, tmp_path, out, scheme):
    release = quantised_model(dense, tmp_path / "release", scheme, 32)
    cli("convert", dense, "--to", "megatron", "-o", run := tmp_path / "run")
    cli(*command(run, tmp_path / "dense", "--config", release))
    assert "quantization_config" not in config_of(tmp_path / "dense")
    cli(*command(run, out, "--config", release, "--quantize-like", release))
    assert_same(out, release)


def test_like_a_folder_goes_by_its_tensors(dense, tmp_path, out):
    release = quantised_model(dense, tmp_path / "release", "fp8", 32, lambda name: is_projection(name) and name != UP)
    cli(*command(dense, out, "--quantize-like", release))
    assert_same(out, release)
    assert config_of(out)["quantization_config"] == config_of(release)["quantization_config"]


def test_like_a_release_with_partial_blocks_and_experts(out):
    case = "dequant-fp8-block128-deepseekv3"
    cli(*command(answer(case), out, "--quantize-like", source(case)))
    release = weights(source(case))
    assert_same(out, quantise(weights(answer(case)), "fp8", 128, lambda name: f"{name}_scale_inv" in release))


def test_like_a_dense_model_or_a_scheme_that_needs_data_is_refused(dense, out):
    refused(*command(dense, out, "--quantize-like", dense), mentions="quantization_config")
    case = "dequant-gptq-actorder-llama"
    assert "gptq" in refused(*command(answer(case), out, "--quantize-like", source(case)), mentions=[]).lower()


def test_without_a_layout_a_quantised_model_must_show_the_way(tmp_path, out):
    model = tiny_model("phi3", tmp_path / "in", torch.bfloat16, intermediate_size=64, pad_token_id=0)
    refused(*command(model, out, "--quantize", "fp8"), mentions="--quantize-like")
    release = quantised_model(model, tmp_path / "release", "fp8", 16)
    cli(*command(model, out, "--quantize-like", release))
    assert_same(out, release)


def test_a_users_layout_may_spare_more_modules(dense, tmp_path, out):
    (path := tmp_path / "my.map").write_text(SPARING)
    assert "warning: nothing uses" not in cli("apply", path, dense, "--quantize", "fp8-channel", "-o", out).stderr
    assert_same(out, quantise(weights(dense), "fp8-channel", 32, lambda name: ".mlp." in name))


def test_from_python(dense, tmp_path, out):
    mapc.convert(dense, output=out, quantize="int4")
    assert_same(out, quantise(weights(dense), "int4", 64))
    mapc.convert(dense, output=tmp_path / "like", quantize_like=out)
    assert_same(tmp_path / "like", out)


def test_gpt2s_transposed_weights_are_not_taken_for_linear_ones(tmp_path, out):
    model = tiny_model("gpt2", tmp_path / "in", torch.bfloat16)
    if cli(*command(model, out, "--quantize", "fp8-channel"), status=None).returncode != 2:
        assert_same(out, model)


USUAL_FAMILIES = ["deepseek_v3", "gemma3", "gpt_oss", "mixtral", "nemotron_h", "qwen2_audio", "qwen3_5_moe"]
STAYS_DENSE = re.compile(
    r"(embed_tokens\w*|embeddings|head|\.gate|router|shared_expert_gate)\.weight$|vision_tower|visual\.|audio_tower"
)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, id=name, marks=() if name in USUAL_FAMILIES else pytest.mark.full)
        for name, family in FAMILIES.items()
        if name != "gpt2"
    ],
)
def test_only_linear_layers_and_experts_are_quantised_and_the_rest_is_listed(family, tmp_path, out):
    from compressed_tensors.utils import is_match

    family.save(tmp_path / "in", family.tiny)
    cli(*command(tmp_path / "in", out, "--quantize", "fp8-channel"))
    original = weights(tmp_path / "in")
    quantised = {name.removesuffix("_scale") for name in weights(out).keys() - original.keys()}
    assert quantised and not [name for name in quantised if STAYS_DENSE.search(name) or original[name].dim() != 2]
    assert_same(out, quantise(original, "fp8-channel", None, quantised.__contains__))

    with torch.device("meta"):
        model = family.auto_class().from_config(family.config(family.tiny))
    exempt = config_of(out)["quantization_config"]["ignore"]
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            stored = revert_weight_conversion(model, {name: parameter}).keys()
            if isinstance(module, torch.nn.Linear) and name.endswith(".weight"):
                assert is_match(path, module, exempt) == stored.isdisjoint(quantised), name
            elif all(re.search(r"experts\.\d+\.\w+\.weight$", piece) for piece in stored):
                assert stored <= quantised, name
            else:
                assert stored.isdisjoint(quantised), name


# The most by which the next token's distribution may move, in nats: about twice what the formulas give.
@pytest.mark.parametrize(
    ("scheme", "divergence"),
    [
        ("fp8", 0.05),
        ("int4", 1.2),
        pytest.param("fp8-ue8m0", 0.05, marks=pytest.mark.full),
        pytest.param("fp8-channel", 0.05, marks=pytest.mark.full),
    ],
)
def test_a_trained_model_loads_in_transformers_and_stays_near(tmp_path, out, scheme, divergence):
    original = trained(SMOL)
    cli(*command(original, out, "--quantize", scheme, "--no-sync"))
    assert scheme == "fp8-channel" or size_in_config(out) == 64
    text = "The capital of France is Paris, and the capital of Italy is Rome. Water boils at one hundred degrees."
    tokens = transformers.AutoTokenizer.from_pretrained(out)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        got, wanted, before = (
            load(folder).float()(tokens).logits[0]
            for folder in (out, dense_model(out, tmp_path / "dense", 64), original)
        )
    assert torch.equal(got, wanted)
    moved = torch.nn.functional.kl_div(got.log_softmax(-1), before.softmax(-1), reduction="batchmean")
    assert moved < divergence
