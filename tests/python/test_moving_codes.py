"""Without `--dequantize`, codes and scales follow their weight through a map, or the map is refused."""

import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from schemes import (
    SCHEMES,
    changed,
    config_of,
    dense_model,
    dequantise,
    dequantise_gptq,
    llama,
    quantise,
    quantised_model,
    quantization_config,
    rank_tensors,
    write_weights,
)
from support import answer, assert_same, cli, refused, source, tiny_model, weights

GPTQ, NVFP4 = "dequant-gptq-actorder-llama", "dequant-ct-nvfp4-qwen3"
MEGATRON = ["--to", "megatron", "--tp", 2]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Heads of 32, which blocks of 16 and 32 divide."""
    return llama(tmp_path_factory.mktemp("dense"))


def assert_ranks_hold_the_dense_model(model, out, size, *target):
    """Dequantised in torch, each rank has what it gets from the model that was dequantised first."""
    wanted = out.with_name("wanted")
    cli("convert", dense_model(model, out.with_name("dense"), size), *target, "-o", wanted)
    for stored, rank in zip(rank_tensors(out), rank_tensors(wanted), strict=True):
        assert len(stored) > len(rank)
        assert_same(dequantise(stored, size), rank)


def assert_comes_back(model, out):
    cli("convert", out, "--to", "hf", "-o", back := out.with_name("back"))
    assert_same(back, model)
    assert config_of(back)["quantization_config"] == config_of(model)["quantization_config"]


def dequantised(folder):
    cli("convert", folder, "--to", "hf", "--dequantize", "-o", to := folder.with_name("dequantised"))
    return to


@pytest.mark.parametrize("degrees", [[], ["--tp", 2], ["--tp", 2, "--pp", 2]], ids=["whole", "tp2", "tp2-pp2"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_to_megatron_and_back(dense, tmp_path, out, scheme, degrees):
    model = quantised_model(dense, tmp_path / "in", scheme, 16)
    assert "--dequantize" in cli("convert", model, "--to", "megatron", *degrees, "-o", out).stderr
    assert_ranks_hold_the_dense_model(model, out, 16, "--to", "megatron", *degrees)
    assert_comes_back(model, out)
    assert_same(dequantised(out), dequantise(weights(model), 16))


def read_dcp(folder):
    folder = next(folder.rglob(".metadata")).parent
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def unstacked(tensors):
    """Megatron's distributed checkpoint has all layers in one tensor."""
    layers = {name: tensor for name, tensor in tensors.items() if ".layers." in name}
    rest = {name: tensor for name, tensor in tensors.items() if name not in layers}
    return rest | {f"{number}.{name}": layer for name, stack in layers.items() for number, layer in enumerate(stack)}


@pytest.mark.parametrize("scheme", ["fp8", "fp8-channel"])
def test_to_a_distributed_checkpoint_and_back(dense, tmp_path, out, scheme):
    model, target = quantised_model(dense, tmp_path / "in", scheme, 16), ["--to", "megatron", "--format", "dcp"]
    cli("convert", dense_model(model, tmp_path / "dense", 16), *target, "-o", tmp_path / "wanted")
    cli("convert", model, *target, "-o", out)
    assert_same(dequantise(unstacked(read_dcp(out)), 16), unstacked(read_dcp(tmp_path / "wanted")))
    assert_comes_back(model, out)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_experts_take_their_scales_to_their_ranks(tmp_path, out, scheme):
    sizes = dict(hidden_size=64, num_attention_heads=4, head_dim=16, num_hidden_layers=2)
    dense = tiny_model("qwen3_moe", tmp_path / "moe", torch.bfloat16, num_experts=4, moe_intermediate_size=32, **sizes)
    model, target = quantised_model(dense, tmp_path / "in", scheme, 16), [*MEGATRON, "--ep", 2]
    cli("convert", model, *target, "-o", out)
    assert_comes_back(model, out)
    assert_same(dequantised(out), dequantise(weights(model), 16))


