"""hf:// against a hub on loopback. HF_ENDPOINT and HF_HOME are always set."""

import datetime
import ipaddress
import itertools
import json
import os
import signal
import ssl
import sys
from dataclasses import replace

import mapc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hub_server import STRANGERS_TOKEN, TOKEN, Hub, Reply, Server, Tunnel, error, ranged, rate_limit
from safetensors.torch import save
from support import CORPUS, answer, assert_same, cli, cli_json, contents, copy, refused, run, source, write_files
from test_workers import workers

CASE, NAME, MODEL = "hf-safetensors-sharded", "org/model", "hf://org/model"
SHARD = "model-00002-of-00003.safetensors"


def point_at(hub, home, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(home))
    hub.commit = hub.publish(NAME, contents(source(CASE)))


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def hub(home, monkeypatch):
    """Has `CASE` as `MODEL`."""
    hub = Hub()
    point_at(hub, home, monkeypatch)
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def large():
    return {f"w{n}": torch.randn(1001, 1001) for n in range(3)}


def publish(hub, name, folder):
    hub.publish(name, contents(folder))
    return f"hf://{name}"


def converts(model, out, case=CASE, **kwargs):
    done = cli("convert", model, "--to", "hf", "--force", "-o", out, **kwargs)
    assert_same(out, answer(case))
    return done


def said(*arguments, **kwargs):
    """The message of a refusal, on one line."""
    done = cli(*arguments, status=2, **kwargs)
    return " ".join((done.stdout + done.stderr).split())


# Wherever something is read


@pytest.mark.parametrize(
    "case", [CASE, "hf-bin-sharded", "collie-llama-tp2-pp2", "dcp-llama-fsdp3", "report-sentence-modules"]
)
def test_a_model_on_the_hub_converts_as_its_folder_does(hub, tmp_path, out, case):
    folder = write_files(copy(source(case), tmp_path / "folder"), {"vocab.txt": "", "a #1 ü%20?.py": "pass\n"})
    cli("convert", folder, "--to", "hf", "-o", tmp_path / "wanted")
    cli("convert", publish(hub, "org/other", folder), "--to", "hf", "-o", out)
    assert contents(out) == contents(tmp_path / "wanted")


def test_a_folder_or_a_file_in_a_model(hub, out):
    model = publish(hub, "org/run", CORPUS / "hf-tied")
    converts(f"{model}/input/", out, "hf-tied")
    converts(f"{model}@main/expected/model.safetensors", out, "hf-tied")
    assert "there are case.json, expected" in said("inspect", f"{model}/inputs")


def test_the_base_lends_its_weights_and_files(hub, tmp_path, out):
    case = CORPUS / "lora-merge-dora-llama"
    base = write_files(copy(case / "input", tmp_path / "base"), {"tokenizer.json": "{}"})
    merge = ["--to", "hf", "--lora", "merge", "-o"]
    cli("convert", case / "adapter", "--base", base, *merge, tmp_path / "wanted")
    adapter = publish(hub, "org/adapter", case / "adapter")
    cli("convert", adapter, "--base", publish(hub, "org/base", base), *merge, out)
    assert contents(out) == contents(tmp_path / "wanted") and "tokenizer.json" in contents(out)


@pytest.mark.parametrize("file", ["", "/config.json"])
def test_a_config_is_read_without_the_weights(hub, tmp_path, out, file):
    case = "collie-llama-tp2"
    hub.publish(NAME, contents(answer(case)) | {"tokenizer.json": b"{}"})
    (copy(source(case), tmp_path / "run") / "config.json").unlink()
    cli("convert", tmp_path / "run", "--config", MODEL + file, "--to", "hf", "-o", out)
    assert_same(out, answer(case))
    assert (out / "tokenizer.json").exists() == (file == "")
    for config, plan in ((MODEL + file, "got.plan"), (answer(case), "wanted.plan")):
        cli("compile", "collie.llama", "--config", config, "--tp", 2, "-o", tmp_path / plan)
    assert (tmp_path / "got.plan").read_bytes() == (tmp_path / "wanted.plan").read_bytes()
    assert hub.downloads() == []


@pytest.mark.parametrize("file", ["", "/config.json"])
def test_quantize_like(hub, out, file):
    case = "quant-ct-fp8-channel-llama"
    like = publish(hub, "org/fp8", answer(case)) + file
    cli("convert", source(case), "--to", "hf", "--quantize-like", like, "-o", out)
    assert_same(out, answer(case))


