"""Under torchrun on 4 ranks: reshard_live.py CORPUS [cuda].

The right answers are the frameworks' own files of one model.
"""

import os
import pickle
import socket
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import mapc
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor


class WithoutMegatron(pickle.Unpickler):
    """Megatron's arguments hold its enums, and a GPU's machine need not have the package."""

    def find_class(self, module, name):
        return str if module.startswith("megatron") else super().find_class(module, name)


device = sys.argv[2] if len(sys.argv) > 2 else "cpu"
if device == "cuda":
    # NCCL refuses two ranks of one host on one GPU. As hosts of their own, they talk through sockets on loopback.
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=120))
corpus, me = Path(sys.argv[1]), dist.get_rank()
model = corpus / "collie-llama-tp2/expected"
collie_files = sorted(corpus.glob("collie-llama-tp2/input/*/mp_rank_*"))
wanted = torch.load(collie_files[me % 2], device, weights_only=False)["module"]
collie, step = mapc.compile("collie.llama", model, tp=2), {"tp": me % 2}

# From Megatron's four ranks to CoLLiE's two, on the last two processes alone.
megatron_file = corpus / f"megatron-llama-tp4-kv2/input/iter_0000001/mp_rank_0{me}/model_optim_rng.pt"
unpickling = SimpleNamespace(__name__="pickle", Unpickler=WithoutMegatron)
source = torch.load(megatron_file, device, unpickling, weights_only=False)["model"]
megatron = mapc.compile("megatron.llama", model, tp=4, set={"transformer_impl": "local"})
target = (
    {name: torch.zeros_like(tensor) for name, tensor in wanted.items() if "inv_freq" not in name} if me >= 2 else None
)
reshard = mapc.Reshard(
    megatron, collie, source=source, source_rank={"tp": me}, target=target, target_rank=step, memory="8KiB", timeout=60
)
for factor in (1, 2):
    reshard.run()
    assert all(torch.equal(tensor, factor * wanted[name]) for name, tensor in (target or {}).items())
    for tensor in filter(torch.is_tensor, source.values()):
        tensor *= 2
own_bytes = sum(2 * tensor.numel() for tensor in (target or {}).values())
assert own_bytes / 3 <= reshard.bytes_received <= own_bytes
assert all(sum(size for _, size in sent + received) <= 8192 for sent, received in reshard._native.rounds())

# From FSDP's shards to CoLLiE, with a cast, and in several batches as a large group would need.
mapc._peers._PEERS_IN_A_BATCH = 1
mesh = dist.init_device_mesh(device, (4,))
sharded = {
    name: distribute_tensor(tensor.float(), mesh, [Shard(0)])
    for name, tensor in load_file(model / "model.safetensors").items()
}
target = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
reshard = mapc.Reshard(
    mapc.compile("hf.llama", model), collie, source=sharded, target=target, target_rank=step, timeout=60
)
reshard.run()
assert all(torch.equal(target[name], tensor) for name, tensor in wanted.items())

# Whole tensors, in a group of its own such as an engine would join.
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    dist.broadcast_object_list(port := [probe.getsockname()[1]])
dist.barrier()
group = mapc.connect(f"127.0.0.1:{port[0]}", me, 4, backend=dist.get_backend(), timeout=60)
buckets = mapc.Buckets(mapc.compile("hf.llama", model), sharded, group=group, dtype="bfloat16", memory="64KiB")
whole = {name: tensor.cpu() for bucket in buckets for name, tensor in bucket}
torch.testing.assert_close(whole, load_file(model / "model.safetensors"), rtol=0, atol=0)
group.shutdown()

reshard._peers.timeout = 0.5
if me != 2:
    with pytest.raises(mapc.RankTimeoutError, match="rank 2 did not join"):
        dist.barrier()
        reshard.run()
else:
    dist.barrier()
dist.barrier()
print("resharded", flush=True)
dist.destroy_process_group()