def test_megatron_to_other_degrees(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 16)
    cli("convert", model, "--to", "megatron", "--pp", 2, "-o", tmp_path / "stages")
    cli("convert", tmp_path / "stages", *MEGATRON, "-o", out)
    assert_ranks_hold_the_dense_model(model, out, 16, *MEGATRON)


def test_a_cast_spares_codes_and_scales(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 16)
    cli("convert", model, *MEGATRON, "--dtype", "bfloat16", "-o", out)
    assert_comes_back(model, out)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_cut_inside_a_block_is_refused_with_the_degrees_that_work(tmp_path, out, scheme):
    # The MLP is six blocks wide, which four ranks cannot share.
    model = quantised_model(llama(tmp_path / "model", num_key_value_heads=4), tmp_path / "in", scheme, 32)
    message = refused("convert", model, "--to", "megatron", "--tp", 4, "-o", out, mentions=["mlp.", "--dequantize"])
    assert re.search(r"--tp [^\n]*\b2\b", message), message
    cli("convert", model, *MEGATRON, "-o", out)
    cli("convert", model, "--to", "megatron", "--tp", 4, "--dequantize", "--force", "-o", out)


def test_heads_smaller_than_a_block_cannot_be_grouped(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 64)
    refused("convert", model, "--to", "megatron", "-o", out, mentions=["self_att", "--dequantize"])


@pytest.mark.parametrize("scheme", ["fp8-channel", "int4", "fp8"])
def test_the_rotary_permutation_moves_each_row_with_its_scale(dense, tmp_path, out, scheme):
    # A block of 32 is one head, so its rows move within it.
    model = quantised_model(dense, tmp_path / "in", scheme, 32)
    cli("convert", model, "--to", "meta", "--tp", 2, "-o", out)
    assert_ranks_hold_the_dense_model(model, out, 32, "--to", "meta", "--tp", 2)


def test_another_frameworks_codes_are_not_taken_for_hugging_faces(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 32)
    cli("convert", model, "--to", "torchtune", "-o", out)
    assert_comes_back(model, out)
    cli("convert", model, "--to", "collie", "-o", collie := tmp_path / "collie")
    refused("convert", collie, "--to", "hf", "-o", tmp_path / "hf", mentions="--from collie")
    cli("convert", collie, "--to", "hf", "--from", "collie", "-o", tmp_path / "hf")
    assert_same(tmp_path / "hf", model)


def test_the_rotary_permutation_across_blocks_is_refused(dense, tmp_path, out):
    model = quantised_model(dense, tmp_path / "in", "fp8", 16)
    assert re.search(r"[qk]_proj|w[qk]", refused("convert", model, "--to", "meta", "-o", out, mentions="--dequantize"))


def shared_in_joins(tensors, suffix):
    """Gives k and v the tensor that q has, and up the one of gate."""
    first = dict(k_proj="q_proj", v_proj="q_proj", up_proj="gate_proj")
    return {
        name: tensors[name.replace(module, first[module])]
        for name in tensors
        for module in first
        if name.endswith(f"{module}.{suffix}")
    }


def test_gptq_is_joined_only_with_equal_groups(tmp_path, out):
    refused("convert", source(GPTQ), "--to", "megatron", "-o", out, mentions="g_idx")
    model = changed(source(GPTQ), tmp_path / "in", shared_in_joins(weights(source(GPTQ)), "g_idx"))
    cli("convert", model, *MEGATRON, "-o", out)
    assert_comes_back(model, out)

    config = {key: value for key, value in config_of(model).items() if key != "quantization_config"}
    dense = write_weights(tmp_path / "dense", dequantise_gptq(weights(model)))
    (dense / "config.json").write_text(json.dumps(config))
    cli("convert", dense, *MEGATRON, "-o", tmp_path / "wanted")
    for stored, wanted in zip(rank_tensors(out), rank_tensors(tmp_path / "wanted"), strict=True):
        assert_same(dequantise_gptq(stored), wanted)


