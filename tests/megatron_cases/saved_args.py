"""saved_args.py CKPT HF [DEGREES] -- [FLAGS]: Megatron-LM, run with FLAGS, and Megatron-Bridge accept CKPT's `args`."""

import sys

import torch
from cases import parse
from flags import command_line
from models import trainer_model
from options import Options, config_of
from without_gpu import import_megatron, on_ranks

divider = sys.argv.index("--")


def accept(o: Options) -> None:
    from megatron.bridge.training.model_load_save import load_model_config
    from megatron.training import checkpointing, get_args

    config = config_of(o)
    trainer_model(o, [*command_line(o), *sys.argv[divider + 1 :]])
    # These two make it compare further fields. Its parser would want a tokenizer's files for the first.
    get_args().vocab_file, get_args().data_parallel_random_init = "vocab.json", True
    state = checkpointing._load_base_checkpoint(str(o.ckpt), get_args(), rank0=True)[0]
    checkpointing.set_checkpoint_version(state["checkpoint_version"])
    checkpointing.check_checkpoint_args(state["args"])

    if o.format == "torch_dist":
        built, _ = load_model_config(str(o.ckpt / "release"))
        assert (built.num_layers, built.kv_lora_rank) == (config.num_hidden_layers, config.kv_lora_rank)
        assert built.gated_linear_unit and built.activation_func is torch.nn.functional.silu


import_megatron()
on_ranks(accept, parse(["check", *sys.argv[1:divider]]))
