"""Has Gemini take the CPU for its GPU. Its chunks, their cuts and their copies stay its own."""

import contextlib
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.nn.optimizer import cpu_adam
from colossalai.zero.gemini import gemini_optimizer, placement_policy
from colossalai.zero.gemini.chunk import Chunk

accelerator, close_chunk = get_accelerator(), Chunk.close_chunk
accelerator._name, accelerator.get_current_device = "cuda", lambda: torch.device("cpu")
accelerator.Stream, accelerator.current_stream = MagicMock, MagicMock
accelerator.stream = lambda _: contextlib.nullcontext()
accelerator.synchronize = lambda *_: None
cpu_adam.CPUAdamLoader = MagicMock()  # For bf16 it does its arithmetic in torch.
gemini_optimizer.colo_device_memory_capacity = placement_policy.colo_device_memory_capacity = lambda _: 2**40


def close_on_the_device(chunk):
    chunk.pin_memory = False
    close_chunk(chunk)
    chunk.cuda_shard, chunk.cpu_shard = chunk.cpu_shard, None


def reduce_scatter(output, pieces, group=None, async_op=False):
    total = torch.stack(pieces).float()
    dist.all_reduce(total, group=group)
    output.copy_(total[dist.get_rank(group)])


Chunk.close_chunk, Chunk.shard_move = close_on_the_device, lambda *args, **kwargs: None
dist.reduce_scatter = reduce_scatter
