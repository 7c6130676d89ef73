"""The library's jobs beside their baselines."""

import os
from functools import partial
from pathlib import Path

import mrcfile
import torch

import mra_torch as mra
from benchmarks import baselines
from benchmarks.tools import timed
from mra_torch.api.checks import METHODS
from mra_torch.simulation.images import project


def problem(d, classes, n, sigma, seed, device, **flaws):
    signals = mra.make_signals("gaussian", classes, d, seed=seed).to(device)
    return signals, mra.simulate(signals, n, sigma, seed=seed, **flaws).observations


def ribosome_map():
    return mrcfile.read(Path(os.environ["MRA_DATA"]) / "ribosome_70s.mrc")


def moments(device):
    """`Moments.update`, warm, against the direct bispectrum of the same rows."""
    for d, n in (
        (50, 1_000_000),
        (256, 100_000),
        (23, 300_000),
        (57, 300_000),
        (240, 20_000),
        (600, 4000),
    ):
        rows = torch.randn(n, d, device=device)
        direct = timed(partial(baselines.summed_bispectrum, rows), 2)[0]
        plain, fused = (
            timed(partial(mra.Moments(d, compile=flag).update, rows), 5)[0]
            for flag in (False, True)
        )
        yield {
            "d": d,
            "n": n,
            "direct, s": direct,
            "ours, s": plain,
            "ratio": direct / plain,
            "compiled, s": fused,
            "compiled ratio": direct / fused,
        }


def against_em(device):
    """The default `recover` against plain EM, both given σ, and the default when σ is not given."""
    cases = [(50, 2, 100_000, 2.5, seed) for seed in range(3)] + [
        (50, 2, 100_000, 4.0, seed) for seed in range(3)
    ]
    cases += [
        (46, 2, 130_000, 2.5, 3),
        (1024, 2, 20_000, 3.0, 0),
        (100, 10, 100_000, 1.5, 0),
        (37, 3, 4000, 1.0, 0),
    ]
    for d, classes, n, sigma, seed in cases:
        signals, rows = problem(d, classes, n, sigma, seed, device)
        slow, theirs = timed(partial(baselines.plain_em, rows, classes, sigma, seed + 1))
        (fast, ours), (blind, _) = (
            timed(partial(mra.recover, rows, classes, x), 3) for x in (sigma, None)
        )
        errors = {
            "EM's error": mra.match(theirs, signals).error,
            "our error": mra.match(ours.signals, signals).error,
        }
        yield {
            "d": d,
            "K": classes,
            "n": n,
            "σ": sigma,
            "EM, s": slow,
            "ours, s": fast,
            "ratio": slow / fast,
            "σ unknown ÷ known": blind / fast,
        } | errors


def methods(device):
    """Seconds for each method with σ unknown, and for `assign`."""
    cases = [
        (19, 2, 3000, 0.6, {}),
        (44, 2, 300_000, 1.2, {}),
        (150, 1, 50_000, 2.0, {}),
        (44, 2, 50_000, 1.0, {"fractional": True}),
    ]
    if device.type == "cuda":
        cases.append((50, 2, 1_000_000, 6.31, {}))
    for d, classes, n, sigma, flaws in cases:
        rows, times = problem(d, classes, n, sigma, 0, device, **flaws)[1], {}
        for method in METHODS[::-1]:
            times[method], result = timed(
                partial(mra.recover, rows, classes, method=method, max_passes=200), 2
            )
        name = f"d={d}, K={classes}, n={n:,}, σ={sigma}" + "".join(f", {flaw}" for flaw in flaws)
        yield (
            {"data": name}
            | {method: times[method] for method in METHODS}
            | {"assign": timed(partial(result.assign, rows), 2)[0]}
        )


def images(device):
    """`recover_images` against pixel-space EM over 72 rotations given σ."""
    cases = [("built-in", mra.particle_views(4, 41), 2000, 0.05)]
    if "MRA_DATA" in os.environ:
        cases.append(("ribosome", project(ribosome_map(), 10), 10_000, 0.02))
    else:
        cases.append(("built-in", mra.particle_views(10, 65), 10_000, 0.02))
    for name, views, n, snr in cases:
        views, classes, size = views.to(device), len(views), views.shape[-1]
        sigma = float(views.square().mean() / snr) ** 0.5
        stack = mra.simulate_images(views, n, snr).images
        slow, theirs = timed(partial(baselines.pixel_em, stack, classes, sigma))
        fast, ours = timed(partial(mra.recover_images, stack, classes))
        errors = {
            "EM's error": mra.match_images(theirs, views).error,
            "our error": mra.match_images(ours.signals, views).error,
        }
        yield {
            "particle": name,
            "size": size,
            "K": classes,
            "n": n,
            "EM, s": slow,
            "ours, s": fast,
            "ratio": slow / fast,
        } | errors
