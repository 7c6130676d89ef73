"""Searches on a pilot of the rows, which grows until what is found holds on other rows too."""

from dataclasses import replace
from functools import partial

import numpy as np

from mra_torch.assumptions import shapes
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.together import Assumptions
from mra_torch.data.rows import Rows
from mra_torch.likelihood.em import minibatch_em, pilot_em
from mra_torch.model import Batch, Model, Noise, Report, silent
from mra_torch.starts.band import resized
from mra_torch.starts.rivals import challenged
from mra_torch.starts.search import Search

# The search begins with this many rows per class: fewer, the longer they are. Tuned.
FEWEST_PILOT_ROWS, MOST_PILOT_ROWS, PILOT_VALUES = 250, 1500, 1 << 15
LONG_PILOT_VALUES = 1 << 20
# Its cost grows as the square of the classes, so many share this many rows, or have so many each.
CROWDED_PILOT, CROWDED_ROWS = 5000, 32
# A model has found signal, not its pilot's noise, if it does this well on other rows. Tuned.
GENERALISES = 0.7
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

    def grown(
        self, num_classes: int, starts: list[Model], effort: int = 1, white: bool = False
    ) -> tuple[Model, bool]:
        """The best model on a pilot, which grows until that model generalises, and whether it did.

        ``effort`` multiplies the first pilot and the patience. With ``white``, it begins in white noise.
        """
        band, report = self.band, self.settings.stage("search")
        band = replace(band, noise=Noise.like(band.noise.with_means(False))) if white else band
        sample = self.rows.sample
        starts = [resized(self.assumptions.unrivalled(x), band) for x in starts]
        if band.d < self.null.d:
            sample = Batch(sample.coefficients[..., : band.d // 2 + 1].contiguous())
        size = pilot_size(band, num_classes) * effort
        afresh = all(start.scales_rows for start in starts)
        tell = report if report is silent else lambda x, value: report(resized(x, self.null), value)
        while True:
            size = size if len(sample) >= size + size // 2 else len(sample)
            pilot, others = sample[:size], sample[size : 2 * size]
            search = self._search(pilot, tell, effort, white * shapes.doubt(band, self.null, size))
            model, null = self._best(search, band, num_classes, starts, afresh)
            evidence = search.evidence(model, null, pilot)
            if not len(others):  # Noise yields under three nats per parameter.
                generalises = evidence * size > 3 * model.dimension * num_classes
                break
            if generalises := search.evidence(model, null, others) > GENERALISES * evidence > 0:
                break
            size, starts, afresh = 4 * size, [model], True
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
    ) -> tuple[Model, Model]:
        """The best of ``starts`` once improved, and the null model that it should be compared with."""
        loosened = partial(self.assumptions.loosened, pilot=search.pilot, num_classes=num_classes)
        null = search.retune(loosened(band)) if band.masks(search.pilot) else loosened(band)
        if afresh:
            # Smooth signals show best against white noise, others once colour is taken out.
            spectrum = null.noise.variance[:, 1:][null.noise.dof[:, 1:] > 0]
            peaked = bool(spectrum.max() > PEAKED * spectrum.median())
            nulls = [replace(null, noise=Noise.like(null.noise))] * peaked + [null]
            starts = [*starts, max((search.first(x, num_classes) for x in nulls), key=_value)[0]]
        return max((search.improve(loosened(x), num_classes) for x in starts), key=_value)[0], null


def _value(scored: tuple[Model, float]) -> float:
    return scored[1]
