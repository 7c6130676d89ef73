"""The shifts that the likelihood sums over, and the transforms between them and frequencies."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from mra_torch.estimation.model import Model, power
from mra_torch.fourier import MAX_DENSE_FREQUENCIES, is_fast, transform, waves
from mra_torch.shifts import degrees_of_freedom

# A sum over this spacing, in deviations of a row's shift, is the integral to 3 parts in 10⁴.
SPACING = 1.5
# Past this many points per turn of the signal's typical frequency, rounding a shift to the grid
# changes the average by under 1e-5, however low the noise.
MAX_POINTS_PER_TURN = 800
MAX_POINTS = 1 << 17


def points_needed(model: Model, per_turn: float = MAX_POINTS_PER_TURN) -> float:
    """How many shifts around the circle resolve the posterior of the sharpest class."""
    resolving = model.sharpness.sqrt() / SPACING
    typical = (model.sharpness / model.row_snr.clamp_min(1e-30)).sqrt() / (2 * math.pi)
    return model.d * float(torch.minimum(resolving, per_turn * typical).max())


def with_fine_grid(model: Model, per_turn: float = MAX_POINTS_PER_TURN) -> Model:
    """The model with fractional shifts, on a grid that is fine enough and quick to transform."""
    # More than d points, or the triples that wrap around would stay invariant.
    points = math.ceil(max(min(points_needed(model, per_turn), MAX_POINTS), 1.5 * model.d) / 4) * 4
    while not is_fast(points, (2, 3, 5)):
        points += 4
    return model.but(points=points)


def regridded(model: Model, per_turn: float = MAX_POINTS_PER_TURN) -> Model:
    """The model itself, unless its shifts are fractional and its grid is too coarse or too fine."""
    if model.points is None:
        return model
    fine = with_fine_grid(model, per_turn)
    return model if 0.9 < model.points / (fine.points or 1) < 1.5 else fine


class Grid:
    """``points`` equally spaced shifts of rows of ``d`` samples."""

    def __init__(
        self, d: int, points: int, dtype: torch.dtype, device: torch.device, dense: bool = True
    ) -> None:
        self.d, self.points, self.frequencies = d, points, d // 2 + 1
        self.shifts = torch.arange(points, device=device, dtype=torch.float64) * d / points
        self.bins = (self.shifts + 0.5).long() % d  # the nearest sample
        # How often `evaluate` counts each frequency.
        self.counted = degrees_of_freedom(points, device)[: self.frequencies]
        # exp(2πi l): twice the phase that a shift gives frequency d/2. It is 1 on whole shifts.
        self.echo = torch.polar(torch.ones_like(self.shifts), 2 * math.pi * self.shifts)
        self.dense: tuple[Tensor, Tensor] | None = None
        if dense and not is_fast(points) and self.frequencies <= MAX_DENSE_FREQUENCIES:
            matrix = waves(points, self.frequencies, device)
            back = (matrix * self.counted[:, None]).flatten(1).T
            self.dense = back.to(dtype).contiguous(), matrix.flatten(1).to(dtype)

    def evaluate(self, harmonics: Tensor) -> Tensor:
        """``Σ_f counted[f] · Re(harmonics[..., f] exp(i ω_f l))`` at every shift ``l``."""
        if self.dense is None:
            return transform(irfft, harmonics, n=self.points, norm="forward")
        return torch.view_as_real(harmonics).flatten(-2) @ self.dense[0]

    def harmonics(self, values: Tensor) -> Tensor:
        """``Σ_l values[..., l] exp(−i ω_f l)`` at every frequency ``f``."""
        if self.dense is None:
            return rfft(values)[..., : self.frequencies]
        return torch.view_as_complex((values @ self.dense[1]).unflatten(-1, (-1, 2)))

    def to_bins(self, values: Tensor) -> Tensor:
        """Masses ``(..., points)`` summed by nearest sample."""
        return values.new_zeros((*values.shape[:-1], self.d)).index_add_(-1, self.bins, values)

    def from_bins(self, masses: Tensor) -> Tensor:
        """Masses ``(..., d)`` spread evenly over the shifts nearest to each sample."""
        return (masses / self.to_bins(torch.ones_like(self.shifts)))[..., self.bins]


_grid = lru_cache(maxsize=16)(Grid)


def grid_of(model: Model, dtype: torch.dtype = torch.float32) -> Grid:
    return _grid(model.d, model.points or model.d, dtype, model.device)


def norms(model: Model, grid: Grid) -> Tensor:
    """``(K, points)``: each shifted signal's squared norm in units of the noise.

    It varies with the shift only through frequency d/2, whose imaginary part rows cannot hold.
    """
    total = (model.precision * power(model.signals)).sum((1, 2))[:, None]
    if model.d % 2 or not model.fractional:
        return total.expand(-1, grid.points)
    last, precision = model.signals[..., -1], model.precision[:, -1]
    swing = (precision * last * last).sum(1, True) * grid.echo.conj()
    return total + (swing.real - (precision * power(last)).sum(1, True)) / 2
