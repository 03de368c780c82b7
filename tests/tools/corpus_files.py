"""Readers and comparisons for check_corpus.py. They need only the standard library, and share no code with mapc."""

import io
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
GGUF_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# A type's name, the values in a block, and that block's bytes.
GGUF_TYPES = {0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 8: ("Q8_0", 32, 34), 30: ("BF16", 1, 2)}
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


def read_gguf(path: Path) -> tuple[dict[str, tuple[int, Any]], dict[str, Tensor]]:
    """Its keys, each with its type, and its tensors."""
    raw = path.read_bytes()
    stream = io.BytesIO(raw)

    def take(form: str) -> Any:
        return struct.unpack("<" + form, stream.read(struct.calcsize(form)))[0]

    def value(kind: int) -> Any:
        if kind == 8:
            return stream.read(take("Q")).decode(errors="surrogateescape")
        if kind == 9:
            inner = take("I")
            return inner, [value(inner) for _ in range(take("Q"))]
        return take(GGUF_SCALARS[kind])

    if (take("4s"), take("I")) != (b"GGUF", 3):
        raise Shortfall(f"{path.name} is not GGUF version 3")
    tensor_count, key_count = take("Q"), take("Q")
    keys = {}
    for _ in range(key_count):
        name, kind = value(8), take("I")
        keys[name] = kind, value(kind)
    records = [(value(8), [take("Q") for _ in range(take("I"))], take("I"), take("Q")) for _ in range(tensor_count)]
    start, tensors = -(-stream.tell() // 32) * 32, {}
    for name, sizes, kind, offset in records:
        dtype, block, size = GGUF_TYPES[kind]
        tensors[name] = Tensor(dtype, tuple(sizes), raw[start + offset :][: math.prod(sizes) // block * size])
    return keys, tensors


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
