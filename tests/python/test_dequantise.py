"""`--dequantize`, against the answers of the libraries that own each format."""

import json

import mapc
import pytest
import torch
import transformers
from safetensors.torch import save_file
from schemes import (
    SCHEMES,
    changed,
    config_of,
    dense_model,
    dequantise,
    dequantise_gptq,
    llama,
    quantised_model,
    rank_tensors,
    with_element,
    with_nan_code,
    write_weights,
)
from support import answer, assert_same, cli, cli_json, copy, edit_config, refused, source, weights

BLOCKS, UE8M0, CHANNEL = "dequant-fp8-block128-deepseekv3", "dequant-fp8-ue8m0-llama", "dequant-ct-fp8-channel-llama"
INT4, NVFP4, MODELOPT = "dequant-ct-int4-asym-llama", "dequant-ct-nvfp4-qwen3", "dequant-modelopt-nvfp4-llama"
MXFP4, GPTQ, AWQ = "dequant-mxfp4-gptoss", "dequant-gptq-actorder-llama", "dequant-awq-qwen2"
NF4 = "dequant-bnb-nf4-nested-qwen3"
DOWN = "model.layers.0.mlp.down_proj"
# One tensor of scales from each case.
SCALES = {
    BLOCKS: f"{DOWN}.weight_scale_inv",
    UE8M0: f"{DOWN}.weight_scale_inv",
    CHANNEL: f"{DOWN}.weight_scale",
    INT4: f"{DOWN}.weight_scale",
    NVFP4: f"{DOWN}.weight_scale",
    MODELOPT: f"{DOWN}.weight_scale",
    MXFP4: "model.layers.0.mlp.experts.down_proj_scales",
    GPTQ: f"{DOWN}.scales",
    AWQ: f"{DOWN}.scales",
    NF4: f"{DOWN}.weight.absmax",
}


def command(model, out, *options):
    return ["convert", model, "--to", "hf", "--dequantize", *options, "-o", out]


def with_settings(case, to, **settings):
    config = config_of(source(case))["quantization_config"]
    return edit_config(copy(source(case), to), quantization_config=config | settings)


def unsigned_zeros(folder):
    return {name: tensor + 0 for name, tensor in weights(folder).items()}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("case", SCALES)
def test_each_format_gives_its_librarys_weights(out, case):
    cli(*command(source(case), out))
    # ModelOpt alone reads the code for -0 as +0.
    read = unsigned_zeros if case == MODELOPT else weights
    assert_same(read(out), read(answer(case)))
    assert "quantization_config" not in config_of(out)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_product_is_rounded_once_to_the_dtype(dense, tmp_path, out, scheme):
    model = quantised_model(dense, tmp_path / "in", scheme, 32)
    assert cli_json(*command(model, out))["dequantised"] == 14
    assert_same(out, dequantise(weights(model), 32))
    for name, dtype in dict(float32=torch.float32, float16=torch.float16).items():
        cli(*command(model, tmp_path / name, "--dtype", name))
        assert_same(tmp_path / name, {key: t.to(dtype) for key, t in dequantise(weights(model), 32, dtype).items()})
        assert config_of(tmp_path / name)["dtype"] == name


def test_without_dtype_the_config_decides_and_dense_tensors_keep_theirs(dense, tmp_path, out):
    model = edit_config(quantised_model(dense, tmp_path / "in", "fp8", 32), dtype="float16")
    cli(*command(model, out))
    assert_same(out, dequantise(weights(model), 32, torch.float16))


def test_the_block_comes_from_the_config_where_the_shapes_suggest_another(dense, tmp_path, out):
    # Two scales for 192 columns stand for blocks of 128 and 64, not for two of 96.
    model = quantised_model(dense, tmp_path / "in", "fp8", 128)
    cli(*command(model, out))
    assert_same(out, dequantise(weights(model), 128))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_powers_of_two_are_read_however_they_are_stored(tmp_path, out, dtype):
    scales = {name: t for name, t in weights(source(UE8M0)).items() if name.endswith("scale_inv")}
    stored = {name: t.view(dtype) if dtype == torch.uint8 else t.to(dtype) for name, t in scales.items()}
    cli(*command(changed(source(UE8M0), tmp_path / "in", stored), out))
    assert_same(out, answer(UE8M0))


