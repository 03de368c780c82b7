"""Readers and comparisons for check_corpus.py. They need only the standard library, and share no code with mapc."""

import itertools
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

STORAGES = {"FloatStorage": ("F32", 4), "HalfStorage": ("F16", 2), "BFloat16Storage": ("BF16", 2)}
MANTISSA_BITS = {"F32": 23, "F16": 10, "BF16": 7}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Shortfall(Exception):
    """A case did not come out as it must."""


def read_safetensors(paths: list[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        raw = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", raw)[0]
        for name, entry in json.loads(raw[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), raw[start + begin : start + end])
    return tensors


def weights(folder: Path, stem: str = "model") -> dict[str, Tensor]:
    return read_safetensors(sorted(folder.glob(f"{stem}*.safetensors")))


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with transformers 5's nested rope_theta lifted to where version 4 has it."""
    config = read_json(folder / "config.json")
    return {**(config.get("rope_parameters") or {}), **config}


def read_torch(path: Path) -> dict[str, Tensor]:
    """The weights in one torch.save archive. Classes are replaced by inert stand-ins."""
    archive = zipfile.ZipFile(path)
    folder = archive.namelist()[0].split("/")[0]

    class Inert:
        def __init__(self, *args: Any) -> None: ...
        def __setstate__(self, state: Any) -> None: ...

    def rebuild(storage: tuple, offset: int, shape: tuple, strides: tuple, *_: Any) -> Tensor | None:
        if storage[1] not in STORAGES:
            return None
        dtype, size = STORAGES[storage[1]]
        raw = archive.read(f"{folder}/data/{storage[2]}")
        indices = itertools.product(*map(range, shape))
        places = (size * (offset + sum(i * s for i, s in zip(index, strides, strict=False))) for index in indices)
        return Tensor(dtype, tuple(shape), b"".join(raw[place : place + size] for place in places))

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            known = {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": rebuild}
            return name if name.endswith("Storage") else known.get(name, Inert)

        def persistent_load(self, identity: Any) -> Any:
            return identity

    saved = Reader(archive.open(f"{folder}/data.pkl")).load()
    state = saved.get("module") or saved.get("model") or saved
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def numbers(tensor: Tensor) -> list[float]:
    data = tensor.data
    if tensor.dtype == "BF16":
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return [number for (number,) in struct.iter_unpack("<e" if tensor.dtype == "F16" else "<f", data)]


def is_close(ours: Tensor, theirs: Tensor, ulps: float) -> bool:
    """An ulp is taken at the larger of the element and its tensor's root mean square. With 0, only -0 may be +0."""
    wanted = numbers(theirs)
    floor = math.sqrt(sum(number * number for number in wanted) / len(wanted))
    spacings = (2.0 ** (math.frexp(max(abs(b), floor))[1] - 1 - MANTISSA_BITS[theirs.dtype]) for b in wanted)
    return all(abs(a - b) <= ulps * spacing for a, b, spacing in zip(numbers(ours), wanted, spacings, strict=True))


def compare(got: dict[str, Tensor], wanted: dict[str, Tensor], ulps: dict[str, float] | None = None) -> None:
    """Bit for bit, except for the tensors that `ulps` names."""
    for name in sorted(got.keys() | wanted.keys()):
        if name not in got or name not in wanted:
            raise Shortfall(f"{name} is {'missing' if name in wanted else 'unexpected'}")
        ours, theirs = got[name], wanted[name]
        if ours[:2] != theirs[:2]:
            raise Shortfall(f"{name} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}")
        if ours.data != theirs.data and not (ulps and name in ulps and is_close(ours, theirs, ulps[name])):
            raise Shortfall(f"{name}: wrong data")


def includes(got: Any, wanted: Any) -> bool:
    """Whether a JSON value has all that is wanted; it may have further keys."""
    if isinstance(wanted, dict):
        return isinstance(got, dict) and all(includes(got.get(key), value) for key, value in wanted.items())
    return bool(got == wanted)
