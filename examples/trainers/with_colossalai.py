"""torchrun --nproc-per-node 4 with_colossalai.py MODEL_FOLDER OUT shardformer|gemini"""

import sys

import colossalai
import mapc
import torch
import transformers
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, HybridParallelPlugin
from colossalai.nn.optimizer import CPUAdam

source, out, kind = sys.argv[1:]
colossalai.launch_from_torch()
config = transformers.AutoConfig.from_pretrained(source)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
if kind == "gemini":
    plugin = GeminiPlugin(precision="bf16", min_chunk_size_m=0.004, search_range_m=0.004, hidden_dim=32)
    optimizer, plan = CPUAdam(model.parameters(), lr=0.01), mapc.compile(f"hf.{config.model_type}", config)
else:
    plugin = HybridParallelPlugin(tp_size=2, pp_size=1, precision="fp32")
    optimizer, plan = (
        torch.optim.AdamW(model.parameters(), lr=0.01),
        mapc.compile(f"colossalai.{config.model_type}", config, tp=2),
    )
booster = Booster(plugin=plugin)
model, optimizer, *_ = booster.boost(model, optimizer)

plan.load(model, source)

tokens = torch.randint(config.vocab_size, (2, 16), generator=torch.Generator().manual_seed(0)).cuda()
booster.backward(model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss, optimizer)
optimizer.step()

plan.save(model, out)
plan.finish(out)
