"""load_in_meta.py CHECKPOINT REFERENCE TP"""

import json
import sys
from pathlib import Path

import on_cpu
import torch
from fairscale.nn.model_parallel import initialize_model_parallel
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.model import Transformer

folder, (tokens, check), tp = Path(sys.argv[1]), on_cpu.reference(sys.argv[2]), int(sys.argv[3])


def run():
    torch.distributed.init_process_group("gloo")
    initialize_model_parallel(tp)
    model = Transformer(
        ModelArgs(
            max_seq_len=tokens.shape[1], max_batch_size=len(tokens), **json.loads((folder / "params.json").read_text())
        )
    )
    model.load_state_dict(
        torch.load(folder / f"consolidated.{torch.distributed.get_rank():02d}.pth", weights_only=True, mmap=True)
    )
    check(model(tokens, 0))


on_cpu.fork_ranks(tp, run)
