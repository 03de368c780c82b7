"""What an output may replace, and what a rerun may keep."""

import os
import shutil
import signal
import stat
import subprocess
import time

import pytest
import torch
from safetensors.torch import save_file
from support import MAPC, answer, assert_same, cli, cli_json, contents, copy, refused, source, tiny_model, write_files

CONVERT = ["convert", source("hf-tied"), "--to", "hf"]
RANK_FILE = "mp_rank_00/model_optim_rng.pt"


@pytest.mark.parametrize(
    "names",
    [
        ["latest_checkpointed_iteration.txt", f"release/{RANK_FILE}", f"iter_0050000/{RANK_FILE}"],
        ["iter_0000001/common.pt", "iter_0000002/common.pt"],
        ["model.safetensors", "global_step5/mp_rank_00_model_states.pt"],
        ["model.safetensors", "model.ema.safetensors"],
        ["model.safetensors", "model-00001-of-00001.safetensors", "model.safetensors.index.json"],
        ["model.safetensors", "pytorch_model-00001-of-00002.bin"],
        ["model.best.safetensors"],
        ["model.safetensors", "params.json"],
        ["model.safetensors", "latest"],
        [f"iter_0000500/{RANK_FILE}", "iter_0000500/mp_rank_00/distrib_optim.pt"],
        ["global_step5/mp_rank_00_model_states.pt", "global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt"],
        ["model_epoch1.pt", "model_best.pt"],
        ["model.safetensors", "config.yaml"],
        ["model.safetensors", "modeling_mine.py"],
        ["model.safetensors", "tokenizer_notes.md"],
        ["model.safetensors", "word2vec.model"],
        [f"release/{RANK_FILE}", "release/mp_rank_00/notes.txt"],
        ["release/src/a.c"],
        ["train_tokens.bin"],
        ["tokenizer.json"],
    ],
)
def test_force_spares_all_but_one_checkpoint(out, names):
    write_files(out, dict.fromkeys(names, "mine"))
    refused(*CONVERT, "--force", "-o", out, mentions="no part of a checkpoint")
    assert contents(out) == dict.fromkeys(names, b"mine")


def test_a_path_through_a_missing_folder_is_refused(tmp_path, out):
    write_files(out, {"notes.txt": "mine"})
    assert "`..` after" in cli(*CONVERT, "--force", "-o", tmp_path / "new/../out", status=2).stderr


def test_force_does_not_follow_a_link_to_another_runs_step(tmp_path, out):
    write_files(tmp_path / "run/release", {RANK_FILE: "mine"})
    out.mkdir()
    (out / "release").symlink_to(tmp_path / "run/release")
    refused(*CONVERT, "--force", "-o", ".", cwd=out, mentions="release/")
    assert contents(tmp_path / "run")


@pytest.mark.parametrize("in_place", [False, True])
def test_force_replaces_what_was_carried_unless_it_was_edited(tmp_path, out, in_place):
    model = copy(source("hf-tied"), tmp_path / "model")
    write_files(model, {"README.md": "card", "code/layers.py": "pass"})
    out.mkdir()
    where = dict(cwd=out if in_place else tmp_path)
    cli("convert", model, "--to", "hf", "-o", out, **where)
    (out / "README.md").write_text("mine")
    refused(*CONVERT, "--force", "-o", out, mentions="README.md", **where)
    (out / "README.md").write_text("card")
    cli(*CONVERT, "--force", "-o", out, **where)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]


def test_force_replaces_an_output_that_has_no_record_of_its_files(tmp_path, out):
    model = write_files(copy(source("hf-tied"), tmp_path / "model"), {"modeling_x.py": "pass", "LICENSE": "MIT"})
    copy(model, out)
    cli("convert", model, "--to", "hf", "--force", "-o", out)


def test_nothing_that_the_command_reads_is_replaced(tmp_path, out):
    copy(source("hf-tied"), out)
    (text := tmp_path / "my.map").write_text("layout b:\n  w: [8, 8]\na -> b: rename\n")
    before = contents(tmp_path)
    for command in [
        [*CONVERT, "--config", out / "config.json", "-o", out],
        [*CONVERT, "--base", out, "-o", out],
        ["infer", source("hf-tied"), out, "-o", out / "pytorch_model.bin"],
        ["compile", text, "--config", out, "-o", text],
        ["compile", text, "--config", out, "-o", out / "config.json"],
    ]:
        refused(*command, "--force", mentions="holds the input")
    assert contents(tmp_path) == before


