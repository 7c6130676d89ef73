"""Searches on a pilot of the rows, which grows until what is found holds on other rows too."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from mra_torch.assumptions import shapes
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.together import Assumptions
from mra_torch.data.rows import Rows
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.em import m_step, minibatch_em, pilot_em
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.model import Batch, Model, Noise, Report, RowNoise, silent
from mra_torch.starts.band import in_band, resized
from mra_torch.starts.likeness import unlike
from mra_torch.starts.rivals import challenged
from mra_torch.starts.search import FIRST_CLASSES, Search, worst_first
from mra_torch.starts.stochastic import stochastic_em

# The search begins with this many rows per class: fewer, the longer they are. Tuned.
FEWEST_PILOT_ROWS, MOST_PILOT_ROWS, PILOT_VALUES = 250, 1500, 1 << 15
LONG_PILOT_VALUES = 1 << 20
# Its cost grows as the square of the classes, so many share this many rows, or have so many each.
CROWDED_PILOT, CROWDED_ROWS = 5000, 32
# A model has found signal, not its pilot's noise, if it does this well on other rows. Tuned.
GENERALISES = 0.7
SURE_NATS = 100  # or gains this on each: long rows then align, however noisy the classes still are
NOISE_NATS = 3  # A fit to noise gains less than this for each parameter.
NOISE_SNR = 50  # Classes that are fitted to the noise of a pilot stay below this. Tuned.
# A rare class is sought in the worst row of so many, from so many seeds, for so long. Tuned.
STRAYS, STRAY_SEEDS, STRAY_ITERATIONS = 100, 10, 5
ALIKE = 0.9  # the cosine from which two classes may be one signal
PEAKED = 6  # A spectrum whose peak is this far above its median may be all signal. Tuned.
# Mini-batch EM then goes on over this many pilots, which quarters the start's error and often saves
# a pass, but over no more than this share of the rows.
MOST_PILOTS, WARM_SHARE = 16, 1 / 8


def pilot_size(null: Model, num_classes: int) -> int:
    size = int(null.dimension)
    per_class = max(
        PILOT_VALUES // size, min(FEWEST_PILOT_ROWS, LONG_PILOT_VALUES // size), CROWDED_ROWS
    )
    crowded = max(CROWDED_PILOT // num_classes, CROWDED_ROWS)
    return min(per_class, MOST_PILOT_ROWS, crowded) * max(num_classes, 2)


def _pilot_sizes(size: int, most: int) -> list[int]:
    """From about ``size``, fourfold each time, up to the ``most``."""
    return [most] if most < size + size // 2 else [size, *_pilot_sizes(4 * size, most)]


class Searches:
    """For ``rows`` with the power spectrum of ``null``, in the frequencies of ``band``."""

    def __init__(
        self,
        rows: Rows,
        null: Model,
        band: Model,
        settings: Settings,
        assumptions: Assumptions,
        hard: bool,
    ) -> None:
        self.rows, self.null, self.band, self.settings = rows, null, band, settings
        self.assumptions, self.hard = assumptions, hard
        self._random = np.random.default_rng(settings.seed % 2**64)

    def _search(self, pilot: Batch, report: Report, effort: int = 1, doubt: float = 0.0) -> Search:
        retune = partial(self.assumptions.retuned, pilot=pilot)
        return Search(pilot, self._random, report, retune, self.hard, effort, doubt)

    def challenged(self, model: Model) -> Model:
        """``model``, or a search from one of its rivals if that fits decisively better."""
        pilot = self.rows.sample[: pilot_size(self.null, model.num_classes)]

        def begin() -> Search:
            return self._search(pilot, self.settings.stage("search"))

        return challenged(model, pilot, self.assumptions, begin)

    @cached_property
    def _sample(self) -> Batch:
        """In the band."""
        sample, frequencies = self.rows.sample, self.band.d // 2 + 1
        cut = self.band.d < self.null.d
        return Batch(sample.coefficients[..., :frequencies].contiguous()) if cut else sample

    def counted(self, most: int) -> Model | None:
        """A start with as many classes as a pilot shows plainly, if its rows can be aligned."""
        if shapes.is_noiseless(self.null):
            return None
        growth = self._doubling(self.band, self._sample, most)
        model = resized(next(growth), self.null)
        # Spikes and open edges make classes of their own, so the count begins again without those.
        pilot = self.rows.sample[: pilot_size(self.null, FIRST_CLASSES // 2)]
        rivals = self.assumptions.rivals(model, pilot)
        if rival := next((x for x in rivals if x.masks(pilot) and not model.masks(pilot)), None):
            growth = self._doubling(rival.select([0]), self.rows.sample, most)
            model = next(growth)
        if model.mean_snr < ALIGNABLE_SNR:
            return None
        model = [model, *growth][-1]
        model = model.select(unlike(model, model.by_weight().tolist(), ALIKE))
        model = resized(self.assumptions.unrivalled(model), self.null)
        return self.challenged(self.grown(model.num_classes, [model])[0])

    def _doubling(self, null: Model, sample: Batch, most: int) -> Iterator[Model]:
        """Models with ever more classes, until those leave no pattern or no more are distinct."""
        model, count, report = null, 0, in_band(self.settings.stage("search"), self.null)
        while count < most:
            wanted = max(2 * count, FIRST_CLASSES // 2)
            search = self._search(sample[: pilot_size(null, wanted)], report)
            model = model if count else self._nulls(search, null, wanted)[0]
            yield (model := search.doubled(model, count, most))
            grew, count = model.num_classes > count, model.num_classes
            if not grew or explains(model, sample[: pilot_size(null, count)]):
                break

    def with_one_fewer(self, model: Model) -> Model:
        """The best that a pilot makes of that."""
        pilot = self.rows.sample[: pilot_size(self.null, model.num_classes)]
        search = self._search(pilot, self.settings.stage("search"))
        fewer = search.prune(model, model.num_classes - 1)
        return pilot_em(fewer, pilot, range(1, 4), report=search.report)[0]

    def with_strays(self, model: Model) -> Model:
        """With one more class, fitted to the rows that lie furthest off, as a rare class's do."""
        sample, count = self.rows.sample, model.num_classes
        worst = worst_first(Likelihood(replace(model, row_noise=RowNoise())), model, sample)
        search = self._search(sample[worst[: max(len(sample) // STRAYS, 8)]], silent)
        grown = _added_fitted(search.grow(model, STRAY_SEEDS), count, search.pilot)
        best = count + int(grown.weights[count : grown.num_classes].argmax())
        kept = [*range(count), best, *range(grown.num_classes, len(grown))]
        grown = _added_fitted(grown.select(kept), count, search.pilot)
        share = grown.weights[count, None] * (len(search.pilot) / len(sample))
        weights = torch.cat([model.weights[:count], share, model.weights[count:]])
        return replace(grown, weights=weights / weights.sum())

    def grown(
        self, num_classes: int, starts: list[Model], effort: int = 1, white: bool = False
    ) -> tuple[Model, bool]:
        """The best model on a pilot, which grows until that model generalises, and whether it did.

        The first model that does not goes to stochastic EM on the whole sample, which may end the search.
        ``effort`` multiplies the first pilot and the patience. With ``white``, it begins in white noise.
        """
        band, sample, report = self.band, self._sample, self.settings.stage("search")
        tell = in_band(report, self.null)
        band = replace(band, noise=Noise.like(band.noise.with_means(False))) if white else band
        starts = [resized(self.assumptions.unrivalled(x), band) for x in starts]
        afresh = all(start.scales_rows for start in starts)

        def attempt(size: int, starts: list[Model], afresh: bool) -> tuple[Model, bool]:
            doubt = white * shapes.doubt(band, self.null, size)
            search = self._search(sample[:size], tell, effort, doubt)
            return self._best(search, band, num_classes, starts, afresh)

        size, *larger = _pilot_sizes(pilot_size(band, num_classes) * effort, len(sample))
        model, generalises = attempt(size, starts, afresh)
        starts = [model]
        if not (generalises or self.hard):
            grid = self.assumptions.loosened(band, sample[:size], num_classes).group
            model, found = stochastic_em(self._search(sample, tell), model.with_group(grid))
            if (generalises := found == num_classes) or (afresh and not found):
                model = minibatch_em(model, sample.split(size), report=tell)
                model, larger = self.assumptions.retuned(model, sample[:size]), []
            else:  # What came from a given start stays in the running.
                starts, larger = [model] * (found > 0) + starts * (not afresh), larger or [size]
        while larger and not generalises:  # Stochastic EM has done all that a fresh start could.
            model, generalises = attempt(size := larger.pop(0), starts, afresh=self.hard)
            starts = [model]
        model, pilot = resized(model, self.null), self.rows.sample[:size]
        if band.d < self.null.d:
            model = pilot_em(model, pilot, range(1, 2), self.hard)[0]
        model = self.assumptions.tightened(model, pilot)
        further = self.rows.sample[: min(MOST_PILOTS * size, int(WARM_SHARE * self.rows.count))]
        if generalises and not self.hard and len(further) > 2 * size:
            model = minibatch_em(model.regridded(coarse=True), further.split(2 * size), 1.0, report)
        report(model, None)
        return model, generalises

    def _best(
        self, search: Search, band: Model, num_classes: int, starts: list[Model], afresh: bool
    ) -> tuple[Model, bool]:
        """The best of ``starts`` once improved, and whether it generalises."""
        nulls, size = self._nulls(search, band, num_classes), len(search.pilot)
        holds = cache(partial(_generalises, search, nulls[-1], self._sample[size : 2 * size]))
        if afresh:
            first = max((search.first(x, num_classes) for x in nulls), key=_value)[0]
            starts = [*starts, first]
            # Growing and pruning is lost on classes that are no more than the pilot's noise.
            if not self.hard and all(x.mean_snr < NOISE_SNR for x in starts) and not holds(first):
                return first, False
        loosened = (self.assumptions.loosened(x, search.pilot, num_classes) for x in starts)
        best = max((search.improve(x, num_classes) for x in loosened), key=_value)[0]
        return best, holds(best)

    def _nulls(self, search: Search, band: Model, num_classes: int) -> list[Model]:
        """Smooth signals show best against white noise, others once colour is taken out."""
        null = self.assumptions.loosened(band, search.pilot, num_classes)
        null = search.retune(null) if band.masks(search.pilot) else null
        spectrum = null.noise.variance[:, 1:].where(null.noise.dof[:, 1:] > 0, math.nan)
        peaked = bool((spectrum > PEAKED * spectrum.nanmedian()).any())
        return [replace(null, noise=Noise.like(null.noise))] * peaked + [null]


def _generalises(search: Search, null: Model, others: Batch, model: Model) -> bool:
    """Whether ``model`` beats ``null`` on ``others`` about as it does on the pilot."""
    evidence = search.evidence(model, null, search.pilot)
    if not len(others):
        return evidence * len(search.pilot) > NOISE_NATS * model.dimension * len(model)
    return search.evidence(model, null, others) > min(GENERALISES * evidence, SURE_NATS) > 0


def _added_fitted(model: Model, count: int, rows: Batch) -> Model:
    """EM on the weights, and on the signals after the first ``count``."""
    for _ in range(STRAY_ITERATIONS):
        moved = m_step(model, statistics([rows], model))
        signals = torch.cat([model.signals[:count], moved.signals[count:]])
        model = replace(model, signals=signals, weights=moved.weights)
    return model


def _value(scored: tuple[Model, float]) -> float:
    return scored[1]
