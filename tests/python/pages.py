"""Runs a page of the docs: each `map NAME` block is saved, and each `$` line must print the lines below it."""

import os
import re

from support import ROOT, run, write_files


def link_clone(folder):
    for name in ("examples", "mappings", "tests"):
        (folder / name).symlink_to(ROOT / name)


def run_page(page, folder, programs):
    """`programs` is the folder that has the `mapc` to run."""
    link_clone(folder)
    where = dict(cwd=folder, env={"PATH": f"{programs}:{os.environ['PATH']}"})
    for kind, name, body in re.findall(r"^```(console|map) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "map":
            write_files(folder, {name: body})
            run(programs / "mapc", "check", name, **where)
            run(programs / "mapc", "fmt", "--check", name, **where)
        for command, *expected in (step.splitlines() for step in re.split(r"^\$ ", body, flags=re.M)[1:]):
            done = run("sh", "-c", command, status=int(command.partition("# exits with ")[2] or 0), **where)
            assert [line for line in expected if line not in done.stdout + done.stderr] == [], done.stdout + done.stderr
