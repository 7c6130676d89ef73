"""Whether `ok` keeps its promise, on random mixes of signal, size, noise and flaw."""

import numpy as np
import torch

import mra_torch as mra
from benchmarks.tools import time_limit
from tests.helpers import true_error

MOST_SECONDS = 120
RUNS, FIRST_SEED = 400, 30_000  # No check was tuned on these seeds.
MODELLED = {
    "fractional": lambda r, d: True,
    "shift_spread": lambda r, d: r.uniform(0.5, d / 6),
    "uneven": lambda r, d: True,
    "jitter": lambda r, d: r.uniform(1, d / 4),
    "noise_correlation": lambda r, d: r.uniform(-0.5, 0.8),
    "noise_spread": lambda r, d: r.uniform(1.5, 6),
    "baseline": lambda r, d: r.uniform(0.5, 10),
    "junk": lambda r, d: 0.01,
    "gain_spread": lambda r, d: r.uniform(0.1, 0.5),
    "negated": lambda r, d: r.uniform(0.2, 0.5),
    "mirrored": lambda r, d: r.uniform(0.2, 0.5),
    "gaps": lambda r, d: r.uniform(0.03, 0.3),
    "padding": lambda r, d: r.uniform(0.1, 0.4),
    "spikes": lambda r, d: r.uniform(0.002, 0.02),
    "noise_tails": lambda r, d: r.choice([1.0, 3.0, 5.0]),
    "channel_correlation": lambda r, d: r.uniform(0.5, 0.9),
}
SHIFTS = ("shift_spread", "uneven", "jitter")  # Only one of these can hold.


def clipped(rows, strength, size):
    low, high = rows.flatten()[:100_000].nanquantile(rows.new_tensor([strength, 1 - strength]))
    return rows.clamp(low, high)


def warped(rows, strength, size):
    """By a sine of up to a tenth of the row, with Fourier interpolation."""
    d = rows.shape[-1]
    draws, times = torch.randn(2, len(rows), 1, device=rows.device), torch.arange(d).to(rows)
    times = times + strength * d / 2 * draws[0] * (2 * torch.pi * times / d + 9 * draws[1]).sin()
    fine = torch.fft.irfft(torch.fft.rfft(rows), n=16 * d) * 16
    return fine.gather(-1, ((16 * times).round().long() % (16 * d))[:, None].expand_as(rows))


def hummed(rows, strength, size):
    """Mains hum of random phase, at a frequency between those of the rows."""
    phase = 7 * torch.rand(len(rows), 1, 1, device=rows.device)
    return rows + 5 * strength * size * (1.13 * torch.arange(rows.shape[-1]).to(rows) + phase).sin()


def drifting(rows, strength, size):
    slopes = torch.randn(*rows.shape[:2], 1, device=rows.device)
    return rows + 5 * strength * size * slopes * torch.linspace(-1, 1, rows.shape[-1]).to(rows)


def with_empty_rows(rows, strength, size):
    """Some rows are noise, with the others' variance."""
    empty = torch.rand(len(rows), 1, 1, device=rows.device) < 1.5 * strength
    return torch.where(empty, rows.mean() + rows.std() * torch.randn_like(rows), rows)


# Each takes a strength up to 0.2, at which hum and drift reach the signals' own `size`.
LACKING = {x.__name__: x for x in (clipped, warped, hummed, drifting, with_empty_rows)}


def mix(seed, device):
    """Rows, their signals, the K to ask for, their flaws, and any flaw that the model lacks."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def between(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    kind, classes = random.choice(["gaussian", "smooth", "window"]), int(random.integers(1, 4))
    d, n = round(between(12, 100)), round(between(500, 20_000))
    lacking = random.choice([*LACKING, "one more class"]) if random.random() < 1 / 3 else None
    names = random.permutation(list(MODELLED))[: random.integers(2 if lacking else 3)]
    names = [x for i, x in enumerate(names) if not (x in SHIFTS and set(names[:i]) & set(SHIFTS))]
    flaws = {str(name): MODELLED[name](random, d) for name in names}
    if lacking in LACKING:  # These work on whole rows.
        flaws = {name: x for name, x in flaws.items() if name not in ("gaps", "padding", "junk")}
    channels = int(random.integers(2, 7)) if "channel_correlation" in flaws else 1
    signals = mra.make_signals(kind, classes + (lacking == "one more class"), d, channels, seed)
    sigma = float(signals.std()) * (d * channels / between(2, 1000)) ** 0.5
    rows = mra.simulate(signals.to(device), n, sigma, seed=seed, **flaws).observations
    if lacking in LACKING:
        rows = LACKING[lacking](rows, random.uniform(0.02, 0.2), float(signals.std()))
    return rows, signals.to(device), classes, flaws, lacking


def judged(seed, device):
    rows, signals, classes, flaws, lacking = mix(seed, device)
    result = mra.recover(rows, classes)
    return result, true_error(result, signals, **flaws), lacking


def verdicts(device):
    """Random signals, sizes, noise and flaws. `ok` is broken if the true error is over 3 predicted."""
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + RUNS):
        try:
            with time_limit(MOST_SECONDS):
                runs.append(judged(seed, device))
        except TimeoutError:
            print(f"Seed {seed} was stopped at {MOST_SECONDS} s, and is not counted.\n")
    for name, modelled in (("the model has", True), ("the model lacks", False)):
        found = [
            (result, error) for result, error, lacking in runs if (lacking is None) == modelled
        ]
        counts = {
            f"`{verdict}`": sum(result.verdict == verdict for result, _ in found)
            for verdict in ("ok", "poor_fit", "too_few_observations", "no_signal")
        }
        ratios = [error / x.predicted_error for x, error in found if x.verdict == "ok"]
        yield (
            {"flaws that": name, "runs": len(found)}
            | counts
            | {
                "`ok` broken": sum(ratio > 3 for ratio in ratios),
                "true ÷ predicted, median": float(np.median(ratios)),
                "worst": max(ratios),
            }
        )
