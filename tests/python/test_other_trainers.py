"""torchtitan, LitGPT, torchtune and OLMo-core judge their maps, each in its own environment and in both directions."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from families import FAMILIES
from families.family import ABSENT, LENGTH, with_changes
from safetensors.torch import load_file
from support import ROOT, assert_same, cli_json, python_of, refused, run, weights
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

TIED = dict(tie_word_embeddings=True)
PLAIN_HEADS = dict(head_dim=10)
LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=512)


def rope(theta=30000.0, **scaling):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=theta) | scaling)


def llama3_rope(original=8192):
    return rope(**LLAMA3, original_max_position_embeddings=original)


def original(folder, model_type, changes):
    torch.manual_seed(0)
    family = FAMILIES[model_type]
    family.save(folder, with_changes(family.tiny, changes))
    return folder


def float32(folder):
    return {name: tensor.float() for name, tensor in weights(folder).items()}


def logits_in_transformers(model_type, folder, tokens):
    with torch.no_grad():
        return FAMILIES[model_type].reference(folder, dict(input_ids=tokens)).logits


def prediction_logits(model_type, folder, tokens):
    """torchtitan gives a prediction layer the last hidden state without the final norm's scale."""
    family, tensors = FAMILIES[model_type], float32(folder)
    with torch.no_grad():
        hidden = family.reference(folder, dict(input_ids=tokens)).hidden_states[-1] / tensors["model.norm.weight"]
        return family.prediction_states(folder, tokens, hidden) @ tensors["lm_head.weight"].T


def convert(source, out, *options):
    """Asserts that the map knows every field."""
    report = cli_json("convert", source, *options, "--no-sync", "-o", out)
    assert [warning for warning in report["warnings"] if warning["code"] == "uncovered_fields"] == [], source
    return report


