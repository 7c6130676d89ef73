"""What a sample of rows shows before any model is fitted."""

import math

import numpy as np
import torch
from torch import Tensor

from mra_torch.estimation.model import NOISE_FLOOR, Model
from mra_torch.invariants.products import products
from mra_torch.shifts import degrees_of_freedom

SIGNIFICANT = 5.0  # standard deviations
WRAP_TRIPLES, BLOCK_VALUES = 8192, 1 << 19
SURVEY_ROWS = 8192
SHORT = 64  # Rows up to this length are never cut.


def noise_only(d: int, spectrum: Tensor, means: Tensor) -> Model:
    """The model in which rows with this power ``spectrum`` hold no signal but their ``means``.

    Coefficients that never vary, such as those of a dead channel, are left out.
    """
    degrees = degrees_of_freedom(d, spectrum.device) * (spectrum > NOISE_FLOOR)
    signals = torch.zeros_like(spectrum, dtype=torch.complex128)[None]
    signals[0, :, 0] = means
    weights, noise = spectrum.new_ones(1), spectrum.clamp_min(NOISE_FLOOR)
    return Model(d, signals, weights, noise, degrees, coloured=True)


def survey(sample: Tensor, d: int) -> Model:
    """`noise_only` for the rows of ``sample``."""
    rows = sample[:SURVEY_ROWS]
    spectrum = torch.view_as_real(rows).square().mean(0).sum(-1).double()
    means = rows[:, :, 0].real.double()
    spectrum[:, 0] = means.var(0, correction=0)
    return noise_only(d, spectrum, means.mean(0))


def shifts_are_uneven(sample: Tensor, null: Model) -> bool:
    """Whether the mean row is more than a constant, as it is only if shifts are not uniform."""
    excess = len(sample) * (sample.mean(0).abs().square() * null.precision)[:, 1:].sum()
    degrees = float(null.degrees[:, 1:].sum())
    return float(excess) > degrees + SIGNIFICANT * math.sqrt(2 * degrees * len(null.noise)) + 10


def shifts_are_whole(sample: Tensor, null: Model, seed: int) -> bool:
    """Whether triples that wrap around have a mean, which uniform fractional shifts would erase.

    Each block of rows is scored against the mean of the blocks before it, so the test holds however
    the triples are correlated, and stops as soon as it is sure.
    """
    d, (channels, frequencies), top = null.d, null.noise.shape, (null.d - 1) // 2
    random = np.random.default_rng(seed % 2**64)
    wanted = min(8 * d, WRAP_TRIPLES)
    pairs = random.integers(1, top + 1, (16 * wanted, 2)) if top else np.zeros((0, 2), int)
    triples = np.column_stack([pairs, d - pairs.sum(1)])
    triples = triples[triples[:, 2] <= top]
    triples = triples + frequencies * random.integers(0, channels, triples.shape)
    triples = random.permutation(np.unique(np.sort(triples, 1), axis=0))[:wanted]
    if not len(triples):
        return False
    index = torch.as_tensor(triples, device=sample.device)
    whitening = (null.degrees.sign() * null.noise.rsqrt()).flatten().to(sample.dtype)[:, None]
    seen, start, total, variance = None, 0, 0.0, 0.0
    while start < len(sample):
        block = sample[start : start + min(max(start // 2, 64), BLOCK_VALUES // len(index))]
        values = products(block.flatten(1).T.contiguous() * whitening, index)
        if seen is not None:
            scores = (seen.conj() @ values).real
            total, variance = total + float(scores.sum()), variance + float(scores.square().sum())
            if total > SIGNIFICANT * math.sqrt(variance):
                return True
        seen = values.sum(1) if seen is None else seen + values.sum(1)
        start += len(block)
    return False


def detectable_length(null: Model, count: int) -> int:
    """An odd length that holds twice the band in which power stands above a flat floor.

    It is ``d`` itself unless that saves at least half.
    """
    spectrum = null.noise[:, 1:]
    if null.d <= SHORT:
        return null.d
    floor = spectrum[:, -spectrum.shape[1] // 4 :].median(1, True).values
    excess, error = (spectrum - floor).abs(), floor * (SIGNIFICANT / math.sqrt(count) + 0.05)
    peak = excess.amax(1, True)
    if not (peak > 10 * error).any():  # Then what cannot be seen may hold as much as what can.
        return null.d
    # Power a thousandth of the peak adds nothing to a start, even where it can be seen.
    top = int((excess > error + 1e-3 * peak).any(0).nonzero().max()) + 1
    length = 2 * max(2 * top, 6) + 1
    return length if 2 * length <= null.d else null.d


def resampled(model: Model, like: Model) -> Model:
    """``model`` cut or padded to the length of ``like``, which supplies what is missing."""
    if model.d == like.d:
        return model
    shared = min(model.d, like.d) // 2 + 1
    signals, noise = like.signals.new_zeros((len(model), *like.noise.shape)), like.noise.clone()
    signals[..., :shared], noise[:, :shared] = model.signals[..., :shared], model.noise[:, :shared]
    degrees = like.degrees.clone()
    degrees[:, 0] = model.degrees[:, 0]
    resized = model.but(d=like.d, signals=signals, noise=noise, degrees=degrees, shift_prior=None)
    resized = resized.but(points=2 * like.d)
    return resized if model.coloured else resized.with_white_noise()
