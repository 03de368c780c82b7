"""The GPU runtime on the stand-in driver. `scripts/test` also puts the corpus and the property tests through it."""

import ctypes.util
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import MAPC, ROOT, answer, assert_same, refused, run, source

FAKE = ROOT / "scripts/with-fake-cuda"
GPU_CHECK = ROOT / "scripts/gpu-check"
KERNEL = ROOT / "src/runtime/cuda/kernel.cu"


def convert(out, *options, **kwargs):
    return run(FAKE, MAPC, "convert", source("collie-llama-tp2"), "--to", "hf", "-o", out, *options, **kwargs)


@pytest.mark.parametrize(
    ("setting", "device", "mentions"),
    [
        ({"FAKE_CUDA_VERSION": 11020}, "cuda", "too old"),
        ({"FAKE_CUDA_DEVICES": 0}, "cuda", "no device"),
        ({"FAKE_CUDA_DEVICES": 2}, "cuda:2", "no device cuda:2"),
        ({"FAKE_CUDA_STATUS": 34}, "cuda", "stub"),
        ({"FAKE_CUDA_STATUS": 46}, "cuda", "CUDA_ERROR_DEVICE_UNAVAILABLE (46)"),
        ({"FAKE_CUDA_STATUS": 12345}, "cuda", "an unknown error (12345)"),
        ({"FAKE_CUDA_MEMORY": 1000}, "cuda", "out of memory"),
    ],
)
def test_bad_conditions_are_named_and_leave_nothing(tmp_path, out, setting, device, mentions):
    assert mentions in convert(out, "--device", device, env=setting, status=2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_without_a_driver_there_is_no_falling_back(out):
    refused(
        "convert", source("collie-llama-tp2"), "--to", "hf", "--device", "cuda", "-o", out, mentions="no NVIDIA driver"
    )


def test_the_toolkits_stub_does_not_hide_the_driver(tmp_path, out):
    (tmp_path / "stub.c").write_text("int cuDriverGetVersion(int* version) { return 34; }")
    run("gcc", "-shared", tmp_path / "stub.c", "-o", tmp_path / "libcuda.so")
    convert(out, "--device", "cuda", env={"LD_LIBRARY_PATH": tmp_path})
    assert_same(out, answer("collie-llama-tp2"))


def test_device_buffers_stay_within_the_budget(tmp_path, out):
    save_file(state := {"w": torch.randn(2048, 1024)}, tmp_path / "model.safetensors")
    command = [FAKE, MAPC, "convert", tmp_path / "model.safetensors", "--to", "hf", "--device", "cuda", "-o", out]
    small_card = {"FAKE_CUDA_MEMORY": 600_000}
    assert "out of memory" in run(*command, env=small_card, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    run(*command, "--memory", "1MiB", "--threads", "3", env=small_card)
    assert_same(out, state)


def test_a_small_job_takes_small_buffers(out):
    convert(out, "--device", "cuda", "--threads", "3", env={"FAKE_CUDA_MEMORY": 600_000})
    assert_same(out, answer("collie-llama-tp2"))


@pytest.mark.parametrize(
    ("right", "wrong", "mentions"),
    [
        ("at.to += index * entry.axis[k].to;", "at.to += index * entry.axis[k].from;", "fake CUDA: "),
        ("(bits + 0x7fff + (bits >> 16 & 1)) >> 16", "bits >> 16", "failed its self-test"),
        ("entry.result_size, bits);\n  __syncthreads();", "entry.result_size, bits);", "a race in shared memory"),
        (
            "  bool differs = false;",
            "  bool differs = false;\n  if (threadIdx.x) __syncthreads();",
            "only some threads reach",
        ),
    ],
)
def test_a_fault_planted_in_the_kernel_is_caught(tmp_path, out, right, wrong, mentions):
    assert KERNEL.read_text().count(right) == 1
    (tmp_path / "kernel.cu").write_text(KERNEL.read_text().replace(right, wrong))
    run(sys.executable, ROOT / "scripts/build-ptx", tmp_path / "kernel.cu")
    done = convert(out, "--device", "cuda", env={"KERNEL_PTX": tmp_path / "kernel.ptx"}, status=None)
    assert done.returncode != 0 and mentions in done.stderr, done.stderr
    assert not out.exists()


def test_a_missing_wait_is_caught(out):
    assert convert(out, "--device", "cuda", env={"FAKE_CUDA_WAITS": 0}, status=None).returncode != 0
    assert not out.exists()


def test_gpu_check_runs_to_its_end(tmp_path):
    bundle = {"GPU_CHECK_BUNDLE": tmp_path / "bundle.zip"}
    run(sys.executable, GPU_CHECK, "--build", "dev", env=bundle)
    printed = run(FAKE, sys.executable, GPU_CHECK, env=bundle).stdout
    assert "gpu-check passed" in printed and printed.count("NOT RUN") == 2

    done = run(FAKE, sys.executable, GPU_CHECK, "corpus", "nccl", env=bundle | {"FAKE_CUDA_DEVICES": 0}, status=1)
    assert "corpus: FAILED" in done.stdout and "nccl: NOT RUN" in done.stdout and "properties" not in done.stdout
