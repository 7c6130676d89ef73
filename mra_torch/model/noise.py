"""The noise: its variance in each coefficient, and its level in each row."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.fourier import resampled_spectrum
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.model.gain import Terms
from mra_torch.model.part import Part
from mra_torch.model.statistics import Statistics

# Rows are scaled to unit variance and held in float32, whose rounding is just below this.
NOISE_FLOOR = 1e-12


@dataclass(frozen=True, eq=False)
class Noise(Part):
    """White noise of unknown level in each channel."""

    role, kind = "noise", "white"
    schema: ClassVar = {"variance": "variance", "degrees_of_freedom": "dof"}
    memory: ClassVar[int] = 0  # the samples before it from which a mask predicts each sample

    variance: Tensor  # (C, F)
    dof: Tensor  # (C, F): degrees of freedom; 0 leaves a coefficient out of the likelihood

    @classmethod
    def like(cls, noise: Noise) -> Self:
        """The nearest noise of this kind."""
        return cls(noise.variance, noise.dof).nearest(noise.variance)

    def nearest(self, variance: Tensor) -> Self:
        """The likeliest noise of this kind, for residuals of this ``variance``."""
        level = (variance * self.dof).sum(1, True) / self.dof.sum(1, True).clamp_min(1)
        return replace(self, variance=torch.where(self.dof > 0, level, variance))

    @property
    def precision(self) -> Tensor:
        """``Σ precision · |Y|²`` is a row's squared norm in units of the noise."""
        return self.dof / self.variance

    @property
    def whitening(self) -> Tensor:
        """The factor that gives each coefficient unit variance, or leaves it out."""
        return self.dof.sign() * self.variance.rsqrt()

    @property
    def fitted(self) -> Tensor:
        """``(C, F)``: the coefficients whose variance there is anything to learn about."""
        return (self.dof > 0) & (self.variance > 2 * NOISE_FLOOR)

    def free(self) -> tuple[Tensor, Tensor]:
        """Which channels' levels ``(C,)`` and which single variances ``(C, F)`` are parameters."""
        return self.fitted.any(1), torch.zeros_like(self.fitted)

    def with_means(self, used: Tensor | bool) -> Self:
        """Frequency 0 taken into the likelihood or left out; ``used`` may be per channel."""
        dof = self.dof.clone()
        dof[:, 0] = used
        return replace(self, dof=dof)

    def resized(self, old: int, new: int) -> Self:
        dof = degrees_of_freedom(new, self.dof.device) * self.dof.any(1, True)
        noise = replace(self, variance=resampled_spectrum(self.variance, old, new), dof=dof)
        return noise.with_means(self.dof[:, 0])

    def updated(self, stats: Statistics) -> Self:
        return self.nearest(stats.variance.clamp_min(NOISE_FLOOR))

    def improvement(self, old: Self, stats: Statistics) -> Tensor:
        ratio = self.variance / old.variance
        return (stats.observed * self.dof * (ratio - 1 - ratio.log())).sum() / 2


@dataclass(frozen=True, eq=False)
class RowNoise(Part):
    """All rows have one noise level, so each is Gaussian."""

    role, kind = "row_noise", "equal"

    def log_joint(self, terms: Terms) -> tuple[Tensor, Tensor, Tensor | None]:
        """The log density of each row with each class and element. It uses up ``terms.cross``.

        Returns the part ``(n, K, G)`` that tells those apart, the rest ``(n,)`` in float64, and
        the posterior mean of the row's noise precision ``(n, K, G)``, or ``None`` if that is 1.
        """
        offsets = terms.log_prior.to(terms.energy.dtype) - terms.energy / 2
        # The bulk of the offsets stays in float64: its rounding would be the same in every row.
        bulk = offsets.detach().amax((-2, -1), True)
        logits = terms.cross.add_((offsets - bulk).to(terms.cross.dtype))
        constant = bulk[..., 0, 0] - terms.dimension * (math.log(2 * math.pi) / 2)
        return logits, constant.sub(terms.norm.double(), alpha=0.5), None

    @property
    def variance_ratio(self) -> float:
        """About the plain variance of the rows' noise, over the variance that is fitted."""
        return 1.0

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """The noise levels of ``count`` rows."""
        return np.ones(count)
