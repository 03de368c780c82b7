"""The processes of a group, as they pass a reshard's messages."""

import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from . import _launch, _native
from ._holding import Bound, Held, stream_of
from ._meeting import wait_for_all
from ._options import options
from .errors import MapcError, RankTimeoutError, UsageError

Sizes = list[tuple[int, int]]

# Each peer has up to two messages, and NCCL is known to hang on batches of more than 256.
_PEERS_IN_A_BATCH = 128


def _store_of(group: Any) -> Any:
    dist = sys.modules["torch.distributed"]
    return dist.distributed_c10d._get_process_group_store(group) if _is_registered(group) else group.get_group_store()


def _is_registered(group: Any) -> bool:
    return group in sys.modules["torch.distributed"].distributed_c10d._world.pg_map


def _root(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class Peers:
    """All processes of `group` make theirs in the same order."""

    def __init__(self, group: Any, timeout: float) -> None:
        dist = _launch.distributed()
        if group is None and not dist:
            raise UsageError("this needs torch.distributed: call init_process_group first, or pass a `group`")
        self._group = dist.group.WORLD if group is None else group
        if not hasattr(self._group, "rank"):
            raise UsageError("this process is not in the `group`")
        self.me, self.timeout, self._store = int(self._group.rank()), timeout, _store_of(self._group)
        self._names, launch = list(range(self._group.size())), None
        # A launcher's store can outlive a restart. Processes that were launched apart have one of their own.
        if dist and _root(self._store) is _root(_launch.store()):
            self._names, launch = dist.get_process_group_ranks(self._group), _launch.run_id()
        count = int(self._store.add(f"mapc/{launch}/made/{self.me}", 1))
        self._prefix, self._steps = f"mapc/{launch}/{count}", 0
        self._buffers: list[Any] = []
        torch = sys.modules["torch"]
        has_gpu = torch.cuda.is_available() and torch.device("cuda") in self._group._device_types
        self._is_nccl = has_gpu and "nccl" in self._group._get_backend(torch.device("cuda")).name()

    def share(self, occasion: str, own: bytes) -> list[bytes]:
        """What each process has to say."""
        return [zlib.decompress(self._store.get(key)) for key in self._meet(occasion, zlib.compress(own))]

    def hear(self, occasion: str, speaker: int, own: bytes) -> bytes:
        """What one of them has to say."""
        keys = self._meet(occasion, zlib.compress(own if self.me == speaker else b""))
        return zlib.decompress(self._store.get(keys[speaker]))

    def _meet(self, occasion: object, value: bytes) -> list[str]:
        keys = {f"{self._prefix}/{occasion}/{rank}": name for rank, name in enumerate(self._names)}
        self._store.set(list(keys)[self.me], value)
        wait_for_all(self._store, keys, self.timeout, "the reshard")
        return list(keys)

    def begin_step(self, check: Callable[[], None], *sides: Bound, bucket: int = 0) -> None:
        """Nothing is sent unless all have come to the same `bucket`, and each has passed its own `check`."""
        failure = None
        try:
            check()
        except MapcError as error:
            failure = error
        keys = self._meet(self._steps, json.dumps([bucket, failure and str(failure)]).encode())
        heard = [json.loads(bytes(value)) for value in self._store.multi_get(keys)]
        if self._steps:
            self._store.delete_key(f"{self._prefix}/{self._steps - 1}/{self.me}")
        elif self._is_nccl:
            # NCCL connects a group in its first call, which all must make. Not all have messages in the first round.
            self._wait(self._group.allreduce([sys.modules["torch"].zeros(1, device=self.device(*sides))]), "a rank")
        self._steps += 1
        if failure:
            raise failure
        for name, (their_bucket, their_failure) in zip(self._names, heard, strict=True):
            if their_failure:
                raise UsageError(f"rank {name} has failed: {their_failure}")
            if their_bucket != bucket:
                raise UsageError(
                    f"rank {name} has come to bucket {their_bucket}, and this one to bucket {bucket}; "
                    "all have to go through the buckets to their end, so begin the step again"
                )

    def device(self, *sides: Bound) -> Any:
        """Where the messages' buffers have to be."""
        torch = sys.modules["torch"]
        if not self._is_nccl:
            return torch.device("cpu")
        return torch.device(
            "cuda", next((side.gpu for side in sides if side.gpu is not None), torch.cuda.current_device())
        )

    def _buffers_for(self, rounds: list[tuple[Sizes, Sizes]], device: Any) -> list[Any]:
        """One to send from and one to receive into. They are kept from step to step."""
        torch = sys.modules["torch"]
        needed = [max((total(both[side]) for both in rounds), default=0) for side in (0, 1)]
        self._buffers = self._buffers or [torch.empty(0, dtype=torch.uint8) for _ in needed]
        for side, size in enumerate(needed):
            if len(self._buffers[side]) < size or self._buffers[side].device != device:
                # The old one goes first, so that both never count against the budget.
                self._buffers[side] = None
                self._buffers[side] = torch.empty(size, dtype=torch.uint8, device=device)
        return self._buffers

    def run(self, reshard: _native.Reshard, sources: Bound, targets: Bound) -> None:
        rounds, device = reshard.rounds(), self.device(sources, targets)
        buffers = self._buffers_for(rounds, device)
        outgoing, incoming = (Bound([Held("buffer", buffer)]) for buffer in buffers)
        given = options(stream=stream_of(sources, targets, outgoing, incoming))
        reshard.copy_own(sources.native, targets.native, given)
        for index, (sent, received) in enumerate(rounds):
            reshard.pack(index, sources.native, outgoing.native, given)
            batches = defaultdict(list)
            # gloo sends nothing until the receiver has asked for it, so that comes first.
            for start, messages, buffer in [
                (self._group.recv, received, buffers[1]),
                (self._group.send, sent, buffers[0]),
            ]:
                parts = buffer[: total(messages)].split([size for _, size in messages])
                for (peer, _), part in zip(messages, parts, strict=True):
                    # Both ends give a message the same batch, so nobody waits for one that its peer has put off.
                    batches[(self.me + peer) % len(self._names) // _PEERS_IN_A_BATCH].append((start, part, peer))
            for batch in sorted(batches):
                self._transfer(batches[batch], device)
            reshard.unpack(index, incoming.native, targets.native, given)

    def _transfer(self, messages: list[tuple[Any, Any, int]], device: Any) -> None:
        """In one batch, since for single messages NCCL sets up a communicator for each pair of ranks."""
        with sys.modules["torch"].cuda.device(device) if self._is_nccl else nullcontext():
            if self._is_nccl:
                self._group._start_coalescing(device)
            pending = [(start([part], peer, 0), f"rank {self._names[peer]}") for start, part, peer in messages]
            if self._is_nccl:
                pending = [(self._group._end_coalescing(device), " or ".join(sorted({name for _, name in pending})))]
            for work, suspects in pending:
                self._wait(work, suspects)

    def _wait(self, work: Any, suspects: str) -> None:
        try:
            work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            raise RankTimeoutError(f"{suspects} stopped answering during the reshard: {error}") from error


def total(messages: Sizes) -> int:
    return sum(size for _, size in messages)
