"""s3:// against moto on loopback, through a proxy that can misbehave. The endpoint and static keys are always set."""

import http.client
import itertools
import logging
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import mapc
import pytest
import torch
from moto.server import ThreadedMotoServer
from safetensors.torch import save_file
from support import answer, assert_same, cli, contents, source, weights
from test_workers import workers

KEYS = dict(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_PROXY="127.0.0.1",
)


@pytest.fixture(scope="module")
def moto_port():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


class Proxy(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, len(body)))
        trouble = self.server.trouble(self.command, self.path)
        if isinstance(trouble, int):
            return self.send_error(trouble)
        if trouble == "stall":
            self.send_response(400)
            self.end_headers()
            return self.wfile.write(b"<Error><Code>RequestTimeout</Code></Error>")
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        # Pages of two, so that every listing has several.
        upstream.request(self.command, self.path + "&max-keys=2" * ("list-type" in self.path), body, dict(self.headers))
        response = upstream.getresponse()
        data = response.read()
        self.send_response_only(response.status)
        for key, value in response.getheaders():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if trouble == "drop" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *arguments):
        pass


class Bucket:
    def __init__(self, port):
        self.name = uuid.uuid4().hex
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="test",
            aws_secret_access_key="test",
        )
        self.client.create_bucket(Bucket=self.name)
        self.proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
        self.proxy.upstream, self.proxy.requests, self.proxy.trouble = port, [], lambda method, path: None
        threading.Thread(target=self.proxy.serve_forever, daemon=True).start()

    def url(self, prefix):
        return f"s3://{self.name}/{prefix}"

    def upload(self, folder, prefix):
        for name, data in contents(folder).items():
            self.client.put_object(Bucket=self.name, Key=f"{prefix}/{name}", Body=data)
        return self.url(prefix)

    def contents(self, prefix):
        keys = [
            item["Key"]
            for item in self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", [])
        ]
        return {
            key.removeprefix(f"{prefix}/"): self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
            for key in keys
        }

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(moto_port, monkeypatch):
    for key, value in KEYS.items():
        monkeypatch.setenv(key, value)
    bucket = Bucket(moto_port)
    for key in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(key, f"http://127.0.0.1:{bucket.proxy.server_port}")
    yield bucket
    bucket.proxy.shutdown()


@pytest.fixture
def large(tmp_path):
    (folder := tmp_path / "large").mkdir()
    save_file({f"w{n}": torch.randn(1501, 1001) for n in range(3)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "case", ["collie-llama-tp2-pp2", "deepspeed-zero3-dp2", "dcp-llama-fsdp3", "megatron-mixtral-ep2"]
)
def test_stores_are_read_from_s3(bucket, out, case):
    cli("convert", bucket.upload(source(case), "a run/ü"), "--to", "hf", "-o", out)
    assert_same(out, answer(case))


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_large_files_go_in_parts_through_503s_and_dropped_connections(bucket, large, out, format):
    counter = itertools.count()

    def trouble(method, path):
        cut = "drop" if method == "GET" and "?" not in path else "stall" if "partNumber" in path else None
        return {0: 503, 2: cut}.get(next(counter) % 4)

    (plan := large.parent / "turn.map").write_text("a -> b: transpose\n")
    cli("apply", plan, large, "--format", format, "-o", out)
    bucket.proxy.trouble = trouble
    cli("apply", plan, bucket.upload(large, "in"), "--format", format, "--memory", "32MiB", "-o", bucket.url("out"))
    assert bucket.contents("out") == contents(out) and bucket.open_uploads() == []
    parts = [size for method, _, size in bucket.proxy.requests if method == "PUT"]
    assert len(parts) >= 4 and max(parts) == 5 << 20


def test_column_slices_are_read_in_few_requests(bucket, large, out):
    (plan := large.parent / "columns.map").write_text("a -> b: split(dim=1) over tp\n")
    cli("apply", plan, bucket.upload(large, "in"), "--tp", 7, "-o", out)
    assert len([path for method, path, _ in bucket.proxy.requests if method == "GET" and "?" not in path]) <= 8


def test_a_failure_aborts_its_uploads_and_spares_what_force_was_to_replace(bucket, large):
    bucket.upload(answer("hf-tied"), "out")
    assert "--force" in cli("convert", large, "--to", "hf", "-o", bucket.url("out"), status=2).stderr
    bucket.proxy.trouble = lambda method, path: 403 if "partNumber=2" in path else None
    cli("convert", large, "--to", "hf", "--force", "--memory", "32MiB", "-o", bucket.url("out"), status=2)
    bucket.proxy.trouble = lambda method, path: None
    cli("convert", source("mishap-flipped-bit"), "--to", "hf", "--force", "-o", bucket.url("out"), status=2)
    assert bucket.contents("out") == contents(answer("hf-tied")) and bucket.open_uploads() == []
    cli("convert", large, "--to", "hf", "--force", "--max-shard-size", "13MB", "-o", bucket.url("out"))
    assert sorted(bucket.contents("out")) == [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
    ]


def test_workers_share_a_bucket(bucket, out):
    arguments = [
        "convert",
        bucket.upload(source("collie-llama-tp2"), "in"),
        "--to",
        "megatron",
        "--tp",
        2,
        "--pp",
        2,
        "-o",
    ]
    cli(*arguments, out)
    assert [status for _, status in workers([*arguments, bucket.url("out"), "--distributed"], 3)] == [0, 0, 0]
    assert bucket.contents("out") == contents(out)


def test_a_trainer_loads_from_s3_and_saves_to_it(bucket, out):
    plan, model = (
        mapc.compile("collie.llama", answer("collie-llama-tp2"), tp=2),
        bucket.upload(answer("collie-llama-tp2"), "model"),
    )
    for rank in ({"tp": 0}, {"tp": 1}):
        state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in plan.shapes(rank).items()}
        plan.load(state, model, rank=rank)
        plan.save(state, bucket.url("step-1"), rank=rank)
    plan.finish(bucket.url("step-1"), timeout=5)
    out.mkdir()
    for name, data in bucket.contents("step-1").items():
        (out / name).write_bytes(data)
    assert_same(weights(out), answer("collie-llama-tp2"))


