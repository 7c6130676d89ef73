"""The Fisher information, from the scores of rows drawn from the model itself.

The same matrix preconditions Newton steps, gives error bars and score tests, and is the Cramér–Rao
bound. It is dense among the strongest coefficients, whose errors are tied to each other through
the alignment, and diagonal elsewhere.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mra_torch.devices import generator, normal
from mra_torch.estimation import parameters
from mra_torch.estimation.likelihood import Likelihood, log_prior
from mra_torch.estimation.model import Model, power
from mra_torch.shifts import phases

# Rows can be aligned one by one above this ‖θ‖²/σ², and surely above the second.
ALIGNABLE_SNR, CERTAIN_SNR = 12.0, 25.0
# The width of the dense block: where rows can be aligned it matters less.
CORE_ALIGNED, CORE_UNALIGNED = 400, 1600
# With m rows for P parameters, a Newton step leaves about P/m of the gain it set out to make.
FEWEST_ROWS_PER_PARAMETER, MOST_ROWS_PER_PARAMETER, FEWEST_ROWS_PER_CLASS = 16, 200, 400


def draw(likelihood: Likelihood, count: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of rows from the model, as many from each class, and each row's weight."""
    model, grid, dtype = likelihood.model, likelihood.grid, likelihood.dtype
    classes, device = len(model), model.device
    random, noise_random = np.random.default_rng(seed % 2**64), generator(seed, 1, device=device)
    cumulative = (log_prior(model, grid).softmax(1) / classes).flatten().cumsum(0)
    deviation = (model.noise / (2 - model.is_real.double())).sqrt()[..., None].to(dtype)
    signals = model.signals.to(dtype.to_complex())
    for start in range(0, count, likelihood.rows):
        size = min(likelihood.rows, count - start)
        quantiles = (start + np.arange(size) + random.random(size)) / count
        cells = torch.bucketize(torch.as_tensor(quantiles, device=device), cumulative[:-1])
        rows = signals[cells // grid.points]
        if model.fractional or model.shift_prior is not None:  # otherwise scores ignore the shift
            rows *= phases(grid.shifts[cells % grid.points], model.d)[:, None].to(rows.dtype)
        noise = normal((*rows.shape, 2), noise_random, device).to(dtype)
        if model.tail < math.inf:
            levels = (model.tail / random.chisquare(model.tail, size)) ** 0.5
            noise *= torch.as_tensor(levels, dtype=dtype, device=device)[:, None, None, None]
        torch.view_as_real(rows).addcmul_(noise, deviation)
        rows.imag.mul_(~model.is_real)
        yield rows, (model.weights[cells // grid.points] * (classes / count)).to(dtype)


def _core(model: Model, width: int) -> Tensor:
    """The parameters of the strongest coefficients, signals first and class by class."""
    strength = (model.weights[:, None, None] * power(model.signals)).sum(0) / model.noise
    strength[:, 0] = math.inf
    strength = torch.where(model.degrees > 0, strength, -1).flatten()
    chosen = torch.zeros_like(strength, dtype=torch.bool)
    chosen[strength.topk(min(len(strength), max(2, width // (2 * len(model) + 1)))).indices] = True
    chosen = chosen.view_as(model.noise) & (model.degrees > 0)
    signals = chosen[..., None].expand(len(model), -1, -1, 2)
    always = chosen.new_ones
    return parameters.join(signals, always(len(model)), always(len(chosen)), chosen).nonzero()[:, 0]


@dataclass(frozen=True)
class Inverse:
    """The inverse of a matrix that is dense on ``core`` and diagonal elsewhere."""

    core: Tensor
    dense: Tensor
    diagonal: Tensor  # zero on the core

    def __matmul__(self, vector: Tensor) -> Tensor:
        return (self.diagonal * vector).index_copy_(0, self.core, self.dense @ vector[self.core])

    def variances(self) -> Tensor:
        return self.diagonal.index_copy(0, self.core, self.dense.diagonal())


@dataclass(frozen=True)
class Information:
    """The Fisher information of one row at ``model``."""

    model: Model
    core: Tensor
    dense: Tensor
    diagonal: Tensor

    def inverse(self, count: float, precision: Tensor, free: Tensor, pin: bool = True) -> Inverse:
        """``(count · information + diag(precision))⁻¹`` on the ``free`` parameters.

        Shifting a signal changes the likelihood little, or not at all if shifts are fractional.
        ``pin`` holds that direction, as the one that adds a constant to the logits is always held.
        """
        model, core = self.model, self.core
        # Scores are float32, so nothing can be known of directions weaker than this.
        precision = precision + count * (1e-7 * self.diagonal + 1e-14 * self._complete)
        held = self._held(count)[: None if pin else 1, core]
        matrix = torch.addmm(self.dense, held.T, held, beta=count)
        matrix.diagonal().add_(precision[core])
        mask = free[core].double()
        scale = mask / matrix.diagonal().clamp_min(1e-300).sqrt()
        matrix = matrix * scale * scale[:, None]
        for jitter in (1e-12, 1e-6, 1e-3, 1.0):
            matrix.diagonal().fill_(1 + jitter)
            factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
        diagonal = torch.where(free, 1 / (count * self.diagonal + precision), 0)
        dense = torch.cholesky_inverse(factor) * scale * scale[:, None]
        return Inverse(core, dense, diagonal.index_fill_(0, core, 0).to(model.noise))

    @property
    def _complete(self) -> Tensor:
        return parameters.complete_information(self.model)

    def _held(self, count: float) -> Tensor:
        model = self.model
        held = self.diagonal.new_zeros((1 + len(model), len(self.diagonal)))
        signals, logits, _, _ = parameters.split(held, model)
        logits[0] = model.weights * count**0.5
        sharpness = model.sharpness.clamp_min(1e-30)
        # On whole shifts a step may still slide a signal by a twentieth of a sample.
        stiffness = (
            100 * count * model.weights * sharpness if model.fractional else 400 + 0 * sharpness
        )
        slide = 1j * model.omega * model.precision * model.signals
        slide = slide * (stiffness.sqrt() / sharpness)[:, None, None]
        signals[1:].diagonal().copy_(torch.view_as_real(slide).movedim(0, -1))
        return held


def fisher(model: Model, budget: float, seed: int, width: int | None = None) -> Information:
    """Estimate the information from about ``budget`` rows, or more if the model's size needs it."""
    if width is None:
        aligned = float(model.row_snr[: model.num_classes].min()) > ALIGNABLE_SNR
        width = CORE_ALIGNED if aligned else CORE_UNALIGNED
    core, likelihood = _core(model, width), Likelihood(model)
    count = int(
        max(budget, FEWEST_ROWS_PER_PARAMETER * len(core), FEWEST_ROWS_PER_CLASS * len(model))
    )
    complete = parameters.complete_information(model)
    dense, diagonal = complete.new_zeros((len(core), len(core))), torch.zeros_like(complete)
    for rows, weights in draw(likelihood, count, seed):
        scores = parameters.gradient(model, likelihood.by_row(rows)).mul_(weights.sqrt()[:, None])
        block = scores if len(core) == len(complete) else scores.index_select(1, core)
        dense += block.T @ block
        diagonal += scores.square_().sum(0)
    # The inverse of a sample covariance is too large by this factor.
    return Information(model, core, dense * (count / (count - len(core))), diagonal)


def budget_for(model: Model, count: int) -> float:
    """Rows to draw for a data set of ``count``: a fraction of a pass."""
    return min(count / 12, MOST_ROWS_PER_PARAMETER * min(3 * model.signals.numel(), CORE_ALIGNED))
