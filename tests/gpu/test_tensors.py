"""The Python package on CUDA tensors. The right answers are CoLLiE's own files. `scripts/gpu-check` runs these."""

import contextlib
import ctypes
import sys
from pathlib import Path
from subprocess import run

import mapc
import pytest
import torch
from machine import CASE, IS_STAND_IN, PLACE, assert_equal, blank_like, collie_shards, to_device, used_outside_torch
from safetensors.torch import load_file

needs_hardware = pytest.mark.skipif(IS_STAND_IN, reason="it needs a real GPU")

WHOLE = load_file(CASE / "expected/model.safetensors")
SHARDS = collie_shards()
PLAN = mapc.compile("collie.llama", CASE / "expected", tp=2)


def gather(shards, out, _, **options):
    PLAN.apply(shards, out=out, **options)
    return out


def gather_to_host(shards, *_, **options):
    return PLAN.apply(shards, out={name: torch.zeros_like(tensor) for name, tensor in WHOLE.items()}, **options)


def save(shards, _, folder, **options):
    for rank, shard in enumerate(shards):
        PLAN.save(shard, folder, rank={"tp": rank}, **options)
    PLAN.finish(folder, timeout=5)
    return load_file(folder / "model.safetensors")


def save_async(shards, _, folder, **options):
    for rank, shard in enumerate(shards):
        PLAN.save_async(shard, folder, rank={"tp": rank}, **options).result()
    PLAN.finish(folder, timeout=5)
    return load_file(folder / "model.safetensors")


def load(_, out, __, **options):
    mapc.compile("hf.llama", CASE / "expected").load(out, CASE / "input", **options)
    return out


every_call = pytest.mark.parametrize("call", [gather, gather_to_host, save, save_async, load])


def on_device():
    return [to_device(shard) for shard in SHARDS], blank_like(WHOLE)


def kept_bytes():
    """What mapc's buffers took on the GPU, until this freed them."""
    used = used_outside_torch()
    mapc.release_gpu_buffers()
    return used - used_outside_torch()


@contextlib.contextmanager
def busy_stream(cycles):
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)
        yield stream


@every_call
def test_results_equal_the_frameworks(call, tmp_path):
    assert_equal(call(*on_device(), tmp_path), WHOLE)


def test_host_tensors_are_gathered_onto_the_device():
    assert_equal(PLAN.apply(SHARDS, out=blank_like(WHOLE)), WHOLE)


def test_replicas_that_differ_are_refused():
    name = next(name for name in SHARDS[1] if "norm" in name)
    drifted = SHARDS[1] | {name: SHARDS[1][name].flip(0)}
    with pytest.raises(mapc.CheckpointError, match="should be copies, but differ"):
        PLAN.apply([to_device(SHARDS[0]), to_device(drifted)], out=blank_like(WHOLE))


@needs_hardware
@every_call
def test_a_call_follows_the_work_on_the_callers_stream(call, tmp_path):
    # A first call allocates, which may wait for the device and hide a missing wait.
    right, out = on_device()
    call(right, out, tmp_path / "first")
    late = [blank_like(shard) for shard in SHARDS]
    with busy_stream(5 * 10**8):
        for tensor in out.values():
            tensor.zero_()
        for late_shard, shard in zip(late, right, strict=True):
            for name, tensor in shard.items():
                late_shard[name].copy_(tensor)
        result = call(late, out, tmp_path / "second")
    torch.cuda.synchronize()
    assert_equal(result, WHOLE)


@needs_hardware
@every_call
def test_a_later_call_does_not_wait_for_other_streams(call, tmp_path):
    tensors = on_device()
    # With several lanes, one might get its first tile only in the later call.
    call(*tensors, tmp_path / "first", threads=1)
    with busy_stream(2 * 10**9) as other:
        pass
    call(*tensors, tmp_path / "later", threads=1)
    assert not other.query()


@pytest.mark.skipif(not IS_STAND_IN, reason="only the stand-in counts allocations")
def test_a_later_call_allocates_nothing(tmp_path):
    allocations, shard = ctypes.CDLL("libcuda.so.1").fake_cuda_allocations, to_device(SHARDS[0])
    counts = []
    for step in range(3):
        PLAN.load(shard, CASE / "expected", rank={"tp": 0}, threads=1)
        PLAN.save(shard, tmp_path / str(step), rank={"tp": 0}, threads=1)
        counts.append(allocations())
    assert counts[0] == counts[2] > 0


