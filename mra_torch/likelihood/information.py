"""The Fisher information, from the scores of rows drawn from the model itself.

The same matrix preconditions Newton steps, gives error bars and score tests, and is the Cramér–Rao
bound. It is dense among the strongest coefficients, whose errors are tied to each other through
the alignment, and diagonal elsewhere.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.devices import generator, normal
from mra_torch.core.fourier import samples_of
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import power
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import Likelihood
from mra_torch.model import LEAST_COVERAGE, Batch, Model, Operator

# A row's true shift beats d wrong ones once ‖θ‖²/σ² is past 2 log d: about this, for usual d.
ALIGNABLE_SNR = 12.0
CERTAIN_SNR = 2 * ALIGNABLE_SNR + 1  # Next to no row is then misaligned, so EM is nearly Newton.
# The width of the dense block, which takes a tenth of a second to invert at the larger. Where
# rows can be aligned, errors are nearly independent and it matters less.
DENSE_FEWEST, DENSE_ALIGNED, DENSE_UNALIGNED = 64, 400, 1600
# With m rows for P parameters, a Newton step leaves about P/m of the gain it set out to make.
FEWEST_ROWS_PER_PARAMETER, MOST_ROWS_PER_PARAMETER = 16, 200
# These give each variance to about 14% and 7%. Between them, a quarter as many as the data have.
FEWEST_ROWS_PER_CLASS, ENOUGH_ROWS_PER_CLASS = 100, 400
DRAWN_SHARE = 1 / 12  # of the data's rows: drawing and scoring them costs under half a pass


def draw(
    model: Model, count: int, seed: int, like: Batch | None = None
) -> Iterator[tuple[Batch, Tensor]]:
    """Chunks of rows from the model, as many from each class, and each row's weight.

    They take their operators from the rows of ``like``.
    """
    likelihood, group, device = Likelihood(model), model.group, model.device
    dtype, dof = likelihood.dtype, degrees_of_freedom(model.d, device)
    random, noise_random = np.random.default_rng(seed % 2**64), generator(seed, 1, device=device)
    cells = likelihood.log_prior.reshape(len(model), -1).softmax(1) / len(model)
    edges, signals = cells.flatten().cumsum(0)[:-1], likelihood.signals.to(dtype.to_complex())
    deviation = (model.noise.variance / dof).sqrt()[..., None].to(dtype)
    for start in range(0, count, likelihood.chunk_size):
        index = np.arange(start, min(start + likelihood.chunk_size, count))
        quantiles = torch.as_tensor((index + random.random(len(index))) / count, device=device)
        chosen = torch.bucketize(quantiles, edges)
        labels, levels = chosen // cells.shape[1], model.row_noise.draw(len(index), random)
        factors = np.stack([model.gain.draw(levels, random), levels])[..., None, None, None]
        gains, deviations = torch.as_tensor(factors, dtype=dtype, device=device)
        operator = Operator()
        if like is not None and not like.operator.is_identity:
            operator = like[random.integers(len(like), size=len(index))].operator
        rows = operator.forward(group.act(signals[chosen // group.size], chosen % group.size))
        noise = model.outliers.draw(normal((*rows.shape, 2), noise_random, device), model.d, random)
        torch.view_as_real(rows).mul_(gains).addcmul_(noise * deviations, deviation)
        rows.imag[..., dof == 1] = 0
        weights = model.weights[labels] * (len(model) / count)
        yield Batch(model.shown(rows), operator), weights.to(dtype)


def _strongest(model: Model, width: int) -> Tensor:
    """The parameters of the strongest coefficients, signals first and class by class."""
    used = model.noise.dof > 0
    strength = (model.weights[:, None, None] * power(model.signals)).sum(0) / model.noise.variance
    strength[:, 0] = math.inf
    strength = torch.where(used, strength, -1).flatten()
    chosen = torch.zeros_like(strength, dtype=torch.bool)
    chosen[strength.topk(min(len(strength), max(2, width // (2 * len(model) + 1)))).indices] = True
    chosen = chosen.view_as(used) & used
    signals, always = chosen[..., None].expand(len(model), -1, -1, 2), chosen.new_ones
    shifts = parameters.shift_probabilities(model) > 0
    entries = parameters.Entries(signals, always(len(model)), chosen.any(1), chosen, shifts)
    return entries.joined().nonzero()[:, 0]


@dataclass(frozen=True)
class Covariance:
    """A matrix that is dense on ``block``, where its inverse is held factored, and else diagonal."""

    block: Tensor
    factor: Tensor
    scale: Tensor
    diagonal: Tensor  # zero on the block

    def __matmul__(self, vector: Tensor) -> Tensor:
        solved = torch.cholesky_solve((self.scale * vector[self.block])[:, None], self.factor)
        return (self.diagonal * vector).index_copy_(0, self.block, self.scale * solved[:, 0])

    @cached_property
    def dense(self) -> Tensor:
        return torch.cholesky_inverse(self.factor) * self.scale * self.scale[:, None]

    @property
    def variances(self) -> Tensor:
        return self.diagonal.index_copy(0, self.block, self.dense.diagonal())


@dataclass(frozen=True)
class Information:
    """The Fisher information of one row at ``model``."""

    model: Model
    block: Tensor
    dense: Tensor
    diagonal: Tensor

    def inverse(
        self, count: float, precision: Tensor, free: Tensor, pin: bool = True
    ) -> Covariance:
        """``(count · information + diag(precision))⁻¹`` on the ``free`` parameters.

        Shifting a signal changes the likelihood little, or not at all if shifts are fractional.
        ``pin`` holds that direction, as the one that adds a constant to the logits is always held.
        """
        block, complete = self.block, parameters.complete_information(self.model)
        # Scores are float32, so nothing can be known of directions weaker than this.
        precision = precision + count * (1e-7 * self.diagonal + 1e-14 * complete)
        held = self._held(count)[: None if pin else 1, block]
        matrix = torch.addmm(self.dense, held.T, held, beta=count)
        matrix.diagonal().add_(precision[block])
        scale = free[block] / matrix.diagonal().clamp_min(1e-300).sqrt()
        matrix = matrix * scale * scale[:, None]
        for jitter in (1e-12, 1e-6, 1e-3, 1.0):
            matrix.diagonal().fill_(1 + jitter)
            factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
        diagonal = torch.where(free, 1 / (count * self.diagonal + precision), 0)
        return Covariance(block, factor, scale, diagonal.index_fill_(0, block, 0))

    def _held(self, count: float) -> Tensor:
        model = self.model
        held = self.diagonal.new_zeros((1 + len(model), len(self.diagonal)))
        signals, logits, *_ = parameters.split(held, model)
        logits[0] = model.weights * count**0.5
        shift_precision = (model.noise.precision * power(model.derivative)).sum((1, 2)) + 1e-30
        # A continuous shift is held ten times tighter than the data hold anything. A whole one
        # may still move by a twentieth of a sample.
        aligned = count * model.weights * shift_precision
        firmness = (10 * aligned.sqrt() if model.group.continuous else 20) / shift_precision
        slide = model.derivative * model.noise.precision * firmness[:, None, None]
        signals[1:].diagonal().copy_(torch.view_as_real(slide).movedim(0, -1))
        return held


def fisher(
    model: Model, budget: float, width: int, seed: int, like: Batch | None = None
) -> Information:
    """Estimate the information from about ``budget`` rows, or more if the dense ``width`` needs it."""
    block, likelihood = _strongest(model, width), Likelihood(model)
    fewest = max(FEWEST_ROWS_PER_PARAMETER * len(block), FEWEST_ROWS_PER_CLASS * len(model))
    count, diagonal = max(int(budget), fewest), 0 * parameters.complete_information(model)
    dense = diagonal.new_zeros((len(block), len(block)))
    for batch, weights in draw(model, count, seed, like):
        scores = parameters.gradient(model, likelihood.by_row(batch)).mul_(weights.sqrt()[:, None])
        chosen = scores if len(block) == len(diagonal) else scores.index_select(1, block)
        dense += chosen.T @ chosen
        diagonal += scores.square_().sum(0)
    # The inverse of a sample covariance is too large by this factor.
    dense = dense * (count / (count - len(block))) + _for_hidden_samples(model, block)
    return Information(model, block, dense, diagonal)


def _for_hidden_samples(model: Model, block: Tensor) -> Tensor | float:
    """Imagined information on the samples that few rows show, so that no step runs away there."""
    shares = model.weights.new_zeros((len(model), model.d))
    coverage = model.edges.coverage(shares + model.shift_distribution.by_sample(model.d), model.d)
    if coverage is None:
        return 0.0
    count = int((block < 2 * model.signals.numel()).sum())
    shape = *model.signals.shape, 2
    classes, channels, frequencies, parts = torch.unravel_index(block[:count], shape)
    units = model.signals.new_zeros((count, model.signals.shape[-1]))
    values = model.noise.whitening[channels, frequencies] * torch.where(parts > 0, 1j, 1)
    waves = samples_of(units.scatter_(1, frequencies[:, None], values[:, None].to(units)), model.d)
    lacking = (LEAST_COVERAGE - coverage).clamp_min(0) * model.weights[:, None]
    same = (classes[:, None] == classes) & (channels[:, None] == channels)
    gram = (waves * lacking[classes]) @ waves.T * same
    return torch.nn.functional.pad(gram, (0, len(block) - count) * 2)


def width_for(model: Model, count: float) -> int:
    """Of the dense block, for a data set of ``count`` rows."""
    snr = float(model.row_snr[: model.num_classes].min())
    if snr > CERTAIN_SNR and model.row_length == model.d:  # It must not cost many of their passes.
        short = min(count / model.dimension, 1)  # It holds next to nothing of a long row.
        return min(max(int(count / 8 * short), DENSE_FEWEST), DENSE_ALIGNED)
    if snr > ALIGNABLE_SNR:
        return DENSE_ALIGNED
    fits = model.signals[0].numel() * (2 * len(model) + 1) <= DENSE_UNALIGNED
    return DENSE_UNALIGNED if fits else min(max(int(count / 8), DENSE_ALIGNED), DENSE_UNALIGNED)


def budget_for(model: Model, count: float) -> float:
    """Rows to draw for a data set of ``count``."""
    width = min(3 * model.signals.numel(), DENSE_ALIGNED)
    enough = min(count / 4, ENOUGH_ROWS_PER_CLASS * len(model))
    return max(min(DRAWN_SHARE * count, MOST_ROWS_PER_PARAMETER * width), enough)
