"""resume.py CKPT HF [DEGREES]: Megatron-LM's own `load_checkpoint` resumes from CKPT, with Transformer Engine's Adam.

What it then holds is saved through mapc into CKPT.held. Megatron saves it into CKPT.own, and in its default form into
CKPT.buckets.
"""

import sys

import mapc
import torch
from cases import parse
from flags import command_line
from models import spoil, trainer_model
from options import Options, config_of
from without_gpu import import_megatron, on_ranks

RUN = "--bf16 --train-iters 20 --lr 0.01 --min-lr 0 --weight-decay 0.1 --lr-decay-style linear"
RESUMING = "--use-distributed-optimizer --override-opt-param-scheduler"


def resume(o: Options) -> None:
    from megatron.core.optimizer import get_megatron_optimizer
    from megatron.training import checkpointing, get_args, training

    # It tells dtypes by the names of CUDA's tensor types.
    plain = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: plain(self, *to) if to else f"torch.cuda.{plain(self).rpartition('.')[2]}"
    words = [*command_line(o), *RUN.split(), *RESUMING.split(), "--load", str(o.ckpt)]
    words += ["--save", f"{o.ckpt}.own", "--save-interval", "10", "--dist-ckpt-optim-fully-reshardable"]
    with torch.enable_grad():
        chunks = trainer_model(o, words, for_training=True)
    spoil(chunks)
    settings, overrides = training.get_megatron_optimizer_config(get_args())
    optimizer = get_megatron_optimizer(settings, chunks, overrides)
    scheduler = training.get_optimizer_param_scheduler(optimizer)
    iteration, _ = checkpointing.load_checkpoint(chunks, optimizer, scheduler)
    checkpointing.save_checkpoint(iteration, chunks, optimizer, scheduler, 0)
    get_args().save, get_args().dist_ckpt_optim_fully_reshardable = f"{o.ckpt}.buckets", False
    checkpointing.save_checkpoint(iteration, chunks, optimizer, scheduler, 0)

    family, options = (
        config_of(o).model_type,
        dict(make_vocab_size_divisible_by=o.vocab_multiple, moe_grouped_gemm=True),
    )
    plan = mapc.compile(f"megatron.{family}", o.hf, tp=o.tp, pp=o.pp, ep=o.ep, etp=o.etp, set=options)
    state = dict(iteration=iteration, samples=get_args().consumed_train_samples, scheduler=scheduler)
    plan.save(chunks, f"{o.ckpt}.held", optimizer=optimizer, state=state)
    plan.finish(f"{o.ckpt}.held")

    # The way back, into an optimizer that has no state yet.
    spoil(chunks)
    fresh = get_megatron_optimizer(settings, chunks, overrides)
    plan.load(chunks, f"{o.ckpt}.held", optimizer=fresh)
    for ours, theirs in zip(fresh.chained_optimizers, optimizer.chained_optimizers, strict=True):
        torch.testing.assert_close(ours.optimizer.state_dict(), theirs.optimizer.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(ours.get_parameters(), theirs.get_parameters(), rtol=0, atol=0)


import_megatron()
on_ranks(resume, parse(["check", *sys.argv[1:]]))
