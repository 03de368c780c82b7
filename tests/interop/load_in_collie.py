"""load_in_collie.py CHECKPOINT REFERENCE TP PP: through DeepSpeed's `load_checkpoint`."""

import sys

import on_cpu
import torch
import torch.distributed as dist

on_cpu.collie()
collie = sys.modules["collie"]
folder, (tokens, check), (tp, pp) = sys.argv[1], on_cpu.reference(sys.argv[2]), map(int, sys.argv[3:])


def run():
    config = collie.CollieConfig.from_pretrained(folder)
    config.tp_size, config.pp_size, config.use_flash, config.checkpointing = tp, pp, False, False
    model = collie.LlamaForCausalLM.from_config(config)
    engine = collie.Trainer(model=model, config=config, optimizer=torch.optim.AdamW(model.parameters())).engine
    # With no master weights to refresh, this DeepSpeed fails under `load_module_only`.
    assert engine.load_checkpoint(folder, load_optimizer_states=False, load_lr_scheduler_states=False)[0]
    model.eval()
    torch.set_grad_enabled(False)
    if pp == 1:
        return check(model(tokens).logits)
    stage, carried = collie.env.pp_rank, [{"input_ids": tokens}]
    if stage > 0:
        dist.recv_object_list(carried, dist.get_rank() - tp)
    for layer in model.forward_funcs:
        carried = [layer(carried[0])]
    check(carried[0]["logits"]) if stage == pp - 1 else dist.send_object_list(carried, dist.get_rank() + tp)


on_cpu.fork_ranks(tp * pp, run)
