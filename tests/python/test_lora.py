"""`--lora merge` and `--lora adapter`, judged by PEFT's unmerged model, since its own merge of tied ends is wrong."""

import json
import shutil
from dataclasses import asdict

import mapc
import peft
import pytest
import torch
import transformers
from adapters import TOKENS, adapted, as_if_trained, assert_close, edit_adapter, load, lora_config, outputs, saved
from families import FAMILIES
from safetensors.torch import load_file, save_file
from schemes import config_of, dense_model, llama, quantised_model
from support import CORPUS, answer, assert_same, bits, cli, cli_json, copy, refused, source, tiny_model, weights

LAYER = "base_model.model.model.layers.0"
EMBEDDING, HEAD = "embed_tokens", "lm_head"


def merge(adapter, base, out, *options):
    return ["convert", adapter, "--to", "hf", "--lora", "merge", *["--base", base] * bool(base), *options, "-o", out]


def adapter_tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


def assert_merges(base, out, **options):
    model = adapted(base, **options)
    assert (outputs(model) - outputs(load(base))).abs().max() > 0.05
    cli(*merge(saved(model, out.with_name("adapter")), base, out))
    assert_close(outputs(load(out)), outputs(model))
    return model


def checkpoint_of(model, base, folder):
    """What a plain training loop saves: the base and the adapter together, under PEFT's names in memory."""
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    shutil.copy(base / "config.json", folder)
    return folder


def config_file(model, folder, name="default"):
    model.peft_config[name].save_pretrained(folder)
    return folder / "adapter_config.json"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("base"), num_hidden_layers=2, attention_bias=True)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("tied"), num_hidden_layers=2, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def model(base):
    return adapted(base)


@pytest.fixture
def adapter(model, tmp_path):
    return saved(model, tmp_path / "adapter")


VARIANTS = {
    "all linear": dict(target_modules="all-linear"),
    "rslora": dict(use_rslora=True),
    "patterns": dict(
        rank_pattern={"1.mlp.down_proj": 5, "proj": 9}, alpha_pattern={r"0\.self_attn\..*": 11, "v_proj": 2}
    ),
    "biases": dict(target_modules=["q_proj", "o_proj"], lora_bias=True, bias="all"),
    "both ends": dict(target_modules=[EMBEDDING, HEAD]),
    "saved norm and head": dict(modules_to_save=["model.norm", HEAD]),
    "tokens": dict(trainable_token_indices=[7, 0, 21]),
    "tokens at each end": dict(trainable_token_indices={EMBEDDING: [7, 0, 21], HEAD: [14, 3]}),
    "dora": dict(target_modules="all-linear", use_dora=True),
    "dora on the embedding": dict(target_modules=[EMBEDDING, "up_proj"], use_dora=True),
}

