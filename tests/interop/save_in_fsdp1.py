"""Under torchrun: save_in_fsdp1.py MODEL OUT saves FSDP1's sharded state dict, one file for each rank."""

import sys

import torch
import transformers
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

source, out = sys.argv[1:]
torch.distributed.init_process_group("gloo")
inner = transformers.AutoModelForCausalLM.from_pretrained(source)
inner.config.save_pretrained(out)
model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"))
with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
    state = model.state_dict()
assert all(isinstance(value, ShardedTensor) for value in state.values())
torch.save(state, f"{out}/rank_{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