@pytest.mark.parametrize("how", ["released", "a lower limit"])
def test_kept_buffers_can_be_given_back(how):
    plan, state = mapc.compile("hf"), {"w": torch.randn(2048, 1024)}
    # Without a cast, it would be uploaded straight to its place.
    live = blank_like({"w": state["w"].bfloat16()})
    plan.apply(state, out=live, threads=1)
    before = used_outside_torch()
    if how == "released":
        mapc.release_gpu_buffers()
    else:
        PLAN.load(blank_like(SHARDS[0]), CASE / "expected", rank={"tp": 0}, memory="1MiB", threads=1)
    assert before - used_outside_torch() >= 1 << 20
    assert_equal(plan.apply(state, out=blank_like(state)), state)


@pytest.mark.parametrize("when", ["first use", "later"])
def test_a_card_that_torchs_cache_has_filled(when, tmp_path):
    run([sys.executable, Path(__file__).with_name("on_a_full_card.py"), when, tmp_path], check=True)


def test_a_reshard_within_one_process(group_of_one):
    whole, target = mapc.compile("hf.llama", CASE / "expected"), blank_like(SHARDS[0])
    mapc.Reshard(whole, PLAN, source=to_device(WHOLE), target=target, target_rank={"tp": 0}).run()
    assert_equal(target, SHARDS[0])


@pytest.mark.parametrize("side", [70, 80] if IS_STAND_IN else [70_000, 70_001])
def test_a_transpose_of_more_than_4_gib(side):
    large = {"w": torch.randint(256, (side, side), dtype=torch.uint8, device=PLACE)}
    turned = mapc.compile("a -> b: transpose").apply(to_device(large), out=blank_like(large))
    assert_equal(turned, {"w": large["w"].t()})


def test_overflow_is_looked_for_where_the_tensor_is():
    plan, state = mapc.compile("hf"), {"w": torch.randn(2048, 1024).bfloat16()}
    wanted = {"w": state["w"].half()}
    mapc.release_gpu_buffers()
    assert_equal(plan.apply(to_device(state), out=blank_like(wanted), dtype="float16", threads=1), wanted)
    # The driver rounds the table up to 2 MiB, and a tile would take as much again.
    assert kept_bytes() <= 2 << 20

    state["w"][2047, 1021] = 1e5
    with pytest.raises(mapc.UsageError, match="w would overflow"):
        plan.apply(to_device(state), out=blank_like(wanted), dtype="float16")


def dequantised(codes, scales, block):
    scheme = {"quant_method": "fp8", "weight_block_size": block}
    plan = mapc.compile("hf", {"quantization_config": scheme, "dtype": "bfloat16"})
    stored = to_device({"w.weight": codes.view(torch.float8_e4m3fn), "w.weight_scale_inv": scales})
    return plan.apply(stored, out=blank_like({"w.weight": codes.bfloat16()}), dequantize=True)


# Only whole patches of 8 by 8 take the wide kernel.
@pytest.mark.parametrize(("shape", "block"), [((2056, 1048), [128, 32]), ((2051, 1043), [128, 20])])
def test_every_fp8_code_is_dequantised_in_place_as_torch_does_it(shape, block):
    torch.manual_seed(0)
    codes = torch.randint(256, shape, dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    scales = torch.randn([-(-size // side) for size, side in zip(shape, block, strict=True)])
    scales *= torch.randint(-140, 100, scales.shape).float().exp2()
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    wanted = (codes.view(torch.float8_e4m3fn).float() * spread).bfloat16()
    mapc.release_gpu_buffers()
    got = dequantised(codes, scales, block)
    assert_equal(got, {"w.weight": wanted})
    assert kept_bytes() <= 2 << 20 < wanted.nbytes


@pytest.mark.parametrize(("code", "scale"), [(0xFF, 1.0), (0x7E, 1e36), (0, float("inf"))])
def test_a_weight_that_is_not_finite_is_refused(code, scale):
    codes = torch.zeros(16, 16, dtype=torch.uint8)
    codes[13, 6] = code
    with pytest.raises(mapc.CheckpointError, match="not finite"):
        dequantised(codes, torch.full((2, 2), scale), [8, 8])


def test_an_optimizer_resumes_where_torch_computes(tmp_path):
    (model, optimizer), (other, fresh) = (
        (layer, torch.optim.AdamW(layer.parameters(), fused=True))
        for layer in (torch.nn.Linear(33, 65, device=PLACE), torch.nn.Linear(33, 65, device=PLACE))
    )
    model(torch.randn(4, 33, device=PLACE)).sum().backward()
    optimizer.step()
    mapc.compile("hf").save(model, tmp_path, optimizer=optimizer)
    mapc.compile("hf").load(other, tmp_path, optimizer=fresh)
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
