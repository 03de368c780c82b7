"""CoLLiE keeps a process's coordinates in `collie.utils.env`."""

import sys
from collections.abc import Mapping
from typing import Any

from .module import comes_from, unwrap


def place(model: Any) -> dict[str, int] | None:
    if "collie" not in sys.modules or isinstance(model, Mapping) or not comes_from(unwrap(model), "collie"):
        return None
    env = sys.modules["collie.utils"].env
    return {"tp": env.tp_rank, "pp": env.pp_rank, "dp": env.dp_rank}