def judged(folder, framework, environment, models, *options, env=None):
    """Has the framework load each conversion, and compares its logits. Gives the folders that `jobs.py` describes."""
    jobs = [folder / f"{number}-{model_type}" for number, (model_type, _) in enumerate(models)]
    tokens = torch.randint(90, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    for job, (model_type, changes) in zip(jobs, models, strict=True):
        report = convert(original(job / "original", model_type, changes), job / "written", "--to", framework, *options)
        assert report["to"] == f"{framework}.{model_type}"
        torch.save(tokens, job / "tokens.pt")
    run(python_of(environment), ROOT / f"tests/trainer_cases/in_{framework}.py", *jobs, env=env)

    for job, (model_type, changes) in zip(jobs, models, strict=True):
        got = torch.load(job / "logits.pt")
        if changes.get("num_nextn_predict_layers"):
            got, predicted = got.chunk(2, -1)
            assert (predicted[:, :-1] - prediction_logits(model_type, job / "original", tokens)).abs().max() < 1e-4, job
        assert (got - logits_in_transformers(model_type, job / "original", tokens)).abs().max() < 1e-4, job
    return jobs


def read_back(job, *options):
    """What the framework saved, in float32, is recognised and gives the original."""
    convert(job / "saved", job / "back", "--to", "hf", *options)
    assert_same(job / "back", float32(job / "original"))


def read_back_without_a_config(job):
    """The framework's own record gives a config with which transformers computes the same."""
    convert(job / "saved", job / "derived", "--to", "hf")
    model_type, tokens = job.name.partition("-")[2], torch.load(job / "tokens.pt")
    assert json.loads((job / "derived/config.json").read_text())["model_type"] == model_type
    got, wanted = (logits_in_transformers(model_type, job / side, tokens) for side in ("derived", "original"))
    assert torch.equal(got, wanted), job


# A matrix product of experts needs sizes that are multiples of 16 bytes.
EXPERTS = dict(moe_intermediate_size=12)
GROUPS = dict(n_routed_experts=8, n_group=4, topk_group=2)
TORCHTITAN = [
    ("llama", llama3_rope(original=16)),
    ("qwen3", TIED | rope()),
    ("qwen3", dict(fuse_qkv=False)),
    ("qwen3_moe", EXPERTS | dict(mlp_only_layers=[1])),
    ("deepseek_v3", EXPERTS | GROUPS | rope(**YARN, mscale=0.7, mscale_all_dim=0.7)),
    ("deepseek_v3", EXPERTS | dict(q_lora_rank=None, norm_topk_prob=False, num_nextn_predict_layers=1)),
    ("deepseek_v3", EXPERTS | TIED),
]
OLD_RELEASE = ["--set", "release=v0_3"]


@pytest.mark.parametrize(
    ("environment", "options"),
    [("torchtitan", OLD_RELEASE), pytest.param("torchtitan04", [], marks=pytest.mark.full)],
    ids=["0.3", "0.4"],
)
def test_torchtitan(tmp_path, environment, options):
    jobs = judged(tmp_path, "torchtitan", environment, TORCHTITAN, *options)
    for job in jobs:
        read_back(job, "--config", job / "original/config.json", "--optimizer")
        halves = {name: tensor / 2 for name, tensor in float32(job / "original").items() if "e_score" not in name}
        wanted = {f"{name}.exp_avg": half for name, half in halves.items()}
        wanted |= {f"{name}.exp_avg_sq": half * half for name, half in halves.items()}
        assert_same(load_file(job / "back/optimizer.safetensors"), wanted)
        convert(job / "back", job / "resumed", "--to", "torchtitan", "--optimizer", *options)

    # mapc writes moments for the fused model, which is torchtitan's default.
    fused = [job for job, (_, changes) in zip(jobs, TORCHTITAN, strict=True) if "fuse_qkv" not in changes]
    run(python_of(environment), ROOT / "tests/trainer_cases/resume_in_torchtitan.py", *fused)


LITGPT = [
    ("llama", llama3_rope(original=16) | TIED),
    ("llama", rope(rope_type="linear", factor=2.0) | dict(attention_bias=True, mlp_bias=True, rms_norm_eps=1e-3)),
    ("qwen3", rope(theta=1e6)),
]


@pytest.mark.full
@pytest.mark.parametrize("rows", ["plain", "grouped"])
def test_litgpt(tmp_path, rows):
    for job in judged(tmp_path, "litgpt", "trainers", LITGPT, "--set", f"qkv_rows={rows}"):
        read_back(job, "--config", job / "original/config.json")
        read_back_without_a_config(job)


@pytest.mark.full
def test_torchtune(tmp_path):
    models = [("llama", PLAIN_HEADS | rope()), ("llama", PLAIN_HEADS | TIED | llama3_rope())]
    for job in judged(tmp_path, "torchtune", "trainers", models):
        read_back(job)


@pytest.mark.full
@pytest.mark.skipif("TORCHTUNE" not in os.environ, reason="no release has Qwen3, so TORCHTUNE must name a checkout")
def test_torchtunes_qwen3(tmp_path):
    models = [("qwen3", rope()), ("qwen3", TIED)]
    for job in judged(tmp_path, "torchtune", "trainers", models, env=dict(PYTHONPATH=os.environ["TORCHTUNE"])):
        read_back(job)


def olmo3(kinds, theta, **scaling):
    plain, scaled = rope(theta)["rope_parameters"], rope(theta, **scaling)["rope_parameters"]
    layer_types = [dict(s="sliding_attention", f="full_attention")[kind] for kind in kinds]
    return dict(layer_types=layer_types, rope_parameters=dict(sliding_attention=plain, full_attention=scaled))


OLMO = [
    ("olmo2", rope() | dict(rms_norm_eps=1e-3, eos_token_id=[2, 3])),
    ("olmo2", rope(**YARN) | TIED | dict(attention_bias=True, head_dim=12)),
    ("olmo3", olmo3("sssff", 500000.0, **YARN, attention_factor=1.2079441541679836)),
    ("olmo3", olmo3("sssff", 30000.0, **YARN)),
    ("olmo3", olmo3("fsssfs", 30000.0) | dict(num_hidden_layers=6)),
]


@pytest.mark.full
def test_olmo_core(tmp_path):
    for job in judged(tmp_path, "olmo", "trainers", OLMO):
        read_back(job, "--config", job / "original/config.json")
        read_back_without_a_config(job)


def test_a_router_bias_that_qwen3_has_no_place_for_is_named_unless_it_is_zero(tmp_path):
    def losses(source):
        warnings = cli_json("convert", source, "--to", "hf", "-o", tmp_path / f"{source.name}.hf")["warnings"]
        return [warning["message"] for warning in warnings if warning["code"] == "lost_values"]

    convert(original(tmp_path / "original", "qwen3_moe", {}), tmp_path / "fresh", "--to", "torchtitan", *OLD_RELEASE)
    assert losses(tmp_path / "fresh") == []

    state = dcp_tensors(tmp_path / "fresh")
    state["layers.1.moe.expert_bias_E"][2] = 0.001
    dcp.save(state, checkpoint_id=tmp_path / "trained", no_dist=True)
    shutil.copy(tmp_path / "original/config.json", tmp_path / "trained")
    (message,) = losses(tmp_path / "trained")
    assert "layers.1.moe.expert_bias_E" in message


def dcp_tensors(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"))


@pytest.mark.parametrize("framework", ["torchtitan", "torchtune"])
def test_a_framework_without_a_record_needs_a_config(tmp_path, out, framework):
    convert(original(tmp_path / "original", "llama", PLAIN_HEADS), tmp_path / "written", "--to", framework)
    (tmp_path / "written/config.json").unlink()
    refused("convert", tmp_path / "written", "--to", "hf", "-o", out, mentions="--config")


WINDOW = dict(use_sliding_window=True, max_window_layers=0)


@pytest.mark.parametrize(
    ("framework", "model_type", "changes", "cause"),
    [
        ("torchtitan", "llama", dict(attention_bias=True), "attention_bias"),
        ("torchtitan", "llama", dict(hidden_act="gelu"), "hidden_act"),
        ("torchtitan", "qwen3", rope(**YARN), "rope_scaling"),
        ("torchtitan", "qwen3", WINDOW, "sliding_window"),
        ("torchtitan", "qwen3_moe", dict(norm_topk_prob=False), "norm_topk_prob"),
        ("torchtitan", "deepseek_v3", rope(**YARN), "rope_scaling"),
        ("torchtitan", "deepseek_v3", dict(rope_interleave=False), "rope_interleave"),
        ("torchtune", "llama", {}, "head_dim"),
        ("torchtune", "llama", PLAIN_HEADS | llama3_rope(original=16), "rope_scaling"),
        ("torchtune", "qwen3", dict(attention_bias=True), "attention_bias"),
        ("litgpt", "llama", dict(attention_bias=True), "biases"),
        ("litgpt", "qwen3", rope(**YARN), "rope_scaling"),
        ("litgpt", "qwen3", WINDOW, "sliding_window"),
        ("olmo", "olmo2", rope(rope_type="linear", factor=2.0), "rope_scaling"),
        ("olmo", "olmo2", rope(**YARN, attention_factor=1.0), "attention_factor"),
        ("olmo", "olmo2", rope(theta=100.0, **YARN), "original context"),
    ],
)
def test_what_a_framework_cannot_express_is_refused(tmp_path, out, framework, model_type, changes, cause):
    model = original(tmp_path / "original", model_type, changes)
    refused("convert", model, "--to", framework, "-o", out, mentions=cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("parallel_residual: true", "parallel_residual"),
        ("rotary_percentage: 0.5", "rotary_percentage"),
        ("rope_base: 500000", "rope_theta"),
        ("rope_adjustments: {factor: 8.0, beta_fast: 32, beta_slow: 1, original_max_seq_len: 16}", "YaRN"),
    ],
)
def test_a_litgpt_model_that_the_config_does_not_describe_is_refused(tmp_path, out, line, cause):
    convert(original(tmp_path / "original", "llama", {}), tmp_path / "written", "--to", "litgpt")
    path = tmp_path / "written/model_config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(line)))
    refused("convert", path.parent, "--to", "hf", "-o", out, mentions=cause)


def edited_experiment(folder, changes):
    """OLMo 3 with a scaled rope, so that it has a block named `sliding` and one named `full`."""
    convert(original(folder / "original", "olmo3", olmo3("sssff", 5e5, **YARN)), folder / "written", "--to", "olmo")
    path = folder / "written/config.json"
    path.write_text(json.dumps(with_changes(json.loads(path.read_text()), changes)))
    return path.parent


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("embed_scale", 2.0, "embed_scale"),
        ("lm_head.layer_norm.name", "default", "norm"),
        ("block.full.name", "default", "layer 3"),
        ("block.full.sequence_mixer.clip_qkv", 8.0, "clip_qkv"),
        ("block.full.sequence_mixer.qk_norm.eps", 0.01, "qk_norm"),
        ("block.full.sequence_mixer.rope.scaling.factor", 4.0, "rope"),
        ("block.sliding.sequence_mixer.rope.name", "complex", "rope"),
        ("block.sliding.sequence_mixer.sliding_window.pattern", [7, 5, 7, -1, -1], "sliding_window"),
    ],
)
def test_an_olmo_model_that_the_config_does_not_describe_is_refused(tmp_path, out, field, value, cause):
    refused("convert", edited_experiment(tmp_path, {f"model.{field}": value}), "--to", "hf", "-o", out, mentions=cause)


