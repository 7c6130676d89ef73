"""Independent references that several test files compare against."""

import numpy as np
import torch
from scipy.interpolate import CubicSpline

import mra_torch as mra
from mra_torch.images.geometry import radii, rotate, translate
from mra_torch.metrics.signals import nearest_forms

TEXTBOOK = {
    "shifts": "whole",
    "noise": "white",
    "shift_distribution": "uniform",
    "row_noise": "equal",
    "baseline": "none",
    "gain": "equal",
    "mirror": "separate",
    "edges": "cyclic",
    "outliers": "none",
    "channel_noise": "independent",
}


def error(estimate, truth, fractional=False, centred=False):
    estimate, truth = (x - x.mean(-1, True) * centred for x in (estimate.double(), truth.double()))
    return mra.match(estimate, truth, fractional=fractional).error


def true_error(result, truth, **flaws):
    """What ``predicted_error`` predicts, for rows simulated with these flaws.

    Where classes are missing, it is the error of those that were found.
    """
    found, truth = result.signals[: result.model.num_classes].double(), truth.double()
    forms = {
        "mirror": "mirrored" in flaws,
        "signed": "negated" in flaws,
        "windows": "jitter" in flaws,
    }
    truth = nearest_forms(truth, found, **forms)
    if result.decisions.get("baseline") == "per_row" or "baseline" in flaws:
        found, truth = (x - x.mean(-1, True) for x in (found, truth))
    paired = mra.match(truth, found, fractional=True)
    return float(paired.distances.norm() / (paired.aligned - truth.mean((0, -1), True)).norm())


def known_error(signals, n, sigma, seed, **flaws):
    """The error of averaging the samples present, with shifts, labels, signs and mirrors known.

    Outliers are left out of the noise. It is relative to the signals less their common mean.
    """
    flaws = {name: x for name, x in flaws.items() if name not in ("spikes", "noise_tails")}
    sample, d = mra.simulate(signals, n, sigma, seed=seed, **flaws), signals.shape[-1]
    clean = mra.simulate(signals, n, 0, seed=seed, **flaws)
    # Gains and noise as they are in the rows, taken back to the nearest sample.
    rows, bare = (x.observations.reshape(n, -1, d) for x in (sample, clean))
    noise = rows * sample.gains.sign()[:, None, None] - bare / sample.gains[:, None, None]
    points = torch.arange(d, device=rows.device) + sample.shifts.round().long()[:, None, None]
    noise = noise.gather(2, (points % d).expand_as(noise))
    noise = noise.where((points >= 0) & (points < d) | ("jitter" not in flaws), torch.nan)
    noise = noise.flip(2).where(sample.mirrored[:, None, None], noise)
    errors = torch.stack([noise[sample.labels == k].nanmean(0) for k in range(len(signals))])
    return float(errors.norm() / (signals - signals.mean((0, -1), True)).norm())


def known_shift_average(sample, classes):
    """The weighted average of each class, with its labels, shifts and noise levels known."""
    shifts = sample.shifts.reshape(-1, *[1] * (sample.observations.ndim - 2))
    aligned = mra.shift(sample.observations.double(), -shifts)
    if shifts.is_floating_point() and (d := aligned.shape[-1]) % 2 == 0:
        # There and back, frequency d/2 is multiplied by cos²(πl), which averages a half.
        wave = 1 - 2 * (torch.arange(d, device=aligned.device) % 2)
        aligned = aligned + (aligned * wave).mean(-1, True) * wave
    weights = sample.noise_levels.double() ** -2
    members = [sample.labels == k for k in range(classes)]
    return torch.stack(
        [torch.tensordot(weights[m], aligned[m], 1) / weights[m].sum() for m in members]
    )


def known_angle_error(sample, views):
    """The error inside the disc of averaging images with their labels, angles and offsets known."""
    sums = torch.zeros_like(views)
    for rows in (sample.labels >= 0).nonzero()[:, 0].split(200):
        back = rotate(translate(sample.images[rows], -sample.offsets[rows]), -sample.angles[rows])
        sums.index_add_(0, sample.labels[rows], back)
    averages = sums / torch.bincount(sample.labels + 1)[1:, None, None]
    disc = radii(views.shape[-1], views.device) < views.shape[-1] / 2
    return float(((averages - views) * disc).norm() / (views * disc).norm())


class Heartbeats:
    """The normal beats of ``ecg.npz``, in mV, and their average at the annotated peaks."""

    REACH = 200

    def __init__(self, folder):
        saved = np.load(folder / "ecg.npz")
        self.lead, peaks = saved["record"][:, 0] / 200, saved["beats"][saved["kinds"] == "N"]
        self.peaks = peaks[(peaks > 2 * self.REACH) & (peaks < len(self.lead) - 2 * self.REACH)]
        points = np.arange(-self.REACH, self.REACH + 1)
        self.average = CubicSpline(points, self.lead[self.peaks[:, None] + points].mean(0))

    def windows(self, d, noise, seed):
        """With a jitter of ±25 samples; and the average of the same noisy beats without it."""
        random = np.random.default_rng(seed)
        lead = self.lead + noise * random.normal(size=len(self.lead))
        points = self.peaks[:, None] + np.arange(d) - d // 2
        rows = lead[points + random.integers(-25, 26, (len(points), 1))]
        return torch.from_numpy(rows).float(), torch.from_numpy(lead[points].mean(0))

    def error(self, signal):
        """After centring, at the best real shift."""
        d = len(signal)
        truths = self.average(np.arange(-5, 5, 0.02)[:, None] + np.arange(d) - d // 2)
        truths, signal = (x - x.mean(-1, keepdims=True) for x in (truths, signal.numpy()))
        return float(
            (np.linalg.norm(truths - signal, axis=1) / np.linalg.norm(truths, axis=1)).min()
        )


def dense_moment(rows, order):
    """The mean over rows ``(n, C, d)`` and shifts of the tensor power, by brute force."""
    shifted = torch.cat([rows.roll(step, -1) for step in range(rows.shape[-1])]).flatten(1)
    letters = "abcde"[:order]
    return torch.einsum(
        ",".join("n" + x for x in letters) + "->" + letters, *[shifted] * order
    ) / len(shifted)


def direct_bispectrum(rows):
    spectrum, index = torch.fft.fft(rows, norm="ortho"), torch.arange(rows.shape[-1])
    return (
        spectrum[..., :, None]
        * spectrum[..., None, :]
        * spectrum[..., (index[:, None] + index) % len(index)].conj()
    )
