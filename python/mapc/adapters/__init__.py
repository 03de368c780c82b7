"""Finds a rank's coordinates and its real local data in each framework. None is imported unless the caller has."""

from collections.abc import Mapping
from typing import Any

from .. import _launch, _memory
from .._holding import AXES, Held, Holding, checked_place
from ..errors import UsageError
from . import collie, colossalai, deepspeed, dtensor, megatron, module


def holding(model: Any, rank: Mapping[str, int] | None, mesh: Mapping[str, int], is_target: bool) -> Holding:
    """What this process holds of `model`. For a target, that is every copy that has to be filled."""
    chunks = module.chunks(model)
    result = Holding([])
    for stage, chunk in enumerate(chunks):
        found = _of_chunk(chunk, is_target)
        for held in found.tensors:
            held.rank = {"vp": stage}
        result = Holding(result.tensors + found.tensors, found.place, found.save_dtype)

    place = result.place or {}
    further_axes = [axis for axis in mesh if axis not in AXES]
    if rank is not None:
        stated = checked_place(rank, further_axes)
        result.place = {key: value for key, value in place.items() if key.startswith("shard")} | stated
        if "dp" not in stated:
            result.place.setdefault("copies", 1)
        return result
    place = (collie.place(chunks[0]) or megatron.place(chunks[0]) or colossalai.place(chunks[0]) or {}) | place
    unknown = [axis for axis in ("tp", "pp", "ep", *further_axes) if mesh[axis] > 1 and axis not in place]
    if unknown:
        raise UsageError(
            f"nothing tells this process's place on {' and '.join(unknown)}: "
            f"pass rank={dict.fromkeys(unknown, 0)} with its own numbers"
        )
    # Without a framework's word, the processes of a group hold copies of a whole model.
    result.place = place or {"dp": _launch.distributed().get_rank() if _launch.distributed() else 0}
    return result


def _of_chunk(model: Any, is_target: bool) -> Holding:
    if isinstance(model, Mapping):
        tensors = [
            Held(
                name,
                value,
                identity=id(value) if _memory.is_torch(value) and not value.numel() else None,
                parameter=value,
            )
            for name, value in model.items()
            if _memory.is_tensor(value)
        ]
    elif colossalai.is_gemini(model):
        return colossalai.gemini(model, is_target)
    else:
        if not is_target:
            megatron.refuse_outstanding_gather(model)
        inner = module.unwrap(model)
        dtensor.reshard(inner)
        tensors = [held for prefix, layer in deepspeed.layers(inner) for held in module.tensors(layer, prefix)]
    return deepspeed.partitions(tensors, is_target) or dtensor.shards(tensors) or Holding(tensors)


def arrangement(model: Any, holding: Holding) -> str:
    """Empty, unless some of the processes that share a rank of the plan read the same data."""
    return megatron.arrangement(model) or dtensor.arrangement(holding.tensors)


def after_load(model: Any, step: int | None, has_optimizer: bool) -> None:
    if has_optimizer:
        deepspeed.count_steps(model, step or 0)
    else:
        deepspeed.refresh_master_weights(model)
