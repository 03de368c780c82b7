"""run_example.py FRAMEWORK SOURCE OUT ...: runs that example, and puts the framework's own gather in OUT.gathered."""

import os
import runpy
import sys
from pathlib import Path

import on_cpu
import torch
import torch.distributed as dist
from safetensors.torch import save_file

framework = sys.argv.pop(1)
getattr(on_cpu, framework)()
if "gemini" in sys.argv:
    import gemini_on_cpu  # noqa: F401
example = runpy.run_path(str(Path(__file__).parents[2] / f"examples/trainers/with_{framework}.py"), run_name="__main__")
model, out = example["model"], Path(example["out"])


def fsdp2():
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def deepspeed():
    return example["engine"]._zero3_consolidated_16bit_state_dict()


def collie():
    example["trainer"].save_model(f"{out}.own")
    dist.barrier()
    files = Path(f"{out}.own").glob("*.bin")
    return {name: tensor for file in files for name, tensor in torch.load(file).items() if "inv_freq" not in name}


def colossalai():
    example["booster"].save_model(model, f"{out}.own.bin")
    dist.barrier()
    return torch.load(f"{out}.own.bin")


def megatron():
    """Megatron-Core has no gather to Hugging Face's names. mbridge does that on top of it."""
    from mbridge import AutoBridge

    bridge = AutoBridge.from_config(example["hf"], dtype=torch.float32)
    bridge.make_vocab_size_divisible_by, bridge.vocab_size, bridge.padded_vocab_size = (
        256,
        example["hf"].vocab_size,
        example["padded_vocab"],
    )
    fused = {
        "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
        "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    }
    named = dict(model.named_parameters())
    for local, engine in fused.items():
        named = {name.replace(local, engine): parameter for name, parameter in named.items()}
    model.named_parameters, model.state_dict = named.items, named.copy
    return dict(bridge.export_weights([model]))


gathered = globals()[framework]()
if dist.get_rank() == 0:
    save_file({name: tensor.detach().clone().contiguous() for name, tensor in gathered.items()}, f"{out}.gathered")
dist.barrier()
# gloo's threads can abort the process while the interpreter shuts down.
sys.stdout.flush()
os._exit(0)