def test_nvfp4_is_joined_only_with_equal_global_scales(tmp_path, out):
    tensors, name = weights(source(NVFP4)), "model.layers.1.self_attn.k_proj.weight_global_scale"
    model = changed(source(NVFP4), tmp_path / "in", {name: 2 * tensors[name]})
    refused("convert", model, "--to", "megatron", "-o", out, mentions="weight_global_scale")
    cli("convert", source(NVFP4), "--to", "megatron", "-o", out)
    assert_comes_back(source(NVFP4), out)
    assert_same(dequantised(out), answer(NVFP4))


def test_awq_is_cut_and_joined(out):
    case = "dequant-awq-qwen2"
    cli("convert", source(case), *MEGATRON, "-o", out)
    assert_comes_back(source(case), out)
    assert_same(dequantised(out), answer(case))


@pytest.mark.parametrize(
    "case",
    [
        "dequant-fp8-block128-deepseekv3",
        "dequant-ct-int4-asym-llama",
        "dequant-modelopt-nvfp4-llama",
        "dequant-mxfp4-gptoss",
        "dequant-bnb-nf4-nested-qwen3",
    ],
)
def test_awkward_packings_are_moved_exactly_or_refused(out, case):
    done = cli("convert", source(case), "--to", "megatron", "-o", out, status=None)
    if done.returncode != 0:
        assert done.returncode == 2 and "--dequantize" in done.stderr and not out.exists()
        return
    got, wanted = weights(dequantised(out)), weights(answer(case))
    assert got.keys() == wanted.keys() and all(torch.equal(got[name], wanted[name]) for name in wanted)


def own_checkpoint(folder, scheme, rule):
    """Three quantised matrices of no known model, and a map with one rule."""
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(rows, 48).bfloat16() for name, rows in dict(q=64, k=32, v=32).items()}
    stored = quantise(tensors, scheme, 16, lambda name: True)
    model = write_weights(folder / "in", stored)
    (model / "config.json").write_text(json.dumps({"quantization_config": quantization_config(scheme, 16)}))
    (folder / "own.map").write_text(f"a -> b:\n  {rule}\n")
    return ["apply", folder / "own.map", model], stored


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_users_map_need_not_mention_scales(tmp_path, out, scheme):
    command, stored = own_checkpoint(tmp_path, scheme, "{q,k,v}.weight -> qkv.weight: concat(dim=0)")
    cli(*command, "-o", out)
    parts = dequantise(stored, 16)
    assert len(weights(out)) == len(stored) // 3
    assert_same(dequantise(weights(out), 16), {"qkv.weight": torch.cat([parts[f"{name}.weight"] for name in "qkv"])})


def test_square_blocks_are_transposed_with_their_scales(tmp_path, out):
    command, stored = own_checkpoint(tmp_path, "fp8", "{name in q,k,v}.weight: transpose")
    cli(*command, "-o", out)
    assert_same(out, {name: tensor.T for name, tensor in stored.items()})


@pytest.mark.parametrize(
    ("scheme", "rule"),
    [("int4", "{name in q,k,v}.weight: transpose"), ("fp8", "{name in q,k,v}.weight: add(1.0)")],
)
def test_what_codes_cannot_follow_is_refused(tmp_path, out, scheme, rule):
    command, _ = own_checkpoint(tmp_path, scheme, rule)
    refused(*command, "-o", out, mentions=[".weight", "--dequantize"])


def test_a_map_with_rules_for_scales_works_on_the_stored_tensors(tmp_path, out):
    rules = "{m in q,k,v}.weight -> {m}.codes: rename\n  {m in q,k,v}.weight_scale_inv -> {m}.factors: transpose"
    command, stored = own_checkpoint(tmp_path, "fp8", rules)
    cli(*command, "-o", out)
    codes = {f"{name}.codes": stored[f"{name}.weight"] for name in "qkv"}
    assert_same(out, codes | {f"{name}.factors": stored[f"{name}.weight_scale_inv"].T for name in "qkv"})
