"""train_lora_in_fsdp.py BASE OUT trains a LoRA under FSDP2 on two ranks, and saves it in three ways."""

import sys
from pathlib import Path

import mapc
import on_cpu
import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard

base, out = map(Path, sys.argv[1:])
TOKENS = torch.arange(48).view(2, 24) * 7 % 90


def build():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    # Two ranks share three rows unevenly, and of a single row one of them has nothing.
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules="all-linear", rank_pattern={"k_proj": 1})
    model = peft.get_peft_model(model, config)
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    return fully_shard(model)


def train(model, batch):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    for _ in range(3):
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0], losses


def run():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    model = build()
    train(model, TOKENS[rank : rank + 1])

    dcp.save(get_model_state_dict(model), checkpoint_id=out / "dcp")
    plan = mapc.compile("hf.llama", model.config)
    for form in ("adapter", "merge"):
        plan.save(model, out / form, lora=form, sync=False)
        if rank == 0:
            plan.finish(out / form, timeout=120, sync=False)

    with torch.no_grad():
        logits = model.eval()(TOKENS).logits
    if rank == 0:
        model.peft_config["default"].save_pretrained(out / "config")
        save_file(dict(tokens=TOKENS, logits=logits), out / "logits.safetensors")


on_cpu.fork_ranks(2, run)
