"""az:// against Microsoft's Azurite on loopback. The endpoint and a key or a signature are always set."""

import base64
import datetime
import fcntl
import os
import re
import subprocess
import uuid

import mapc
import pytest
import torch
from azure.storage.blob import ContainerClient, generate_container_sas
from safetensors.torch import load, save_file
from support import ROOT, answer, assert_same, cli, contents, run, source, write_files
from test_workers import workers

# Installing Azurite takes several times as long as these tests.
pytestmark = pytest.mark.full

VERSION = "3.35.0"
ACCOUNT, KEY, WRONG_KEY = "tester", base64.b64encode(b"the key").decode(), base64.b64encode(b"another key").decode()


def installed_azurite():
    (folder := ROOT / ".venvs/azurite").mkdir(parents=True, exist_ok=True)
    # Other pytest workers may be here at the same time.
    with open(folder / "installed.txt", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read() != VERSION:
            run(
                "npm",
                "install",
                "--prefix",
                folder,
                "--no-audit",
                "--no-fund",
                "--ignore-scripts",
                f"azurite@{VERSION}",
            )
            record.truncate(0)
            record.write(VERSION)
    return folder / "node_modules/.bin/azurite-blob"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with subprocess.Popen(
        [installed_azurite(), "--blobHost", "127.0.0.1", "--blobPort", "0", *options],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = next(found[1] for line in server.stdout if (found := re.search(r"listens on (\S+)", line)))
            yield f"{url}/{ACCOUNT}"
        finally:
            server.kill()


class Container:
    """Reaches the container through Microsoft's own client."""

    def __init__(self, endpoint):
        self.name, self.endpoint = uuid.uuid4().hex, endpoint
        self.client = ContainerClient(endpoint, self.name, {"account_name": ACCOUNT, "account_key": KEY})
        self.client.create_container()

    def url(self, prefix):
        return f"az://{self.name}/{prefix}"

    def upload(self, folder, prefix):
        for name, data in contents(folder).items():
            self.client.upload_blob(f"{prefix}/{name}", data)
        return self.url(prefix)

    def contents(self, prefix):
        names = self.client.list_blob_names(name_starts_with=f"{prefix}/")
        return {name.removeprefix(f"{prefix}/"): self.client.download_blob(name).readall() for name in names}

    def signature(self, permission):
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        return generate_container_sas(ACCOUNT, self.name, KEY, permission=permission, expiry=expiry)


@pytest.fixture
def container(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", KEY)
    # Even a client that overlooked its key would ask nothing but loopback for an identity.
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", endpoint)
    return Container(endpoint)


def instead(**variables):
    """An environment with these in place of the account's name and key."""
    blank = {"account_name": "", "account_key": ""}
    return {f"AZURE_STORAGE_{name.upper()}": value for name, value in (blank | variables).items()}


@pytest.fixture
def large(tmp_path):
    folder = write_files(tmp_path / "large", {"vocab.txt": ""})
    save_file({f"w{n}": torch.randn(1001, 1001) for n in range(3)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("case", ["collie-llama-tp2", "dcp-llama-fsdp3"])
def test_stores_are_read_from_azure(container, out, case):
    cli("convert", container.upload(source(case), "a run/ü"), "--to", "hf", "-o", out)
    assert_same(out, answer(case))


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_large_file_goes_in_blocks_and_an_empty_one_in_none(container, large, out, format):
    options = ["--to", "hf", "--format", format, "--memory", "32MiB", "-o"]
    cli("convert", large, *options, out)
    cli("convert", container.upload(large, "in"), *options, container.url("out"))
    written = container.contents("out")
    assert written == contents(out) and written["vocab.txt"] == b""
    largest = container.client.get_blob_client("out/" + max(written, key=lambda name: len(written[name])))
    assert len(largest.get_block_list()[0]) == 3


def test_force_replaces_a_checkpoint_only_with_a_whole_one(container, out):
    url = container.upload(source("hf-safetensors-sharded"), "out")
    assert "--force" in cli("convert", source("hf-tied"), "--to", "hf", "-o", url, status=2).stderr
    cli("convert", source("mishap-flipped-bit"), "--to", "hf", "--force", "-o", url, status=2)
    assert container.contents("out") == contents(source("hf-safetensors-sharded"))
    for output in (url, out):
        cli("convert", source("hf-tied"), "--to", "hf", "--force", "-o", output)
    assert container.contents("out") == contents(out)


def test_each_way_to_give_the_account(container):
    url, signature = container.upload(answer("hf-tied"), "in"), container.signature("rl")
    blobs = f"BlobEndpoint={container.endpoint}"
    for env in (
        instead(account=ACCOUNT, key=KEY),
        instead(account_name=ACCOUNT, sas_token=signature),
        instead(endpoint="", connection_string=f"AccountName={ACCOUNT};AccountKey={KEY};{blobs};EndpointSuffix=test;"),
        instead(connection_string=f"AccountName={ACCOUNT};AccountKey={KEY}", account_key=WRONG_KEY),
    ):
        cli("inspect", url, env=env)


def test_a_connection_string_with_a_signature_needs_no_account_name(container):
    text = f"BlobEndpoint={container.endpoint};SharedAccessSignature={container.signature('rl')}"
    cli("inspect", container.upload(answer("hf-tied"), "in"), env=instead(connection_string=text))


def test_an_endpoint_may_end_in_a_slash(container):
    cli("inspect", container.upload(answer("hf-tied"), "in"), env={"AZURE_STORAGE_ENDPOINT": f"{container.endpoint}/"})


def test_a_wrong_key_and_a_missing_container_are_refused(container):
    url = container.upload(answer("hf-tied"), "in")
    message = cli("inspect", url, env={"AZURE_STORAGE_ACCOUNT_KEY": WRONG_KEY}, status=2).stderr
    assert "403" in message and "AZURE_STORAGE_ACCOUNT_KEY" in message and WRONG_KEY not in message
    assert "az://missing/in" in cli("inspect", "az://missing/in", status=2).stderr


def test_no_message_repeats_a_signature(container):
    signature = container.signature("rl")
    env = instead(account_name=ACCOUNT, sas_token=signature)
    message = cli("convert", source("hf-tied"), "--to", "hf", "-o", container.url("out"), env=env, status=2).stderr
    secret = max(re.split("%..|/", signature.partition("sig=")[2]), key=len)
    assert "403" in message and secret not in "".join(message.split())


def test_workers_share_a_container(container, out):
    model = container.upload(source("hf-tied"), "in")
    arguments = ["convert", model, "--to", "megatron", "--tp", 2, "-o"]
    cli(*arguments, out)
    assert [status for _, status in workers([*arguments, container.url("out"), "--distributed"], 2)] == [0, 0]
    assert container.contents("out") == contents(out)


def test_python_loads_from_azure_and_saves_to_it(container):
    model = answer("collie-llama-tp2")
    plan, url = mapc.compile("collie.llama", model, tp=2), container.upload(model, "model")
    for rank in ({"tp": 0}, {"tp": 1}):
        state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in plan.shapes(rank).items()}
        plan.load(state, url, rank=rank)
        plan.save(state, container.url("step-1"), rank=rank)
    plan.finish(container.url("step-1"), timeout=5)
    written = container.contents("step-1")
    assert sorted(written) == [".mapc-finished", "config.json", "model.safetensors"]
    assert_same(load(written["model.safetensors"]), model)