def test_scales_may_be_in_another_file_than_their_codes(tmp_path, out):
    model, tensors = copy(source(CHANNEL), tmp_path / "in"), weights(source(CHANNEL))
    files = {name: f"model-0000{1 + name.endswith('scale')}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        write_weights(model, {name: tensors[name] for name in tensors if files[name] == file})
        (model / "model.safetensors").rename(model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    cli(*command(model, out))
    assert_same(out, answer(CHANNEL))


def test_the_scales_of_activations_are_dropped(tmp_path, out):
    names = [f"{DOWN}.input_scale", "model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_scale"]
    cli(*command(changed(source(CHANNEL), tmp_path / "in", {name: torch.ones(1) for name in names}), out))
    assert_same(out, answer(CHANNEL))


def test_files_that_describe_the_quantisation_are_not_carried(tmp_path, out):
    model = copy(source(GPTQ), tmp_path / "in")
    (model / "quantize_config.json").write_text(json.dumps(config_of(model)["quantization_config"]))
    (model / "generation_config.json").write_text("{}")
    cli(*command(model, out))
    assert {path.name for path in out.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    cli(*command(source(MODELOPT), out, "--force"))
    assert not (out / "hf_quant_config.json").exists()


def test_gptq_v2_adds_nothing_to_its_zeros(tmp_path, out):
    stored = weights(source(GPTQ))
    assert_same(dequantise_gptq(stored), answer(GPTQ))
    cli(*command(with_settings(GPTQ, tmp_path / "in", checkpoint_format="gptq_v2"), out))
    assert_same(out, dequantise_gptq(stored, offset=0))


@pytest.mark.parametrize("case", [BLOCKS, MXFP4, AWQ])
def test_one_command_to_megatron_gives_what_the_dense_model_does(tmp_path, out, case):
    target = ["--to", "megatron", "--tp", 2, *["--etp", 1, "--ep", 3] * (case == MXFP4)]
    cli("convert", answer(case), *target, "-o", tmp_path / "wanted")
    cli("convert", source(case), *target, "--dequantize", "-o", out)
    for got, wanted in zip(rank_tensors(out), rank_tensors(tmp_path / "wanted"), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
@pytest.mark.parametrize("case", SCALES)
def test_a_faulty_scale_is_named(tmp_path, out, case, fault):
    name = SCALES[case]
    scales = weights(source(case))[name]
    model = changed(source(case), tmp_path / "in", {name: None if fault == "missing" else scales[:-1]})
    refused(*command(model, out), mentions=["layers.0.mlp", "down_proj"])


@pytest.mark.parametrize(
    ("case", "suffix"),
    [
        (INT4, "weight_zero_point"),
        (NVFP4, "weight_global_scale"),
        (MODELOPT, "weight_scale_2"),
        (AWQ, "qzeros"),
        (NF4, "weight.nested_absmax"),
    ],
)
def test_any_other_missing_companion_is_named(tmp_path, out, case, suffix):
    refused(*command(changed(source(case), tmp_path / "in", {f"{DOWN}.{suffix}": None}), out), mentions=DOWN)


@pytest.mark.parametrize("case", [BLOCKS, CHANNEL])
def test_a_nan_code_is_named(tmp_path, out, case):
    codes = with_nan_code(weights(source(case))[f"{DOWN}.weight"])
    model = changed(source(case), tmp_path / "in", {f"{DOWN}.weight": codes})
    refused(*command(model, out), mentions=[DOWN, "finite"])


@pytest.mark.parametrize(
    ("case", "value"),
    [(BLOCKS, torch.inf), (CHANNEL, torch.nan), (INT4, torch.inf), (NVFP4, torch.nan), (GPTQ, torch.nan), (MXFP4, 255)],
)
def test_a_scale_that_is_not_finite_is_named(tmp_path, out, case, value):
    name = SCALES[case]
    model = changed(source(case), tmp_path / "in", {name: with_element(weights(source(case))[name], value)})
    refused(*command(model, out), mentions=["layers.0.mlp", "down_proj", "finite"])


@pytest.mark.parametrize("group", [-1, 4])
def test_a_group_that_does_not_exist_is_named(tmp_path, out, group):
    groups = with_element(weights(source(GPTQ))[f"{DOWN}.g_idx"], group)
    refused(*command(changed(source(GPTQ), tmp_path / "in", {f"{DOWN}.g_idx": groups}), out), mentions=DOWN)


@pytest.mark.parametrize(
    ("case", "settings", "mentions"),
    [
        (GPTQ, dict(quant_method="hqq"), "hqq"),
        (UE8M0, dict(quant_method="quark"), "quark"),
        # These have the tensors of a known format, packed in another way.
        (AWQ, dict(version="gemv"), "gemv"),
        (GPTQ, dict(checkpoint_format="marlin"), "marlin"),
        (GPTQ, dict(bits=3), "bits"),
    ],
)
def test_an_unknown_scheme_is_named(tmp_path, out, case, settings, mentions):
    refused(*command(with_settings(case, tmp_path / "in", **settings), out), mentions=mentions)


def test_from_python(out):
    mapc.convert(source(AWQ), output=out, dequantize=True)
    assert_same(out, answer(AWQ))


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_live_model_is_filled_with_dense_weights(dense, tmp_path, scheme):
    stored = quantised_model(dense, tmp_path / "in", scheme, 32)
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    plan = mapc.compile("hf.llama", model.config)
    with pytest.raises(mapc.MapcError, match="dequantize"):
        plan.load(model, stored)
    plan.load(model, stored, dequantize=True)
    assert_same(model.state_dict(), dense_model(stored, tmp_path / "wanted", 32))


def test_awqs_scales_of_an_activation_are_not_passed_over(tmp_path, out):
    model = copy(source("dequant-awq-qwen2"), tmp_path / "in")
    save_file(weights(model) | {"model.layers.0.mlp.act.scales": torch.rand(8).half()}, model / "model.safetensors")
    refused("convert", model, "--to", "hf", "--dequantize", "-o", out, mentions=["does not account for", "act.scales"])