def test_an_unknown_field_of_an_olmo_block_is_named(tmp_path, out):
    field = "model.block.full.sequence_mixer.of_a_later_release"
    warnings = cli_json("convert", edited_experiment(tmp_path, {field: True}), "--to", "hf", "-o", out)["warnings"]
    assert [warning["facts"]["fields"] for warning in warnings] == [[field]]


def test_the_spellings_of_olmos_releases_are_read(tmp_path, out):
    """Its HF config has the rope's fields at the top, and older OLMo-core has `attention` for `sequence_mixer`."""
    model = original(tmp_path / "original", "olmo3", olmo3("sssfs", 5e5, **YARN))
    convert(model, tmp_path / "nested", "--to", "olmo")
    flat = dict(rope_parameters=ABSENT, layer_types=ABSENT, rope_theta=500000, rope_scaling=YARN)
    (model / "config.json").write_text(json.dumps(with_changes(json.loads((model / "config.json").read_text()), flat)))
    convert(model, tmp_path / "flat", "--to", "olmo")
    text = (tmp_path / "flat/config.json").read_text()
    assert text == (tmp_path / "nested/config.json").read_text()

    (tmp_path / "flat/config.json").write_text(text.replace("sequence_mixer", "attention"))
    convert(tmp_path / "flat", out, "--to", "hf")
    assert_same(out, model)