def test_diff_check_and_average(hub, out):
    hub.publish(NAME, contents(source("hf-tied")), "tied")
    assert "no differences" in cli("diff", MODEL, answer(CASE)).stdout
    assert "lm_head" in cli("diff", MODEL, f"{MODEL}@tied", status=1).stdout
    cli("check", MODEL)
    cli("average", MODEL, publish(hub, "org/same", answer(CASE)), "-o", out)
    assert_same(out, answer(CASE))


def test_workers_read_one_commit(hub, out):
    arguments = ["convert", f"{MODEL}@{hub.commit}", "--to", "hf", "--max-shard-size", "20kB", "--distributed"]
    assert [status for _, status in workers([*arguments, "-o", out], 2)] == [0, 0]
    assert_same(out, answer(CASE))


def test_python_compiles_loads_and_converts(hub, out):
    plan = mapc.compile("megatron.llama", config=MODEL, tp=2)
    rank = {"tp": 1}
    got, wanted = (
        {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in plan.shapes(rank).items()} for _ in "ab"
    )
    plan.load(got, MODEL, rank=rank)
    plan.load(wanted, source(CASE), rank=rank)
    assert_same(got, wanted)
    mapc.convert(MODEL, to="hf", output=out)
    assert_same(out, answer(CASE))
    with pytest.raises(mapc.MapcError, match=f"write {MODEL}"):
        plan.load(got, NAME, rank=rank)


def test_python_does_not_write_to_the_hub(hub):
    plan = mapc.compile("a -> b: concat(dim=0) over tp", tp=2)
    with pytest.raises(mapc.MapcError, match="only reads from the hub"):
        plan.save({"w": torch.ones(2, 3)}, MODEL, rank={"tp": 0})
    with pytest.raises(mapc.MapcError, match="only reads from the hub"):
        plan.finish(MODEL, timeout=0.1)
    assert hub.requests == []


def test_python_loads_only_its_share_and_sees_a_branch_move(hub, large):
    plan = mapc.compile("a -> b: concat(dim=0) over tp", tp=7)
    for sign in (1, -1):
        hub.publish(NAME, {"model.safetensors": save({name: sign * tensor for name, tensor in large.items()})})
        hub.requests.clear()
        state = {name: torch.zeros(143, 1001) for name in large}
        plan.load(state, MODEL, rank={"tp": 2})
        assert_same(state, {name: sign * tensor[286:429] for name, tensor in large.items()})
        assert sum(request.sent for request in hub.downloads()) < 2 << 20


