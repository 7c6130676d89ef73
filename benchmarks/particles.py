"""Realistic particle stacks, which a script that shares no code with the package makes and scores."""

import os
import runpy
import tempfile
import time
from pathlib import Path

import mrcfile
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import mra_torch as mra
from benchmarks.files import ROOT, process
from benchmarks.tools import timed

A, B = {}, {"n": 10_000, "snr": 0.04, "junk": 0.15, "offset": 4, "seed": 1}
SCORES = "correlation", "mean_frc", "view_spread", "junk_apart", "particles_dropped"
# RELION 5.0.1's default VDAM job: CPU seconds, then the scores. The seconds are from a thread on
# which a product of two 2048² matrices took this long.
RELION = {"A": (2470, 0.687, 0.413, 13.9, "", ""), "B": (4240, 0.58, 0.321, 31.8, 0.34, "")}
PRODUCT_SECONDS = 0.183
NEEDS = {"needs": "MRA_PARTICLES, the script that makes and scores the stacks"}


def other_molecule(path):
    """Seven lumpy domains in a row, nothing like a ribosome."""
    random, volume = np.random.default_rng(5), np.zeros((65, 65, 65))
    centres = random.normal(size=(7, 1, 3)) * [9, 5, 4]
    atoms = (centres - centres.mean(0) + 2.8 * random.normal(size=(7, 120, 3))).reshape(-1, 3)
    np.add.at(
        volume, tuple((atoms[np.linalg.norm(atoms, axis=1) < 26] + 32).round().astype(int).T), 1
    )
    mrcfile.write(path, gaussian_filter(volume, 0.9).astype(np.float32))
    return path


def particles(device):
    """Stacks with CTFs, offsets and a continuum of views, with only K given, on one thread."""
    if "MRA_PARTICLES" not in os.environ:
        yield NEEDS
        return
    script, threads = runpy.run_path(os.environ["MRA_PARTICLES"]), torch.get_num_threads()
    torch.set_num_threads(1)
    matrix = torch.randn(2048, 2048)
    slower = timed(lambda: matrix @ matrix, 5)[0] / PRODUCT_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "A": (A, 20),
            "B": (B, 30),
            "A, another seed, box 64": ({"seed": 21, "box": 64}, 20),
            "A, another seed, box 128": ({"seed": 22, "box": 128}, 20),
            "B, another seed, box 96": (B | {"seed": 23, "box": 96}, 30),
            "A, another molecule": ({"seed": 24, "volume": other_molecule(f"{folder}/a.mrc")}, 20),
        }
        for number, (name, (settings, classes)) in enumerate(cases.items()):
            script["make"](stack := Path(folder) / str(number), **settings)
            source, began = mra.read(stack / "particles.star"), time.process_time()
            result = mra.recover_images(source, classes, device=device)
            seconds, labels = time.process_time() - began, result.assign(source, device).labels
            scores = script["score"](stack, result.signals.numpy(), labels.numpy())
            rows = {"ours": (seconds, *(scores[x] for x in SCORES))}
            if name in RELION:
                rows["RELION"] = (RELION[name][0] * slower, *RELION[name][1:])
            for program, row in rows.items():
                yield {"stack": name, "program": program} | dict(
                    zip(("CPU s", *SCORES), row, strict=True)
                )
    torch.set_num_threads(threads)


def many_particles(device):
    """Particles in a box of 128, K=100, from a STAR file through train.py, labelling included."""
    if "MRA_PARTICLES" not in os.environ:
        yield NEEDS
        return
    for count in (25_000, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            runpy.run_path(os.environ["MRA_PARTICLES"])["make"](folder, n=count, box=128)
            settings = (
                "data=images",
                "data.path=particles.star",
                "num_classes=100",
                f"device={device}",
            )
            seconds, memory = process([str(ROOT / "train.py"), *settings], folder)
            yield {"n": count, "process, s": seconds, "peak GB": memory}
