"""Lets the same checks and benchmarks run on a real GPU and on the stand-in driver."""

import ctypes
import os
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
CASE = ROOT / "tests/corpus/collie-llama-tp2"
IS_STAND_IN = "fake-cuda" in os.environ.get("LD_LIBRARY_PATH", "")
# Where torch itself computes.
PLACE = "cpu" if IS_STAND_IN else "cuda"

if IS_STAND_IN:
    sys.path.insert(0, str(ROOT / "tests/fake_cuda"))
    from device_tensor import DeviceTensor, call


def collie_shards():
    return [torch.load(path, weights_only=False)["module"] for path in sorted(CASE.glob("input/*/mp_rank_*"))]


def to_device(state):
    """A state dict as mapc should see it on the GPU."""
    if IS_STAND_IN:
        return {name: DeviceTensor(tensor) for name, tensor in state.items()}
    return {name: tensor.cuda() for name, tensor in state.items()}


def blank_like(state):
    """Room on the GPU, filled with a value that no result has throughout."""
    return to_device({name: torch.full(t.shape, 77, dtype=t.dtype, device=PLACE) for name, t in state.items()})


def used_outside_torch():
    """The bytes of the GPU's memory that are neither free nor in torch's allocator."""
    if IS_STAND_IN:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def assert_equal(got, wanted):
    assert wanted and sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        ours = got[name].cpu() if IS_STAND_IN else got[name].to(tensor.device)
        assert (ours.dtype, ours.shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours, tensor), name
