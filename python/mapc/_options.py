"""Turns callers' arguments into the JSON that the native module takes."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from .adapters import peft
from .errors import UsageError, warn

Path = str | os.PathLike[str]
Size = int | str


def options(**given: Any) -> str:
    for key in ("keep", "drop", "keep_dtype", "fill"):
        given[key] = [given[key]] if isinstance(given.get(key), str) else list(given.get(key, ()))
    given["dtype"] = given.get("dtype") and str(given["dtype"])
    return json.dumps({key: value for key, value in given.items() if value is not None}, default=os.fspath)


def job_options(
    *,
    config: Any = None,
    adapter_config: Any = None,
    maps: Path | Sequence[Path] = (),
    from_set: Mapping[str, Any] | None = None,
    from_etp: int | None = None,
    from_axes: Mapping[str, int] | None = None,
    set: Mapping[str, Any] | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    vp: int = 1,
    etp: int | None = None,
    axes: Mapping[str, int] | None = None,
    replicas: str = "equal",
    device: object = None,
    **plain: Any,
) -> str:
    """The options of a command that works on files."""
    is_path = isinstance(config, str | os.PathLike)
    return options(
        config=None if is_path else json.loads(config_text(config)),
        config_path=config if is_path else None,
        adapter_config=adapter_settings(adapter_config),
        maps=folders(maps),
        from_set=from_set and dict(from_set),
        from_axes=further_axes(from_etp, from_axes),
        set=set and dict(set),
        mesh={"tp": tp, "pp": pp, "ep": ep, "vp": vp},
        axes=further_axes(etp, axes),
        first_replica=takes_first(replicas),
        device=None if device is None else str(device),
        **plain,
    )


def folders(maps: Path | Sequence[Path]) -> list[Path]:
    return [maps] if isinstance(maps, str | os.PathLike) else list(maps)


def takes_first(replicas: str) -> bool:
    if replicas not in ("equal", "first"):
        raise UsageError(f"`replicas` is 'equal' or 'first', and not {replicas!r}")
    return replicas == "first"


def config_text(config: Any) -> str:
    if isinstance(config, str | os.PathLike):
        text, warnings = _native.read_config(config)
        warn(json.loads(warnings))
        return text
    config = getattr(config, "model_config", config)  # CoLLiE wraps transformers' config in its own.
    if hasattr(config, "to_json_string"):
        return str(config.to_json_string(use_diff=False))
    if config is not None and not isinstance(config, Mapping):
        raise UsageError(f"a config is a dict, a path or a transformers config, and not a {type(config).__name__}")
    return json.dumps(config and dict(config), default=lambda value: str(value).removeprefix("torch."))


def further_axes(etp: int | None, axes: Mapping[str, int] | None) -> dict[str, int]:
    return dict(axes or {}) | ({} if etp is None else {"etp": etp})


def adapter_settings(config: Any) -> Any:
    """From a path, a dict or PEFT's config, which has sets and enums."""
    if hasattr(config, "to_dict"):
        config = json.loads(json.dumps(config.to_dict(), default=sorted))
    return json.loads(config_text(config))


def adapter_options(model: Any) -> dict[str, Any]:
    """What a PEFT model knows of its adapter, and its tensors do not."""
    name, settings, config = peft.active_adapter(model)
    stated = json.loads(config_text(config)) if hasattr(config, "to_json_string") else None
    return {"adapter_name": name, "adapter_config": adapter_settings(settings), "config": stated}
