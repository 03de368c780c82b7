"""Inputs just past each of mapc's limits. `past_limits.py FOLDER` makes them, and prints each one's command as JSON."""

import hashlib
import json
import os
import struct
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

Arguments = list[object]
# The words that the refusal must have, and what makes the input in an empty folder.
CASES: dict[str, tuple[str, Callable[[Path], Arguments]]] = {}
EXAMPLE = Path(__file__).parents[1] / "examples/collie-llama"


def written(path: Path, data: str | bytes, size: int | None = None) -> Path:
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    os.truncate(path, size or path.stat().st_size)
    return path


def convert(path: Path, *options: object) -> Arguments:
    return ["convert", path, "--to", "hf", "--dry-run", *options]


def with_map(title: str, mentions: str, text: Callable[[], str]) -> None:
    CASES[title] = mentions, lambda folder: ["compile", written(folder / "a.map", text()), "-o", folder / "a.plan"]


def with_config(title: str, mentions: str, name: str, text: Callable[[], str], size: int | None = None) -> None:
    CASES[title] = mentions, lambda folder: convert(EXAMPLE, "--config", written(folder / name, text(), size))


def with_gguf(title: str, mentions: str, count: int, keys: bytes) -> None:
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, count) + keys
    CASES[title] = mentions, lambda folder: convert(written(folder / "a.gguf", header, 200_000_000))


def with_header(title: str, mentions: str, shapes: Callable[[], dict[str, list[int]]]) -> None:
    def make(folder: Path) -> Arguments:
        header = json.dumps(
            {name: dict(dtype="U8", shape=shape, data_offsets=[0, 0]) for name, shape in shapes().items()}
        )
        return convert(written(folder / "a.safetensors", len(header).to_bytes(8, "little") + header.encode()))

    CASES[title] = mentions, make


def with_pickle(title: str, mentions: str, opcodes: Callable[[], bytes]) -> None:
    def make(folder: Path) -> Arguments:
        with zipfile.ZipFile(folder / "a.pt", "w") as archive:
            archive.writestr("a/data.pkl", b"\x80\x02" + opcodes() + b".")
        return convert(folder / "a.pt")

    CASES[title] = mentions, make


def llama(**changes: int) -> str:
    return json.dumps(json.loads((EXAMPLE / "config.json").read_text()) | changes)


def compile_llama(folder: Path, *options: object, **changes: int) -> Arguments:
    config = written(folder / "config.json", llama(**changes))
    return ["compile", "collie.llama", "--config", config, "-o", folder / "a.plan", *options]


def plan(folder: Path, body: str) -> Arguments:
    text = f"mapc-plan 1 {hashlib.sha256(body.encode()).hexdigest()}\n{body}\n"
    return ["apply", written(folder / "a.plan", text), EXAMPLE, "--dry-run"]


def doubled(first: str, each: str, times: int) -> str:
    return first + "".join(each.format(this=n + 1, last=n) for n in range(times))


