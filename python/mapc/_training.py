"""The `optimizer` and `state` of a save or a load, as the native module takes them."""

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from . import _native, _state
from ._adam import LiveAdam
from ._holding import Bound
from .adapters.module import classes
from .errors import CheckpointError, UsageError, warn_of_training

# Entries that mapc adds for an optimizer begin so.
_OWN = "mapc: "
_ARRANGEMENT = _OWN + "arrangement"


class Training:
    """It keeps the optimizer's tensors alive. `own_state` is what the framework keeps around Adam.

    `arrangement` is empty unless processes that the plan takes for data-parallel read the same data.
    """

    def __init__(
        self,
        adam: LiveAdam | None,
        own_state: dict[str, Any],
        state: Mapping[str, Any] | None,
        copies: int,
        arrangement: str = "",
    ) -> None:
        if state is not None and not (isinstance(state, Mapping) and all(isinstance(name, str) for name in state)):
            raise UsageError("`state` is a dict from names to what is saved, such as {'scheduler': scheduler}")
        for name, entry in (state or {}).items():
            if name.startswith(_OWN):
                raise UsageError(f"names that begin with {_OWN!r} are mapc's own; rename {name!r} in `state`")
            if "MegatronOptimizer" in classes(entry):
                raise UsageError(f"the state_dict of {name!r} may lack its moments; pass it as `optimizer`")
        self._adam, self._state, self._copies, self._arrangement = adam, state, copies, arrangement
        self._own_state = {_OWN + name: entry for name, entry in own_state.items()}
        self.bound = Bound([])

    def to_save(self) -> _native.Training:
        adam, entries = self._adam, {**(self._state or {}), **self._own_state}
        if self._state is not None and self._arrangement:
            entries[_ARRANGEMENT] = self._arrangement
        facts: dict[str, Any] = {}
        # Otherwise the other copies have nothing that the first lacks.
        if self._state is not None or adam and adam.is_partitioned:
            facts["copies"] = self._copies
        if adam:
            self.bound = Bound(adam.tensors_to_save())
            facts |= {"groups": adam.groups(), "step": adam.step()}
        captured = {name: _state.capture(name, entry) for name, entry in entries.items()}
        return _native.Training(self.bound.native if adam else None, captured, json.dumps(facts))

    def to_load(self) -> _native.Training:
        if self._state is not None and not isinstance(self._state, MutableMapping):
            raise UsageError("`state` has to be a dict that `load` can change")
        facts: dict[str, Any] = {}
        if self._adam:
            self.bound = Bound(self._adam.tensors_to_fill())
        if self._adam or self._state is not None:
            facts = {"copies": self._copies, "required": list(self._state or ())}
        return _native.Training(self.bound.native if self._adam else None, {}, json.dumps(facts))

    def undo(self) -> None:
        """After a load that has failed, so that the run may start afresh."""
        if self._adam:
            self._adam.undo()

    def restore(self, resumed: dict[str, Any], saved: dict[str, bytes]) -> None:
        try:
            if isinstance(self._state, MutableMapping):
                self._restore_state(self._state, resumed, saved)
        finally:
            # It comes last, since restoring a scheduler may set the learning rate.
            if self._adam:
                self._restore_optimizer(self._adam, resumed, saved)

    def _restore_state(self, state: MutableMapping[str, Any], resumed: dict[str, Any], saved: dict[str, bytes]) -> None:
        unmatched = resumed["unmatched"]
        if _state.parse(_ARRANGEMENT, saved.get(_ARRANGEMENT, b'""')) != self._arrangement:
            unmatched += resumed["matched"]
        names = [name for name in saved if not name.startswith(_OWN) and name not in unmatched]
        for name, value in {name: _state.parse(name, saved[name]) for name in names}.items():
            try:
                state[name] = _state.restore(state.get(name), value)
            except Exception as error:
                raise CheckpointError(
                    f"{name!r} does not take its saved state: {error!r}; the model and the optimizer are loaded, "
                    "and `state` only in part. Build it as the saved run did, or leave it out"
                ) from error
        if left := [name for name in unmatched if name in state]:
            warn_of_training(
                f"the state of {', '.join(left)} is not restored: the saved processes differed in it, "
                "and this run has others"
            )

    def _restore_optimizer(self, adam: LiveAdam, resumed: dict[str, Any], saved: dict[str, bytes]) -> None:
        for name in self._own_state.keys() & saved.keys():
            _state.restore(self._own_state[name], _state.parse(name, saved[name]))
        if any("loss scale" in name for name in self._own_state.keys() - saved.keys()):
            warn_of_training("the checkpoint has no loss scale for this framework, so it starts anew")
        adam.restore(resumed)
        for name, entry in (self._state or {}).items():
            if _has_other_groups(entry):
                warn_of_training(
                    f"{name!r} keeps its rates by the positions of the saved groups, and this optimizer has others"
                )


def _has_other_groups(scheduler: Any) -> bool:
    if "LRScheduler" not in classes(scheduler) or not hasattr(scheduler, "base_lrs"):
        return False
    return list(scheduler.base_lrs) != [group.get("initial_lr") for group in scheduler.optimizer.param_groups]
