"""The colour of the noise in rows with gaps, which the pass cannot see frequency by frequency."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mra_torch.core.devices import generator, normal
from mra_torch.core.shifts import phases
from mra_torch.core.tensors import power
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Mask, Noise

# Enough for a slope, a knee and one broad peak. Each more costs three FFTs a row.
ORDER = 3


@dataclass(frozen=True, eq=False)
class AutoregressiveNoise(Noise):
    """The pass fits each channel's level, and `estimated` the shape of its spectrum."""

    kind, memory = "autoregressive", ORDER

    @classmethod
    def like(cls, noise: Noise) -> Self:
        return cls(noise.variance, noise.dof)

    def nearest(self, variance: Tensor) -> Self:
        level = (variance * self.precision).sum(1, True) / self.dof.sum(1, True).clamp_min(1)
        scaled = (self.variance * level).clamp_min(NOISE_FLOOR)
        return replace(self, variance=torch.where(self.dof > 0, scaled, variance))


def estimated(residuals: Residuals, seed: int) -> AutoregressiveNoise:
    """By least squares, over the runs of samples that have no gap."""
    model, regular, samples = residuals.model, residuals.regular, residuals.centred()[0]
    noise, order = model.noise, min(ORDER, (model.row_length - 1) // 2)
    # Taking a baseline out takes the noise's own mean with it, so one is drawn in its place.
    means = noise.variance[:, 1:2] * (noise.dof[:, :1] == 0) / regular.sum(2, True).clamp_min(1)
    draws = normal(means.shape, generator(seed, 6, device=model.device), model.device)
    runs = (samples + means.sqrt() * draws).unfold(2, order + 1, 1)
    whole = regular.unfold(2, order + 1, 1).all(3, True)
    runs = (runs * whole).transpose(0, 1).flatten(1, 2)
    # A few imagined runs of white noise keep the fit stable, and the spectrum within float32.
    count = whole.sum((0, 2))[..., None]
    white = samples.double().square().sum((0, 2)) / regular.sum((0, 2)).clamp_min(1)
    ridge = (white[:, None, None] + NOISE_FLOOR) * (0.01 + 1e-6 * count + 10 * (count < 100))
    lags = torch.arange(order + 1, device=model.device)
    gram = (runs.mT @ runs + ridge * (lags[:, None] == lags)) / (count + 10 * (count < 100))
    taps = torch.linalg.inv_ex(torch.linalg.cholesky_ex(gram)[0])[0][:, -1]
    response = power(taps.to(torch.complex128) @ phases(lags, model.d))
    variance = 1 / response.maximum(1e-7 * response.amax(1, True))
    variance = torch.where(noise.dof > 0, variance.clamp_min(NOISE_FLOOR), noise.variance)
    return AutoregressiveNoise(variance, noise.dof)


def nats_per_value(residuals: Residuals, noise: Noise) -> float:
    """The log likelihood of the residuals under noise of this colour, at its best level."""
    group = residuals.model.group
    operator = Mask(residuals.regular).bound(group, noise, residuals.whitened.dtype)
    squares = operator.whitened(residuals.coefficients, group, noise).double().square().sum((0, 2))
    counts = operator.observed(noise).sum(0) * noise.dof.sum(1)
    entropy = torch.xlogy(counts, (squares / counts.clamp_min(1)).clamp_min(1e-300)).sum() / 2
    return float((operator.log_determinant().sum() - entropy) / counts.sum().clamp_min(1))
