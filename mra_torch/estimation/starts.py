"""Where the likelihood starts: at the moment fit, or at a search on some rows if they can be aligned."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mra_torch.data.rows import Rows
from mra_torch.estimation import structure, survey
from mra_torch.estimation.grid import with_fine_grid
from mra_torch.estimation.information import ALIGNABLE_SNR
from mra_torch.estimation.job import Job
from mra_torch.estimation.likelihood import statistics
from mra_torch.estimation.mean_invariants import MeanInvariants
from mra_torch.estimation.model import Model, Report, silent
from mra_torch.estimation.moment_search import identifiable_classes
from mra_torch.estimation.one_pass import by_moment_fit, order_for_starts
from mra_torch.estimation.search import Search
from mra_torch.invariants.tables import table

# Unknowns up to which the moment fit is tried first, and up to which it is worth waiting for.
QUICK_MOMENT_FIT, SLOW_MOMENT_FIT = 256, 2100
# The search begins with this many rows per class: fewer, the longer they are.
FEWEST_PILOT_ROWS, MOST_PILOT_ROWS, PILOT_VALUES = 250, 1500, 1 << 15
THOROUGH = 3  # the factor on the rows and the patience of a second search


def _is_alignable(model: Model) -> bool:
    return float(model.weights @ model.row_snr) > ALIGNABLE_SNR


class Starts:
    """Starting models for ``rows``, whose power spectrum is that of ``null``."""

    def __init__(self, rows: Rows, null: Model, job: Job, hard: bool = False) -> None:
        self.rows, self.null, self.job, self.hard = rows, null, job, hard
        self.options = job.options
        self.random = np.random.default_rng(job.seed % 2**64)
        self._invariants: MeanInvariants | None = None

    @cached_property
    def uneven(self) -> bool:
        """Whether to learn the shift distribution."""
        if self.options.shift_distribution != "auto":
            return self.options.shift_distribution == "learned"
        return survey.shifts_are_uneven(self.rows.sample, self.null)

    @cached_property
    def whole(self) -> bool:
        """Whether shifts are known to be whole before anything is fitted."""
        if self.options.shifts != "auto":
            return self.options.shifts == "whole"
        return not self.uneven and survey.shifts_are_whole(
            self.rows.sample, self.null, self.job.seed
        )

    @cached_property
    def band(self) -> Model:
        """``null``, cut short if long rows have all their power at low frequencies."""
        d = survey.detectable_length(self.null, min(len(self.rows.sample), survey.SURVEY_ROWS))
        noise = self.null.noise[:, : d // 2 + 1]
        return survey.noise_only(d, noise, self.null.signals[0, :, 0]).but(blank=self.null.blank)

    def find(self, num_classes: int, previous: Model | None = None) -> Model:
        """A start with ``num_classes``; ``previous`` is a fit with another number."""
        unknowns = num_classes * self.band.d * len(self.null.noise)
        allowed = not (self.hard or self.null.blank)
        fitted, explains = None, False
        if allowed and unknowns <= QUICK_MOMENT_FIT:
            fitted, explains = self._by_moments(num_classes, _is_alignable)
        faint = fitted is not None and not _is_alignable(fitted)
        if fitted is not None and faint and explains:
            return self.completed(fitted)
        searched, holds = self._by_search(
            num_classes, [x for x in (fitted, previous) if x is not None]
        )
        if allowed and unknowns <= SLOW_MOMENT_FIT and not (holds or faint):
            fitted = self._by_moments(num_classes, lambda model: False)[0]
        if fitted is None or holds:
            return self.completed(searched)
        # The search has learnt its own rows by heart, so all rows must judge.
        rivals = [self.completed(model, means=False) for model in (fitted, searched)]
        return self.completed(
            max(rivals, key=lambda x: float(self.rows.total(statistics, x).log_likelihood))
        )

    def again(self, model: Model) -> Model:
        """A longer search from ``model``, on more rows, for a rare class that the first has missed."""
        return self.completed(self._by_search(model.num_classes, [model], THOROUGH)[0])

    def _by_moments(
        self, num_classes: int, will_do: Callable[[Model], bool]
    ) -> tuple[Model | None, bool]:
        """The moment fit's model, and whether it leaves only sampling error."""
        band, order = self.band, self.options.order
        if num_classes > identifiable_classes(table(band.d, len(band.noise), order)):
            return None, False
        order = order_for_starts(band, num_classes, self.rows.count, order)
        if self._invariants is None or self._invariants.table.order < order:
            self.job.listener.stage("invariants")
            self._invariants = MeanInvariants.of(self.rows, band, order)
        job = replace(self.job, start=None)
        if band.d < self.null.d:
            job = replace(job, options=replace(self.options, shifts="fractional"))
        solution = by_moment_fit(self._invariants, num_classes, job, will_do)
        return self._full_length(solution.model), solution.explains

    def _full_length(self, model: Model) -> Model:
        model = survey.resampled(model, self.null)
        return model.with_whole_shifts() if self.options.shifts == "whole" else model

    def _search(self, pilot: Tensor, report: Report = silent) -> Search:
        return Search(pilot, self.random, report, self.hard, self.options.row_noise != "equal")

    def _by_search(
        self, num_classes: int, starts: list[Model], effort: int = 1
    ) -> tuple[Model, bool]:
        """The best model on a pilot, which grows until the model also holds on other rows."""
        band, report = self.band, self.job.listener.stage("search")
        sample = self.rows.sample[..., : band.d // 2 + 1]
        size = min(max(PILOT_VALUES // int(band.size), FEWEST_PILOT_ROWS), MOST_PILOT_ROWS)
        size *= max(num_classes, 2) * effort
        starts = [survey.resampled(start, band) for start in starts]
        # Where noise levels vary, a model passes off the rows of a class that it lacks as noisy.
        holds = any(start.tail == math.inf for start in starts)
        while True:
            pilot, others = sample[:size].contiguous(), sample[size : 2 * size]
            if len(others) < size // 2:
                pilot = sample.contiguous()
            search = self._search(
                pilot,
                report
                if report is silent
                else lambda x, value: report(self._full_length(x), value),
            )
            search.patience = effort
            roomy = len(pilot) > 30 * num_classes and self.options.noise != "white"
            null = self._loosened(band, roomy)
            candidates = [self._loosened(start, roomy) for start in starts]
            if not holds:
                # Smooth signals show best against white noise, others once colour is taken out.
                spectrum = band.noise[:, 1:][band.degrees[:, 1:] > 0]
                peaked = roomy and bool(spectrum.max() > 6 * spectrum.median())
                nulls = [null.with_white_noise(), null] if peaked else [null]
                found = max((search.first(x, num_classes) for x in nulls), key=lambda x: x[1])
                candidates.append(found[0].but(coloured=roomy))
            model, _value = max(
                (search.improve(x, num_classes) for x in candidates), key=lambda x: x[1]
            )
            gain = search.gain(model, null, pilot)
            if len(pilot) == len(sample):
                # No rows are left to test on; noise yields less than this.
                holds = gain * len(pilot) > 3 * model.size * num_classes
                break
            if holds := search.gain(model, null, others) > 0.7 * gain > 0:
                break
            size, starts = 4 * size, [model]
        model = self._simplified(self._full_length(model), self.rows.sample[: len(pilot)])
        self.job.listener.finish(model)
        return model, holds

    def _loosened(self, model: Model, coloured: bool) -> Model:
        """``model`` with as few assumptions as the options allow, so that none costs a class."""
        means = (self.null.degrees[:, 0] > 0) & (self.options.baseline == "none")
        model = model.with_means(means).but(known_noise=False, shift_prior=None, coloured=coloured)
        model = model if coloured else model.with_white_noise()
        if self.band.d == self.null.d and self.whole:
            return model.with_whole_shifts()
        return model.but(points=model.points or 2 * model.d)

    def _simplified(self, model: Model, pilot: Tensor) -> Model:
        """Take back each assumption that the pilot does not contradict."""
        search, options = self._search(pilot), self.options
        search.varying = False
        if self.band.d < self.null.d:
            model = search.polish(model, 2)[0]
        if model.fractional and options.shifts == "auto":
            model = self._with_shift_prior(with_fine_grid(model, 100))
            snapped = structure.snapped(model, statistics([pilot[:2000]], model))
            (whole, kept), (model, value) = search.polish(snapped, 4), search.polish(model, 4)
            model = model if value > kept + structure.FRACTIONAL_NATS else whole
        needed = 2 * structure.colour_nats(model.noise.numel())
        if options.noise == "auto" and structure.colour_gain(model, len(pilot)) < needed:
            model = model.with_white_noise()
        return structure.with_class_means(pilot, model)

    def _with_shift_prior(self, model: Model) -> Model:
        if not self.uneven:
            return model.but(shift_prior=None)
        if model.shift_prior is not None:
            return model
        return model.but(shift_prior=model.noise.new_full((len(model), model.d), 1 / model.d))

    def completed(self, model: Model, means: bool = True) -> Model:
        """``model`` made to obey the options, with the rows' means in it if they are plausible."""
        options, varying = self.options, self.null.degrees[:, 0] > 0
        if options.baseline != "auto" or not means:
            model = structure.with_means_used(model, varying & (options.baseline == "none"))
        else:
            model = structure.with_plausible_means(model, varying)
        if options.shifts == "whole":
            model = model.with_whole_shifts()
        elif options.shifts == "fractional" or model.fractional:
            model = with_fine_grid(model)
        if options.noise != "auto":
            model = (
                model.but(coloured=True)
                if options.noise == "coloured"
                else model.with_white_noise()
            )
        if options.row_noise != "auto":
            varies = options.row_noise == "varying"
            model = model.but(
                tail=structure.tail_of(self.rows.sample, model, True) if varies else math.inf
            )
        return with_given_noise(self._with_shift_prior(model), self.job.noise)


def with_given_noise(model: Model, noise: Tensor | None) -> Model:
    """``model`` with the given white ``noise (C,)``, unless its own is coloured or varies by row."""
    if noise is None or model.coloured or model.tail < math.inf:
        return model.but(known_noise=False)
    return model.but(
        noise=torch.where(model.degrees > 0, noise[:, None], model.noise), known_noise=True
    )
