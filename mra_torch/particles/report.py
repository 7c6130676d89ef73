"""Classes as results: a preview as they form, and the averages of all particles at the end."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from mra_torch.assumptions.shifts import FractionalShifts
from mra_torch.basis.base import FAULTS
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.fourier import fast_length
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.images.disc import Disc
from mra_torch.images.geometry import resample
from mra_torch.likelihood.em import CLASS_PSEUDOCOUNT
from mra_torch.model import Model, Report
from mra_torch.particles.averaging import Sums, summed
from mra_torch.particles.classification import odd
from mra_torch.particles.regrouping import heaviest
from mra_torch.particles.resolution import resolution
from mra_torch.particles.wiener import by_ring, rings_of, signal_power
from mra_torch.results.progress import Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Estimate, Request, summarise
from mra_torch.uncertainty.outcome import Errors, Outcome

import os; E=lambda k,v: float(os.environ.get(k,v))

def preview(monitor: Monitor, request: Request, count: int, stage: str, basis: DiscBasis) -> Report:
    """Begin a stage, and show its classes in the band that steers them."""

    def describe(model: Model) -> Result:
        images = basis.disc(model.device).images(model.signals[: model.num_classes]) * basis.scale
        unknown = torch.full_like(images, math.nan)
        estimate = Estimate(images, unknown, unknown[0, 0, :1], unknown[:, 0], math.nan)
        asked = replace(request, num_classes=None)
        return summarise(Outcome(model), estimate, basis, asked, stage, count, {})

    return monitor.begin(stage, describe)


def _estimate(sums: Sums, on: Disc, used: Tensor, scale: float, count: int) -> Estimate:
    """The filtered averages of the ``used`` classes."""
    aligned, mass, dof = sums.aligned.sum(0), sums.mass.sum(0) + 1e-9, on.bessel.dof
    left = (sums.squares - (power(aligned) / mass).sum(0)).maximum(1e-9 * sums.squares)
    noise = (left / max(count - len(mass), 1)).clamp_min(1e-30)
    sharp = (sums.sharpness / (sums.totals[:, None] + 1e-9)).clamp(1e-3, 1)[used, None]
    plain, variance = (aligned / mass)[used], noise / mass[used]
    att = sharp / sharp[..., :1]
    att = att.where(on.cycles > 99 * E("BAND", 0), 1) ** E("ATT", 0)
    plain, variance = plain / att, variance * sharp**E("SH", 0) / att**2
    signal = signal_power(plain, variance, on) * E("BOLD", 1.5)
    gain = signal / (signal + variance)
    images = on.images(plain * gain).double() * scale
    spread = resample(on.padded(on.bessel.variances(variance * gain)), on.box).clamp_min(0)
    stderr = spread.sqrt().double() * (scale * on.size / on.box)
    sigma = ((noise * dof).sum() / dof.sum()).sqrt() * scale
    rings = on.cycles.round().long().flatten()
    powers = (torch.stack([power(plain * gain), variance]) * dof).flatten(2)
    by_cycles = powers.new_zeros((2, len(plain), int(rings.max()) + 1)).index_add_(2, rings, powers)
    error = float(stderr.norm() / images.norm().clamp_min(1e-300))
    snr = by_cycles[0] / by_cycles[1].clamp_min(1e-300)
    return Estimate(images + sums.background / count, stderr, sigma[None], snr, error)


def _has_signal(sums: Sums, model: Model, basis: DiscBasis, count: int) -> bool:
    """Whether the classes gain more than they could by fitting, and moving, pure noise."""
    value, norm = sums.evidence.tolist()
    noise, size = model.noise, model.dimension
    null = size * (1 + math.log(2 * math.pi * max(norm / count / size, 1e-30)))
    gain = value + count * (null + float((noise.dof * noise.variance.log()).sum())) / 2
    moving = math.log(1 + 6 * math.pi * (basis.spread * basis.size / basis.shape[0]) ** 2)
    return gain > 2 * size * model.num_classes + count * moving + 10


def final_result(
    ranks: Ranks,
    monitor: Monitor,
    request: Request,
    detail: int,
    basis: DiscBasis,
    model: Model,
    criteria: dict[int, float],
) -> Result:
    monitor.begin("averages")
    full = replace(basis, size=detail, width=min(odd(E("WIDE",1)*detail * basis.width / basis.size + 1), detail))
    on, classes = full.disc(model.device), model.num_classes
    # Enough angles to turn the highest frequency.
    model = replace(model, group=FractionalShifts(model.d, fast_length(2 * on.cycles.shape[1])))
    sums = ranks.total(summed, basis, full, model)
    count, *faults = (round(x) for x in sums.faults.tolist())
    weights = (sums.counts + CLASS_PSEUDOCOUNT) / (sums.counts + CLASS_PSEUDOCOUNT).sum()
    order = weights[:classes].argsort(descending=True, stable=True)
    estimate = _estimate(sums, on, order, basis.scale, count)
    found, empty = _has_signal(sums, model, basis, count), round(float(sums.counts[classes:].sum()))
    monitor.begin("resolution")
    resolved = resolution(ranks, basis, model, full, sums)[order]
    model = heaviest(replace(model, weights=weights), classes)
    # Its errors are the estimate's.
    errors = Errors(model.signals[:, :0, None], 0 * model.signals.real)
    outcome = Outcome(model, errors, True, found, float(sums.evidence[0]) / count, criteria=criteria)
    aside = dict(zip(FAULTS, faults, strict=True)) | {"empty": empty}
    result = summarise(outcome, estimate, basis, request, "averages", count - empty, aside)
    return replace(result, resolution=resolved.to(result.weights))
