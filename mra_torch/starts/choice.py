"""Which start to take: the moment fit, or a search on some rows if they can be aligned."""

from collections.abc import Callable
from dataclasses import replace

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.assumptions.noise import apparent_snr, varies_in_shape
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.shapes import is_noiseless
from mra_torch.assumptions.together import Assumptions
from mra_torch.core.devices import generator
from mra_torch.data.rows import Rows
from mra_torch.invariants.tables import table
from mra_torch.likelihood.e_step import pass_over
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.model import CTF, Model, Noise
from mra_torch.moments.fit import Solution
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.search import identifiable_classes, loosest_fit, shows_phases
from mra_torch.starts.band import band_of, in_band, resized
from mra_torch.starts.moments import by_moment_fit, order_for_starts
from mra_torch.starts.pilots import NOISE_NATS, Searches
from mra_torch.starts.stochastic import of_noise
from mra_torch.starts.uneven import by_two_moments

# Unknowns up to which the moment fit takes a blink and is tried first, and up to which it takes
# seconds and is worth waiting for.
QUICK_MOMENT_FIT, SLOW_MOMENT_FIT = 256, 2100
COUNTING_MOMENT_FIT = 700  # Up to this, a rough one for each count of classes takes seconds.
ROUGH_ROWS = 4000  # The invariants of so many are start enough for rows that can be aligned.
SURE_SHAPES = 4.0  # Classes fitted to smooth noise leave over a quarter of their power. Tuned.


def _is_alignable(model: Model) -> bool:
    return model.mean_snr > ALIGNABLE_SNR


class Starts:
    """Starting models for ``rows``, whose power spectrum is that of ``null``."""

    def __init__(
        self, rows: Rows, null: Model, settings: Settings, assumptions: Assumptions, hard: bool
    ) -> None:
        self.rows, self.null, self.settings, self.assumptions = rows, null, settings, assumptions
        operator = rows.sample.operator
        self.band = band_of(null, len(rows.sample)) if operator.is_identity else null
        # Filled gaps only weaken the invariants, where a CTF changes them.
        self.has_moments = not (hard or isinstance(operator, CTF))
        self.searches = Searches(rows, null, self.band, settings, assumptions, hard)
        self._few = Rows(rows.sample[:ROUGH_ROWS])
        self._invariants: dict[int, MeanInvariants] = {}  # by the count of rows; each costs a pass
        self._loosest: dict[int, Solution] = {}  # by the count of classes

    def random(self, num_classes: int) -> Model:
        """Faint noise, as plain EM starts from."""
        null = self.null.with_means(False)
        null = replace(null, noise=Noise.like(null.noise))
        return of_noise(null, num_classes, 4, generator(self.settings.seed, 4))

    def find(self, num_classes: int, previous: Model | None = None) -> Model:
        """A start with ``num_classes``; ``previous`` is a fit with another number."""
        model = self._unrivalled(num_classes, previous)
        uneven = self.assumptions.screened(model).shift_distribution.kind == "learned"
        if self.has_moments and uneven and not _is_alignable(model):
            others = by_two_moments(self.rows, model, self.settings.seed)
            model = max([model, *others], key=self._on_all_rows) if others else model
        return self.searches.challenged(model)

    def _unrivalled(self, num_classes: int, previous: Model | None) -> Model:
        """Noiseless rows are first tried as shapes, though they may as well hold smooth noise."""
        if self.settings.options.noise == "coloured" or not is_noiseless(self.null):
            return self._in_noise(num_classes, previous)
        shapes, sample = self.searches.grown(num_classes, [], white=True)[0], self.rows.sample
        varies = varies_in_shape(shapes, self.null, sample)
        if varies and shapes.mean_snr > SURE_SHAPES * shapes.dimension:
            return shapes
        model = self._in_noise(num_classes, previous)
        return shapes if varies and not explains(model, sample[:TEST_ROWS]) else model

    def _in_noise(self, num_classes: int, previous: Model | None) -> Model:
        unknowns = num_classes * self.band.d * self.band.channels
        fitted, complete = None, False
        if self.has_moments and unknowns <= QUICK_MOMENT_FIT:
            if self.rows.count > 2 * ROUGH_ROWS and apparent_snr(self.null) > ALIGNABLE_SNR:
                fitted = self._by_moments(num_classes, lambda model: True, self._few)[0]
            if fitted is None or not _is_alignable(fitted):
                fitted, complete = self._by_moments(num_classes, _is_alignable, self.rows)
        faint = fitted is not None and not _is_alignable(fitted)
        if fitted is not None and faint and complete:
            return fitted
        starts = [x for x in (fitted, previous) if x is not None]
        searched, generalises = self.searches.grown(num_classes, starts)
        # With channels the moment fit takes far longer: too long if the search has had all rows, or
        # if it would have to take shared noise for signal.
        needed = self.rows.count > 2 * len(self.rows.sample) and not searched.is_rotated
        affordable = unknowns * (1 if needed else self.band.channels) <= SLOW_MOMENT_FIT
        worthwhile = self.has_moments and affordable and not (generalises or faint)
        if worthwhile and shows_phases(self._invariants_of(self.rows, num_classes)):
            fitted = self._by_moments(num_classes, lambda model: False, self.rows)[0]
        if fitted is None or generalises:
            return searched
        # The search has overfitted its own rows. A first, faint fit was among its starts.
        unearned = 0 if faint else NOISE_NATS * unknowns
        gain = self._on_all_rows(searched) - self._on_all_rows(fitted)
        return searched if gain > unearned else fitted

    def _on_all_rows(self, model: Model) -> float:
        model = self.assumptions.screened(model).with_means(False)
        return float(pass_over(self.rows, model).log_likelihood)

    def _by_moments(
        self, num_classes: int, will_do: Callable[[Model], bool], rows: Rows
    ) -> tuple[Model | None, bool]:
        """The moment fit's model, and whether it leaves only sampling error."""
        band, options = self.band, self.settings.options
        if num_classes > identifiable_classes(table(band.d, band.channels, options.order)):
            return None, False
        known = self._invariants_of(rows, num_classes)
        options = options.forcing(shifts="fractional") if band.d < self.null.d else options
        settings = replace(self.settings, options=options, start=None)
        solution = by_moment_fit(known, num_classes, settings, will_do)
        return resized(solution.model, self.null), solution.explains

    def _invariants_of(self, rows: Rows, num_classes: int) -> MeanInvariants:
        order = order_for_starts(self.band, num_classes, rows.count, self.settings.options.order)
        if (known := self._invariants.get(rows.count)) is None or known.table.order < order:
            self.settings.stage("invariants")
            known = self._invariants[rows.count] = MeanInvariants.of(rows, self.band, order)
        return known

    def loosest(self, num_classes: int) -> Solution | None:
        """A quick moment fit, which leaves only what more classes would explain; if there is one."""
        band = self.band
        quick = self.has_moments and num_classes * band.d * band.channels**2 <= COUNTING_MOMENT_FIT
        able = quick and num_classes < identifiable_classes(table(band.d, band.channels, 3))
        if able and num_classes not in self._loosest:
            data = self._invariants_of(self.rows, num_classes).up_to(3)
            report = in_band(self.settings.stage("moments"), self.null)
            self._loosest[num_classes] = loosest_fit(data, num_classes, self.settings.seed, report)
        return self._loosest.get(num_classes)