# With each, whether the ends must stay tied. Otherwise the logits alone decide.
TIED = {
    "neither end": (dict(), True),
    "embedding": (dict(target_modules=[EMBEDDING]), False),
    "head": (dict(target_modules=[HEAD]), False),
    "both ends": (dict(target_modules=[EMBEDDING, HEAD]), False),
    "embedding, kept tied": (dict(target_modules=[EMBEDDING], ensure_weight_tying=True), False),
    "head, kept tied": (dict(target_modules=[HEAD], ensure_weight_tying=True), False),
    "dora on the embedding": (dict(target_modules=[EMBEDDING], use_dora=True), False),
    "saved embedding": (dict(modules_to_save=[EMBEDDING]), False),
    "saved head": (dict(modules_to_save=[HEAD]), False),
    "saved embedding, kept tied": (dict(modules_to_save=[EMBEDDING], ensure_weight_tying=True), True),
    "tokens": (dict(trainable_token_indices=[7, 0, 21]), True),
    "tokens under the head's product": (dict(target_modules=[HEAD], trainable_token_indices=[7, 0, 21]), False),
    "tokens at each end": (dict(trainable_token_indices={EMBEDDING: [7, 0, 21], HEAD: [14, 3]}), False),
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_a_merge_computes_what_the_unmerged_model_does(base, out, options):
    assert_merges(base, out, **options)


@pytest.mark.parametrize(("options", "stays_tied"), TIED.values(), ids=TIED)
def test_a_tied_base(tied, out, options, stays_tied):
    assert_merges(tied, out, **options)
    # Other programs go by the config alone, so it must agree with the tensors.
    assert config_of(out)["tie_word_embeddings"] == ("lm_head.weight" not in weights(out))
    assert config_of(out)["tie_word_embeddings"] or not stays_tied


@pytest.mark.parametrize("name", TIED)
def test_a_tied_models_training_checkpoint_gives_the_merge_and_the_adapter(tied, tmp_path, out, name):
    model = adapted(tied, **TIED[name][0])
    checkpoint = checkpoint_of(model, tied, tmp_path / "run")
    given = ["--adapter-config", config_file(model, tmp_path / "config")]
    cli(*merge(checkpoint, None, out, *given))
    assert_close(outputs(load(out)), outputs(model))
    cli("convert", checkpoint, "--to", "hf", "--lora", "adapter", *given, "-o", tmp_path / "adapter")
    assert_close(outputs(peft.PeftModel.from_pretrained(load(tied), tmp_path / "adapter")), outputs(model))


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["c_attn", "c_proj", "c_fc"]),
        dict(target_modules=["c_attn", "c_proj", "c_fc"], use_dora=True),
        # One `fan_in_fan_out` is saved for all modules, and these two kinds need opposite values.
        dict(target_modules=["c_proj", HEAD]),
        dict(target_modules=["c_proj", "wte"]),
    ],
    ids=["plain", "dora", "with the head", "with the embedding"],
)
def test_gpt2s_transposed_weights(tmp_path, out, options):
    assert_merges(tiny_model("gpt2", tmp_path / "base", num_hidden_layers=2), out, **options)


