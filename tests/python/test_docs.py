"""Runs the docs: each `map NAME` block is saved, and each `$` line must succeed and print the lines below it."""

import os
import re
import sys

import pytest
from support import MAPC, ROOT, cli, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("^```(console|map)", page.read_text(), re.M)],
    ids=lambda page: page.name,
)
def test_commands_and_maps_work(tmp_path, page):
    for folder in ("examples", "mappings", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for kind, name, body in re.findall(r"^```(console|map) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "map":
            (tmp_path / name).write_text(body)
            cli("check", name, cwd=tmp_path)
            cli("fmt", "--check", name, cwd=tmp_path)
        for command, *expected in (step.splitlines() for step in re.split(r"^\$ ", body, flags=re.M)[1:]):
            status = int(command.partition("# exits with ")[2] or 0)
            done = run(
                "sh", "-c", command, status=status, cwd=tmp_path, env={"PATH": f"{MAPC.parent}:{os.environ['PATH']}"}
            )
            assert [line for line in expected if line not in done.stdout + done.stderr] == [], done.stdout + done.stderr


def test_the_table_of_maps_is_current():
    run(sys.executable, ROOT / "scripts/map-table", MAPC, "--check")


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ], anchor
