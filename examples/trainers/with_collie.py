"""torchrun --nproc-per-node 4 with_collie.py LLAMA_FOLDER OUT TP PP"""

import sys

import collie
import mapc
import torch

source, out, tp, pp = *sys.argv[1:3], *map(int, sys.argv[3:])
config = collie.CollieConfig.from_pretrained(source)
config.tp_size, config.pp_size, config.use_flash, config.checkpointing = tp, pp, False, False
config.train_micro_batch_size, config.train_epochs = 2, 1
# In bfloat16, DeepSpeed's pipeline does not run under ZeRO.
zero = {"zero_optimization": {"stage": 1 if pp == 1 else 0}, "zero_allow_untested_optimizer": True}
config.ds_config = {"bf16": {"enabled": True}} | zero
model = collie.LlamaForCausalLM.from_config(config)

plan = mapc.compile("collie.llama", source, tp=tp, pp=pp)
plan.load(model, source, source="hf")

tokens = torch.randint(config.vocab_size, (8, 16), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in tokens]
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
trainer = collie.Trainer(model=model, config=config, optimizer=optimizer, train_dataset=data)
trainer.train()

plan.save(trainer, out)
plan.finish(out)
