"""A live trainer feeds an inference engine: with whole tensors in buckets, or each worker with its own bytes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import mapc
import mapc.vllm
import pytest
import torch
import transformers
from mapc._meeting import join, open_store
from support import CORPUS, ROOT, answer, free_port, python_of, run, tiny_model, torchrun, weights

INTEROP = ROOT / "tests/interop"
EXAMPLE = ROOT / "examples/trainers/megatron_to_vllm.py"
ON_CPU = f"import on_cpu, os, runpy; on_cpu.megatron(); runpy.run_path({str(EXAMPLE)!r}); os._exit(0)"


def test_buckets_hold_the_frameworks_own_tensors():
    assert run(sys.executable, INTEROP / "gather_in_buckets.py", CORPUS).stdout.count("gathered") == 4


def test_processes_that_were_launched_apart_reshard_in_a_group_of_their_own():
    assert run(sys.executable, INTEROP / "reshard_apart.py", CORPUS).stdout.count("resharded") == 4


class BrokenEngine:
    def init_weight_transfer_engine(self, info):
        store = torch.distributed.PrefixStore(str(info["number"]), open_store(info["address"], False, 60))
        self.group = join(store, 1, 2, "gloo", 60)

    def start_weight_update(self):
        raise RuntimeError("out of memory")


def test_an_engine_that_fails_is_heard_at_once_and_a_new_sender_takes_the_same_address():
    model = answer("collie-llama-tp2")
    plan, own = mapc.compile("hf.llama", model), weights(model)
    given = dict(address=f"127.0.0.1:{free_port()}", workers=1, timeout=3600)
    with pytest.raises(mapc.MapcError, match="its weights are as they were"):
        mapc.vllm.Sender(plan, own, object(), **given)
    for _ in range(2):
        sender = mapc.vllm.Sender(plan, own, BrokenEngine(), **given)
        with pytest.raises(mapc.MapcError, match="vLLM has failed.*out of memory"):
            sender.run()


@pytest.mark.parametrize(("name", "advice"), [("q_proj.lora_A.weight", "mapc.Buckets"), ("v_head.weight", "v_head")])
def test_a_model_that_does_not_fit_is_refused_before_the_engine_is_called(name, advice):
    model = answer("collie-llama-tp2")
    own = weights(model) | {name: torch.ones(2, 2)}
    with pytest.raises(mapc.MapcError, match=advice):
        mapc.vllm.Sender(mapc.compile("hf.llama", model), own, object(), address="127.0.0.1:1", workers=1)


@contextlib.contextmanager
def vllm(model, tp, pp=1, enable_expert_parallel=False, **environment):
    """Gives its URL."""
    port, job = free_port(), dict(tp=tp, pp=pp, enable_expert_parallel=enable_expert_parallel, dtype="bfloat16")
    command = [python_of("vllm"), INTEROP / "serve_in_vllm.py", model, str(port), json.dumps(job)]
    options = dict(stdout=subprocess.PIPE, text=True, start_new_session=True, env=os.environ | environment)
    with subprocess.Popen(command, **options) as server:
        try:
            assert any(line == "ready\n" for line in server.stdout)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def differences(url, folder):
    try:
        urllib.request.urlopen(f"{url}/compare", json.dumps({"folder": str(folder)}).encode()).close()
    except urllib.error.HTTPError as error:
        return error.read().decode()
    return ""


@pytest.mark.full
def test_the_example_leaves_vllm_as_a_fresh_load_would(tmp_path, out):
    start = tiny_model("llama", tmp_path / "model", hidden_size=96, intermediate_size=64)
    with vllm(start, tp=2) as url:
        arguments = [start, out, url, f"127.0.0.1:{free_port()}"]
        torchrun(2, "--no-python", python_of("main"), "-c", ON_CPU, *arguments, env={"PYTHONPATH": INTEROP})
        assert "Tensor-likes are not equal" in differences(url, start)
        assert differences(url, out) == ""


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "degrees"),
    [
        ("vllm-qwen3moe-tp2-ep2", dict(tp=2, enable_expert_parallel=True)),
        ("vllm-qwen3-tied-tp4-kv2", dict(tp=2, pp=2)),
        ("vllm-deepseekv3-tp2", dict(tp=2)),
    ],
)
def test_transformers_model_updates_vllm(out, case, degrees):
    model = transformers.AutoModelForCausalLM.from_pretrained(answer(case), dtype=torch.float32)
    for tensor in model.state_dict().values():
        tensor += torch.randn_like(tensor)
    model.save_pretrained(out)
    plan = mapc.compile(f"hf.{model.config.model_type}", model.config)
    with vllm(answer(case), **degrees) as url:
        workers = degrees["tp"] * degrees.get("pp", 1)
        mapc.vllm.Sender(plan, model, url, address=f"127.0.0.1:{free_port()}", workers=workers, timeout=60).run()
        assert differences(url, out) == ""


@pytest.mark.full
def test_an_engine_that_reloads_by_layers_is_refused():
    model = answer("vllm-qwen2-tp2-pp2")
    with vllm(model, tp=1, VLLM_RELOAD_MODE="layerwise") as url, pytest.raises(mapc.MapcError, match="mapc.Buckets"):
        mapc.vllm.Sender(
            mapc.compile("hf.qwen2", model), weights(model), url, address=f"127.0.0.1:{free_port()}", workers=1
        )
