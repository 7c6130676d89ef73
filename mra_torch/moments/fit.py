"""The moment fit: from the invariants of the data to a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mra_torch.assumptions.noise import ColouredNoise, GivenNoise
from mra_torch.core.devices import generator, normal
from mra_torch.core.tensors import power
from mra_torch.invariants.products import products
from mra_torch.model import NOISE_FLOOR, Model, Noise, Report, Shifts, silent
from mra_torch.model.fractional import FractionalShifts
from mra_torch.moments.levenberg import MAX_STEPS, Descent, descend
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.problem import MomentProblem, indices

NOISE_KNOTS = 8  # coloured noise is piecewise linear in frequency; moments cannot tell more
EQUAL_STEPS = 25  # Tuned: by then each class has found a shape, and its weight may move.
SAME_MINIMUM = 2e-3  # Costs this close are one minimum: ten times what a descent leaves.
# A prior on the logits: where the weights are barely determined, none runs off to zero.
LOGIT_PRECISION = 2.0


@dataclass(frozen=True)
class MomentFit:
    """One way of fitting ``num_classes`` classes to ``data``."""

    data: MeanInvariants
    num_classes: int
    noise: Tensor | None = None  # (C,): the white noise's variance, if it is known
    fractional: bool = False
    coloured: bool = False
    # Invariants with several factors at frequency 0 are the only ones that baselines would change.
    trust_means: bool = False
    prior: bool = True

    @cached_property
    def scale(self) -> Tensor:
        """``(D,)``: the floor keeps a frequency with no power from weighing without bound."""
        data = self.data
        floor = 0.01 * data.half(data.power)[:, 1:].mean(1).clamp_min(NOISE_FLOOR)
        return (data.power.clamp_min(0) + floor.repeat(data.table.d)).sqrt()

    @cached_property
    def problem(self) -> MomentProblem:
        data, entries = self.data, self.data.table
        found = indices(entries, data.values.device)
        one = self.scale.new_ones(1)
        moments = data.centred / products(torch.cat([self.scale, one]), found.factors)
        weights = found.weight * data.count * (self.trust_means | (found.means < 2))
        survival = found.survival if self.fractional else torch.ones_like(found.survival)
        used = data.full(data.null.noise.dof > 0) / self.scale**2
        if self.noise is None or self.coloured:
            known, basis = 0 * used, self._noise_basis() * used[:, None]
        else:
            known, basis = self.noise.repeat(entries.d) * used, used.new_zeros((len(used), 0))
        roots = weights.sqrt()
        return MomentProblem(entries, self.num_classes, moments, roots, survival, known, basis)

    def _noise_basis(self) -> Tensor:
        d, like = self.data.table.d, self.scale
        frequency = torch.arange(d, dtype=like.dtype, device=like.device)
        knots = min(NOISE_KNOTS, max(d // 6, 2)) if self.coloured else 1
        # Spectra vary fastest at low frequencies, so the knots crowd there.
        place = ((frequency.minimum(d - frequency) - 1).clamp_min(0) / max(d // 2 - 1, 1)).sqrt()
        hats = 1 - (place[:, None] * (knots - 1) - torch.arange(knots, device=like.device)).abs()
        channels = torch.eye(self.data.table.channels, dtype=like.dtype, device=like.device)
        return torch.kron(hats.clamp_min(0), channels)

    @cached_property
    def guess(self) -> tuple[Tensor, Tensor]:
        """The signals' power ``(D,)`` after whitening, and noise coordinates that leave that much."""
        problem, data = self.problem, self.data
        total = data.power / self.scale**2
        basis = problem.noise_basis
        # The bispectrum's size, less its sampling error, tells the signal's share of the power.
        third = power(problem.moments[data.table.span(3)]).mean() - 1 / data.count
        share = float(self.num_classes * third.clamp_min(0)) ** (1 / 3)
        near = basis > 0.5 * basis.amax(0) * self.coloured
        ratios = torch.where(near, total[:, None] / basis.sum(1, True), math.inf)
        noise = ratios[data.table.channels :].amin(0).nan_to_num(posinf=0) * (1 - min(share, 1) / 3)
        excess = (total - problem.noise - basis @ noise).clamp_min(0)
        excess[: data.table.channels] = excess[: data.table.channels].minimum(excess.mean())
        return excess + (total > 1e-3) / math.sqrt(data.count + 100), noise

    @cached_property
    def ridge(self) -> Tensor:
        variance = self.guess[0] * self.scale**2
        typical = variance[self.data.table.channels :].mean()
        used = self.data.full(self.data.null.noise.dof > 0)
        signals = torch.where(used, 2 * self.scale**2 / (variance + typical), 1e6)
        signals = signals.repeat(self.num_classes)
        logits = signals.new_full((self.num_classes,), LOGIT_PRECISION)
        ridge = torch.cat([signals, logits, signals.new_zeros(self.problem.sizes[2])])
        return ridge if self.prior else 1e-6 * ridge

    def random_starts(self, count: int, *key: int) -> Tensor:
        excess, noise = self.guess
        shape = (count, self.num_classes, len(excess))
        signals = (normal(shape, generator(*key), excess.device) * excess.sqrt()).flatten(1)
        return torch.cat([signals, signals.new_zeros(shape[:2]), noise.expand(count, -1)], 1)

    def start_at(self, model: Model) -> Tensor:
        """``model`` as one row of unknowns."""
        data, basis = self.data, self.problem.noise_basis
        signals = model.signals.clone()
        signals[:, :, 0] -= data.means
        weights = basis * self.scale[:, None] ** 2
        weights[: data.table.channels] = 0
        noise = data.full(model.noise.variance) @ weights / weights.sum(0).clamp_min(1e-30)
        spectra = data.full(signals) / self.scale
        return self.problem.pack(spectra[None], model.weights[None], noise[None])

    def model(self, unknowns: Tensor) -> Model:
        """The model for one row of unknowns."""
        data, null = self.data, self.data.null
        spectra, weights, variance = (x[0] for x in self.problem.unpack(unknowns[None]))
        signals = data.half(spectra * self.scale).clone()
        variance = data.half(variance * self.scale**2).clone()
        if not self.trust_means:
            variance[:, 0] = null.noise.variance[:, 0] - weights @ power(signals[:, :, 0])
        signals[:, :, 0] += data.means
        kind = ColouredNoise if self.coloured else Noise if self.noise is None else GivenNoise
        group = FractionalShifts(null.d, 2 * null.d) if self.fractional else Shifts(null.d)
        noise = kind(variance.clamp_min(NOISE_FLOOR), null.noise.dof)
        model = Model(signals, weights, group, noise)
        return model if self.trust_means else model.with_means(False)

    def polish(
        self, starts: Tensor, tolerance: float = 1e-4, free: Tensor | None = None
    ) -> Solution:
        return self.best(descend(self.problem, starts, self.ridge, tolerance=tolerance, free=free))

    def best(self, descent: Descent) -> Solution:
        best = descent.costs.nan_to_num(math.inf).argmin()
        cost, converged = float(descent.costs[best]), bool(descent.finished[best])
        return Solution(self, descent.unknowns[best], cost, converged)

    def solve(
        self,
        seed: int,
        rounds: range,
        starts: Iterable[Model] = (),
        report: Report = silent,
        steps: int = MAX_STEPS,
    ) -> Solution:
        """Descend from ``starts`` and from random ones, until the lowest minimum is met twice."""
        problem = self.problem
        batch = max(2, min(4, (1 << 22) // sum(problem.sizes) ** 2))
        scale = 1e-9 * float(problem.root_weights.square().sum())
        found: list[Descent] = []

        def agreed(descent: Descent) -> bool:
            costs = torch.cat([x.costs for x in (*found, descent)]).nan_to_num(math.inf)
            done = torch.cat([x.finished for x in (*found, descent)])
            lowest = costs.min()
            close = done & (costs <= lowest * (1 + SAME_MINIMUM) + scale * 1e-3)
            return bool((close.sum() >= 2) | (close.any() & (lowest < scale * 1e-3)))

        def watch(descent: Descent) -> None:
            if report is not silent:
                solution = min((self.best(x) for x in (*found, descent)), key=lambda x: x.cost)
                report(solution.model, -solution.cost / 2 / self.data.count)

        given = [self.start_at(model) for model in starts]
        for number in rounds:
            unknowns = torch.cat([*given, self.random_starts(batch, seed, 2, number)])
            stops: dict[str, Any] = {
                "tolerance": SAME_MINIMUM / 10,
                "steps": steps,
                "enough": agreed,
            }
            descent = descend(
                problem, unknowns, self.ridge, equal_steps=EQUAL_STEPS, watch=watch, **stops
            )
            done, given = agreed(descent), []
            found.append(descent)
            if done:
                break
        best = min((self.best(x) for x in found), key=lambda solution: solution.cost)
        return replace(best, confirmed=done)


@dataclass(frozen=True)
class Solution:
    """The lowest minimum found for a `MomentFit`."""

    fit: MomentFit
    unknowns: Tensor
    cost: float
    converged: bool
    confirmed: bool = False  # two starts reached it

    @cached_property
    def model(self) -> Model:
        return self.fit.model(self.unknowns)

    @property
    def _left(self) -> float:
        """The degrees of freedom of the residuals."""
        return max(self.fit.problem.dof - sum(self.fit.problem.sizes), 0)

    @property
    def misfit(self) -> float:
        """The nats that it leaves beyond sampling error: about the most that any other fit can gain."""
        return (self.cost - self._left) / 2

    @property
    def explains(self) -> bool:
        """Whether it leaves only sampling error."""
        left, unknowns = self._left, sum(self.fit.problem.sizes)
        return 2 * self.misfit < 0.1 * left + 4 * math.sqrt(2 * left) + unknowns / 2 + 5
