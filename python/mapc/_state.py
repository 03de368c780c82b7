"""A trainer's further state as JSON, so that restoring it runs no code. A value that JSON lacks is a tagged pair."""

import base64
import collections
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import _memory
from .adapters.module import classes
from .errors import CheckpointError, UsageError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": collections.Counter, "OrderedDict": collections.OrderedDict}


def capture(name: str, entry: Any) -> bytes:
    """`entry` is a plain value, a generator of random numbers, or anything with `state_dict`."""
    accessors = _accessors(entry)
    return json.dumps(_encode(accessors[0]() if accessors else entry, name)).encode()


def parse(name: str, saved: bytes) -> Any:
    try:
        return _decode(json.loads(saved))
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"the saved state {name!r} cannot be read: {error!r}") from error


def restore(entry: Any, value: Any) -> Any:
    """What is to stand in the place of `entry`: itself if it has taken `value` in, and otherwise `value`."""
    accessors = _accessors(entry)
    if not accessors:
        return value
    accessors[1](value)
    return entry


def _accessors(entry: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    # Those of torch's objects, of torch's and NumPy's generators, and of Python's `random`.
    for getter, setter in [("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate")]:
        if hasattr(entry, getter) and hasattr(entry, setter):
            return getattr(entry, getter), getattr(entry, setter)
    bits = getattr(entry, "bit_generator", None)
    return None if bits is None else (lambda: bits.state, lambda state: setattr(bits, "state", state))


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _encode(value: Any, path: str) -> Any:
    numpy, kind = sys.modules.get("numpy"), type(value).__name__
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU":
        tag = "array" if isinstance(value, numpy.ndarray) else "scalar"
        return [tag, [value.dtype.str, value.shape, _text(value.tobytes())]]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return ["bytes", _text(value)]
    if isinstance(value, Mapping):
        pairs = [[_encode(key, path), _encode(item, f"{path}[{key!r}]")] for key, item in value.items()]
        return [kind if kind in _MAPPINGS else "dict", pairs]
    if type(value) in _COLLECTIONS.values():
        return [kind, [_encode(item, f"{path}[{index}]") for index, item in enumerate(value)]]
    if _memory.is_torch(value) and "DTensor" not in classes(value):
        contents = _memory.bytes_of(value.detach().cpu().contiguous())
        return ["tensor", [str(value.dtype).removeprefix("torch."), list(value.shape), _text(contents)]]
    raise UsageError(
        f"the state {path} is a {kind}, which mapc cannot save without a pickle; "
        "pass numbers, text, bytes, whole tensors and containers of those, or an object with state_dict"
    )


def _decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    tag, contents = encoded
    if tag == "bytes":
        return base64.b64decode(contents)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_decode, contents))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({_decode(key): _decode(item) for key, item in contents})
    dtype, shape, text = contents
    raw = bytearray(base64.b64decode(text))
    if tag == "tensor":
        import torch

        flat = torch.frombuffer(raw, dtype=torch.uint8) if raw else torch.empty(0, dtype=torch.uint8)
        return flat.view(getattr(torch, dtype)).reshape(shape)
    import numpy

    array = numpy.frombuffer(raw, dtype).reshape(shape)
    return {"array": lambda: array, "scalar": lambda: array[()]}[tag]()
