"""From the statistics of a pass to residuals, gradients and the EM update."""

from torch import Tensor

from mra_torch.estimation.grid import grid_of
from mra_torch.estimation.likelihood import Statistics
from mra_torch.estimation.model import NOISE_FLOOR, Model

# Imagined rows in each class and at each shift, so that no probability can reach zero and stay.
CLASS_PSEUDOCOUNT = 0.5
SHIFT_PSEUDOCOUNT = 0.05


def misfit(model: Model, stats: Statistics, signals: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """What ``signals`` (the model's, by default) leave unexplained, summed or per row.

    Returns the aligned residual ``(..., K, C, F)`` and the residual power ``(..., C, F)``.
    """
    signals = (model.signals if signals is None else signals).to(stats.aligned.dtype)
    residual = stats.aligned - stats.pull[..., None, None] * signals
    if model.fractional and model.d % 2 == 0:
        last = signals[..., -1]
        seen = (stats.pull[..., None] * last + stats.echo[..., None] * last.conj()) / 2
        residual[..., -1] = stats.aligned[..., -1] - seen
    explained = ((stats.aligned + residual) * signals.conj()).real.sum(-3)
    return residual, stats.power - explained


def maximise(model: Model, stats: Statistics) -> Model:
    """The M step. Coefficients outside the likelihood are updated too, and affect nothing."""
    pull = stats.pull[:, None, None]
    curvature = pull.repeat(1, 1, model.d // 2 + 1)
    if model.d % 2 == 0:
        curvature[:, 0, -1] = (stats.pull + stats.echo.abs()) / 2
    signals = model.signals + misfit(model, stats)[0] / (curvature + 1e-9)
    if model.blank:
        signals[-1] = 0
    noise = model.noise
    if not model.known_noise:
        # Dividing by the pull, not the count, leaves the fixed point and speeds up Student's t.
        noise = (misfit(model, stats, signals)[1] / stats.pull.sum()).clamp_min(NOISE_FLOOR)
        noise = noise if model.coloured else model.whitened(noise)
    counts = stats.shifts.sum(1) + CLASS_PSEUDOCOUNT
    updated = model.but(signals=signals, weights=counts / counts.sum(), noise=noise)
    return updated if model.shift_prior is None else with_shifts_seen(updated, stats)


def with_shifts_seen(model: Model, stats: Statistics) -> Model:
    """The model with the shift distribution that a pass saw."""
    counts = grid_of(model).to_bins(stats.shifts) + SHIFT_PSEUDOCOUNT
    return model.but(shift_prior=counts / counts.sum(1, True))


def promised_gain(old: Model, new: Model, stats: Statistics) -> float:
    """The nats that an M step is sure to gain, to second order."""
    step = (new.signals - old.signals).abs().square() * new.precision
    gain = (step.sum((1, 2)) * stats.pull).sum() / 2
    gain += stats.count * (old.degrees * (new.noise / old.noise).log().square()).sum() / 4
    gain += stats.count * (new.weights * (new.weights / old.weights).log()).sum()
    if new.shift_prior is not None and old.shift_prior is not None:
        divergence = (new.shift_prior * (new.shift_prior / old.shift_prior).log()).sum(1)
        gain += stats.count * (new.weights * divergence).sum()
    return float(gain)
