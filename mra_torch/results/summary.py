"""From a method's outcome to a `Result` in the data's units, with its verdict in words."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mra_torch.assumptions.noise import GivenNoise
from mra_torch.assumptions.together import decisions
from mra_torch.basis.base import Basis
from mra_torch.basis.samples import SampleBasis
from mra_torch.core.errors import FitError
from mra_torch.core.tensors import moved, power
from mra_torch.model import Model
from mra_torch.results.result import Result
from mra_torch.uncertainty.misfit import POOR, Misfit
from mra_torch.uncertainty.outcome import HOPELESS, TOO_FEW_ERROR, WANTED_ERROR, Outcome


@dataclass(frozen=True)
class Estimate:
    """The classes in use, in the data's shape and units."""

    signals: Tensor
    stderr: Tensor
    sigma: Tensor  # one level per channel
    snr: Tensor
    error: float


@dataclass(frozen=True)
class Request:
    """What was asked for."""

    method: str
    num_classes: int | None  # as asked for; None for "auto"
    dtype: torch.dtype
    device: torch.device  # where the results go
    decided: Container[str]  # the options that this method decides
    sigma: Tensor | None = None  # as given


def in_samples(outcome: Outcome, basis: SampleBasis) -> Estimate:
    model, errors = outcome.model.in_rows(), outcome.errors and outcome.errors.shown(outcome.model)
    variance = model.noise.variance
    signals, dof = basis.samples(model.signals), model.noise.dof
    sigma = ((variance * dof).sum(1) / dof.sum(1).clamp_min(1)).sqrt() * basis.scale
    if errors is None:
        unknown = model.signals.real[:, 0] * math.nan
        return Estimate(signals, signals.real * math.nan, sigma, unknown, math.nan)
    # Baselines blur the classes' means, but are no error in their shapes.
    dof = model.noise.with_means((dof[:, 0] > 0) | (variance[:, 0] < 4 * variance[:, 1])).dof
    errors, centred, largest = errors.only(dof > 0), model.signals.clone(), basis.scale.max()
    units = (basis.scale[:, None] / largest) ** 2  # The rows' own may overflow when squared.
    centred[:, :, 0] = (centred[:, :, 0] - model.weights @ centred[:, :, 0].real) * dof[:, 0]
    stderr, strength = basis.deviations(errors.by_sample(model.d)), power(centred) * units
    snr = strength.sum(1) / (errors.by_coefficient * units).sum(1).clamp_min(1e-300)
    error = (stderr / largest).norm() / (strength * dof).sum().sqrt().clamp_min(1e-300)
    return Estimate(signals, stderr, sigma, snr.clamp_max(1e30), min(float(error), HOPELESS))


def _misfit_notes(misfit: Misfit, model: Model, method: str) -> list[str]:
    """What was seen that is large enough to mention, and what to try."""
    advice = ["more classes (num_classes=auto)"]
    if method != "likelihood":
        advice.insert(0, "method=likelihood")
    elif model.shift_distribution.kind == "learned" and model.row_length == model.d:
        advice.append("edges=open if the rows are cut from a recording")
    return misfit.notes(", or ".join(advice))


def _notes(
    outcome: Outcome, verdict: str, needed: int | None, spare: tuple[int, ...], method: str
) -> list[str]:
    notes = []
    if verdict == "no_signal":
        notes.append("Noise alone explains the data as well as these signals do; do not use them.")
    elif outcome.undetermined:
        notes.append(
            "The invariants do not determine these signals, however many rows there are: too many "
            "frequencies are empty. Use method=likelihood, or method=moments with a higher order."
        )
    elif needed is not None:
        notes.append(
            f"The data are too few for this noise level. About {needed:,} observations would "
            f"bring the error to {WANTED_ERROR:.0%}."
        )
    if outcome.misfit is not None and verdict != "no_signal":
        notes += _misfit_notes(outcome.misfit, outcome.model, method)
    if spare:
        listed = ", ".join(map(str, spare))
        which = f"Class {listed} is" if len(spare) == 1 else f"Classes {listed} are"
        notes.append(f"{which} spare: {spare[0]} explain the data as well as {spare[-1] + 1}.")
    if not outcome.converged:
        advice = "Raise max_passes, or start a run from this result."
        advice = "Use method=likelihood." if outcome.log_likelihood is None else advice
        notes.append(f"The fit did not converge. {advice}")
    return notes


def summarise(
    outcome: Outcome,
    estimate: Estimate,
    basis: Basis,
    run: Request,
    stage: str,
    count: int,
    set_aside: dict[str, int],
    gaps: bool = False,
) -> Result:
    """An estimate without an error gives an unfinished result."""
    model, finished, error = outcome.model, not math.isnan(estimate.error), estimate.error
    weights = model.weights[: model.num_classes] / model.weights[: model.num_classes].sum()
    values = [estimate.signals, weights, estimate.sigma, estimate.stderr]
    if (finished or outcome.errors is not None) and not all(x.isfinite().all() for x in values):
        raise FitError(
            f"The {stage} stage gave a result that is not finite. Try another seed or method."
        )
    too_few = error > TOO_FEW_ERROR or outcome.undetermined
    poor = outcome.misfit is not None and outcome.misfit.size > POOR and not outcome.undetermined
    verdict = "too_few_observations" if too_few else "ok" if outcome.converged else "poor_fit"
    verdict = "poor_fit" if poor else verdict
    verdict, needed = verdict if outcome.found_signal else "no_signal", None
    if verdict == "too_few_observations" and not outcome.undetermined:
        factor = max(outcome.more_rows or 0, (error / WANTED_ERROR) ** 2)
        needed = int(float(f"{count * factor:.2g}"))
    spare = tuple(range(model.num_classes, run.num_classes or 0))

    def padded(values: Tensor, fill: Any = 0) -> Tensor:
        extra = (torch.zeros_like(values[:1]) + fill).expand(len(spare), *values.shape[1:])
        dtype = run.dtype if values.is_complex() else run.dtype.to_real()
        return torch.cat([values, extra]).to(dtype)

    sigma = estimate.sigma if run.sigma is None else run.sigma
    notes = _notes(outcome, verdict, needed, spare, run.method) if finished else []
    if finished and run.sigma is not None and not isinstance(model.noise, GivenNoise):
        sigma = estimate.sigma
        notes.append("The noise is not white of the given σ in every row, so it was estimated.")
    if finished and model.is_rotated and gaps:
        notes.append(
            "The channels share their noise, so a gap in one costs that sample in all. A row that "
            "lacks a whole channel adds nothing, and gets no label."
        )
    result = Result(
        signals=padded(estimate.signals, basis.flat(estimate.signals)),
        weights=padded(weights),
        sigma=float(sigma[0]) if len(sigma) == 1 else sigma.to(run.dtype.to_real()),
        stderr=padded(estimate.stderr),
        converged=outcome.converged,
        verdict=verdict,
        predicted_error=error,
        rows_needed=needed,
        undetermined=outcome.undetermined,
        snr=padded(estimate.snr),
        spare=spare,
        decisions={k: v for k, v in decisions(model).items() if k in run.decided} | basis.decisions,
        set_aside=set_aside,
        criteria=outcome.criteria,
        notes=tuple(notes),
        count=count,
        log_likelihood=outcome.log_likelihood,
        method=run.method,
        stage=stage,
        finished=finished,
        misfit=None if outcome.misfit is None else outcome.misfit.size,
        residual_variance=None if outcome.misfit is None else outcome.misfit.by_sample,
        model=model,
        basis=basis,
    )
    return moved(result, run.device)
