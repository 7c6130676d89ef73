"""Reading files, and whole runs of train.py."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pandas as pd
import psutil
import scipy.io
import torch

import mra_torch as mra
from benchmarks.tools import timed

ROOT = Path(__file__).resolve().parents[1]


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["y"] = values


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["y"][:]


# How to write each format, and how its own library reads it whole.
FORMATS = {
    ".npy": (np.save, np.load),
    ".npz": (np.savez, lambda path: np.load(path)["arr_0"]),
    ".pt": (lambda path, x: torch.save(torch.from_numpy(x), path), torch.load),
    ".h5": (write_hdf5, read_hdf5),
    ".mat": (lambda path, x: scipy.io.savemat(path, {"y": x}), scipy.io.loadmat),
    ".csv": (
        lambda path, x: np.savetxt(path, x, "%.6g", ","),
        lambda path: pd.read_csv(path, header=None),
    ),
    ".mrcs": (
        lambda path, x: mrcfile.write(path, x.reshape(-1, 60, 60), overwrite=True),
        mrcfile.read,
    ),
}


def one_pass(path):
    return sum(len(chunk) for chunk in mra.read(path))


def readers(device):
    """Milliseconds for `mra.read` and one pass over rows of 60 samples, beside the format's library."""
    with tempfile.TemporaryDirectory() as folder:
        for suffix, (write, plain) in FORMATS.items():
            times, path = {}, Path(folder) / f"rows{suffix}"
            for n in (1200, 240_000):
                write(path, torch.randn(n, 60).numpy())
                times[f"n={n:,}"] = 1e3 * timed(partial(one_pass, path), 3)[0]
            yield (
                {"format": suffix}
                | times
                | {"its library, n=240,000": 1e3 * timed(partial(plain, path), 3)[0]}
            )


def process(arguments, folder):
    """Seconds and peak resident gigabytes of a new interpreter."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"Failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, peak / 1e9


def commands(device):
    """Whole processes of train.py, with all their logging and files, against `python -c "import torch"`."""
    settings = [
        "",
        *(f"method={method}" for method in ("moments", "jennrich", "cp", "em", "synchronize")),
    ]
    settings += [
        "data=file data.path=rows.npy num_classes=2",
        "data.d=50 data.n=1e6 data.sigma=4 num_classes=2",
    ]
    settings += [
        "data.d=1024 data.n=2e4 data.sigma=3 num_classes=2",
        "data.d=100 data.n=1e5 data.sigma=1.5 num_classes=10",
        "experiment=class_averages",
    ]
    with tempfile.TemporaryDirectory() as folder:
        np.save(
            Path(folder) / "rows.npy", mra.simulate(torch.randn(2, 70), 200_000, 2.0).observations
        )
        importing = min(process(["-c", "import torch"], folder)[0] for _ in range(3))
        for line in settings:
            command = [str(ROOT / "train.py"), *line.split(), f"device={device}"]
            seconds, memory = min(process(command, folder) for _ in range(1 if line else 2))
            yield {
                "settings": f"`{line}`" if line else "none",
                "s": seconds,
                "÷ import torch": seconds / importing,
                "peak GB": memory,
            }


def scale(device):
    """train.py on an .npy file with d=50, K=2 and σ=2, and on a long simulation."""
    signals = mra.make_signals("gaussian", 2, 50)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "truth.npy", signals)
        for n, streamed in ((10**6, False), (3 * 10**6, False), (10**7, False), (10**8, True)):
            settings = (
                f"data.d=50 data.sigma=2 data.n={n} method=moments"
                if streamed
                else "data=file data.path=rows.npy data.truth=truth.npy"
            )
            if not streamed:
                with (folder / "rows.npy").open("wb") as file:
                    np.lib.format.write_array_header_1_0(
                        file, {"descr": "<f4", "fortran_order": False, "shape": (n, 50)}
                    )
                    for chunk in mra.Simulation(signals, n, 2.0):
                        file.write(chunk.numpy())
            seconds, memory = process(
                [
                    str(ROOT / "train.py"),
                    *settings.split(),
                    "num_classes=2",
                    f"device={device}",
                    f"hydra.run.dir={n}",
                ],
                folder,
            )
            summary = json.loads((folder / str(n) / "summary.json").read_text())
            ratio = summary["relative_error"] / mra.cramer_rao(signals, None, 2.0, n)
            yield {
                "data": "simulated, `moments`" if streamed else "file",
                "n": n,
                "fit, s": summary["seconds"],
                "process, s": seconds,
                "peak GB": memory,
                "error ÷ bound": ratio,
            }
