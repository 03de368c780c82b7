"""Moves live weights from one layout to another over torch.distributed."""

import json
from typing import Any

from . import _native
from ._holding import Bound, stream_of
from ._options import Size, options
from ._peers import Peers, total
from .errors import UsageError
from .plan import Plan, Rank


class Reshard:
    """Planned once by every process of `group`, and then `run()` by all of them for each step.

    A process gives the `source` that it holds under `source_plan`, the `target` that it wants filled under
    `target_plan`, or both. For a side that it has no part in, it may give None as the plan. Each receives only its
    own bytes, in rounds whose buffers stay within `memory` and are kept for the next step.
    """

    def __init__(
        self,
        source_plan: Plan | None,
        target_plan: Plan | None,
        *,
        source: Any = None,
        target: Any = None,
        source_rank: Rank | None = None,
        target_rank: Rank | None = None,
        group: Any = None,
        memory: Size = "256MiB",
        timeout: float = 300,
    ) -> None:
        self._peers = Peers(group, timeout)
        self._sides = [(source_plan, source, source_rank, False), (target_plan, target, target_rank, True)]
        own = {
            "holdings": f"[{','.join(bound.native.holding(rank) for bound, rank in self._bind())}]",
            "has_plan": [source_plan is not None, target_plan is not None],
            "memory": _native.memory_in(options(memory=memory)),
        }
        everyones = [json.loads(text) for text in self._peers.share("holdings", json.dumps(own).encode())]
        source_plan, target_plan = (self._plan(side, [each["has_plan"][side] for each in everyones]) for side in (0, 1))
        holdings = f"[{','.join(each['holdings'] for each in everyones)}]"
        # All have to come to the same schedule.
        given = options(memory=min(each["memory"] for each in everyones))
        self._native = _native.Reshard(source_plan._native, target_plan._native, holdings, self._peers.me, given)

    def _plan(self, side: int, has_plan: list[bool]) -> Plan:
        own = self._sides[side][0]
        if not any(has_plan):
            raise UsageError(f"no process has given a {('source', 'target')[side]}_plan")
        if own is not None and all(has_plan):
            return own
        speaker = has_plan.index(True)
        contents = own._native.to_bytes() if own is not None and speaker == self._peers.me else b""
        heard = self._peers.hear(f"plan{side}", speaker, contents)
        return own or Plan(_native.Plan.from_bytes(heard))

    @property
    def bytes_sent(self) -> int:
        """What this process gives to others in each step."""
        return sum(total(sent) for sent, _ in self._native.rounds())

    @property
    def bytes_received(self) -> int:
        """What this process gets from others in each step."""
        return sum(total(received) for _, received in self._native.rounds())

    def _bind(self) -> list[tuple[Bound, str]]:
        return [bind(*side) for side in self._sides]

    def run(self) -> None:
        """Fill the targets from the sources' present values."""
        (sources, _), (targets, _) = self._bind()
        given = options(stream=stream_of(sources))
        self._peers.begin_step(lambda: self._native.check_sources(sources.native, given), sources, targets)
        self._peers.run(self._native, sources, targets)


def bind(plan: Plan | None, model: Any, rank: Rank | None, is_target: bool) -> tuple[Bound, str]:
    """A model's tensors and its rank. Frameworks move their tensors between steps, so they are looked up each time."""
    if model is None:
        return Bound([]), "{}"
    if plan is None:
        raise UsageError("a process that gives a model has to give its plan too")
    holding = plan._holding(model, rank, is_target)
    return Bound(holding.tensors), json.dumps(holding.process()["rank"])
