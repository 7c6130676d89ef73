"""Learning the classes in rounds, on discs that close in on the particle as the band widens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.assumptions.together import Assumptions
from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.offsets import FINE, Screen, stencil
from mra_torch.core.devices import generator
from mra_torch.core.fourier import fast_length, harmonics
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.data.rows import Rows
from mra_torch.images.disc import Spectra
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.em import m_step
from mra_torch.likelihood.patterns import patterns
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import NOISE_FLOOR, Batch, Model, Report, silent
from mra_torch.particles import extent
from mra_torch.particles.learning import NUDGE, Round, learn
from mra_torch.particles.regrouping import Pilot, heaviest
from mra_torch.particles.sample import gathered
from mra_torch.selection.classes import bic
from mra_torch.starts.search import Search

# All tuned on ribosomes, at one size of batch. Wider discs overfit, and steer no better.
ROUNDS = (
    Round("search", 27, 12, (1.5, 3), 1.5, hard=True),
    Round("regrouping", 25, 8, (2, 5), 1.5, hard=True, tested=True),
    Round("refinement", 33, 12, (2, 8), 1.5, fine=True, tested=True),
    Round("splitting", 33, 8, (3, 8), 1.5, fine=True),
    Round("polish", 33, 14, (4, 10), 1.5, fine=True),
)
SPARE = 0.1  # This share of further classes, and two more, compete in a round and are then pruned.
BATCH_PER_CLASS, LEAST_BATCH = 25, 400
PILOT_PER_CLASS, LEAST_PILOT = 50, 2500  # for growing and pruning, and for the noise's spectrum
FIRST_DIAMETER = 0.8  # of the box, for the band of the rounds in which the disc fills the box
# The share of the box's frequencies that may steer, which leaves the others to show the resolution.
STEERING, SMALL_BOX = 0.75, 21
FIRST_SPREAD = 1 / 20  # of the box: about a picker's error


def odd(value: float) -> int:
    return 2 * int(value / 2) + 1


class Classes(NamedTuple):
    """What one round hands to the next, whatever their bases."""

    images: Tensor  # (K, box, box), in the basis's scale
    weights: Tensor  # (K,); what they leave of 1 is for empty picks


@dataclass(frozen=True)
class Classifier:
    """For the ``count`` particles that the ``ranks`` keep, at the size of ``basis``."""

    ranks: Ranks
    basis: DiscBasis
    count: int
    settings: Settings
    centring: str
    empty_picks: bool
    diameter: float | None  # as a share of the box
    watch: Callable[[str, DiscBasis], Report]  # begins a stage

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.settings.seed % 2**64)

    def run(
        self, num_classes: int | None, first: int, classes: Classes | None, diameter: float | None
    ) -> tuple[DiscBasis, Model, dict[int, float]]:
        """From round number ``first``. With ``None``, the BIC chooses among up to ``max_classes``."""
        wanted = num_classes or max(1, min(self.settings.options.max_classes, self.count // 50))
        basis, criteria = self.basis, dict[int, float]()
        if self.centring != "never" and not basis.spread and not ROUNDS[first].fine:
            basis = replace(basis, spread=FIRST_SPREAD * basis.shape[0])
        size = min(max(BATCH_PER_CLASS * wanted, LEAST_BATCH), self.count)
        random = generator(self.settings.seed, 6)
        rounds = list(ROUNDS[first:])
        spare = math.ceil(SPARE * wanted) + 2
        while rounds:
            plan = rounds.pop(0)
            basis = self._on_disc(basis, plan.width, self.diameter or diameter)
            report, on = self.watch(plan.stage, basis), basis.disc(self.ranks.device)
            spectra = gathered(self.ranks, max(PILOT_PER_CLASS * wanted, LEAST_PILOT))
            model = self._begun(Pilot(basis, spectra[:LEAST_PILOT // 2], None, self._random), classes, wanted, spare)
            steps = learn(self.ranks, basis, model, plan, size, self.count, random)
            for basis, model, objective in steps:  # noqa: B007
                report(heaviest(model, wanted), objective)
            if not rounds:
                break
            pilot = Pilot(basis, spectra, basis.locator(model)(spectra)[0], self._random)
            if num_classes is None and not criteria and plan.fine:
                model, criteria = pilot.counted(model)
                wanted = model.num_classes
            model = heaviest(pilot.search.prune(model, wanted), wanted)
            shown = model
            if not plan.fine:
                diameter = extent.diameter(model.signals[:wanted], model.weights[:wanted], on)
            if len(rounds) > 1:
                model = pilot.split(model, 0 if plan.fine else spare, spare)
                rounds = rounds[-1:] if model.num_classes == wanted else rounds
            model = pilot.recentred(model if len(rounds) > 1 else pilot.with_junk_class(model))
            if self.centring == "auto" and basis.spread and plan.tested and not pilot.is_off_centre(model):
                basis = replace(basis, spread=0.0)
            print("diam", diameter, basis.spread, (shown.weights*wanted).numpy().round(1), len(model)) if __import__("os").environ.get("V") else 0
            classes = Classes(on.images(model.signals[:model.num_classes]), model.weights[:model.num_classes])
            self.watch(plan.stage, basis)(shown, None)
        model = heaviest(model, wanted)
        self.watch(plan.stage, basis)(model, None)
        return basis, model, criteria

    def _on_disc(self, basis: DiscBasis, width: int, diameter: float | None) -> DiscBasis:
        box = basis.shape[0]
        most = min(self.basis.size, max(odd(STEERING * box), SMALL_BOX))
        size = min(odd(width / (diameter or FIRST_DIAMETER)), most)
        return replace(basis, size=size, width=min(odd(size * (diameter or 1)), size))

    def _begun(self, pilot: Pilot, classes: Classes | None, wanted: int, spare: int) -> Model:
        """The model that a round starts from."""
        on, rows = pilot.basis.disc(self.ranks.device), pilot.rows
        null = _null(rows, on.bessel.dof, self.empty_picks)
        if classes is None:  # from the rotational mean, towards single particles
            mean = m_step(null, statistics([rows], null)).signals
            mean[..., 1:] = 0
            model = pilot.search.grow(replace(null, signals=mean), wanted + spare - 1)
        else:
            signals = torch.cat([on.of_images(classes.images).to(null.signals), null.signals[1:]])
            empty = (1 - classes.weights.sum(0, True)).clamp_min(1e-3)[: null.empty_classes]
            weights = torch.cat([classes.weights, empty])
            model = replace(null, signals=signals, weights=weights / weights.sum())
        if model.num_classes < wanted:
            model = pilot.split(model, *[wanted + spare - model.num_classes] * 2)
        assumptions = Assumptions(Rows(rows), null, self.settings)
        return replace(assumptions.imposed(assumptions.retuned(model, rows)), group=null.group)


def _null(rows: Batch, dof: Tensor, empty_picks: bool) -> Model:
    """One class without a signal, and another if it is to stay so."""
    variance = power(rows.coefficients).mean(0).double()
    noise = ColouredNoise(variance.clamp_min(NOISE_FLOOR), dof.double())
    signals = variance.new_zeros((1 + empty_picks, *dof.shape), dtype=torch.complex128)
    weights = variance.new_tensor([0.95, 0.05] if empty_picks else [1.0])
    group = FractionalShifts(2 * dof.shape[1] - 1, fast_length(2 * dof.shape[1]))
    return Model(signals, weights, group, noise, gain=NormalGain(0.02), empty_classes=int(empty_picks))


