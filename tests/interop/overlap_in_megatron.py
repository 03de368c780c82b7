"""overlap_in_megatron.py OUT: trains with `overlap_param_gather` on two ranks, and saves after each step."""

import sys

import mapc
import on_cpu
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from safetensors.torch import load_file

out = sys.argv[1]
SIZES = dict(hidden_size=16, num_attention_heads=2)


def build():
    config = TransformerConfig(
        **SIZES,
        num_layers=2,
        ffn_hidden_size=24,
        normalization="RMSNorm",
        gated_linear_unit=True,
        add_bias_linear=False,
        use_cpu_initialization=True,
        hidden_dropout=0,
        attention_dropout=0,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(normalization="RMSNorm"), 128, 16, position_embedding_type="rope")
    options = dict(use_distributed_optimizer=True, overlap_param_gather=True)
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(**options, overlap_grad_reduce=True), model)
    return wrapped, get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0, **options), [wrapped])


def train():
    on_cpu.megatron()
    on_cpu.megatron_optimizer()
    dist.init_process_group("gloo")
    mpu.initialize_model_parallel()
    torch.manual_seed(0)
    model, optimizer = build()
    config = dict(model_type="llama", num_hidden_layers=2, intermediate_size=24, vocab_size=128, **SIZES)
    plan = mapc.compile("megatron.llama", config, set={"transformer_impl": "local"})
    plan.save(model, f"{out}/untrained")
    tokens = torch.arange(8)[None] + 8 * dist.get_rank()
    for step in range(2):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        model(tokens, torch.arange(8)[None], torch.ones(1, 1, 8, 8).triu(1).bool()).square().mean().backward()
        model.finish_grad_sync()
        optimizer.step()
        with pytest.raises(mapc.UsageError, match=r"start_param_sync\(force_sync=True\)"):
            plan.save(model, f"{out}/{step}")
        model.start_param_sync(force_sync=True)
        plan.save(model, f"{out}/{step}")
        plan.finish(f"{out}/{step}")
        # The rank that wrote nothing holds the same weights.
        saved = load_file(f"{out}/{step}/model.safetensors")
        assert torch.equal(saved["lm_head.weight"], model.module.output_layer.weight)
        assert torch.equal(saved["model.embed_tokens.weight"], model.module.embedding.word_embeddings.weight)


on_cpu.fork_ranks(2, train)
