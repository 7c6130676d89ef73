"""The classes that were asked for: finding close or rare ones, and dropping those that are spare."""

from dataclasses import replace

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.assumptions.together import relaxed
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains, split
from mra_torch.model import Model
from mra_torch.selection.count import best_count
from mra_torch.selection.neighbours import separations
from mra_torch.selection.solver import Solver
from mra_torch.starts.pilots import pilot_size
from mra_torch.starts.search import starved
from mra_torch.uncertainty.outcome import WANTED_ERROR, Outcome, relative_error

# Two classes may be one if their squared distance is under this multiple of their variance.
SUSPECT = 30.0  # Tuned: it only prompts a refit without one of them.
THOROUGH = 3  # Tuned: the factor on the rows and the patience of a search for a rare class.


def _suspect(fit: Fit) -> tuple[int, int] | None:
    """The class that is least surely distinct from another, and that other."""
    model, count = fit.model, fit.model.num_classes
    if count > 1 and starved(model, fit.count).any():  # It may have drifted anywhere.
        return int(model.weights[:count].argmin()), int(model.weights.argmax())
    ratios = separations(fit)
    first, second = divmod(int(ratios.argmin()), len(model))
    # Halving a class along its rows' loudest noise parts long rows by much less.
    rows = fit.count * float(model.weights[first] + model.weights[second])
    if not float(ratios.min()) < min(SUSPECT, 4 * (1 + (rows / model.dimension) ** 0.5) ** 2):
        return None
    lighter = second < count and bool(model.weights[second] < model.weights[first])
    return (second, first) if lighter else (first, second)


def _without(model: Model, spare: int, heir: int) -> Model:
    weights = model.weights.clone()
    weights[heir] += weights[spare]
    return replace(model, weights=weights).select([k for k in range(len(model)) if k != spare])


def with_close_classes(solver: Solver, fit: Fit) -> Fit:
    """Use an idle class to split another, whose two signals a pilot had too few rows to tell apart."""
    if (pair := _suspect(fit)) is None:
        return fit
    if (start := split(_without(fit.estimate, *pair), solver.rows.sample)) is None:
        return fit
    rival = solver.fit(start.num_classes, start, hurdle=solver.log_likelihood(fit))
    return max(fit, rival, key=solver.log_likelihood)


def with_rare_classes(solver: Solver, fit: Fit) -> Fit:
    """Search again if a class seems idle, since it may be so only because a rare one was missed."""
    if _suspect(fit) is None or float(fit.model.row_snr.median()) < ALIGNABLE_SNR:
        return fit
    if fit.count <= pilot_size(fit.model, len(fit.model)):  # The search has seen every row.
        return fit
    start = solver.starts.searches.grown(fit.model.num_classes, [fit.estimate], THOROUGH)[0]
    start = solver.starts.searches.challenged(start)
    return max(fit, solver.refine(solver.assumptions.screened(start)), key=solver.log_likelihood)


def without_spares(solver: Solver, fit: Fit) -> Fit:
    """Drop classes that only fit the noise, provided that the rest are then well determined."""
    if _suspect(fit) is None or not explains(fit.model, solver.rows.sample[:TEST_ROWS]):
        return fit  # Where classes leave a pattern, more of them would do better, not fewer.
    best = fit
    while fit.model.num_classes > 1 and (pair := _suspect(fit)) is not None:
        model = fit.estimate
        smaller = solver.refine(_without(model, *pair))
        loss = solver.log_likelihood(fit) - solver.log_likelihood(smaller)
        # A spare class gains about a nat for each of its parameters, and hides no other flaw.
        chance = 1.3 * fit.effective_parameters / fit.model.num_classes + 7
        if loss > chance or not relaxed(smaller.model) <= relaxed(model):
            break
        fit = smaller
        if relative_error(fit.model, fit.variance) < WANTED_ERROR:
            best = fit
    return best


def _with_unseen_split(outcome: Outcome, fit: Fit) -> Outcome:
    """A class that was called spare may yet be real, and too close to another to be seen.

    Two classes whose distance from their mean is s deviations gain ``n s⁴ / 4`` nats. A third of the
    largest s that stays unseen counts as error, which keeps the verdict's promise.
    """
    assert outcome.errors is not None
    model = outcome.model
    squares = (4 * fit.effective_parameters / len(model) / (fit.count * model.weights)).sqrt()
    variance = (
        (squares / 9 / model.dimension)[:, None, None]
        * model.noise.variance
        * model.noise.dof.sign()
    )
    return replace(outcome, errors=outcome.errors.widened(variance))


def _given(solver: Solver, num_classes: int) -> Outcome:
    """The fit of ``num_classes``, of which any that only fit the noise are dropped."""
    fit = solver.fit(num_classes)
    if solver.method == "likelihood" and _suspect(fit) is not None:
        fit = with_rare_classes(solver, with_close_classes(solver, fit))
        fit = (
            without_spares(solver, fit) if solver.settings.options.spare_classes == "auto" else fit
        )
    outcome = solver.conclude(fit)
    return _with_unseen_split(outcome, fit) if fit.model.num_classes < num_classes else outcome


def by_likelihood(solver: Solver, num_classes: int | None) -> Outcome:
    """Fit ``num_classes``, or with ``None`` the number that the BIC prefers."""
    if num_classes is not None:
        return _given(solver, num_classes)
    fit, criteria = best_count(solver)
    return replace(solver.conclude(fit), criteria=criteria)
