"""torchrun --nproc-per-node 3 with_deepspeed.py LLAMA_FOLDER OUT"""

import sys

import deepspeed
import mapc
import torch
import transformers

source, out = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(source)
model = transformers.AutoModelForCausalLM.from_config(config)
zero = {"stage": 3, "stage3_param_persistence_threshold": 64, "reduce_bucket_size": 10**6}
settings = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_optimization": zero}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01), config=settings)[0]

plan = mapc.compile("hf.llama", config)
plan.load(engine, source)  # It refreshes the optimizer's master weights too.

tokens = torch.randint(config.vocab_size, (2, 16), device=engine.device)
engine.backward(engine(tokens, labels=tokens).loss)
engine.step()

plan.save(engine, out)
plan.finish(out)
