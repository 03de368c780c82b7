"""The group `encodings`: dequantising, quantising, merging an adapter and averaging."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from measure import Command, once

if TYPE_CHECKING:
    from run import Bench

HERE = Path(__file__).parent
# llm-compressor needs an older transformers than the tests have.
COMPRESSOR = HERE.parent / ".venvs/llmcompressor/bin/python"


def library(function: str, *folders: Path) -> Command:
    python = COMPRESSOR if function.startswith("compress") else sys.executable
    return [python, HERE / "with_libraries.py", function, *folders]


def measure_encodings(bench: "Bench") -> None:
    def made(name: str, function: str, *sources: Path) -> Path:
        return bench.made(name, lambda out: library(function, *sources, out))

    dense, out = bench.merged(), bench.out
    fp8, mxfp4 = made("fp8", "fp8", dense), made("mxfp4", "mxfp4")

    for title, packed in [("block FP8", fp8), ("MXFP4", mxfp4)]:
        answer = made(f"{packed.name}-dense", "dequantise", packed)
        command = bench.convert(packed, "--to", "hf", "--dequantize")
        peers = {"transformers": library("dequantise", packed, out)}
        bench.job(f"{title} to bfloat16, 2.2 GB", command, packed, answer, peers)
        once(library("identical", out, answer))

    # The answer for FP8 is transformers', which rounds in another order than llm-compressor.
    for title, scheme, answer in [("block FP8", "fp8", fp8), ("int4", "int4", made("int4", "compress_int4", dense))]:
        command = bench.convert(dense, "--to", "hf", "--quantize", scheme)
        peers = {"llm-compressor": library(f"compress_{scheme}", dense, out)}
        bench.job(f"bfloat16 to {title}, 2.2 GB", command, dense, dense, peers)
        once(library("identical", out, answer))

    adapter = made("adapter", "adapter", dense)
    answer = made("adapter-merged", "merge", dense, adapter)
    command = bench.convert(adapter, "--to", "hf", "--lora", "merge", "--base", dense)
    peers = {"PEFT": library("merge", dense, adapter, out)}
    bench.job("LoRA of rank 16 merged into every projection, 2.2 GB", command, dense, dense, peers)
    once(library("close", out, answer))

    later = made("nudged", "nudged", dense)
    answer = made("mean", "mean", dense, later)
    bench.job("the average of two, 2.2 GB each", [bench.mapc, "average", dense, later, "-o", out], later, dense)
    once(library("identical", out, answer))
