"""Under torchrun on 4 ranks: save_unusual_shards.py FOLDER saves one matrix in the ways that mapc refuses."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

folder, whole = Path(sys.argv[1]), torch.arange(64.0).view(8, 8)
torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2))
state = {"a.w": distribute_tensor(whole, mesh, [Shard(0), Shard(0)])}
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "pieces"), save_distributed=True))
dcp.save(state, checkpoint_id=folder / "uncoordinated", use_collectives=False)
as_safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "safetensors", serialization_format=as_safetensors))

(outer, inner), order = mesh.get_coordinate(), (ShardOrderEntry(0, (1, 0)),)
spec = DTensorSpec(mesh, (Shard(0), Shard(0)), state["a.w"]._spec.tensor_meta, shard_order=order)
reordered = DTensor(whole.chunk(4)[2 * inner + outer].clone(), spec, requires_grad=False)
assert torch.equal(reordered.full_tensor(), whole)
(folder / "reordered").mkdir(exist_ok=True)
torch.save({"a.w": reordered}, folder / f"reordered/rank_{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