def test_the_default_output_is_in_the_working_folder(hub, tmp_path):
    cli("convert", f"{MODEL}@{hub.commit}", "--to", "hf", cwd=tmp_path)
    hub.publish("org/Qwen2.5-0.5B", contents(source(CASE)))
    cli("convert", "hf://org/Qwen2.5-0.5B", "--to", "megatron", "--tp", 2, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Qwen2.5-0.5B-megatron-tp2", "model-hf"]
    assert_same(tmp_path / "model-hf", answer(CASE))


def test_the_default_output_of_a_mean_is_in_the_working_folder(hub, tmp_path):
    cli("average", MODEL, MODEL, cwd=tmp_path)
    assert_same(tmp_path / "model-average", answer(CASE))


@pytest.mark.parametrize(
    "command",
    [["convert", source(CASE), "--to", "hf"], ["compile", "megatron.llama", "--config", source(CASE)]],
    ids=lambda command: command[0],
)
def test_the_hub_is_not_written(hub, command):
    assert "mapc only reads from the hub" in said(*command, "-o", "hf://org/new")
    assert hub.requests == []


# What is fetched


@pytest.mark.parametrize("command", [["inspect"], ["convert", "--to", "hf", "--dry-run"]], ids=lambda words: words[0])
def test_headers_alone_are_fetched(hub, large, tmp_path, command):
    vocabulary = json.dumps({str(n): n for n in range(50_000)}).encode()
    hub.publish(NAME, {"model.safetensors": save(large), "vocab.json": vocabulary, "helper.py": b"#" * (1 << 20)})
    cli(*command, MODEL, cwd=tmp_path)
    assert len(hub.downloads()) == 1 and sum(request.sent for request in hub.requests) < 200_000
    assert list(tmp_path.iterdir()) == []


def test_a_conversion_streams_by_ranges_and_keeps_no_copy(hub, home, large, tmp_path, out):
    hub.publish(NAME, {"model.safetensors": (file := save(large))})
    cli("convert", MODEL, "--to", "hf", "--memory", "4MiB", "-o", out, cwd=tmp_path, env={"TMPDIR": tmp_path})
    assert_same(out, large)
    sizes = [request.sent for request in hub.downloads()]
    assert max(sizes) <= 4 << 20 and sum(sizes) < 1.1 * len(file)
    # The hub limits its own requests, and not those to its CDN.
    assert len(hub.requests) - len(sizes) == 2
    assert list(home.iterdir()) == [] and list(tmp_path.iterdir()) == [out]


def test_503s_dropped_connections_and_expired_links_are_overcome(hub, large, out):
    hub.publish(NAME, {"model.safetensors": save(large)})
    counter = itertools.count()

    def trouble(request, reply):
        count = next(counter)
        if count in (5, 10):
            hub.expire_links()
        if count in (0, 3):
            return rate_limit(0) if count == 0 else Reply(503)
        return replace(reply, cut=len(reply.body) // 2) if reply.status == 206 and count % 2 else None

    hub.trouble = trouble
    cli("convert", MODEL, "--to", "hf", "--memory", "4MiB", "--threads", 1, "-o", out)
    assert_same(out, large)
    assert [request.method for request in hub.requests].count("HEAD") == 3


def test_a_list_of_files_that_breaks_off_is_asked_for_again(hub, out):
    hub.trouble = lambda request, reply: None if hub.requests else replace(reply, cut=20)
    converts(MODEL, out)


def test_a_mirror_may_send_small_files_whole(hub, out):
    hub.trouble = lambda request, reply: (
        hub.from_hub(replace(request, headers={})) if request.host == "hub" and reply.status == 206 else None
    )
    converts(MODEL, out)


def test_another_range_than_the_one_asked_for_is_refused(hub, large, out):
    hub.publish(NAME, {"model.safetensors": (file := save(large))})

    def trouble(request, reply):
        if request.host == "cdn":
            return ranged(replace(request, headers={"range": f"bytes=0-{len(reply.body) - 1}"}), file, {})

    hub.trouble = trouble
    refused("convert", MODEL, "--to", "hf", "-o", out, mentions="does not send the range")


def test_a_renamed_model_is_followed(hub, out):
    hub.renamed["old/name"] = NAME
    hub.private.add(NAME)
    converts("hf://old/name", out, env={"HF_TOKEN": TOKEN})


# Revisions


@pytest.mark.parametrize(
    ("revision", "spelled"), [("v1.0", "v1.0"), ("refs/pr/3", "refs/pr/3"), ("fix/rope", "fix%2Frope"), ("x", None)]
)
def test_a_revision_is_a_branch_a_tag_a_pull_request_or_a_commit(hub, out, revision, spelled):
    commit = hub.publish(NAME, contents(source("hf-tied")), revision)
    converts(f"{MODEL}@{spelled or commit}", out, "hf-tied")
    assert commit in cli_json("inspect", f"{MODEL}@{spelled or commit}")["description"]


@pytest.mark.parametrize("options", [[], ["--base", MODEL], ["--config", MODEL]], ids=["alone", "base", "config"])
def test_the_revision_is_fixed_when_it_is_opened(hub, out, options):
    def push(request, reply):
        hub.publish(NAME, contents(source("hf-tied")) | {"tokenizer.json": b"{}"})

    hub.trouble = push
    cli("convert", MODEL, *options, "--to", "hf", "-o", out)
    assert_same(out, answer(CASE))
    assert not (out / "tokenizer.json").exists()
    converts(MODEL, out, "hf-tied")


def test_a_config_and_its_tokenizer_are_of_one_commit(hub, out):
    hub.publish(NAME, contents(answer(CASE)) | {"tokenizer.json": b'{"is": "first"}'})

    def push(request, reply):
        hub.publish(NAME, contents(answer("hf-tied")) | {"tokenizer.json": b'{"is": "second"}'})

    hub.trouble = push
    cli("convert", source(CASE), "--config", MODEL, "--to", "hf", "-o", out)
    assert (out / "tokenizer.json").read_text() == '{"is": "first"}'


def test_a_mirror_that_serves_another_commit_is_refused(hub, out):
    def trouble(request, reply):
        if "X-Repo-Commit" in reply.headers:
            return replace(reply, headers=reply.headers | {"X-Repo-Commit": "0" * 40})

    hub.trouble = trouble
    refused("convert", MODEL, "--to", "hf", "-o", out, mentions="changed while")


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_killed_run_resumes_only_on_the_same_commit(hub, large, out, fault, has_moved):
    hub.publish(NAME, {"model.safetensors": (file := save(large))})
    command = ["convert", MODEL, "--to", "hf", "--max-shard-size", "5MB", "--threads", 1, "-o", out]
    cli(*command, env=fault(at=3, call="sync", signal=signal.SIGKILL), status=-signal.SIGKILL)
    wanted = {name: -tensor for name, tensor in large.items()} if has_moved else large
    hub.publish(NAME, {"model.safetensors": save(wanted)})
    hub.requests.clear()
    cli(*command)
    assert_same(out, wanted)
    assert (sum(request.sent for request in hub.downloads()) >= len(file)) == has_moved


# The cache


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    """An HF_HOME into which the hub's own client has downloaded `MODEL`."""
    hub, home = Hub(), tmp_path_factory.mktemp("downloaded")
    hub.private.add(NAME)
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_at(hub, home, monkeypatch)
        script = f"import huggingface_hub; huggingface_hub.snapshot_download('{NAME}')"
        run(sys.executable, "-c", script, env={"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_TELEMETRY": 1})
    hub.close()
    return home


@pytest.fixture
def snapshot(hub, home, downloaded):
    run("cp", "--archive", downloaded / "hub", home)
    return home / "hub/models--org--model/snapshots" / hub.commit


def test_the_hubs_own_client_agrees_with_the_server(snapshot):
    assert contents(snapshot) == contents(source(CASE))


def test_only_files_that_the_cache_lacks_are_fetched(hub, home, snapshot, out):
    converts(MODEL, out)
    assert len(hub.requests) == 1
    (snapshot / SHARD).resolve().unlink()
    before = contents(home)
    converts(MODEL, out)
    assert [request.sent for request in hub.downloads()] == [(source(CASE) / SHARD).stat().st_size]
    assert contents(home) == before


def test_the_cache_of_an_older_commit_is_not_used(hub, snapshot, out):
    hub.publish(NAME, contents(answer("hf-tied")))
    converts(MODEL, out, "hf-tied")


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_the_cache_alone_is_used(hub, snapshot, out, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert "only the local cache's files" in converts(MODEL, out).stderr
    converts(f"{MODEL}@{hub.commit}", out)
    for model in (f"{MODEL}@v2", "hf://org/other"):
        assert "HF_HUB_OFFLINE is set" in said("inspect", model)
    assert hub.requests == []


def test_offline_a_file_that_the_cache_lacks_is_blamed_on_the_cache(hub, snapshot, out):
    (snapshot / SHARD).unlink()
    refused("convert", MODEL, "--to", "hf", "-o", out, env={"HF_HUB_OFFLINE": 1}, mentions=[SHARD, "cache"])
    for file in snapshot.glob("model*"):
        file.unlink()
    assert "the local cache has no weights" in said("inspect", MODEL, env={"HF_HUB_OFFLINE": 1})
    assert hub.requests == []


@pytest.mark.parametrize("answer", [Reply(503, {"Retry-After": 0}), rate_limit(200)], ids=["down", "limit"])
def test_a_cached_model_is_used_while_the_hub_cannot_be(hub, snapshot, out, answer):
    hub.trouble = lambda request, reply: answer
    converts(f"{MODEL}@{hub.commit}", out)


def test_where_the_cache_is(hub, home, snapshot, tmp_path):
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/huggingface").symlink_to(home)
    nowhere = {"HF_HUB_OFFLINE": 1, "HF_HOME": "", "XDG_CACHE_HOME": "", "HOME": tmp_path / "empty"}
    cli("inspect", MODEL, env=nowhere, status=2)
    for place in (
        {"HF_HUB_CACHE": home / "hub", "HF_HOME": tmp_path},
        {"HF_HOME": "~/.cache/huggingface", "HOME": tmp_path},
        {"XDG_CACHE_HOME": tmp_path / ".cache"},
        {"HOME": tmp_path},
    ):
        cli("inspect", MODEL, env=nowhere | place)


def test_force_does_not_replace_the_cached_input(hub, snapshot):
    cli("convert", MODEL, "--to", "hf", "--force", "-o", snapshot, status=2)
    assert contents(snapshot) == contents(source(CASE))


# The token


def tokens_seen(hub, host):
    return {request.headers.get("authorization") for request in hub.requests if request.host == host}


def test_where_the_token_comes_from(hub, home, tmp_path):
    write_files(home, {"token": f"{TOKEN}\n"})
    write_files(tmp_path, {"token": STRANGERS_TOKEN})
    for env, wanted in (
        ({}, f"Bearer {TOKEN}"),
        ({"HF_TOKEN": ""}, f"Bearer {TOKEN}"),
        ({"HF_TOKEN": STRANGERS_TOKEN}, f"Bearer {STRANGERS_TOKEN}"),
        ({"HF_TOKEN_PATH": tmp_path / "token"}, f"Bearer {STRANGERS_TOKEN}"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}, None),
    ):
        hub.requests.clear()
        cli("inspect", MODEL, env=env)
        assert tokens_seen(hub, "hub") == {wanted}, env


@pytest.mark.parametrize("tells_size", [True, False])
def test_the_token_stays_on_the_hub(hub, out, tells_size):
    def trouble(request, reply):
        if not tells_size:
            reply.headers.pop("X-Linked-Size", None)

    hub.gated.add(NAME)
    hub.trouble = trouble
    done = converts(MODEL, out, env={"HF_TOKEN": TOKEN})
    assert tokens_seen(hub, "hub") == {f"Bearer {TOKEN}"} and tokens_seen(hub, "cdn") == {None}
    assert TOKEN not in done.stdout + done.stderr + str(contents(out))


@pytest.mark.parametrize("status", [200, 400, 401, 403, 404, 429, 500])
def test_no_message_repeats_the_token(hub, status):
    hub.trouble = lambda request, reply: error(status, request.headers["authorization"], **{"Retry-After": 0})
    for options in ([], ["--json"]):
        message = said("inspect", MODEL, *options, env={"HF_TOKEN": TOKEN})
        assert MODEL in message and TOKEN not in message


def test_no_message_repeats_a_malformed_token_a_password_or_a_signature(hub):
    message = said("inspect", MODEL, env={"HF_TOKEN": f"{TOKEN}\nsecond line"})
    assert "HF_TOKEN" in message and TOKEN not in message and hub.requests == []
    hub.trouble = lambda request, reply: Reply(404) if request.host == "cdn" else None
    message = said("inspect", MODEL)
    assert hub.cdn.url in message and "signed" not in message
    hub.trouble = lambda request, reply: Reply(400)
    message = said("inspect", MODEL, env={"HF_ENDPOINT": hub.url.replace("//", "//me:secret@")})
    assert hub.url in message and "secret" not in message


# Messages


@pytest.mark.parametrize(
    ("model", "token", "words"),
    [
        ("org/gated", "", ["org/gated is gated", "accept its terms", "set HF_TOKEN"]),
        ("org/gated", STRANGERS_TOKEN, ["org/gated is gated", "accept its terms", "is valid"]),
        ("org/private", "", ["not found on the hub, or is private", "set HF_TOKEN"]),
        ("org/missing", TOKEN, ["not found on the hub, or is private", "check the name"]),
        ("org/model@v9", "", ["has no revision `v9`"]),
        ("org/model", "hf_Revoked", ["does not accept the token"]),
        ("model", "", ["is not a model's name", "hf://org/name"]),
    ],
)
def test_each_refusal_has_its_own_message(hub, model, token, words):
    for name, kind in (("org/gated", hub.gated), ("org/private", hub.private)):
        kind.add(name)
        publish(hub, name, source(CASE))
    message = said("inspect", f"hf://{model}", env={"HF_TOKEN": token})
    assert all(word in message for word in words), message


@pytest.mark.parametrize("option", ["--base", "--config", "--quantize-like"])
def test_an_option_keeps_the_hubs_message(hub, out, option):
    hub.gated.add(NAME)
    command = ["convert", source(CASE), "--to", "hf", "-o", out, option]
    refused(*command, MODEL, mentions=["is gated", "accept its terms"])
    refused(*command, "hf://org/missing", mentions=["not found", "check the name"])


def test_a_config_that_the_model_lacks_is_named(hub, out):
    hub.publish(NAME, {"model.safetensors": (answer(CASE) / "model.safetensors").read_bytes()})
    refused("convert", source(CASE), "--config", MODEL, "--to", "hf", "-o", out, mentions="config.json")


def test_a_disabled_model(hub):
    hub.trouble = lambda request, reply: error(403, "Access to this resource is disabled.")
    assert "has been disabled" in said("inspect", MODEL)


@pytest.mark.parametrize("host", ["hub", "cdn"])
def test_a_long_rate_limit_is_told_and_not_waited_for(hub, out, host):
    hub.trouble = lambda request, reply: rate_limit(287) if request.host == host else None
    refused("convert", MODEL, "--to", "hf", "-o", out, mentions=["rate limit", "287 s", "HF_TOKEN"])


@pytest.mark.parametrize("file", ["config.json", "prompt_format.json"])
def test_a_file_whose_request_fails_once_is_not_passed_over(hub, out, file):
    hub.publish(NAME, contents(source(CASE)) | {"prompt_format.json": b"{}"})
    failures = [rate_limit(200)]
    hub.trouble = lambda request, reply: failures.pop() if failures and request.path.endswith(file) else None
    refused("convert", MODEL, "--to", "hf", "-o", out, mentions="rate limit")


def test_a_server_error_does_not_wait_for_a_limit_that_is_not_reached(hub, out):
    # The hub puts this header on every reply.
    hub.trouble = lambda request, reply: None if hub.requests else Reply(502, {"RateLimit": '"api";r=499;t=287'})
    converts(MODEL, out)


@pytest.mark.parametrize("option", [None, "--base", "--config", "--quantize-like"])
def test_a_bare_name_gets_a_hint_and_no_request(hub, tmp_path, option):
    def arguments(name):
        return ["convert", "--to", "hf", "--dry-run", *([source(CASE), option, name] if option else [name])]

    for name in (NAME, f"{NAME}@v1"):
        assert f"write hf://{name}" in said(*arguments(name), cwd=tmp_path)
    assert f"write hf://{NAME}" in said(*arguments(f"hf:/{NAME}"), cwd=tmp_path)
    assert "hf://org/name" in said(*arguments(f"https://huggingface.co/{NAME}"))
    assert hub.requests == []


def test_a_path_that_looks_like_a_name_is_a_path(hub, tmp_path, out):
    copy(source("hf-tied"), tmp_path / NAME)
    converts(NAME, out, "hf-tied", cwd=tmp_path)
    assert "hf://" not in said("inspect", "org/mistyped", cwd=tmp_path)
    assert hub.requests == []


def test_an_endpoint_that_is_not_a_hub(hub):
    assert "HF_ENDPOINT is not a URL" in said("inspect", MODEL, env={"HF_ENDPOINT": hub.url.removeprefix("http://")})
    hub.trouble = lambda request, reply: Reply(200, body=b"<html>Sign in to this network</html>")
    assert "is not a list of a model's files" in said("inspect", MODEL)
    hub.trouble = lambda request, reply: Reply(307, {"Location": request.path})
    assert "redirects more than" in said("inspect", MODEL)


def test_a_listed_name_cannot_leave_the_output(hub, out):
    hub.publish(NAME, contents(source(CASE)) | {"../escaped.py": b"pass"})
    refused("convert", MODEL, "--to", "hf", "-o", out, mentions="is not a list of a model's files")


def test_an_endpoint_may_have_a_path(hub, out):
    def trouble(request, reply):
        if request.path.startswith("/mirror/"):
            return hub.from_hub(replace(request, path=request.path.removeprefix("/mirror")))

    hub.trouble = trouble
    converts(MODEL, out, env={"HF_ENDPOINT": f"{hub.url}/mirror/"})
    assert hub.requests[0].path == "/mirror/api/models/org/model/revision/main"


# Certificates and proxies


def certificate(path):
    """Writes a self-signed certificate for 127.0.0.1, with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={path.stem}"), datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


@pytest.fixture
def secure_hub(home, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate(home / "hub.pem"))
    hub = Hub(tls)
    point_at(hub, home, monkeypatch)
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "hub.pem"))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    yield hub
    hub.close()


def test_https_trusts_the_systems_certificates_and_no_others(secure_hub, tmp_path, out):
    assert "certificate" in said("inspect", MODEL, env={"SSL_CERT_FILE": certificate(tmp_path / "other.pem")})
    assert secure_hub.requests == []
    converts(MODEL, out)


def test_https_is_not_left_for_http(hub, secure_hub):
    secure_hub.trouble = lambda request, reply: Reply(307, {"Location": hub.url + request.path})
    assert "not encrypted" in said("inspect", MODEL)
    assert hub.requests == []


def test_the_systems_proxy_is_used(secure_hub, out):
    proxy = Server(Tunnel)
    proxy.ports = set()
    converts(MODEL, out, env={"HTTPS_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"})
    assert proxy.ports == set()
    converts(MODEL, out, env={"HTTPS_PROXY": proxy.url})
    assert proxy.ports == {secure_hub.front.server_port, secure_hub.cdn.server_port}
    proxy.close()
