"""A copy of a torch tensor in the stand-in driver's memory, offered through DLPack as a CUDA tensor."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import torch

driver = ctypes.CDLL("libcuda.so.1")
capsule_pointer = ctypes.PYFUNCTYPE(c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CUDA = 2


def call(name, *arguments):
    context = c_void_p()
    driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    assert getattr(driver, name)(*arguments) == 0, name
    driver.cuCtxPopCurrent_v2(None)


class DeviceTensor:
    def __init__(self, tensor):
        self.like, self.size = tensor.contiguous(), c_size_t(tensor.numel() * tensor.element_size())
        self.device, self.host = c_void_p(), c_void_p()
        call("cuMemAlloc_v2", byref(self.device), self.size)
        call("cuMemHostAlloc", byref(self.host), self.size, 0)
        ctypes.memmove(self.host, self.like.data_ptr(), self.size.value)
        # It stays queued on the default stream until somebody waits for that.
        call("cuMemcpyHtoDAsync_v2", self.device, self.host, self.size, None)

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, stream=None):
        capsule = self.like.__dlpack__()
        described = capsule_pointer(capsule, b"dltensor")
        c_size_t.from_address(described).value = self.device.value
        ctypes.c_int32.from_address(described + 8).value = CUDA
        return capsule

    def cpu(self):
        call("cuMemcpyDtoHAsync_v2", self.host, self.device, self.size, None)
        call("cuStreamSynchronize", None)
        result = torch.empty_like(self.like)
        ctypes.memmove(result.data_ptr(), self.host, self.size.value)
        return result
