"""From a method's outcome to a `Result` in the data's units, with its verdict in words."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mra_torch.basis.base import Basis
from mra_torch.basis.pixels import PixelBasis
from mra_torch.basis.samples import SampleBasis
from mra_torch.data.team import moved
from mra_torch.errors import FitError
from mra_torch.estimation.model import Model, power
from mra_torch.estimation.outcome import TOO_FEW_ERROR, WANTED_ERROR, Outcome
from mra_torch.request import ONE_PASS
from mra_torch.result import Result


@dataclass(frozen=True)
class Estimate:
    """The classes in use, in the data's shape and units."""

    signals: Tensor
    stderr: Tensor
    sigma: Tensor  # one level per channel
    snr: Tensor
    error: float


@dataclass(frozen=True)
class Description:
    """What is known of a run besides its outcome."""

    method: str
    num_classes: int | None  # as asked for; None for "auto"
    dtype: torch.dtype
    device: torch.device  # where the results go
    sigma: Tensor | None = None  # as given


def in_samples(outcome: Outcome, basis: SampleBasis) -> Estimate:
    model, errors = outcome.model, outcome.errors
    signals = basis.samples(model.signals)
    sigma = ((model.noise * model.degrees).sum(1) / model.degrees.sum(1).clamp_min(1)).sqrt()
    if errors is None:
        unknown = torch.full_like(signals.real, math.nan)
        return Estimate(
            signals, unknown, sigma * basis.scale, model.signals.real[:, 0] * math.nan, math.nan
        )
    # Baselines blur the classes' means, but are no error in their shapes.
    plausible = model.with_means(
        (model.degrees[:, 0] > 0) | (model.noise[:, 0] < 4 * model.noise[:, 1])
    )
    errors = errors.only(plausible.degrees > 0)
    stderr = basis.deviations(errors.by_sample(model.d))
    centred = model.signals.clone()
    centred[:, :, 0] = (
        centred[:, :, 0] - model.weights @ centred[:, :, 0].real
    ) * plausible.degrees[:, 0]
    strength = power(centred) * basis.scale[:, None] ** 2
    size = (strength * plausible.degrees).sum().sqrt().clamp_min(1e-300)
    snr = strength.sum(1) / (errors.by_coefficient * basis.scale[:, None] ** 2).sum(1).clamp_min(
        1e-300
    )
    return Estimate(
        signals, stderr, sigma * basis.scale, snr.clamp_max(1e30), float(stderr.norm() / size)
    )


def decisions(model: Model, basis: Basis, method: str) -> dict[str, str]:
    """In the words of the options that would force them."""
    made = {
        "shifts": "fractional" if model.fractional else "whole",
        "noise": "coloured" if model.coloured else "white",
        "shift_distribution": "uniform" if model.shift_prior is None else "learned",
        "row_noise": "equal" if model.tail == math.inf else "varying",
        "baseline": "none" if model.degrees[:, 0].any() else "per_row",
    }
    if isinstance(basis, PixelBasis):
        del made["shifts"], made["baseline"]
        made["centring"] = "never" if basis.finder is None else "always"
    return {name: made[name] for name in ("shifts", "noise")} if method in ONE_PASS else made


def _notes(outcome: Outcome, verdict: str, needed: int | None, spare: tuple[int, ...]) -> list[str]:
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
    if spare:
        which = (
            f"Class {spare[0]} is"
            if len(spare) == 1
            else f"Classes {', '.join(map(str, spare))} are"
        )
        notes.append(f"{which} spare: {spare[0]} explain the data as well as {spare[-1] + 1}.")
    if not outcome.converged:
        notes.append(
            "The fit stopped before it converged. Raise max_passes, or start a run from this result."
        )
    return notes


def summarise(
    outcome: Outcome,
    estimate: Estimate,
    basis: Basis,
    run: Description,
    stage: str,
    count: int,
    set_aside: dict[str, int],
) -> Result:
    """An outcome without errors gives an unfinished result."""
    model, finished, error = outcome.model, outcome.errors is not None, estimate.error
    weights = model.weights[: model.num_classes] / model.weights[: model.num_classes].sum()
    values = [estimate.signals, weights, estimate.sigma, estimate.stderr]
    if finished and not all(x.isfinite().all() for x in values):
        raise FitError(
            f"The {stage} stage gave a result that is not finite. Try another seed or method."
        )
    too_few = error > TOO_FEW_ERROR or outcome.undetermined
    verdict = (
        "no_signal" if not outcome.found_signal else "too_few_observations" if too_few else "ok"
    )
    needed = None
    if verdict == "too_few_observations" and not outcome.undetermined:
        needed = int(
            float(f"{count * max(outcome.more_rows or 0, (error / WANTED_ERROR) ** 2):.2g}")
        )
    spare = tuple(range(model.num_classes, run.num_classes or 0))

    def padded(values: Tensor, fill: Any = 0) -> Tensor:
        extra = (torch.zeros_like(values[:1]) + fill).expand(len(spare), *values.shape[1:])
        dtype = run.dtype if values.is_complex() else run.dtype.to_real()
        return torch.cat([values, extra]).to(dtype)

    sigma = estimate.sigma if run.sigma is None else run.sigma
    notes = _notes(outcome, verdict, needed, spare) if finished else []
    if finished and run.sigma is not None and not model.known_noise:
        sigma = estimate.sigma
        notes.append("The noise is not white of the given σ in every row, so it was estimated.")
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
        decisions=decisions(model, basis, run.method),
        set_aside=set_aside,
        criteria=outcome.criteria,
        notes=tuple(notes),
        count=count,
        log_likelihood=outcome.log_likelihood,
        method=run.method,
        stage=stage,
        finished=finished,
        model=model,
        basis=basis,
    )
    return moved(result, run.device)
