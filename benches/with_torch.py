"""The benchmark's inputs that torch makes, and the check of its outputs. None of it uses mapc."""

import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor


def weights(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def fp32(source: Path, out: Path) -> None:
    torch.save({name: tensor.float() for name, tensor in weights(source).items()}, out / "pytorch_model.bin")


def transposed(source: Path, out: Path) -> None:
    save_file({name: tensor.t().contiguous() for name, tensor in weights(source).items()}, out / "model.safetensors")


def zero3(source: Path, out: Path, ranks: int = 4) -> None:
    """DeepSpeed's stage 3 files, with master weights and both moments."""
    tensors, step = weights(source), out / "global_step1"
    step.mkdir()
    (out / "latest").write_text(step.name)
    model = dict(module={name: torch.empty(0) for name in tensors}, buffer_names=[], shared_params={}, global_steps=1)
    model |= dict(
        param_shapes=[OrderedDict((name, tensor.shape) for name, tensor in tensors.items())],
        dp_world_size=ranks,
        mp_world_size=1,
    )
    for rank in range(ranks):
        flat = torch.cat([tensor.flatten().chunk(ranks)[rank].float() for tensor in tensors.values()])
        adam = {
            "state": {0: dict(step=1, exp_avg=flat * 0.1, exp_avg_sq=flat * flat)},
            "param_groups": [{"params": [0]}],
        }
        state = dict(zero_stage=3, partition_count=ranks, fp32_flat_groups=[flat], optimizer_state_dict=adam)
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": state}, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def distributed(source: Path, out: Path) -> None:
    """Run under torchrun."""
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in weights(source).items()
    }
    dcp.save({"model": sharded}, checkpoint_id=out)
    dist.destroy_process_group()


def equal(ours: Path, theirs: Path) -> None:
    wanted, seen = weights(theirs), set()
    for path in ours.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                assert torch.equal(tensor, wanted[name].to(tensor.dtype)), name
                seen.add(name)
    assert seen == set(wanted)


def equal_ranks(ours: Path, theirs: Path) -> None:
    for path in theirs.rglob("*model_states.pt"):
        got, wanted = (
            torch.load(file, mmap=True, weights_only=False)["module"] for file in (next(ours.rglob(path.name)), path)
        )
        assert got.keys() == wanted.keys() and all(torch.equal(got[name], wanted[name]) for name in wanted), path


if __name__ == "__main__":
    function, source, out = globals()[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3])
    if not sys.argv[1].startswith("equal"):
        out.mkdir(exist_ok=True)
        shutil.copy(source / "config.json", out)
    function(source, out)
