"""The model as one real vector, for Newton steps and error bars.

In order: the signals' real and imaginary parts, the logits of the weights, each channel's log noise
level, and each coefficient's log noise variance. The noise says which of the last two are free;
the others serve its score tests. The remaining parts move by their M steps.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.model import NOISE_FLOOR, Model, Statistics


def join(signals: Tensor, logits: Tensor, levels: Tensor, spectrum: Tensor) -> Tensor:
    """``(..., K, C, F, 2)``, ``(..., K)``, ``(..., C)`` and ``(..., C, F)`` end to end."""
    return torch.cat([signals.flatten(-4), logits, levels, spectrum.flatten(-2)], -1)


def split(vector: Tensor, model: Model) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inverse of `join`, as views."""
    classes, channels, frequencies = shape = model.signals.shape
    sizes = [2 * shape.numel(), classes, channels, channels * frequencies]
    signals, logits, levels, spectrum = vector.split(sizes, -1)
    return signals.unflatten(-1, (*shape, 2)), logits, levels, spectrum.unflatten(-1, shape[1:])


def by_coefficient(vector: Tensor, model: Model) -> Tensor:
    """``(K, C, F)``: the entries of each signal coefficient's two parts, added."""
    return split(vector, model)[0].sum(-1)


def signal_step(vector: Tensor, model: Model) -> Tensor:
    """``(K, C, F)``, complex."""
    return torch.complex(*split(vector, model)[0].unbind(-1))


def gradient(model: Model, stats: Statistics) -> Tensor:
    """Of the log likelihood: summed, or the score of each row, as ``stats`` are."""
    dtype = stats.residual_power.dtype
    precision, dof = model.noise.precision.to(dtype), model.noise.dof.to(dtype)
    spectrum = (stats.residual_power * precision - stats.observed.to(dtype) * dof) / 2
    logits = stats.responsibilities.sum(-1) - stats.count[..., None] * model.weights.to(dtype)
    return join(torch.view_as_real(stats.residual * precision), logits, spectrum.sum(-1), spectrum)


def complete_information(model: Model) -> Tensor:
    """The Fisher information of one row whose class and shift are known; it is diagonal."""
    signals, dof = model.weights[:, None, None] * model.noise.precision, model.noise.dof
    return join(signals[..., None].expand(-1, -1, -1, 2), model.weights, dof.sum(1) / 2, dof / 2)


def free(model: Model) -> Tensor:
    """Which entries are fitted."""
    visible = (model.noise.dof > 0)[..., None] & model.group.visible(model.device)
    signals = visible.repeat(len(model), 1, 1, 1)
    signals[model.num_classes :] = False
    return join(signals, visible.new_full((len(model),), len(model) > 1), *model.noise.free())


def stepped(model: Model, step: Tensor) -> Model:
    _, logits, levels, spectrum = split(step, model)
    variance = model.noise.variance * (levels[:, None] * (model.noise.dof > 0) + spectrum).exp()
    return replace(
        model,
        signals=model.signals + signal_step(step, model),
        weights=(model.weights.log() + logits).softmax(0),
        noise=replace(model.noise, variance=variance.clamp_min(NOISE_FLOOR)),
    )


def safe_share(model: Model, step: Tensor) -> float:
    """The share of ``step`` that changes no weight or variance more than fourfold."""
    return min(1.0, math.log(4) / (float(step[2 * model.signals.numel() :].abs().max()) + 1e-30))
