"""The Cramér–Rao bound."""

import math
from typing import Any

import torch
from torch.fft import rfft

from mra_torch import request
from mra_torch.basis.samples import as_channels
from mra_torch.devices import full_precision
from mra_torch.estimation import parameters
from mra_torch.estimation.grid import with_fine_grid
from mra_torch.estimation.information import fisher
from mra_torch.estimation.model import NOISE_FLOOR, Model
from mra_torch.estimation.uncertainty import errors_of
from mra_torch.limits import check_count
from mra_torch.shifts import degrees_of_freedom
from mra_torch.simulation import check_signals, check_weights

DRAWS, WIDTH = 40_000, 1600


@torch.no_grad()
@full_precision()
def cramer_rao(
    signals: Any, weights: Any, sigma: Any, n: float, *, fractional: bool = False, seed: int = 0
) -> float:
    """The least root-mean-square relative error that an unbiased estimate from ``n`` rows can have.

    The weights (equal if ``None``) count as unknown and σ as known. The Fisher information is a
    Monte Carlo estimate, which is good to about 1%.
    """
    values = as_channels(check_signals(signals)).double()
    (classes, channels, d), device = values.shape, values.device
    count, levels = (
        check_count("n", n, 1),
        request.check_sigma(0 if sigma is None else sigma, channels, device),
    )
    assert levels is not None
    size, centred = float(values.norm()), values - values.mean((0, 2), True)
    if not levels.any() or size == 0:
        return math.inf if levels.any() else 0.0
    scale = float(centred.std(correction=0) + levels.max())
    degrees = degrees_of_freedom(d, device).expand(channels, -1)
    noise = (levels / scale).square().clamp_min(NOISE_FLOOR)[:, None].expand_as(degrees)
    shares = check_weights(weights, classes).to(device).clamp_min(1e-30)
    model = Model(d, rfft(centred / scale, norm="ortho"), shares, noise, degrees, known_noise=True)
    model = with_fine_grid(model) if fractional else model
    information = fisher(model, DRAWS, seed, WIDTH)
    covariance = information.inverse(
        count, 0 * information.diagonal, parameters.free(model), fractional
    )
    errors = errors_of(covariance, model)
    errors = errors.without_sliding(model) if fractional else errors
    return float((errors.by_coefficient * degrees).sum().sqrt()) * scale / size
