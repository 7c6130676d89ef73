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
MAX_REVISIONS = 5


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
        draws = normal((num_classes, *null.noise.shape, 2), generator(self.job.seed, 4), null.device)
        signals = torch.view_as_complex(draws.double()) * (null.noise / 2 / null.size).sqrt() * 2
        signals[:, :, 0] = null.signals[0, :, 0]
        weights = null.weights.repeat(num_classes) / num_classes
        return self.starts.completed(null.but(signals=signals, weights=weights).with_whole_shifts())

    def climb(self, model: Model) -> Fit:
        """Climb, test the model's assumptions, and climb again for as long as one fails."""
        options, report = self.job.options, self.job.listener.stage(self.method)
        means_tried = False
        for _ in range(MAX_REVISIONS):
            climb = Climb(self.rows, report, options.max_passes or MAX_PASSES[self.method], self.job.seed)
            if self.method == "likelihood":
                fit = climb.by_newton(model, options.prior != "none")
            else:
                fit = climb.by_em(model, hard=self.method == "synchronize")
            means_tried |= bool(model.degrees[:, 0].any())
            revised = self._revised(fit, means_tried)
            if revised is None:
                break
            model = with_given_noise(revised, self.job.noise)
        self.job.listener.finish(fit.estimate)
        return fit

    def _revised(self, fit: Fit, means_tried: bool) -> Model | None:
        """The model without the first assumption that the data contradict, if there is one."""
        model, options, sample = fit.estimate, self.job.options, self.rows.sample
        if options.shifts == "auto" and not model.fractional and points_needed(model) > model.d / 2 and not self.starts.whole:
            # A grid of 100 points per turn is enough to show that whole shifts are wrong.
            fractional = with_fine_grid(fit.model, 100)
            gain = self.rows.total(statistics, fractional).log_likelihood - fit.stats.log_likelihood
            if float(gain) > structure.FRACTIONAL_NATS:
                return regridded(fractional)
        if options.row_noise != "equal":
            tail = structure.tail_of(sample, model, options.row_noise == "varying")
            if abs(1 / tail - 1 / model.tail) > 0.3 / min(tail, model.tail):
                return model.but(tail=tail)
        if not model.coloured and self.method != "synchronize":
            baselines, colour = structure.noise_tests(fit)
            if colour and options.noise == "auto":
                return model.but(coloured=True)
            if baselines and options.baseline == "auto":
                return model.with_means(False)
        if options.baseline == "auto" and not means_tried:
            varying = self.null.degrees[:, 0] > 0
            trial = structure.with_class_means(sample[: 2 * structure.TEST_ROWS], model)
            trial = structure.with_plausible_means(trial, varying)
            if trial.degrees[:, 0].any():
                return trial
        return None

    def conclude(self, fit: Fit) -> Outcome:
        outcome = conclude(self.rows, fit)
        if bool(outcome.model.degrees[:, 0].all()):
            return outcome
        return replace(outcome, model=structure.with_class_means(self.rows.sample, outcome.model))

    def log_likelihood(self, fit: Fit) -> float:
        """Of the rows with their means, so that fits compare whether or not they left those out."""
        left_out = (self.null.degrees[:, 0] - fit.model.degrees[:, 0]).clamp_min(0)
        own = float(left_out @ (2 * math.pi * math.e * self.null.noise[:, 0]).log())
        return float(fit.stats.log_likelihood) - fit.count / 2 * own
