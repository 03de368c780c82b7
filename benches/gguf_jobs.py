"""The group `gguf`: writing GGUF, beside llama.cpp's own converter, whose files are also the answers."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from measure import Command, once

if TYPE_CHECKING:
    from run import Bench

HERE = Path(__file__).parent


def step(function: str, *paths: Path) -> Command:
    return [sys.executable, HERE / "with_llama_cpp.py", function, *paths]


def measure_gguf(bench: "Bench") -> None:
    sources = bench.made("llama-cpp", lambda out: step("download_converter", out))
    small = bench.made("smollm2", lambda out: step("download_model", out))
    large = bench.made("with-tokenizer", lambda out: step("with_tokenizer", bench.merged(), small, out))

    def converter(model: Path, kind: str, out: Path) -> Command:
        return [sys.executable, sources / "convert_hf_to_gguf.py", model, "--outtype", kind, "--outfile", out]

    for model, name in [(large, "2.3 GB"), (small, "SmolLM2, 269 MB")]:
        for kind, options in [("bf16", []), ("q8_0", ["--quantize", "q8_0"])]:
            answer = bench.folder / f"{model.name}-{kind}.gguf"
            if not answer.exists():
                once(converter(model, kind, answer))
            peers = {"llama.cpp's converter": converter(model, kind, bench.out)}
            bench.job(
                f"GGUF in {kind.upper()}, {name}", bench.convert(model, "--to", "gguf", *options), model, model, peers
            )
            once(step("identical", bench.out, answer))
