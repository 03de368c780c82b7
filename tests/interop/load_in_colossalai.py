"""load_in_colossalai.py CHECKPOINT REFERENCE TP PP: each rank's file goes into the model that Shardformer has cut."""

import sys
from pathlib import Path

import colossalai
import on_cpu
import torch
import torch.distributed as dist
import transformers
from colossalai.booster import Booster
from colossalai.booster.plugin import HybridParallelPlugin

folder, (tokens, check), (tp, pp) = Path(sys.argv[1]), on_cpu.reference(sys.argv[2]), map(int, sys.argv[3:])


def run():
    colossalai.launch_from_torch(verbose=False)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    plugin = HybridParallelPlugin(
        tp, pp, precision="fp32", num_microbatches=1 if pp > 1 else None, overlap_p2p=False, parallel_output=False
    )
    model = Booster(plugin=plugin).boost(model)[0].eval()
    saved, parameters = (
        torch.load(folder / f"rank_{dist.get_rank()}.pt", weights_only=True),
        dict(model.unwrap().named_parameters()),
    )
    assert {name: tensor.shape for name, tensor in saved.items()} == {
        name: tensor.shape for name, tensor in parameters.items()
    }
    for name, parameter in parameters.items():
        parameter.data.copy_(saved[name])
    torch.set_grad_enabled(False)
    stage, carried = dist.get_rank() // tp, [{}]
    if stage > 0:
        dist.recv_object_list(carried, dist.get_rank() - tp)
    # GPT-2's pipeline needs labels, and leaves its logits split whatever `parallel_output` says.
    labels = {"labels": tokens} if config.model_type == "gpt2" and pp > 1 else {}
    out = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **labels, **carried[0])
    if stage == pp - 1 and out["logits"].shape[-1] < config.vocab_size:
        pieces = [None] * tp
        dist.all_gather_object(pieces, out["logits"], group=plugin.tp_group)
        out["logits"] = torch.cat(pieces, -1)
    check(out["logits"]) if stage == pp - 1 else dist.send_object_list([dict(out)], dist.get_rank() + tp)


on_cpu.colossalai()
on_cpu.fork_ranks(tp * pp, run)
