"""vLLM's sharded files. With --full, vLLM's own loaders judge them; the rest holds mapc to files that vLLM wrote."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch
from families import FAMILIES
from families.family import ABSENT, with_changes
from safetensors.torch import load_file, save_file
from support import ROOT, answer, assert_same, cli_json, copy, edit_config, python_of, refused, run, source, weights

DEEPSEEK, QWEN2, EXPERTS = "vllm-deepseekv3-tp2", "vllm-qwen2-tp2-pp2", "vllm-qwen3moe-tp2-ep2"
PREDICTING = "megatron-deepseekv3-mtp-pp2"
EXPERT_PARALLEL = ["--set", "enable_expert_parallel=true"]
TIED = dict(tie_word_embeddings=True)
ROUTER = dict(topk_method="noaux_tc", scoring_func="sigmoid")
EXPERT_WIDTH = dict(moe_intermediate_size=12)


def convert(folder, out, *options):
    """Gives the warnings as one text."""
    report = cli_json("convert", folder, *options, "--no-sync", "-o", out)
    return "\n".join(warning["message"] for warning in report["warnings"])


def ranks(folder):
    """Each rank's tensors, whichever part they are in."""
    found = defaultdict(dict)
    for path in folder.glob("model-*-part-*.safetensors"):
        found[path.name.partition("-part-")[0]] |= load_file(path)
    return found


def assert_same_ranks(folder, wanted_folder):
    got, wanted = ranks(folder), ranks(wanted_folder)
    assert wanted and sorted(got) == sorted(wanted)
    for rank in wanted:
        assert_same(got[rank], wanted[rank])


def edited(case, to, edit):
    """A copy of vLLM's files in which `edit` has changed each file's tensors."""
    folder = copy(source(case), to)
    for path in folder.glob("*.safetensors"):
        save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@dataclass
class Job:
    model_type: str
    changes: dict = field(default_factory=dict)
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    partition: list | None = None
    dtype: str | None = None

    def save_model(self, folder):
        torch.manual_seed(0)
        family = FAMILIES[self.model_type]
        usual = dict(qwen3_moe=EXPERT_WIDTH, deepseek_v3=EXPERT_WIDTH | ROUTER).get(self.model_type, {})
        family.save(folder, with_changes(family.tiny | usual, self.changes))
        return folder

    def options(self):
        options = ["--to", "vllm", "--tp", self.tp, "--pp", self.pp]
        if self.expert_parallel:
            options += EXPERT_PARALLEL
        if self.partition:
            options += ["--set", f"pp_layer_partition={self.partition}"]
        if self.dtype:
            options += ["--dtype", self.dtype]
        return options

    def describe(self, folder):
        """Tells load_in_vllm.py the same. Parts are small, so that each rank has several."""
        job = dict(tp=self.tp, pp=self.pp, enable_expert_parallel=self.expert_parallel, part_bytes=20_000)
        if self.partition:
            job["environment"] = dict(VLLM_PP_LAYER_PARTITION=",".join(map(str, self.partition)))
        if self.dtype:
            job["dtype"] = self.dtype
        (folder / "job.json").write_text(json.dumps(job))
        return folder


def load_in_vllm(folders):
    """Gives the error of each job that failed."""
    run(python_of("vllm"), ROOT / "tests/interop/load_in_vllm.py", *folders, timeout=1200)
    return {folder.name: (folder / "error.txt").read_text() for folder in folders if (folder / "error.txt").exists()}


def assert_loads(folders):
    """vLLM's loader only warns of a wrong shape or dtype, so the files are also compared with those that it saves."""
    errors = load_in_vllm(folders)
    assert not errors, "\n".join(f"{name}: {error[-1500:]}" for name, error in errors.items())
    for folder in folders:
        assert_same_ranks(folder / "written", folder / "saved")


