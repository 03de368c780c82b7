"""reshard_apart.py CORPUS: a trainer of two ranks and an engine of two, each with a default group of its own.

The trainer has transformers' model with fused experts. The right answers are the files that vLLM's own ranks saved.
"""

import sys
import tempfile
from pathlib import Path

import mapc
import on_cpu
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

case, address = Path(sys.argv[1]) / "vllm-qwen3moe-tp2-ep2", f"127.0.0.1:{on_cpu.free_port()}"


def train(group):
    model = fully_shard(transformers.Qwen3MoeForCausalLM.from_pretrained(case / "expected", dtype=torch.float32))
    reshard = mapc.Reshard(mapc.compile("hf.qwen3_moe", model.config), None, source=model, group=group, memory="16KiB")
    reshard.run()
    buffers = [buffer.data_ptr() for buffer in reshard._peers._buffers]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 2
    reshard.run()
    assert buffers == [buffer.data_ptr() for buffer in reshard._peers._buffers] and reshard.bytes_received == 0
    reshard._peers.timeout = 0.5
    with pytest.raises(mapc.RankTimeoutError, match="rank 2, rank 3 did not join"):
        reshard.run()


def serve(group):
    tp = dist.get_rank()
    saved = {name: each for file in case.glob(f"input/model-rank-{tp}-*") for name, each in load_file(file).items()}
    wanted = {name: tensor for name, tensor in saved.items() if tensor.dim()}
    own = {name: torch.full_like(tensor, torch.nan) for name, tensor in wanted.items()}
    plan = mapc.compile("vllm.qwen3_moe", case / "expected", tp=2, set={"enable_expert_parallel": True})
    # Its budget is larger than the trainer's, and both have to follow one schedule.
    reshard = mapc.Reshard(None, plan, target=own, target_rank={"tp": tp}, group=group)
    for factor in (1, 2):
        reshard.run()
        torch.testing.assert_close(own, {name: factor * each for name, each in wanted.items()}, rtol=0, atol=0)
    assert reshard.bytes_received <= 1.01 * sum(tensor.nbytes for tensor in own.values())


def run_rank(rank, meetings):
    dist.init_process_group("gloo", f"file://{meetings}/{rank // 2}", rank=rank % 2, world_size=2)
    group = mapc.connect(address, rank, 4, timeout=60)
    (train if rank < 2 else serve)(group)
    group.barrier().wait()
    print("resharded", flush=True)


transformers.Qwen3MoeForCausalLM  # noqa: B018
with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run_rank, (folder,), 4, start_method="fork")
