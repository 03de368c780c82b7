"""Moves a model's weights between frameworks and parallel layouts.

plan = mapc.compile("collie.llama", config, tp=4, pp=2)
plan.load(model, "Llama-2-7b/")   # reads this rank's bytes alone
plan.save(model, "step-1000/")    # no collective, nothing gathered
plan.finish("step-1000/")         # a Hugging Face folder, or who is missing
"""

from ._meeting import connect
from ._native import VERSION as __version__
from ._native import release_gpu_buffers
from ._tools import check, diff, inspect
from .buckets import Buckets
from .errors import (
    CheckpointError,
    DeviceError,
    Diagnostic,
    MapcError,
    MapcWarning,
    MapError,
    RankTimeoutError,
    StorageError,
    UsageError,
)
from .plan import Plan, average, compile, convert
from .reshard import Reshard
from .results import Diff, Findings, Inspection, Report

__all__ = [
    "Buckets",
    "CheckpointError",
    "DeviceError",
    "Diagnostic",
    "Diff",
    "Findings",
    "Inspection",
    "MapError",
    "MapcError",
    "MapcWarning",
    "Plan",
    "RankTimeoutError",
    "Report",
    "Reshard",
    "StorageError",
    "UsageError",
    "__version__",
    "average",
    "check",
    "compile",
    "connect",
    "convert",
    "diff",
    "inspect",
    "release_gpu_buffers",
]
