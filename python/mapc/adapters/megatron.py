"""Megatron-Core keeps a process's coordinates in `parallel_state`."""

import sys
from collections.abc import Mapping
from typing import Any

from .module import comes_from, unwrap


def place(model: Any) -> dict[str, int] | None:
    state = sys.modules.get("megatron.core.parallel_state")
    if (
        state is None
        or isinstance(model, Mapping)
        or not comes_from(unwrap(model), "megatron")
        or not state.model_parallel_is_initialized()
    ):
        return None
    return {
        "tp": state.get_tensor_model_parallel_rank(),
        "pp": state.get_pipeline_model_parallel_rank(),
        "ep": state.get_expert_model_parallel_rank(),
        # Without experts, this counts all data- and context-parallel copies.
        "dp": state.get_expert_data_parallel_rank(),
    }
