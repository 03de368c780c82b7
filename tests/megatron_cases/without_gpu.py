"""Runs Megatron and Transformer Engine on CPU ranks.

Transformer Engine's Python modules are real, so names, shapes and `_extra_state` are its own. Only its GPU arithmetic
is replaced, as is that of the Mamba and delta-rule kernels.
"""

import contextlib
import enum
import importlib
import importlib.abc
import importlib.machinery
import logging
import os
import queue
import sys
import tempfile
import typing
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import typing_extensions
from options import Options, family_of
from torch import Tensor
from torch.nn import Module


class Absent(ModuleType, importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Satisfies imports of packages that Megatron-Bridge and verl name, but do not use in saving."""

    PACKAGES = [
        "modelopt",
        "diffusers",
        "datasets",
        "webdataset",
        "megatron.energon",
        "ray",
        "tensordict",
        "codetiming",
    ]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else mock.MagicMock(name=name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        asker = sys._getframe(1)
        while asker.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            asker = asker.f_back
        is_absent = f"{name}.".startswith(tuple(f"{p}." for p in self.PACKAGES))
        if is_absent and asker.f_globals["__name__"].startswith(("megatron.bridge", "verl")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> ModuleType:
        return Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None: ...


class GatedNorm(Module):
    """mamba_ssm's norm over groups of channels."""

    def __init__(self, size: int, eps: float, group_size: int, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.weight, self.eps, self.group = torch.nn.Parameter(torch.ones(size, dtype=dtype)), eps, group_size

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.unflatten(-1, (-1, self.group)), [self.group], eps=self.eps).flatten(-2) * self.weight


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> tuple[Tensor, None]:
    padded = F.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).transpose(1, 2), None


