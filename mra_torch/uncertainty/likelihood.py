"""Error bars and the evidence for a signal, for a likelihood fit."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mra_torch.core.tensors import power
from mra_torch.data.rows import Rows
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import pass_over
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR, Covariance
from mra_torch.model import NOISE_FLOOR, Model, Shifts, Statistics
from mra_torch.uncertainty.outcome import (
    TOO_FEW_ERROR,
    WANTED_ERROR,
    Errors,
    Outcome,
    has_signal,
    near_the_floor,
    relative_error,
)

FEW_ROWS = 1000  # which settle whether there is a signal, if rows can be aligned


def errors_of(covariance: Covariance, model: Model) -> Errors:
    """Each class's block of ``covariance``, as modes."""
    classes, per_class = len(model), 2 * model.signals[0].numel()
    width = int((covariance.block < per_class).sum())
    blocks = covariance.dense[: classes * width, : classes * width]
    blocks = blocks.view(classes, width, classes, width).diagonal(dim1=0, dim2=2).movedim(2, 0)
    scale = blocks.diagonal(dim1=1, dim2=2).clamp_min(1e-300).sqrt()
    blocks = blocks / scale[:, None] / scale[..., None]
    blocks.diagonal(dim1=1, dim2=2).fill_(1 + 1e-9)
    roots = torch.linalg.cholesky_ex(blocks)[0] * scale[..., None]
    modes = roots.new_zeros((classes, width, *model.signals.shape[1:], 2))
    modes.flatten(2).index_copy_(2, covariance.block[:width], roots.mT)
    diagonal = parameters.by_coefficient(covariance.diagonal, model)
    return Errors(torch.view_as_complex(modes), diagonal)


def posterior_mean(model: Model, errors: Errors) -> Model:
    """Shrink coefficients whose size is known better than their phase.

    Their posterior is an arc, and the mean of an arc lies inside it, by ``I₁(κ) / I₀(κ)``.
    """
    size = power(model.signals).clamp_min(1e-300)
    turned = errors.modes * (model.signals.conj() / size.sqrt())[:, None]
    excess = (turned.imag.square() - turned.real.square()).sum(1).clamp_min(1e-300)
    concentration = (size / excess).clamp(1e-9, 1e12)
    factor = torch.special.i1e(concentration) / torch.special.i0e(concentration)
    return replace(model, signals=model.signals * torch.where(model.noise.dof == 1, 1, factor))


def unseen_power(fit: Fit, spectrum: Tensor) -> Tensor:
    """``(K, C, F)``: what the prior may wrongly have shrunk away, in rows with this ``spectrum``.

    Where rows cannot be aligned, a coefficient near zero has no curvature, so nothing contradicts
    a prior that holds it there. It is taken to lie halfway to the lesser of two limits: what the
    spectrum leaves room for, and the tail of a signal with jumps.
    """
    model, noise, shrinkage = fit.estimate, fit.estimate.noise, fit.shrinkage.clamp(0, 1)
    powers, frequency = power(model.signals), torch.arange(spectrum.shape[1], device=model.device)
    last = (frequency * (shrinkage < 0.5)).cummax(2).values
    tail = powers.gather(2, last) * (last / frequency.clamp_min(1)).square()
    excess = spectrum - noise.variance - (model.weights[:, None, None] * powers).sum(0)
    room = excess.clamp_min(0) + noise.variance * (1 if noise.memory else fit.count**-0.5)
    faint = (model.row_snr < ALIGNABLE_SNR)[:, None, None]
    return faint * shrinkage.square() * tail.minimum(room) / 2


def evidence_for_signal(rows: Rows, model: Model, about_zero: Statistics) -> float:
    """Nats by which ``model`` beats the same kind of noise with no signal."""
    signals = torch.zeros_like(model.signals[:1])
    signals[0, :, 0] = about_zero.residual[..., 0].sum(0) / about_zero.curvature[..., 0].sum(0)
    noise = model.noise.nearest(about_zero.moved(signals).variance.clamp_min(NOISE_FLOOR))
    kept: dict[str, Any] = {part.role: part for part in (*model.frames, model.row_noise)}
    null = Model(signals, model.weights.new_ones(1), Shifts(model.d), noise, **kept)
    if rows.sample.operator.is_identity and not (null.scales_rows or null.masks(rows.sample)):
        entropy = noise.dof * (2 * math.pi * math.e * noise.variance).log() / 2
        return float(about_zero.log_likelihood + (about_zero.observed * entropy).sum())
    some = Rows(rows.sample[:FEW_ROWS])
    nats = float(pass_over(some, model).log_likelihood) - _at_its_level(some, null)
    if nats > 10 * model.dimension * len(model):  # Those alone leave no doubt.
        return nats
    return float(about_zero.log_likelihood) - _at_its_level(rows, null)


def _at_its_level(rows: Rows, null: Model) -> float:
    """The log likelihood of ``null``, once its noise is fitted."""
    for _ in range(3):
        stats = pass_over(rows, null)
        null = replace(null, noise=null.noise.updated(stats))
    return float(stats.log_likelihood)


def more_rows(fit: Fit) -> float:
    """The factor on the number of rows that would bring the error down to ``WANTED_ERROR``."""
    factor, free = 1.0, parameters.free(fit.model)
    for _ in range(8):
        variances = fit.information.inverse(fit.count * factor, fit.precision, free).variances
        error = relative_error(fit.model, parameters.by_coefficient(variances, fit.model))
        factor *= min((error / WANTED_ERROR) ** 2, 1e3)
        if error < 1.15 * WANTED_ERROR:
            break
    return factor


def conclude(rows: Rows, fit: Fit) -> Outcome:
    model, stats, errors = fit.estimate, fit.stats, errors_of(fit.covariance, fit.model)
    if fit.last_step is None:
        # The way that is left to the maximum is error too, such as the bias of hard alignment.
        step = parameters.signal_step(fit.covariance @ fit.gradient, model)
        errors = errors.with_modes(step[:, None])
    # The residual's power over the model's noise is 1, unless σ was given, and given wrongly.
    dof = float((stats.observed * model.noise.dof).sum())
    ratio = max(float((stats.residual_power * fit.model.noise.precision).sum()) / dof, 1e-9)
    errors = errors.inflated(max(ratio, 1)).without_sliding(model)
    shrink = bool(fit.shrinkage.any())
    model = posterior_mean(model, errors) if shrink else model
    model, errors = near_the_floor(model, errors, fit.count, shrink)
    about_zero = stats.moved(-fit.model.signals)
    unseen = unseen_power(fit, about_zero.variance)
    errors = errors.widened((unseen - errors.by_coefficient).clamp_min(0))
    nats = evidence_for_signal(rows, fit.model, about_zero)
    nats += dof / 2 * (ratio - 1 - math.log(ratio))  # as if the fit had chosen its level too
    too_few = relative_error(model, errors.by_coefficient) > TOO_FEW_ERROR
    found = has_signal(model, nats, about_zero.variance, fit.count)
    per_row, factor = float(stats.log_likelihood) / fit.count, more_rows(fit) if too_few else None
    return Outcome(model, errors, fit.converged, found, per_row, factor)