with_map("a map's size", "limit", lambda: "#" * (4 << 20) + "\na -> b: rename\n")
with_map("brackets in a map", "48 deep", lambda: "let x = " + "(" * 100_000 + ")" * 100_000)
with_map("blocks in a map", "48 deep", lambda: "a -> b:\n" + "".join(" " * n + "x:\n" for n in range(1, 2000)))
with_map(
    "rules",
    "100000",
    lambda: (
        doubled("part p0:\n  x: rename\n", "part p{this}:\n  if true:\n    use p{last}\n    use p{last}\n", 30)
        + "a -> b:\n  use p30\n"
    ),
)
with_map(
    "names in one rule",
    "100000",
    lambda: "a -> b:\n  " + ".".join(f"{{w{n} in a,b,c,d}}" for n in range(20)) + ": rename\n",
)
with_map(
    "steps in an expression",
    "too large",
    lambda: (
        doubled("let f0(x) = x\n", "let f{this}(x) = f{last}(x) + f{last}(x)\n", 40)
        + "layout b:\n  w: [f40(1)]\na -> b: rename\n"
    ),
)
with_config("a config's size", "limit", "config.json", llama, (64 << 20) + 1)
with_config("values in a config", "1000000 values", "config.json", lambda: '{"a": [' + "0," * 1_000_000 + "0]}")
with_map(
    "steps in fitting a map",
    "150000000 steps",
    lambda: "layout b:\n  " + "x" * 4000 + ".{i in 0..400000}: [1]\na -> b: rename\n",
)
with_config("nesting in JSON", "recursion limit", "config.json", lambda: "[" * 900_000)
with_config("nesting in YAML", "too deeply", "config.yaml", lambda: "a: " + "[" * 900_000)
with_config(
    "aliases in YAML",
    "limit",
    "config.yaml",
    lambda: doubled("a0: &a0 [x]\n", "a{this}: &a{this} [*a{last}, *a{last}]\n", 60),
)
with_config(
    "a config of far more layers than the checkpoint",
    "far larger",
    "config.json",
    lambda: llama(num_hidden_layers=50_000),
)
CASES["tensors in a layout"] = "500000", lambda folder: compile_llama(folder, num_hidden_layers=65_537)
CASES["tensors in a plan"] = (
    "4000000",
    lambda folder: compile_llama(
        folder,
        "--tp",
        4096,
        num_hidden_layers=1000,
        hidden_size=8192,
        num_attention_heads=4096,
        num_key_value_heads=4096,
        head_dim=2,
        intermediate_size=4096,
        vocab_size=4096,
    ),
)
CASES["ranks"] = "65536", lambda folder: compile_llama(folder, "--tp", 65_537)
CASES["a header's size"] = (
    "limit of 100.00 MB",
    lambda folder: convert(written(folder / "a.safetensors", (100_000_001).to_bytes(8, "little") + b"{", 200_000_000)),
)
with_header("tensors in a header", "500000 tensors", lambda: {f"t{n}": [0] for n in range(500_010)})
with_header("a name's length", "4096 bytes", lambda: {"x" * 4097: [0]})
with_header("axes", "limit is 16", lambda: {"x": [0] * 17})
with_header("elements", "2^48", lambda: {"x": [0, 1 << 30, 1 << 30]})
with_gguf("a GGUF header's size", "for a header", 1, struct.pack("<Q1sIQ", 1, b"k", 8, 100_000_000))
with_gguf("keys in GGUF", "65536 keys", 65_537, b"")
with_gguf("values in GGUF", "values in all arrays", 1, struct.pack("<Q1sIIQ", 1, b"k", 9, 0, 8_000_001))
with_pickle("objects in a pickle", "40000000", lambda: b"]" + (b"(" + b"}" * 1000 + b"e") * 40_001)
with_pickle("a pickle's stack", "stack", lambda: b"N" * 40_000_000)
with_pickle("open groups in a pickle", "stack", lambda: b"(" * 40_000_000)
with_pickle("nesting in a pickle", "too deeply", lambda: b"]" * 1_000_000 + b"a" * 999_999)
with_pickle("sharing in a pickle", "too many objects", lambda: b"]" + b"2\x86" * 40)
CASES["a plan's size"] = (
    "limit",
    lambda folder: ["apply", written(folder / "a.plan", "mapc-plan 1", (1 << 30) + 1), EXAMPLE],
)
CASES["nesting in a plan"] = "recursion limit", lambda folder: plan(folder, '{"config":' + "[" * 1_000_000)


if __name__ == "__main__":
    commands = {}
    for index, (title, (_, make)) in enumerate(CASES.items()):
        (folder := Path(sys.argv[1]) / str(index)).mkdir(parents=True, exist_ok=True)
        commands[title] = [str(word) for word in make(folder)]
    print(json.dumps(commands))
