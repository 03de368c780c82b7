"""Turns callers' arguments into the JSON that the native module takes."""

import json
import os
from collections.abc import Mapping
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
