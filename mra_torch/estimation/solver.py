"""The methods that pass over the rows many times: ``likelihood``, ``em`` and ``synchronize``."""

import math
from dataclasses import replace

import torch

from mra_torch.data.rows import Rows
from mra_torch.devices import generator, normal
from mra_torch.estimation import structure
from mra_torch.estimation.fit import Fit
from mra_torch.estimation.grid import points_needed, regridded, with_fine_grid
from mra_torch.estimation.job import Job
from mra_torch.estimation.likelihood import statistics
from mra_torch.estimation.model import Model
from mra_torch.estimation.newton import Climb
from mra_torch.estimation.outcome import Outcome
from mra_torch.estimation.starts import Starts, with_given_noise
from mra_torch.estimation.uncertainty import conclude

MAX_PASSES = {"likelihood": 200, "em": 10_000, "synchronize": 100}


class Solver:
    """Fits of any number of classes to ``rows``, whose power spectrum is that of ``null``."""

    def __init__(self, rows: Rows, null: Model, job: Job, method: str = "likelihood") -> None:
        self.rows, self.null, self.job, self.method = rows, null, job, method
        self.starts = Starts(rows, null, job, hard=method == "synchronize")

    def fit(self, num_classes: int, previous: Model | None = None) -> Fit:
        """Find a start and climb from it; ``previous`` is a fit with another number of classes."""
        given = self.job.start
        if given is not None and given.num_classes == num_classes:
            return self.climb(self.starts.completed(given))
        if self.method == "em":
            return self.climb(self._random_start(num_classes))
        return self.climb(self.starts.find(num_classes, given if previous is None else previous))

    def _random_start(self, num_classes: int) -> Model:
        null = self.null.with_means(False).with_white_noise()
        draws = normal(
            (num_classes, *null.noise.shape, 2), generator(self.job.seed, 4), null.device
        )
        signals = torch.view_as_complex(draws.double()) * (null.noise / 2 / null.size).sqrt() * 2
        signals[:, :, 0] = null.signals[0, :, 0]
        weights = null.weights.repeat(num_classes) / num_classes
        return self.starts.completed(null.but(signals=signals, weights=weights).with_whole_shifts())

    def climb(self, model: Model) -> Fit:
        """Climb, test the model's assumptions, and climb again for as long as one fails."""
        options, report = self.job.options, self.job.listener.stage(self.method)
        # Each of these may send the fit round again, once. They are in order of how much they mislead.
        pending = [self._grid, self._row_noise, self._noise, self._noise, self._means, self._noise]
        while True:
            climb = Climb(
                self.rows, report, options.max_passes or MAX_PASSES[self.method], self.job.seed
            )
            if self.method == "likelihood":
                fit = climb.by_newton(model, options.prior != "none")
            else:
                fit = climb.by_em(model, hard=self.method == "synchronize")
            revised = None
            for test in dict.fromkeys(pending):
                if (revised := test(fit)) is not None:
                    pending.remove(test)
                    break
            if revised is None:
                self.job.listener.finish(fit.estimate)
                return fit
            if revised.degrees[:, 0].sum() < model.degrees[:, 0].sum() and self._means in pending:
                pending.remove(self._means)
            model = with_given_noise(revised, self.job.noise)

    def _grid(self, fit: Fit) -> Model | None:
        """Whole shifts, unless fractional ones are clearly better."""
        model = fit.model
        if self.job.options.shifts != "auto":
            return None
        if model.fractional:
            rival, handicap = structure.snapped(model, fit.stats), -structure.FRACTIONAL_NATS
        elif points_needed(model) < model.d / 2 or self.starts.whole:
            return None
        else:  # This grid is fine enough to show that whole shifts are wrong.
            rival, handicap = with_fine_grid(model, 100), structure.FRACTIONAL_NATS
        gain = self.rows.total(statistics, rival).log_likelihood - fit.stats.log_likelihood
        return regridded(rival) if float(gain) > handicap else None

    def _row_noise(self, fit: Fit) -> Model | None:
        model, choice = fit.estimate, self.job.options.row_noise
        if choice == "equal":
            return None
        tail = structure.tail_of(self.rows.sample, model, choice == "varying")
        changed = abs(1 / tail - 1 / model.tail) > 0.3 / min(tail, model.tail)
        return model.but(tail=tail) if changed else None

    def _noise(self, fit: Fit) -> Model | None:
        """White noise, unless its spectrum or the rows' baselines say otherwise."""
        model, options = fit.estimate, self.job.options
        if model.coloured:
            needed = 0.8 * structure.colour_nats(model.noise.numel())
            white = options.noise == "auto" and structure.colour_gain(model, fit.count) < needed
            return model.with_white_noise() if white else None
        if self.method == "synchronize":  # Hard alignment is biased, which the tests would see.
            return None
        baselines, colour = structure.noise_tests(fit)
        if colour and options.noise == "auto":
            return model.but(coloured=True)
        return model.with_means(False) if baselines and options.baseline == "auto" else None

    def _means(self, fit: Fit) -> Model | None:
        """The rows' means, if they were left out and turn out to be no noisier than the rest."""
        model, varying = fit.estimate, self.null.degrees[:, 0] > 0
        if self.job.options.baseline != "auto" or model.degrees[:, 0].any() or not varying.any():
            return None
        trial = structure.with_class_means(self.rows.sample[: 2 * structure.TEST_ROWS], model)
        trial = structure.with_plausible_means(trial, varying)
        return trial if trial.degrees[:, 0].any() else None

    def conclude(self, fit: Fit) -> Outcome:
        outcome = conclude(self.rows, fit)
        model, sample = outcome.model, self.rows.sample
        if not model.degrees[:, 0].all():
            model = structure.with_class_means(sample, model)
        if model.tail < math.inf:
            model = structure.with_mean_gain(sample[: 4 * structure.TEST_ROWS], model)
        return replace(outcome, model=model)

    def log_likelihood(self, fit: Fit) -> float:
        """Of the rows with their means, so that fits compare whether or not they left those out."""
        left_out = (self.null.degrees[:, 0] - fit.model.degrees[:, 0]).clamp_min(0)
        own = float(left_out @ (2 * math.pi * math.e * self.null.noise[:, 0]).log())
        return float(fit.stats.log_likelihood) - fit.count / 2 * own
