"""The methods that need only the invariants: ``jennrich``, ``cp`` and ``moments``."""

from dataclasses import replace

from torch.fft import irfft, rfft

from mra_torch.assumptions.noise import GivenNoise
from mra_torch.assumptions.options import Settings
from mra_torch.core.limits import MAX_MOMENT_UNKNOWNS
from mra_torch.core.shifts import phases
from mra_torch.core.tensors import power
from mra_torch.metrics.signals import match
from mra_torch.moments.fit import MomentFit, Solution
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.search import fit_moments, identifiable_classes
from mra_torch.selection.count import Trial, bic, count_classes
from mra_torch.starts.moments import by_moment_fit, decompositions
from mra_torch.uncertainty.moments import conclude_moments
from mra_torch.uncertainty.outcome import TOO_FEW_ERROR, Errors, Outcome, relative_error


def by_moments(data: MeanInvariants, num_classes: int | None, settings: Settings) -> Outcome:
    """Fit ``num_classes``, or with ``None`` the number that the BIC prefers."""

    def scored(count: int, previous: Solution | None) -> Trial[Solution]:
        solution = by_moment_fit(data, count, settings)
        return Trial(solution, bic(-solution.cost / 2, len(solution.unknowns), max(data.count, 3)))

    if num_classes is None:
        table = data.up_to(settings.options.order).table
        most = min(identifiable_classes(table), MAX_MOMENT_UNKNOWNS // table.size)
        counts = range(1, min(settings.options.max_classes, most) + 1)
        solution, criteria = count_classes(scored, counts)
    else:
        solution, criteria = by_moment_fit(data, num_classes, settings), {}
    polished = solution.fit.polish(solution.unknowns[None], 1e-9)
    return replace(conclude_moments(polished, settings.seed), criteria=criteria)


def by_decomposition(data: MeanInvariants, classes: int, settings: Settings, cp: bool) -> Outcome:
    """Jennrich's answer, or CP's. The moment fit supplies σ and the error bars."""
    lower, given, d = data.up_to(3), settings.variance, data.table.d
    lower = lower if 1.5 * classes <= identifiable_classes(lower.table) + 0.5 else data
    noise = settings.options.noise.replace("auto", "white")
    if given is None or noise == "coloured":
        options = settings.options.forcing(shifts="whole", noise=noise)
        references = [fit_moments(lower, classes, Settings(options, settings.seed))]
        fit, like = references[0].fit, references[0].model
    else:
        fit, references, dof = MomentFit(lower, classes, given), [], data.null.noise.dof
        like = replace(data.null, noise=GivenNoise(given[:, None].expand_as(dof), dof))
    found = decompositions(fit, data, like, settings)
    solution = list(found)[-1] if cp else next(found)
    reference = min([*references, fit.polish(solution.unknowns[None])], key=lambda x: x.cost)
    outcome = conclude_moments(reference, settings.seed)
    assert outcome.errors is not None
    # The moment fit is the more accurate, so the distance to it is nearly all extra error.
    ours, theirs = (irfft(x.model.signals, n=d, norm="ortho") for x in (solution, reference))
    paired = match(theirs, ours)
    distance = power(rfft(paired.aligned - ours, norm="ortho"))
    modes = outcome.errors.modes[paired.order] * phases(paired.shifts, d)[:, None, None]
    errors = Errors(modes, distance.mean(2, True).expand_as(distance))
    # A decomposition has found the signals if the moment fit has little to add to it.
    near = relative_error(solution.model.with_means(False), distance) < TOO_FEW_ERROR
    return replace(outcome, model=solution.model, errors=errors, converged=near)
