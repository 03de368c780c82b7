"""What the groups that hold figures against targets have in common."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from measure import Command, Measurement, in_turn

if TYPE_CHECKING:
    from run import Bench

HERE = Path(__file__).parent
HEADER = "| Job | Measured | Target |\n|---|--:|--:|"


def heading(title: str, runs: int) -> None:
    print(f"{title}. Times and memory are the best of {runs} runs, in which the sides of a ratio take turns.\n")
    print(HEADER)


def row(job: str, measured: str, target: str = "") -> None:
    print(f"| {job} | {measured} | {target} |", flush=True)


def script(name: str, *arguments: object) -> Command:
    return [sys.executable, HERE / name, *arguments]


def generated(bench: "Bench", kind: str, *count: int) -> Path:
    return bench.made("-".join([kind, *map(str, count)]), lambda out: script("generated.py", kind, out, *count))


def best(runs: Sequence[Measurement]) -> Measurement:
    """The least time and memory. Noise does not add to what is read, so of that it is the most."""
    seconds, rss_mib, read_gb, calls = zip(*runs, strict=True)
    return Measurement(min(seconds), min(rss_mib), max(read_gb), max(calls))


def best_in_turn(bench: "Bench", commands: Sequence[Command], inputs: Sequence[Path]) -> list[Measurement]:
    """The last command's output is left."""
    return [best(each) for each in in_turn(commands, bench.out, inputs, bench.runs)]


def figures(printed: str) -> dict[str, Any]:
    """What a script measured of itself."""
    return json.loads(printed.rpartition("figures: ")[2].splitlines()[0])


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def require(holds: bool, fault: str) -> None:
    if not holds:
        sys.exit(fault)
