"""The commands that read and write checkpoints, as functions."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from ._options import Path, Size, adapter_settings, config_text, further_axes, options
from .errors import UsageError, warn


def convert(
    path: Path,
    to: str = "hf",
    *,
    output: Path | None = None,
    source: str | None = None,
    config: Any = None,
    base: Path | None = None,
    fill: Sequence[str] = (),
    select: str | None = None,
    from_set: Mapping[str, Any] | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    vp: int = 1,
    etp: int | None = None,
    axes: Mapping[str, int] | None = None,
    set: Mapping[str, Any] | None = None,
    format: str | None = None,
    dtype: Any = None,
    keep_dtype: Sequence[str] = (),
    dequantize: bool = False,
    quantize: str | None = None,
    quantize_like: Path | None = None,
    lora: str | None = None,
    adapter_config: Any = None,
    adapter_name: str | None = None,
    optimizer: bool = False,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    max_shard_size: Size | None = None,
    memory: Size | None = None,
    force: bool = False,
    sync: bool = True,
) -> dict[str, Any]:
    """Convert files as `mapc convert` does, and return what its `--json` prints. `source` is its `--from`."""
    chosen = dict(locals())
    return _report(_native.convert(chosen.pop("path"), chosen.pop("to"), _job_options(**chosen)))


def average(paths: Sequence[Path], to: str = "hf", *, weights: Sequence[float] = (), **chosen: Any) -> dict[str, Any]:
    """Write the mean of checkpoints as `mapc average` does. It takes the options of `convert` too."""
    if isinstance(paths, str | os.PathLike):
        raise UsageError("an average takes a list of checkpoints, and not one path")
    return _report(_native.average(list(paths), list(weights), to, _job_options(**chosen)))


def _job_options(
    *,
    config: Any = None,
    adapter_config: Any = None,
    from_set: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    vp: int = 1,
    etp: int | None = None,
    axes: Mapping[str, int] | None = None,
    **plain: Any,
) -> str:
    is_path = isinstance(config, str | os.PathLike)
    return options(
        config=None if is_path else json.loads(config_text(config)),
        config_path=config if is_path else None,
        adapter_config=adapter_settings(adapter_config),
        from_set=from_set and dict(from_set),
        set=set and dict(set),
        mesh={"tp": tp, "pp": pp, "ep": ep, "vp": vp},
        axes=further_axes(etp, axes),
        **plain,
    )


def _report(text: str) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(text)
    warn(report["warnings"])
    return report
