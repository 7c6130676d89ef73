"""Simulated rows with the flaws of recordings. Only K is given."""

from functools import partial
from statistics import median

import torch

import mra_torch as mra
from benchmarks import baselines
from benchmarks.tools import timed
from tests.helpers import known_error, true_error

CASES = {
    "windows, jitter d/4": {"jitter": 0.25},
    "gains, spread 0.5": {"gain_spread": 0.5},
    "signs": {"negated": 0.5},
    "half reversed": {"mirrored": 0.5},
    "3% gaps": {"gaps": 0.03},
    "30% gaps": {"gaps": 0.3},
    "padded ends": {"padding": 0.4},
    "1% spikes": {"spikes": 0.01},
    "Student's t, ν=3": {"noise_tails": 3},
    "Cauchy": {"noise_tails": 1},
    "8 channels, shared noise": {
        "channels": 8,
        "channel_correlation": 0.9,
        "noise_correlation": 0.8,
    },
    "64 channels, shared noise": {
        "channels": 64,
        "channel_correlation": 0.9,
        "noise_correlation": 0.8,
    },
    "windows, gains, gaps, colour": {
        "jitter": 0.2,
        "gain_spread": 0.3,
        "gaps": 0.1,
        "noise_correlation": 0.6,
    },
    "signs, reversed, fractional": {"negated": 0.5, "mirrored": 0.5, "fractional": True},
}
SIZES = ((50, 2, 10_000, 0.8), (36, 1, 3000, 0.5), (90, 3, 8000, 1.0))  # d, K, n, σ


def recordings(device):
    """Error over that of averaging with shifts, labels and reflections known, at three sizes."""
    for name, given in CASES.items():
        ratios, honesty, seconds = [], [], []
        for seed, (d, classes, n, sigma) in enumerate(SIZES, 700):
            flaws = {key: x * d if key == "jitter" else x for key, x in given.items()}
            channels = flaws.pop("channels", None)
            signals = mra.make_signals("gaussian", classes, d, channels, seed).to(device)
            sigma *= (channels or 1) ** 0.5
            rows = mra.simulate(signals, n, sigma, seed=seed, **flaws).observations
            took, result = timed(partial(mra.recover, rows, classes))
            error = true_error(result, signals, **flaws)
            ratios.append(error / known_error(signals, n, sigma, seed, **flaws))
            honesty.append(error / result.predicted_error)
            seconds.append(took)
        yield {
            "rows": name,
            "÷ known": ", ".join(f"{ratio:.2f}" for ratio in ratios),
            "worst true ÷ predicted": max(honesty),
            "median s": median(seconds),
        }


def uneven(device):
    """Shift probabilities ∝ rand(d); d=20, n=10⁵, eight seeds: against EM started from the truth."""
    for sigma in (5.0, 6.5, 8.0):
        ratios, seconds = [], []
        for seed in range(800, 808):
            signal = mra.make_signals("gaussian", 1, 20, seed=seed).to(device)
            sample = mra.simulate(signal, 100_000, sigma, seed=seed, uneven=True)
            shares = torch.bincount(sample.shifts, minlength=20) / 100_000
            theirs = baselines.em_from(sample.observations, signal[0], shares, sigma)
            took, result = timed(partial(mra.recover, sample.observations, 1))
            ratios.append(mra.match(result.signals, signal).error / mra.match(theirs, signal).error)
            seconds.append(took)
        yield {
            "σ": sigma,
            "median ratio": median(ratios),
            "worst": max(ratios),
            "median s": median(seconds),
        }
