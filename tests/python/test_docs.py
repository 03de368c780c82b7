"""The manual's examples work, and its links lead somewhere."""

import re
import sys

import pytest
from pages import link_clone, run_page
from support import MAPC, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("^```(console|map)", page.read_text(), re.M)],
    ids=lambda page: page.name,
)
def test_commands_and_maps_work(tmp_path, page):
    run_page(page, tmp_path, MAPC.parent)


def test_the_python_page_works(tmp_path):
    link_clone(tmp_path)
    (session,) = re.findall(r"^```pycon\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.M | re.S)
    (tmp_path / "session.txt").write_text(session)
    run(sys.executable, "-m", "doctest", "session.txt", cwd=tmp_path)


def test_the_neovim_snippet_is_the_tested_one():
    assert (ROOT / "editors/neovim/mapc.lua").read_text().split("\n", 1)[1] in (ROOT / "docs/editors.md").read_text()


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
