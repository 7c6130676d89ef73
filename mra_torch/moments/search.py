"""Which moment fit suits the data: whole or fractional shifts, white or coloured noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.assumptions.noise import price
from mra_torch.assumptions.options import Settings
from mra_torch.assumptions.shifts import FRACTIONAL_NATS
from mra_torch.core.tensors import power
from mra_torch.invariants.tables import Table
from mra_torch.model import Model, Report, silent
from mra_torch.moments.fit import NOISE_KNOTS, SAME_MINIMUM, MomentFit, Solution
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.problem import MomentProblem

# Batches of starts: for each way of fitting, and for the best way if no two starts have agreed.
# Near the most classes that moments identify, one start in ten succeeds.
FIRST_ROUNDS, ALL_ROUNDS = range(1, 3), range(3, 13)
ROUGH_STEPS = 30  # Tuned: enough to show whether rows can be aligned.


def identifiable_classes(table: Table) -> int:
    """The most classes with fewer unknowns than the table has real equations."""
    equations = int((2 - table.is_real)[(table.index < table.channels).sum(1) < 2].sum()) - 1
    return max(1, equations // (table.size + 1))


def _stand_out(problem: MomentProblem, chosen: Tensor) -> bool:
    """Whether the ``chosen`` invariants are more than their sampling error."""
    chosen = chosen & (problem.root_weights > 0)
    excess = float((power(problem.moments) * problem.root_weights**2)[chosen].sum())
    dof = 2 * int(chosen.sum())
    return excess > dof + SIGNIFICANT * math.sqrt(2 * dof) + 10


def wraps_around(fit: MomentFit) -> bool:
    """Whether the data have the invariants that only whole shifts keep."""
    return _stand_out(fit.problem, fit.problem.indices.survival == 0)


def shows_phases(data: MeanInvariants) -> bool:
    """Whether the data have invariants of order 3 or more, without which a fit finds only noise."""
    problem = MomentFit(data, 1).problem
    higher = torch.as_tensor(data.table.orders > 2, device=problem.moments.device)
    return _stand_out(problem, higher & (problem.indices.means == 0))


def fit_moments(
    data: MeanInvariants,
    num_classes: int,
    settings: Settings,
    starts: Sequence[Model] = (),
    report: Report = silent,
    will_do: Callable[[Model], bool] = lambda model: False,
) -> Solution:
    """The best of the fits that the options allow, unless a first, rough one ``will_do``."""
    options, seed = settings.options, settings.seed
    fit = MomentFit(
        data,
        num_classes,
        settings.variance,
        fractional=options.shifts == "fractional",
        coloured=options.noise == "coloured",
        trust_means=options.baseline == "none",
        prior=options.prior != "none",
    )

    def challenged(best: Solution, nats: float, **changes: bool) -> Solution:
        other = replace(best.fit, **changes).solve(seed, FIRST_ROUNDS, [best.model])  # type: ignore[arg-type]
        # Costs fall with the noise, and so must the margin.
        margin = 2 * nats * min(1.0, best.cost / best.fit.problem.dof)
        return other if other.cost < best.cost - margin else best

    best = fit.solve(seed, range(1), starts, report, ROUGH_STEPS)
    if will_do(best.model):
        return best
    if not best.confirmed:
        best = fit.solve(seed, FIRST_ROUNDS, [best.model], report)
    if options.shifts == "auto" and not (best.explains and wraps_around(fit)):
        best = challenged(best, FRACTIONAL_NATS, fractional=True)
    if options.noise == "auto" and not best.explains:
        best = challenged(best, price(NOISE_KNOTS * data.table.channels), coloured=True)
    return confirmed(best, seed, report)


def loosest_fit(data: MeanInvariants, num_classes: int, seed: int, report: Report) -> Solution:
    """A quick fit under the loosest assumptions, so that what it leaves is for want of classes."""
    fit = MomentFit(data, num_classes, coloured=True)
    fit = fit if wraps_around(fit) else replace(fit, fractional=True)
    return fit.solve(seed, range(1), report=report, steps=ROUGH_STEPS)


def confirmed(solution: Solution, seed: int, report: Report = silent) -> Solution:
    """Try many more starts, unless two have already agreed."""
    if solution.confirmed:
        return solution
    # The minimum in hand must not count as its own confirmation, so it is not among the starts.
    other = solution.fit.solve(seed, ALL_ROUNDS, report=report)
    return other if other.cost < solution.cost * (1 + SAME_MINIMUM) else solution
