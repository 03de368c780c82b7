"""Megatron-Core keeps a process's coordinates in `parallel_state`."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from .module import chunks, classes, comes_from, unwrap


def refuse_outstanding_gather(model: Any) -> None:
    """Under `overlap_param_gather`, a step updates this rank's share, and the next forward pass the rest."""
    if not getattr(getattr(model, "ddp_config", None), "overlap_param_gather", False):
        return
    groups = [*getattr(model, "bucket_groups", ()), *getattr(model, "expert_parallel_bucket_groups", ())]
    if any(_awaits_gather(group) for group in groups):
        raise UsageError(
            "with overlap_param_gather, the other ranks' shares of the weights are still a step old: "
            "call model.start_param_sync(force_sync=True) on every rank first"
        )


def _awaits_gather(group: Any) -> bool:
    if getattr(group, "intra_distributed_optimizer_instance_size", 2) == 1:
        return False
    # A model whose gradients were never written has taken no step.
    has_trained = any(bucket.grad_data._version > 0 for bucket in group.buckets)
    return group.param_gather_handle is not None or (has_trained and not group.param_gather_dispatched)


def _parallel_state(model: Any) -> Any:
    """None, unless the model is Megatron's and its groups are set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not is_model(model) or not state.model_parallel_is_initialized():
        return None
    return state


def place(model: Any) -> dict[str, int] | None:
    state = _parallel_state(model)
    if state is None:
        return None
    ep, etp = state.get_expert_model_parallel_rank(), state.get_expert_tensor_parallel_rank()
    eps, etps = state.get_expert_model_parallel_world_size(), state.get_expert_tensor_parallel_world_size()
    # The dense and the expert axes each count through a stage's processes. Copies begin where both start anew.
    number = (state.get_expert_data_parallel_rank() * eps + ep) * etps + etp
    distinct = math.lcm(state.get_tensor_model_parallel_world_size(), eps * etps)
    return {
        "tp": state.get_tensor_model_parallel_rank(),
        "pp": state.get_pipeline_model_parallel_rank(),
        "ep": ep,
        "etp": etp,
        "dp": number // distinct,
        "copies": state.get_expert_data_parallel_world_size() * eps * etps // distinct,
    }


def arrangement(model: Any) -> str:
    state = _parallel_state(model)
    if state is None:
        return ""
    degree = state.get_context_parallel_world_size()
    return f"cp {degree}" if degree > 1 else ""


def axes_of_state(parameter: Any) -> tuple[str, ...]:
    """The axes that cut a weight. The distributed optimizer shares its state out among all other processes."""
    return ("tp", "pp") if getattr(parameter, "allreduce", True) else ("ep", "etp", "pp")


def is_distributed(optimizer: Any) -> bool:
    return comes_from(optimizer, "megatron") and "DistributedOptimizer" in classes(optimizer)


def is_model(model: Any) -> bool:
    return all(not isinstance(chunk, Mapping) and comes_from(unwrap(chunk), "megatron") for chunk in chunks(model))


def adapter_sizes(model: Any) -> list[tuple[int, float]]:
    """The ranks and alphas of Megatron-Bridge's adapters."""
    wrappers = [inner for chunk in chunks(model) for inner in chunk.modules() if "AdapterWrapper" in classes(inner)]
    if any("LoRALinear" not in classes(wrapper) for wrapper in wrappers):
        raise UsageError("of Megatron-Bridge's adapters, only plain LoRA is merged on the way to an engine")
    if not all(getattr(wrapper, "_adapter_enabled", True) for wrapper in wrappers):
        raise UsageError("the adapter is disabled, and would be merged all the same; enable it first")
    return sorted({(wrapper.adapter.dim, wrapper.adapter.alpha) for wrapper in wrappers})
