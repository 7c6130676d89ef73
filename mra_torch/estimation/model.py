"""The value that every stage takes and returns."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from mra_torch.shifts import degrees_of_freedom, phases

# Rows are scaled to unit variance and held in float32, whose rounding is just below this.
NOISE_FLOOR = 1e-12


def power(coefficients: Tensor) -> Tensor:
    """The squared modulus, without the square root that ``abs`` would take."""
    return torch.addcmul(coefficients.real.square(), coefficients.imag, coefficients.imag)


@dataclass(frozen=True)
class Model:
    """A mixture of shifted signals in noise, in terms of ``rfft(row, norm="ortho")``.

    With K classes, C channels and F = d // 2 + 1 frequencies. The textbook model has the defaults.
    """

    d: int
    signals: Tensor  # (K, C, F), complex
    weights: Tensor  # (K,)
    noise: Tensor  # (C, F): the variance of each coefficient
    degrees: Tensor  # (C, F): real numbers in each coefficient; 0 leaves it out of the likelihood
    points: int | None = None  # fractional shifts are summed over this many; None: whole shifts
    coloured: bool = False  # each frequency has a noise variance of its own
    known_noise: bool = False  # the noise is not fitted
    tail: float = math.inf  # Student's ν: finite when the noise level varies from row to row
    shift_prior: Tensor | None = None  # (K, d): each class's shift distribution; None: uniform
    blank: bool = False  # the last class is held at zero, for rows with no signal in them

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __len__(self) -> int:
        return len(self.signals)

    @property
    def device(self) -> torch.device:
        return self.signals.device

    @property
    def num_classes(self) -> int:
        return len(self) - self.blank

    @property
    def fractional(self) -> bool:
        return self.points is not None

    @cached_property
    def size(self) -> float:
        """The real numbers per row that the likelihood sees."""
        return float(self.degrees.sum())

    @property
    def precision(self) -> Tensor:
        """``Σ precision · |Y|²`` is a row's squared norm in units of the noise."""
        return self.degrees / self.noise

    @cached_property
    def is_real(self) -> Tensor:
        """``(F,)``: the frequencies 0 and d/2, of which a row holds only the real part."""
        return degrees_of_freedom(self.d, self.device) == 1

    @cached_property
    def omega(self) -> Tensor:
        frequency = torch.arange(self.d // 2 + 1, device=self.device, dtype=self.noise.dtype)
        return frequency * (2 * math.pi / self.d)

    @cached_property
    def row_snr(self) -> Tensor:
        """``‖θ‖² / σ²`` per class, without the mean. Above about 12, rows can be aligned."""
        return (self.precision * power(self.signals))[..., 1:].sum((1, 2))

    @cached_property
    def sharpness(self) -> Tensor:
        """Per class, one over the variance of a row's shift once it is roughly aligned."""
        return (self.precision * self.omega**2 * power(self.signals)).sum((1, 2))

    def select(self, classes: Any) -> Self:
        """Some classes, or the same in another order, with their weights summing to one."""
        weights, prior = self.weights[classes], self.shift_prior
        return self.but(
            signals=self.signals[classes],
            weights=weights / weights.sum(),
            shift_prior=None if prior is None else prior[classes],
        )

    def shifted(self, shifts: Tensor) -> Self:
        """Each signal rolled by its own shift ``(K,)``, and the rows' shifts rolled back."""
        prior = self.shift_prior
        if prior is not None:
            source = torch.arange(self.d, device=self.device) + shifts.round().long()[:, None]
            prior = prior.gather(1, source % self.d)
        turned = self.signals * phases(shifts, self.d)[:, None]
        return self.but(signals=turned, shift_prior=prior)

    def with_whole_shifts(self) -> Self:
        signals = torch.where(self.is_real, self.signals.real + 0j, self.signals)
        return self.but(signals=signals, points=None)

    def with_white_noise(self) -> Self:
        return self.but(noise=self.whitened(self.noise), coloured=False)

    def whitened(self, noise: Tensor) -> Tensor:
        """``noise`` averaged over each channel's frequencies, except those left out."""
        level = (noise * self.degrees).sum(1, True) / self.degrees.sum(1, True).clamp_min(1)
        return torch.where(self.degrees > 0, level, noise)

    def with_means(self, used: Tensor | bool) -> Self:
        """Frequency 0 taken into the likelihood or left out; ``used`` may be per channel."""
        degrees = self.degrees.clone()
        degrees[:, 0] = used
        return self.but(degrees=degrees)


class Report(Protocol):
    """Told of each step of a stage, with the objective per row (higher is better)."""

    def __call__(self, model: Model, objective: float) -> None: ...


def silent(model: Model, objective: float) -> None:
    """The `Report` for steps that nobody watches."""
