"""Each way to install runs the README's examples, outside the checkout. A git URL has the last commit."""

import sys
import tarfile

import pytest
from pages import run_page
from support import ROOT, answer, assert_same, copy, run, source

# Unoptimised and in a shared folder, since what is tested is which files get packed.
BUILD = {"CARGO_TARGET_DIR": ROOT / "target/install", "MATURIN_PEP517_ARGS": "--profile dev"}


def assert_converts(command, folder):
    run(command, "convert", copy(source("collie-llama-tp2"), folder / "ckpt").name, "--to", "hf", cwd=folder)
    assert_same(folder / "ckpt-hf", answer("collie-llama-tp2"))
    (folder / "readme").mkdir()
    run_page(ROOT / "README.md", folder / "readme", command.parent)


@pytest.mark.parametrize("what", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_pip_install(tmp_path, what):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(
        tmp_path / "venv/bin/pip",
        "install",
        next(ROOT.glob("target/wheel/*.whl")) if what == "wheel" else f"git+file://{ROOT}",
        env=BUILD,
        cwd=tmp_path,
    )
    assert_converts(tmp_path / "venv/bin/mapc", tmp_path)
    run(tmp_path / "venv/bin/python", "-c", "import mapc; assert mapc.check('ckpt-hf')", cwd=tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("what", ["git", "crate"])
def test_cargo_install(tmp_path, what):
    origin = ["--git", f"file://{ROOT}"]
    if what == "crate":
        run("cargo", "package", "--allow-dirty", "--no-verify", "--target-dir", tmp_path, cwd=ROOT)
        with tarfile.open(next(tmp_path.glob("package/*.crate"))) as crate:
            crate.extractall(tmp_path / "crate")
        origin = ["--path", next((tmp_path / "crate").iterdir())]
    run("cargo", "install", "--locked", "--debug", "--root", tmp_path, *origin, env=BUILD, cwd=tmp_path)
    assert_converts(tmp_path / "bin/mapc", tmp_path)
