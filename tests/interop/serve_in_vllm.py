"""serve_in_vllm.py MODEL PORT JOB: vLLM's model class, loader and weight-transfer backend on CPU ranks.

vLLM's wheel cannot start a worker on a CPU, so this stands in for the worker and the server. It has their routes for
updating weights, and `compare`, which holds each rank's parameters against a fresh load of another folder.
"""

import http.server
import json
import os
import sys
import tempfile
import traceback

import load_in_vllm
import torch
from vllm import distributed, plugins
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model_loader

folder, port, job = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])


def load(config):
    return get_model_loader(config.load_config).load_model(config, config.model_config)


def handle(backend, route, body):
    if route == "init_weight_transfer_engine":
        backend.init_transfer_engine(backend.parse_init_info(body["init_info"]))
    elif route == "compare":
        config = load_in_vllm.engine_config(body["folder"], "auto", job)
        with set_current_vllm_config(config):
            fresh = load(config)
        torch.testing.assert_close(backend.model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    else:
        getattr(backend, route)(**body)


def on_all_ranks(backend, request):
    """Gives the failures, as a call to all workers would."""
    torch.distributed.broadcast_object_list(both := [request])
    failure, failures = None, [None] * torch.distributed.get_world_size()
    try:
        handle(backend, *both[0])
    except Exception:
        failure = traceback.format_exc(limit=-1)
    torch.distributed.all_gather_object(failures, failure)
    return [failure for failure in failures if failure]


def run_rank(rank, config, meeting):
    plugins.load_general_plugins()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(job["tp"] * job["pp"], rank, f"file://{meeting}", rank, "gloo")
        distributed.ensure_model_parallel_initialized(job["tp"], job["pp"])
        config.parallel_config.rank = rank
        model = load(config)
        backend = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                failures = on_all_ranks(backend, (self.path[1:], body))
                self.send_response(500 if failures else 200)
                self.end_headers()
                self.wfile.write("".join(failures).encode())

        while rank > 0:
            on_all_ranks(backend, None)
        server = http.server.HTTPServer(("127.0.0.1", port), Handler)
        print("ready", flush=True)
        server.serve_forever()


load_in_vllm.without_kernels()
# In place of the CPU's kernel for experts, one that reorders their rows where those for GPUs do.
cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
unquantized_fused_moe_method.convert_to_unquantized_kernel_format = lambda *_, w13_weight, w2_weight, **__: (
    w13_weight.flip(1),
    w2_weight.flip(1),
)
with tempfile.TemporaryDirectory() as scratch:
    os.environ["VLLM_CACHE_ROOT"] = scratch
    own = load_in_vllm.engine_config(folder, "auto", job, weight_transfer_config={"backend": "mapc"})
    load_in_vllm.fork(run_rank, job["tp"] * job["pp"], own, f"{scratch}/meeting")
