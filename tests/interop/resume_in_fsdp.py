"""Under torchrun: resume_in_fsdp.py DCP EXPECTED loads weights and Adam's state as an FSDP trainer does."""

import sys

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

checkpoint, expected = sys.argv[1:]
torch.distributed.init_process_group("gloo")
model = fully_shard(
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(checkpoint), dtype=torch.float32
    )
)
# The groups of the run that was saved: weight decay for matrices alone.
optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (2, 1)])
state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
dcp.load(state, checkpoint_id=checkpoint)
set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

weights, moments = load_file(f"{expected}/model.safetensors"), load_file(f"{expected}/optimizer.safetensors")
for name, parameter in model.named_parameters():
    own = optimizer.state[parameter]
    assert torch.equal(parameter.full_tensor(), weights[name]) and own["step"] == 1, name
    assert all(
        torch.equal(own[moment].full_tensor(), moments[f"{name}.{moment}"]) for moment in ("exp_avg", "exp_avg_sq")
    ), name
assert optimizer.param_groups[1]["weight_decay"] == 0

tokens = torch.arange(16).view(2, 8)
model(tokens, labels=tokens).loss.backward()
optimizer.step()
assert all(own["step"] == 2 for own in optimizer.state.values())
torch.distributed.destroy_process_group()
