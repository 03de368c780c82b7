"""Under torchrun: how long a save stalls an FSDP-style trainer, and what memory it adds, beside torch's own ways."""

import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import mapc
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """The slowest rank's seconds, and the most MiB that any rank's peak rose."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")
    dist.barrier()
    before, began = status_mib("VmRSS"), time.perf_counter()
    pending = work()
    worst = torch.tensor([time.perf_counter() - began, status_mib("VmHWM") - before])
    if hasattr(pending, "result"):
        pending.result()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst[0].item(), worst[1].item()


def main(source: Path, out: Path, runs: int) -> None:
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    whole = load_file(source / "model.safetensors")
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).clone() for name, tensor in whole.items()
    }
    del whole
    plan = mapc.compile("hf.llama", source)

    def gather_then_save() -> None:
        gathered = {name: tensor.full_tensor() for name, tensor in state.items()}
        if dist.get_rank() == 0:
            out.mkdir()
            save_file(gathered, out / "model.safetensors")
            with open(out / "model.safetensors") as file:
                os.fsync(file)

    ways = {
        "mapc load": lambda: plan.load(state, source),
        "gather, then save": gather_then_save,
        "dcp.save": lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(out, sync_files=True)),
        "mapc save_async": lambda: plan.save_async(state, out),
        "mapc save": lambda: plan.save(state, out),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for name, work in list(ways.items()) * runs:
        if dist.get_rank() == 0:
            shutil.rmtree(out, ignore_errors=True)
        dist.barrier()
        results[name].append(measure(work))
    plan.finish(out)
    if dist.get_rank() == 0:
        summary = {
            name: [statistics.median_low(run[0] for run in each), max(run[1] for run in each)]
            for name, each in results.items()
        }
        print(json.dumps(summary))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