def paused_at(fault, command, **moment):
    """Starts mapc, and returns once it has stopped itself at that call to storage."""
    environment = os.environ | fault(signal=signal.SIGSTOP, **moment)
    process = subprocess.Popen([MAPC, *map(str, command)], env=environment, stderr=subprocess.PIPE, text=True)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return process


@pytest.mark.parametrize("before", ["nothing", "older"])
def test_a_file_that_arrives_at_any_moment_survives(tmp_path, out, fault, before):
    statuses = set()
    for at in range(1, 1000):
        shutil.rmtree(out, ignore_errors=True)
        if before == "older":
            copy(source("hf-safetensors-sharded"), out)
        process = paused_at(fault, [*CONVERT, "--force", "--threads", 1, "-o", out], at=at)
        if not fault.struck():
            break
        write_files(out, {"eval/results.json": "mine"})
        process.send_signal(signal.SIGCONT)
        statuses.add(process.wait())
        assert (out / "eval/results.json").read_text() == "mine", at
    assert process.wait() == 0 and statuses == {0, 2}


def test_a_checkpoint_that_arrives_during_the_copy_is_not_replaced(out, fault):
    copy(answer("hf-tied"), out)
    process = paused_at(fault, [*CONVERT, "--force", "-o", out], at=1)
    (out / "model.safetensors").write_text("newer")
    process.send_signal(signal.SIGCONT)
    assert "has changed" in process.communicate()[1] and (out / "model.safetensors").read_text() == "newer"


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_a_folder_keeps_its_mode_and_group(out, mode):
    out.mkdir()
    group = max(os.getgroups() or [os.getegid()]) if os.geteuid() else 4321
    os.chown(out, -1, group)
    out.chmod(mode)
    for options in ([], ["--force"]):
        cli(*CONVERT, *options, "-o", out)
        assert (stat.S_IMODE(out.stat().st_mode), out.stat().st_gid) == (mode, group)
        assert not mode & stat.S_ISGID or (out / "model.safetensors").stat().st_gid == group


def test_lost_and_found_and_empty_folders_stay(out):
    (out / "logs").mkdir(parents=True)
    cli(*CONVERT, "-o", out)
    write_files(out, {"lost+found/#12": "recovered"})
    cli(*CONVERT, "--force", "-o", out)
    assert (out / "lost+found/#12").exists() and (out / "logs").is_dir()


def test_a_result_that_cannot_be_printed_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run([MAPC, "inspect", source("hf-tied"), "--json"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and b"could not be printed" in done.stderr


def interrupt(fault, command, out):
    """Leaves some finished files behind."""
    cli(*command, env=fault(at=4, call="rename", signal=signal.SIGKILL), status=-signal.SIGKILL)
    assert list(out.parent.glob(".*.mapc-partial/*/receipts/*"))


def test_a_rerun_keeps_nothing_of_another_step_with_the_same_sizes_and_times(tmp_path, out, fault):
    for step in (1, 2):
        (folder := tmp_path / f"step-{step}").mkdir()
        save_file({f"w{n}": torch.full((64, 64), float(step)) for n in range(8)}, folder / "model.safetensors")
        os.utime(folder / "model.safetensors", (1e9, 1e9))
    (last := tmp_path / "last").symlink_to("step-1")
    command = ["convert", last, "--to", "hf", "--max-shard-size", "20kB", "--threads", 1, "--memory", "8KiB", "-o", out]
    interrupt(fault, command, out)
    last.unlink()
    last.symlink_to("step-2")
    assert cli_json(*command)["files_reused"] == 0
    assert_same(out, tmp_path / "step-2")


def test_a_rerun_keeps_nothing_from_before_two_ranks_were_swapped(tmp_path, out, fault):
    model, ranks = tiny_model("llama", tmp_path / "model", vocab_size=102), tmp_path / "in/release"
    cli("convert", model, "--to", "megatron", "--tp", 2, "--set", "make_vocab_size_divisible_by=1", "-o", ranks.parent)
    now = time.time()
    for file in ranks.glob("*/*"):
        os.utime(file, (now, now))

    def swap():
        for old, new in (("00", "x"), ("01", "00"), ("x", "01")):
            (ranks / f"mp_rank_{old}").rename(ranks / f"mp_rank_{new}")

    command = ["convert", ranks.parent, "--to", "hf", "--max-shard-size", "20kB", "--threads", 1, "-o", out]
    swap()
    interrupt(fault, [*command, "--memory", "8KiB"], out)
    swap()
    cli(*command)
    assert_same(out, model)