def mamba_scan(
    packed: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    headdim: int,
    ngroups: int,
    **_: Any,
) -> Tensor:
    """Mamba-2's recurrence, a token at a time, on columns z, x, B, C, dt."""
    heads = len(A)
    z, mixed, dt = packed.split([heads * headdim, len(conv_weight), heads], -1)
    x, both = causal_conv(mixed, conv_weight, conv_bias)[0].tensor_split([heads * headdim], -1)
    B, C = (m.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2) for m in both.chunk(2, -1))
    x, dt, state, out = x.unflatten(-1, (heads, headdim)), F.softplus(dt + dt_bias), torch.zeros(()), []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[:, t, :, :, None] * B[:, t, :, None]
        out.append((state * C[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(out, 1).flatten(-2) * F.silu(z)


def normed(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
    weight = weight + layer.zero_centered_gamma
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, layer.eps)
    return F.layer_norm(x, weight.shape, weight, bias, layer.eps)


def linear(self: Any, x: Tensor, **_: Any) -> Any:
    from megatron.core import tensor_parallel as tp

    if hasattr(self, "layer_norm_weight"):
        x = normed(x, self.layer_norm_weight, self.layer_norm_bias, self)
    if self.parallel_mode == "column" and self.sequence_parallel:
        x = tp.gather_from_sequence_parallel_region(x, group=self.tp_group)
    y = F.linear(x, self.weight)
    if self.parallel_mode == "row" and self.tp_size > 1:
        dist.all_reduce(y, group=self.tp_group)
        y = y.chunk(self.tp_size)[self.tp_group.rank()] if self.sequence_parallel else y
    return (y, self.bias) if self.return_bias else y + self.bias if self.use_bias else y


def grouped_linear(self: Any, x: Tensor, counts: Sequence[int], **_: Any) -> Any:
    biases = [getattr(self, f"bias{n}") for n in range(self.num_gemms)]
    y = torch.cat(
        [
            F.linear(part, getattr(self, f"weight{n}"), biases[n] if self.apply_bias else None)
            for n, part in enumerate(x.split([int(count) for count in counts]))
        ]
    )
    return (y, biases) if self.return_bias else y


def attention(self: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, attn_mask_type: str, **packing: Any) -> Tensor:
    if packing.get("qkv_format") == "thd":  # a single image, so a single sequence
        return attention(self, q[:, None], k[:, None], v[:, None], None, attn_mask_type)[:, 0]
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("sbhd,tbhd->bhst", q, k) * self.unfused_attention.softmax_scale
    if packing.get("core_attention_bias") is not None:
        scores = scores + packing["core_attention_bias"]
    back = torch.arange(len(q))[:, None] - torch.arange(len(k))
    if "causal" in attn_mask_type:
        reach = self.window_size[0] if self.window_size[0] >= 0 else len(q)
        scores = scores.masked_fill((back < 0) | (back > reach), -torch.inf)
    if self.softmax_offset is not None:
        scores = torch.cat([scores, self.softmax_offset[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1)[..., : len(k)], v).flatten(2)


def import_megatron() -> None:
    """Import Transformer Engine without its compiled half, and then Megatron."""
    if "megatron.bridge" in sys.modules:
        return
    warnings.simplefilter("ignore")
    typing.override = typing_extensions.override
    sys.meta_path.append(Absent("absent"))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # do not look for CUDA libraries
    sys.modules["transformer_engine_torch"] = mock.MagicMock(
        DType=enum.IntEnum(
            "DType",
            "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3",
        ),
        NVTE_Fused_Attn_Backend=enum.IntEnum("Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"),
    )
    sys.modules["transformer_engine.pytorch"] = None  # held back until the loader is replaced
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    del sys.modules["transformer_engine.pytorch"]
    importlib.import_module("transformer_engine.pytorch")
    kernels = {
        "mamba_ssm.ops.triton.layernorm_gated": SimpleNamespace(RMSNorm=GatedNorm),
        "mamba_ssm.ops.triton.ssd_combined": SimpleNamespace(
            mamba_chunk_scan_combined=mamba_scan, mamba_split_conv1d_scan_combined=mamba_scan
        ),
    }
    sys.modules.update(kernels)
    importlib.import_module("megatron.core.ssm.mamba_mixer")
    for name in kernels:  # transformers keeps its own Mamba
        del sys.modules[name]
    importlib.import_module("megatron.training")
    importlib.import_module("megatron.bridge.training.model_load_save")


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return function(*map(moved, args), **kwargs)


def replace_gpu() -> None:
    import transformer_engine.pytorch as te
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.ssm.gated_delta_net import common, gdn
    from megatron.core.tensor_parallel import layers
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    for name in [
        "synchronize",
        "set_device",
        "Stream",
        "Event",
        "stream",
        "current_stream",
        "manual_seed",
        "set_rng_state",
    ]:
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_rng_state = lambda *a, **k: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.get_device_properties = lambda *a: SimpleNamespace(major=9, minor=0, multi_processor_count=1)
    torch.Tensor.cuda = Module.cuda = lambda self, *a, **k: self
    torch.Tensor.record_stream = lambda *a: None
    exchange = dist.all_to_all_single
    dist.all_to_all_single = lambda *a, **k: exchange(  # on a GPU, the sizes have become lists by now
        *a, **{name: value.tolist() if torch.is_tensor(value) else value for name, value in k.items()}
    )
    CudaRNGStatesTracker.fork = lambda *a, **k: contextlib.nullcontext()
    base = te.module.base.TransformerEngineBaseModule
    base.__init__ = mock.patch("torch.cuda.is_available", lambda: True)(base.__init__)
    te.Linear.forward = te.LayerNormLinear.forward = linear
    te.GroupedLinear.forward, te.DotProductAttention.forward = grouped_linear, attention
    te.RMSNorm.forward = te.LayerNorm.forward = lambda self, x: normed(
        x, self.weight, getattr(self, "bias", None), self
    )
    filesystem_async._results_queue = queue.Queue()  # its writers are threads, so spare a new interpreter
    moe_utils.te_general_gemm, layers._grad_accum_fusion_available = None, True
    common.HAVE_FLA, common.l2norm = True, lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    gdn.causal_conv1d, gdn.chunk_gated_delta_rule = causal_conv, common.torch_chunk_gated_delta_rule
    torch.compiler.set_stance("force_eager")
    torch.set_grad_enabled(False)


def keep_plain_queries() -> None:
    """Without q_lora_rank, Core 0.19.2 puts a norm into linear_q_proj that no Hugging Face model has."""
    from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver as Resolver

    resolve = Resolver.resolve
    Resolver.resolve = lambda self: resolve(self) | ({} if self.has_q_lora else {"linear_q_proj": self.linear_impl})


def on_ranks(work: Callable[[Options], None], o: Options) -> None:
    """Run `work` in forked ranks, which meet through a file and talk over loopback."""
    world = o.pp * max(o.tp * o.dp, o.ep * (o.etp or o.tp))

    def rank_main(rank: int, meeting: str) -> None:
        from megatron.core import parallel_state

        os.environ.update(
            GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(world), CUDA_DEVICE_MAX_CONNECTIONS="1"
        )
        logging.disable(logging.NOTSET if o.verbose else logging.WARNING)
        replace_gpu()
        keep_plain_queries()
        family_of(o).prepare_megatron()
        dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=world)
        parallel_state.initialize_model_parallel(
            o.tp, o.pp, o.vpp, expert_model_parallel_size=o.ep, expert_tensor_parallel_size=o.etp
        )
        with OnCpu(), contextlib.redirect_stdout(sys.stdout if o.verbose else open(os.devnull, "w")):
            work(o)
        dist.barrier()

    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(rank_main, (meeting,), world, start_method="fork")