def saved_in(bucket):
    plan = mapc.compile("a -> b: concat(dim=0) over tp", tp=4)
    for rank in range(4):
        plan.save({f"w{n}": torch.full((2, 3), rank) for n in range(3)}, bucket.url("step"), rank={"tp": rank})
    bucket.proxy.requests.clear()
    return plan


def test_when_all_ranks_finish_only_one_converts(bucket):
    plan = saved_in(bucket)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: plan.finish(bucket.url("step"), timeout=30, max_shard_size="200B"), range(4)))
    assert len([path for _, path, _ in bucket.proxy.requests if "index.json?uploads" in path]) == 1
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(bucket.contents("step")) == [".mapc-finished", *shards, "model.safetensors.index.json"]


def test_a_dead_finishers_claim_expires(bucket):
    plan = saved_in(bucket)
    folder = next(iter(bucket.contents("step"))).rpartition("/")[0]
    bucket.client.put_object(Bucket=bucket.name, Key=f"step/{folder}/finishing-0", Body=b"1")
    plan.finish(bucket.url("step"), timeout=1)
    assert sorted(bucket.contents("step")) == [".mapc-finished", "model.safetensors"]


def test_a_policy_for_the_folders_contents_is_enough(bucket, out):
    url = bucket.upload(source("hf-tied"), "in")
    bucket.proxy.trouble = lambda method, path: 403 if path.endswith("/in") else None
    cli("convert", url, "--to", "hf", "-o", out)
    assert_same(out, answer("hf-tied"))


def test_an_endpoint_needs_its_scheme(bucket):
    endpoint = {"AWS_ENDPOINT_URL_S3": "", "AWS_ENDPOINT_URL": f"127.0.0.1:{bucket.proxy.server_port}"}
    assert "is not a URL" in cli("inspect", bucket.url("in"), env=endpoint, status=2).stderr


def test_a_listing_that_fails_is_not_an_empty_folder(bucket, out):
    folder = bucket.upload(source("colossalai-llama-tp2"), "run/step")
    bucket.proxy.trouble = lambda method, path: 403 if "list-type" in path else None
    assert "cannot list" in cli("convert", f"{folder}/rank_0.pt", "--to", "hf", "-o", out, status=2).stderr
    assert not out.exists()


@pytest.mark.parametrize("before", [["--tp", 2], ["--pp", 2]])
def test_folder_markers_of_an_earlier_save_are_not_ranks(bucket, out, before):
    command = ["convert", source("hf-safetensors-sharded"), "--to", "megatron", "--force", "-o", bucket.url("out")]
    cli(*command, *before)
    for name in bucket.contents("out"):
        if "/" in name:
            bucket.client.put_object(Bucket=bucket.name, Key=f"out/{name.rpartition('/')[0]}/")
    for after in ([], ["--tp", 2, "--pp", 2]):
        cli(*command, *after)
        cli("convert", bucket.url("out"), "--to", "hf", "--force", "-o", out)
        assert_same(out, answer("hf-safetensors-sharded"))


def test_force_spares_other_objects(bucket):
    bucket.upload(source("hf-tied"), "out")
    bucket.client.put_object(Bucket=bucket.name, Key="out/eval/results.json", Body=b"{}")
    before = bucket.contents("out")
    cli("convert", source("hf-tied"), "--to", "hf", "--force", "-o", bucket.url("out"), status=2)
    assert bucket.contents("out") == before
