"""Noise that changes its size or colour along a row, each row in its own way.

Faint signals are found only from how rows differ from Gaussian noise, so such noise can make one.
"""

import torch
from torch import Tensor
from torch.fft import rfft

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.tensors import power
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch

NOTE = (
    "The noise comes in bursts, or changes its colour along the rows, and in rows this faint it "
    "could make up {size:.0%} of the signal. Drop the rows with bursts, or undo any stretching."
)
SHORTEST = 12  # samples; shorter rows have no quick changes to compare the slowest with


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    """The products of neighbouring residuals should have no more slow waves than quick ones."""
    model, length = residuals.model, residuals.model.row_length
    if length < SHORTEST:
        return 0 * model.signals[:, None]
    regular = residuals.regular[..., :length]
    regular[..., [0, 1, -2, -1]] = False  # Coloured noise that is cut from a recording jumps there.
    values = (residuals.whitened * residuals.weights.sqrt())[..., :length] * regular
    squares = values.square()
    squares -= regular * squares.sum(2, True) / regular.sum(2, True).clamp_min(1)
    products = torch.stack([squares / 2**0.5, values * values.roll(1, 2)])
    waves = power(rfft(products - products.mean(1, True)))
    excess = (waves[..., 1] - waves[..., 3 : max(length // 4, 5)].mean(3)).mean(2)
    spread, mean = torch.std_mean(excess, 1, correction=0)
    # A wave of depth m adds (m · length / 2)² there, and moves m of the noise's energy.
    moved = 2 * (mean * (mean > SIGNIFICANT * spread / len(values) ** 0.5)).max().sqrt()
    snr = model.mean_snr + 1e-30
    share = min(float(moved) * model.channels / snr, 1) * min(ALIGNABLE_SNR / snr, 1)
    return share * model.centred_signals[:, None]
