"""Points each framework's CUDA calls at the CPU and gloo. Its splitting, loading and arithmetic stay its own."""

import contextlib
import os
import socket
import sys
from types import SimpleNamespace

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_COMPILE_DISABLE="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHDYNAMO_DISABLE="1")

import torch
import torch.distributed as dist
from safetensors.torch import load_file


def common():
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.set_device = lambda *args, **kwargs: None
    torch.cuda.synchronize = lambda *args, **kwargs: None


def fsdp2():
    pass


def deepspeed():
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    start = deepspeed.comm.init_distributed
    deepspeed.init_distributed = deepspeed.comm.init_distributed = lambda **kwargs: start(
        **{**kwargs, "dist_backend": "gloo"}
    )


def collie():
    import peft
    import transformers
    from megatron.core import tensor_parallel

    # Lets CoLLiE's dataclasses be defined on Python 3.11.
    for default in (transformers.PretrainedConfig, transformers.BitsAndBytesConfig, peft.PeftConfig):
        default.__hash__ = object.__hash__
    deepspeed()
    __import__("collie")
    common()
    tensor_parallel.model_parallel_cuda_manual_seed = torch.manual_seed
    tensor_parallel.layers.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    # DeepSpeed's gradient norm fails on a rank that has no parameter with this mark.
    torch.nn.Parameter.model_parallel = True
    all_reduce = dist.all_reduce

    def with_average(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if op == dist.ReduceOp.AVG:  # gloo has no such operation.
            op, tensor = dist.ReduceOp.SUM, tensor.div_(dist.get_world_size(group))
        return all_reduce(tensor, op, group, async_op)

    dist.all_reduce = with_average


def colossalai():
    from colossalai.accelerator import get_accelerator

    common()
    dist.Backend.HCCL = "hccl"  # Its pipeline looks this name up whenever the backend is not NCCL.
    accelerator = get_accelerator()
    accelerator.current_device = lambda: "cpu"
    accelerator.get_rng_state = lambda *_: torch.get_rng_state()
    accelerator.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    accelerator.manual_seed = torch.manual_seed
    accelerator.empty_cache = lambda: None


def megatron():
    from megatron.core import tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    common()
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    moe_utils.te_general_gemm = None  # Left undefined when Transformer Engine is absent.


def megatron_optimizer():
    """It names the device in words, and tells dtypes by the names of CUDA's tensor types."""

    def on_cpu(make):
        return lambda *args, **kwargs: make(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    torch.tensor, torch.zeros, torch.empty = map(on_cpu, (torch.tensor, torch.zeros, torch.empty))
    plain = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: plain(self, *args) if args else plain(self).replace("torch.", "torch.cuda.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fork_ranks(count, function):
    """Quicker than torchrun, since the imports are done once."""
    port = free_port()

    def enter(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        function()
        dist.barrier()

    torch.multiprocessing.start_processes(enter, nprocs=count, start_method="fork")


def reference(path):
    """The tokens, and a function that checks logits against transformers' own."""
    saved = load_file(path)

    def check(logits):
        wanted = saved["logits"]
        error = (logits[..., : wanted.shape[-1]].float() - wanted).abs().max().item()
        print(f"logits match: they differ by {error:.1e}, and the largest is {wanted.abs().max():.1f}", flush=True)
        assert error < 5e-5 * wanted.abs().max(), error

    return saved["tokens"], check
