"""The group `install`: what building the command from nothing costs."""

import resource
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from measure import once
from targets import HERE, row

if TYPE_CHECKING:
    from run import Bench


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_install(bench: "Bench") -> None:
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        # An empty wrapper turns off any compiler cache.
        cargo = ["env", "RUSTC_WRAPPER=", "cargo", "install", "--path", HERE.parent, "--locked"]
        before = children_cpu_seconds()
        once([*cargo, "--root", scratch, "--target-dir", Path(scratch) / "target"])
        minutes = (children_cpu_seconds() - before) / 60
        once([Path(scratch) / "bin/mapc", "--version"])
    row("`cargo install` from nothing, once", f"{minutes:.1f} CPU-minutes", "6")
