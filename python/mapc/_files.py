"""The commands that read and write checkpoints, as functions."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from . import _native
from ._options import Path, Size, job_options
from .errors import UsageError, respelled, warn
from .results import Report


def convert(
    path: Path,
    to: str | None = None,
    *,
    map: Path | None = None,
    reverse: bool = False,
    maps: Path | Sequence[Path] = (),
    output: Path | None = None,
    source: str | None = None,
    config: Any = None,
    base: Path | None = None,
    fill: Sequence[str] = (),
    select: str | None = None,
    from_set: Mapping[str, Any] | None = None,
    from_tp: int | None = None,
    from_pp: int | None = None,
    from_ep: int | None = None,
    from_etp: int | None = None,
    from_axes: Mapping[str, int] | None = None,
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
    replicas: Literal["equal", "first"] = "equal",
    max_shard_size: Size | None = None,
    memory: Size | None = None,
    threads: int | None = None,
    device: str | None = None,
    distributed: bool = False,
    timeout: float | None = None,
    dry_run: bool = False,
    force: bool = False,
    sync: bool = True,
) -> Report:
    """Convert files as `mapc convert` does, and return what its `--json` prints. `source` is its `--from`.

    `to` is `"hf"` by default. With `map`, which is a name, a `.map` or `.plan` file or a map's text,
    that one map is run instead, as by `mapc apply`.
    """
    chosen = dict(locals())
    for name in ("path", "to", "map"):
        del chosen[name]
    if map is None:
        if reverse:
            raise UsageError("`reverse` is for a `map`; without one, `to` gives the direction")
        return _report(_native.convert(path, "hf" if to is None else to, job_options(**chosen)))
    if to is not None or source is not None:
        raise UsageError("a `map` says itself where it leads, so leave out `to` and `source`; `maps` takes a folder")
    return _report(_native.apply(map, path, job_options(**chosen)))


def average(paths: Sequence[Path], to: str = "hf", *, weights: Sequence[float] = (), **chosen: Any) -> Report:
    """Write the mean of checkpoints as `mapc average` does. It takes the options of `convert` too."""
    if isinstance(paths, str | os.PathLike):
        raise UsageError("an average takes a list of checkpoints, and not one path")
    return _report(_native.average(list(paths), list(weights), to, job_options(**chosen)))


def _report(text: str) -> Report:
    report: Report = json.loads(text)
    warn(report["warnings"])
    report["warnings"] = [respelled(warning) for warning in report["warnings"]]
    return report
