"""The ways in which real rows depart from the textbook's model."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_range
from mra_torch.core.shifts import degrees_of_freedom

SPIKE = 30  # times σ
SHARES = ("junk", "dead", "missing", "negated", "mirrored", "gaps", "padding", "spikes")


@dataclass(frozen=True)
class Flaws:
    """Departures from the textbook model. The defaults are none."""

    fractional: bool = False  # shifts are real numbers
    shift_spread: float | None = None  # shifts are normal with this deviation, not uniform
    noise_correlation: float = 0.0  # between neighbouring samples, as in an AR(1) process
    noise_spread: float = 1.0  # ratio of the highest noise level of a row to the lowest
    junk: float = 0.0  # share of rows that are noise at 60 times the data's scale
    dead: float = 0.0  # share of rows that are constant
    missing: float = 0.0  # share of rows that hold a NaN
    centred: bool = False  # each row's mean is removed
    baseline: float = 0.0  # deviation of a constant added to each row
    units: float = 1.0  # factor on everything
    uneven: bool = False  # each whole shift has a probability of its own, drawn uniformly
    jitter: float | None = None  # rows are windows, off by up to this many samples; see `extended`
    gain_spread: float = 0.0  # deviation of the log of each row's gain, whose mean is 1
    negated: float = 0.0  # share of rows whose signal is upside down
    mirrored: float = 0.0  # share of rows that are reversed
    gaps: float = 0.0  # share of samples that are NaN
    padding: float = 0.0  # each row ends in NaN, for up to this share of its length
    spikes: float = 0.0  # share of samples that are off by 30 σ
    noise_tails: float | None = None  # each sample's noise is Student's t with so many degrees
    channel_correlation: float = 0.0  # of the noise, between neighbouring channels

    def __post_init__(self) -> None:
        for name in ("shift_spread", "jitter", "baseline"):
            check_range(name, getattr(self, name) or 0)
        for name in ("noise_correlation", "channel_correlation"):
            check_range(name, getattr(self, name), -0.999, 0.999)
        for name in SHARES:
            check_range(name, getattr(self, name), 0, 1)
        check_range("noise_spread", self.noise_spread, 1)
        check_range("gain_spread", self.gain_spread, 0, 10)
        check_range("noise_tails", 1 if self.noise_tails is None else self.noise_tails, 0.5)
        check_range("units", self.units, 1e-30, 1e30)
        if (self.shift_spread is not None) + self.uneven + (self.jitter is not None) > 1:
            raise InputError(
                "Give only one of shift_spread, uneven and jitter: each sets the shifts."
            )

    def extended(self, signals: Tensor) -> Tensor:
        """The recordings that windows are cut from: each signal, and beyond its ends its reverse."""
        return signals if self.jitter is None else torch.cat([signals, signals.flip(-1)], -1)

    def shifts(self, quantiles: Tensor, d: int, random: torch.Generator) -> Tensor:
        """At these uniform ``quantiles``. Only the uneven probabilities come from ``random``."""
        shifts = quantiles * d
        if self.shift_spread is not None:
            shifts = self.shift_spread * torch.special.ndtri(quantiles)
        if self.jitter is not None:
            reach = self.jitter if self.fractional else int(self.jitter) + 0.5
            shifts = (2 * quantiles - 1) * reach
        if self.uneven:
            edges = (
                torch.rand(d + 1, generator=random, device=random.device).to(quantiles).cumsum(0)
            )
            edges = (edges - edges[0]) / (edges[-1] - edges[0])
            whole = torch.bucketize(quantiles, edges[1:-1])
            shifts = whole - 0.5 + (quantiles - edges[whole]) / edges.diff()[whole]
        shifts = shifts if self.fractional else shifts.round().long()
        return shifts % d if self.jitter is None else shifts

    def noise(self, white: Tensor, random: torch.Generator) -> Tensor:
        """At level 1, from ``white (n, C, d)``."""
        if self.channel_correlation:
            channels = torch.arange(white.shape[1], device=white.device)
            covariance = (
                white.new_tensor(self.channel_correlation) ** (channels[:, None] - channels).abs()
            )
            white = torch.linalg.cholesky(covariance) @ white
        noise = colour(white, self.noise_correlation)
        if self.noise_tails is not None:
            seed = int(torch.randint(2**62, (), generator=random, device=random.device))
            squares = np.random.default_rng(seed).chisquare(self.noise_tails, noise.shape)
            noise = noise * noise.new_tensor((self.noise_tails / squares) ** 0.5)
        if self.spikes:
            draws = uniform(noise, random)
            noise = noise + SPIKE * (draws < self.spikes) * (self.spikes / 2 - draws).sign()
        return noise

    def absent(self, rows: Tensor, random: torch.Generator) -> Tensor:
        """Which samples of ``rows (n, C, d)`` are NaN, by ``gaps`` and ``padding``."""
        from_end = torch.arange(rows.shape[-1], 0, -1, device=rows.device) / rows.shape[-1]
        padded = from_end <= self.padding * uniform(rows[:, :1, :1], random)
        return padded | (uniform(rows, random) < self.gaps)


def uniform(like: Tensor, random: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=random, device=random.device).to(like.device)


def colour(noise: Tensor, correlation: float) -> Tensor:
    """White ``noise`` filtered to the cyclic AR(1) spectrum, with its variance kept."""
    if not correlation:
        return noise
    d = noise.shape[-1]
    degrees = degrees_of_freedom(d, noise.device)
    omega = torch.arange(len(degrees), device=noise.device) * (2 * torch.pi / d)
    power = 1 / (1 - 2 * correlation * omega.cos() + correlation**2)
    gain = (power * d / (power * degrees).sum()).sqrt()
    return irfft(rfft(noise) * gain.to(noise.dtype), n=d)
