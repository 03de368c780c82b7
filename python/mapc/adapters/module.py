"""Plain torch modules, and the wrappers around them."""

import sys
from collections.abc import Sequence
from typing import Any

from .._holding import Held
from ..errors import UsageError

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module", "ModelWrapper"}
_MARKS = {"_orig_mod", "_checkpoint_wrapped_module"}


def classes(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def comes_from(value: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def chunks(model: Any) -> list[Any]:
    """Its virtual stages."""
    return list(model) if isinstance(model, Sequence) else [model]


def unwrap(model: Any) -> Any:
    """The module inside a trainer, an engine or a data-parallel wrapper."""
    model = model.engine if "Trainer" in classes(model) and hasattr(model, "engine") else model
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise UsageError(f"a model is a torch module or a dict of tensors, and not a {type(model).__name__}")
    while classes(model) & _WRAPPERS or "OptimizedModule" in classes(model):
        model = model._orig_mod if "OptimizedModule" in classes(model) else model.module
    if any("FullyShardedDataParallel" in classes(inner) for inner in model.modules()):
        raise UsageError(
            "mapc has no adapter for FSDP1: use fully_shard, or save a sharded state dict and `mapc convert` it"
        )
    return model


def tensors(module: Any, prefix: str = "") -> list[Held]:
    """Parameters and persistent buffers. `state_dict()` is avoided, as some frameworks gather in it."""
    found = []
    for path, inner in module.named_modules(remove_duplicate=False):
        buffers = {
            name: value for name, value in inner._buffers.items() if name not in inner._non_persistent_buffers_set
        }
        for key, value in [*inner._parameters.items(), *buffers.items()]:
            name = ".".join(part for part in (prefix, *path.split("."), key) if part and part not in _MARKS)
            if value is not None:
                found.append(Held(name, value, is_optional=key in buffers, identity=id(value), parameter=value))
    return found
