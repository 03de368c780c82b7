"""--base and --fill, on architectures that have no built-in layout and on one that has."""

import json

import mapc
import pytest
import torch
import transformers
from support import (
    assert_same,
    cli,
    cli_json,
    contents,
    edit_config,
    logits,
    refused,
    source,
    tiny_model,
    weights,
    write_files,
)


class Run:
    """A base model, and a trained one as transformers holds it in memory."""

    def __init__(self, folder, family="starcoder2", **changes):
        self.base, self.folder, self.out = (
            tiny_model(family, folder / "base", **changes),
            folder / "run",
            folder / "out",
        )
        write_files(self.base, {"tokenizer.json": "{}", "README.md": "the base's card"})
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.base)
        for parameter in self.model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.state = self.model.state_dict()
        self.command = ["convert", self.folder, "--to", "hf", "--base", self.base, "--force", "-o", self.out]

    def save(self, *ranks):
        self.folder.mkdir(exist_ok=True)
        for rank, state in enumerate(ranks or [self.state]):
            torch.save(state, self.folder / (f"rank_{rank}.pt" if len(ranks) > 1 else "last.pt"))

    def check(self):
        self.model.save_pretrained(wanted := self.out.with_name("wanted"))
        assert_same(self.out, wanted)
        assert torch.equal(logits(self.out), logits(wanted))

    def shares(self, axes, count=2):
        ranks = [dict(self.state) for _ in range(count)]
        for name, tensor in self.state.items():
            axis = next((axis for part, axis in axes.items() if part in name and axis < tensor.dim()), None)
            for rank, state in enumerate(ranks):
                state[name] = tensor if axis is None else tensor.chunk(count, axis)[rank].clone()
        return ranks


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("family", ["starcoder2", "llama"])
@pytest.mark.parametrize("prefix", ["", "model.", "policy.net."])
def test_the_base_gives_files_names_and_ties(tmp_path, family, prefix):
    run = Run(tmp_path, family)
    run.save({prefix + name: tensor for name, tensor in run.state.items()})
    report = cli_json(*run.command)
    assert report["shapes_checked"] and report["warnings"] == []
    assert sorted(contents(run.out)) == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    run.check()


def test_without_a_base_the_warning_offers_one(run):
    run.save()
    assert "--base" in cli("convert", run.folder, "--to", "hf", "--config", run.base, "-o", run.out).stderr


def test_the_checkpoints_own_files_come_first(run):
    run.save()
    run.model.config.rope_parameters["rope_theta"] = 77.0
    run.model.config.save_pretrained(write_files(run.folder, {"tokenizer.json": '{"own": 1}'}))
    write_files(run.base, {"chat_template.jinja": "it would override the one in a tokenizer's config"})
    cli(*run.command)
    run.check()
    assert "own" in (run.out / "tokenizer.json").read_text() and not (run.out / "chat_template.jinja").exists()


def test_a_trainers_settings_are_not_the_models_config(run):
    run.save()
    write_files(run.folder, {"config.json": '{"lr": 0.1}'})
    assert "names no model_type" in cli(*run.command).stderr
    run.check()


def test_a_tie_may_be_saved_under_its_other_name(run):
    run.save({name: tensor for name, tensor in run.state.items() if "embed_tokens" not in name})
    cli(*run.command)
    run.check()


def test_a_bare_trunk_under_a_wrapper_gets_the_bases_names(run):
    run.save({f"backbone.{name}": tensor for name, tensor in run.model.model.state_dict().items()})
    cli(*run.command)
    run.check()


def test_fill_and_drop_are_not_advised_for_renamed_tensors(run):
    run.save({name.replace("c_fc", "up"): tensor for name, tensor in run.state.items()})
    message = refused(*run.command, mentions="may be the same tensors")
    assert "--fill" not in message and "--drop" not in message


def test_fsdps_name_for_the_class_does_not_excuse_a_missing_head(tmp_path):
    run = Run(tmp_path, tie_word_embeddings=False)
    run.save({name: tensor for name, tensor in run.state.items() if name != "lm_head.weight"})
    run.model.config.save_pretrained(run.folder)
    for name in ("FSDPStarcoder2ForCausalLM", "MyModelForCausalLM"):
        edit_config(run.folder, architectures=[name])
        refused(*run.command, mentions="lacks lm_head.weight")


