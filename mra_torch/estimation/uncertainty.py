"""Error bars and the verdict for a likelihood fit, and the Cramér–Rao bound."""

import math
from dataclasses import replace

import torch

from mra_torch.data.rows import Rows
from mra_torch.estimation import parameters
from mra_torch.estimation.em import maximise, misfit
from mra_torch.estimation.fit import Fit
from mra_torch.estimation.information import Inverse
from mra_torch.estimation.likelihood import log_normaliser, statistics
from mra_torch.estimation.model import NOISE_FLOOR, Model, power
from mra_torch.estimation.outcome import (
    TOO_FEW_ERROR,
    WANTED_ERROR,
    Errors,
    Outcome,
    has_signal,
    near_the_floor,
    relative_error,
)


def errors_of(covariance: Inverse, model: Model) -> Errors:
    """Each class's block of ``covariance``, as modes."""
    classes, per_class = len(model), 2 * model.noise.numel()
    width = int((covariance.core < per_class).sum())
    blocks = covariance.dense[: classes * width, : classes * width]
    blocks = blocks.view(classes, width, classes, width).diagonal(dim1=0, dim2=2).movedim(2, 0)
    scale = blocks.diagonal(dim1=1, dim2=2).clamp_min(1e-300).sqrt()
    blocks = blocks / scale[:, None] / scale[..., None]
    blocks.diagonal(dim1=1, dim2=2).fill_(1 + 1e-9)
    roots = torch.linalg.cholesky_ex(blocks)[0] * scale[..., None]
    modes = roots.new_zeros((classes, width, per_class)).index_copy_(
        2, covariance.core[:width], roots.mT
    )
    diagonal = parameters.split(covariance.diagonal, model)[0].sum(-1)
    return Errors(
        torch.view_as_complex(modes.view(classes, width, *model.noise.shape, 2)), diagonal
    )


def posterior_mean(model: Model, errors: Errors) -> Model:
    """Shrink coefficients whose size is known better than their phase.

    Their posterior is an arc, and the mean of an arc lies inside it, by ``I₁(κ) / I₀(κ)``.
    """
    size = power(model.signals).clamp_min(1e-300)
    turned = errors.modes * (model.signals.conj() / size.sqrt())[:, None]
    excess = (turned.imag.square() - turned.real.square()).sum(1).clamp_min(1e-300)
    concentration = (size / excess).clamp(1e-9, 1e12)
    factor = torch.special.i1e(concentration) / torch.special.i0e(concentration)
    return model.but(signals=model.signals * torch.where(model.is_real, 1, factor))


def gain_over_noise(rows: Rows, fit: Fit) -> float:
    """Nats by which the fit beats the same kind of noise with no signal; both choose their level."""
    model, stats = fit.model, fit.stats
    signals = torch.zeros_like(model.signals[:1])
    signals[0, :, 0] = stats.aligned[:, :, 0].sum(0) / stats.pull.sum()
    spectrum = (stats.power / stats.pull.sum() - power(signals[0])).clamp_min(NOISE_FLOOR)
    null = Model(model.d, signals, spectrum.new_ones(1), spectrum, model.degrees, coloured=True)
    null = null if model.coloured else null.with_white_noise()
    value = float(stats.count * (log_normaliser(null) - model.size / 2))
    if model.tail < math.inf:
        null = null.but(tail=model.tail)
        for _ in range(3):
            seen = rows.total(statistics, null)
            null, value = maximise(null, seen).but(signals=signals), float(seen.log_likelihood)
    ratio = noise_ratio(fit)
    return (
        float(stats.log_likelihood)
        - value
        + fit.count * model.size / 2 * (ratio - 1 - math.log(ratio))
    )


def noise_ratio(fit: Fit) -> float:
    """The residual's power over the model's noise: 1 unless σ was given, and given wrongly."""
    residual = (misfit(fit.model, fit.stats)[1] * fit.model.precision).sum()
    return max(float(residual) / fit.count / fit.model.size, 1e-9)


def more_rows(fit: Fit) -> float:
    """The factor on the number of rows that would bring the error down to ``WANTED_ERROR``."""
    factor, free = 1.0, parameters.free(fit.model)
    for _ in range(8):
        covariance = fit.information.inverse(fit.count * factor, fit.precision, free)
        variance = parameters.split(covariance.variances(), fit.model)[0].sum(-1)
        error = relative_error(fit.model, variance)
        factor *= min((error / WANTED_ERROR) ** 2, 1e3)
        if error < 1.15 * WANTED_ERROR:
            break
    return factor


def conclude(rows: Rows, fit: Fit) -> Outcome:
    model, errors = fit.estimate, errors_of(fit.covariance, fit.model)
    if fit.last_step is None:
        # The way that is left to the summit is error too, such as the bias of hard alignment.
        step = parameters.split(fit.covariance @ fit.gradient, model)[0].contiguous()
        errors = replace(
            errors, modes=torch.cat([errors.modes, torch.view_as_complex(step)[:, None]], 1)
        )
    inflation = max(noise_ratio(fit), 1) if model.known_noise else 1
    errors = Errors(errors.modes * inflation**0.5, errors.diagonal * inflation).without_sliding(
        model
    )
    shrink, stats = fit.prior is not None, fit.stats
    model, errors = near_the_floor(
        posterior_mean(model, errors) if shrink else model, errors, fit.count, shrink
    )
    too_few = relative_error(model, errors.by_coefficient) > TOO_FEW_ERROR
    return Outcome(
        model,
        errors,
        fit.converged,
        found_signal=has_signal(
            model, gain_over_noise(rows, fit), stats.power / stats.count, fit.count
        ),
        log_likelihood=float(stats.log_likelihood) / fit.count,
        more_rows=more_rows(fit) if too_few else None,
    )
