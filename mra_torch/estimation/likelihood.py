"""The one likelihood pass: posteriors over class and shift, and the statistics they give."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.devices import chunk_rows
from mra_torch.estimation.grid import Grid, grid_of, norms
from mra_torch.estimation.model import Model, power

# Above this ‖θ‖²/σ², a float32 residual would be a difference of numbers with too few digits.
MAX_FLOAT32_SNR = 2e4
BITS = 1 / math.log(2)  # exp2 is more than twice as fast as exp


def working_dtype(model: Model) -> torch.dtype:
    scale = float((model.precision * model.signals.abs().square()).sum((1, 2)).max())
    return torch.float32 if scale < MAX_FLOAT32_SNR else torch.float64


def templates(model: Model, grid: Grid) -> Tensor:
    """What `correlate` multiplies rows by to get their inner products with the shifted signals."""
    return torch.complex(model.signals.real, -model.signals.imag) * (model.precision / grid.counted)


def correlate(rows: Tensor, templates: Tensor, grid: Grid) -> Tensor:
    """Coefficients ``(..., C, F)`` against `templates` ``(K, C, F)``; ``(..., K, points)``."""
    cross = rows[..., None, 0, :] * templates[:, 0]
    for channel in range(1, templates.shape[1]):
        cross = torch.addcmul(cross, rows[..., None, channel, :], templates[:, channel])
    return grid.evaluate(cross)


def log_prior(model: Model, grid: Grid) -> Tensor:
    """``(K, points)``: the log probability of each class and shift."""
    if model.shift_prior is None:
        return (model.weights[:, None] / grid.points).log().expand(-1, grid.points)
    return (model.weights[:, None] * grid.from_bins(model.shift_prior)).log()


def log_normaliser(model: Model) -> Tensor:
    """The log density of the noise at zero."""
    spread, size, tail = (
        -(model.degrees * model.noise.log()).sum() / 2,
        model.degrees.sum(),
        model.tail,
    )
    if tail == math.inf:
        return spread - size / 2 * math.log(2 * math.pi)
    shape = torch.lgamma((tail + size) / 2) - math.lgamma(tail / 2)
    return spread + shape - size / 2 * math.log(tail * math.pi)


def log_joint(rows: Tensor, model: Model, grid: Grid) -> Tensor:
    """The log density of rows ``(..., C, F)`` with each class and shift, under Gaussian noise.

    `Likelihood` adds up the same terms, in place and without gradients.
    """
    fits = correlate(rows, templates(model, grid).to(rows.dtype), grid)
    offsets = log_prior(model, grid) - norms(model, grid) / 2 + log_normaliser(model)
    energy = (power(rows) * model.precision).sum((-2, -1), True)
    return fits + offsets.to(fits.dtype) - energy / 2


class Statistics(NamedTuple):
    """All that a step needs from the rows: sums over them, or one entry per row on a first axis.

    A row *pulls* on a class by its posterior, times its noise precision if noise levels vary.
    """

    count: Tensor  # type: ignore[assignment]  # It hides tuple.count.
    log_likelihood: Tensor
    shifts: Tensor  # (K, points): posterior mass; per row, summed to (K, 1)
    pull: Tensor  # (K,)
    echo: Tensor  # (K,): the pull times exp(2πi l)
    aligned: Tensor  # (K, C, F): the pull times the row shifted back
    power: Tensor  # (C, F): the pull times |Y|²


class Posterior(NamedTuple):
    """For each of n rows."""

    odds: Tensor  # (n, K, points): the posterior is odds / total
    total: Tensor
    pull: Tensor  # the odds, times the row's noise precision
    evidence: Tensor  # log likelihood in bits, less `Likelihood.constant` and a Gaussian row's norm
    squares: Tensor  # (n, 2 C F): of the real and imaginary parts


class Likelihood:
    """A model, made ready to score many rows.

    With ``hard``, each row goes wholly to its best class and shift.
    """

    def __init__(self, model: Model, hard: bool = False) -> None:
        self.model, self.hard, self.dtype = model, hard, working_dtype(model)
        self.grid = grid = grid_of(model, self.dtype)
        self.gaussian = model.tail == math.inf
        offsets, norm = log_prior(model, grid), norms(model, grid)
        if self.gaussian:
            offsets, factor = offsets - norm / 2, BITS
        else:
            self.norms, factor = (1 + norm / model.tail).to(self.dtype), -2 / model.tail
        # The bulk of the offsets stays in float64: its rounding would be the same in every row.
        self.constant = offsets.max() + log_normaliser(model)
        self.offsets = ((offsets - offsets.max()) * BITS).to(self.dtype)
        self.templates = (templates(model, grid) * factor).to(self.dtype.to_complex())
        self.precision = model.precision.flatten().repeat_interleave(2).to(self.dtype)
        # Smaller odds change no sum, and would end as subnormal numbers, which are slow.
        self.floor = 2 * math.log2(torch.finfo(self.dtype).eps)
        self.rows = chunk_rows(
            2 * max(len(model) * grid.points, model.signals.numel()), model.device
        )

    def chunks(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        for block in blocks:
            if len(block):
                for chunk in block.tensor_split(-(-len(block) // self.rows)):
                    yield chunk.to(self.templates.dtype)

    def logits(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The log posterior in bits up to a constant, ``1 + residual / ν``, and the rows' squares."""
        squares = torch.view_as_real(rows).flatten(1).square()
        fits, tail = correlate(rows, self.templates, self.grid), self.model.tail
        if self.gaussian:
            return fits.add_(self.offsets), None, squares
        stretch = (
            fits.add_(self.norms)
            .add_((squares @ self.precision / tail)[:, None, None])
            .clamp_min_(1)
        )
        return (
            stretch.log2().mul_(-(tail + self.model.size) / 2).add_(self.offsets),
            stretch,
            squares,
        )

    def class_odds(self, rows: Tensor) -> Tensor:
        """``(n, K)``: each class's posterior over the best one's, however small."""
        found = []
        for chunk in self.chunks([rows]):
            logits = self.logits(chunk)[0]
            top = logits.amax(2)
            found.append(
                logits.sub_(top[..., None]).clamp_min_(self.floor).exp2_().sum(2).log2() + top
            )
        bits = torch.cat(found).double()
        return (bits - bits.amax(1, True)).clamp_min(-900).exp2()

    def posterior(self, rows: Tensor) -> Posterior:
        logits, stretch, squares = self.logits(rows)
        top = logits.flatten(1).amax(1)
        logits -= top[:, None, None]
        if self.hard:
            best = logits.flatten(1).argmax(1, True)
            odds = logits.zero_().flatten(1).scatter_(1, best, 1).view_as(logits)
        else:
            odds = logits.clamp_min_(self.floor).exp2_()
        total = odds.flatten(1).sum(1)
        pull = (
            odds
            if stretch is None
            else (odds / stretch).mul_(1 + self.model.size / self.model.tail)
        )
        return Posterior(odds, total, pull, total.log2().add_(top), squares)

    def row_likelihood(self, posterior: Posterior) -> Tensor:
        """The log likelihood of each row, in float64."""
        values = posterior.evidence.double() / BITS + self.constant
        return values - posterior.squares @ self.precision / 2 if self.gaussian else values

    def by_row(self, rows: Tensor) -> Statistics:
        """The statistics of each row of one chunk."""
        posterior = self.posterior(rows)
        share = posterior.total.reciprocal()[:, None]
        harmonics = self.grid.harmonics(posterior.pull).conj() * share[..., None]
        pull = harmonics[..., 0].real
        echo = pull + 0j
        if self.model.fractional:
            waves = torch.view_as_real(self.grid.echo).to(self.dtype)
            echo = torch.view_as_complex(posterior.pull @ waves) * share
        squares = posterior.squares.view(*rows.shape, 2)
        return Statistics(
            torch.ones_like(posterior.total),
            self.row_likelihood(posterior),
            (posterior.odds.sum(2) * share)[..., None],
            pull,
            echo,
            harmonics[:, :, None] * rows[:, None],
            (squares[..., 0] + squares[..., 1]) * pull.sum(1)[:, None, None],
        )

    def summed(self, blocks: Iterable[Tensor]) -> Statistics:
        """The statistics of all rows: float32 inside a chunk, float64 across chunks."""
        model, zeros = self.model, self.model.noise.new_zeros
        count, evidence, squares = 0, zeros(()), zeros(2 * model.noise.numel())
        shifts, pulls = zeros((2, len(model) * self.grid.points))
        aligned = torch.zeros_like(model.signals)
        for rows in self.chunks(blocks):
            posterior = self.posterior(rows)
            share = posterior.total.reciprocal()
            harmonics = self.grid.harmonics(posterior.pull)
            scaled = torch.view_as_complex(torch.view_as_real(rows) * share[:, None, None, None])
            aligned += (harmonics[:, :, None] * scaled.conj_physical_()[:, None]).sum(0)
            shifts += share @ posterior.odds.flatten(1)
            if self.gaussian:
                squares += posterior.squares.sum(0)
            else:
                pulls += share @ posterior.pull.flatten(1)
                squares += (harmonics[..., 0].real.sum(1) * share) @ posterior.squares
            evidence += posterior.evidence.sum(dtype=torch.float64)
            count += len(rows)
        squares = squares.view(*model.noise.shape, 2).sum(2)
        log_likelihood = evidence / BITS + count * self.constant
        if self.gaussian:
            pulls, log_likelihood = shifts, log_likelihood - (squares * model.precision).sum() / 2
        pulls = pulls.view(len(model), -1)
        return Statistics(
            evidence.new_tensor(count),
            log_likelihood,
            shifts.view(len(model), -1),
            pulls.sum(1),
            (pulls * self.grid.echo).sum(1),
            aligned.conj_physical(),
            squares,
        )

    def rounding(self, count: int) -> float:
        """About how many nats rounding can move the log likelihood of ``count`` rows."""
        scale = 0.2 + float(self.model.row_snr.max()) + (0 if self.gaussian else self.model.size)
        return torch.finfo(self.dtype).eps * count * scale


def statistics(blocks: Iterable[Tensor], model: Model, hard: bool = False) -> Statistics:
    """One pass over ``blocks`` of coefficients."""
    return Likelihood(model, hard).summed(blocks)
