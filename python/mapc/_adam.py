"""A live optimizer under the names of its model's weights: what to save of it, and how to restore it."""

import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from . import _memory
from ._holding import Held, Holding
from .adapters import dtensor, optimizers
from .adapters.module import classes
from .adapters.optimizers import MOMENTS, Run, Stepped
from .errors import UsageError, warn_of_training

# They choose an implementation or describe a group's members, so the resumed run's own hold.
_LOCAL_SETTINGS = {"params", "param_names", "step", "foreach", "fused", "capturable", "differentiable"}
_LOCAL_SETTINGS |= {"is_expert_parallel", "default_config", "is_decoupled_lr"}
_NEEDED_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_DECOUPLED = "decoupled_weight_decay"


class LiveAdam:
    """`home` gives the rank under which a weight's state is saved."""

    def __init__(self, optimizer: Any, holding: Holding, home: Callable[[Held], dict[str, int]]) -> None:
        self._found, self._process, self._home = optimizers.find(optimizer), holding.process(), home
        self._names: dict[int, dict[tuple[str, int], Held]] = defaultdict(dict)
        self._begun: list[Stepped] = []
        for held in holding.tensors:
            self._names[id(held.parameter)].setdefault((held.name, held.rank["vp"]), held)
        for stepped in self._found.stepped:
            if any(id(run.parameter) not in self._names for run in stepped.runs):
                raise UsageError(
                    f"the optimizer updates a tensor of shape {list(stepped.tensor.shape)} that the model lacks; "
                    "pass the module that it was made for, and under DeepSpeed the engine's own optimizer"
                )

    @property
    def is_partitioned(self) -> bool:
        return self._found.is_partitioned

    def _weights(self, stepped: Stepped) -> Iterator[tuple[Run, Held]]:
        """A tied weight comes once for each of its names."""
        for run in stepped.runs:
            for held in self._names[id(run.parameter)].values():
                yield run, held

    def _share(self, run: Run, weight: Held, ending: str, tensor: Any) -> Held:
        share = Held(f"{weight.name}.{ending}", tensor, rank=self._home(weight), identity=id(run.parameter))
        if run.start is not None:
            whole_shape = weight.whole_shape or run.parameter.shape
            flat = tensor.detach().view(-1)[run.within]
            return replace(share, data=flat, whole_shape=whole_shape, extent={"flat": run.start})
        return dtensor.local(share) if "DTensor" in classes(tensor) else share

    def tensors_to_save(self) -> list[Held]:
        shares = []
        for stepped in self._found.stepped:
            state = stepped.adam.state.get(stepped.tensor, {})
            if others := state.keys() - {"step", *MOMENTS}:
                raise UsageError(f"mapc cannot carry the optimizer's {', '.join(sorted(others))}")
            for run, weight in self._weights(stepped):
                own = {moment: state[moment] for moment in MOMENTS if moment in state}
                if stepped.tensor.dtype != run.parameter.dtype:
                    own["master"] = stepped.tensor
                shares += [self._share(run, weight, ending, tensor) for ending, tensor in own.items()]
        if self.is_partitioned:
            return [share for share in shares if share.extent or self._process["replica"] == 0]
        if self._process["replica"] > 0:
            return []
        return [share for share in shares if share.extent or self._process["shard"] == 0]

    def _steps(self, counts: Callable[[Any], bool]) -> dict[int, str]:
        """Each count of steps with a weight that has it, among those whose second moment `counts`."""
        steps: dict[int, str] = {}
        for stepped in self._found.stepped:
            state = stepped.adam.state.get(stepped.tensor, {})
            step = state.get("step", stepped.group.get("step"))
            if MOMENTS[1] in state and step is not None and counts(state[MOMENTS[1]]):
                for _, weight in self._weights(stepped):
                    steps.setdefault(int(step), weight.name)
        return steps

    def step(self) -> int | None:
        steps = self._steps(lambda _: True)
        if len(steps) > 1:
            # `load` gives moments to weights that may never get a gradient.
            used = self._steps(lambda moment: bool(getattr(moment, "_local_tensor", moment).any()))
            steps = used | {max(steps): steps[max(steps)]}
        if len(steps) > 1:
            counts = ", and ".join(f"{name} {step}" for step, name in list(steps.items())[:2])
            raise UsageError(
                f"mapc carries one count of steps for all weights, and they differ: {counts}; "
                "a weight skips a step while it is frozen or its gradient is None. "
                "Pass the optimizer in `state` if it is not sharded, or save it with its own framework"
            )
        return next(iter(steps), None)

    def _members(self, group: dict[str, Any]) -> list[Held]:
        own = (stepped for stepped in self._found.stepped if stepped.group is group)
        return [weight for stepped in own for _, weight in self._weights(stepped)]

    def groups(self) -> list[dict[str, Any]]:
        described = []
        for adam in self._found.adams:
            for group in adam.param_groups:
                members = [{"name": weight.name, "rank": self._home(weight)} for weight in self._members(group)]
                described.append({"settings": _settings(adam, group), "members": members})
        return described

    def tensors_to_fill(self) -> list[Held]:
        """A fresh optimizer gets the state that its first step would make."""
        shares = []
        for stepped in self._found.stepped:
            state = stepped.adam.state[stepped.tensor]
            if MOMENTS[0] not in state:
                dtype = stepped.tensor.dtype if optimizers.is_torchs(stepped.adam) else _fused_dtype(stepped)
                for moment in MOMENTS:
                    state[moment] = sys.modules["torch"].zeros_like(stepped.tensor, dtype=dtype, requires_grad=False)
                _set_step(stepped, 0)
                self._begun.append(stepped)
            for run, weight in self._weights(stepped):
                own = {moment: state[moment] for moment in MOMENTS}
                if not _is_part_of(stepped.tensor, run.parameter):
                    own["master"] = stepped.tensor
                shares += [self._share(run, weight, ending, tensor) for ending, tensor in own.items()]
        return shares

    def undo(self) -> None:
        """Takes back the state that `tensors_to_fill` has made."""
        for stepped in self._begun:
            del stepped.adam.state[stepped.tensor]

    def restore(self, resumed: dict[str, Any]) -> None:
        """Sets the steps and settings, once the tensors are filled."""
        step, new = resumed["step"] or 0, {_key(slot) for slot in resumed["without_moments"]}
        for adam in filter(optimizers.counts_steps_by_group, self._found.adams):
            for group in adam.param_groups:
                group["step"] = step
        has_moments = False
        for stepped in self._found.stepped:
            _set_step(stepped, step)
            keys = [(weight.name, weight.rank["vp"]) for _, weight in self._weights(stepped)]
            has_moments |= not new.issuperset(keys)
            is_frozen = (
                any(run.parameter is stepped.tensor for run in stepped.runs) and not stepped.tensor.requires_grad
            )
            # Before the first step, and for a frozen weight, torch has no state.
            if (is_frozen or not step) and stepped.runs and stepped.runs[0].start is None and new.intersection(keys):
                del stepped.adam.state[stepped.tensor]
        if resumed["step"] is None and has_moments:
            warn_of_training(
                "the checkpoint does not say how many steps its moments have taken, so the count begins at zero"
            )
        if new and step:
            warn_of_training(
                f"the checkpoint has no moments for {_some({name for name, _ in new})}, so theirs begin at zero"
            )

        saved = {_key(slot): group["settings"] for group in resumed["groups"] for slot in group["members"]}
        kept: set[str] = set()
        for adam in self._found.adams:
            for group in adam.param_groups:
                keys = [(weight.name, weight.rank["vp"]) for weight in self._members(group)]
                if keys:
                    kept |= _restore_settings(adam, group, [saved[key] for key in keys if key in saved])
        if kept:
            warn_of_training(
                f"the optimizer keeps its own {_some(kept)}, since the checkpoint has no one value for all of a "
                "group's weights, or one that this optimizer cannot take"
            )


