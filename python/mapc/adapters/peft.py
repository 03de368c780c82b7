"""PEFT's models, which know what no tensor records, such as an adapter's alpha."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UsageError
from . import module


def active_adapter(model: Any) -> tuple[str, Any, Any]:
    """Its name, its config, and the config of the model that it is for."""
    inner = None if isinstance(model, Mapping | Sequence) else module.unwrap(model)
    if inner is None or not getattr(inner, "peft_config", None):
        raise UsageError("`lora` needs the PEFT model itself, since only its config has the adapter's alpha")
    # transformers' own integration has a method where PEFT has a property.
    names = inner.active_adapters() if callable(inner.active_adapters) else inner.active_adapters
    if len(names) != 1:
        raise UsageError(f"the model has several active adapters, {', '.join(names)}; choose one with set_adapter")
    if any(getattr(layer, "merged_adapters", None) for layer in inner.modules()):
        raise UsageError("the adapter is merged into the weights already, and would count twice; call unmerge_adapter")
    return names[0], inner.peft_config[names[0]], getattr(inner, "config", None)


def check_in_full_effect(model: Any, name: str) -> None:
    """The model has to compute what a merge by the adapter's config gives."""
    inner = module.unwrap(model)
    power = 0.5 if getattr(inner.peft_config[name], "use_rslora", False) else 1
    for layer in inner.modules():
        if not isinstance(getattr(layer, "lora_alpha", None), Mapping) or name not in layer.lora_alpha:
            continue
        if layer.disable_adapters or not math.isclose(
            layer.scaling[name], layer.lora_alpha[name] / layer.r[name] ** power
        ):
            raise UsageError("the adapter is disabled or rescaled, and would be merged in full; undo that first")
