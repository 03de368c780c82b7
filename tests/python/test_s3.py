"""s3:// against moto on loopback, through a proxy that can misbehave.

The endpoint and static keys are always set, in variables or in a profile, unless mapc refuses before any request.
"""

import http.client
import itertools
import logging
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import mapc
import pytest
import torch
from hub_server import Handler, Server
from moto.server import ThreadedMotoServer
from safetensors.torch import save_file
from support import answer, assert_same, cli, contents, source, weights, write_files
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
        key, _, region, *_ = self.headers["Authorization"].partition("Credential=")[2].split("/")
        self.server.signers.add((key, region, self.headers["X-Amz-Security-Token"]))
        if self.server.region not in (None, region):
            self.send_response(self.server.wrong_region_status)
            self.send_header("x-amz-bucket-region", self.server.region)
            return self.end_headers()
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
        self.server.answered.append(len(data))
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
        self.proxy.region, self.proxy.signers, self.proxy.answered = None, set(), []
        self.endpoint = f"http://127.0.0.1:{self.proxy.server_port}"
        threading.Thread(target=self.proxy.serve_forever, args=[0.005], daemon=True).start()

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
    for key in [key for key in os.environ if key.startswith("AWS_")]:
        monkeypatch.delenv(key)
    for key, value in KEYS.items():
        monkeypatch.setenv(key, value)
    bucket = Bucket(moto_port)
    for key in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(key, bucket.endpoint)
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


@pytest.mark.parametrize(("status", "stated"), [(301, ""), (400, "us-west-2")])
def test_the_region_is_taken_from_the_servers_reply(bucket, out, status, stated):
    bucket.proxy.region, bucket.proxy.wrong_region_status = "eu-north-1", status
    command = ["convert", bucket.upload(source("hf-safetensors-sharded"), "in"), "--to", "hf", "-o"]
    cli(*command, bucket.url("out"), env={"AWS_REGION": stated})
    assert {region for _, region, _ in bucket.proxy.signers} == {stated or "us-east-1", "eu-north-1"}
    cli(*command, out, env={"AWS_REGION": "eu-north-1"})
    assert bucket.contents("out") == contents(out)


def test_a_stated_region_that_is_no_name_is_not_used(bucket):
    bucket.proxy.region, bucket.proxy.wrong_region_status = "eu/../west", 301
    cli("inspect", bucket.url("in"), status=2)
    assert bucket.proxy.signers == {("test", "us-east-1", None)}


PROFILE_KEYS = "aws_access_key_id = profiled\naws_secret_access_key = se/cr+et=\n"


@pytest.fixture
def profile(bucket, tmp_path, monkeypatch):
    """Names the profile `work` in place of keys and a region, and gives a function that writes its two files."""
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(key)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / ".aws/config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / ".aws/credentials"))
    # Even a client that ignored the profile would ask nothing but loopback for a role.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", bucket.endpoint)
    return lambda config="", credentials="": write_files(
        tmp_path / ".aws", {"config": config, "credentials": credentials}
    )


def signers(bucket, **env):
    bucket.proxy.signers.clear()
    cli("inspect", bucket.upload(source("hf-tied"), "in"), env=env)
    return bucket.proxy.signers


def test_a_profile_gives_keys_a_region_and_an_endpoint(bucket, profile, tmp_path):
    profile(
        "[default]\nregion = us-west-1\n\n# Mine\n"
        f"[profile work]\nregion=eu-west-3\nendpoint_url = {bucket.endpoint}\n",
        "[default]\naws_access_key_id = usual\naws_secret_access_key = x\n"
        f"[work]\n{PROFILE_KEYS}aws_session_token = a==",
    )
    wanted = {("profiled", "eu-west-3", "a==")}
    assert signers(bucket, AWS_ENDPOINT_URL="", AWS_ENDPOINT_URL_S3="") == wanted
    assert signers(bucket, AWS_CONFIG_FILE="", AWS_SHARED_CREDENTIALS_FILE="", HOME=tmp_path) == wanted
    assert signers(bucket, AWS_PROFILE="default") == {("usual", "us-west-1", None)}


def test_a_profiles_file_may_be_named_from_the_home_folder(bucket, profile, tmp_path):
    profile(credentials=f"[work]\n{PROFILE_KEYS}")
    env = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "HOME": tmp_path}
    assert signers(bucket, **env) == {("profiled", "us-east-1", None)}


