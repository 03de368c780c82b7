"""Gathers a trainer's weights for an inference engine: whole, under Hugging Face's names, and a few at a time."""

import functools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import _native
from ._holding import Bound, Held, stream_of
from ._options import Path, Size, adapter_options, options
from ._peers import Peers
from .adapters import megatron, peft
from .errors import UsageError, warn
from .plan import Plan, Rank
from .reshard import bind

Bucket = list[tuple[str, Any]]


class Buckets:
    """Planned once by every process of `group`. For each step, all of them iterate over it to the end.

    The `receivers`, by their ranks in the group and by default all, get lists of names and torch tensors. The others
    get empty lists. One that holds no part of the model gives None for it. The tensors are those that `finish` would
    write, and may be cast, merged or quantised on the way. Buffers stay within `memory` unless one module is too large
    for that. One is used again only after its tensors have been let go.
    """

    def __init__(
        self,
        plan: Plan,
        model: Any,
        *,
        receivers: Sequence[int] | None = None,
        rank: Rank | None = None,
        group: Any = None,
        dtype: Any = None,
        keep_dtype: Sequence[str] = (),
        drop: Sequence[str] = (),
        lora: str | None = None,
        quantize: str | None = None,
        quantize_like: Path | None = None,
        memory: Size = "1GiB",
        timeout: float = 300,
    ) -> None:
        if not isinstance(plan, Plan) or not isinstance(receivers, Sequence | None):
            raise UsageError("each process gives the trainer's plan, and `receivers` is a list of ranks")
        self._peers, self._source = Peers(group, timeout), (plan, model, rank, False)
        bound, own_rank = bind(*self._source)
        chosen = dict(dtype=dtype, keep_dtype=keep_dtype, drop=drop, quantize=quantize, quantize_like=quantize_like)
        own = {
            "holding": bound.native.holding(own_rank),
            "choices": [
                None if receivers is None else sorted(set(receivers)),
                options(memory=memory, lora=lora, **chosen),
            ],
        }
        everyones = [json.loads(text) for text in self._peers.share("holdings", json.dumps(own).encode())]
        if any(each["choices"] != own["choices"] for each in everyones):
            raise UsageError("the processes have given different options for their buckets, and all need the same")
        receivers = list(range(len(everyones))) if receivers is None else sorted(set(receivers))
        if not receivers or receivers[0] < 0:
            raise UsageError(f"`receivers` are some of the group's ranks, and not {receivers}")
        holdings = f"[{','.join(each['holding'] for each in everyones)}]"
        self._merged = model if lora else None
        self._adapters = _adapters_of(self._merged)
        adapter = self._common_adapter() if lora else {}
        given = options(memory=memory, lora=lora, **chosen, **adapter)
        self._native = _native.Buckets(plan._native, holdings, receivers, self._peers.me, given)
        self._facts, self._is_receiver = json.loads(self._native.facts()), self._peers.me in receivers
        if not self._facts["buckets"]:
            raise UsageError("no process has given a model")
        self._buffers: list[tuple[Any, int]] = []
        most = _native.memory_in(given) * 3 // 8
        self._kept_size = max((each["bytes"] for each in self._facts["buckets"] if each["bytes"] <= most), default=0)
        warn(self._facts["warnings"])

    def _common_adapter(self) -> dict[str, Any]:
        everyones = self._peers.share("adapter", json.dumps(self._adapters).encode())
        found = [each for text in everyones for each in json.loads(text)]
        sizes = {(each["adapter_config"].get("r"), each["adapter_config"].get("lora_alpha")) for each in found}
        if len(sizes) != 1:
            raise UsageError(f"`lora` needs adapters with one rank and one alpha, and the model has {sorted(sizes)}")
        return dict(found[0])

    def __len__(self) -> int:
        return len(self._facts["buckets"])

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        """What the engine's config must have for the quantised weights."""
        config: dict[str, Any] | None = self._facts["quantization_config"]
        return config

    def describe(self) -> list[list[tuple[str, Any, tuple[int, ...]]]]:
        """The name, dtype and shape of each tensor in each bucket, which engines ask for before a broadcast."""
        torch = sys.modules["torch"]
        return [
            [(each["name"], getattr(torch, each["dtype"]), tuple(each["shape"])) for each in bucket["tensors"]]
            for bucket in self._facts["buckets"]
        ]

    def __iter__(self) -> Iterator[Bucket]:
        sources, _ = bind(*self._source)
        for index, reshard in enumerate(self._native.reshards()):
            # An engine may take long over a bucket, so whoever is late is named here.
            self._peers.begin_step(functools.partial(self._check, index, reshard, sources), sources, bucket=index)
            yield self._gather(index, reshard, sources)

    def _check(self, index: int, reshard: _native.Reshard, sources: Bound) -> None:
        if index == 0 and _adapters_of(self._merged) != self._adapters:
            raise UsageError("the model has another adapter than the buckets were planned for; plan them again")
        reshard.check_sources(sources.native, options(stream=stream_of(sources)))

    def _gather(self, index: int, reshard: _native.Reshard, sources: Bound) -> Bucket:
        torch, bucket = sys.modules["torch"], self._facts["buckets"][index]
        device = self._peers.device(sources) if sources.gpu is None else torch.device("cuda", sources.gpu)
        buffer = self._free_buffer(bucket["bytes"], device) if self._is_receiver else torch.empty(0, dtype=torch.uint8)
        target = Bound([Held("bucket", buffer)])
        self._peers.run(reshard, sources, target)
        if not self._is_receiver:
            return []
        self._native.compute(index, target.native, options(stream=stream_of(target)))
        tensors = []
        for each in bucket["tensors"]:
            dtype = getattr(torch, each["dtype"])
            own = buffer[each["offset"] :][: math.prod(each["shape"]) * dtype.itemsize]
            tensors.append((each["name"], own.view(dtype).view(each["shape"])))
        return tensors

    def _free_buffer(self, size: int, device: Any) -> Any:
        """A loop still holds one bucket while it asks for the next, so two buffers take turns."""
        torch = sys.modules["torch"]
        if size > self._kept_size:
            return torch.empty(size, dtype=torch.uint8, device=device)
        for buffer, users in self._buffers:
            # Those who use it in another process cannot be counted.
            is_given_away = buffer.is_cpu and buffer.is_shared()
            if buffer.device == device and _users_of(buffer) == users and not is_given_away:
                return buffer
        buffer = torch.empty(self._kept_size, dtype=torch.uint8, device=device)
        self._buffers = [*self._buffers[-1:], (buffer, _users_of(buffer))]
        return buffer


def _adapters_of(model: Any) -> list[dict[str, Any]]:
    """A process that only receives has no model, and a pipeline stage may have no adapter."""
    if model is None:
        return []
    if megatron.is_model(model):
        return [{"adapter_config": {"r": rank, "lora_alpha": alpha}} for rank, alpha in megatron.adapter_sizes(model)]
    found = adapter_options(model)
    peft.check_in_full_effect(model, found["adapter_name"])
    return [found]


def _users_of(tensor: Any) -> int:
    """Each view of its memory counts."""
    return int(sys.modules["torch"]._C._storage_Use_Count(tensor.untyped_storage()._cdata))
