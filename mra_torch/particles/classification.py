"""Learning the classes in rounds, on discs that close in on the particle as the band widens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.assumptions.together import Assumptions
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.fourier import fast_length
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.data.rows import Rows
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import m_step
from mra_torch.model import NOISE_FLOOR, Batch, Model, Report
from mra_torch.particles import extent
from mra_torch.particles.learning import Learner, Round
from mra_torch.particles.regrouping import Pilot, heaviest
from mra_torch.particles.sample import gathered

# All tuned on ribosomes, at one size of batch. Wider discs overfit, and steer no better.
ROUNDS = (
    Round("search", 27, 12, (1.5, 3), first=True),
    Round("regrouping", 25, 8, (2, 5), tested=True),
    Round("refinement", 33, 12, (2, 8), fine=True, tested=True),
    Round("splitting", 33, 8, (2, 6), fine=True),
    Round("sorting", 33, 7, (2, 6), fine=True),
    Round("polish", 33, 16, (2, 10), fine=True),
)
SPARE = 0.1  # This share of further classes, and two more, compete in a round and are then pruned.
BATCH_PER_CLASS, LEAST_BATCH = 25, 400
PILOT_PER_CLASS, LEAST_PILOT = 50, 2500  # for growing and pruning, and for the noise's spectrum
CENTRED_PILOT = (
    7500  # With no offsets to find, so many cost little, and show a rare view in a class.
)
FIRST_DIAMETER = 0.8  # of the box, for the band of the rounds in which the disc fills the box
# The share of the box's frequencies that may steer, which leaves the others to show the resolution.
STEERING, SMALL_BOX = 0.75, 21
FEWEST_ANGLES = 96  # With fewer, a class gains by a copy that is turned by half a step.
NARROWEST = 7  # pixels across a disc, which then has ten functions
FIRST_SPREAD = 1 / 20  # of the box: about a picker's error


def odd(value: float) -> int:
    return 2 * int(value / 2) + 1


@dataclass(frozen=True)
class State:
    """What one round hands to the next, whatever their bases."""

    basis: DiscBasis
    wanted: int  # classes; any more that there are compete for their places
    images: Tensor | None = None  # (K, box, box), in the basis's scale
    weights: Tensor | None = None  # (K,); what they leave of 1 is for empty picks
    diameter: float | None = None  # as a share of the box
    discrete: bool = False  # most classes hold one view, and not a stretch of a continuum
    choosing: bool = False  # ``wanted`` is only a limit, below which the BIC has yet to choose
    criteria: dict[int, float] = field(default_factory=dict)

    @property
    def spare(self) -> int:
        return math.ceil(SPARE * self.wanted) + 2


@dataclass(frozen=True)
class Classifier:
    """For the ``count`` particles that the ``ranks`` keep, cropped to ``crop``."""

    ranks: Ranks
    crop: int
    count: int
    settings: Settings
    centring: str
    empty_picks: bool
    diameter: float | None  # as a share of the box, if the user gave it
    watch: Callable[[str, DiscBasis], Report]  # begins a stage

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.settings.seed % 2**64)

    def run(self, state: State, first: int) -> tuple[State, Model]:
        """From round number ``first`` to the end."""
        undecided = self.centring == "auto" and any(plan.tested for plan in ROUNDS[first:])
        if not state.basis.spread and (undecided or self.centring == "always"):
            spread = FIRST_SPREAD * state.basis.shape[0]
            state = replace(state, basis=replace(state.basis, spread=spread))
        for plan, following in pairwise(ROUNDS[first:]):
            state, model = self._learnt(state, plan)
            state = self._regrouped(state, model, plan, following)
            if state.weights is not None and len(state.weights) == state.wanted:
                break  # Nothing was split.
        state, model = self._learnt(state, ROUNDS[-1])
        model = heaviest(model, state.wanted)
        self.watch(ROUNDS[-1].stage, state.basis)(model, None)
        return state, model

    def _learnt(self, state: State, plan: Round) -> tuple[State, Model]:
        """After a round's mini-batches."""
        diameter = None if plan.first else self.diameter or state.diameter
        basis = self._on_disc(state.basis, plan.width, diameter)
        report = self.watch(plan.stage, basis)
        spectra = gathered(
            self.ranks, max(PILOT_PER_CLASS * state.wanted, LEAST_PILOT) // 2, basis.size
        )
        model = self._begun(state, Pilot(basis, spectra, None, self._random))
        size = min(max(BATCH_PER_CLASS * state.wanted, LEAST_BATCH), self.count)
        learner = Learner(self.ranks, plan, size, self.count, state.discrete, self._random)
        for found in learner.steps(basis, model):
            basis, model, objective = found
            report(heaviest(model, state.wanted), objective)
        return replace(state, basis=basis), model

    def _regrouped(self, state: State, model: Model, plan: Round, following: Round) -> State:
        """With the spare classes pruned, and new ones split off for the ``following`` round."""
        basis, on = state.basis, state.basis.disc(model.device)
        least = LEAST_PILOT if basis.spread else CENTRED_PILOT
        spectra = gathered(self.ranks, max(PILOT_PER_CLASS * state.wanted, least), basis.size)
        pilot = Pilot(basis, spectra, basis.locator(model)(spectra).offsets, self._random)
        if state.choosing and plan.fine:
            model, criteria = pilot.counted(pilot.search.prune(model, state.wanted))
            state = replace(state, wanted=model.num_classes, choosing=False, criteria=criteria)
        model = heaviest(pilot.search.prune(model, state.wanted), state.wanted)
        self.watch(plan.stage, basis)(model, None)
        if plan.first or not (plan.fine or self.diameter):
            found = extent.diameter(model, on, corrected=basis.rings is not None)
            # A tight disc hides what is outside it, so the first estimate still counts.
            state = replace(state, diameter=(found + (state.diameter or found)) / 2)
        if following is not ROUNDS[-1]:
            modes = pilot.modes(model)
            varying = int(modes.flatten(1).any(1).sum())
            state = replace(state, discrete=varying <= state.wanted / 2 and not plan.first)
            model = pilot.split(
                model, modes, min(varying, state.spare) if plan.fine else state.spare
            )
        if model.num_classes == state.wanted:
            model = pilot.with_junk_class(model)
        model, used = pilot.recentred(model), slice(model.num_classes)
        if (
            self.centring == "auto"
            and basis.spread
            and plan.tested
            and not pilot.is_off_centre(model)
        ):
            basis = replace(basis, spread=0.0)
        return replace(
            state, basis=basis, images=on.images(model.signals[used]), weights=model.weights[used]
        )

    def _on_disc(self, basis: DiscBasis, width: int, diameter: float | None) -> DiscBasis:
        box = basis.shape[0]
        most = min(self.crop, max(odd(STEERING * box), SMALL_BOX))
        size = min(odd(width / (diameter or FIRST_DIAMETER)), most)
        return replace(
            basis, size=size, width=min(max(odd(size * (diameter or 1)), NARROWEST), size)
        )

    def _begun(self, state: State, pilot: Pilot) -> Model:
        """The model that a round starts from."""
        on, rows = pilot.basis.disc(self.ranks.device), pilot.rows
        null, most = _null(rows, on.bessel.dof, self.empty_picks), state.wanted + state.spare
        if (
            state.images is None or state.weights is None
        ):  # from the rotational mean, towards single particles
            mean = m_step(null, statistics([rows], null)).signals
            mean[..., 1:] = 0
            model = pilot.search.grow(replace(null, signals=mean), most - 1)
        else:
            signals = torch.cat([on.of_images(state.images).to(null.signals), null.signals[1:]])
            empty = (1 - state.weights.sum(0, True)).clamp_min(1e-3)[: null.empty_classes]
            weights = torch.cat([state.weights, empty])
            model = replace(null, signals=signals, weights=weights / weights.sum())
        if model.num_classes < state.wanted:
            model = pilot.split(
                model, 0 * model.signals[: model.num_classes], most - model.num_classes
            )
        assumptions = Assumptions(Rows(rows), null, self.settings)
        return replace(assumptions.imposed(assumptions.retuned(model, rows)), group=null.group)


def _null(rows: Batch, dof: Tensor, empty_picks: bool) -> Model:
    """One class without a signal, and another if it is to stay so."""
    variance = power(rows.coefficients).mean(0).double()
    noise = ColouredNoise(variance.clamp_min(NOISE_FLOOR), dof.double())
    signals = variance.new_zeros((1 + empty_picks, *dof.shape), dtype=torch.complex128)
    weights = variance.new_tensor([0.95, 0.05] if empty_picks else [1.0])
    group = FractionalShifts(
        2 * dof.shape[1] - 1, fast_length(max(2 * dof.shape[1], FEWEST_ANGLES))
    )
    return Model(
        signals, weights, group, noise, gain=NormalGain(0.02), empty_classes=int(empty_picks)
    )