SIX_HEADS = dict(num_attention_heads=6, num_key_value_heads=6, hidden_size=48, intermediate_size=60)
LOADED = dict(
    dense=[
        Job("llama"),
        Job("llama", dict(attention_bias=True, mlp_bias=True), tp=4),
        Job("llama", TIED, tp=2),
        Job("llama", TIED | dict(num_hidden_layers=5), pp=3),
        Job("llama", dict(num_hidden_layers=6), pp=4),
        Job("llama", SIX_HEADS | dict(vocab_size=150), tp=3, dtype="float16"),
        Job("llama", dict(num_hidden_layers=4), pp=2, partition=[1, 3]),
        Job("mistral", tp=4),
        Job("qwen2", TIED | dict(num_key_value_heads=1), tp=2, pp=2),
        Job("qwen3", TIED, tp=4),
        Job("qwen3", TIED | dict(num_hidden_layers=4), pp=3),
    ],
    mixtures=[
        Job("qwen3_moe", dict(mlp_only_layers=[1]), tp=4),
        Job("qwen3_moe", dict(num_experts=7, moe_intermediate_size=10), tp=4, expert_parallel=True),
        Job("qwen3_moe", TIED | dict(num_hidden_layers=4, decoder_sparse_step=2), tp=2, pp=2, expert_parallel=True),
        Job("qwen3_moe", TIED, expert_parallel=True),
        Job("deepseek_v3", tp=4, dtype="float16"),
        Job("deepseek_v3", dict(q_lora_rank=None, n_routed_experts=5), tp=2, pp=2, expert_parallel=True),
        Job("deepseek_v3", dict(first_k_dense_replace=2, n_shared_experts=1), pp=3),
    ],
)


@pytest.mark.full
@pytest.mark.parametrize("kind", LOADED)
def test_vllm_gets_the_same_parameters_and_its_own_files_give_the_model(tmp_path, kind):
    folders = [tmp_path / f"{number}-{job.model_type}" for number, job in enumerate(LOADED[kind])]
    for folder, job in zip(folders, LOADED[kind], strict=True):
        convert(job.save_model(folder / "original"), folder / "written", *job.options())
        job.describe(folder)
    assert_loads(folders)

    for folder, job in zip(folders, LOADED[kind], strict=True):
        convert(folder / "saved", folder / "back", "--to", "hf")
        wanted = weights(folder / "original")
        for name, tensor in wanted.items():
            if job.dtype and tensor.dtype != torch.float32:
                wanted[name] = tensor.to(getattr(torch, job.dtype))
        assert_same(folder / "back", wanted)


@pytest.mark.full
def test_vllm_gets_the_same_parameters_from_other_sources(tmp_path):
    """vLLM's answer is for `original`, and mapc is given the same model in another form."""
    trained, predicting, bare, tied = (tmp_path / name for name in ("trained", "predicting", "bare", "tied"))
    job = Job("deepseek_v3", tp=2, expert_parallel=True)

    case = "megatron-deepseekv3-tp2-ep2-etp1"
    edit_config(copy(answer(case), trained / "original"), **ROUTER)
    convert(source(case), trained / "written", *job.options())

    Job("deepseek_v3", dict(num_nextn_predict_layers=1)).save_model(predicting / "original")
    convert(predicting / "original", predicting / "written", *job.options())

    job.save_model(bare / "original")
    Job("deepseek_v3", dict.fromkeys(ROUTER, ABSENT)).save_model(bare / "source")
    convert(bare / "source", bare / "written", *job.options())

    # vLLM's DeepSeek does not tie its head, and needs it spelt out.
    tensors = weights(Job("deepseek_v3", TIED).save_model(tied / "source"))
    edit_config(copy(tied / "source", tied / "original"), tie_word_embeddings=False)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    save_file(tensors | head, tied / "original/model.safetensors")
    convert(tied / "source", tied / "written", *job.options())

    assert_loads([job.describe(folder) for folder in (trained, predicting, bare, tied)])


