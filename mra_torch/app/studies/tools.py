"""What the experiments share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from mra_torch.api.rows import recover
from mra_torch.app.board import Board
from mra_torch.core.devices import generator
from mra_torch.core.limits import check_count
from mra_torch.metrics.signals import match
from mra_torch.results.result import Result
from mra_torch.simulation.rows import Sample, simulate


@dataclass(frozen=True)
class Findings:
    figure: Figure
    numbers: dict[str, Any]
    text: str


@dataclass(frozen=True)
class Trial:
    """One simulated data set. It is solved with σ given."""

    signals: Tensor
    sample: Sample
    sigma: float
    seed: int

    def solve(self, **options: Any) -> Result:
        rows, classes = self.sample.observations, len(self.signals)
        return recover(rows, classes, self.sigma, seed=self.seed, **options)

    def error(self, **options: Any) -> float:
        return match(self.solve(**options).signals, self.signals).error


@dataclass(frozen=True)
class Bench:
    """The seed and the device of an experiment, and where it logs."""

    seed: int
    device: torch.device
    board: Board

    def trials(self, count: int) -> range:
        """Seeds that no other value of ``seed`` shares."""
        return range(1000 * self.seed, 1000 * self.seed + check_count("trials", count, 1, 1000))

    def generic_signals(self, count: int, d: int) -> Tensor:
        """Zero-mean signals with no other weak frequency: generic, in the paper's sense.

        One signal has a flat spectrum. Several differ in theirs, as order 5 needs.
        """
        random = generator(self.seed, 10)
        draws = torch.randn(count, check_count("d", d, 3), generator=random, device=random.device)
        spectrum = torch.fft.rfft(draws).sgn()
        sizes = torch.rand(spectrum.shape, generator=random, device=random.device) + 0.5
        spectrum *= sizes if count > 1 else 1
        spectrum[:, 0] = 0
        signals = torch.fft.irfft(spectrum, n=d)
        return (signals / signals.square().mean().sqrt()).to(self.device)

    def draw(
        self, signals: Tensor, n: float, sigma: float, seed: int, weights: Any = None, **flaws: Any
    ) -> Trial:
        signals = signals.to(self.device)
        return Trial(signals, simulate(signals, n, sigma, weights, seed, **flaws), sigma, seed)

    def log(self, group: str, values: dict[str, float], step: int) -> None:
        self.board.scalars({f"{group}/{name}": value for name, value in values.items()}, step)


def rms(values: Sequence[float]) -> float:
    return math.sqrt(sum(value**2 for value in values) / len(values)) if values else math.nan


def slope(x: Sequence[float], y: Sequence[float]) -> float:
    """Of the straight line through the points on log axes."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0]) if len(x) > 1 else math.nan


def guide(axes: Axes, x: Sequence[float], y_first: float, power: float, label: str) -> None:
    """A labelled line of slope ``power`` on log axes, from the first of ``x`` to the last."""
    ends = np.array([x[0], x[-1]])
    values = y_first * (ends / ends[0]) ** power
    axes.plot(ends, values, color="0.4", lw=1, ls=":")
    middle = ends.prod() ** 0.5, values.prod() ** 0.5
    corner: dict[str, Any] = {"ha": "right", "va": "top"}
    axes.annotate(label, middle, (-4, -4), textcoords="offset points", color="0.3", **corner)
