"""Errors against the truth, over several seeds. Unless it says so, only K is given."""

from statistics import mean, median

import numpy as np
import torch

import mra_torch as mra
from benchmarks.speed import problem, ribosome_map
from benchmarks.tools import timed
from mra_torch.images.geometry import resample
from mra_torch.simulation.images import project
from tests.helpers import error, known_angle_error, known_shift_average


def bound(device):
    """d=50, K=2, n=10⁶, six seeds: the default's error over the Cramér–Rao bound, and `moments`."""
    for sigma in (0.1, 1.0, 2.51, 3.98, 6.31):
        ratios, errors, seconds = [], [], []
        for seed in range(100, 106):
            signals, rows = problem(50, 2, 10**6, sigma, seed, device)
            took, result = timed(lambda rows=rows: mra.recover(rows, 2))
            ratios.append(
                error(result.signals, signals) / mra.cramer_rao(signals, None, sigma, 10**6)
            )
            errors.append(error(mra.recover(rows, 2, method="moments").signals, signals))
            seconds.append(took)
        yield {
            "σ": sigma,
            "median": median(ratios),
            "worst": max(ratios),
            "median s": median(seconds),
            "median error of `moments`": median(errors),
        }


def decompositions(device):
    """Mean error of 20 seeds. One class has zero mean; several have weights 2 : 3 : 4."""
    for d, count, n, sigma in (
        (41, 1, 10**4, 1.28**0.5),
        (41, 1, 10**4, 5.12**0.5),
        (12, 2, 10**5, 0.3),
        (20, 3, 10**5, 0.5),
    ):
        errors, weights = {"jennrich": [], "cp": []}, []
        for seed in range(200, 220):
            signals, shares = (
                mra.make_signals("gaussian", count, d, seed=seed).to(device),
                torch.arange(count, device=device) + 2,
            )
            signals -= signals.mean() * (count == 1)
            rows = mra.simulate(signals, n, sigma, shares, seed).observations
            for method, values in errors.items():
                result = mra.recover(rows, count, method=method)
                found = mra.match(result.signals, signals)
                values.append(found.error)
                weights.append(
                    float((result.weights[found.order] - shares / shares.sum()).abs().max())
                )
        yield (
            {"d": d, "K": count, "n": n, "σ²": sigma**2}
            | {f"`{k}`": mean(v) for k, v in errors.items()}
            | {"worst weight error": max(weights)}
        )


FLAWS = {
    "none": {},
    "fractional shifts": {"fractional": True},
    "coloured noise": {"noise_correlation": 0.7},
    "both": {"fractional": True, "noise_correlation": 0.7},
    "nearly aligned": {"shift_spread": 1.0},
    "junk, dead and NaN rows": {"junk": 0.01, "dead": 0.02, "missing": 0.01},
    "noise level varies fivefold": {"noise_spread": 5},
    "centred, units of 1e-9": {"centred": True, "units": 1e-9},
    "baselines, units of 1e9": {"baseline": 1000, "units": 1e9},
}


def flaws(device):
    """Error over that of the weighted average with shifts and labels known; n=30,000, five seeds."""
    cases = [(name, "gaussian", 45, 2, 1.0, flaws) for name, flaws in FLAWS.items()]
    cases += [
        ("fractional shifts", "gaussian", d, 2, sigma, {"fractional": True})
        for d, sigma in ((44, 1.0), (45, 0.1))
    ]
    cases += [
        ("smooth, similar signals", "smooth", d, 3, sigma, {})
        for d, sigma in ((64, 0.5), (427, 1.0))
    ]
    for name, kind, d, count, sigma, flaws in cases:
        ratios, seconds = [], []
        measure = {
            "fractional": "fractional" in flaws or kind == "smooth",
            "centred": bool({"centred", "baseline"} & flaws.keys()),
        }
        for seed in range(300, 305):
            signals = mra.make_signals(kind, count, d, seed=seed).to(device)
            sample, truth = (
                mra.simulate(signals, 30_000, sigma, seed=seed, **flaws),
                signals * flaws.get("units", 1),
            )
            took, result = timed(
                lambda sample=sample, count=count: mra.recover(sample.observations, count)
            )
            ratios.append(
                error(result.signals, truth, **measure)
                / error(known_shift_average(sample, count), truth, **measure)
            )
            seconds.append(took)
        yield {
            "flaw": name,
            "d": d,
            "K": count,
            "σ": sigma,
            "worst ratio": max(ratios),
            "median s": median(seconds),
        }