def test_a_sentence_models_other_weights_are_taken_only_on_request(tmp_path, out):
    base = source("report-sentence-modules")
    torch.save(weights(base), tmp_path / "last.pt")
    command = ["convert", tmp_path / "last.pt", "--to", "hf", "--force", "-o", out]
    refused(*command, "--base", base, mentions="--fill '2_Dense/model.safetensors'")
    assert "are not taken" in cli(*command, "--config", base).stderr and not (out / "modules.json").exists()
    assert cli(*command, "--base", base, "--fill", "2_Dense/*").stderr == ""
    assert (out / "2_Dense/model.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        ({"model.norm.bias": None}, ["lacks model.norm.bias", "--fill"]),
        ({"v_head.weight": torch.ones(1, 48)}, ["has v_head.weight", "--keep"]),
        ({"model.layers.1.mlp.c_fc.weight": torch.ones(30, 48)}, ["c_fc.weight has the wrong shape", "rank's share"]),
        ({"lm_head.weight": torch.ones(101, 48)}, ["lm_head.weight", "tie_word_embeddings=false"]),
    ],
)
def test_what_does_not_fit_the_base_is_refused(run, change, mentions):
    run.save({name: tensor for name, tensor in (run.state | change).items() if tensor is not None})
    refused(*run.command, mentions=mentions)
    assert mentions[0] in cli("check", run.folder, "--base", run.base, status=1).stderr


def test_a_head_that_differs_in_one_value_is_not_taken_for_tied(tmp_path):
    run = Run(tmp_path, vocab_size=1001)
    run.state["lm_head.weight"] = run.state["lm_head.weight"].clone()
    run.state["lm_head.weight"][500, 3] += 1
    run.save()
    refused(*run.command, mentions="tie_word_embeddings=false")
    cli(*run.command, "--from-set", "tie_word_embeddings=false")
    assert_same(run.out, run.state)


def test_extra_tensors_are_kept_or_dropped_on_request(run):
    run.save(run.state | {"v_head.weight": torch.ones(1, 48)})
    cli(*run.command, "--keep", "v_head.*")
    assert "v_head.weight" in weights(run.out)
    assert cli_json(*run.command, "--drop", "v_head.*")["dropped"] == ["v_head.weight"]
    run.check()


def test_added_tokens_need_the_new_size(run):
    run.model.resize_token_embeddings(104)
    run.save(run.model.state_dict())
    refused(*run.command, mentions="--from-set vocab_size=104")
    cli(*run.command, "--from-set", "vocab_size=104")
    run.check()


def test_two_copies_of_the_model_need_a_choice(run):
    untrained = {f"teacher.{name}": tensor for name, tensor in weights(run.base).items()}
    run.save(untrained | {f"student.{name}": tensor for name, tensor in run.state.items() if "embed" not in name})
    refused(*run.command, mentions="--drop 'teacher.*'")
    cli(*run.command, "--drop", "teacher.*")
    run.check()


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_classifier_keeps_its_own_head_and_loses_its_wrapper(run, is_bare):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.base, num_labels=3)
    model.save_pretrained(run.folder)
    wanted = weights(run.folder)
    if is_bare:
        model.model.save_pretrained(run.base)
    torch.save(
        {f"net.{name}": tensor for name, tensor in wanted.items()} | {"loss.weight": torch.ones(3)},
        run.folder / "last.pt",
    )
    (run.folder / "model.safetensors").unlink()
    refused(*run.command, mentions="loss.weight")
    assert "score.weight" in cli(*run.command, "--keep", "loss.*").stderr
    assert_same(run.out, wanted | {"loss.weight": torch.ones(3)})


