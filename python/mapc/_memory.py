"""Finds where a tensor's elements are, without copying them: in torch, NumPy, or anything with DLPack."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .errors import CheckpointError, UsageError


class Memory(NamedTuple):
    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # In elements.
    gpu: int | None
    is_writable: bool
    owner: Any  # Keeps the memory alive.


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array_interface__")


def find(name: str, value: Any) -> Memory:
    if is_torch(value):
        memory = _of_torch(name, value)
    elif "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        memory = _of_numpy(name, value)
    elif hasattr(value, "__dlpack__"):
        memory = _of_dlpack(name, value)
    else:
        raise UsageError(f"{name} is a {type(value).__name__}, and not a tensor")
    if min(memory.shape, default=2) > 1 and min(memory.strides, default=0) >= 0:
        return memory
    strides = [stride if size > 1 else 0 for size, stride in zip(memory.shape, memory.strides, strict=True)]
    if any(stride < 0 for stride in strides):
        raise UsageError(f"{name} has a negative stride; pass a contiguous copy")
    return memory._replace(strides=strides)


def _of_torch(name: str, tensor: Any) -> Memory:
    torch = sys.modules["torch"]
    # A subclass may answer for a tensor that it does not hold, so only the plain tensor under it is asked.
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_meta:
            raise CheckpointError(
                f"{name} is on the meta device, and has no values; allocate it first, as with to_empty()"
            )
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_neg() or tensor.is_conj():
            raise UsageError(
                f"{name} is a kind of {type(tensor).__name__} whose memory mapc cannot use; pass a plain tensor"
            )
        if not (tensor.is_cuda or tensor.is_cpu):
            raise UsageError(f"{name} is on {tensor.device}, and mapc works on the CPU and on CUDA")
        shape, strides, storage = tensor.shape, tensor.stride(), tensor.untyped_storage()
        elements = tensor.numel()
        span = elements if tensor.is_contiguous() else _span(shape, strides)
        if elements and storage.nbytes() < (tensor.storage_offset() + span) * tensor.element_size():
            raise CheckpointError(
                f"{name} has a shape but no values: its storage has been freed, as Gemini and FSDP do between uses. "
                "Pass the wrapped model itself, and not the module inside it"
            )
        return Memory(
            tensor.data_ptr(),
            str(tensor.dtype).removeprefix("torch."),
            shape,
            strides,
            tensor.get_device() if tensor.is_cuda else None,
            True,
            (tensor, storage),
        )


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _of_numpy(name: str, array: Any) -> Memory:
    if not array.dtype.isnative or array.itemsize == 0 or any(stride % array.itemsize for stride in array.strides):
        raise UsageError(f"{name} is not in the machine's byte order, or its strides are not whole elements")
    strides = [stride // array.itemsize for stride in array.strides]
    return Memory(array.ctypes.data, array.dtype.name, list(array.shape), strides, None, array.flags.writeable, array)


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = [
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}
_CPU, _CUDA, _PINNED = 1, 2, 3
_READ_ONLY, _IS_COPIED = 1, 2


def _export(value: Any) -> Any:
    # The producer orders its work before the stream that it is given, where 1 means the default one.
    device_type, device_id = value.__dlpack_device__()
    arguments = {"stream": current_stream(device_id) or 1} if device_type == _CUDA else {}
    try:
        return value.__dlpack__(max_version=(1, 0), **arguments)
    except TypeError:
        # Producers from before DLPack 1.0 do not know that argument, and have no flags.
        return value.__dlpack__(**arguments)


def _of_dlpack(name: str, value: Any) -> Memory:
    try:
        capsule = _export(value)
    except BufferError as error:
        raise UsageError(f"{name} cannot be shared through DLPack: {error}") from error
    # The capsule is never marked as consumed, so it frees the tensor when it goes.
    if _capsule_name(capsule) == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise UsageError(f"{name} is shared through DLPack {managed.major}, and mapc knows only version 1")
        tensor, flags = managed.dl_tensor, managed.flags
    else:
        tensor, flags = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if tensor.device_type not in (_CPU, _CUDA, _PINNED) or tensor.code not in _DLPACK_TYPES or tensor.lanes != 1:
        raise UsageError(f"{name} has a DLPack device or dtype that mapc does not know")
    shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
    strides = [tensor.strides[axis] if tensor.strides else math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim)]
    gpu = tensor.device_id if tensor.device_type == _CUDA else None
    return Memory(
        tensor.data + tensor.byte_offset,
        _DLPACK_TYPES[tensor.code].format(tensor.bits),
        shape,
        strides,
        gpu,
        # What is written into a copy would never reach the caller's tensor.
        not flags & (_READ_ONLY | _IS_COPIED),
        (value, capsule),
    )


def bytes_of(tensor: Any) -> bytes:
    """Of a contiguous torch tensor on the CPU."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def current_stream(gpu: int) -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(gpu).cuda_stream) if torch and torch.cuda.is_initialized() else 0


def release_cache() -> None:
    """The native module calls this when the GPU is full. torch frees its cache only if its own allocation fails."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def empty_like(example: Any, shape: list[int], dtype: str) -> Any:
    """A torch tensor on the example's device, or else a NumPy array."""
    if is_torch(example):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=example.device)
    import numpy

    try:
        return numpy.empty(shape, dtype)
    except TypeError as error:
        raise UsageError(f"NumPy has no {dtype}: import ml_dtypes, or pass `out`") from error
