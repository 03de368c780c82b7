"""Moves live weights from one layout to another over torch.distributed."""

import json
import sys
import time
import zlib
from collections import Counter, defaultdict
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from . import _launch, _native
from ._holding import Bound, Held, stream_of
from .errors import RankTimeoutError, UsageError
from .plan import Plan, Rank, Size, options

_created: Counter[str] = Counter()
# Each peer has up to two messages, and NCCL is known to hang on batches of more than 256.
_PEERS_IN_A_BATCH = 128


class Reshard:
    """Planned once by every process of `group`, and then `run()` by all of them for each step.

    A process gives the `source` that it holds under `source_plan`, the `target` that it wants filled under
    `target_plan`, or both. Each receives only its own bytes, in rounds whose buffers stay within `memory`.
    """

    def __init__(
        self,
        source_plan: Plan,
        target_plan: Plan,
        *,
        source: Any = None,
        target: Any = None,
        source_rank: Rank | None = None,
        target_rank: Rank | None = None,
        group: Any = None,
        memory: Size = "256MiB",
        timeout: float = 300,
    ) -> None:
        self._dist = _launch.distributed()
        if not self._dist:
            raise UsageError("a reshard needs torch.distributed: call init_process_group first")
        self._group, self._timeout, self._steps = group, timeout, 0
        self._members = self._dist.get_process_group_ranks(group or self._dist.group.WORLD)
        self._me = self._members.index(self._dist.get_rank())
        self._sides = [(source_plan, source, source_rank, False), (target_plan, target, target_rank, True)]
        name = f"mapc/reshard/{_launch.run_id()}/{zlib.crc32(repr(self._members).encode())}"
        _created[name] += 1
        self._prefix = f"{name}/{_created[name]}"

        own = f"[{','.join(bound.native.holding(rank) for bound, rank in self._bind())}]"
        keys = self._meet("plan", zlib.compress(own.encode()))
        holdings = f"[{','.join(zlib.decompress(_launch.store().get(key)).decode() for key in keys)}]"
        self._native = _native.Reshard(
            source_plan._native, target_plan._native, holdings, self._me, options(memory=memory)
        )
        self._rounds = self._native.rounds()
        # A group that was started without naming a backend shows NCCL only in its config.
        self._is_nccl = "nccl" in self._dist.get_backend_config(group) and sys.modules["torch"].cuda.is_available()

    @property
    def bytes_received(self) -> int:
        """What this process gets from others in each step."""
        return sum(size for _, received in self._rounds for _, size in received)

    def _bind(self) -> list[tuple[Bound, str]]:
        """Frameworks move their tensors between steps, so they are looked up each time."""
        holdings = [
            None if model is None else plan._holding(model, rank, is_target)
            for plan, model, rank, is_target in self._sides
        ]
        return [
            (Bound(held.tensors), json.dumps(held.process()["rank"])) if held else (Bound([]), "{}")
            for held in holdings
        ]

    def _meet(self, occasion: object, value: bytes = b"here") -> list[str]:
        """Wait until all have come, through the store, so that whoever has not can be named."""
        store, deadline = _launch.store(), time.monotonic() + self._timeout
        keys = [f"{self._prefix}/{occasion}/{rank}" for rank in self._members]
        store.set(keys[self._me], value)
        while not store.check(keys):
            if time.monotonic() > deadline:
                absent = [
                    f"rank {rank}" for rank, key in zip(self._members, keys, strict=True) if not store.check([key])
                ]
                if absent:
                    raise RankTimeoutError(
                        f"{', '.join(absent)} did not join the reshard within {self._timeout} s; "
                        "every rank of the group must call it"
                    )
            time.sleep(0.001)
        return keys

    def run(self) -> None:
        """Fill the targets from the sources' present values."""
        (sources, _), (targets, _) = self._bind()
        self._meet(self._steps)
        if self._steps:
            _launch.store().delete_key(f"{self._prefix}/{self._steps - 1}/{self._members[self._me]}")
        elif self._is_nccl:
            # NCCL connects a group in its first call, which all must make. Not all have messages in the first round.
            token = sys.modules["torch"].zeros(1, device=self._device(sources, targets))
            self._wait(self._dist.all_reduce(token, group=self._group, async_op=True), "a rank")
        self._steps += 1
        self._native.copy_own(sources.native, targets.native, options(stream=stream_of(sources, targets)))
        for index, (sent, received) in enumerate(self._rounds):
            self._exchange(index, sent, received, sources, targets)

    def _device(self, sources: Bound, targets: Bound) -> str:
        """Where the messages' buffers have to be."""
        if not self._is_nccl:
            return "cpu"
        gpu = sources.gpu if sources.gpu is not None else targets.gpu
        return "cuda" if gpu is None else f"cuda:{gpu}"

    def _exchange(
        self,
        index: int,
        sent: list[tuple[int, int]],
        received: list[tuple[int, int]],
        sources: Bound,
        targets: Bound,
    ) -> None:
        torch, dist, device = sys.modules["torch"], self._dist, self._device(sources, targets)
        buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _, size in sent + received]
        outgoing, incoming = (
            Bound(Held("buffer", buffer) for buffer in part) for part in (buffers[: len(sent)], buffers[len(sent) :])
        )
        given = options(stream=stream_of(sources, targets, outgoing, incoming))
        self._native.pack(index, sources.native, outgoing.native, given)

        messages = [(peer, dist.isend) for peer, _ in sent] + [(peer, dist.irecv) for peer, _ in received]
        batches = defaultdict(list)
        for (peer, start), buffer in zip(messages, buffers, strict=True):
            # Both ends give a message the same batch, so nobody waits for one that its peer has put off.
            batch = (self._me + peer) % len(self._members) // _PEERS_IN_A_BATCH
            batches[batch].append(dist.P2POp(start, buffer, self._members[peer], self._group))
        with torch.cuda.device(device) if self._is_nccl else nullcontext():
            for batch in sorted(batches):
                self._transfer(batches[batch])
        self._native.unpack(index, incoming.native, targets.native, given)

    def _transfer(self, operations: list[Any]) -> None:
        """In one batch, since for single messages NCCL sets up a communicator for each pair of ranks."""
        pending = self._dist.batch_isend_irecv(operations)
        for index, work in enumerate(pending):
            # gloo has a handle for each message, and NCCL one for all.
            suspects = [operations[index]] if len(pending) == len(operations) else operations
            self._wait(work, " or ".join(f"rank {peer}" for peer in sorted({each.peer for each in suspects})))

    def _wait(self, work: Any, suspects: str) -> None:
        try:
            work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            raise RankTimeoutError(f"{suspects} stopped answering during the reshard: {error}") from error
