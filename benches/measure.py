"""Times whole processes against each other. It imports little, because a child's peak RSS starts at its parent's."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[object]


class Measurement(NamedTuple):
    seconds: float
    rss_mib: float
    read_gb: float
    calls: int  # Reads and writes.


def observed(command: Command, statuses: Sequence[int] = (0,)) -> tuple[Measurement, str]:
    """One run, and what it printed."""
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        child = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        seconds = time.perf_counter() - began
        counters = dict(line.split(": ") for line in Path(f"/proc/{child.pid}/io").read_text().splitlines())
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if child.returncode not in statuses:
        sys.exit(f"{command} failed:\n{printed[-3000:]}")
    calls = int(counters["syscr"]) + int(counters["syscw"])
    return Measurement(seconds, usage.ru_maxrss / 1024, int(counters["rchar"]) / 1e9, calls), printed


def once(command: Command, statuses: Sequence[int] = (0,)) -> Measurement:
    return observed(command, statuses)[0]


def remove(output: Path) -> None:
    """Also what a failed run left, from which mapc would resume."""
    shutil.rmtree(output.with_name(f".{output.name}.mapc-partial"), ignore_errors=True)
    if output.is_file():
        output.unlink()
    shutil.rmtree(output, ignore_errors=True)


def prepare(output: Path, inputs: Sequence[Path]) -> None:
    """The same start for every run: no output, nothing dirty, inputs cached, free pages backed by the host."""
    remove(output)
    os.sync()
    files = [file for path in inputs for file in path.rglob("*") if file.is_file()]
    if files:
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    subprocess.run([sys.executable, "-c", "b'x' * (3 << 30)"], check=True)


def in_turn(commands: Sequence[Command], output: Path, inputs: Sequence[Path], runs: int) -> list[list[Measurement]]:
    """Each command's runs, taken in turn so that drift hits all alike. The last command's output is left."""
    results: list[list[Measurement]] = [[] for _ in commands]
    for _ in range(runs):
        for command, each in zip(commands, results, strict=True):
            prepare(output, inputs)
            each.append(once(command))
    return results


def paired(commands: dict[str, Command], output: Path, inputs: Sequence[Path], runs: int) -> dict[str, Measurement]:
    """Medians of runs taken in turn."""
    results = zip(commands, in_turn(list(commands.values()), output, inputs, runs), strict=True)
    return {name: Measurement(*map(statistics.median_low, zip(*each, strict=True))) for name, each in results}
