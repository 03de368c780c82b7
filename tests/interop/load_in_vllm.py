"""vLLM's loaders on CPU ranks, without an engine: load_in_vllm.py JOB...

A job is a folder with a Hugging Face model in `original`, and the degrees in `job.json`. vLLM loads that model and
saves its ranks in `saved`. If the job has sharded files in `written`, a second model is built from their config, loads
them, and must end with the first one's parameters. A failure leaves its traceback in `error.txt`.

The step that repacks weights for a kernel is left out, since it comes after either loader.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_LOGGING_LEVEL="ERROR",
)

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8, CPUUnquantizedExperts
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import deepseek_v2, mistral, qwen3_moe, registry, transformers  # noqa: F401
from vllm.utils.torch_utils import set_default_torch_dtype


def engine_config(folder, load_format, job, **more):
    return EngineArgs(
        model=str(folder),
        load_format=load_format,
        dtype=job.get("dtype", "auto"),
        tensor_parallel_size=job["tp"],
        pipeline_parallel_size=job["pp"],
        enable_expert_parallel=job["enable_expert_parallel"],
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        **more,
    ).create_engine_config()


def loaded_model(config):
    """Weights start as NaN, which equals nothing, so one that a loader skips cannot pass. Scalars have defaults."""
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
        for parameter in model.parameters():
            if parameter.dim() > 0:
                parameter.data.fill_(torch.nan)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def run_rank(rank, folder, job, configs, meeting):
    with set_current_vllm_config(configs["original"]):
        distributed.init_distributed_environment(job["tp"] * job["pp"], rank, f"file://{meeting}", rank, "gloo")
        distributed.ensure_model_parallel_initialized(job["tp"], job["pp"])
    model = loaded_model(configs["original"])
    ShardedStateLoader.save_model(model, str(folder / "saved"), max_size=job.get("part_bytes"))
    if "written" in configs:
        got, wanted = loaded_model(configs["written"]).state_dict(), model.state_dict()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    torch.distributed.barrier()


def run_job(_, folder):
    job = json.loads((folder / "job.json").read_text())
    os.environ.update(job.get("environment", {}))
    (folder / "saved").mkdir()
    shutil.copy(folder / "original/config.json", folder / "saved")
    configs = {"original": engine_config(folder / "original", "auto", job)}
    if (folder / "written").exists():
        configs["written"] = engine_config(folder / "written", "sharded_state", job)
    with tempfile.TemporaryDirectory() as scratch:
        fork(run_rank, job["tp"] * job["pp"], folder, job, configs, f"{scratch}/meeting")


def fork(function, count, *arguments):
    torch.multiprocessing.start_processes(function, arguments, count, start_method="fork")


def without_kernels():
    # vLLM would start another Python to look at each model class, and import everything again.
    registry._run_in_subprocess = lambda look: look()
    # A model is built only if a kernel could run its sizes on this CPU. None runs here.
    CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)
    CPUExpertsFp8._supports_current_device = lambda *_: True
    CPUFp8BlockScaledMMKernel.is_supported = lambda *_, **__: (True, None)


def main():
    without_kernels()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VLLM_CACHE_ROOT"] = cache
        for folder in map(Path, sys.argv[1:]):
            try:
                fork(run_job, 1, folder)
            except Exception:
                (folder / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main()
