"""How processes meet through a store, so that whoever has not come, or has failed, can be named."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from .errors import RankTimeoutError, UsageError

_FAILURE = "mapc/failure"


def connect(address: str, rank: int, size: int, *, backend: str = "gloo", timeout: float = 300) -> Any:
    """A process group for processes that were launched apart. Rank 0 listens at `address`, which is `host:port`.

    All `size` of them call it, each with a `rank` of its own. Their other groups are left alone.
    """
    check_group(rank, size, backend)
    return join(open_store(address, rank == 0, timeout), rank, size, backend, timeout)


def check_group(rank: int, size: int, backend: str) -> None:
    import torch
    import torch.distributed as dist

    if not 0 <= rank < size:
        raise UsageError(f"a group of {size} has no rank {rank}")
    if backend != "gloo" and not (backend == "nccl" and torch.cuda.is_available()):
        raise UsageError(f"the backend is 'gloo', or with a GPU 'nccl', and cannot be {backend!r} here")
    if not hasattr(dist.ProcessGroup, "_set_default_backend"):
        raise UsageError(f"torch {torch.__version__} is too old to make such a group; 2.11 is known to work")


def open_store(address: str, listens: bool, timeout: float) -> Any:
    import torch.distributed as dist

    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise UsageError(f"a group needs an address such as 'node0:29600', and not {address!r}")
    wait = timedelta(seconds=timeout)
    try:
        return dist.TCPStore(host.strip("[]"), int(port), is_master=listens, timeout=wait, wait_for_workers=False)
    except RuntimeError as error:
        if listens:
            raise UsageError(f"cannot listen at {address}; choose a free port of this host: {error}") from error
        raise RankTimeoutError(f"rank 0 did not answer at {address}: {error}") from error


def join(store: Any, rank: int, size: int, backend: str, timeout: float) -> Any:
    import torch
    import torch.distributed as dist

    store.set(f"mapc/joined/{rank}", "yes")
    wait_for_all(store, {f"mapc/joined/{each}": each for each in range(size)}, timeout, "the group")
    wait = timedelta(seconds=timeout)
    try:
        if backend == "gloo":
            device, kind, own = "cpu", "GLOO", dist.ProcessGroupGloo(store, rank, size, wait)
        else:
            settings = dist.ProcessGroupNCCL.Options()
            settings._timeout = wait
            device, kind, own = "cuda", "NCCL", dist.ProcessGroupNCCL(store, rank, size, settings)
    except RuntimeError as error:
        raise RankTimeoutError(f"the {size} processes could not reach each other: {error}") from error
    group, kind = dist.ProcessGroup(store, rank, size), getattr(dist.ProcessGroup.BackendType, kind)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, own)
    return group


def give_up(store: Any, cause: str) -> None:
    """Tells all who wait in `store`, now or later, that they wait in vain."""
    store.compare_set(_FAILURE, "", cause)


def wait_for_all(store: Any, keys: Mapping[str, int], timeout: float, occasion: str) -> None:
    """Until each rank has set its key."""
    deadline = time.monotonic() + timeout
    while not store.check(list(keys)):
        if store.check([_FAILURE]):
            raise RankTimeoutError(store.get(_FAILURE).decode())
        if time.monotonic() > deadline:
            absent = ", ".join(f"rank {rank}" for key, rank in keys.items() if not store.check([key]))
            if absent:
                raise RankTimeoutError(
                    f"{absent} did not join {occasion} within {timeout} s; every rank of the group must call it"
                )
        time.sleep(0.001)