@pytest.mark.full
def test_vllm_gets_the_same_fp8_codes_and_scales(tmp_path):
    blocks = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    heads, experts = dict(head_dim=128), dict(moe_intermediate_size=256)
    latent = dict(q_lora_rank=128, kv_lora_rank=128, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    jobs = [
        Job("llama", blocks | heads, tp=2),
        Job("qwen3_moe", blocks | heads | experts, tp=2, expert_parallel=True),
        Job("deepseek_v3", blocks | latent | experts, tp=2),
    ]
    folders = [tmp_path / job.model_type for job in jobs]
    for folder, job in zip(folders, jobs, strict=True):
        convert(job.save_model(folder / "dense"), folder / "original", "--to", "hf", "--quantize", "fp8")
        convert(folder / "original", folder / "written", *job.options())
        job.describe(folder)
    assert_loads(folders)

    for folder in folders:
        convert(folder / "saved", folder / "back", "--to", "hf")
        assert_same(folder / "back", folder / "original")


# Each has the words of mapc's refusal, and then those of vLLM's.
REFUSED = [
    (Job("llama", tp=3), "4 attention heads", "attention heads"),
    (Job("qwen3", SIX_HEADS | dict(num_key_value_heads=2, vocab_size=150), tp=3), "2 key/value heads", "kv_heads"),
    (Job("llama", SIX_HEADS, tp=3), "vocabulary to 128 rows", "128 is not divisible by 3"),
    (Job("llama", dict(intermediate_size=54), tp=4), "gate_proj", "54 is not divisible by 4"),
    (Job("qwen3_moe", dict(num_experts=3), tp=4), "its 3 experts", "number of experts"),
    (Job("qwen3_moe", dict(moe_intermediate_size=10), tp=4), "enable_expert_parallel", "intermediate_size"),
    (Job("qwen3_moe", dict(mlp_only_layers=[2]), pp=2), "experts on every stage", "No Qwen3MoE layer"),
]


@pytest.mark.full
def test_vllm_refuses_what_mapc_refuses(tmp_path):
    folders = [tmp_path / str(number) for number in range(len(REFUSED))]
    for folder, (job, _, _) in zip(folders, REFUSED, strict=True):
        job.save_model(folder / "original")
        job.describe(folder)
    errors = load_in_vllm(folders)
    for folder, (job, _, cause) in zip(folders, REFUSED, strict=True):
        assert cause in errors.get(folder.name, ""), job


def test_what_vllm_cannot_hold_is_refused_with_the_cause(tmp_path, out):
    others = [
        (Job("llama", pp=4), "no layers"),
        (Job("llama", dict(hidden_act="gelu")), "hidden_act"),
        # vLLM would load these without some of their biases.
        (Job("qwen3", dict(attention_bias=True)), "o_proj"),
        (Job("qwen3_moe", dict(attention_bias=True)), "o_proj"),
        (Job("deepseek_v3", dict(attention_bias=True)), "attention_bias"),
        (Job("deepseek_v3", dict(rope_interleave=False)), "rope_interleave"),
        (Job("deepseek_v3", dict(n_routed_experts=3), tp=4, expert_parallel=True), "3 experts"),
    ]
    for number, (job, cause, *_) in enumerate(REFUSED + others):
        refused("convert", job.save_model(tmp_path / str(number)), *job.options(), "-o", out, mentions=cause)


def test_ep_is_refused_with_the_way_to_get_it(out):
    refused("convert", answer(EXPERTS), "--to", "vllm", "--ep", 5, "-o", out, mentions="enable_expert_parallel=true")


@pytest.mark.parametrize("options", [["[1,1,1]"], ["[5,1]", "--pp", 2]])
def test_a_partition_that_does_not_fit_is_refused(out, options):
    partition, *degrees = options
    command = ["convert", answer(QWEN2), "--to", "vllm", "--set", f"pp_layer_partition={partition}", *degrees]
    refused(*command, "-o", out, mentions="a list like [30,31]")


def test_another_format_is_not_taken_for_vllms(out):
    assert "vLLM does not load it" in convert(answer(QWEN2), out, "--to", "vllm", "--format", "torch")


def test_the_index_that_vllms_script_copies_from_the_original_is_passed_over(tmp_path, out):
    save, index = copy(source(QWEN2), tmp_path / "save"), "model.safetensors.index.json"
    (save / index).write_bytes((source("hf-safetensors-sharded") / index).read_bytes())
    assert cli_json("convert", save, "--to", "hf", "-o", out)["files_left"] == [index]
    assert_same(out, answer(QWEN2))


def test_resharding_keeps_expert_parallelism_unless_told_otherwise(tmp_path):
    def expert_shapes(folder):
        name = "model.layers.0.mlp.experts.routed_experts.w2_weight"
        return [tuple(tensors[name].shape) for _, tensors in sorted(ranks(folder).items())]

    kept, cut, again = (tmp_path / name for name in ("kept", "cut", "again"))
    convert(source(EXPERTS), kept, "--to", "vllm", "--tp", 4)
    assert expert_shapes(kept) == [(2, 32, 20), (1, 32, 20), (1, 32, 20), (1, 32, 20)]
    convert(kept, cut, "--to", "vllm", "--tp", 2, "--set", "enable_expert_parallel=false")
    assert expert_shapes(cut) == [(5, 32, 10), (5, 32, 10)]
    convert(cut, again, "--to", "vllm", "--tp", 2, *EXPERT_PARALLEL)
    assert_same_ranks(again, source(EXPERTS))


def test_only_reading_experts_warns_of_kernels_that_reorder(tmp_path):
    for case in (EXPERTS, DEEPSEEK):
        assert "may have reordered" in convert(source(case), tmp_path / case, "--to", "hf")
    assert convert(source(QWEN2), tmp_path / "dense", "--to", "hf") == ""


def test_only_a_width_that_kernels_pad_warns_when_writing(tmp_path):
    model = Job("qwen3_moe", dict(moe_intermediate_size=128)).save_model(tmp_path / "model")
    assert "--moe-backend triton" in convert(model, tmp_path / "cut", "--to", "vllm", "--tp", 2)
    assert convert(model, tmp_path / "whole", "--to", "vllm", "--tp", 2, *EXPERT_PARALLEL) == ""


def test_scales_that_are_not_one_are_named(tmp_path, out):
    name = "model.layers.1.self_attn.attn._k_scale"
    folder = edited(EXPERTS, tmp_path / "scaled", lambda tensors: tensors | {name: torch.tensor(0.5)})
    assert "FP8 cache" in convert(folder, out, "--to", "hf")
    assert_same(out, answer(EXPERTS))


def test_scales_and_the_router_bias_are_always_float32(tmp_path, out):
    model = copy(answer(DEEPSEEK), tmp_path / "model")
    save_file({name: tensor.bfloat16() for name, tensor in weights(model).items()}, model / "model.safetensors")
    convert(model, out, "--to", "vllm", "--dtype", "float16")
    for name, tensor in ranks(out)["model-rank-0"].items():
        assert tensor.dtype == (torch.float32 if name.endswith(("_scale", "_bias")) else torch.float16), name


def test_deepseek_gets_the_router_fields_that_transformers_assumes(tmp_path, out):
    model = Job("deepseek_v3", dict.fromkeys(ROUTER, ABSENT)).save_model(tmp_path / "model")
    assert not ROUTER.keys() & config_of(model).keys()
    convert(model, out, "--to", "vllm")
    assert ROUTER.items() <= config_of(out).items()


def test_a_scheme_that_vllm_would_not_load_is_refused(out):
    refused("convert", source("dequant-ct-fp8-channel-llama"), "--to", "vllm", "-o", out, mentions="--dequantize")


def test_prediction_layers_are_left_out_with_a_warning(out):
    assert "no place for the prediction layers" in convert(source(PREDICTING), out, "--to", "vllm")
    assert config_of(out)["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("case", [QWEN2, DEEPSEEK])
def test_a_cpu_engines_save_is_refused_with_the_cause(tmp_path, out, case):
    def without_linear_weights(tensors):
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("_proj.weight")}

    folder = edited(case, tmp_path / "save", without_linear_weights)
    refused("convert", folder, "--to", "hf", "-o", out, mentions="engine on a CPU")


@pytest.mark.parametrize(
    "lost, cause",
    [
        ("model-pp-0-tp-1-part-0.*", "model-pp-0-tp-1-part-0.safetensors"),
        ("model-pp-0-*", "model-pp-0-tp-0-part-0.safetensors"),
        ("model-pp-1-*", "model.norm.weight"),
        ("model-pp-*-tp-1-*", "other ranks may be missing"),
    ],
)
def test_missing_ranks_are_refused(tmp_path, out, lost, cause):
    folder = copy(source(QWEN2), tmp_path / "save")
    for path in list(folder.glob(lost)):
        path.unlink()
    refused("convert", folder, "--to", "hf", "-o", out, mentions=cause)


def test_any_missing_part_is_refused(tmp_path, out):
    folder = tmp_path / "parts"
    convert(answer(QWEN2), folder, "--to", "vllm", "--tp", 2, "--max-shard-size", "20kB")
    parts = sorted(folder.glob("model-rank-1-*"))
    assert len(parts) > 2
    for path in parts:
        hidden = path.rename(tmp_path / "hidden")
        refused("convert", folder, "--to", "hf", "-o", out, mentions=[])
        hidden.rename(path)
