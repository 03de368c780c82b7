"""Finds which of a model's weights each tensor of an optimizer stands for.

Every framework's optimizer wraps one in torch's style. That steps the parameters themselves, master copies of them,
or flat buffers that hold runs of several.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from .module import classes, comes_from

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Run:
    """Elements of a stepped tensor that stand for a parameter: for all of it, or for some from `start` on."""

    parameter: Any
    start: int | None = None
    within: slice | None = None


@dataclass
class Stepped:
    """A tensor that Adam updates."""

    adam: Any
    group: dict[str, Any]
    tensor: Any
    runs: list[Run]


@dataclass
class Found:
    adams: list[Any] = field(default_factory=list)
    stepped: list[Stepped] = field(default_factory=list)
    # Whether the data-parallel copies share out the state.
    is_partitioned: bool = False


def find(optimizer: Any) -> Found:
    found = Found()
    for own in members(optimizer):
        kinds = classes(own)
        is_flat = bool(kinds & _FLAT_BUFFERS.keys()) and comes_from(own, "deepspeed")
        is_wrapper = is_flat or bool(
            kinds & {"DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer", "MegatronOptimizer"}
        )
        adam = own.optimizer if is_wrapper and "ChainedOptimizer" not in kinds else own
        _check(adam)
        found.adams.append(adam)
        if is_flat:
            found.stepped += _of_flat_buffers(own, *_FLAT_BUFFERS[min(kinds & _FLAT_BUFFERS.keys())])
        elif "DeepSpeedZeroOptimizer_Stage3" in kinds:
            found.stepped += _of_zero3(own)
        elif "FP16_UnfusedOptimizer" in kinds:
            found.stepped += _with_runs(adam, _of_masters(own.fp16_groups, own.fp32_groups))
        else:
            found.stepped += _of_megatron(own) if is_wrapper else _with_runs(adam, {})
        found.is_partitioned |= bool(kinds & _PARTITIONED)
    return found


def members(optimizer: Any) -> Iterator[Any]:
    """The optimizers in a list, a chain or a wrapper that only passes calls on."""
    kinds = classes(optimizer)
    if isinstance(optimizer, Sequence) and not isinstance(optimizer, str):
        inner = list(optimizer)
    elif "ChainedOptimizer" in kinds and "LayerWiseDistributedOptimizer" not in kinds:
        inner = optimizer.chained_optimizers
    elif "OptimizersContainer" in kinds:
        inner = optimizer.optimizers
    elif kinds & {"DeepSpeedEngine", "AcceleratedOptimizer"}:
        inner = [optimizer.optimizer]
    else:
        # Megatron has a stub where a rank trains nothing.
        if not getattr(optimizer, "is_stub_optimizer", False):
            yield optimizer
        return
    for each in inner:
        yield from members(each)


def is_torchs(adam: Any) -> bool:
    return isinstance(adam, sys.modules["torch"].optim.Adam | sys.modules["torch"].optim.AdamW)


def counts_steps_by_group(adam: Any) -> bool:
    return comes_from(adam, "apex") or comes_from(adam, "transformer_engine")


def _check(adam: Any) -> None:
    is_fused = classes(adam) & {"FusedAdam", "DeepSpeedCPUAdam"} and (
        counts_steps_by_group(adam) or comes_from(adam, "deepspeed")
    )
    if not (is_fused or "torch" in sys.modules and is_torchs(adam)):
        raise UsageError(
            f"mapc carries the state of Adam and AdamW, and not that of a {type(adam).__name__}; "
            "save it with its own framework, or pass it in `state` if it is not sharded"
        )
    if any(group.get("amsgrad") for group in adam.param_groups):
        raise UsageError("mapc cannot carry the state of AMSGrad, which has a third moment")
    torch = sys.modules["torch"]
    dtypes = {getattr(adam, "name_to_dtype_map", {}).get(moment, torch.float32) for moment in MOMENTS}
    if getattr(adam, "master_weights", False) or dtypes != {torch.float32}:
        raise UsageError(
            "mapc cannot carry a FusedAdam that has master weights or scaled moments of its own, "
            "as under use_precision_aware_optimizer; save it with its own framework"
        )


def _with_runs(adam: Any, runs: dict[int, list[Run]]) -> list[Stepped]:
    """`runs` has those of the tensors that are no parameters of the model, by their ids."""
    return [
        Stepped(adam, group, tensor, runs.get(id(tensor), [Run(tensor)]))
        for group in adam.param_groups
        for tensor in group["params"]
    ]


def _pairs(parameters: list[list[Any]], copies: list[list[Any]]) -> Iterator[tuple[Any, Any]]:
    for group, own in zip(parameters, copies, strict=True):
        yield from zip(group, own, strict=True)


def _of_masters(parameters: list[list[Any]], masters: list[list[Any]]) -> dict[int, list[Run]]:
    return {id(master): [Run(parameter)] for parameter, master in _pairs(parameters, masters)}


def _of_megatron(optimizer: Any) -> list[Stepped]:
    runs = {}
    if "DistributedOptimizer" in classes(optimizer):
        if getattr(optimizer.ddp_config, "use_megatron_fsdp", False):
            raise UsageError("mapc cannot carry the optimizer of Megatron's own FSDP; save it with Megatron")
        parameters = optimizer.model_float16_groups + optimizer.model_fp32_groups
        shards = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
        for parameter, shard in _pairs(parameters, shards):
            own = optimizer._get_model_param_range_map(parameter)["param"]
            runs[id(shard)] = [Run(parameter, own.start, slice(0, own.size))]
    elif "Float16OptimizerWithFloat16Params" in classes(optimizer):
        runs = _of_masters(optimizer.float16_groups, optimizer.fp32_from_float16_groups)
    return _with_runs(optimizer.optimizer, runs)


def _of_zero3(optimizer: Any) -> list[Stepped]:
    """A flat buffer has this rank's run of each parameter in turn, with the last rank's padded."""
    if optimizer.swap_optimizer or optimizer.offload_optimizer and optimizer.partial_offload != 1:
        raise UsageError(
            "mapc cannot reach an optimizer that is on NVMe or partly offloaded; "
            "save with engine.save_checkpoint and `mapc convert --optimizer` that"
        )
    adam, stepped = optimizer.optimizer, []
    for index, flat in enumerate(optimizer.fp32_partitioned_groups_flat):
        offset, runs = 0, []
        for parameter in optimizer.fp16_groups[index]:
            size = parameter.ds_tensor.ds_numel
            start = size * sys.modules["torch.distributed"].get_rank(parameter.ds_process_group)
            runs.append(Run(parameter, start, slice(offset, offset + max(0, min(size, parameter.ds_numel - start)))))
            offset += size
        stepped.append(Stepped(adam, adam.param_groups[optimizer.sub_group_to_group_id[index]], flat, runs))
    return stepped


# For DeepSpeed's optimizers that lay a group end to end: where the parameters are, and their flat buffers.
_FLAT_BUFFERS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat"),
}
_PARTITIONED = {"DistributedOptimizer", "DeepSpeedZeroOptimizer", "BF16_Optimizer"}


def _of_flat_buffers(optimizer: Any, parameters_at: str, buffers_at: str) -> list[Stepped]:
    """Each rank steps an equal part of the buffer. Addresses tell the order, which DeepSpeed's records may not."""
    adam, stepped = optimizer.optimizer, []
    for index, group in enumerate(adam.param_groups):
        flat, [master] = getattr(optimizer, buffers_at)[index], group["params"]
        first, runs = 0, []
        if classes(optimizer) & _PARTITIONED:
            first = master.numel() * sys.modules["torch.distributed"].get_rank(optimizer.real_dp_process_group[index])
        for parameter in getattr(optimizer, parameters_at)[index]:
            offset = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
            if not 0 <= offset <= flat.numel() - parameter.numel():
                raise UsageError(
                    "a parameter has left DeepSpeed's flat buffer, so mapc cannot find its optimizer state"
                )
            begin, end = max(offset, first), min(offset + parameter.numel(), first + master.numel())
            if begin < end:
                runs.append(Run(parameter, begin - offset, slice(begin - first, end - first)))
        stepped.append(Stepped(adam, group, master, runs))
    return stepped


class _Fields:
    """Some attributes of an object, as a state dict."""

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        self._owner, self._names = owner, [name for name in names if hasattr(owner, name)]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._names:
            setattr(self._owner, name, state[name])


def own_state(model: Any, optimizer: Any) -> dict[str, Any]:
    """What a framework keeps around Adam: its counters, and the scale of a float16 loss."""
    state: dict[str, Any] = {}
    if "DeepSpeedEngine" in classes(model):
        state["deepspeed counters"] = _Fields(model, ["global_steps", "global_samples", "skipped_steps"])
    for own in members(optimizer):
        scaler = getattr(own, "loss_scaler", None) or getattr(own, "loss_scale_config", None)
        if any(getattr(each, "dynamic_loss_scale", False) for each in (own, scaler)):
            fields = ["cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"]
            state["deepspeed loss scale"] = _Fields(scaler, fields)
    scalers = [own.grad_scaler for own in members(optimizer) if getattr(own, "grad_scaler", None)]
    return state | {f"megatron loss scale {index}": scaler for index, scaler in enumerate(scalers)}
