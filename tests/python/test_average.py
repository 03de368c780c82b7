"""`mapc average`, against mergekit's answer and its formula in torch."""

import shutil

import mapc
import pytest
import torch
import torch.distributed.checkpoint as dcp
from schemes import changed, config_of, llama, rank_tensors, with_element
from support import answer, assert_same, cli, copy, edit_config, refused, source, tiny_model, weights

UP = "model.layers.1.mlp.up_proj.weight"


def other_step(model, to, seed):
    torch.manual_seed(seed)
    return changed(model, to, {n: (t + 0.1 * torch.randn(t.shape)).to(t.dtype) for n, t in weights(model).items()})


def mean(folders, shares=None, dtype=torch.bfloat16):
    """Summed in float32 in the given order, divided by the sum of the shares, and rounded once."""
    models, shares = [weights(folder) for folder in folders], torch.tensor(shares or [1.0] * len(folders))
    total = {n: sum(share * model[n].float() for share, model in zip(shares, models, strict=True)) for n in models[0]}
    return {name: (tensor / shares.sum()).to(dtype) for name, tensor in total.items()}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    first = llama(folder / "0")
    return [first, other_step(first, folder / "1", 1), other_step(first, folder / "2", 2)]


def test_the_mean_is_mergekits(out):
    inputs = sorted(source("average-llama").iterdir())
    assert_same(mean(inputs), answer("average-llama"))
    cli("average", *inputs, "-o", out)
    assert_same(out, answer("average-llama"))


@pytest.mark.parametrize("shares", [[0.2, 0.8], [1.0, 2.0, 4.0], [1.5, -0.5]], ids=str)
def test_weights_are_divided_by_their_sum(steps, out, shares):
    inputs = steps[: len(shares)]
    cli("average", *inputs, "--weights", ",".join(map(str, shares)), "-o", out)
    assert_same(out, mean(inputs, shares))


def test_a_wider_dtype_is_not_rounded_on_the_way(steps, out):
    cli("average", *steps, "--dtype", "float32", "-o", out)
    assert_same(out, mean(steps, dtype=torch.float32))
    assert config_of(out)["dtype"] == "float32"


def test_the_result_is_a_whole_model_folder(steps, out):
    cli("average", *steps, "--max-shard-size", "200kB", "-o", out)
    assert_same(out, mean(steps))
    assert config_of(out) == config_of(steps[0])
    assert (out / "generation_config.json").exists() and (out / "model.safetensors.index.json").exists()


def test_inputs_in_different_stores(steps, tmp_path, out):
    cli("convert", steps[1], "--to", "megatron", "--tp", 2, "--pp", 2, "-o", tmp_path / "megatron")
    dcp.save(weights(steps[2]), checkpoint_id=tmp_path / "dcp", no_dist=True)
    shutil.copy(steps[2] / "config.json", tmp_path / "dcp")
    cli("average", steps[0], tmp_path / "megatron", tmp_path / "dcp", "--weights", "1,2,4", "-o", out)
    assert_same(out, mean(steps, [1.0, 2.0, 4.0]))
    cli("average", tmp_path / "megatron", steps[0], "--force", "-o", out)
    assert_same(out, mean([steps[1], steps[0]]))


def test_the_output_may_be_any_framework(steps, tmp_path, out):
    target = ["--to", "megatron", "--tp", 2]
    cli("convert", changed(steps[0], tmp_path / "mean", mean(steps)), *target, "-o", tmp_path / "wanted")
    cli("average", *steps, *target, "-o", out)
    for got, wanted in zip(rank_tensors(out), rank_tensors(tmp_path / "wanted"), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"tie_word_embeddings": True}), ("phi3", {"pad_token_id": 0})]
)
def test_tied_models_and_those_without_a_layout(tmp_path, out, family, options):
    first = tiny_model(family, tmp_path / "0", **options)
    inputs = [first, other_step(first, tmp_path / "1", 1)]
    cli("average", *inputs, "-o", out)
    assert_same(out, mean(inputs, dtype=torch.float32))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_other_names_or_shapes_are_refused(tmp_path, out, family, order):
    model, name = tiny_model(family, tmp_path / "model", pad_token_id=0), "model.layers.1.mlp.down_proj.weight"
    # Transposed, it has as many elements as before.
    for number, tensor in enumerate([None, weights(model)[name].T]):
        inputs = [model, changed(model, tmp_path / str(number), {name: tensor})]
        refused("average", *inputs[::order], "-o", out, mentions=name)


def test_another_config_is_refused(steps, tmp_path, out):
    other = edit_config(copy(steps[1], tmp_path / "other"), rms_norm_eps=1e-3)
    refused("average", steps[0], other, "-o", out, mentions="rms_norm_eps")


def test_the_version_that_saved_a_config_is_no_difference(steps, tmp_path, out):
    other = edit_config(copy(steps[1], tmp_path / "other"), transformers_version="5.0.0")
    cli("average", steps[0], other, "-o", out)
    assert_same(out, mean(steps[:2]))


@pytest.mark.parametrize("shares", ["1", "1,2,3", "1,-1", "1,nan"])
def test_unusable_weights_are_refused(steps, out, shares):
    refused("average", *steps[:2], "--weights", shares, "-o", out, mentions="--weights")


def test_a_weight_that_is_not_finite_is_named(steps, tmp_path, out):
    diverged = changed(steps[1], tmp_path / "diverged", {UP: with_element(weights(steps[1])[UP], torch.nan)})
    refused("average", steps[0], diverged, "-o", out, mentions=[UP, "finite"])


def test_from_python(steps, out):
    with pytest.raises(mapc.MapcError, match="weights"):
        mapc.average(steps, output=out, weights=[0.2, 0.8])
    mapc.average(steps[:2], output=out, weights=[0.2, 0.8])
    assert_same(out, mean(steps[:2], [0.2, 0.8]))
