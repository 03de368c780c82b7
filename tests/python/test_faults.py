"""Whatever goes wrong, and wherever, the output is whole or absent, and the next run succeeds."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import mapc
import pytest
import torch
from support import MAPC, answer, assert_same, bits, cli, cli_json, contents, copy, refused, run, source, weights

CASE = "collie-llama-tp2"
FAULTS = {
    "io": dict(errno=errno.EIO),
    "full": dict(errno=errno.ENOSPC),
    "interrupt": dict(signal=signal.SIGINT),
    "kill": dict(signal=signal.SIGKILL),
}


def command(out, checkpoint=None):
    return ["convert", checkpoint or source(CASE), "--to", "hf", "--max-shard-size", "40kB", "--threads", 1, "-o", out]


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("before", ["nothing", "older", "older without swap"])
def test_a_fault_at_every_call_in_turn(tmp_path, out, fault, kind, before):
    cli(*command(out))
    new = contents(out)
    cli("convert", source("hf-tied"), "--to", "hf", "--force", "-o", out)
    old, force = (None, []) if before == "nothing" else (contents(out), ["--force"])
    for at in itertools.count(1):
        shutil.rmtree(out)
        if old:
            cli("convert", source("hf-tied"), "--to", "hf", "--no-sync", "-o", out)
        done = cli(*command(out), *force, env=fault(at=at, no_swap="swap" in before, **FAULTS[kind]), status=None)
        if not fault.struck():
            break
        # Only without an exchange is there an instant at which the old one is aside.
        aside = next(tmp_path.glob(".*/replaced"), None) if "swap" in before and kind == "kill" else None
        found = contents(out) if out.exists() else aside and contents(aside)
        assert found == new if done.returncode == 0 else found in (old, new), f"call {at}: {done.stderr}"
        assert done.returncode in (0, 2, -signal.SIGKILL) and (done.returncode != 2 or "error:" in done.stderr)
        cli(*command(out), "--force", "--no-sync")
        assert contents(out) == new and list(tmp_path.iterdir()) == [out], at
    assert at > 50


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_at_every_call_leaves_one_whole_gguf_file(tmp_path, out, fault, kind):
    to_gguf = ["convert", source("gguf-qwen3moe-f16"), "--to", "gguf", "--threads", 1, "--force", "-o", out]
    cli(*to_gguf)
    new = out.read_bytes()
    old = (answer("gguf-qwen3moe-f16") / "model.gguf").read_bytes()
    # The calls between the first and the last few are the writes of one tensor each.
    for at in itertools.chain(range(1, 6), itertools.count(28)):
        out.write_bytes(old)
        done = cli(*to_gguf, env=fault(at=at, **FAULTS[kind]), status=None)
        if not fault.struck():
            break
        assert out.read_bytes() in ([new] if done.returncode == 0 else [old, new]), f"call {at}: {done.stderr}"
        cli(*to_gguf, "--no-sync")
        assert out.read_bytes() == new and list(tmp_path.iterdir()) == [out], at
    assert at > 30


def lora(case, what):
    return ["convert", source(case), "--to", "hf", "--lora", what]


TIED, TRAINING = source("hf-tied"), source("torchtitan-llama3-training-fsdp2")
WRITERS = {
    "megatron": ["convert", TIED, "--to", "megatron", "--format", "torch", "--tp", 2, "--pp", 2],
    "torch_dist": ["convert", TIED, "--to", "megatron", "--format", "torch_dist"],
    "fully_reshardable": [
        "convert",
        TRAINING,
        "--to",
        "megatron",
        "--optimizer",
        "--format",
        "fully_reshardable",
        "--set",
        "global_batch_size=8",
    ],
    "universal": ["convert", source("deepspeed-zero3-dp2"), "--to", "hf", "--optimizer", "--format", "universal"],
    "optimizer": ["convert", TRAINING, "--to", "hf", "--optimizer"],
    "torchtitan": ["convert", TIED, "--to", "torchtitan"],
    "litgpt": ["convert", TIED, "--to", "litgpt"],
    "torchtune": ["convert", TIED, "--to", "torchtune"],
    "olmo": ["convert", answer("olmo-olmo2-fsdp2"), "--to", "olmo"],
    "vllm": ["convert", TIED, "--to", "vllm", "--tp", 2],
    "adapter": lora("lora-run-verl-fsdp3", "adapter"),
    "merge": lora("lora-run-verl-fsdp3", "merge"),
    "quantised": ["convert", source("quant-ct-fp8-channel-llama"), "--to", "hf", "--quantize", "fp8-channel"],
    "quantised gguf": ["convert", source("gguf-llama3-q8_0"), "--to", "gguf", "--quantize", "q8_0"],
    "average": ["average", TIED, TIED],
    "plan": ["compile", "megatron.llama", "--config", TIED],
    "inferred map": ["infer", source(CASE), answer(CASE)],
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("is_thorough", [False, pytest.param(True, marks=pytest.mark.full)])
def test_every_writer_leaves_all_or_nothing(tmp_path, out, fault, writer, is_thorough):
    """The kinds of fault take turns. Unless it is thorough, ever more calls are skipped."""
    arguments = [*WRITERS[writer], *["--threads", 1] * (writer != "plan"), "--force", "-o", out]

    def output():
        return contents(out) if out.is_dir() else out.read_bytes() if out.exists() else None

    cli(*arguments)
    whole, at = output(), 1
    for kind in itertools.cycle(FAULTS):
        shutil.rmtree(out) if out.is_dir() else out.unlink()
        done = cli(*arguments, env=fault(at=at, **FAULTS[kind]), status=None)
        if not fault.struck():
            break
        assert output() in ([whole] if done.returncode == 0 else [None, whole]), f"call {at}: {done.stderr}"
        assert done.returncode <= 0 or done.returncode == 2 and "error:" in done.stderr
        cli(*arguments, *["--no-sync"] * (arguments[0] in ("convert", "average")))
        assert output() == whole, at
        at += 1 if is_thorough else 1 + at // 3
    assert at > 2


def test_short_reads_and_writes(out, fault):
    cli(*command(out), env=fault(short=1))
    assert_same(out, answer(CASE))


def test_space_is_checked_before_anything_is_written(out, fault):
    refused(*command(out), env=fault(free_blocks=2, at=1, call="write", errno=errno.EIO), mentions="not enough space")
    assert not fault.struck()


def stopped(arguments, environment):
    process = subprocess.Popen(
        [MAPC, *map(str, arguments)],
        env=os.environ | environment,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    return process


def resumed(process):
    process.send_signal(signal.SIGCONT)
    return process.communicate()[1], process.returncode


def test_an_input_that_changes_during_the_run(tmp_path, out, fault):
    checkpoint = copy(answer(CASE), tmp_path / "in")
    process = stopped(command(out, checkpoint), fault(at=5, call="write", signal=signal.SIGSTOP))
    time.sleep(0.02)
    with open(checkpoint / "model.safetensors", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    message, status = resumed(process)
    assert status == 2 and "changed while it was being read" in message and list(tmp_path.iterdir()) == [checkpoint]


def test_two_runs_on_one_output(out, fault):
    first = stopped(command(out), fault(at=5, call="write", signal=signal.SIGSTOP))
    try:
        refused(*command(out), "--force", mentions="another mapc is writing")
    finally:
        assert resumed(first)[1] == 0
    assert_same(out, answer(CASE))


def test_a_rerun_keeps_only_files_that_are_finished_and_intact(tmp_path, out, fault):
    killed = dict(env=fault(at=3, call="rename", signal=signal.SIGKILL), status=-signal.SIGKILL)
    cli(*command(out), **killed)
    assert cli_json(*command(out))["files_reused"] == 2
    shutil.rmtree(out)

    cli(*command(out), **killed)
    damaged = next(tmp_path.glob(".*/*/files/*"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    assert cli_json(*command(out))["files_reused"] == 1
    assert_same(out, answer(CASE))
    shutil.rmtree(out)

    cli(*command(out), **killed)
    assert cli_json(*command(out), "--set", "rms_norm_eps=1e-5")["files_reused"] == 0


def test_a_rerun_still_notices_damage_that_a_kept_file_was_made_from(tmp_path, out, fault):
    checkpoint = copy(source(CASE), tmp_path / "in")
    path = next(checkpoint.rglob("mp_rank_00_model_states.pt"))
    raw = bytearray(path.read_bytes())
    raw[raw.index(bits(weights(answer(CASE))["model.embed_tokens.weight"][0])[2])] ^= 1
    path.write_bytes(raw)
    for at in itertools.count(1):
        cli(*command(out, checkpoint), env=fault(at=at, signal=signal.SIGKILL), status=None)
        if not fault.struck():
            break
        assert "checksum" in cli(*command(out, checkpoint), status=2).stderr and not out.exists(), at
    assert at > 5


TRAINER = """
import sys, numpy, mapc
plan = mapc.compile("a -> b: concat(dim=0) over tp", tp=2)
try:
    for rank in range(2):
        state = {f"w{n}": numpy.full((2, 3), int(sys.argv[2]) + rank, "f4") for n in range(2)}
        plan.save(state, sys.argv[1], rank={"tp": rank}, save_id=sys.argv[2])
    plan.finish(sys.argv[1], timeout=0, max_shard_size=sys.argv[3], threads=1)
