"""What the processes of one launch have in common, found without a collective call."""

import functools
import os
import sys
import uuid
from typing import Any


def distributed() -> Any:
    """torch.distributed, if the caller has started it."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def store() -> Any:
    return distributed().distributed_c10d._get_default_store()


@functools.cache
def _token(restarts: str) -> str:
    # Whoever comes first sets it, and nobody waits.
    return str(store().compare_set(f"mapc/run/{restarts}", "", uuid.uuid4().hex[:12]).decode())


def run_id() -> str | None:
    """The same for all processes of this launch, and different in the next."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if distributed():
        return _token(restarts)
    if os.environ.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return f"{os.environ['TORCHELASTIC_RUN_ID'].replace('-', '')[:12]}r{restarts}"
    return None
