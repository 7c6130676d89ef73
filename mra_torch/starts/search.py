"""Split and merge: EM on a few thousand rows that can be aligned, growing and pruning classes.

EM alone ends where one class holds two signals and two classes hold one. So each round adds classes
at rows that are explained badly, lets them compete, and removes those that are missed least.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.tensors import power
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.em import PILOT_ITERATIONS, pilot_em, pilot_margin
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.model import Batch, Model, Report, RowNoise

MAX_ROUNDS = 8  # and one more for every two classes. Tuned.
# A new class starts at least this far from its parent, in deviations of the noise. Tuned.
SEED_DISTANCE = 2.5
FEW_CLASSES = 6  # With more, a pilot has too few rows of each to show two close signals in one.
FIRST_CLASSES = 6  # A count begins with so many. Tuned.
FEWEST_ROWS = 3.5  # with the half that a class's weight is given
ONE_BY_ONE = 8  # So many spare classes are weighed anew after each is dropped.
DISTINCT = 0.7  # nats for each of its rows, which half of a class that is cut in two never earns
RARE = 150  # The worst row in this many may belong to a class of under 1%.


def _extra_classes(num_classes: int) -> int:
    return max(2, num_classes // 2)


def starved(model: Model, rows: int) -> Tensor:
    """``(K,)``: classes that hold a stray row or two of so many, and fit those all too well."""
    return model.weights[: model.num_classes] * rows < min(FEWEST_ROWS, rows / len(model) / 8)


def worst_first(plain: Likelihood, model: Model, rows: Batch) -> Tensor:
    """The order of ``rows`` by their distance from ``model``, which is ``plain`` at one noise level."""
    mean, relative = plain.distances(rows)
    # Where rows have scales of their own, the most distant would only be the loudest.
    return (relative if model.scales_rows else mean).argsort(descending=True)


def _unrelated(merits: Tensor, heirs: Tensor, excess: int) -> list[int]:
    """The class to drop next; or of a large ``excess``, up to half, of which none is another's heir."""
    heir, dropped = heirs.tolist(), list[int]()
    most = excess // 2 if excess > ONE_BY_ONE else 1
    for k in merits.argsort(descending=True, stable=True)[:most].tolist():
        if not any(heir[k] in (j, heir[j]) or heir[j] == k for j in dropped):
            dropped.append(k)
    return dropped


