"""Classes as results: a preview as they form, and the averages of all images at the end."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.basis.base import FAULTS
from mra_torch.basis.pixels import PixelBasis
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.images.bessel import fourier_bessel
from mra_torch.images.geometry import resample
from mra_torch.model import Model, Report
from mra_torch.particles.averaging import Averages, detail_statistics, wiener_gain
from mra_torch.results.progress import Monitor
from mra_torch.results.result import Result
from mra_torch.results.summary import Estimate, Request, summarise
from mra_torch.uncertainty.outcome import Outcome


def preview(
    monitor: Monitor,
    request: Request,
    count: int,
    pixels: PixelBasis,
    as_images: Callable[[Tensor], Tensor],
    stage: str,
) -> Report:
    """Begin a stage, and show its classes with only the components that tell them apart."""

    def describe(model: Model) -> Result:
        outcome = Outcome(model).in_canonical_form()
        images = as_images(outcome.model.signals[: model.num_classes])
        images = resample(images, pixels.shape[0]) * pixels.scale
        unknown = torch.full_like(images, math.nan)
        estimate = Estimate(images, unknown, unknown[0, 0, :1], unknown[:, 0], math.nan)
        return summarise(outcome, estimate, pixels, request, stage, count, {})

    return monitor.begin(stage, describe)


def final_result(
    ranks: Ranks,
    monitor: Monitor,
    request: Request,
    detail: int,
    outcome: Outcome,
    pixels: PixelBasis,
) -> Result:
    monitor.begin("averages")
    outcome = outcome.in_canonical_form()
    model, used, box = outcome.model, slice(outcome.model.num_classes), pixels.shape[0]
    stats, counts, background = ranks.total(detail_statistics, pixels, model, detail)
    basis, averages = fourier_bessel(detail, model.device), Averages.of(stats)
    plain, variance = averages.coefficients[used], averages.variance[used]
    gain = wiener_gain(plain, variance, stats.curvature[used], basis)
    scale = pixels.scale
    images = resample(basis.images(plain * gain), box).double() * scale
    stderr = resample(basis.variances(variance * gain), box).clamp_min(0).sqrt().double() * scale
    sigma = ((averages.noise * basis.dof).sum() / basis.dof.sum()).sqrt() * scale * box / detail
    rings = (basis.zeros / math.pi).round().long().flatten()  # in cycles per box
    powers = (torch.stack([power(plain * gain), variance]) * basis.dof).flatten(2)
    signal, noise = powers.new_zeros((2, len(plain), int(rings.max()) + 1)).index_add_(
        2, rings, powers
    )
    error = float(stderr.norm() / images.norm().clamp_min(1e-300))
    snr = signal / noise.clamp_min(1e-300)
    estimate = Estimate(images + background / counts[0], stderr, sigma[None], snr, error)

    # A round particle has no signal that turns, but its mean image stands out all the same.
    mean = power(stats.residual[:, :, 0].sum(0)) / (stats.residual_power[:, 0] + 1e-300)
    found = outcome.found_signal or float(mean.sum()) > 2 * len(mean) + 30
    model = replace(model, weights=averages.weights)
    outcome = replace(outcome, model=model, found_signal=found, more_rows=None)
    empty = round(float(stats.responsibilities[model.num_classes :].sum()))
    aside = dict(zip(FAULTS, counts[1:].tolist(), strict=True)) | {"empty": empty}
    return summarise(outcome, estimate, pixels, request, "averages", int(counts[0]) - empty, aside)