except (mapc.MapcError, KeyboardInterrupt) as error:
    print(error, file=sys.stderr)
    sys.exit(2)
"""


@pytest.mark.parametrize(
    "kind", ["io", "kill", *(pytest.param(k, marks=pytest.mark.full) for k in ("full", "interrupt"))]
)
@pytest.mark.parametrize("shard_size", ["1GB", pytest.param("50B", marks=pytest.mark.full)])
def test_a_fault_at_every_call_of_save_and_finish(tmp_path, out, fault, kind, shard_size):
    def step_in(folder):
        cli("convert", folder, "--to", "hf", "--force", "--no-sync", "-o", tmp_path / "read")
        values = {tuple(tensor[:, 0].tolist()) for tensor in weights(tmp_path / "read").values()}
        assert len(values) == 1, values
        return {(10, 10, 11, 11): "old", (20, 20, 21, 21): "new"}[values.pop()]

    run(sys.executable, "-c", TRAINER, tmp_path / "old", 10, shard_size)
    for at in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        done = run(
            sys.executable,
            "-B",
            "-c",
            TRAINER,
            copy(tmp_path / "old", out),
            20,
            shard_size,
            env=fault(at=at, **FAULTS[kind]),
            status=None,
        )
        if not fault.struck():
            break
        assert done.returncode in (0, 2, -signal.SIGKILL), done.stderr
        # With some parts missing, the old model is still in the folder. Otherwise the new one can be had.
        is_partial = len(list(out.glob("mapc-parts/*/*.json"))) == 1
        assert step_in(next(out.glob("model*.json"), out / "model.safetensors") if is_partial else out) in (
            ["new"] if done.returncode == 0 else ["old", "new"]
        ), at
    assert at > 25 and step_in(out) == "new"


# torch is imported once. Calls count only in the children, each of which is killed one call later than the last.
RESUMABLE_TRAINER = """
import itertools, os, shutil, sys, torch, mapc
model, folder = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(2, 3))}), sys.argv[1]
optimizer, plan = torch.optim.Adam(model.parameters()), mapc.compile("hf")
def save(path, step):
    model.w.data.fill_(step + 2**-10)
    optimizer.state[model.w] = dict(step=torch.tensor(float(step)), exp_avg=model.w + 1, exp_avg_sq=model.w + 2)
    for dp in range(2):
        given = dict(optimizer=optimizer, state={"seen": (step, dp)}, rank=dict(dp=dp, copies=2), dtype="bfloat16")
        plan.save(model, path, save_id=step, **given)
    plan.finish(path, timeout=0, threads=1)
