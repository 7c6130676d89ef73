"""Levenberg–Marquardt on a batch of starts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mra_torch.data.pulse import PULSE
from mra_torch.moments.problem import MomentProblem

MAX_STEPS = 150  # Tuned: starts that end well take a few dozen.
HOPELESS = 2 * MAX_STEPS  # A start that needs more steps to catch the best is given up.
CHECK_EVERY = 2  # steps between looks at the costs, each of which waits for the device


@dataclass(frozen=True)
class Descent:
    """Starts that have been run to a minimum."""

    unknowns: Tensor  # (B, P)
    costs: Tensor  # (B,), the ridge included
    finished: Tensor  # (B,)


def descend(
    problem: MomentProblem,
    unknowns: Tensor,
    ridge: Tensor,
    *,
    tolerance: float,
    free: Tensor | None = None,
    equal_steps: int = 0,
    steps: int = MAX_STEPS,
    enough: Callable[[Descent], bool] = lambda descent: False,
    watch: Callable[[Descent], None] = lambda descent: None,
) -> Descent:
    """Minimise ``cost + Σ ridge · unknowns²``, until steps gain under ``tolerance`` of the cost.

    The ridge fades with the cost, so exact moments are fitted exactly. Only ``free`` unknowns move.
    For the first ``equal_steps`` the weights stay equal, or a class that starts badly would vanish.
    """
    mask = torch.ones_like(ridge) if free is None else free.to(ridge.dtype)
    early = mask.clone()
    early.split(problem.sizes)[1].zero_()
    costs = problem.cost(unknowns)
    damping, finished = torch.full_like(costs, 0.3), torch.zeros_like(costs, dtype=torch.bool)
    holding = torch.full_like(finished, equal_steps > 0 and problem.num_classes > 1)
    # Below this the residuals are rounding errors.
    floor = torch.finfo(ridge.dtype).eps ** 2 * 100 * float(problem.root_weights.square().sum())
    for step in range(steps):
        PULSE.beat()
        matrix, gradient = problem.normal_equations(unknowns)
        strength = ridge * (costs / problem.dof).clamp_max(1)[:, None]
        gradient = torch.addcmul(gradient[..., 0], strength, unknowns)
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        typical = diagonal[:, : problem.sizes[0]].mean(1, True)
        extra = strength + damping[:, None] * (0.1 * diagonal + 0.9 * diagonal.minimum(typical))
        extra += 1e-13 * typical + damping[:, None] * 1e-3 * typical + 1e-30
        if free is not None or step < equal_steps:
            moving = torch.where(holding[:, None], early, mask)
            matrix *= moving[:, None] * moving[..., None]
            gradient *= moving
        diagonal += extra
        factor, failed = torch.linalg.cholesky_ex(matrix)
        change = torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        trial = unknowns - change
        trial_costs = problem.cost(trial)
        before = costs + (strength * unknowns.square()).sum(1)
        gain = before - trial_costs - (strength * trial.square()).sum(1)
        better = (gain > 0) & (failed == 0)
        unknowns = torch.where(better[:, None], trial, unknowns)
        costs = torch.where(better, trial_costs, costs)
        promised = (gradient * change).sum(1)
        needed = (tolerance * before + floor).maximum((before - before.min()) / HOPELESS)
        slow = (promised < needed) & (failed == 0) & (damping < 1)
        finished |= (slow | (damping > 1e4)) & ~holding
        holding &= (step + 1 < equal_steps) & ~(better & (gain < 0.01 * before))
        damping *= torch.where(better, torch.where(gain > promised / 2, 0.25, 0.8), 4)
        if step % CHECK_EVERY == CHECK_EVERY - 1:
            descent = Descent(unknowns, before - gain.where(better, 0), finished)
            watch(descent)
            if bool(finished.all()) or enough(descent):
                break
    return descent
