"""Under torchrun: save_in_bf16_zero1.py OUT MASTERS. With these settings, DeepSpeed records no ZeRO stage."""

import sys

import on_cpu
import torch

on_cpu.deepspeed()
deepspeed = sys.modules["deepspeed"]
model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
settings = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}
engine = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings | {"train_batch_size": 2}
)[0]
assert type(engine.optimizer).__name__ == "BF16_Optimizer"
engine.backward(engine(torch.ones(1, 5).bfloat16()).sum())
engine.step()
engine.save_checkpoint(sys.argv[1])
masters = {name: deepspeed.utils.safe_get_full_fp32_param(weight) for name, weight in model.named_parameters()}
if torch.distributed.get_rank() == 0:
    torch.save(masters, sys.argv[2])
torch.distributed.barrier()
