"""torchrun --nproc-per-node 3 with_fsdp2.py LLAMA_FOLDER OUT"""

import sys

import mapc
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

source, out = sys.argv[1:]
dist.init_process_group()
config = transformers.AutoConfig.from_pretrained(source)
model = transformers.AutoModelForCausalLM.from_config(config)
for module in [*model.model.layers, model]:
    fully_shard(module)

plan = mapc.compile("hf.llama", config)
plan.load(model, source)

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
tokens = torch.randint(config.vocab_size, (2, 16), device=model.device)
model(tokens, labels=tokens).loss.backward()
optimizer.step()

plan.save(model, out)
plan.finish(out)
