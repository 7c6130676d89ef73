"""Rows that were clipped, or squeezed by an amplifier at the end of its range."""

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT, TEST_VALUES
from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.core.tensors import add_at
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model

NOTE = (
    "The noise is squeezed at the signal's extremes, as if the rows were clipped, and about "
    "{size:.0%} of the signal may be cut off. Record with more range."
)
TIE = 1e-5  # of a channel's range: values so close are one, but for the rounding of float32
LEVELS = 16  # bins of the fitted value, in each of which the noise is measured
QUIET = 0.8  # Noise with less than this share of its variance has been squeezed.


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    model = residuals.model
    wanted = max(TEST_VALUES // int(model.dimension), 100 * len(model))
    return _cut_off(residuals.first(wanted), _at_rails(model, rows[:wanted]))[:, None]


def _at_rails(model: Model, rows: Batch) -> Tensor:
    """``(n, C, d)``: the samples at a channel's greatest or least value, where they pile up there."""
    samples = samples_of(rows.coefficients, model.row_length)
    low, high = samples.amin((0, 2), True), samples.amax((0, 2), True)
    found = torch.zeros_like(samples, dtype=torch.bool)
    for distance in (samples - low, high - samples):
        at, near = (distance < share * (high - low) for share in (TIE, 0.05))
        counts = at.sum((0, 2), True)
        others = near.sum((0, 2), True) - counts  # Counts of a few levels have none.
        found |= at & (counts > others / 2 + 10) & (others > 0)
    # Without noise, a signal's own extremes recur in every row.
    deviation = model.shown_variance(model.noise.variance)[:, 1:].mean(1, True).sqrt()
    found &= deviation > 50 * TIE * (high - low)
    found = found.float().mean(1, True) if model.is_rotated else found
    return torch.nn.functional.pad(found.float(), (0, model.d - model.row_length))


def _cut_off(residuals: Residuals, at_rails: Tensor) -> Tensor:
    """``(K, C, F)``: about what is missing from extremes at which the noise is squeezed.

    Clipping flattens noise and signal alike. Counts are quiet where they are low too, but their
    variance follows a straight line.
    """
    model, (samples, means) = residuals.model, residuals.centred()
    fitted = samples_of(residuals.fitted, model.d) + means * residuals.levels
    signals = samples_of(model.signals, model.d)
    signals = signals + (means * residuals.levels).mean(0) * (model.noise.dof[:, :1] == 0)
    low, high = signals.amin((0, 2))[:, None], signals.amax((0, 2))[:, None]
    first = LEVELS * torch.arange(model.channels, device=model.device)[:, None]

    def bins(values: Tensor) -> Tensor:
        scaled = (values - low.to(values)) * (LEVELS / (high - low + 1e-30)).to(values)
        return scaled.clamp_(0, LEVELS - 1).long() + first

    index, regular = bins(fitted), residuals.regular.to(samples)
    counts, squares, clipped = (
        add_at(index, x, LEVELS * model.channels).view(-1, LEVELS)
        for x in (regular, samples.square(), regular * at_rails)
    )
    counts = counts + 1e-9
    variance, level = squares / counts, torch.arange(LEVELS, device=model.device).to(counts)
    centre = (counts * level).sum(1, True) / counts.sum(1, True)
    typical = squares.sum(1, True) / counts.sum(1, True)
    level = level - centre
    slope = (squares * level).sum(1, True) / (counts * level.square()).sum(1, True)
    expected = typical + (slope * level).clamp_max(0)
    ratio = variance / expected.clamp_min(1e-300) * (1 + SIGNIFICANT * (2 / counts).sqrt())
    # Without noise, the residuals are only the fit's own rounding.
    noisy = model.noise.fitted.any(1, True) & (typical.sqrt() > 50 * TIE * (high - low))
    squeezed = (ratio < QUIET) & (counts > 50) & noisy
    # Only a run of such bins that reaches an end of the range counts.
    runs = squeezed | (counts <= 50)
    squeezed &= runs.cumprod(1).bool() | runs.flip(1).cumprod(1).flip(1).bool()
    lost = ((1 - ratio.sqrt()) * squeezed).maximum(clipped / counts).flatten()[bins(signals)]
    return half_spectrum(lost * (signals - signals.median(2, True).values))
