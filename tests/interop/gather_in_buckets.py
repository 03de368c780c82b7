"""gather_in_buckets.py CORPUS: buckets against the frameworks' own files, PEFT and transformers' quantiser."""

import copy
import sys
from pathlib import Path

import mapc
import on_cpu
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

corpus = Path(sys.argv[1])


def assert_same(got, wanted):
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name].float(), tensor.float()), name


def copied(buckets):
    return {name: tensor.clone() for bucket in buckets for name, tensor in bucket}


def sharded(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module)
    return fully_shard(model)


def from_stages_and_shares():
    case, me = corpus / "colossalai-llama-tp2-pp2", dist.get_rank()
    wanted, own = load_file(case / "expected/model.safetensors"), torch.load(case / f"input/rank_{me}.pt")
    plan, rank = mapc.compile("colossalai.llama", case / "expected", tp=2, pp=2), {"tp": me % 2, "pp": me // 2}
    budget = sum(tensor.nbytes for tensor in wanted.values()) // 2
    buckets = mapc.Buckets(plan, own, rank=rank, receivers=[1, 2], memory=budget)
    assert len(buckets) > 3 and sorted(name for bucket in buckets.describe() for name, *_ in bucket) == sorted(wanted)
    storages = {}
    for factor in (1, 2):
        got = {}
        for bucket, described in zip(buckets, buckets.describe(), strict=True):
            assert [(name, each.dtype, each.shape) for name, each in bucket] == (described if me in (1, 2) else [])
            got |= copied([bucket])
            storages |= {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for _, each in bucket}
        del bucket
        assert_same(got, {name: factor * tensor for name, tensor in wanted.items() if me in (1, 2)})
        for tensor in own.values():
            tensor *= 2
    messages = sum(buffer.nbytes for buffer in buckets._peers._buffers)
    assert len(storages) <= 2 and sum(storages.values()) + messages <= budget

    # An engine may hold on to tensors, as vLLM does until a layer is complete.
    held = {name: tensor for bucket in buckets for name, tensor in bucket}
    assert_same(held, {name: 4 * tensor for name, tensor in wanted.items() if me in (1, 2)})
    # In another process too, for which torch moves them to shared memory.
    lent = [tensor.share_memory_().untyped_storage().data_ptr() for _, tensor in next(iter(buckets))]
    assert all(tensor.untyped_storage().data_ptr() not in lent for _, tensor in next(iter(buckets)))

    with pytest.raises(mapc.UsageError, match="different options"):
        mapc.Buckets(plan, own, rank=rank, dtype="float16" if me else None)
    with pytest.raises(mapc.UsageError, match="has come to bucket"):
        for _ in buckets:
            if me == 1:
                list(buckets)
    assert_same(copied(buckets), {name: 4 * tensor for name, tensor in wanted.items() if me in (1, 2)})


def refused_on_all_ranks():
    me, plan = dist.get_rank(), mapc.compile("hf")
    own = {"w": torch.full((4,), 1e6)} if me == 0 else None
    with pytest.raises(mapc.UsageError, match="w would overflow"):
        list(mapc.Buckets(plan, own, dtype="float16"))
    target = {"w": torch.zeros(4, dtype=torch.float16)}
    with pytest.raises(mapc.UsageError, match="w would overflow"):
        mapc.Reshard(plan, plan, source=own, target=target).run()
    assert not target["w"].any()
    with pytest.raises(mapc.MapError, match=r"hold w, as \[1\] and as \[2\]"):
        mapc.Buckets(plan, {"w": torch.ones(me + 1)})


def adapters_that_change():
    base = transformers.AutoModelForCausalLM.from_pretrained(corpus / "hf-tied/expected", dtype=torch.float32)
    settings = dict(init_lora_weights=False, target_modules=["q_proj", "lm_head"])
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    with pytest.raises(mapc.UsageError, match="tie_word_embeddings"):
        mapc.Buckets(mapc.compile(f"hf.{base.config.model_type}", base.config), model, lora="merge")
    untied = copy.deepcopy(base.config)
    untied.tie_word_embeddings = False
    buckets = mapc.Buckets(mapc.compile(f"hf.{untied.model_type}", untied), model, lora="merge")
    engine, tokens = type(base)(untied), torch.arange(8)[None]
    engine.load_state_dict(copied(buckets))
    torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)

    with model.disable_adapter(), pytest.raises(mapc.UsageError, match="disabled"):
        list(buckets)
    model.add_adapter("other", peft.LoraConfig(**settings))
    model.set_adapter("other")
    with pytest.raises(mapc.UsageError, match="another adapter"):
        list(buckets)
    model.merge_adapter()
    with pytest.raises(mapc.UsageError, match="would count twice"):
        list(buckets)


def quantised_from_fused_experts():
    case = corpus / "quant-fp8-block-qwen3moe"
    model = sharded(transformers.AutoModelForCausalLM.from_pretrained(case / "input", dtype=torch.float32))
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    plan = mapc.compile("hf.qwen3_moe", model.config)
    buckets = mapc.Buckets(plan, model, dtype="bfloat16", quantize_like=case / "expected/config.json", memory="200kB")
    assert_same(copied(buckets), load_file(case / "expected/model.safetensors"))
    assert buckets.quantization_config["quant_method"] == "fp8"


def merged(family, case, **targets):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(corpus / case / "expected", dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **targets))
    plain = copy.deepcopy(model).merge_and_unload()
    plan = mapc.compile(f"hf.{family}", base.config)
    wanted = copied(mapc.Buckets(plan, plain))
    got = copied(mapc.Buckets(plan, sharded(model), lora="merge", memory="100kB"))
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-6)
    stored = load_file(corpus / case / "expected/model.safetensors")
    assert got.keys() == stored.keys() and sum(not torch.equal(got[name], stored[name].float()) for name in got) > 3

    codes = copied(mapc.Buckets(plan, model, lora="merge", quantize="fp8-channel"))
    name = next(name for name in codes if name.endswith("q_proj.weight"))
    torch.testing.assert_close(codes[name].float() * codes[f"{name}_scale"], wanted[name], rtol=2**-4, atol=1e-4)
    with pytest.raises(mapc.MapError, match="lora='merge'"):
        mapc.Buckets(plan, model)


def run_rank():
    dist.init_process_group("gloo")
    from_stages_and_shares()
    refused_on_all_ranks()
    adapters_that_change()
    quantised_from_fused_experts()
    merged("llama", "collie-llama-tp2", target_modules="all-linear")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    merged("qwen3_moe", "megatron-qwen3moe-ep2", target_modules=["q_proj"], target_parameters=experts)
    print("gathered", flush=True)


transformers.LlamaForCausalLM, transformers.Qwen3MoeForCausalLM  # noqa: B018
on_cpu.fork_ranks(4, run_rank)
