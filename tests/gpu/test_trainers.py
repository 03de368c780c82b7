"""Trainers whose tensors are where torch computes. The right answers are an unbroken run's, and PEFT's own merge."""

import copy

import mapc
import pytest
import torch
from machine import CASE, IS_STAND_IN, PLACE, assert_equal
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

PLAN = mapc.compile("hf.llama", CASE / "expected")
pytestmark = pytest.mark.usefixtures("group_of_one")


def llama(seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(CASE / "expected")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")


class Run:
    def __init__(self, kind, seed):
        self.model, self.is_float16 = llama(seed).to(PLACE), kind == "float16"
        if kind.startswith("fsdp"):
            options = {"offload_policy": CPUOffloadPolicy(pin_memory=not IS_STAND_IN)} if "offload" in kind else {}
            for module in [*self.model.model.layers, self.model]:
                fully_shard(module, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, fused=kind != "foreach")
        self.scaler = torch.amp.GradScaler(PLACE, init_scale=64, growth_interval=2, enabled=self.is_float16)
        self.noise = torch.Generator(PLACE).manual_seed(seed)
        self.state = {"scaler": self.scaler, "noise": self.noise}

    def step(self):
        tokens = torch.randint(self.model.config.vocab_size, (2, 16), generator=self.noise, device=PLACE)
        with torch.autocast(PLACE, torch.float16, enabled=self.is_float16):
            loss = self.model(tokens, labels=tokens).loss
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.item()


@pytest.mark.parametrize("kind", ["fused", "foreach", "float16", "fsdp", "fsdp with offloading"])
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(kind, tmp_path):
    unbroken, resumed, control = Run(kind, seed=0), Run(kind, seed=1), Run(kind, seed=1)
    for _ in range(3):
        unbroken.step()
    saving = PLAN.save_async(unbroken.model, tmp_path, optimizer=unbroken.optimizer, state=unbroken.state)
    wanted = [unbroken.step() for _ in range(3)]
    saving.result()
    PLAN.finish(tmp_path, timeout=5)

    PLAN.load(resumed.model, tmp_path, optimizer=resumed.optimizer, state=resumed.state)
    assert [resumed.step() for _ in range(3)] == pytest.approx(wanted, abs=2e-5)
    assert resumed.scaler.get_scale() == unbroken.scaler.get_scale()
    PLAN.load(control.model, tmp_path, state=control.state)
    assert [control.step() for _ in range(3)] != pytest.approx(wanted, abs=1e-3)


def gathered(model, **options):
    buckets = mapc.Buckets(PLAN, model, memory="200kB", **options)
    return {name: tensor.clone() for bucket in buckets for name, tensor in bucket}


def test_buckets_merge_an_adapter_as_peft_does():
    settings = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, target_modules="all-linear")
    model = peft.get_peft_model(llama(seed=0), settings).to(PLACE)
    wanted = copy.deepcopy(model).merge_and_unload().state_dict()
    torch.testing.assert_close(gathered(fully_shard(model), lora="merge"), dict(wanted), rtol=0, atol=1e-6)


def test_buckets_cast_as_torch_does():
    model = llama(seed=0).to(PLACE)
    wanted = {name: tensor.half() for name, tensor in model.state_dict().items()}
    assert_equal(gathered(fully_shard(model), dtype="float16"), wanted)
