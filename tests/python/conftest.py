import os
import subprocess
from pathlib import Path

import pytest

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1", DS_ACCELERATOR="cpu")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if "full" not in item.keywords]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def faults_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-w", Path(__file__).with_name("faults.c"), "-o", library, "-ldl"], check=True
    )
    return library


@pytest.fixture
def fault(faults_library, tmp_path_factory):
    """Makes the environment for one fault, as `faults.c` describes. `fault.struck()` tells whether it was reached."""
    mark = tmp_path_factory.mktemp("mark") / "struck"

    def environment(**settings):
        mark.unlink(missing_ok=True)
        given = {
            f"FAULT_{key.upper()}": str(int(value) if isinstance(value, int) else value)
            for key, value in settings.items()
        }
        return given | {"LD_PRELOAD": str(faults_library), "FAULT_MARK": str(mark)}

    environment.struck = mark.exists
    return environment
