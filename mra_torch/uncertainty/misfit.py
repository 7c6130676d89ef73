"""Goodness of fit: what the residuals show that noise would not, and how large it is.

Real rows always misfit a little, so each finding is judged by its size beside the signals. Rows
that vary about their class in a pattern have no one true signal: a missing class, a warp or a poor
maximum leaves the estimate off by up to the size of that pattern.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import add_at, power
from mra_torch.likelihood.patterns import patterns
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model

# A pattern of relative size s is taken as an error of this many s. The true error can reach s, which
# is then two thirds of the three deviations that the verdict promises.
ERROR_PER_SIZE = 0.5
POOR = 0.2  # the size from which the signals are a poor summary of their rows
# The rows looked at, which hold at most this many values: all of a few, and a share of many.
FEWEST_ROWS, SHARE_OF_ROWS, MOST_VALUES = 2000, 1 / 64, 1 << 19
SAMPLE_VALUES = 1 << 15  # of those, for the variances by sample and by level
TRIPLE_FREQUENCIES = 32  # the lowest, which make 256 triples
TIE = 1e-5  # of a channel's range: values so close are one, but for the rounding of float32
LOW_GAIN = 0.4  # of the median. The gain drawn for a row of noise seldom reaches it. Tuned.
LEVELS = 16  # bins of the fitted value, in each of which the noise is measured
QUIET = 0.8  # Noise with less than this share of its variance has been squeezed.


@dataclass(frozen=True)
class Misfit:
    """Sizes are relative to the signals less their means."""

    pattern: float  # of the rows' variation about their classes, beyond the noise
    saturation: float  # of what seems to be cut off the signals' extremes
    empty: float  # the share of rows with next to no signal, which shrink the others' average
    by_sample: Tensor  # (K, d): the variance of the aligned residuals, over the noise's
    modes: Tensor  # (K, M, C, F): the errors that those three stand for

    @property
    def size(self) -> float:
        return math.hypot(self.pattern, self.saturation, self.empty)


def misfit_of(model: Model, sample: Batch, count: int, seed: int) -> Misfit:
    """``sample`` is from ``count`` rows."""
    wanted = min(max(FEWEST_ROWS, SHARE_OF_ROWS * count), max(MOST_VALUES / model.dimension, 64))
    rows = sample[: int(wanted)]
    residuals = Residuals.of(model, rows, seed)
    varying = torch.cat([patterns(residuals), _unaligned(residuals)[:, None]], 1)
    empty = _empty_share(residuals)
    residuals = residuals.first(max(SAMPLE_VALUES // int(model.dimension), 100 * len(model)))
    cut = _saturation(residuals, _at_rails(model, rows[: len(residuals.weights)]))[:, None]
    size = _energy(model, model.signals[:, None]) + 1e-12
    pattern, saturation = ((_energy(model, x) / size) ** 0.5 for x in (varying, cut))
    squares = residuals.by_position(residuals.whitened.square() * residuals.weights).sum(1)
    by_sample = squares / residuals.by_position(residuals.weights > 0).sum(1)
    centred = model.centred_signals
    modes = torch.cat([varying, cut, empty * centred[:, None]], 1) * ERROR_PER_SIZE
    return Misfit(pattern, saturation, empty, by_sample[:, : model.row_length], modes)


def _energy(model: Model, modes: Tensor) -> float:
    """Of ``modes (K, M, C, F)`` as rows show them, without their means."""
    shown = power(model.shown(modes)) * degrees_of_freedom(model.row_length, model.device)
    return float(shown[..., 1:].sum())


def _empty_share(residuals: Residuals) -> float:
    """Of the rows whose gain is low, those beyond the share that log-normal gains would have."""
    gains = residuals.gains.flatten()
    middle, upper = gains.quantile(gains.new_tensor([0.5, 0.84])).tolist()
    if not upper > middle > 0:
        return 0.0
    expected = math.erfc(-math.log(LOW_GAIN) / math.log(upper / middle) / math.sqrt(2)) / 2
    return max(float((gains < LOW_GAIN * middle).float().mean()) - expected, 0)


def _unaligned(residuals: Residuals) -> Tensor:
    """``(K, C, F)``: the size of a signal that is still in the residuals, at shifts of its own.

    It passes for coloured noise, but for its bispectrum: a share s of the power gives ``|B|² = s³``.
    """
    model, noise = residuals.model, residuals.model.noise
    top = min((model.d - 1) // 2, TRIPLE_FREQUENCIES)
    if not noise.memory or top < 4:
        return 0 * model.signals
    spectra = half_spectrum(residuals.whitened * residuals.weights.sqrt())[..., : top + 1]
    first, second = (x + 1 for x in torch.triu_indices(top, top, device=model.device))
    first, second = first[first + second <= top], second[first + second <= top]
    halves = []  # whose noise is independent, so that it drops out of their product
    for half in spectra.tensor_split(2):
        parts = half.split(max(1, (1 << 18) // (len(first) * model.channels)))
        sums = [
            (x[..., first] * x[..., second] * x[..., first + second].conj()).sum(0) for x in parts
        ]
        means = torch.stack(sums).sum(0) / max(len(half), 1)
        halves.append(means - means.mean(1, True))  # Skewed noise adds the same to every triple.
    # Bands from the lowest frequency up, so that a smooth signal is not lost among empty triples.
    bands = (first + second)[:, None] <= torch.arange(top + 1, device=model.device)
    counts = bands.sum(0).clamp_min(1)
    cubes = (halves[0] * halves[1].conj()).real.double() @ bands.double() / counts
    chance = 2 * (SIGNIFICANT + 4 / counts.sqrt()) / (len(spectra) * counts.sqrt())
    shares = (cubes * (cubes > chance)).clamp(0, 1) ** (1 / 3)
    found = torch.zeros_like(noise.variance)
    found[:, 1 : top + 1] = shares.flip(1).cummax(1).values.flip(1)[:, 1:]
    return (found * noise.variance).sqrt().expand_as(model.signals).to(model.signals)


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


def _saturation(residuals: Residuals, at_rails: Tensor) -> Tensor:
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
    squeezed = (ratio < QUIET) & (counts > 50) & model.noise.fitted.any(1, True)
    # Only a run of such bins that reaches an end of the range counts.
    runs = squeezed | (counts <= 50)
    squeezed &= runs.cumprod(1).bool() | runs.flip(1).cumprod(1).flip(1).bool()
    lost = ((1 - ratio.sqrt()) * squeezed).maximum(clipped / counts).flatten()[bins(signals)]
    return half_spectrum(lost * (signals - signals.median(2, True).values))
