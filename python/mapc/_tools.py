"""The commands that look at checkpoints and maps, as functions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from . import _native
from ._options import Path, Size, job_options
from .errors import Diagnostic, warn
from .results import Diff, Difference, Distance, Findings, Inspection, TensorGroup


def inspect(
    path: Path,
    *,
    maps: Path | Sequence[Path] = (),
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
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
) -> Inspection:
    """Tell what a checkpoint is from its headers alone, as `mapc inspect` does."""
    chosen = dict(locals())
    fields = json.loads(_native.inspect(chosen.pop("path"), job_options(**chosen)))
    warn(fields["warnings"])
    fields["tensors"] = [TensorGroup(**group) for group in fields["tensors"]]
    return Inspection(**_with_diagnostics(fields))


def check(
    path: Path,
    *,
    optimizer: bool = False,
    source: str | None = None,
    maps: Path | Sequence[Path] = (),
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
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    memory: Size | None = None,
    threads: int | None = None,
    device: str | None = None,
) -> Findings:
    """Read all of a checkpoint, or lint a map, as `mapc check` does. Faults are returned, and not raised."""
    chosen = dict(locals())
    fields = json.loads(_native.check(chosen.pop("path"), job_options(**chosen)))
    return Findings(**_with_diagnostics(fields))


def diff(
    a: Path,
    b: Path,
    *,
    map: Path | None = None,
    reverse: bool = False,
    atol: float = 0.0,
    rtol: float = 0.0,
    replicas: Literal["equal", "first"] = "equal",
    source: str | None = None,
    maps: Path | Sequence[Path] = (),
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
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    memory: Size | None = None,
    threads: int | None = None,
    device: str | None = None,
) -> Diff:
    """Compare two checkpoints as `mapc diff` does. `map`, `source` and the input's options are for `a`."""
    chosen = dict(locals())
    for name in ("a", "b", "map", "atol", "rtol"):
        del chosen[name]
    fields = json.loads(_native.diff(a, b, map, (atol, rtol), job_options(**chosen)))
    warn(fields["warnings"])
    fields["differences"] = [_difference(**one) for one in fields["differences"]]
    return Diff(**_with_diagnostics(fields))


def _difference(distance: dict[str, Any] | None = None, **fields: Any) -> Difference:
    return Difference(distance=None if distance is None else Distance(**distance), **fields)


def _with_diagnostics(fields: dict[str, Any]) -> dict[str, Any]:
    for key in fields.keys() & {"faults", "warnings"}:
        fields[key] = [Diagnostic.from_json(one) for one in fields[key]]
    return fields
