"""Learning the classes in rounds, on discs that close in on the particle as the band widens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.noise import ColouredNoise
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.together import Assumptions
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.fourier import fast_length
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.data.rows import Rows
from mra_torch.images.bessel import BAND
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import m_step
from mra_torch.model import NOISE_FLOOR, Batch, Model, Report
from mra_torch.model.fractional import FractionalShifts
from mra_torch.particles import extent
from mra_torch.particles.learning import Learner, Round
from mra_torch.particles.regrouping import Pilot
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
# Among discrete views, a rare one that is learnt from few batches is noisy, and loses its particles to
# a neighbour. So these rounds remember more, and a centred polish, which costs little, is longer.
SETTLING, LONG_MEMORY, LONGEST_POLISH = ("splitting", "sorting", "polish"), (4, 25), 48
SPARE = 0.1  # This share of further classes, and two more, compete in a round and are then pruned.
BATCH_PER_CLASS, LEAST_BATCH = 25, 400
PILOT_PER_CLASS, LEAST_PILOT = 50, 2500  # for growing and pruning, and for the noise's spectrum
# With no offsets to find, so many cost little, and show a rare view in a class.
CENTRED_PILOT = 7500
FIRST_DIAMETER = 0.8  # of the box, for the band of the rounds in which the disc fills the box
# The share of the box's frequencies that may steer, which leaves the others to show the resolution.
STEERING, SMALL_BOX = 0.75, 21
FEWEST_ANGLES = 96  # With fewer, a class gains by a copy that is turned by half a step.
LEAST_WIDTH = 7  # pixels across a disc, which then has ten functions
FIRST_SPREAD = 1 / 20  # of the box: about a picker's error


def odd(value: float) -> int:
    return 2 * int(value / 2) + 1


class Classes(NamedTuple):
    images: Tensor  # (K, box, box), in the basis's scale
    weights: Tensor  # (K,); what they leave of 1 is for empty picks


@dataclass(frozen=True)
class State:
    """What one round hands to the next, whatever their bases."""

    basis: DiscBasis
    wanted: int  # classes; any more that there are compete for their places
    classes: Classes | None = None
    diameter: float | None = None  # as a share of the box
    band: float = math.inf  # the most cycles per box that may steer
    discrete: bool = False  # most classes hold one view, and not a stretch of a continuum
    choosing: bool = False  # ``wanted`` is only a limit, below which the BIC has yet to choose
    criteria: dict[int, float] = field(default_factory=dict)

    @property
    def spare(self) -> int:
        return math.ceil(SPARE * self.wanted) + 2

    @property
    def batch(self) -> int:
        return max(BATCH_PER_CLASS * self.wanted, LEAST_BATCH)

    def heaviest(self, model: Model) -> Model:
        return model.select(model.by_weight(count=self.wanted))

    def measured(self, model: Model, plan: Round) -> State:
        """With the diameter and the band that the classes of a round show."""
        on, rings = self.basis.disc(model.device), self.basis.rings
        found = extent.diameter(model, on, corrected=rings is not None)
        if plan.first or self.diameter is None:
            band = extent.band(model, on, on.gram(rings), (2 * plan.memory[1] - 1) * self.batch)
            return replace(self, diameter=found, band=band)
        # A tight disc hides what is outside it, so the first estimate still counts.
        return replace(self, diameter=(found + self.diameter) / 2)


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
        for plan in ROUNDS[first:-1]:
            state, model = self._learnt(state, plan)
            state, model = self._regrouped(state, model, plan, plan is not ROUNDS[-2])
            if model.num_classes == state.wanted:
                break  # Nothing was split.
        state, model = self._learnt(state, ROUNDS[-1])
        model = state.heaviest(model)
        self.watch(ROUNDS[-1].stage, state.basis)(model, None)
        return state, model

    def _learnt(self, state: State, plan: Round) -> tuple[State, Model]:
        """After a round's mini-batches."""
        basis = self._on_disc(state, plan)
        report = self.watch(plan.stage, basis)
        spectra = gathered(
            self.ranks, max(PILOT_PER_CLASS * state.wanted, LEAST_PILOT) // 2, basis.size
        )
        model = self._begun(state, Pilot(basis, spectra, None, self._random))
        size = min(state.batch, self.count)
        if state.discrete and plan.stage in SETTLING:
            plan = plan._replace(memory=LONG_MEMORY)
            if plan.stage == "polish" and not basis.spread:  # twice over the sample
                plan = plan._replace(
                    steps=min(max(2 * self.count // size, plan.steps), LONGEST_POLISH)
                )
        learner = Learner(self.ranks, plan, size, self.count, state.discrete, self._random)
        for found in learner.steps(basis, model):
            basis, model, objective = found
            report(state.heaviest(model), objective)
        return replace(state, basis=basis), model

    def _regrouped(
        self, state: State, model: Model, plan: Round, split: bool
    ) -> tuple[State, Model]:
        """With the spare classes pruned, and any new ones ``split`` off for the next round."""
        basis, on = state.basis, state.basis.disc(model.device)
        least = LEAST_PILOT if basis.spread else CENTRED_PILOT
        spectra = gathered(self.ranks, max(PILOT_PER_CLASS * state.wanted, least), basis.size)
        pilot = Pilot(basis, spectra, basis.locator(model)(spectra).offsets, self._random)
        state, model = _pruned(state, model, pilot, plan)
        self.watch(plan.stage, basis)(model, None)
        if plan.first or not (plan.fine or self.diameter):
            state = state.measured(model, plan)
        if split:
            state, model = _split(state, model, pilot, plan)
        if model.num_classes == state.wanted:
            model = pilot.with_junk_class(model)
        model, used = pilot.recentred(model), slice(model.num_classes)
        tested = self.centring == "auto" and basis.spread and plan.tested
        if tested and not pilot.is_off_centre(model):
            basis = replace(basis, spread=0.0)
        classes = Classes(on.images(model.signals[used]), model.weights[used])
        return replace(state, basis=basis, classes=classes), model

    def _on_disc(self, state: State, plan: Round) -> DiscBasis:
        diameter = None if plan.first else self.diameter or state.diameter
        steering = min(STEERING * state.basis.shape[0], 2 * state.band / BAND)
        most = min(self.crop, max(odd(steering), SMALL_BOX))
        size = min(odd(plan.width / (diameter or FIRST_DIAMETER)), most)
        width = min(max(odd(size * (diameter or 1)), LEAST_WIDTH), size)
        return replace(state.basis, size=size, width=width)

    def _begun(self, state: State, pilot: Pilot) -> Model:
        """The model that a round starts from."""
        on, rows = pilot.basis.disc(self.ranks.device), pilot.rows
        null, most = _null(rows, on.bessel.dof, self.empty_picks), state.wanted + state.spare
        if state.classes is None:  # from the rotational mean, towards single particles
            mean = m_step(null, statistics([rows], null)).signals
            mean[..., 1:] = 0
            model = pilot.search.grow(replace(null, signals=mean), most - 1)
        else:
            images, weights = state.classes
            signals = torch.cat([on.of_images(images).to(null.signals), null.signals[1:]])
            empty = (1 - weights.sum(0, True)).clamp_min(1e-3)[: null.empty_classes]
            weights = torch.cat([weights, empty])
            model = replace(null, signals=signals, weights=weights / weights.sum())
        if model.num_classes < state.wanted:
            model = pilot.split(
                model, 0 * model.signals[: model.num_classes], most - model.num_classes
            )
        assumptions = Assumptions(Rows(rows), null, self.settings)
        return replace(assumptions.imposed(assumptions.retuned(model, rows)), group=null.group)


def _pruned(state: State, model: Model, pilot: Pilot, plan: Round) -> tuple[State, Model]:
    """To the number of classes that is wanted, which is chosen here if it is still open."""
    model = pilot.search.prune(model, state.wanted)
    if state.choosing and plan.fine:
        model, criteria = pilot.counted(model)
        state = replace(state, wanted=model.num_classes, choosing=False, criteria=criteria)
    return state, state.heaviest(model)


def _split(state: State, model: Model, pilot: Pilot, plan: Round) -> tuple[State, Model]:
    """With spare classes; in a fine round, only from those whose particles show a pattern."""
    modes = pilot.modes(model)
    varying = int(modes.flatten(1).any(1).sum())
    state = replace(state, discrete=varying <= state.wanted / 2 and not plan.first)
    return state, pilot.split(model, modes, min(varying, state.spare) if plan.fine else state.spare)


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
