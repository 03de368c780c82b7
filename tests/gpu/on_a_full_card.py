"""on_a_full_card.py "first use"|later FOLDER: saves while torch's cache holds all of the GPU's free memory."""

import ctypes
import sys

import mapc
import torch
from machine import IS_STAND_IN, assert_equal, blank_like, to_device
from safetensors.torch import load_file

when, folder = sys.argv[1:]
releases, empty_cache = [], torch.cuda.empty_cache


def fill_cache():
    held = []
    for size in (1 << power for power in range(37, 18, -1)):
        try:
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            pass


def release():
    releases.append(True)
    if IS_STAND_IN:
        ctypes.CDLL("libcuda.so.1").fake_cuda_set_full(False)
    empty_cache()


plan, state = mapc.compile("hf"), {f"w{index}": torch.randn(256, 4096) for index in range(4)}
live = to_device(state)
if when == "later":
    small = {"w": torch.ones(4)}
    plan.apply(small, out=blank_like(small))

if IS_STAND_IN:
    ctypes.CDLL("libcuda.so.1").fake_cuda_set_full(True)
else:
    fill_cache()
torch.cuda.empty_cache = release
plan.save(live, folder)
plan.finish(folder, timeout=5)
assert releases, "the card was not full, so this showed nothing"
assert_equal(load_file(f"{folder}/model.safetensors"), state)
