"""DeepSpeed: pipelines, and ZeRO-3, where each rank has an equal run of every flattened parameter."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._holding import Held, Holding
from ..errors import CheckpointError, MapcWarning
from .module import classes


def layers(module: Any) -> list[tuple[str, Any]]:
    """A pipeline's layers under their numbers, as in its files, or else the module itself."""
    if "PipelineModule" not in classes(module):
        return [("", module)]
    found = []
    for index in range(module._local_start, module._local_stop):
        key = getattr(module._layer_specs[index], "key", None)
        layer = module._modules.get(str(index)) if key is None else module.tied_modules[key]
        if layer is not None:
            found.append((str(index), layer))
    return found


def partitions(tensors: list[Held], is_target: bool) -> Holding | None:
    partitioned = [held.data for held in tensors if hasattr(held.data, "ds_tensor")]
    if not partitioned:
        return None
    dist, group = sys.modules["torch.distributed"], partitioned[0].ds_process_group
    shard, shards, found = dist.get_rank(group), dist.get_world_size(group), []
    for held in tensors:
        parameter = held.data
        if not hasattr(parameter, "ds_tensor"):
            found.append(held)
            continue
        run = -(-parameter.ds_numel // shards)
        if parameter.ds_tensor is None or parameter.ds_tensor.numel() < run or parameter.ds_process_group != group:
            raise CheckpointError(
                f"the ZeRO-3 partition of {held.name} is not in memory, or has a group of its own; "
                "save with engine.save_checkpoint and `mapc convert` that"
            )
        data = parameter.ds_tensor.view(-1)[: max(0, min(run, parameter.ds_numel - shard * run))]
        found.append(replace(held, data=data, whole_shape=parameter.ds_shape, extent={"flat": shard * run}))
        # A small parameter stays gathered, and would keep its old values.
        if is_target and parameter.numel() == parameter.ds_numel:
            found.append(replace(held, data=parameter.data))
    return Holding(found, {"dp": 0, "copies": 1, "shard": shard, "shards": shards})


def refresh_master_weights(model: Any) -> None:
    """Otherwise the next step would overwrite what was loaded with the optimizer's float32 copy."""
    engine = getattr(model, "engine", model) if "Trainer" in classes(model) else model
    if "DeepSpeedEngine" in classes(engine) and hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()


def count_steps(model: Any, step: int) -> None:
    """For a run that comes from another framework. DeepSpeed's own counters replace this."""
    if "DeepSpeedEngine" in classes(model):
        model.global_steps, model.global_samples = step, step * model.train_batch_size()


def warn_of_scheduler(model: Any, state: Mapping[str, Any]) -> None:
    scheduler = model.lr_scheduler if "DeepSpeedEngine" in classes(model) else None
    if scheduler is not None and not any(entry is scheduler for entry in state.values()):
        warnings.warn("the engine's lr_scheduler is not in `state`, so its schedule begins anew", MapcWarning, 3)
