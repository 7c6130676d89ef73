"""The model as one real vector, for Newton steps and error bars.

The noise says which of its entries are free, and the others serve its score tests. The parts that
have no entries move by their M steps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.model import NOISE_FLOOR, Model, Statistics


class Entries(NamedTuple):
    """The pieces of the vector, in order. Any leading axes are for rows."""

    signals: Tensor  # (K, C, F, 2): real and imaginary parts
    logits: Tensor  # (K,): of the weights
    levels: Tensor  # (C,): each channel's log noise level
    spectrum: Tensor  # (C, F): each coefficient's log noise variance
    shifts: Tensor  # (K, d) or (K, 0): the relative change in each shift's probability

    def joined(self) -> Tensor:
        axes = zip(self, (4, 1, 1, 2, 2), strict=True)
        return torch.cat([piece.flatten(-count) for piece, count in axes], -1)


def split(vector: Tensor, model: Model) -> Entries:
    """The inverse of `Entries.joined`, as views."""
    shape = model.signals.shape
    shapes = [(*shape, 2), shape[:1], shape[1:2], shape[1:], shift_probabilities(model).shape]
    pieces = zip(vector.split([math.prod(x) for x in shapes], -1), shapes, strict=True)
    return Entries(*(piece.unflatten(-1, x) for piece, x in pieces))


def shift_probabilities(model: Model) -> Tensor:
    """Those that are in the vector."""
    return model.shift_distribution.parameters(model.weights)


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
    signals = torch.view_as_real(stats.residual * precision)
    shifts = model.shift_distribution.score(stats)
    return Entries(signals, logits, spectrum.sum(-1), spectrum, shifts).joined()


def complete_information(model: Model) -> Tensor:
    """The Fisher information of one row whose class and shift are known; it is diagonal."""
    signals, dof = model.weights[:, None, None] * model.noise.precision, model.noise.dof
    signals, shifts = signals[..., None].expand(-1, -1, -1, 2), shift_probabilities(model)
    shifts = model.weights[:, None] * shifts
    return Entries(signals, model.weights, dof.sum(1) / 2, dof / 2, shifts).joined()


def free(model: Model) -> Tensor:
    """Which entries are fitted."""
    visible = (model.noise.dof > 0)[..., None] & model.group.visible(model.device)
    signals = visible.repeat(len(model), 1, 1, 1)
    signals[model.num_classes :] = False
    logits = visible.new_full((len(model),), len(model) > 1)
    return Entries(signals, logits, *model.noise.free(), shift_probabilities(model) > 0).joined()


def stepped(model: Model, step: Tensor) -> Model:
    _, logits, levels, spectrum, shifts = split(step, model)
    variance = model.noise.variance * (levels[:, None] * (model.noise.dof > 0) + spectrum).exp()
    return replace(
        model,
        signals=model.signals + signal_step(step, model),
        weights=(model.weights.log() + logits).softmax(0),
        noise=replace(model.noise, variance=variance.clamp_min(NOISE_FLOOR)),
        shift_distribution=model.shift_distribution.stepped(shifts),
    )


def safe_share(model: Model, step: Tensor) -> float:
    """The share of ``step`` that changes no probability or variance more than fourfold."""
    shifts = shift_probabilities(model).numel()
    logs, relative = step[2 * model.signals.numel() :].tensor_split([-shifts or len(step)])
    return 1 / max(1.0, float(torch.cat([logs.abs() / math.log(4), relative / -0.75]).max()))
