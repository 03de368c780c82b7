"""load_in_megatron.py CHECKPOINT REFERENCE TP PP EP: builds the model from the checkpoint's own `args`."""

import dataclasses
import sys
from pathlib import Path

import on_cpu
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

root, (tokens, check), (tp, pp, ep) = Path(sys.argv[1]), on_cpu.reference(sys.argv[2]), map(int, sys.argv[3:])
folder = root / (root / "latest_checkpointed_iteration.txt").read_text()
is_distributed = (folder / "common.pt").exists()
args = torch.load(folder / "common.pt" if is_distributed else next(folder.glob("*/*.pt")), weights_only=False)["args"]
vp = args.virtual_pipeline_model_parallel_size


def build():
    known = {field.name for field in dataclasses.fields(TransformerConfig)}
    fields = {key: value for key, value in vars(args).items() if key in known}
    fields |= dict(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=tp,
    )
    config = TransformerConfig(
        **fields | dict(transformer_impl="local"),
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu,
        num_moe_experts=getattr(args, "num_experts", None),
        num_layers_in_first_pipeline_stage=args.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=args.decoder_last_pipeline_num_layers,
        use_cpu_initialization=True,
        perform_initialization=False,
        pipeline_dtype=torch.float32,
    )
    for stage in range(vp) if vp else [None]:
        yield GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, normalization=args.normalization, vp_stage=stage),
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=mpu.is_pipeline_first_stage(not vp, stage),
            post_process=mpu.is_pipeline_last_stage(not vp, stage),
            parallel_output=False,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_base=args.rotary_base,
            rope_scaling=args.use_rope_scaling,
            rope_scaling_factor=args.rope_scaling_factor,
            vp_stage=stage,
        ).eval()


@torch.no_grad()
def run():
    dist.init_process_group("gloo")
    mpu.initialize_model_parallel(tp, pp, vp, expert_model_parallel_size=ep)
    chunks = {f"model{index}" if vp else "model": chunk for index, chunk in enumerate(build())}
    if is_distributed:
        state = dist_checkpointing.load({key: chunk.sharded_state_dict() for key, chunk in chunks.items()}, str(folder))
    else:
        name = (
            f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
            + f"_{mpu.get_pipeline_model_parallel_rank():03d}" * (pp > 1)
        )
        state = torch.load(
            folder / (name + f"_{mpu.get_expert_model_parallel_rank():03d}" * (ep > 1)) / "model_optim_rng.pt",
            weights_only=False,
        )
    batch, length = tokens.shape
    # With a window, Megatron's own attention makes the mask.
    mask = None if args.window_size else torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for key, chunk in chunks.items():
        chunk.load_state_dict(state[key])
        if not chunk.pre_process:
            dist.recv(
                hidden := torch.empty(length, batch, args.hidden_size), mpu.get_pipeline_model_parallel_prev_rank()
            )
            chunk.set_input_tensor(hidden)
        out = chunk(tokens, None, mask)
        check(out) if chunk.post_process else dist.send(out.contiguous(), mpu.get_pipeline_model_parallel_next_rank())


on_cpu.megatron()
plain_ones = torch.ones
torch.ones = lambda *sizes, device=None, **kwargs: plain_ones(*sizes, **kwargs)
on_cpu.fork_ranks(tp * pp * ep, run)