@pytest.mark.parametrize(("family", "tied"), [("starcoder2", True), ("llama", True), ("llama", False)])
def test_fill_takes_only_what_is_missing(tmp_path, family, tied):
    run = Run(tmp_path, family, tie_word_embeddings=tied)
    frozen = {name: tensor for name, tensor in weights(run.base).items() if "embed" in name or ".0.mlp." in name}
    run.model.load_state_dict(frozen, strict=False)
    run.save({name: t for name, t in run.state.items() if name not in frozen and not (tied and "lm_head" in name)})
    refused(*run.command, "--fill", "*.mlp.*", mentions="embed_tokens")
    report = cli_json(*run.command, "--fill", "*")
    assert sorted(report["filled"]) == sorted(frozen)
    run.check()
    assert "filled   model." in cli(*run.command, "--fill", "*").stdout
    assert mapc.convert(run.folder, base=run.base, fill="*", output=run.out, force=True)["filled"] == report["filled"]


def test_filled_tensors_are_sharded_like_the_others(tmp_path):
    run = Run(tmp_path, "llama")
    name = "model.layers.2.self_attn.k_proj.weight"
    run.model.load_state_dict({name: weights(run.base)[name]}, strict=False)
    run.save({key: tensor for key, tensor in run.state.items() if key != name})
    cli(
        "convert",
        run.folder,
        "--base",
        run.base,
        "--fill",
        name,
        "--to",
        "megatron",
        "--tp",
        2,
        "-o",
        tmp_path / "mcore",
    )
    cli("convert", tmp_path / "mcore", "--to", "hf", "-o", run.out)
    run.check()


def test_fill_needs_a_base_that_has_the_tensor(tmp_path):
    run = Run(tmp_path, "llama")
    run.save({name: tensor for name, tensor in run.state.items() if name != "model.norm.weight"})
    refused("convert", run.folder, "--to", "hf", "--fill", "*", "-o", run.out, mentions="--base")
    (run.base / "model.safetensors").unlink()
    refused(*run.command, "--fill", "*", mentions="the base has no weights")


AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "c_fc": 0, "o_proj": 1, "c_proj": 1}


@pytest.mark.parametrize("copies", [1, 2])
def test_ranks_are_joined_along_the_only_axis_that_gives_the_bases_shape(run, copies):
    run.save(*run.shares(AXES | {"embed_tokens": 0, "lm_head": 0}) * copies)
    cli(*run.command)
    run.check()


def test_shares_are_never_taken_for_drifted_copies(run):
    run.save(*run.shares(AXES))
    command = ["convert", run.folder, "--to", "hf", "--config", run.base, "-o", run.out]
    refused(*command, mentions="--base")
    refused(*command, "--replicas", "first", mentions="unrelated")


@pytest.mark.parametrize("renamed", [False, True])
def test_a_fused_tensors_order_is_not_guessed(tmp_path, renamed):
    run = Run(tmp_path, "phi3", pad_token_id=0)
    ranks = run.shares({"qkv_proj": 0, "gate_up_proj": 0, "o_proj": 1, "down_proj": 1})
    if renamed:
        # Then only the sizes show it.
        def plain(state):
            return {name.replace("qkv", "a").replace("gate_up", "b"): tensor for name, tensor in state.items()}

        torch.save(plain(weights(run.base)), run.base / "pytorch_model.bin")
        (run.base / "model.safetensors").unlink()
        ranks = map(plain, ranks)
    run.save(*ranks)
    refused(*run.command, mentions="fused")


def test_a_maps_outputs_are_held_against_the_base(run, tmp_path):
    run.save({name.replace("layers", "blocks"): tensor for name, tensor in run.state.items()})
    (path := tmp_path / "my.map").write_text("a -> b:\n  model.blocks.* -> model.layers.*: rename\n  *: rename\n")
    cli("apply", path, run.folder, "--base", run.base, "-o", run.out)
    run.check()
    path.write_text("a -> b:\n  model.blocks.* -> model.h.*: rename\n  *: rename\n")
    refused("apply", path, run.folder, "--base", run.base, "--force", "-o", run.out, mentions="lacks model.layers")


def test_dense_weights_do_not_get_the_bases_quantization_config(run):
    run.save()
    edit_config(run.base, quantization_config={"quant_method": "fp8"})
    cli(*run.command)
    assert "quantization_config" not in json.loads((run.out / "config.json").read_text())