def _key(slot: dict[str, Any]) -> tuple[str, int]:
    return slot["name"], slot["rank"].get("vp", 0)


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _is_part_of(tensor: Any, parameter: Any) -> bool:
    """Megatron steps a view of a float32 parameter, and no copy."""
    return tensor is parameter or tensor.untyped_storage().data_ptr() == parameter.untyped_storage().data_ptr() != 0


def _fused_dtype(stepped: Stepped) -> Any:
    is_like_weight = "FusedAdam" in classes(stepped.adam) and not optimizers.counts_steps_by_group(stepped.adam)
    is_like_weight |= not getattr(stepped.adam, "fp32_optimizer_states", True)
    return stepped.tensor.dtype if is_like_weight else sys.modules["torch"].float32


def _set_step(stepped: Stepped, step: int) -> None:
    torch, state = sys.modules["torch"], stepped.adam.state[stepped.tensor]
    if optimizers.is_torchs(stepped.adam):
        is_on_device = stepped.group.get("fused") or stepped.group.get("capturable")
        state["step"] = torch.tensor(float(step), device=stepped.tensor.device if is_on_device else "cpu")
    elif not optimizers.counts_steps_by_group(stepped.adam):
        state["step"] = step


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (_memory.is_tensor(value) or isinstance(value, numbers.Number)) and hasattr(value, "item"):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError


def _is_decoupled(adam: Any, group: dict[str, Any]) -> bool:
    if optimizers.is_torchs(adam):
        return bool(group.get(_DECOUPLED, isinstance(adam, sys.modules["torch"].optim.AdamW)))
    return bool(adam.adam_w_mode)


def _settings(adam: Any, group: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for key in (key for key in group if key not in _LOCAL_SETTINGS):
        try:
            settings[key] = _plain(group[key])
        except (TypeError, ValueError, RuntimeError):
            warn_of_training(f"the optimizer's setting {key!r} is a {type(group[key]).__name__}, and is not saved")
    return settings | {_DECOUPLED: _is_decoupled(adam, group)}


def _restore_settings(adam: Any, group: dict[str, Any], saved: list[dict[str, Any]]) -> set[str]:
    """Gives `group` what its weights' saved settings agree on, and returns the names of those that it keeps."""
    first = saved[0] if saved else {}
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in saved)}
    kept = {key for key in _NEEDED_SETTINGS if key not in common}
    # Which of the two ways weights decay goes with the optimizer's class.
    if common.pop(_DECOUPLED, None) not in (None, _is_decoupled(adam, group)) and common.get("weight_decay") != 0:
        kept.add(_DECOUPLED)
    for key, value in common.items():
        if key in _LOCAL_SETTINGS:
            continue
        if _memory.is_torch(group.get(key)):
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if key == "betas" else value
    return kept
