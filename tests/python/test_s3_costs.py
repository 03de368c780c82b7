"""The requests and bytes that jobs in S3 take, and output there that resumes."""

import signal
import subprocess
import threading
import time

import mapc
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import MAPC, assert_same, cli, contents
from test_s3 import bucket, large, moto_port  # noqa: F401
from test_workers import workers

# ruff: noqa: F811


def count(bucket, method, word=""):
    return sum(used == method and word in path for used, path, _ in bucket.proxy.requests)


def test_a_split_by_columns_to_s3_fetches_its_input_once(bucket, tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    save_file({f"w{n}": torch.randn(1000, 4000) for n in range(2)}, folder / "model.safetensors")
    (rules := tmp_path / "columns.map").write_text("a -> b: split(dim=1) over tp\n")
    cli("apply", rules, folder, "--tp", 4, "--format", "torch", "-o", out)
    cli("apply", rules, bucket.upload(folder, "in"), "--tp", 4, "--format", "torch", "-o", bucket.url("out"))
    assert bucket.contents("out") == contents(out)
    assert sum(bucket.proxy.answered) < 1.1 * (folder / "model.safetensors").stat().st_size


def test_parts_that_are_made_at_once_add_up_to_each_tensors_checksum(bucket, tmp_path, out):
    save_file({f"w{n}": torch.randn(3001, 1001) for n in range(6)}, tmp_path / "in.safetensors")
    command = ["convert", tmp_path / "in.safetensors", "--to", "hf", "--format", "torch", "--force", "-o"]
    cli(*command, out)
    for _ in range(3):
        cli(*command, bucket.url("out"), timeout=60)
    assert bucket.contents("out") == contents(out)


@pytest.mark.parametrize("rows, is_exact", [(64, True), (9000, False)])
def test_a_rank_keeps_to_its_share_while_the_requests_are_few(bucket, tmp_path, rows, is_exact):
    whole = torch.randn(rows, 2400)
    (folder := tmp_path / "in").mkdir()
    save_file({"w": whole}, folder / "model.safetensors")
    plan = mapc.compile(f"layout b:\n  w: [{rows}, 2400]\na -> b: concat(dim=1) over tp\n", tp=2)
    share = np.zeros((rows, 1200), "f4")
    plan.load({"w": share}, bucket.upload(folder, "in"), rank={"tp": 1})
    assert np.array_equal(share, whole[:, 1200:])
    header = 128 << 10
    assert (sum(bucket.proxy.answered) < 1.05 * share.nbytes + header) == is_exact and count(bucket, "GET") < 100


def test_a_distributed_checkpoint_takes_a_few_requests_for_each_file(bucket, tmp_path, out):
    tensors = {f"w{n}": torch.randn(50, 50) for n in range(200)}
    save_file(tensors, tmp_path / "in.safetensors")
    options = ["--format", "dcp", "--max-shard-size", "600kB"]
    cli("convert", tmp_path / "in.safetensors", "--to", "hf", *options, "-o", tmp_path / "dcp")
    cli("convert", bucket.upload(tmp_path / "dcp", "in"), "--to", "hf", "-o", out)
    assert_same(out, tensors)
    assert count(bucket, "GET", ".distcp") + count(bucket, "HEAD", ".distcp") <= 3 * len(contents(tmp_path / "dcp"))


def stopped(bucket, arguments, how):
    """Runs until the last of three shards is being sent."""
    reached, released = threading.Event(), threading.Event()

    def hold(method, path):
        if method == "PUT" and "model-00003" in path:
            reached.set()
            released.wait(30)

    bucket.proxy.trouble = hold
    process = subprocess.Popen([MAPC, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    assert reached.wait(30)
    process.send_signal(how)
    time.sleep(0.5)
    released.set()
    message = process.communicate(timeout=30)[1]
    bucket.proxy.trouble = lambda method, path: None
    bucket.proxy.requests.clear()
    assert not any(name.startswith("model") for name in bucket.contents("out"))
    return message


def in_shards(source, output, *options):
    return ["convert", source, "--to", "hf", "--max-shard-size", "7MB", "--threads", 1, "-o", output, *options]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_output_resumes(bucket, large, out, how):
    cli(*in_shards(large, out))
    message = stopped(bucket, in_shards(large, bucket.url("out")), how)
    assert how == signal.SIGKILL or "keeps 2 finished files" in message
    assert "2 files from an earlier run" in cli(*in_shards(large, bucket.url("out"))).stdout
    assert bucket.contents("out") == contents(out)
    assert sum(size for _, path, size in bucket.proxy.requests if "partNumber" in path) < 7_000_000
    # A killed run cannot abort the uploads that it had not finished: the last shard's and the index's.
    assert len(bucket.open_uploads()) == (2 if how == signal.SIGKILL else 0)


@pytest.mark.parametrize("change", ["input", "options", "aborted"])
def test_uploads_that_no_longer_hold_are_made_again(bucket, large, out, change):
    stopped(bucket, in_shards(large, bucket.url("out")), signal.SIGINT)
    options = ["--dtype", "float64"] if change == "options" else []
    if change == "input":
        save_file({f"w{n}": torch.randn(1501, 1001) for n in range(3)}, large / "model.safetensors")
    for upload in bucket.open_uploads() if change == "aborted" else []:
        bucket.client.abort_multipart_upload(Bucket=bucket.name, Key=upload["Key"], UploadId=upload["UploadId"])
    assert "earlier run" not in cli(*in_shards(large, bucket.url("out"), *options)).stdout
    cli(*in_shards(large, out, *options))
    assert bucket.contents("out") == contents(out) and bucket.open_uploads() == []


def test_a_worker_beats_at_most_once_a_second(bucket, large):
    began = time.monotonic()
    results = workers(in_shards(large, bucket.url("out"), "--distributed", "--timeout", 3), 2, only=[1])
    assert "no sign of worker 0" in results[0][0]
    # Besides its beats, it says once that it has written, and once that it has failed.
    assert 2 <= count(bucket, "PUT", "worker-1") <= time.monotonic() - began + 3
