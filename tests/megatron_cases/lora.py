"""lora.py OUT VARIANT...: Megatron-Bridge adapts a tiny random model, and saves the adapter as its trainer does.

Each variant leaves, in OUT/VARIANT:

    base/                the Hugging Face model, in float32 so that a merge loses nothing
    run/                 the trainer's checkpoint: the adapter alone, in bfloat16, and run_config.yaml
    export/              Megatron-Bridge's own export of the adapter for PEFT
    logits.safetensors   tokens, and the adapted Megatron model's logits for them in float32
    live/, or live.txt   the merge that mapc's buckets give of the live model, or their refusal

Run it as `cases.py` is run. It starts its own ranks.
"""

import contextlib
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mapc
import torch
import torch.distributed as dist
import transformers
from models import bridge, bridge_model
from options import FAMILIES, LENGTH, Options, config_of, family_of
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from without_gpu import import_megatron, linear, normed, on_ranks

# Two equal stages, and a vocabulary that needs no padding.
SIZES = dict(num_hidden_layers=4, vocab_size=96)


@dataclass
class Variant:
    family: str
    degrees: dict[str, int] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    canonical: bool = False


VARIANTS = {
    "llama-tp2": Variant("llama", dict(tp=2)),
    "llama-pp2": Variant("llama", dict(pp=2)),
    "llama-canonical": Variant("llama", canonical=True),
    "llama-canonical-tp2": Variant("llama", dict(tp=2), canonical=True),
    "qwen3moe": Variant("qwen3_moe"),
    "qwen3moe-ep2": Variant("qwen3_moe", dict(ep=2)),
    "qwen3moe-ep2-unshared": Variant("qwen3_moe", dict(ep=2), dict(share_expert_adapters=False)),
    "qwen3moe-tp2-ep2-etp1": Variant("qwen3_moe", dict(tp=2, ep=2, etp=1)),
    "qwen3moe-etp2": Variant("qwen3_moe", dict(tp=2, etp=2)),
    "qwen3moe-normalized": Variant("qwen3_moe", settings=dict(normalize_moe_lora=True)),
}


def norm_and_linear(self: Any, x: Tensor, **_: Any) -> Any:
    """An adapter asks Transformer Engine's fused layer for the norm's output, which is the adapter's input."""
    out = linear(self, x)
    if not self.return_layernorm_output:
        return out
    assert not self.sequence_parallel
    outputs = out if self.return_bias else (out,)
    return *outputs, normed(x, self.layer_norm_weight, self.layer_norm_bias, self)


def adapted_model(o: Options, dtype: torch.dtype) -> tuple[Module, Any]:
    """This rank's model, with the same adapter whatever the dtype, and Megatron-Bridge's description of it."""
    from megatron.bridge.peft.canonical_lora import CanonicalLoRA
    from megatron.bridge.peft.lora import LoRA

    chunks = bridge_model(o, dtype, load=False)
    bridge(o).load_hf_weights(chunks)
    peft = (CanonicalLoRA if o.variant.canonical else LoRA)(dim=6, alpha=9, **o.variant.settings)
    [model] = peft(chunks, training=True)
    peft.set_params_to_save([model])
    for name, parameter in model.named_parameters():
        if ".adapter." in name:
            # A 16-bit model is wrapped in one more module.
            generator = torch.Generator().manual_seed(shard_seed(name.removeprefix("module."), peft))
            parameter.copy_((0.2 * torch.randn(parameter.shape, generator=generator)).bfloat16())
    return model, peft


def shard_seed(name: str, peft: Any) -> int:
    """Equal on ranks that hold replicas, and different on those that hold other shards."""
    from megatron.core import parallel_state as ranks

    if ".experts." not in name:
        place = [ranks.get_tensor_model_parallel_rank()]
    elif peft.share_expert_adapters:  # training keeps this one equal on all expert-parallel ranks
        place = [ranks.get_expert_tensor_parallel_rank()]
    else:
        place = [ranks.get_expert_tensor_parallel_rank(), ranks.get_expert_model_parallel_rank()]
    return zlib.crc32(f"{name} {ranks.get_pipeline_model_parallel_rank()} {place}".encode())


def save_run(model: Module, peft: Any) -> None:
    """The trainer's own save_checkpoint, which keeps only the adapter when its config has `peft`."""
    from megatron.bridge.training import config
    from megatron.bridge.training.checkpointing import save_checkpoint
    from megatron.bridge.training.state import GlobalState

    state = GlobalState()
    state.cfg = config.ConfigContainer(
        model=model.config,
        peft=peft,
        checkpoint=config.CheckpointConfig(
            save="run", pretrained_checkpoint="pretrained", async_save=False, save_optim=False, save_rng=False
        ),
        optimizer=config.OptimizerConfig(use_distributed_optimizer=False),
        logger=config.LoggerConfig(),
        **dict.fromkeys(["train", "ddp", "scheduler", "dataset", "tokenizer", "dist"]),
    )
    state.train_state.step = 10
    save_checkpoint(state, [model], None, None, 0)


def save_logits(o: Options, model: Module) -> None:
    from megatron.core import parallel_state, tensor_parallel

    torch.manual_seed(0)
    inputs = family_of(o).inputs(config_of(o))
    if not model.pre_process:
        hidden = torch.empty(LENGTH, len(inputs["input_ids"]), model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    out = model.eval()(**family_of(o).megatron_inputs(inputs))
    if not model.post_process:
        dist.send(out.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
        return
    logits = tensor_parallel.gather_from_tensor_model_parallel_region(out)
    if dist.get_rank() == dist.get_world_size() - 1:
        save_file(dict(tokens=inputs["input_ids"], logits=logits.contiguous()), "logits.safetensors")


def adapt_and_save(o: Options) -> None:
    import transformer_engine.pytorch as te

    te.LayerNormLinear.forward = norm_and_linear
    model, peft = adapted_model(o, torch.bfloat16)
    save_run(model, peft)
    bridge(o).save_hf_adapter([model], "export", peft, show_progress=False)
    model = adapted_model(o, torch.float32)[0]
    save_logits(o, model)
    save_live_merge(o, model)


def save_live_merge(o: Options, model: Module) -> None:
    options = dict(make_vocab_size_divisible_by=1) | (
        {} if o.variant.family == "llama" else dict(moe_grouped_gemm=True)
    )
    plan = mapc.compile(f"megatron.{o.variant.family}", o.hf, tp=o.tp, pp=o.pp, ep=o.ep, etp=o.etp, set=options)
    try:
        tensors = dict(pair for bucket in mapc.Buckets(plan, model, lora="merge", memory="64KiB") for pair in bucket)
    except mapc.UsageError as error:
        return Path("live.txt").write_text(str(error))
    if dist.get_rank() == 0:
        config_of(o).save_pretrained("live")
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, "live/model.safetensors")


def make(folder: Path, variant: Variant) -> None:
    """Work under relative paths, because the trainer records the paths it is given."""
    degrees = dict(tp=1, pp=1, vpp=None, ep=1, etp=None, dp=1) | variant.degrees
    o = Options(hf=Path("base"), variant=variant, verbose=False, **degrees)
    family = FAMILIES[variant.family]
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        torch.manual_seed(0)
        family.random_model(family.config(family.tiny | SIZES)).float().save_pretrained(o.hf)
        on_ranks(adapt_and_save, o)


if __name__ == "__main__":
    import_megatron()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[2:]:
        make(Path(sys.argv[1]) / name, VARIANTS[name])