@dataclass(frozen=True)
class Search:
    """A search on the rows of ``pilot``. Models come with about their log likelihood."""

    pilot: Batch
    random: np.random.Generator
    report: Report
    retune: Callable[[Model], Model]
    hard: bool  # align each row to one class and shift
    patience: int  # rounds in a row that may fail, and one more from three classes up
    doubt: float = 0.0  # If the likelihood is believed less: what a round must gain, at one try.

    def polish(self, model: Model, least: int = 1) -> tuple[Model, float]:
        iterations = range(least, PILOT_ITERATIONS)
        return pilot_em(model, self.pilot, iterations, self.hard, self.report, self.retune)

    def settles(self, model: Model) -> bool:
        """Whether the residuals show that growing and pruning has nothing to find."""
        if self.hard or self.patience > 1 or model.empty_classes:
            return False
        if not (float(model.row_snr.min()) > ALIGNABLE_SNR and explains(model, self.pilot)):
            return False
        # If no class is spare, none needs to hold two signals.
        count = len(model)
        return count <= FEW_CLASSES or len(self.prune(model, count, count - 1)) == count

    def evidence(self, model: Model, null: Model, rows: Batch) -> float:
        """The nats per row by which ``model`` beats ``null``."""
        rivals = model, replace(null, row_noise=model.row_noise)
        ours, theirs = (statistics([rows], x, self.hard).log_likelihood for x in rivals)
        return float(ours - theirs) / len(rows)

    def grow(self, model: Model, extra: int) -> Model:
        """Add ``extra`` classes, each between a row and the class that now explains it."""
        likelihood = Likelihood(replace(model, row_noise=RowNoise()))
        ranked = worst_first(likelihood, model, self.pilot).cpu().numpy()
        # The worst rows find a rare class; ordinary ones split a class that holds two.
        worst = self.random.permutation(ranked[: max(len(ranked) // RARE, extra)])[: extra // 2]
        others = self.random.choice(ranked[: max(len(ranked) // 2, 1)], extra - len(worst))
        chosen = torch.as_tensor(np.concatenate([worst, others]), device=model.device)
        stats = likelihood.by_row(self.pilot[chosen], hard=True)
        parents = stats.responsibilities.sum(2).argmax(1)
        step = stats.residual.sum(1) * model.noise.dof.sign()
        length = (power(step) * model.noise.precision).sum((1, 2)).clamp_min(1e-30)
        # The share of the step that is not noise.
        share = (1 - model.dimension / length).maximum(SEED_DISTANCE / length.sqrt()).clamp_max(1)
        count, order = model.num_classes, torch.arange(len(model), device=model.device)
        grown = model.select(torch.cat([order[:count], parents, order[count:]]))
        signals = grown.signals.clone()
        signals[count : count + extra] += share[:, None, None] * step
        return replace(grown, signals=signals, weights=(grown.weights + 1 / len(grown)) / 2)

    def prune(
        self, model: Model, most: int, fewest: int | None = None, margin: float = DISTINCT
    ) -> Model:
        """Drop the classes whose rows the others explain best.

        Below ``most``, and down to the ``fewest``, only those go that are not plainly distinct: they earn
        less than their price in the BIC, and a ``margin`` for each of their rows. If all may go, there
        must be an empty class to take those rows.
        """
        density = Likelihood(model).by_class(self.pilot) / model.weights
        while model.num_classes > (most if fewest is None else fewest):
            # Row j holds the weights without class j, which two EM steps hand to its neighbours.
            weights = model.weights.repeat(model.num_classes, 1).fill_diagonal_(0)
            for _ in range(2):
                weights = weights * ((density @ weights.T).reciprocal().T @ density) / len(density)
            left = (density @ weights.T).log().sum(0)
            left = left.masked_fill(starved(model, len(self.pilot)), math.inf)
            if model.num_classes <= most:
                rows = len(density) * model.weights[: model.num_classes]
                price = model.dimension * math.log(len(density)) / 2
                left += price + margin * rows - (density @ model.weights).log().sum()
                if left.max() < 0:
                    break
            changes = weights - model.weights
            dropped = _unrelated(left, changes.argmax(1), model.num_classes - most)
            kept = [k for k in range(len(model)) if k not in dropped]
            weights = model.weights + changes[dropped].sum(0)
            model = replace(model, weights=weights.clamp_min(1e-9)).select(kept)
            density = density[:, kept]
        return model

    def first(self, null: Model, num_classes: int) -> tuple[Model, float]:
        """A model from nothing but ``null``."""
        grown = self.grow(null, num_classes + _extra_classes(num_classes))
        grown = self.polish(grown.select(slice(null.num_classes, None)), least=6)[0]
        return self.polish(self.prune(grown, num_classes))

    def doubled(self, model: Model, count: int, most: int) -> Model:
        """The plainly distinct classes of ``model`` once it has grown. Its first ``count`` are real."""
        room = min(most + _extra_classes(most), len(self.pilot) // 2) - count
        grown = self.grow(model, min(max(count * 3 // 2, FIRST_CLASSES), room))
        grown = self.polish(grown.select(slice(model.num_classes - count, None)), least=4)[0]
        return self.polish(self.prune(grown, most, 1))[0]

    def improve(
        self, model: Model, num_classes: int, hurdle: float = -math.inf
    ) -> tuple[Model, float]:
        """Grow and prune ``model`` to ``num_classes`` until that stops helping.

        It gives up if one round leaves the log likelihood below the ``hurdle``.
        """
        best, to_beat = model, -math.inf
        if model.num_classes == num_classes:
            best, to_beat = self.polish(model)
        if to_beat > -math.inf and self.settles(best):
            return best, to_beat
        failures = 0
        for _ in range(MAX_ROUNDS + num_classes // 2):
            grew = best.num_classes < num_classes
            extra = _extra_classes(num_classes) + max(num_classes - best.num_classes, 0)
            grown = self.polish(self.grow(best, extra), least=4)[0]
            trial, value = self.polish(self.prune(grown, num_classes))
            margin = pilot_margin(trial, self.pilot) + self.doubt
            failures = 0 if value > to_beat + margin else failures + 1
            if value > to_beat:
                best, to_beat = trial, value
            allowed = self.patience + (num_classes > 2 and not self.doubt)
            if failures >= allowed or (to_beat < hurdle and not grew):
                break
        return best, to_beat
