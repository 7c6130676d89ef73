"""Real shifts, on a grid as fine as the posterior needs.

A sharp posterior fills a few points of that grid, so the pass sums only over a window of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from mra_torch.core import fourier
from mra_torch.core.shifts import phases
from mra_torch.core.tensors import power
from mra_torch.model.group import Scores, Shifts, Zoom

# A sum over this spacing, in deviations of a row's shift, is the integral to 3 parts in 10⁴.
SPACING = 1.5
# Points per turn of a signal's typical frequency. Rounding a shift to the grid then leaves 0.4%
# of the power in a search, 0.03% in a test, and changes an average by under 1e-5 in a fit.
SEARCH_POINTS, TEST_POINTS, FIT_POINTS = 28, 100, 800
WINDOW_POINTS = 4000  # for all of those if windows are used, whose work hardly grows with it
FEWEST_PER_SAMPLE = 1.5  # More than 1, or the triples that wrap around would stay invariant.
MAX_POINTS = 1 << 17  # 16 rows of one class then take 16 MB
# A second peak that lies this many nats lower beats the first in one row of 10⁷.
ONE_PEAK = 60.0
DEVIATIONS = 8  # of a shift, on either side of its peak: rows twice as noisy still fit the window
# The share of its points' spacing by which a parabola can miss a peak: on the coarse grid, and in a
# window. Tuned. A window reaches this many points to either side to make up for that.
COARSE_MISS, FINE_MISS, REACH = 0.6, 0.02, 6
SAVING = 3  # Windows are used if they score this many times fewer shifts. Tuned.


def _turns(signals: Tensor, precision: Tensor) -> Tensor:
    """``(K,)``: one over the deviation of a row's shift, as an angle round the row."""
    frequency = torch.arange(signals.shape[-1], device=signals.device)
    return (precision * power(signals) * frequency**2).sum((1, 2)).sqrt()


def points_needed(signals: Tensor, precision: Tensor, *per_turn: float) -> list[float]:
    """How many shifts around the circle resolve the posterior of the sharpest class, by limit."""
    turns, snr = _turns(signals, precision), (precision * power(signals))[..., 1:].sum((1, 2))
    typical = turns / snr.clamp_min(1e-30).sqrt()
    limits = torch.stack([x * typical for x in per_turn])
    return limits.minimum(turns * (2 * math.pi / SPACING)).amax(1).tolist()


