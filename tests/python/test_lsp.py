"""The language server, through Neovim's own client and the snippet that the manual gives for it."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from support import MAPC, ROOT, cli, run, write_files

CONFIG = json.dumps(dict(model_type="toy", hidden_size=24, num_hidden_layers=4, heads=6))
LAYOUT = """layout hf.toy:
  # The width of the residual stream.
  let hidden = config.hidden_size
  layers.{i in 0..config.num_hidden_layers}:
    {gate,up}.weight: [2 * hidden, hidden]
    down.weight:      [hidden, 2 * hidden]
"""
SHARED = "op halves = split(dim=0)\n"
MAP = """# sample: config.json tp=2
import "shared.map"

mine.toy -> hf.toy:
  require hidden > 0, "宽度 😀 must be positive, unlike {hidden}"
  blocks.{i} -> layers.{i}:
    fc1 -> {gate,up}.weight: halves, concat(dim=0) over tp
    fc2 -> down.weight:      concat(dim=1) over tp
"""


@pytest.fixture
def folder(tmp_path):
    files = {"config.json": CONFIG, "hf.map": LAYOUT, "shared.map": SHARED, "mine.map": MAP}
    return write_files(tmp_path / "my maps é", files)


@pytest.fixture
def neovim(folder, tmp_path):
    def in_neovim(*steps, file="mine.map"):
        (tmp_path / "steps.json").write_text(json.dumps([("open", str(folder / file)), *steps]))
        homes = {f"XDG_{kind}_HOME": tmp_path / kind for kind in ("CACHE", "STATE", "DATA", "CONFIG")}
        run(
            *[ROOT / ".venvs/editors/bin/nvim", "--headless", "-n", "-u", ROOT / "editors/neovim/mapc.lua"],
            *["-l", ROOT / "tests/interop/in_neovim.lua", tmp_path / "steps.json", tmp_path / "results.json"],
            env=homes | {"PATH": f"{MAPC.parent}:{os.environ['PATH']}"},
        )
        results = json.loads((tmp_path / "results.json").read_text())
        return [
            result for (action, *_), result in zip(steps, results[1:], strict=True) if action not in ("type", "open")
        ]

    return in_neovim


def places(diagnostics):
    return sorted((found["line"], found["text"]) for found in diagnostics)


def test_diagnostics_follow_the_typing(neovim):
    misspelt, mended = neovim(
        ("type", MAP.replace("{hidden}", "{hiden}")), ("diagnostics", 1), ("type", MAP), ("diagnostics", 0)
    )
    assert places(misspelt) == [(5, "hiden")] and "did you mean `hidden`" in misspelt[0]["message"]
    assert misspelt[0]["code"] == "undefined_name" and mended == []


def test_a_file_that_does_not_parse_is_still_served(neovim, folder):
    broken = MAP.replace("{hidden}", "{hiden}").replace("concat(dim=1) over tp", "concat(dim=")
    found, definition, hover, offers, formatted = neovim(
        ("type", broken),
        ("diagnostics", 2),
        ("definition", "weight: halves"),
        ("hover", "      concat"),
        ("complete", "      concat(dim="),
        ("format",),
    )
    assert [line for line, _ in places(found)] == [5, 8]
    assert definition == [{"file": str(folder / "shared.map"), "line": SHARED.strip()}]
    assert "Joins tensors" in hover and {"hidden", "i", "tp"} <= set(offers) and formatted == broken


def test_the_sample_shows_faults_that_need_sizes(neovim):
    uneven, _, missing = neovim(
        ("type", MAP.replace("tp=2", "tp=32")),
        ("diagnostics", 1),
        ("type", MAP),
        ("diagnostics", 0),
        ("type", MAP.replace("config.json", "gone.json")),
        ("diagnostics", 1),
    )
    assert [line for line, _ in places(uneven)] == [7] and "config.json at tp 32" in uneven[0]["message"]
    assert places(missing) == [(1, "gone.json tp=2")]


def test_an_unsaved_change_reaches_the_files_that_use_it(neovim, folder):
    (found,) = neovim(
        ("open", str(folder / "shared.map")),
        ("type", SHARED.replace("halves", "halve")),
        ("open", str(folder / "mine.map")),
        ("diagnostics", 1),
    )
    assert places(found) == [(7, "halves")] and (folder / "shared.map").read_text() == SHARED


def test_definitions_in_other_files(neovim, folder):
    value, layout, imported, tensor = neovim(
        ("definition", "unlike {hidden"), ("definition", "-> hf.toy"), ("definition", '"shared'), ("definition", "fc1")
    )
    assert value == [{"file": str(folder / "hf.map"), "line": "  let hidden = config.hidden_size"}]
    assert layout[0]["line"] == "layout hf.toy:" and imported[0]["file"] == str(folder / "shared.map") and tensor == []


def test_definitions_in_the_built_in_maps(neovim, folder):
    child = "layout hf.child extends hf.llama:\n  override let qk_norm = true\n  extra.weight: [kv_heads, hidden]\n"
    write_files(folder, {"child/hf.map": child})
    found = neovim(
        ("definition", "extends hf.llama"),
        ("definition", "[kv_heads"),
        ("definition", "let qk_norm"),
        file="child/hf.map",
    )
    for (place,), start in zip(found, ["layout hf.llama", "let kv_heads", "let qk_norm"], strict=True):
        copy = Path(place["file"])
        assert place["line"].strip().startswith(start) and not copy.is_relative_to(folder)
        assert copy.read_text() == (ROOT / "mappings" / copy.parent.name / copy.name).read_text()


def test_hover_shows_meanings_values_and_shapes(neovim):
    operation, own, value = neovim(
        ("hover", "halves, concat"), ("hover", "weight: halves"), ("hover", "require hidden")
    )
    assert "concat(dim, parts, sizes, groups, distinct)" in operation and SHARED.strip() in own
    steps = [line.rsplit("  ", 1)[-1] for line in operation.split("at tp 2")[1].splitlines()[1:-1]]
    assert steps == ["2 x [48, 24]", "4 x [24, 24]", "2 x [48, 24]"]
    assert "The width of the residual stream" in value and "hidden is 24" in value
    tensor, field = neovim(("hover", "down"), ("hover", "config.hidden_size"), file="hf.map")
    assert "[24,48]" in tensor.replace(" ", "") and "config.hidden_size is 24" in field


def test_a_configs_text_cannot_leave_its_block(neovim, folder):
    write_files(folder, {"config.json": json.dumps({"hidden_size": "```\n![x](http://localhost/x.png)"})})
    (shown,) = neovim(("hover", "config.hidden_size"), file="hf.map")
    assert shown.startswith("````text\n") and shown.endswith("\n````") and shown.count("````") == 2


@pytest.mark.parametrize(
    ("typed", "wanted", "unwanted"),
    [
        ("    x: ", {"halves", "rearrange"}, "hidden"),
        ("    x: trim(", {"multiple=", "hidden"}, "halves"),
        ("    x: trim(to=config.", {"heads", "hidden_size"}, "tp"),
        ("    x: same over ", {"tp", "ep"}, "hidden"),
        ("    x -> ", {"down.weight"}, "require"),
        ("  store ", {"megatron", "ranks"}, "hidden"),
        ("  req", {"require", "on first stage"}, "concat"),
        ('import "', {"shared.map", "llama/hf.map"}, "mine.map"),
        ("b.x -> hf.", {"hf.toy", "hf.llama"}, "megatron.llama"),
    ],
)
def test_completion(neovim, typed, wanted, unwanted):
    (offers,) = neovim(("type", MAP + typed), ("complete", f"over tp\n{typed}"))
    assert wanted <= set(offers) and unwanted not in offers


def test_formatting_is_that_of_fmt(neovim, folder):
    untidy = MAP.replace("      concat", " concat").replace("fc1 ->", "fc1->")
    assert neovim(("type", untidy), ("format",)) == [MAP]
    cli("fmt", "--check", folder / "mine.map")


def test_no_text_and_no_position_ends_the_server(folder, tmp_path):
    rng, uri = random.Random(0), (folder / "mine.map").as_uri()
    texts = [MAP, LAYOUT, *(path.read_text() for path in sorted(ROOT.glob("mappings/[gl]*/hf.map")))]
    messages = [dict(id=0, method="initialize", params={"capabilities": {}}), dict(method="initialized", params={})]
    for _ in range(150):
        text = rng.choice(texts)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice([*'({[,:"#$.😀é\t\r\0', "\n", "\n      ", ""]) + text[at + rng.randrange(9) :]
        document = {"uri": uri, "languageId": "mapc", "version": 1, "text": text}
        messages.append(dict(method="textDocument/didOpen", params={"textDocument": document}))
        for method in ["hover", "definition", "completion"] * 6 + ["formatting", "unknown"]:
            position = {"line": rng.randrange(text.count("\n") + 2), "character": rng.randrange(70)}
            params = {"textDocument": {"uri": uri}, "position": position}
            messages.append(dict(id=len(messages), method=f"textDocument/{method}", params=params))
    messages += [dict(id=len(messages), method="shutdown"), dict(method="exit")]
    bodies = [json.dumps(message | {"jsonrpc": "2.0"}).encode() for message in messages]
    stream = b"".join(b"Content-Length: %d\r\n\r\n%s" % (len(body), body) for body in bodies)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([MAPC, "lsp"], input=stream, capture_output=True, env=environment, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")
    answers = [json.loads(part.split(b"\r\n\r\n")[1]) for part in done.stdout.split(b"Content-Length: ")[1:]]
    assert [answer["id"] for answer in answers if "id" in answer] == [one["id"] for one in messages if "id" in one]


def test_input_that_is_not_the_protocol_is_an_error():
    assert "an editor starts" in cli("lsp", input="hello\n", status=2).stderr
