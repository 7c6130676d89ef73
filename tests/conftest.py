import atexit
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that each spin on every core are far slower.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


atexit.register(gc.freeze)  # for the processes that tests spawn


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks through all that was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if "MRA_DATA" not in os.environ:
        pytest.skip("set MRA_DATA to the folder of real data")
    return Path(os.environ["MRA_DATA"])


@pytest.fixture
def python(tmp_path):
    """Run a new interpreter in a scratch folder."""

    def run(*arguments, **options):
        environment = (
            os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"} | options.pop("env", {})
        )
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            timeout=240,
            **options,
        )

    return run


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Run train.py in this process, in a scratch folder. Returns its exit message, or its output."""
    from mra_torch.app.main import main

    def run(*arguments, fails=False):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
        monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # main replaces it
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        if fails:
            with pytest.raises(SystemExit) as stop:
                main()
            return stop.value.code
        main()
        return capsys.readouterr().out

    return run