save(f"{folder}/0", 10)
for at in itertools.count(1):
    shutil.copytree(f"{folder}/0", f"{folder}/{at}")
    if (child := os.fork()) == 0:
        del os.environ["FAULT_CALL"]
        os.environ["FAULT_AT"] = str(at)
        save(f"{folder}/{at}", 20)
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        break
"""


def test_a_kill_at_every_call_leaves_all_of_one_steps_training_state(tmp_path, fault):
    run(sys.executable, "-B", "-c", RESUMABLE_TRAINER, tmp_path, env=fault(call="none", signal=signal.SIGKILL))
    steps = []
    for folder in sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name)):
        weight, state = torch.nn.Parameter(torch.zeros(2, 3)), {}
        optimizer = torch.optim.Adam([weight])
        mapc.compile("hf").load({"w": weight}, folder, optimizer=optimizer, state=state, rank=dict(dp=1, copies=2))
        own = optimizer.state[weight]
        steps.append(step := own["step"].item())
        values = torch.stack([weight, own["exp_avg"] - 1, own["exp_avg_sq"] - 2])
        assert state == {"seen": (step, 1)} and (values == step + 2**-10).all(), folder
    assert steps == sorted(steps) and min(steps.count(10), steps.count(20)) > 10


def test_a_save_checks_space_first(out, fault):
    environment = fault(free_blocks=0, at=1, call="write", errno=errno.EIO)
    done = run(sys.executable, "-B", "-c", TRAINER, out, 10, "1GB", env=environment, status=2)
    assert "not enough space" in done.stderr and not fault.struck()


def test_finish_clears_a_killed_save_and_spares_one_under_way(out, fault):
    killed = fault(at=1, call="write", signal=signal.SIGKILL)
    run(sys.executable, "-B", "-c", TRAINER, out, 10, "1GB", env=killed, status=-signal.SIGKILL)
    assert list(out.glob("mapc-parts/*/*.partial"))
    (later := out / "mapc-parts/30--0").mkdir()
    os.utime(later, (time.time() + 600,) * 2)
    run(sys.executable, "-c", TRAINER, out, 20, "1GB")
    assert list(out.glob("mapc-parts/*")) == [later]


def test_an_earlier_runs_finish_does_not_stand_for_this_ones(out):
    run(sys.executable, "-c", TRAINER, out, 10, "1GB")
    (out / "pytorch_model_ema.bin").write_text("mine")
    one_rank = "import sys, numpy, mapc; plan = mapc.compile('a -> b: concat(dim=0) over tp', tp=2)\n" + (
        "plan.save_async({'w0': numpy.ones((2, 3), 'f4')}, sys.argv[1], rank={'tp': 0}, save_id='10')\n"
        "plan.finish(sys.argv[1], timeout=0.2)"
    )
    assert "RankTimeoutError" in run(sys.executable, "-c", one_rank, out, status=1).stderr
    run(sys.executable, "-c", TRAINER, out, 20, "50B")
    assert (out / "pytorch_model_ema.bin").exists() and not (out / "model.safetensors").exists()


@pytest.mark.parametrize("shard_size", ["1GB", "40kB"])
def test_a_crash_in_place_never_leaves_a_new_config_on_old_weights(out, fault, shard_size):
    for at in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        cli("convert", source("hf-tied"), "--to", "hf", "--no-sync", "-o", out)
        old = {name: (out / name).read_bytes() for name in ["config.json", "model.safetensors"]}
        replace = [
            "convert",
            source(CASE),
            "--to",
            "hf",
            "--max-shard-size",
            shard_size,
            "--force",
            "--no-sync",
            "-o",
            ".",
        ]
        cli(*replace, cwd=out, env=fault(at=at, call="rename", signal=signal.SIGKILL), status=None)
        if not fault.struck():
            break
        is_old = {name: (out / name).exists() and (out / name).read_bytes() == data for name, data in old.items()}
        assert is_old["config.json"] or not is_old["model.safetensors"], at
    assert at > 3