def test_variables_come_before_the_profile(bucket, profile):
    profile(f"[profile work]\nregion = eu-west-3\n{PROFILE_KEYS}aws_session_token = a\n")
    assert signers(bucket, AWS_DEFAULT_REGION="sa-east-1") == {("profiled", "sa-east-1", "a")}
    assert signers(bucket, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test") == {("test", "eu-west-3", None)}


def test_a_profiles_keys_do_not_take_a_token_from_elsewhere(bucket, profile):
    profile(credentials=f"[work]\n{PROFILE_KEYS}")
    assert signers(bucket, AWS_SESSION_TOKEN="stale") == {("profiled", "us-east-1", None)}


def test_a_profiles_nested_settings_are_not_its_own(bucket, profile):
    profile(f"[profile work]\nregion = eu-west-3\n{PROFILE_KEYS}sts =\n  region = us-west-1\n")
    assert signers(bucket) == {("profiled", "eu-west-3", None)}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[profile work]\nsso_session = mine\n[sso-session mine]\nsso_region = us-east-1", "sso_session"),
        (f"[profile work]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = work\n{PROFILE_KEYS}", "role_arn"),
        ("[profile work]\ncredential_process = true", "credential_process"),
        ("[profile work]\naws_access_key_id = profiled", "no such profile has keys"),
        (f"[profile other]\n{PROFILE_KEYS}", "no such profile has keys"),
        (f"[profile work\n{PROFILE_KEYS}", "cannot read"),
    ],
    ids=["sso", "role", "process", "no-secret", "missing", "malformed"],
)
def test_a_profile_that_cannot_be_followed_is_refused(bucket, profile, config, words):
    profile(config)
    message = " ".join(cli("inspect", bucket.url("in"), status=2).stderr.split())
    assert words in message and "AWS_PROFILE" in message and "export-credentials" in message
    assert "se/cr" not in message and bucket.proxy.requests == []


@pytest.mark.parametrize(("name", "header"), [("default", "profile default"), ("my work", 'profile  "my work"')])
def test_a_profiles_header_is_read_as_aws_reads_it(bucket, profile, name, header):
    profile(f"[{header}]\n{PROFILE_KEYS}")
    assert signers(bucket, AWS_PROFILE=name) == {("profiled", "us-east-1", None)}


def test_a_line_that_continues_a_token_is_refused(bucket, profile):
    profile(credentials=f"[work]\n{PROFILE_KEYS}aws_session_token = a\n  region = eu-west-3\n")
    assert "aws_session_token has a line break" in cli("inspect", bucket.url("in"), status=2).stderr


def test_a_refusal_does_not_repeat_the_token():
    class Refuser(Handler):
        def do_GET(self):
            # S3 sends back the request that it has signed.
            body = (
                "<?xml version='1.0'?><Error><Code>SignatureDoesNotMatch</Code><Message>Check your key.</Message>"
                f"<CanonicalRequest>{self.headers['x-amz-security-token']}</CanonicalRequest></Error>"
            )
            self.send_response(403)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

        def do_HEAD(self):
            self.send_error(404)

    server = Server(Refuser)
    env = dict(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", AWS_SESSION_TOKEN="hidden", AWS_PROFILE="")
    env |= dict(AWS_ENDPOINT_URL=server.url, AWS_ENDPOINT_URL_S3=server.url)
    message = " ".join(cli("inspect", "s3://bucket/in", env=env, status=2).stderr.split())
    server.close()
    assert "SignatureDoesNotMatch: Check your key." in message and "hidden" not in message


def test_a_missing_profile_is_not_ignored_beside_keys(bucket, profile):
    profile(f"[profile wrok]\nendpoint_url = {bucket.endpoint}\n")
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    assert "AWS_PROFILE" in cli("inspect", bucket.upload(source("hf-tied"), "in"), env=keys, status=None).stderr


def test_a_gguf_file_is_one_object(bucket, tmp_path):
    to_gguf = ["convert", source("gguf-llama3-q8_0"), "--to", "gguf", "--quantize", "q8_0", "-o"]
    cli(*to_gguf, local := tmp_path / "model.gguf")
    url = bucket.url("models/model.gguf")
    cli("convert", source("gguf-qwen3-tied-bf16"), "--to", "gguf", "-o", url)
    assert "--force" in cli(*to_gguf, url, status=2).stderr
    assert "does not name one" in cli(*to_gguf, bucket.url("models"), "--force", status=2).stderr
    cli(*to_gguf, url, "--force")
    assert bucket.contents("models") == {"model.gguf": local.read_bytes()} and not bucket.open_uploads()
    assert "no differences" in cli("diff", url, local).stdout
