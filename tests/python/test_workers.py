"""`--distributed`: workers that share nothing but storage."""

import os
import signal
import subprocess

import pytest
from support import MAPC, answer, assert_same, bits, cli, contents, copy, refused, source, torchrun, weights

CASE = "collie-llama-tp2"


def command(out, checkpoint=None):
    return [
        "convert",
        checkpoint or source(CASE),
        "--to",
        "hf",
        "--max-shard-size",
        "10kB",
        "--threads",
        "1",
        "--distributed",
        "-o",
        out,
    ]


def workers(arguments, count, names=("RANK", "WORLD_SIZE"), only=None, extra=None):
    def start(rank):
        environment = os.environ | {names[0]: str(rank), names[1]: str(count)} | (extra or {}).get(rank, {})
        return subprocess.Popen(
            [MAPC, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return [
        (process.communicate(timeout=60)[0], process.returncode)
        for process in [start(rank) for rank in only or range(count)]
    ]


def test_under_torchrun_with_a_killed_worker_and_a_rerun(tmp_path, out, fault):
    # Only worker 1 gets the fault, which strikes when it flushes its second file.
    settings = " ".join(f"{key}={value}" for key, value in fault(at=2, call="sync", signal=signal.SIGKILL).items())
    torchrun(
        3,
        "--no-python",
        "sh",
        "-c",
        f'[ $RANK = 1 ] && export {settings}; exec "$@"',
        "sh",
        MAPC,
        *command(out),
        status=1,
    )
    assert fault.struck() and not out.exists()
    finished = {
        path.name: path.stat().st_ino
        for path in tmp_path.glob(".*/*/files/*")
        if len(list(tmp_path.glob(".*/*/receipts/*")))
    }
    assert torchrun(2, "--no-python", MAPC, *command(out)).stdout.count("output ") == 1
    assert_same(out, answer(CASE))
    assert any((out / name).stat().st_ino == inode for name, inode in finished.items())
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("names", [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")])
def test_other_launchers_give_the_bytes_of_one_machine(tmp_path, out, names):
    assert [status for _, status in workers(command(out), 13, names)] == [0] * 13
    cli(*(word for word in command(tmp_path / "alone") if word != "--distributed"))
    assert contents(out) == contents(tmp_path / "alone")


def test_a_dead_worker_is_named_and_one_machine_can_finish(out, fault):
    results = workers([*command(out), "--timeout", 2], 3, extra={2: fault(at=2, call="sync", signal=signal.SIGKILL)})
    assert "no sign of worker 2" in results[0][0] and [status for _, status in results] == [2, 2, -signal.SIGKILL]
    assert not out.exists()
    assert "from an earlier run" in cli(*(word for word in command(out) if word != "--distributed")).stdout
    assert_same(out, answer(CASE))


def test_a_missing_leader_is_named(out):
    assert "no sign of worker 0" in workers([*command(out), "--timeout", 0.5], 2, only=[1])[0][0]


def test_a_checksum_is_verified_across_workers(tmp_path, out):
    checkpoint = copy(source(CASE), tmp_path / "in")
    path = next(checkpoint.rglob("mp_rank_00_model_states.pt"))
    raw = bytearray(path.read_bytes())
    raw[raw.index(bits(weights(answer(CASE))["model.layers.2.mlp.up_proj.weight"][0])[2])] ^= 1
    path.write_bytes(raw)
    for _ in range(2):
        assert all(status == 2 and "checksum" in text for text, status in workers(command(out, checkpoint), 3))
        assert not out.exists()


def test_without_a_launcher_it_says_so(out):
    refused(*command(out), mentions="no rank in the environment")
