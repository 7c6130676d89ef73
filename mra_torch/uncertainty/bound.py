"""The Cramér–Rao bound."""

import math
from typing import Any

import torch
from torch.fft import rfft

from mra_torch.assumptions import shifts
from mra_torch.assumptions.noise import GivenNoise
from mra_torch.core.devices import full_precision
from mra_torch.core.limits import check_count, check_sigma
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import as_channels
from mra_torch.likelihood import parameters
from mra_torch.likelihood.information import DENSE_UNALIGNED, fisher
from mra_torch.model import NOISE_FLOOR, Model, Shifts
from mra_torch.simulation.rows import check_signals, check_weights
from mra_torch.uncertainty.likelihood import errors_of

DRAWS = 40_000  # which give the bound to about 1%


@torch.no_grad()
@full_precision()
def cramer_rao(
    signals: Any, weights: Any, sigma: Any, n: float, *, fractional: bool = False, seed: int = 0
) -> float:
    """The least root-mean-square relative error that an unbiased estimate from ``n`` rows can have.

    The weights (equal if ``None``) count as unknown and σ as known. The Fisher information is a
    Monte Carlo estimate, which is good to about 1%.
    """
    values, count = as_channels(check_signals(signals)).double(), check_count("n", n, 1)
    (classes, channels, d), device = values.shape, values.device
    levels = check_sigma(0 if sigma is None else sigma, channels, device)
    size, centred = float(values.norm()), values - values.mean((0, 2), True)
    if not levels.any() or size == 0:
        return math.inf if levels.any() else 0.0
    scale = float(centred.std(correction=0) + levels.max())
    dof = degrees_of_freedom(d, device).expand(channels, -1)
    variance = (levels / scale).square().clamp_min(NOISE_FLOOR)
    noise = GivenNoise(variance[:, None].expand_as(dof), dof)
    shares = check_weights(weights, classes).to(device).clamp_min(1e-30)
    model = Model(rfft(centred / scale, norm="ortho"), shares, Shifts(d), noise)
    model = shifts.fractional(model) if fractional else model
    information, free = fisher(model, DRAWS, DENSE_UNALIGNED, seed), parameters.free(model)
    covariance = information.inverse(count, 0 * information.diagonal, free, pin=fractional)
    errors = errors_of(covariance, model)
    errors = errors.without_sliding(model) if fractional else errors
    return float((errors.by_coefficient * dof).sum().sqrt()) * scale / size
