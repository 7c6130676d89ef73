"""The model as one real vector, for Newton steps and error bars.

In order: the signals' real and imaginary parts, the logits of the weights, each channel's log noise
level, and each coefficient's log noise variance. The last two are never free together.
"""

import math

import torch
from torch import Tensor

from mra_torch.estimation.em import misfit
from mra_torch.estimation.likelihood import Statistics
from mra_torch.estimation.model import NOISE_FLOOR, Model


def join(signals: Tensor, logits: Tensor, levels: Tensor, spectrum: Tensor) -> Tensor:
    """``(..., K, C, F, 2)``, ``(..., K)``, ``(..., C)`` and ``(..., C, F)`` end to end."""
    return torch.cat([signals.flatten(-4), logits, levels, spectrum.flatten(-2)], -1)


def split(vector: Tensor, model: Model) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inverse of `join`, as views."""
    classes, channels, frequencies = model.signals.shape
    sizes = [2 * model.signals.numel(), classes, channels, channels * frequencies]
    signals, logits, levels, spectrum = vector.split(sizes, -1)
    return (
        signals.unflatten(-1, (classes, channels, frequencies, 2)),
        logits,
        levels,
        spectrum.unflatten(-1, (channels, frequencies)),
    )


def of_signals(model: Model, values: Tensor) -> Tensor:
    """A vector that holds ``values (K, C, F, 2)`` and is zero elsewhere."""
    zeros = model.noise.new_zeros
    values = values.expand(*model.signals.shape, 2)
    return join(values, zeros(len(model)), zeros(len(model.noise)), zeros(model.noise.shape))


def gradient(model: Model, stats: Statistics) -> Tensor:
    """Of the log likelihood: summed, or the score of each row, as ``stats`` are."""
    residual, power = misfit(model, stats)
    precision, count = model.precision.to(power.dtype), stats.count[..., None]
    spectrum = (power * precision - count[..., None] * model.degrees.to(power.dtype)) / 2
    logits = stats.shifts.sum(-1) - count * model.weights.to(power.dtype)
    return join(torch.view_as_real(residual * precision), logits, spectrum.sum(-1), spectrum)


def complete_information(model: Model) -> Tensor:
    """The Fisher information of one row whose class and shift are known; it is diagonal."""
    signals = (model.weights[:, None, None] * model.precision)[..., None].expand(-1, -1, -1, 2)
    return join(signals, model.weights, model.degrees.sum(1) / 2, model.degrees / 2)


def free(model: Model) -> Tensor:
    """Which entries are fitted."""
    used = model.degrees > 0
    signals = used[..., None].repeat(len(model), 1, 1, 2)
    signals[:, :, 0, 1] = False
    if model.d % 2 == 0 and not model.fractional:
        signals[:, :, -1, 1] = False
    if model.blank:
        signals[-1] = False
    noisy = used & (model.noise > 2 * NOISE_FLOOR) & (not model.known_noise)
    logits = used.new_full((len(model),), len(model) > 1)
    return join(signals, logits, noisy.any(1) & (not model.coloured), noisy & model.coloured)


def stepped(model: Model, step: Tensor) -> Model:
    signals, logits, levels, spectrum = split(step, model)
    noise = model.noise * (levels[:, None] * (model.degrees > 0) + spectrum).exp()
    return model.but(
        signals=model.signals + torch.complex(signals[..., 0], signals[..., 1]),
        weights=(model.weights.log() + logits).softmax(0),
        noise=noise.clamp_min(NOISE_FLOOR),
    )


def reach(model: Model, step: Tensor) -> float:
    """The share of ``step`` that changes no weight or variance more than fourfold."""
    return min(1.0, math.log(4) / (float(step[2 * model.signals.numel() :].abs().max()) + 1e-30))
