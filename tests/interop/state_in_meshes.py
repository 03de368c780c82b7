"""state_in_meshes.py FOLDER: four processes save their loader's position, and load it in each arrangement."""

import sys
import warnings

import mapc
import on_cpu
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

PLAN = mapc.compile("hf")


def model_in(dp, tp):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"]) if dp > 1 else model


def run_rank():
    dist.init_process_group("gloo")
    models = {tp: model_in(4 // tp, tp) for tp in (1, 2, 4)}
    for saved_tp in (1, 2):
        folder = f"{sys.argv[1]}/{saved_tp}"
        PLAN.save(models[saved_tp], folder, state={"loader": dist.get_rank() // saved_tp, "step": 7}, sync=False)
        dist.barrier()
        for tp, model in models.items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                PLAN.load(model, folder, state=(state := {"loader": None, "step": 0}))
            assert state == {"loader": dist.get_rank() // tp if tp == saved_tp else None, "step": 7}, (saved_tp, tp)
            assert any("loader is not restored" in str(each.message) for each in caught) == (tp != saved_tp)


on_cpu.fork_ranks(4, run_rank)