@pytest.mark.parametrize(
    "options",
    [
        dict(target_parameters=["mlp.experts.gate_up_proj"]),
        dict(target_parameters=["mlp.experts.down_proj"]),
        dict(target_parameters=["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]),
        # PEFT turns this into parameters, the router among them, with patterns that double one rank and alpha.
        dict(target_modules="all-linear"),
    ],
    ids=["gate and up", "down", "both", "all linear"],
)
def test_experts_that_are_fused_only_in_memory(tmp_path, out, options):
    # Each expert's matrices are square, so that shapes cannot tell the factors apart.
    base = tiny_model("mixtral", tmp_path / "base", num_hidden_layers=2, num_local_experts=4, intermediate_size=48)
    assert_merges(base, out, **dict(target_modules=["q_proj", "o_proj"]) | options)
    assert weights(out).keys() == weights(base).keys()


@pytest.mark.parametrize("name", ["mistral3", "qwen2_5_vl"])
def test_a_vision_language_model_has_other_names_in_memory(tmp_path, out, name):
    family, base = FAMILIES[name], tmp_path / "base"
    torch.manual_seed(0)
    family.save(base, family.tiny)
    model = adapted(base, family.auto_class(), target_modules="all-linear")
    cli(*merge(saved(model, tmp_path / "adapter"), base, out, "--dtype", "float32"))
    assert weights(out).keys() == weights(base).keys()
    inputs = family.inputs(family.config(family.tiny))
    assert_close(outputs(load(out, family.auto_class()), **inputs), outputs(model, **inputs))


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_architecture_without_a_layout(tmp_path, out, is_tied):
    assert "phi3" not in cli("list").stdout
    base = tiny_model("phi3", tmp_path / "base", num_hidden_layers=2, pad_token_id=0, tie_word_embeddings=is_tied)
    assert_merges(base, out, target_modules=["qkv_proj", "o_proj", "gate_up_proj", EMBEDDING])


def test_a_tied_base_whose_ends_differ_is_refused(tied, tmp_path, out):
    base = copy(tied, tmp_path / "base")
    save_file(weights(base) | {"lm_head.weight": torch.randn(101, 48)}, base / "model.safetensors", {"format": "pt"})
    refused(*merge(saved(adapted(base), tmp_path / "adapter"), base, out), mentions=["in the base", "tied, but differ"])


def test_a_head_that_transformers_renames_as_it_loads(tmp_path, out):
    base = tiny_model("gpt_neox", tmp_path / "base", num_hidden_layers=2)
    assert_merges(base, out, target_modules=["dense"], modules_to_save=[HEAD, "embed_out"])


def test_a_head_whose_name_nothing_tells_is_not_untied_in_silence(tmp_path, out):
    base = tiny_model("biogpt", tmp_path / "biogpt", num_hidden_layers=1, pad_token_id=0)
    adapter = saved(adapted(base, target_modules=["q_proj"], modules_to_save=[EMBEDDING]), tmp_path / "a")
    assert "no layout tells its name" in cli(*merge(adapter, base, tmp_path / "merged")).stderr
    base = tiny_model("bert", tmp_path / "bert", num_hidden_layers=1, is_decoder=True)
    adapter = saved(adapted(base, target_modules=["word_embeddings"]), tmp_path / "b")
    refused(*merge(adapter, base, out), mentions="cannot untie")


def test_square_experts_of_a_class_without_pefts_flag_are_refused(tmp_path, out):
    sizes = dict(intermediate_size=48, intermediate_size_mlp=60, head_dim=8, num_local_experts=3, num_hidden_layers=1)
    base = tiny_model("llama4_text", tmp_path / "base", **sizes)
    adapter = saved(adapted(base, target_modules=[], target_parameters=["experts.down_proj"]), tmp_path / "adapter")
    refused(*merge(adapter, base, out), mentions="only the model's class tells")


def test_towers_that_transformers_nests_anew_as_it_loads(tmp_path, out):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlavaConfig(
        text_config=dict(model_type="llama", vocab_size=96, **sizes),
        vision_config=dict(model_type="clip_vision_model", image_size=28, patch_size=14, **sizes),
        image_token_index=95,
    )
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config).save_pretrained(tmp_path / "base")
    model = adapted(tmp_path / "base", auto, alpha_pattern={"model.language_model.layers.0.self_attn.v_proj": 40})
    cli(*merge(saved(model, tmp_path / "adapter"), tmp_path / "base", out))
    inputs = dict(input_ids=torch.tensor([[3, 95, 95, 95, 95, 7]]), pixel_values=torch.randn(1, 3, 28, 28))
    assert_close(outputs(load(out, auto), **inputs), outputs(model, **inputs))


def test_patterns_match_the_names_that_were_trained(base, tmp_path, out):
    model = as_if_trained(
        peft.get_peft_model(load(base).model, lora_config(alpha_pattern={"^layers.0.self_attn.v_proj": 40}))
    )
    cli(*merge(saved(model, tmp_path / "adapter"), base, out))
    assert_close(load(out).model(TOKENS)[0], model(TOKENS)[0])


def test_fan_in_fan_out_does_not_turn_a_linear_layer(base, model, adapter, out):
    cli(*merge(edit_adapter(adapter, fan_in_fan_out=True), base, out))
    assert_close(outputs(load(out)), outputs(model))


@pytest.mark.parametrize("labels", [1, 3])
def test_a_reward_model_on_a_causal_base(base, tmp_path, out, labels):
    auto, inputs = transformers.AutoModelForSequenceClassification, dict(input_ids=TOKENS[:1])
    classifier = auto.from_pretrained(base, num_labels=labels)
    model = as_if_trained(peft.get_peft_model(classifier, lora_config(task_type="SEQ_CLS")))
    cli(*merge(saved(model, tmp_path / "adapter"), base, out))
    assert_close(outputs(load(out, auto), **inputs), outputs(model, **inputs))


def test_another_head_needs_a_base_of_its_class(tmp_path, out):
    config = transformers.BertConfig(vocab_size=96, hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    (classifier := auto.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "classifier")
    model = as_if_trained(peft.get_peft_model(classifier, lora_config(task_type="SEQ_CLS", target_modules=["value"])))
    adapter = saved(model, tmp_path / "adapter")
    refused(*merge(adapter, tmp_path / "base", out), mentions=["SEQ_CLS", "AutoModelForSequenceClassification"])
    cli(*merge(adapter, tmp_path / "classifier", out))
    assert_close(outputs(load(out, auto)), outputs(model))


def test_a_16_bit_base_is_rounded_once_or_widened(tmp_path, out):
    base = llama(tmp_path / "base")
    model = adapted(base)
    adapter, wanted = saved(model, tmp_path / "adapter"), outputs(model)
    cli(*merge(adapter, base, tmp_path / "wide", "--dtype", "float32"))
    assert_close(outputs(load(tmp_path / "wide")), wanted)

    assert cli_json(*merge(adapter, base, out))["merged"] == 6
    exact, got, original = model.merge_and_unload().state_dict(), weights(out), weights(base)
    assert got.keys() == original.keys()
    for name, tensor in got.items():
        if torch.equal(exact[name], original[name].float()):
            assert bits(tensor) == bits(original[name])
        # A sum in another order may fall on the other side of a tie, which is rare.
        assert tensor.dtype == torch.bfloat16 and (tensor != exact[name].bfloat16()).float().mean() < 0.002, name
        torch.testing.assert_close(tensor.float(), exact[name], rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_quantised_base_gives_a_dense_model(tmp_path, out, scheme):
    base = quantised_model(llama(tmp_path / "original"), tmp_path / "base", scheme, 32)
    model = adapted(dense_model(base, tmp_path / "dense", 32))
    cli(*merge(saved(model, tmp_path / "adapter"), base, out))
    assert "quantization_config" not in config_of(out)
    got, wanted = weights(out), model.merge_and_unload().state_dict()
    assert got.keys() == wanted.keys() and {tensor.dtype for tensor in got.values()} == {torch.bfloat16}
    # The base may or may not be rounded to 16 bits before the update is added.
    for name in wanted:
        torch.testing.assert_close(got[name].float(), wanted[name], rtol=2**-7, atol=2**-8)


def test_a_folder_with_both_model_and_adapter(base, model, tmp_path, out):
    folder = saved(model, copy(base, tmp_path / "both"))
    cli(*merge(folder, None, out))
    assert_close(outputs(load(out)), outputs(model))
    assert not list(out.glob("adapter*"))


def test_the_adapters_tokenizer_and_added_tokens_are_kept(base, tmp_path, out):
    grown = load(base)
    grown.resize_token_embeddings(110, mean_resizing=False)
    model = as_if_trained(peft.get_peft_model(grown, lora_config(modules_to_save=[EMBEDDING, HEAD])))
    base, adapter = copy(base, tmp_path / "base"), saved(model, tmp_path / "adapter")
    for folder in (base, adapter):
        (folder / "tokenizer_config.json").write_text(json.dumps({"from": folder.name}))
    cli(*merge(adapter, base, out))
    assert config_of(out)["vocab_size"] == 110 and "adapter" in (out / "tokenizer_config.json").read_text()
    assert_close(outputs(load(out)), outputs(model))


@pytest.mark.parametrize("case", ["lora-run-verl-fsdp3", "lora-run-zero3-nobase-dp3"])
def test_trainers_checkpoints(tmp_path, out, case):
    base = CORPUS / case / "base"
    cli(*merge(source(case), base.exists() and base, out))
    got, wanted = weights(out), weights(answer(case))
    assert got.keys() == wanted.keys()
    for name in wanted:
        torch.testing.assert_close(got[name], wanted[name], rtol=2**-6, atol=1e-5)

    cli("convert", source(case), "--to", "hf", "--lora", "adapter", "-o", adapter := tmp_path / "adapter")
    assert_same(adapter_tensors(adapter), adapter_tensors(CORPUS / case / "expected-adapter"))
    # Any model of the right shape serves to show that PEFT reads the two folders alike.
    ours, theirs = (
        peft.PeftModel.from_pretrained(load(answer(case)), folder)
        for folder in (adapter, CORPUS / case / "expected-adapter")
    )
    tokens = torch.arange(20)[None]
    assert torch.equal(outputs(ours, input_ids=tokens), outputs(theirs, input_ids=tokens))


@pytest.mark.parametrize("name", ["patterns", "saved norm and head", "dora"])
def test_the_adapter_of_a_checkpoint_is_what_peft_saves(base, tmp_path, out, name):
    model = adapted(base, **VARIANTS[name])
    checkpoint, config = checkpoint_of(model, base, tmp_path / "run"), config_file(model, tmp_path / "config")
    cli("convert", checkpoint, "--to", "hf", "--lora", "adapter", "--adapter-config", config, "-o", out)
    assert_same(adapter_tensors(out), adapter_tensors(saved(model, tmp_path / "wanted")))
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(load(base), out)), outputs(model))


@pytest.mark.parametrize("form", ["merge", "adapter"])
def test_alpha_is_never_guessed(base, model, tmp_path, out, form):
    checkpoint = checkpoint_of(model, base, tmp_path / "run")
    refused("convert", checkpoint, "--to", "hf", "--lora", form, "-o", out, mentions=["alpha", "--adapter-config"])


def test_a_config_that_a_trainer_wrote_with_asdict(base, model, adapter, out):
    config = json.loads(json.dumps(asdict(model.peft_config["default"]), default=sorted))
    assert config["runtime_config"]
    cli(*merge(edit_adapter(adapter, **config), base, out))
    assert_close(outputs(load(out)), outputs(model))


def test_a_trainers_module_may_hold_the_model(base, model, adapter, tmp_path, out):
    wrapper = torch.nn.ModuleDict(dict(policy=model, value=torch.nn.Linear(4, 1)))
    command = ["convert", checkpoint_of(wrapper, base, tmp_path / "run"), "--to", "hf", "--lora", "adapter", "-o", out]
    command += ["--adapter-config", adapter / "adapter_config.json"]
    refused(*command, mentions=["value.weight", "--drop"])
    cli(*command, "--drop", "value.*")
    assert_same(adapter_tensors(out), adapter_tensors(adapter))


def test_a_module_to_save_that_was_not_saved_draws_a_warning(base, adapter, out):
    assert "lm_head.weight" in cli(*merge(edit_adapter(adapter, modules_to_save=[HEAD]), base, out)).stderr


def test_a_checkpoint_with_base_and_adapter_needs_a_choice(base, model, tmp_path, out):
    refused("convert", checkpoint_of(model, base, tmp_path / "run"), "--to", "hf", "-o", out, mentions="--lora")


def test_one_of_several_adapters_must_be_chosen(base, tmp_path, out):
    model = adapted(base)
    model.add_adapter("second", lora_config(r=2, lora_alpha=7, target_modules=["q_proj", "up_proj"]))
    model.set_adapter("second")
    checkpoint = checkpoint_of(as_if_trained(model), base, tmp_path / "run")
    for name in ("default", "second"):
        command = merge(checkpoint, None, out / name, "--adapter-config", config_file(model, tmp_path / name, name))
        out.mkdir(exist_ok=True)
        refused(*command, mentions=["--adapter-name", "default", "second"])
        refused(*command, "--adapter-name", "third", mentions="third")
        cli(*command, "--adapter-name", name)
        model.set_adapter(name)
        assert_close(outputs(load(out / name)), outputs(model))

    folder = saved(model, tmp_path / "both")
    for name in ("default", "second"):
        cli(*merge(folder, base, out / f"{name} of both", "--adapter-name", name))
        assert_same(out / f"{name} of both", out / name)
    refused(*merge(folder, base, out / "third", "--adapter-name", "third"), mentions="third")

    config = tmp_path / "second/adapter_config.json"
    mapc.convert(checkpoint, output=out / "python", lora="merge", adapter_config=config, adapter_name="second")
    assert_same(out / "python", out / "second")


@pytest.mark.parametrize(
    ("key", "value", "mentions"),
    [
        ("peft_type", "ADALORA", "ADALORA"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("alora_invocation_tokens", [5, 6], "alora_invocation_tokens"),
        ("use_qalora", True, "use_qalora"),
        ("use_bdlora", {"nblocks": 2}, "use_bdlora"),
        ("arrow_config", {"top_k": 2}, "arrow_config"),
        ("future_config", {"strength": 2}, "future_config"),
        *(("init_lora_weights", start, start) for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
        ("use_rslora", "true", "use_rslora"),
        ("lora_alpha", 0, "alpha"),
        ("lora_alpha", None, "alpha"),
        ("alpha_pattern", {"q_proj": 0}, "alpha"),
        # The scale would be wrong, so the config belongs to another adapter.
        ("r", 4, "lora_A"),
    ],
)
def test_what_a_merge_would_get_wrong_is_refused_by_name(base, adapter, out, key, value, mentions):
    refused(*merge(edit_adapter(adapter, **{key: value}), base, out), mentions=mentions)


@pytest.mark.parametrize("start", ["gaussian", "eva", False])
def test_starts_that_leave_the_base_alone_are_merged(base, model, adapter, out, start):
    cli(*merge(edit_adapter(adapter, init_lora_weights=start), base, out))
    assert_close(outputs(load(out)), outputs(model))


@pytest.mark.parametrize(
    ("name", "tensor", "mentions"),
    [
        ("self_attn.q_proj.lora_E", torch.ones(3, 1), "lora_E"),
        ("self_attn.q_proj.lora_B.weight", None, "q_proj"),
        ("self_attn.q_proj.lora_A.weight", None, "q_proj"),
        ("self_attn.q_proj.lora_B.weight", torch.ones(47, 3), "q_proj"),
        ("self_attn.q_proj.lora_B.weight", torch.full((48, 3), torch.nan), ["q_proj", "finite"]),
    ],
    ids=["unexplained", "no B", "no A", "misshapen", "nan"],
)
def test_a_faulty_tensor_is_named(base, adapter, out, name, tensor, mentions):
    tensors = adapter_tensors(adapter) | {f"{LAYER}.{name}": tensor}
    save_file({key: t.clone() for key, t in tensors.items() if t is not None}, adapter / "adapter_model.safetensors")
    refused(*merge(adapter, base, out), mentions=mentions)


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [(dict(num_hidden_layers=1), "layers.1"), (dict(num_hidden_layers=2, intermediate_size=64), "down_proj")],
)
def test_a_wrong_base_is_refused(adapter, tmp_path, out, changes, mentions):
    refused(*merge(adapter, tiny_model("llama", tmp_path / "other", **changes), out), mentions=mentions)


def test_a_merge_needs_a_base_and_an_adapter(base, adapter, out):
    refused(*merge(adapter, None, out), mentions="--base")
    refused(*merge(source("lora-run-zero3-nobase-dp3"), None, out), mentions="--base")
    refused(*merge(base, None, out), mentions="--lora")


def test_from_python(base, model, adapter, out):
    mapc.convert(adapter, output=out, base=base, lora="merge")
    assert_close(outputs(load(out)), outputs(model))


@pytest.mark.parametrize("name", ["neither end", "embedding", "embedding, kept tied", "saved head", "tokens"])
@pytest.mark.parametrize("layout", ["hf.llama", "hf"])
def test_a_plan_saves_a_live_model_in_either_form(tied, tmp_path, layout, name):
    model = adapted(tied, **TIED[name][0])
    plan, wanted = mapc.compile(layout, None if layout == "hf" else model.config), outputs(model)
    for form in ("adapter", "merge"):
        plan.save(model, tmp_path / form, lora=form, sync=False)
        plan.finish(tmp_path / form, sync=False)
    assert torch.equal(outputs(model), wanted)
    assert_close(outputs(load(tmp_path / "merge")), wanted)
    assert_close(outputs(peft.PeftModel.from_pretrained(load(tied), tmp_path / "adapter")), wanted)
    assert not list((tmp_path / "adapter").glob("model*"))


def test_a_plan_with_a_layout_asks_which_form(model, out):
    with pytest.raises(mapc.MapcError, match="lora="):
        mapc.compile("hf.llama", model.config).save(model, out)
    assert not out.exists()
