"""torchtitan's optimizer loads `resumed`, which mapc made from `saved` by way of Hugging Face. See `jobs.py`."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from in_torchtitan import build, stepped_optimizer

for job in map(Path, sys.argv[1:]):
    model = build(transformers.AutoConfig.from_pretrained(job / "original"))
    optimizer = stepped_optimizer(model)
    state = model.state_dict() | {"optimizer": optimizer}
    dcp.load(state, checkpoint_id=job / "resumed", no_dist=True)
    model.load_state_dict({name: state[name] for name in model.state_dict()})
    for name, parameter in model.named_parameters():
        moments = optimizer.optimizers[0].state[parameter]
        assert torch.equal(moments["exp_avg"], parameter / 2), (job, name)
        assert torch.equal(moments["exp_avg_sq"], (parameter / 2) ** 2), (job, name)
