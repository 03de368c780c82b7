"""Times the GPU runtime against torch and the bus, checks every result, and judges the targets.

`scripts/gpu-check` runs it. On the stand-in driver the jobs are small, and instructions are counted in place of time.
"""

import argparse
import ctypes
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import gpu_jobs
import mapc
import torch
from gpu_jobs import Job
from machine import IS_STAND_IN, PLACE, assert_equal, blank_like, to_device, used_outside_torch
from safetensors.torch import load_file, save_file

RUNS = 5
SHARE_OF_MEMCPY = 0.85
SHARE_OF_BUS = 0.8
# Where torch needs no memory at all, mapc still needs room for its tables, which the driver rounds up.
TABLE_BYTES = 4 << 20

Work = Callable[[], object]


@dataclass
class Row:
    cells: list[str]
    misses: list[str]


def wall_seconds(work: Work, prepare: Work = lambda: None) -> float:
    runs = []
    for _ in range(1 + RUNS):
        prepare()
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        runs.append(time.perf_counter() - began)
    return statistics.median(runs[1:])


def busy_seconds(work: Work) -> float:
    """The time in which the GPU ran kernels and copies, whoever launched them."""
    runs = []
    for _ in range(3 * RUNS):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
            torch.cuda.synchronize()
        on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
        # A trace with nothing but the upload of mapc's table has missed the kernel.
        if any("HtoD" not in event.name for event in on_gpu):
            runs.append(sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6)
        if len(runs) == RUNS:
            return statistics.median(runs)
    sys.exit("torch's profiler sees no work on the GPU, so nothing can be timed")


def memcpy_seconds(traffic: int) -> float:
    """What cudaMemcpy takes to read and write that many bytes in all."""
    pair = torch.randint(256, (2, 1 << 31), dtype=torch.uint8, device="cuda")
    return busy_seconds(lambda: pair[0].copy_(pair[1])) * traffic / pair.numel()


def extra_bytes(work: Work) -> int:
    """The GPU's memory that `work` takes beyond its results: torch's temporaries, and the buffers that mapc keeps."""
    mapc.release_gpu_buffers()
    torch.cuda.reset_peak_memory_stats()
    before = used_outside_torch()
    results = work()
    temporaries = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return int(temporaries + used_outside_torch() - before)


def size_of(*states: dict[str, Any]) -> int:
    return sum(tensor.nbytes for state in states for tensor in state.values())


def check(job: Job) -> int:
    """Compares mapc's result with torch's, and returns its size."""
    wanted = job.in_torch()
    inputs, blank = [to_device(state) for state in job.inputs], [blank_like(state) for state in wanted]
    out = job.plan.apply(inputs, out=blank, **job.options)
    for got, state in zip(out, wanted, strict=True):
        assert_equal(got, state)
    return size_of(*wanted)


def count_instructions(job: Job) -> Row:
    executed = ctypes.CDLL("libcuda.so.1").fake_cuda_instructions
    executed.restype = ctypes.c_uint64
    before = executed()
    written = check(job)
    return Row([job.title, f"{(executed() - before) * 16 / written:.0f}"], [])


def time_job(job: Job) -> Row:
    traffic = size_of(*job.inputs) + check(job)

    def in_mapc() -> object:
        return job.plan.apply(job.inputs, **job.options)

    ours, theirs, memcpy = busy_seconds(in_mapc), busy_seconds(job.in_torch), memcpy_seconds(traffic)
    our_call, their_call = wall_seconds(in_mapc), wall_seconds(job.in_torch)
    our_memory, their_memory = extra_bytes(in_mapc), extra_bytes(job.in_torch)
    misses = []
    if job.must_match_memcpy and memcpy / ours < SHARE_OF_MEMCPY:
        misses.append(f"{memcpy / ours:.0%} of cudaMemcpy's bandwidth, against {SHARE_OF_MEMCPY:.0%}")
    if job.must_match_memcpy and ours > theirs:
        misses.append("the GPU is busy for longer than with torch")
    if job.must_match_memcpy and our_memory > max(their_memory, TABLE_BYTES):
        misses.append("it takes more memory than torch")
    cells = [
        job.title,
        f"{traffic / 1e9:.1f}",
        f"{memcpy / ours:.0%}",
        f"{ours * 1e3:.2f} / {theirs * 1e3:.2f}",
        f"{our_call * 1e3:.1f} / {their_call * 1e3:.1f}",
        f"{our_memory / 2**20:.0f} / {their_memory / 2**20:.0f}",
    ]
    return Row(cells, misses)


