"""The one loop that chooses among the assumptions: fit, test, adopt the best revision, repeat."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.together import Assumptions, relaxed
from mra_torch.data.rows import Rows
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.optimisers import by_em, by_newton, by_one_pass
from mra_torch.model import Model, silent
from mra_torch.starts.choice import Starts
from mra_torch.uncertainty.likelihood import conclude
from mra_torch.uncertainty.outcome import Outcome, relative_error

# The methods that pass over the rows many times, and the passes after which each gives up.
OPTIMISERS: dict[str, tuple[Any, int]] = {
    "likelihood": (by_newton, 200),
    "em": (partial(by_em, hard=False), 10_000),
    "synchronize": (partial(by_em, hard=True), 100),
}
SURE = 0.1  # With a smaller relative error, a fit is seldom at another maximum. Tuned.
FEW_PASSES = 5  # Tuned: rows that can be aligned have then given a real class most of its gain.


class Solver:
    """Fits of any number of classes to ``rows``, whose power spectrum is that of ``null``."""

    def __init__(self, rows: Rows, null: Model, settings: Settings, method: str) -> None:
        self.rows, self.null, self.settings, self.method = rows, null, settings, method
        self.assumptions = Assumptions(rows, null, settings)
        self.starts = Starts(rows, null, settings, self.assumptions, hard=method == "synchronize")

    def fit(
        self, num_classes: int, previous: Model | None = None, hurdle: float = -math.inf
    ) -> Fit:
        """Find a start and refine it; ``previous`` is one, or a fit with another number of classes.

        It is given up if a few passes leave its `log_likelihood` below the ``hurdle``.
        """
        start = self.settings.start
        if start is None and (rough := self._rough(num_classes, previous)) is not None:
            assert self._fewer is not None
            report = self.settings.stage(self.method)
            fit = by_one_pass(rough, self._fewer.rows, self.rows, self.settings.seed, report)
            return self.refine(fit.estimate, fit if fit.converged else None)
        if previous is not None and previous.num_classes == num_classes:
            start = previous
        elif start is None or start.num_classes != num_classes:
            if self.method == "em":
                start = self.starts.random(num_classes)
            else:
                start = self.starts.find(num_classes, start if previous is None else previous)
        start = self.assumptions.screened(start)
        if hurdle > -math.inf and self.method == "likelihood":
            trial = by_newton(start, self.rows, FEW_PASSES, self.settings.seed, silent)
            if self.log_likelihood(trial) < hurdle:
                return trial
            start = trial.estimate
        return self.refine(start)

    @cached_property
    def _fewer(self) -> Solver | None:
        some = self.rows.thinned() if self.method == "likelihood" else None
        return None if some is None else Solver(some, self.null, self.settings, self.method)

    def _rough(self, num_classes: int, previous: Model | None) -> Fit | None:
        """The fit to a share of the rows, if they are many, and that share is enough to be sure of it."""
        if self._fewer is None:
            return None
        fit = self._fewer.fit(num_classes, previous)
        return fit if fit.converged and relative_error(fit.model, fit.variance) < SURE else None

    def refine(self, model: Model, known: Fit | None = None) -> Fit:
        """Maximise the likelihood, and again after each revision that the assumptions call for.

        The tests confound each other, so only the strongest is heeded, and all are made again. That
        lets one drop what a later revision has made needless, but not back to a model already left.
        ``known`` is the first maximum, if that has been found.
        """
        (optimise, passes), settings = OPTIMISERS[self.method], self.settings
        passes, report = settings.options.max_passes or passes, settings.stage(self.method)
        tried = []
        for _ in range(2 * len(self.assumptions.all)):  # time for each to be adopted and dropped
            fit, known = known or optimise(model, self.rows, passes, settings.seed, report), None
            tried.append(relaxed(model))
            found = ((x, relaxed(x.model)) for x in self.assumptions.tested(fit))
            revisions = [x for x, after in found if after >= tried[-1] or after not in tried]
            if not revisions:
                break
            model = self.assumptions.imposed(max(revisions, key=lambda x: x.nats).model)
        report(fit.estimate, None)
        return fit

    def conclude(self, fit: Fit) -> Outcome:
        outcome = conclude(self.rows, fit)
        return replace(outcome, model=self.assumptions.finished(outcome.model))

    def log_likelihood(self, fit: Fit) -> float:
        """Of the rows with their means, so that fits compare whether or not they left those out."""
        noise = self.null.noise
        left_out = (noise.dof[:, 0] - fit.model.noise.dof[:, 0]).clamp_min(0)
        entropy = float(left_out @ (2 * math.pi * math.e * noise.variance[:, 0]).log()) / 2
        last = 0 if fit.last_step is None else fit.gradient @ fit.last_step / 2
        return float(fit.stats.log_likelihood + last) - fit.count * entropy
