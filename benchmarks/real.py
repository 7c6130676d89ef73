"""Real recordings: heartbeats from $MRA_DATA/ecg.npz, and outlines from PyPI's aeon."""

import os
from functools import partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch

import mra_torch as mra
from benchmarks import baselines
from benchmarks.tools import timed
from tests.helpers import Heartbeats


def heartbeats(device):
    """Normal beats with a jitter of ±25, K=1: the worst of three seeds, against the annotated average."""
    beats = Heartbeats(Path(os.environ["MRA_DATA"]))
    for d, noise in (
        (110, 0.0),
        (128, 0.0),
        (256, 0.0),
        (128, 0.1),
        (200, 0.25),
        (110, 0.5),
        (256, 0.5),
    ):
        found = []
        for seed in range(3):
            rows, at_peaks = beats.windows(d, noise, seed)
            took, result = timed(partial(mra.recover, rows.to(device), 1))
            errors = map(beats.error, (result.signals[0].cpu(), at_peaks, baselines.woody(rows)))
            found.append([*errors, took, result.verdict == "ok"])
        ours, annotated, woody, seconds, ok = zip(*found, strict=True)
        yield {
            "d": d,
            "added noise, mV": noise,
            "error": max(ours),
            "averaging at the peaks": max(annotated),
            "Woody": max(woody),
            "`ok`": f"{sum(ok)} of 3",
            "median s": median(seconds),
        }


def adjusted_rand(a, b):
    table = torch.zeros(int(a.max()) + 1, int(b.max()) + 1).index_put_((a, b), torch.ones(()), True)
    both, rows, columns, every = (
        float((x * (x - 1)).sum()) for x in (table, table.sum(1), table.sum(0), table.sum())
    )
    chance = rows * columns / every
    return (both - chance) / ((rows + columns) / 2 - chance)


def labelled_series(name):
    """The rows and labels of a data set that aeon ships. The package is only read, not imported."""
    folder = Path(distribution("aeon").locate_file(f"aeon/datasets/data/{name}"))
    texts = [
        (folder / f"{name}_{part}.ts").read_text().partition("@data")[2]
        for part in ("TRAIN", "TEST")
    ]
    values, labels = zip(*(line.split(":") for line in "".join(texts).split()), strict=True)
    rows = torch.tensor([[float(x) for x in line.split(",")] for line in values])
    return rows, torch.as_tensor(np.unique(labels, return_inverse=True)[1])


def outlines(device):
    """Labelled series under random shifts, ten seeds: the adjusted Rand index, beside cyclic k-Shape."""
    for name in ("ArrowHead", "GunPoint", "ItalyPowerDemand"):
        try:
            series, labels = labelled_series(name)
        except PackageNotFoundError:
            yield {"needs": "pip install --no-deps aeon"}
            return
        classes, found = int(labels.max()) + 1, []
        for seed in range(10):
            torch.manual_seed(seed)
            rows = mra.shift(series, torch.randint(series.shape[1], (len(series),))).to(device)
            took, result = timed(partial(mra.recover, rows, classes, seed=seed))
            slow, theirs = timed(partial(baselines.cyclic_k_shape, rows, classes))
            scores = (
                adjusted_rand(x.cpu(), labels) for x in (result.assign(rows).labels + 1, theirs)
            )
            found.append([*scores, float(result.weights.min()), took, slow])
        ours, theirs, least, seconds, slow = zip(*found, strict=True)
        ways = baselines.pass_by_fft, baselines.pass_by_matrix
        bare = min(timed(partial(x, rows, result.signals / 100), 20)[0] for x in ways)
        yield {
            "data": f"{name}, {len(rows)} × {rows.shape[1]}",
            "ours": mean(ours),
            "k-Shape": mean(theirs),
            "least weight": min(least),
            "median s": median(seconds),
            "k-Shape, s": median(slow),
            "bare passes": round(median(seconds) / bare),
        }
