"""Updates a running vLLM from a trainer, with each worker receiving only its own bytes.

This is the trainer's side, which does not need vLLM. The engine needs mapc, and is started with
`weight_transfer_config={"backend": "mapc"}`.
"""

import contextlib
import itertools
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from .. import _native
from .._holding import Bound
from .._launch import distributed
from .._meeting import check_group, give_up, join, open_store
from .._options import Size
from ..errors import MapcError, UsageError
from ..plan import Plan, Rank
from ..reshard import Reshard, bind

__all__ = ["Sender"]

# A sender that has failed may be referred to for long, and its port would not be free. So all senders at one address
# share a store, and each has its own keys in it.
_stores: dict[str, Any] = {}
_numbers = itertools.count()


class Sender:
    """Every process of the trainer makes one, and calls `run()` after each step.

    `engine` is the server's URL, or an object with the methods of vLLM's `VLLMWeightSyncClient`. Only rank 0 uses it.
    `workers` is the number of the engine's processes. They join the trainer's in a group of their own, for which
    rank 0 listens at `address`, such as `node0:29600`. `backend` is by default NCCL for a model on a GPU.
    """

    def __init__(
        self,
        plan: Plan,
        model: Any,
        engine: Any,
        *,
        address: str,
        workers: int,
        rank: Rank | None = None,
        backend: str | None = None,
        memory: Size = "256MiB",
        timeout: float = 300,
    ) -> None:
        import torch.distributed

        layout, dist, number = plan._facts["layout"], distributed(), next(_numbers)
        if layout is None:
            raise UsageError("the trainer's plan needs a layout, as `hf.llama` and `megatron.llama` have")
        me, trainers = (dist.get_rank(), dist.get_world_size()) if dist else (0, 1)
        bound = _checked(plan, model, rank)
        backend = backend or ("gloo" if bound.gpu is None else "nccl")
        check_group(me, trainers + workers, backend)
        if address not in _stores:
            _stores[address] = open_store(address, me == 0, timeout)
        self._store = torch.distributed.PrefixStore(str(number), _stores[address])
        self._engine = None if me else _Server(engine, timeout) if isinstance(engine, str) else engine
        self._reshard: Reshard | None = None
        self._given: dict[str, Any] = dict(source=model, source_rank=rank, memory=memory, timeout=timeout)
        self._plan, self._me = plan, me
        info = dict(
            address=address, trainers=trainers, workers=workers, backend=backend, memory=memory, timeout=timeout
        )
        info |= {"number": number, "map": f"vllm.{layout.partition('.')[2]}"}
        self._group = self._with_engine(
            lambda engine: engine.init_weight_transfer_engine(info),
            lambda: join(self._store, me, trainers + workers, backend, timeout),
            "vLLM could not be connected, and its weights are as they were",
        )

    @property
    def bytes_sent(self) -> int:
        """What this process sends in each step, once it has run."""
        return self._reshard.bytes_sent if self._reshard else 0

    def run(self) -> None:
        """Give the engine the model's present weights. On rank 0, it returns once the engine can generate again."""
        self._with_engine(_update, self._send, "vLLM has failed, and may hold a mixture of weights")

    def _send(self) -> None:
        # The workers' tensors have their plain form only during an update, so the first one is planned inside it.
        self._reshard = self._reshard or Reshard(self._plan, None, group=self._group, **self._given)
        self._reshard.run()

    def _with_engine(self, call: Callable[[Any], object], own_part: Callable[[], Any], complaint: str) -> Any:
        """A call to the engine returns only when its workers are done, and they wait for `own_part`."""
        failures: list[Exception] = []

        def call_engine() -> None:
            try:
                if self._engine is not None:
                    call(self._engine)
            except Exception as error:
                failures.append(error)
                give_up(self._store, f"{complaint}: {error}")

        caller = threading.Thread(target=call_engine, name="mapc-vllm", daemon=True)
        caller.start()
        try:
            result = own_part()
            caller.join()
        except Exception as error:
            if not failures:
                give_up(self._store, f"rank {self._me} of the trainer has failed: {error}")
                raise
        if failures:
            raise MapcError(f"{complaint}: {failures[0]}") from failures[0]
        return result


def _checked(plan: Plan, model: Any, rank: Rank | None) -> Bound:
    """A model that does not fit its plan is refused before the engine hears of it."""
    bound, own_rank = bind(plan, model, rank, False)
    holding = bound.native.holding(own_rank)
    if ".lora_A." in holding or ".adapter.linear_in." in holding:
        raise UsageError("this model has an adapter, which mapc.Buckets merges on the way with lora='merge'")
    _native.Reshard.check_holding(plan._native, holding)
    return bound


def _update(engine: Any) -> None:
    engine.start_weight_update()
    engine.update_weights({})
    engine.finish_weight_update()


class _Server:
    """The routes that vLLM's server has under VLLM_SERVER_DEV_MODE=1."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url.rstrip("/"), timeout

    def _post(self, route: str, **body: Any) -> None:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{route}", json.dumps(body).encode(), headers)
        try:
            urllib.request.urlopen(request, timeout=self._timeout).close()
        except urllib.error.HTTPError as error:
            raise MapcError(f"{request.full_url} answers {error.code}: {error.read(2000)!r}") from error

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", init_info=init_info)

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", update_info=update_info)

    def finish_weight_update(self) -> None:
        self._post("finish_weight_update")


def register() -> None:
    """vLLM calls this in each of its processes, as a plugin. The backend is imported only if it is used."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory as factory
    except ImportError:
        # An older vLLM has no such backends, and must start all the same.
        return
    # It refuses a name that it has already, and may load its plugins twice.
    with contextlib.suppress(ValueError):
        factory.register_engine("mapc", "mapc.vllm.worker", "Receiver")
