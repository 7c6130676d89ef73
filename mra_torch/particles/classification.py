"""Learning the classes, the noise and the centring on a sample of cropped images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.assumptions.noise import null_model
from mra_torch.assumptions.options import Settings
from mra_torch.basis.pixels import PixelBasis
from mra_torch.data.rows import Rows
from mra_torch.model import Batch, Model, Report
from mra_torch.particles import centring
from mra_torch.particles.averaging import Averages, full_statistics
from mra_torch.particles.compression import NOISE_FLOOR, Compression, radial_profile, rim_noise
from mra_torch.particles.stack import Stack
from mra_torch.results.assignment import scorer
from mra_torch.selection.classes import by_likelihood
from mra_torch.selection.solver import Solver
from mra_torch.uncertainty.outcome import Outcome

CENTRING_STEPS = (1.5, 1.5, 1.0)  # pixels; one round of re-centring and fitting for each. Tuned.
# The compression is made again if the residuals show its noise to be off by this factor. Tuned.
NOISE_TOLERANCE = 1.5
CLASSES_FOR_CENTRING = 8  # when their number is to be chosen afterwards. Tuned.


class Views(NamedTuple):
    """Classes in the full basis."""

    coefficients: Tensor  # (K, Q, M)
    weights: Tensor


class Classes(NamedTuple):
    """A fit to ``compressed``, which is what ``pixels`` makes of a stack's chunks."""

    outcome: Outcome
    pixels: PixelBasis
    compressed: list[Batch]


@dataclass(frozen=True)
class Classifier:
    settings: Settings
    empty_picks: bool
    # Begins a stage, given the basis and the way from a model's signals to cropped images.
    watch: Callable[[PixelBasis, Callable[[Tensor], Tensor], str], Report]

    def run(
        self, stack: Stack, num_classes: int | None, centre: str, start: Views | None
    ) -> tuple[Outcome, PixelBasis]:
        working = num_classes or min(CLASSES_FOR_CENTRING, max(1, len(stack) // 50))
        first_noise = rim_noise(stack.covariances, stack.basis)
        classes = self.fit(stack, first_noise, working, start)
        views, noise = _averaged(stack, classes)
        score = scorer(classes.outcome.model)
        if centre == "always" or (
            centre == "auto" and centring.is_off_centre(stack, classes.pixels, score)
        ):
            stack = centring.on_the_mean(stack, noise)
            classes = self.fit(stack, noise, working, start)
            for step in CENTRING_STEPS:
                views, noise = _averaged(stack, classes)
                score = scorer(classes.outcome.model)
                stack = centring.on_the_classes(stack, classes.pixels, score, step)
                classes = self.fit(stack, noise, working, views)
        elif (noise / first_noise)[stack.basis.dof == 2].log().abs().max().exp() > NOISE_TOLERANCE:
            classes = self.fit(stack, noise, working, views)
        return (classes if num_classes else self.fit(stack, noise, None, None))[:2]

    def fit(
        self, stack: Stack, noise: Tensor, num_classes: int | None, start: Views | None
    ) -> Classes:
        """Compress the coefficients against this ``noise (Q, M)``, and classify them."""
        compression = Compression.fit(stack.covariances, noise, len(stack), stack.basis)
        compressed = [Batch(compression(x).contiguous()) for x in stack.coefficients]
        rows = Rows(Batch.joined(compressed))
        functions, slots = compression.functions(stack.basis)
        frequencies, _, channels = compression.vectors.shape
        d = 2 * frequencies - 1
        pixels = replace(stack.pixels, functions=functions, slots=slots, channels=channels, d=d)
        null = null_model(rows.sample, d)
        if self.empty_picks:
            null = replace(null, signals=0 * null.signals, empty_classes=1)
        previous = None if start is None else _model_of(start, compression, null)

        def as_images(signals: Tensor) -> Tensor:
            return stack.basis.images(compression.expand(signals, noise))

        settings = replace(self.settings, stage=partial(self.watch, pixels, as_images))
        outcome = by_likelihood(Solver(rows, null, settings, "likelihood"), num_classes, previous)
        return Classes(outcome, pixels, compressed)


def _model_of(views: Views, compression: Compression, null: Model) -> Model:
    """Any empty classes of ``null`` follow the views, and share what weight those leave."""
    empty = slice(null.empty_classes)
    signals = torch.cat([compression(views.coefficients.to(null.signals)), null.signals[empty]])
    rest = (1 - views.weights.sum(0, True)).clamp_min(1e-3)
    weights = torch.cat([views.weights, rest[empty]]).to(null.weights)
    return replace(null, signals=signals, weights=weights / weights.sum())


def _averaged(stack: Stack, classes: Classes) -> tuple[Views, Tensor]:
    """The classes in the full basis, and the noise that their residuals show."""
    model, basis = classes.outcome.model, stack.basis
    pairs = zip(classes.compressed, map(Batch, stack.coefficients), strict=True)
    averages = Averages.of(full_statistics(pairs, model, basis))
    # Levelling adds noise to the functions that do not turn.
    noise = radial_profile(averages.noise, basis, basis.dof == 2)
    views = Views(averages.coefficients[: model.num_classes], averages.weights[: model.num_classes])
    return views, noise.maximum(NOISE_FLOOR * stack.covariances.max())
