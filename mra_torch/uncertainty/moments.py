"""Error bars and the verdict for the moment methods, which never see a row twice."""

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.devices import generator, normal
from mra_torch.core.tensors import power
from mra_torch.invariants.corrections import debias
from mra_torch.invariants.products import products, unfold
from mra_torch.likelihood.information import draw
from mra_torch.model import Noise
from mra_torch.moments.fit import Solution
from mra_torch.uncertainty.outcome import Errors, Outcome, has_signal, near_the_floor

# Rows drawn for the error bars: they give each to 7% at the fewest, within 32 MB of invariants.
FEWEST_DRAWS, MOST_DRAWS, DRAWN_VALUES = 96, 1024, 1 << 21


def _as_modes(solution: Solution, changes: Tensor) -> Tensor:
    """Changes of the unknowns ``(M, P)`` as changes of the signals ``(K, M, C, F)``."""
    fit = solution.fit
    return fit.data.half(fit.problem.unpack(changes)[0] * fit.scale).transpose(0, 1)


def _pinned(solution: Solution, unknowns: Tensor, matrix: Tensor) -> Tensor:
    """``matrix`` made stiff against sliding a signal, and against adding to all the logits."""
    fit, problem = solution.fit, solution.fit.problem
    slides = fit.data.full(fit.model(unknowns).derivative) / fit.scale
    held = torch.block_diag(*(slides.real + slides.imag), matrix.new_ones(problem.num_classes))
    held = torch.nn.functional.pad(torch.nn.functional.normalize(held), (0, problem.sizes[2]))
    return matrix + held.T @ held * matrix.diagonal()[: problem.sizes[0]].median()


def sampling_modes(solution: Solution, seed: int) -> Tensor:
    """How the fit moves with each of some rows drawn from it."""
    fit, problem = solution.fit, solution.fit.problem
    count = min(max(DRAWN_VALUES // len(problem.moments), FEWEST_DRAWS), MOST_DRAWS)
    model = solution.model.regridded()
    drawn = [(batch.coefficients, weights) for batch, weights in draw(model, count, seed)]
    rows, weights = map(torch.cat, zip(*drawn, strict=True))
    rows = rows.to(torch.complex128)
    rows[:, :, 0] -= fit.data.means
    spectrum = unfold(rows / fit.data.half(fit.scale), model.d).complex()
    noise = problem.unpack(solution.unknowns[None])[2].T
    values = debias(products(spectrum, problem.indices.factors), problem.table, noise)
    weights = weights.double() / weights.sum()
    values = (values - (values * weights).sum(1, True)) * (weights / fit.data.count).sqrt()
    matrix, scores = problem.normal_equations(solution.unknowns[None], values[:, None])
    ridge = fit.ridge * min(1.0, solution.cost / problem.dof)
    matrix = _pinned(solution, solution.unknowns, matrix[0])
    inverse = torch.linalg.inv(matrix + torch.diag(ridge + 1e-12 * matrix.diagonal().mean()))
    # What the prior decides is as uncertain as the prior.
    random = normal(scores.shape[1:], generator(seed, 9), ridge.device) / count**0.5
    return _as_modes(solution, (inverse @ (scores[0] + random * ridge[:, None].sqrt())).T)


def blind_modes(solution: Solution) -> Tensor | None:
    """Changes of the signals that no invariant sees, once the empty frequencies are left empty.

    Each is scaled to turn some phase by a radian.
    """
    fit, problem, data = solution.fit, solution.fit.problem, solution.fit.data
    noise = data.full(solution.model.noise.variance)
    excess, error = data.power - noise, SIGNIFICANT * (data.power * noise / data.count).sqrt()
    varies = torch.arange(len(excess), device=excess.device) >= data.table.channels
    present = varies & (excess > error.maximum(1e-6 * excess[varies].max()))
    absent = varies & ~present
    if not (present.any() and absent.any() and error[absent].max() < excess[present].median() / 10):
        return None
    kept = torch.cat([(~absent).repeat(fit.num_classes), absent.new_ones(fit.num_classes)])
    unknowns = solution.unknowns.clone()
    unknowns[: len(kept)] *= kept
    matrix = _pinned(solution, unknowns, problem.normal_equations(unknowns[None])[0][0])
    chosen = torch.cat([present.repeat(fit.num_classes), kept[-fit.num_classes :]]).nonzero()[:, 0]
    matrix = matrix[chosen][:, chosen]
    scale = matrix.diagonal().clamp_min(1e-300).rsqrt()
    values, vectors = torch.linalg.eigh(matrix * scale * scale[:, None])
    null = (vectors * scale[:, None])[:, values < 1e-9].T
    if not len(null):
        return None
    changes = null.new_zeros((len(null), len(unknowns))).index_copy(1, chosen, null)
    modes = _as_modes(solution, changes)
    turns = modes.abs() / solution.model.signals.abs()[:, None].clamp_min(1e-300)
    return modes / turns.amax((0, 2, 3), True).clamp_min(1e-300)


def cost_of_noise(solution: Solution) -> float:
    """The cost of explaining the invariants by noise of the same kind, and no signal."""
    fit, problem = solution.fit, solution.fit.problem
    noise = fit.data.null.noise
    noise = noise if fit.coloured else Noise.like(noise.with_means(False))
    left = debias(problem.moments, problem.table, fit.data.full(noise.variance) / fit.scale**2)
    return float((power(left) * problem.root_weights**2).sum())


def conclude_moments(solution: Solution, seed: int) -> Outcome:
    model, problem = solution.model, solution.fit.problem
    modes = sampling_modes(solution, seed)
    # A misfit beyond sampling error means that the model is off by as much.
    modes = modes * (1 if solution.explains else max(solution.cost / problem.dof, 1) ** 0.5)
    blind = blind_modes(solution)
    data, errors = solution.fit.data, Errors(modes, torch.zeros_like(model.signals.real))
    if blind is None:
        model, errors = near_the_floor(model, errors, data.count, solution.fit.prior)
    else:
        errors = errors.with_modes(blind)
    gain = (cost_of_noise(solution) - solution.cost) / 2
    exact = solution.cost < 1e-6 * gain
    found = exact or has_signal(model, gain, data.null.noise.variance, data.count)
    errors = errors.without_sliding(model.with_means(True))
    return Outcome(model, errors, solution.converged, found, undetermined=blind is not None)
