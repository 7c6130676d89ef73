"""Starts for rows that can be aligned: EM on a few thousand of them, growing and pruning classes.

EM alone ends where one class holds two signals and two classes hold one. So each round adds classes
at rows that are explained badly, lets them compete, and removes those that are missed least.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mra_torch.estimation.em import maximise, misfit
from mra_torch.estimation.grid import regridded
from mra_torch.estimation.likelihood import Likelihood, statistics
from mra_torch.estimation.model import Model, Report, power
from mra_torch.estimation.structure import residuals, tail_of

# Grid points per turn of the typical frequency: rounding a shift then leaves 0.4% of the power.
POINTS_PER_TURN = 28
MAX_ITERATIONS, MAX_ROUNDS = 25, 8
# A new class starts at least this far from its parent, in deviations of the noise.
SEED_DISTANCE = 2.5


@dataclass
class Search:
    """A search on the rows of ``pilot``."""

    pilot: Tensor
    random: np.random.Generator
    report: Report
    hard: bool = False  # align each row to one class and shift
    varying: bool = False  # rows may differ in noise level
    patience: int = 1  # rounds in a row that may fail, and one more from three classes up

    def polish(
        self, model: Model, iterations: int = MAX_ITERATIONS, least: int = 1
    ) -> tuple[Model, float]:
        """EM until it crawls. Returns the model and about its log likelihood."""
        last = value = -math.inf
        for iteration in range(iterations):
            model = regridded(model, POINTS_PER_TURN)
            stats = statistics([self.pilot], model, self.hard)
            last, value = value, float(stats.log_likelihood)
            self.report(model, value / len(self.pilot))
            model = maximise(model, stats)
            if self.varying and iteration % 4 == 1:
                model = model.but(tail=tail_of(self.pilot, model))
            if iteration >= least and abs(value - last) < self.margin(model) / 8:
                break
        return model, value

    def gain(self, model: Model, null: Model, rows: Tensor) -> float:
        """The nats per row by which ``model`` beats ``null``."""
        values = [
            statistics([rows], x, self.hard).log_likelihood
            for x in (model, null.but(tail=model.tail))
        ]
        return float(values[0] - values[1]) / len(rows)

    def margin(self, model: Model) -> float:
        """Differences in log likelihood below this are within what EM leaves unfinished."""
        return 0.01 * len(self.pilot) + 0.1 * model.size * len(model)

    def grow(self, model: Model, extra: int) -> Model:
        """Add ``extra`` classes, each between a row and the class that now explains it."""
        excess = residuals(self.pilot, model)
        if model.tail < math.inf:  # Otherwise the worst rows would only be the noisiest.
            excess = excess / (power(self.pilot) * model.precision).sum((1, 2))
        ranked = excess.argsort(descending=True).cpu().numpy()
        # The worst rows find a rare class; ordinary ones split a class that holds two.
        worst = self.random.permutation(ranked[: max(len(ranked) // 150, extra)])[: extra // 2]
        others = self.random.choice(ranked[: max(len(ranked) // 2, 1)], extra - len(worst))
        chosen = torch.as_tensor(np.concatenate([worst, others]), device=model.device)
        likelihood = Likelihood(model.but(tail=math.inf), hard=True)
        stats = likelihood.by_row(self.pilot[chosen].to(likelihood.templates.dtype))
        parents = stats.pull.argmax(1)
        step = misfit(likelihood.model, stats)[0].sum(1).to(model.signals.dtype)
        step = step * (model.degrees > 0)
        length = (power(step) * model.precision).sum((1, 2)).clamp_min(1e-30)
        share = torch.maximum(1 - model.size / length, SEED_DISTANCE / length.sqrt()).clamp_max(1)
        count = model.num_classes
        order = torch.arange(len(model), device=model.device)
        grown = model.select(torch.cat([order[:count], parents, order[count:]]))
        signals, weights = grown.signals.clone(), grown.weights.clone()
        signals[count : count + extra] += share[:, None, None] * step
        weights = (weights + 1 / len(grown)) / 2
        prior = None if grown.shift_prior is None else (grown.shift_prior + 1 / model.d) / 2
        return grown.but(signals=signals, weights=weights, shift_prior=prior)

    def prune(self, model: Model, num_classes: int) -> Model:
        """Drop the classes whose rows the others explain best, one at a time."""
        odds = Likelihood(model).class_odds(self.pilot) / model.weights
        while model.num_classes > num_classes:
            # Row j holds the weights without class j, which two EM steps hand to its neighbours.
            without = 1 - torch.eye(
                model.num_classes, len(model), dtype=odds.dtype, device=odds.device
            )
            weights = model.weights * without
            for _ in range(2):
                weights = weights * ((odds @ weights.T).reciprocal().T @ odds) / len(odds)
            dropped = int((odds @ weights.T).log().sum(0).argmax())
            kept = [k for k in range(len(model)) if k != dropped]
            model, odds = (
                model.but(weights=weights[dropped].clamp_min(1e-9)).select(kept),
                odds[:, kept],
            )
        return model

    def first(self, null: Model, num_classes: int) -> tuple[Model, float]:
        """A model from nothing but ``null``, which holds no signal."""
        grown = self.grow(null, num_classes + self.spare(num_classes))
        grown = self.polish(grown if null.blank else grown.select(slice(1, None)), least=6)[0]
        return self.polish(self.prune(grown, num_classes))

    @staticmethod
    def spare(num_classes: int) -> int:
        return max(2, num_classes // 2)

    def improve(self, model: Model, num_classes: int) -> tuple[Model, float]:
        """Grow and prune ``model`` to ``num_classes`` until that stops helping."""
        best, best_value = model, -math.inf
        if model.num_classes == num_classes:
            best, best_value = self.polish(model)
        failures, patience = 0, self.patience + (num_classes > 2)
        for _ in range(MAX_ROUNDS + num_classes // 2):
            extra = self.spare(num_classes) + max(num_classes - best.num_classes, 0)
            grown = self.polish(self.grow(best, extra), least=4)[0]
            trial, value = self.polish(self.prune(grown, num_classes))
            failures = 0 if value > best_value + self.margin(trial) else failures + 1
            if value > best_value:
                best, best_value = trial, value
            if failures >= patience:
                break
        return best, best_value
