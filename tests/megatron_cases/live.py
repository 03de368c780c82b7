"""live.py OUT HF [DEGREES]: a live model loads HF through a plan, is judged, and is saved and finished into OUT."""

import sys

import mapc
from cases import parse
from flags import command_line
from judge import judge
from models import spoil, trainer_model
from options import Options, config_of
from without_gpu import import_megatron, on_ranks


def load_and_save(o: Options) -> None:
    config = config_of(o)
    chunks = trainer_model(o, command_line(o))
    spoil(chunks)
    settings = dict(make_vocab_size_divisible_by=o.vocab_multiple, moe_grouped_gemm=True)
    plan = mapc.compile(f"megatron.{config.model_type}", o.hf, tp=o.tp, pp=o.pp, ep=o.ep, etp=o.etp, set=settings)
    plan.load(chunks, o.hf)
    judge(o, chunks)
    plan.save(chunks, o.ckpt, dtype="bfloat16")
    plan.finish(o.ckpt)


import_megatron()
on_ranks(load_and_save, parse(["check", *sys.argv[1:]]))