@dataclass(frozen=True, eq=False)
class FractionalShifts(Shifts):
    """Real shifts, summed over a grid of ``points``.

    A row of even length holds only the real part of frequency d/2, so these shifts turn some of
    that coefficient out of sight.
    """

    kind, continuous = "fractional", True
    schema: ClassVar = Shifts.schema | {"grid_points": "points"}

    points: int

    @classmethod
    def resolving(cls, d: int, signals: Tensor, precision: Tensor, per_turn: float) -> Self:
        """A grid that is fine enough for these signals, and quick to transform."""
        plain, fine = (
            cls(d, fourier.fast_length(max(min(x, MAX_POINTS), FEWEST_PER_SAMPLE * d)))
            for x in points_needed(signals, precision, per_turn, WINDOW_POINTS)
        )
        return fine if fine.points > plain.points and fine.zoom(signals, precision) else plain

    @property
    def size(self) -> int:
        return self.points

    @property
    def is_unitary(self) -> bool:
        return self.d % 2 == 1

    def adapted(self, signals: Tensor, precision: Tensor, coarse: bool = False) -> Self:
        other = self.resolving(self.d, signals, precision, SEARCH_POINTS if coarse else FIT_POINTS)
        return self if 0.9 < self.points / other.points < 1.5 else other

    def _waves(self, frequency: float, like: Tensor) -> Tensor:
        """``(G, 2)``: the cosine and sine of each shift, at this many cycles per sample."""
        shifts = torch.arange(self.points, dtype=torch.float64, device=like.device)
        angle = shifts * (2 * math.pi * frequency * self.d / self.points)
        return torch.stack([angle.cos(), angle.sin()], 1).to(like.dtype)

    def resultant(self, weights: Tensor) -> Tensor:
        """``Σ weight · exp(2πi shift)``, whose angle is the shifts' mean fraction of a sample."""
        return torch.view_as_complex(weights @ self._waves(1, weights))

    def energy(self, signals: Tensor, precision: Tensor) -> Tensor:
        if self.is_unitary:
            return super().energy(signals, precision)
        # (a cos + b sin)² is half of a² + b², and a wave of twice the frequency.
        last, weights = signals[..., -1], precision[..., None, :, -1] / 2
        wave = torch.view_as_real((weights * last.square()).sum(-1)) @ self._waves(1, precision).T
        mean = super().energy(signals[..., :-1], precision[..., :-1])
        return mean + (weights * power(last)).sum(-1, True) + wave

    def normal(self, signals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        predicted, mass = super().normal(signals, weights)
        if self.is_unitary:
            return predicted, mass
        resultant, bound = self.resultant(weights)[..., None], mass.repeat(1, 1, 1, self.d // 2 + 1)
        predicted[..., -1] = (predicted[..., -1] + resultant * signals[..., -1].conj()) / 2
        bound[..., -1] = (bound[..., -1] + resultant.abs()) / 2
        return predicted, bound

    def visible(self, device: torch.device) -> Tensor:
        return Shifts(self.d | 1).visible(device)

    def canonical_fraction(self, signals: Tensor, precision: Tensor) -> Tensor:
        angle = (signals[..., -1].square() * precision[:, -1]).sum(1).angle()
        return angle * (0 if self.d % 2 else 0.5 / math.pi)

    def estimate(self, responsibilities: Tensor, classes: Tensor) -> Tensor:
        best = responsibilities.argmax(1)
        places = best + _vertex(_around(responsibilities, best).double().log())
        return self.element(places, classes) * (self.d / self.points) % self.d

    def zoom(self, signals: Tensor, precision: Tensor) -> Zoom | None:
        least = FEWEST_PER_SAMPLE * self.d
        if self.points < SAVING * (least + 2 * REACH):
            return None
        # A row without noise scores its own signal's shifts by the autocorrelation.
        spectrum = (precision * power(signals)).sum(1)
        spectrum[:, 0], turns = 0, _turns(signals, precision)
        lags = torch.fft.rfft(spectrum, n=fourier.fast_length(8 * self.d)).real
        beyond = (lags.diff() > 0).cumsum(1) > 0
        gap = lags[:, 0] - (lags[:, 1:].abs() * beyond).amax(1)  # A gain may turn a trough over.
        # A grid can miss a peak by half its spacing, which must cost under half of that gap.
        found = torch.stack([-gap, math.pi * turns / gap.abs().sqrt(), 1 / turns]).amax(1)
        height, needed, widest = found.tolist()
        if not -height > ONE_PEAK:
            return None
        width = 2 * math.ceil(1 + DEVIATIONS * widest * self.points / (2 * math.pi))
        ratios = range(int(self.points / max(least, needed)), 0, -1)
        coarse = self.points // next((x for x in ratios if self.points % x == 0), 1)
        size = coarse + width + 2 * REACH
        window = partial(self._window, coarse, width)
        return Zoom(size, window) if self.points > SAVING * size else None

    def _window(self, coarse: int, width: int, scores: Scores) -> Window:
        """Each grid shows where the next, finer one must lie."""
        grid, stride = FractionalShifts(self.d, coarse), self.points // coarse
        first: Tensor | int = 0
        miss = COARSE_MISS * stride
        while True:
            values, log_prior = scores(grid)
            best = (values + log_prior).argmax(2)
            peak = first + stride * (best + _vertex(_around(values, best)).double())
            last = miss <= 2 * REACH
            stride = 1 if last else math.ceil(miss / REACH)
            count = last * width + 2 * math.ceil(miss / stride) + 1
            first, miss = peak.round().long() - stride * (count // 2), FINE_MISS * stride
            grid = Window(self.d, self.points, first, stride, count)
            if last:
                return grid


def _around(values: Tensor, best: Tensor) -> Tensor:
    """``(..., 3)``: the ``values (..., G)`` at ``best`` and on either side of it."""
    around = best[..., None] + torch.arange(-1, 2, device=best.device)
    return values.gather(-1, around % values.shape[-1])


def _vertex(three: Tensor) -> Tensor:
    """Of the parabola through values at −1, 0 and 1."""
    before, peak, after = three.unbind(-1)
    return ((after - before) / (2 * (2 * peak - before - after))).nan_to_num(0, 0, 0).clamp(-1, 1)


@dataclass(frozen=True, eq=False)
class Window(FractionalShifts):
    """For each of n rows and K classes, G = ``count`` points of the grid, ``stride`` apart."""

    first: Tensor  # (n, K)
    stride: int
    count: int
    _known: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by frequencies

    @property
    def size(self) -> int:
        return self.count

    @property
    def whole(self) -> FractionalShifts:
        return FractionalShifts(self.d, self.points)

    @cached_property
    def _elements(self) -> Tensor:
        steps = self.stride * torch.arange(self.count, device=self.first.device)
        return (self.first[..., None] + steps) % self.points

    def element(self, places: Tensor, classes: Tensor) -> Tensor:
        return (self.first.gather(1, classes[:, None])[:, 0] + self.stride * places) % self.points

    def at(self, values: Tensor) -> Tensor:
        if values.shape[-1] == 1:
            return values
        return values.expand(*self.first.shape, -1).gather(2, self._elements)

    def pooled(self, weights: Tensor) -> Tensor:
        elements, weights = (x.transpose(0, 1).flatten(1) for x in (self._elements, weights))
        return weights.new_zeros((len(weights), self.points)).scatter_add_(1, elements, weights)[
            None
        ]

    def _phases(self, frequencies: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Of each first point ``(n, K, F)``, and of the steps from it ``(G, 2 F)``, in real pairs."""
        if frequencies not in self._known:
            steps = self.stride * torch.arange(self.count, device=self.first.device)
            first, moves = (phases(x, self.points, frequencies, dtype) for x in (self.first, steps))
            self._known[frequencies] = first, torch.view_as_real(moves).flatten(1)
        return self._known[frequencies]

    def turns(self, weights: Tensor, frequencies: int) -> Tensor:
        first, steps = self._phases(frequencies, weights.dtype.to_complex())
        return torch.view_as_complex((weights @ steps).unflatten(2, (-1, 2))).mul_(first)

    def aligned_sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        return fourier.aligned_sums(rows, self.turns(weights, rows.shape[-1]))

    def correlator(self, templates: Tensor) -> Callable[[Tensor], Tensor]:
        first, steps = self._phases(templates.shape[-1], templates.dtype)
        spectra = fourier.cross_spectra(templates.conj_physical())
        return lambda rows: torch.view_as_real(spectra(rows) * first.conj()).flatten(2) @ steps.T

    def resultant(self, weights: Tensor) -> Tensor:
        waves = self._waves(1, weights)[self._elements]
        return torch.view_as_complex((weights[..., None] * waves).sum(2))

    def energy(self, signals: Tensor, precision: Tensor) -> Tensor:
        return self.at(self.whole.energy(signals, precision))
