"""Starts from the mean and the covariance alone, which suffice if shifts are not uniform.

The covariance is then not circulant, and the rows needed grow as 1/SNR², not 1/SNR³ (Abbe, Bendory,
Leeb, Pereira, Sharon and Singer, 2019). Signals and shift probabilities are fitted to both moments
by least squares, from several starts at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mra_torch.assumptions.shift_distribution import LearnedDistribution
from mra_torch.core.devices import generator, normal
from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.data.rows import Rows
from mra_torch.model import Batch, Model, Noise, Shifts

# Starts run at once: as many as keep a step to a few hundredths of a second.
FEWEST_STARTS, MOST_STARTS, JACOBIAN_VALUES = 6, 32, 1 << 22
STEPS = 40  # Tuned: starts that end well take about twenty.
KEPT = 3  # Minima of nearly one cost can differ, and only the likelihood tells them apart.


def _sums(batches: Iterable[Batch], model: Model) -> Tensor:
    """``(d + 1, d + 1)``: the products of the centred rows' samples and of a one."""
    d = model.d
    total = model.weights.new_zeros((d + 1, d + 1), dtype=torch.float64)
    for batch in batches:
        rows = samples_of(batch.coefficients[:, 0], d)
        rows = torch.nn.functional.pad(rows - rows.mean(1, True), (0, 1), value=1)
        total += rows.T @ rows
    return total


@dataclass(frozen=True)
class _Problem:
    """The unknowns are ``(B, 2, K, d)``: signals, and the probability of each class and shift."""

    moments: Tensor  # (d + 1, d + 1), in units of the rows' variance
    count: float

    def linearised(self, unknowns: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals ``(B, R)`` in deviations, and their derivatives ``(B, P, R)``."""
        (signals, shares), d = unknowns.unbind(1), unknowns.shape[-1]
        points = torch.arange(d, device=unknowns.device)
        lags = (points - points[:, None]) % d
        centring = torch.eye(d, device=unknowns.device) - 1 / d
        orbit = torch.nn.functional.pad((signals @ centring)[..., lags], (0, 1), value=1)
        by_share = orbit[..., None] * orbit[..., None, :]
        # Sample t of a signal is at i in the rows of shift i − t.
        half = shares[..., lags, None] * orbit[:, :, lags]
        half = centring @ (half - half.mean(2, True))
        half = torch.nn.functional.pad(half, (0, 0, 0, 1))
        jacobian = torch.stack([half + half.mT, by_share], 1).flatten(1, 3).flatten(2)
        residuals = (shares[..., None, None] * by_share).sum((1, 2)) - self.moments
        # The noise's level is projected out, and the probabilities are held to a sum of one.
        noise = torch.nn.functional.pad(centring, (0, 1, 0, 1)).flatten() / (d - 1) ** 0.5
        weights = torch.full_like(noise, (self.count / 2) ** 0.5)
        weights[-1] *= 10
        both = torch.cat([residuals.flatten(1)[:, None], jacobian], 1)
        both = (both - (both @ noise)[..., None] * noise) * weights
        return both[:, 0], both[:, 1:]

    def descend(self, unknowns: Tensor, prior: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """Levenberg–Marquardt, under a normal ``prior``. Returns the minima and their costs."""
        precision = deviation.expand_as(prior).flatten() ** -2

        def evaluated(unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            (residuals, jacobian), off = self.linearised(unknowns), (unknowns - prior).flatten(1)
            gradient = (jacobian @ residuals[..., None])[..., 0] + precision * off
            cost = residuals.square().sum(1) + off.square() @ precision
            return cost, gradient, jacobian @ jacobian.mT + precision.diag()

        state, damping = (unknowns, *evaluated(unknowns)), unknowns.new_ones((len(unknowns), 1))
        for _ in range(STEPS):
            unknowns, cost, gradient, matrix = state
            damped = matrix + torch.diag_embed(damping * matrix.diagonal(dim1=1, dim2=2))
            moved = unknowns - torch.linalg.solve_ex(damped, gradient)[0].view_as(unknowns)
            trial = (moved, *evaluated(moved))
            better = trial[1] < cost
            pairs = zip(trial, state, strict=True)
            state = tuple(a.where(better.view(-1, *[1] * (a.ndim - 1)), b) for a, b in pairs)  # type: ignore[assignment]
            damping = (damping * torch.where(better, 0.3, 5)[:, None]).clamp(1e-4, 1e4)
        return state[0], state[1]


def by_two_moments(rows: Rows, rough: Model, seed: int) -> list[Model]:
    """The best few fits, if they are quick to make. ``rough`` gives a start, and the signals' size."""
    classes, d, device = len(rough), rough.d, rough.device
    count = min(JACOBIAN_VALUES // (2 * classes * d**3), MOST_STARTS)
    if rough.channels > 1 or count < FEWEST_STARTS:
        return []
    sums = rows.total(_sums, rough)
    moments, variance = sums / sums[d, d], float(sums.diagonal()[:d].mean() / sums[d, d])
    scale = torch.nn.functional.pad(moments.new_full((d,), variance**-0.5), (0, 1), value=1)
    problem = _Problem((moments * scale * scale[:, None]).float(), float(sums[d, d]))
    signals = samples_of(rough.signals[:, 0], d).float() / variance**0.5
    # The mean row is a blur of the signals, so they are no smaller.
    size = max(float(signals.std(1).max()), 2 * float(problem.moments[d, :d].std()))
    prior = torch.stack([0 * signals, torch.full_like(signals, 1 / (classes * d))])
    starts = prior.repeat(count, 1, 1, 1)
    starts[:, 0] = size * normal((count, classes, d), generator(seed, 7), device)
    starts[0, 0], starts[1, 0] = signals, problem.moments[d, :d] + signals / 10
    deviation = prior.new_tensor([2 * size, 1 / (classes * d**0.5)])[:, None, None]
    found, costs = problem.descend(starts, prior, deviation)

    def model(signals: Tensor, shares: Tensor) -> Model:
        shares = shares.clamp_min(0.1 / (classes * d))
        weights = shares.sum(1) / shares.sum()
        signals = (signals - signals.mean(1, True)) * variance**0.5
        left = max(variance - float(weights @ signals.square().mean(1)), variance / 100)
        noise = Noise(rough.noise.variance.clone(), rough.noise.dof)
        noise.variance[:, 1:] = left * d / (d - 1)
        coefficients = half_spectrum(signals)[:, None]
        coefficients[..., 0] = rough.signals[..., 0]
        distribution = LearnedDistribution(shares / shares.sum(1, True))
        parts = {"group": Shifts(d), "noise": Noise.like(noise), "shift_distribution": distribution}
        return replace(rough, signals=coefficients, weights=weights, **parts)  # type: ignore[arg-type]

    ranked = costs.sort()
    distinct = ranked.values.diff(prepend=ranked.values[:1] - 1) > 0.1
    return [model(*found[i].double()) for i in ranked.indices[distinct][:KEPT]]