def on_device() -> Iterator[Row]:
    # The first call loads the kernels and tests them.
    small = {"w": torch.ones(4)}
    mapc.compile("hf").apply(small, out=blank_like(small))
    if IS_STAND_IN:
        yield Row(["Job", "PTX instructions for 16 bytes written"], [])
    else:
        titles = ["GB moved", "Of `cudaMemcpy`", "GPU busy, ms", "Whole call, ms", "Extra MiB"]
        yield Row(["Job (mapc / torch)", *titles], [])
    for make in gpu_jobs.ALL:
        yield count_instructions(make()) if IS_STAND_IN else time_job(make())


def transfers() -> Iterator[Row]:
    yield Row(["Job", "GB", "GB/s", "Of a pinned transfer", "Peer", "Times the peer's speed"], [])
    state, plan = gpu_jobs.llama(layers=2 if IS_STAND_IN else 8), mapc.compile("hf")
    live, size = blank_like(state), size_of(state)
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.safetensors"
        save_file(state, file)
        plan.load(live, file)
        assert_equal(live, state)
        plan.save(live, f"{folder}/checked", sync=False)
        plan.finish(f"{folder}/checked", max_shard_size=2 * size, sync=False)
        assert_equal(load_file(f"{folder}/checked/model.safetensors"), state)
        if IS_STAND_IN:
            yield Row(["load and save", "equal"], [])
            return

        pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
        there = pinned.to(PLACE)
        upload = wall_seconds(lambda: there.copy_(pinned, non_blocking=True)) * size / pinned.nbytes
        download = wall_seconds(lambda: pinned.copy_(there, non_blocking=True)) * size / pinned.nbytes

        def row(title: str, ours: float, bus: float, peer: str, theirs: float) -> Row:
            figures = [f"{size / 1e9:.1f}", f"{size / ours / 1e9:.1f}", f"{bus / ours:.0%}"]
            return Row([title, *figures, peer, f"{theirs / ours:.1f}"], [])

        ours, theirs = wall_seconds(lambda: plan.load(live, file)), wall_seconds(lambda: load_file(file, device=PLACE))
        loading = row("`load` from a cached file", ours, upload, "safetensors' `load_file`", theirs)
        if upload / ours < SHARE_OF_BUS:
            loading.misses.append(f"{upload / ours:.0%} of a pinned transfer, against {SHARE_OF_BUS:.0%}")
        yield loading

        host = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in state.items()}
        ours = wall_seconds(lambda: plan.apply(live, out=host))
        assert_equal(host, state)
        theirs = wall_seconds(lambda: [host[name].copy_(tensor) for name, tensor in state.items()])
        yield row("`apply` into host memory", ours, download, "torch's `copy_`", theirs)

        saves, pending = tempfile.TemporaryDirectory(dir=folder), list[Future[None]]()

        def clear() -> None:
            nonlocal saves
            while pending:
                pending.pop().result()
            saves.cleanup()
            saves = tempfile.TemporaryDirectory(dir=folder)

        ours = wall_seconds(lambda: pending.append(plan.save_async(live, saves.name, sync=False)), clear)
        clear()
        theirs = wall_seconds(lambda: {name: tensor.cpu() for name, tensor in state.items()})
        yield row("`save_async`, until it returns", ours, download, "torch's `cpu()`", theirs)

        ours = wall_seconds(lambda: plan.save(live, saves.name, sync=False), clear)
        theirs = wall_seconds(lambda: save_file(state, f"{saves.name}/model.safetensors"), clear)
        saves.cleanup()
        yield row("`save` without flushing", ours, download, "safetensors' `save_file`", theirs)


def main() -> None:
    groups = {"kernels": on_device, "transfers": transfers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=groups)
    # These maps have no layouts, and say so at each call.
    warnings.simplefilter("ignore", mapc.MapcWarning)
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    misses = []
    for row in groups[parser.parse_args().group]():
        print(f"| {' | '.join(row.cells)} |", flush=True)
        misses += [f"MISSED: {row.cells[0]}: {miss}" for miss in row.misses]
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