def classes(device):
    """d=40, n=50,000, σ=1.2: seeds of 20 on which the classes in use are the true ones."""
    cases = [([1] * count, "auto") for count in range(1, 6)] + [
        ([49, 49, 2], "auto"),
        ([49, 49, 2], 3),
        ([1, 1], 4),
    ]
    for weights, asked in cases:
        right, seconds = 0, []
        for seed in range(400, 420):
            signals = mra.make_signals("gaussian", len(weights), 40, seed=seed).to(device)
            rows = mra.simulate(signals, 50_000, 1.2, weights, seed).observations
            took, result = timed(lambda rows=rows, asked=asked: mra.recover(rows, asked))
            right += (
                result.num_classes - len(result.spare) == len(weights)
                and error(result.signals, signals) < 0.06
            )
            seconds.append(took)
        yield {
            "true weights": " : ".join(map(str, weights)),
            "`num_classes`": asked,
            "right": right,
            "median s": median(seconds),
        }


def floor(device):
    """Near the noise floor, with σ given: d=50, K=2, n=10⁶, twelve seeds."""
    for sigma in (8.0, 10.0):
        errors, predicted = [], []
        for seed in range(500, 512):
            signals, rows = problem(50, 2, 10**6, sigma, seed, device)
            result = mra.recover(rows, 2, sigma)
            errors.append(error(result.signals, signals))
            predicted.append(result.predicted_error)
        yield {
            "σ": sigma,
            "median error": median(errors),
            "worst": max(errors),
            "median predicted": median(predicted),
        }


def coverage(device):
    """Share of samples within 1.96 `stderr` of the aligned truth; K=2, n=30,000, 30 seeds."""
    cases = [("likelihood", "gaussian", 45, sigma, "none") for sigma in (0.3, 2.5)] + [
        ("moments", "gaussian", 45, 1.5, "none")
    ]
    cases += [
        ("likelihood", "gaussian", 44, 1.0, name)
        for name in ("both", "noise level varies fivefold")
    ]
    for method, kind, d, sigma, flaw in [*cases, ("likelihood", "smooth", 150, 1.0, "none")]:
        covered, predicted = [], []
        for seed in range(600, 630):
            signals = mra.make_signals(kind, 2, d, seed=seed).to(device)
            result = mra.recover(
                mra.simulate(signals, 30_000, sigma, seed=seed, **FLAWS[flaw]).observations,
                2,
                method=method,
            )
            found = mra.match(
                result.signals, signals, fractional="fractional" in FLAWS[flaw] or kind == "smooth"
            )
            stderr = mra.shift(result.stderr[found.order], found.shifts)
            covered.append(float(((found.aligned - signals).abs() < 1.96 * stderr).float().mean()))
            predicted.append(result.predicted_error)
        yield {
            "method": method,
            "signals": kind,
            "σ": sigma,
            "flaw": flaw.replace("both", "fractional, coloured"),
            "predicted error": median(predicted),
            "covered": f"{mean(covered):.1%}",
        }


def ribosome(device):
    """Ten views of $MRA_DATA/ribosome_70s.mrc, n=10⁴: the worst of five seeds, against known angles."""
    volume, spread = ribosome_map(), np.geomspace(1, 10, 10)
    cases = {
        "65, equal weights": (65, 1 / 50, {}),
        "64, equal weights": (64, 1 / 50, {}),
        "65, weights 10 : 1": (65, 1 / 50, {"weights": spread}),
        "64, weights 10 : 1": (64, 1 / 50, {"weights": spread}),
        "65, offsets ±3": (65, 1 / 50, {"max_offset": 3}),
        "65, 20% empty": (65, 1 / 50, {"empty": 0.2}),
        "129, SNR 1/100": (129, 1 / 100, {}),
    }
    for name, (size, snr, flaws) in cases.items():
        found = []
        for seed in range(5):
            views = resample(project(volume, 10, seed), size).to(device)
            sample = mra.simulate_images(views, 10_000, snr, seed=seed, **flaws)
            took, result = timed(lambda sample=sample: mra.recover_images(sample.images, 10))
            paired, present = (
                mra.match_images(result.signals, views, translations="max_offset" in flaws),
                sample.labels >= 0,
            )
            right = (
                (result.assign(sample.images).labels == paired.order[sample.labels])[present]
                .float()
                .mean()
            )
            off = (
                (
                    result.weights[paired.order]
                    * present.sum()
                    / torch.bincount(sample.labels[present])
                    - 1
                )
                .abs()
                .max()
            )
            found.append(
                [
                    paired.error,
                    paired.error / known_angle_error(sample, views),
                    float(off),
                    1 - float(right),
                    took,
                ]
            )
        worst = np.max(found, 0).tolist()
        yield {
            "box and flaw": name,
            "error": worst[0],
            "÷ known angles": worst[1],
            "weights off by": f"{worst[2]:.0%}",
            "labels right": f"{1 - worst[3]:.1%}",
            "median s": median(x[4] for x in found),
        }
