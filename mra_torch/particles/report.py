"""Classes as results: a preview as they form, and the averages of all particles at the end."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.basis.base import FAULTS
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.errors import FitError
from mra_torch.core.fourier import fast_length
from mra_torch.data.ranks import Ranks
from mra_torch.likelihood.em import CLASS_PSEUDOCOUNT
from mra_torch.model import Model, Report
from mra_torch.model.fractional import SEARCH_POINTS, FractionalShifts, points_needed
from mra_torch.particles.averaging import Sums, summed
from mra_torch.particles.classification import State, odd
from mra_torch.particles.estimate import estimated
from mra_torch.particles.resolution import resolution
from mra_torch.results.progress import Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Estimate, Request, summarise
from mra_torch.uncertainty.outcome import Outcome

# The averages reach this much beyond a disc that was estimated, in case of faint limbs, but only up
# to this share of the box: the time grows as the fourth power of the width.
WIDER, WIDEST = 1.25, 0.9
MOST_ANGLES = 512
TOO_TIGHT = 1.4  # The first estimate of a diameter is seldom this many times too large.


def preview(monitor: Monitor, request: Request, count: int, stage: str, basis: DiscBasis) -> Report:
    """Begin a stage, and show its classes in the band that steers them."""

    def describe(model: Model) -> Result:
        images = basis.disc(model.device).images(model.signals[: model.num_classes]) * basis.scale
        unknown = torch.full_like(images, math.nan)
        estimate = Estimate(images, unknown, unknown[0, 0, :1], unknown[:, 0], math.nan)
        asked = replace(request, num_classes=None)
        return summarise(Outcome(model), estimate, basis, asked, stage, count, {})

    return monitor.begin(stage, describe)


def _has_signal(sums: Sums, model: Model, basis: DiscBasis, count: int) -> bool:
    """Whether the classes gain more than they could by fitting, and moving, pure noise."""
    value, norm = sums.evidence.tolist()
    noise, size = model.noise, model.dimension
    null = size * (1 + math.log(2 * math.pi * max(norm / count / size, 1e-30)))
    gain = value + count * (null + float((noise.dof * noise.variance.log()).sum())) / 2
    moving = math.log(1 + 6 * math.pi * (basis.spread * basis.size / basis.shape[0]) ** 2)
    return gain > 2 * size * model.num_classes + count * moving + 10


def _notes(state: State, given: bool, resolved: Tensor) -> list[str]:
    basis = state.basis
    length, unit = (basis.pixel_size, "Å") if basis.pixel_size else (1, "pixels")
    corrected, disc = "are not" if basis.rings is None else "are", basis.diameter * length
    notes = [
        f"The averages {corrected} CTF-corrected. The particle was taken to be {disc:.0f} {unit} wide."
    ]
    if basis.spread:
        notes.append(f"Offsets have a deviation of {basis.spread * length:.2g} {unit}.")
    if given and (seen := (state.diameter or 0) * basis.shape[0] * length) > TOO_TIGHT * disc:
        notes.append(
            f"It looks about {seen:.0f} {unit} wide, so the diameter that was given cuts it off."
        )
    if blurred := ", ".join(map(str, resolved.isnan().nonzero()[:, 0].tolist())):
        notes.append(f"No resolution can be told for class {blurred}: junk, or too few particles.")
    return notes


def final_result(
    ranks: Ranks,
    monitor: Monitor,
    request: Request,
    detail: int,
    given: bool,
    state: State,
    model: Model,
) -> Result:
    """``given`` is whether the user gave the diameter."""
    monitor.begin("averages")
    basis, criteria = state.basis, state.criteria
    share = basis.width / basis.size
    share = share if given else max(min(WIDER * share, WIDEST), share)
    full = replace(basis, size=detail, width=min(odd(detail * share + 1), detail))
    on, classes = full.disc(model.device), model.num_classes
    if not model.signals.isfinite().all():
        raise FitError("The classes are not finite. Leave out any images that are far too bright.")
    # Enough angles to turn the highest frequency, and to place a particle that shows its own well.
    precision = model.noise.precision * basis.disc(model.device).gram(basis.rings)[0]
    sharp = max(*points_needed(model.signals, precision, SEARCH_POINTS * 2), model.group.size)
    points = fast_length(max(2 * on.cycles.shape[1], min(sharp, MOST_ANGLES)))
    model = replace(model, group=FractionalShifts(model.d, points))
    sums = ranks.total(summed, basis, full, model)
    count, *faults = (round(x) for x in sums.faults.tolist())
    weights = (sums.counts + CLASS_PSEUDOCOUNT) / (sums.counts + CLASS_PSEUDOCOUNT).sum()
    order = model.by_weight(weights)[:classes]
    estimate = estimated(sums, on, basis.disc(model.device), order, basis.scale, count)
    found, empty = (
        _has_signal(sums, model, basis, count),
        round(float(sums.labelled[classes:].sum())),
    )
    monitor.begin("resolution")
    resolved = weights[order] * math.nan  # Halves of pure noise agree in one ring now and then.
    if found:
        resolved = resolution(ranks, basis, model, full, sums)[order]
    # The model keeps the weights of this pass, so that `assign` gives the labels that were counted.
    model = model.select(model.by_weight(weights))
    outcome = Outcome(model, None, True, found, float(sums.evidence[0]) / count, criteria=criteria)
    aside = dict(zip(FAULTS, faults, strict=True)) | {"empty": empty}
    result = summarise(outcome, estimate, basis, request, "averages", count - empty, aside)
    return replace(
        result,
        weights=(weights[order] / weights[order].sum()).to(result.weights),
        counts=sums.labelled[order].round().long().to(request.device),
        resolution=resolved.to(result.weights),
        notes=(*result.notes, *_notes(state, given, resolved)),
    )
