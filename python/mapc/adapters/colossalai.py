"""ColossalAI: Shardformer's coordinates, and Gemini, where parameters are views into chunks cut among ranks."""

import sys
from dataclasses import replace
from typing import Any

from .._holding import Held, Holding
from .module import classes, tensors


def _rank_in(group: Any) -> int:
    return 0 if group is None else int(sys.modules["torch.distributed"].get_rank(group))


def place(model: Any) -> dict[str, int] | None:
    if "HybridParallelModule" not in classes(model):
        return None
    # Its data-parallel group includes the ranks of sequence parallelism, where those hold copies.
    stage = model.stage_manager.stage if model.stage_manager else 0
    return {"tp": _rank_in(model.tp_group), "pp": stage, "dp": _rank_in(model.dp_group)}


def is_gemini(model: Any) -> bool:
    return "GeminiDDP" in classes(model)


def gemini(model: Any, is_target: bool) -> Holding:
    # The 16-bit chunk may hold gradients, or lag behind the optimizer. The float32 one is always right.
    masters = {id(working): master for working, master in zip(model.fp16_params, model.fp32_params, strict=False)}
    chunks, found = model.chunk_manager.tensor_chunk_map, []
    for held in tensors(model.module):
        copies = [copy for copy in (masters.get(id(held.data)), held.data) if copy is not None and copy in chunks]
        parts = [part for copy in copies for part in _parts(held, copy, chunks[copy])] or [held]
        found += parts if is_target else parts[:1]
    first = next(iter(chunks.values()))
    place = {
        "dp": _rank_in(first.extra_dp_group),
        "shard": first.pg_rank,
        "shards": first.pg_size,
    }
    return Holding(found, place, str(model.mixed_precision))


def _parts(held: Held, tensor: Any, chunk: Any) -> list[Held]:
    """Each place where the chunk has some of the tensor, the current one first."""
    span, shape = chunk.tensors_info[tensor], held.data.shape
    whole = (
        [replace(held, data=chunk.cuda_global_chunk[span.offset : span.end].view(shape))] if chunk.is_gathered else []
    )
    start = min(max(span.offset, chunk.shard_begin), span.end)
    end = max(start, min(span.end, chunk.shard_end))
    own = slice(start - chunk.shard_begin, end - chunk.shard_begin) if end > start else slice(0, 0)
    shards = [shard for shard in (chunk.cuda_shard, chunk.cpu_shard) if shard is not None]
    return whole + [
        replace(held, data=shard[own], whole_shape=shape, extent={"flat": int(start - span.offset)}) for shard in shards
    ]
