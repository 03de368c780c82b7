"""The `optimizer` and `state` of a save or a load, as the native module takes them."""

import json
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any

from . import _native, _state
from ._adam import LiveAdam
from ._holding import Bound
from .errors import MapcWarning, UsageError

# Entries that mapc adds for an optimizer begin so.
_OWN = "mapc: "


class Training:
    """It keeps the optimizer's tensors alive. `own_state` is what the framework keeps around Adam."""

    def __init__(
        self, adam: LiveAdam | None, own_state: dict[str, Any], state: Mapping[str, Any] | None, copies: int
    ) -> None:
        if state is not None and not (isinstance(state, Mapping) and all(isinstance(name, str) for name in state)):
            raise UsageError("`state` is a dict from names to what is saved, such as {'scheduler': scheduler}")
        self._adam, self._state, self._copies = adam, state, copies
        self._own_state = {_OWN + name: entry for name, entry in own_state.items()}
        self.bound = Bound([])

    def to_save(self) -> _native.Training:
        adam, entries = self._adam, {**(self._state or {}), **self._own_state}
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

    def restore(self, resumed: dict[str, Any], saved: dict[str, bytes]) -> None:
        if isinstance(self._state, MutableMapping):
            values = {name: _state.parse(name, value) for name, value in saved.items() if not name.startswith(_OWN)}
            for name, value in values.items():
                self._state[name] = _state.restore(self._state.get(name), value)
            if unmatched := [name for name in resumed["unmatched"] if name in self._state]:
                message = (
                    f"the state of {', '.join(unmatched)} is not restored: the saved processes differed in it, "
                    "and this run has others"
                )
                warnings.warn(message, MapcWarning, stacklevel=3)
        if not self._adam:
            return
        for name in self._own_state.keys() & saved.keys():
            _state.restore(self._own_state[name], _state.parse(name, saved[name]))
        if any("loss scale" in name for name in self._own_state.keys() - saved.keys()):
            warnings.warn("the checkpoint has no loss scale for this framework, so it starts anew", MapcWarning, 3)
        # It comes last, since restoring a scheduler may set the learning rate.
        self._adam.restore(resumed)
