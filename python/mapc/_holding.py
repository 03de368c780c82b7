"""What one process holds of a model, and where that process is among the others."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _memory, _native
from .errors import MapcWarning, UsageError

AXES = ("tp", "pp", "ep", "vp")
# Which of how many data-parallel copies a process is, and under ZeRO-3 or FSDP which shard of how many it has.
PLACE_KEYS = ("tp", "pp", "ep", "etp", "dp", "copies", "shard", "shards")


@dataclass
class Held:
    """A tensor, or this process's shard of one."""

    name: str
    data: Any
    whole_shape: Sequence[int] | None = None
    extent: dict[str, Any] | None = None  # {"box": start} or {"flat": offset}.
    rank: dict[str, int] = field(default_factory=dict)
    is_optional: bool = False
    identity: int | None = None  # The same for the several names of a tied tensor.
    parameter: Any = None  # The object by which an optimizer knows it.


@dataclass
class Holding:
    tensors: list[Held]
    place: dict[str, int] | None = None
    save_dtype: str | None = None
    # The framework's own numbers, where the plan has others for `place`.
    coordinates: dict[str, int] = field(default_factory=dict)

    def process(self) -> dict[str, Any]:
        place = self.place or {}
        rank = {axis: place.get(axis, 0) for axis in AXES}
        return {
            "rank": rank,
            "replica": place.get("dp", 0),
            "shard": place.get("shard", 0),
            "shards": place.get("shards", 1),
        }


def checked_place(rank: Mapping[str, int], further_axes: Sequence[str]) -> dict[str, int]:
    keys = [*PLACE_KEYS, *(axis for axis in further_axes if axis not in PLACE_KEYS)]
    if not isinstance(rank, Mapping) or not set(rank) <= set(keys):
        raise UsageError(
            f"a rank is a dict with keys among {', '.join(keys)}, such as {{'tp': 1, 'pp': 0}}, and not {rank!r}"
        )
    return {key: int(value) for key, value in rank.items()}


class Bound:
    """Tensors as the native module sees them. It keeps their memory alive."""

    def __init__(self, tensors: Iterable[Held]) -> None:
        self._described = []
        for held in tensors:
            memory = _memory.find(held.name, held.data)
            self._described.append((held, memory, held.identity or memory.address or id(held.data)))
        self.native = _native.Tensors(self._described)
        self.gpu = next((memory.gpu for _, memory, _ in self._described if memory.gpu is not None), None)


def warn_if_immutable(targets: Iterable[Held], stacklevel: int) -> None:
    """JAX does not mark its arrays as read-only when it shares them."""
    jax_array = getattr(sys.modules.get("jax"), "Array", None)
    if jax_array and any(isinstance(held.data, jax_array) for held in targets):
        message = (
            "JAX takes its arrays to be immutable, so it may share their memory or keep their old values; "
            "fill NumPy arrays instead, and pass those to jax.device_put"
        )
        warnings.warn(message, MapcWarning, stacklevel=stacklevel)


def stream_of(*sides: Bound) -> int:
    """The caller's stream on the GPU that any of the tensors are on."""
    return next((_memory.current_stream(side.gpu) for side in sides if side.gpu is not None), 0)
