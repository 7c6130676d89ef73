"""Rows that vary about their class, as they do if a class is missing or they are warped."""

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.fourier import half_spectrum
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import patterns
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch

NOTE = (
    "Aligned rows vary about their class in a pattern that is not noise, by {size:.0%} of the "
    "signal. Try {advice}. Stretched or warped rows look the same."
)
# Fainter rows are aligned to suit their class, and so show only a share of a pattern. Tuned.
SHOWN_FROM = 3 * ALIGNABLE_SNR
TRIPLE_FREQUENCIES = 32  # the lowest, which make 256 triples


def errors(residuals: Residuals, rows: Batch, count: int) -> Tensor:
    hidden = max(SHOWN_FROM / max(residuals.model.mean_snr, ALIGNABLE_SNR), 1)
    return torch.cat([hidden * patterns(residuals), _unaligned(residuals)[:, None]], 1)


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
