"""The M step, and the forms of EM: on all rows, on a few, and on mini-batches."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.core.tensors import power
from mra_torch.data.rows import Rows
from mra_torch.likelihood.e_step import pass_over, statistics
from mra_torch.model import LEAST_COVERAGE, Batch, Model, Report, Statistics, silent

# Imagined rows in each class (Jeffreys' prior), so that no weight can reach zero and stay.
CLASS_PSEUDOCOUNT = 0.5
# Tuned: EM on a pilot has found its basin by then, or is in a poor one.
PILOT_ITERATIONS = 25
CRAWLING, STILL = 1 / 8, 1 / 2000  # an iteration's gain, as a share of `pilot_margin`. Tuned.


def _safe_step(model: Model, stats: Statistics) -> Tensor:
    """The change of the signals that is best if every row shows all of its signal."""
    step = stats.residual / (stats.curvature + 1e-9)
    step[model.num_classes :] = 0
    return step


def _for_rare_samples(model: Model, step: Tensor, coverage: Tensor) -> Tensor:
    """What the samples that only some rows show can move beyond the safe ``step``."""
    # Colour ties samples together, so only a step of up to twice the safe one is sure to gain.
    factor = 1 / coverage.clamp_min(0.5 if model.noise.memory else LEAST_COVERAGE)[:, None] - 1
    # Fractional shifts do so too, at the highest frequencies, where interpolation reaches far.
    height = torch.linspace(1, 0, step.shape[-1], device=step.device)
    taper = (4 * height).clamp_max(1).square() if model.group.continuous else 1
    return half_spectrum(samples_of(step * taper, model.d) * factor) * taper


def m_step(model: Model, stats: Statistics) -> Model:
    step, counts = _safe_step(model, stats), stats.responsibilities.sum(1) + CLASS_PSEUDOCOUNT
    stats = stats.moved(step)
    if (coverage := model.edges.coverage(stats.responsibilities, model.d)) is not None:
        step = step + _for_rare_samples(model, step, coverage)
    signals, weights = model.signals + step, counts / counts.sum()
    return model.with_parts(lambda part: part.updated(stats), signals=signals, weights=weights)


def improvement(old: Model, new: Model, stats: Statistics) -> float:
    """The nats that an M step gains at least, if the rows are Gaussian."""
    nats = (power(new.signals - old.signals) * old.noise.precision * stats.curvature).sum() / 2
    nats += stats.count * (new.weights * (new.weights / old.weights).log()).sum()
    for role, part in new.parts.items():
        nats += part.improvement(getattr(old, role), stats)
    return float(nats)


def em_steps(
    model: Model, rows: Rows, report: Report, hard: bool = False
) -> Iterator[tuple[Model, Statistics, Model]]:
    """EM without end. Each pass gives its model, its statistics, and the model after its M step."""
    while True:
        model = model.regridded()
        stats = pass_over(rows, model, hard)
        report(model, float(stats.log_likelihood / stats.count))
        updated = m_step(model, stats)
        yield model, stats, updated
        model = updated


def reachable(model: Model, rows: Rows) -> float:
    """About the log likelihood that a model near a maximum has there, if rows can be aligned."""
    stats = pass_over(rows, model := model.regridded())
    return float(stats.log_likelihood) + improvement(model, m_step(model, stats), stats)


def pilot_margin(model: Model, pilot: Batch) -> float:
    """Differences in log likelihood below this are within what `pilot_em` leaves undone. Tuned."""
    return 0.01 * len(pilot) + 0.1 * model.dimension * len(model)


def pilot_em(
    model: Model,
    pilot: Batch,
    iterations: range = range(1, PILOT_ITERATIONS),
    hard: bool = False,
    report: Report = silent,
    retune: Callable[[Model], Model] = lambda model: model,
) -> tuple[Model, float]:
    """EM on a few rows and a coarse grid, until it crawls. Returns about its log likelihood too.

    It stops within ``iterations``, or sooner if it stands still. Every fourth one calls ``retune``,
    for what the M step leaves.
    """
    value = -math.inf
    for iteration in range(iterations.stop):
        model = model.regridded(coarse=True)
        stats = statistics([pilot], model, hard)
        last, value = value, float(stats.log_likelihood)
        report(model, value / len(pilot))
        model = m_step(model, stats)
        model = retune(model) if iteration % 4 == 1 else model
        share = CRAWLING if iteration in iterations else STILL * (iteration > 1)
        if abs(value - last) < share * pilot_margin(model, pilot):
            break
    return model, value


def online_step(
    model: Model, running: Statistics | None, stats: Statistics, kept: float
) -> tuple[Model, Statistics]:
    """An M step on ``stats`` and a share ``kept`` of the ``running`` sums; and those, about its model."""
    running = stats if running is None else running * kept + stats
    return m_step(model, running), running.moved(_safe_step(model, running))


def minibatch_em(
    model: Model, batches: Iterable[Batch], forgetting: float = 0.6, report: Report = silent
) -> Model:
    """Online EM (Cappé and Moulines, 2009): an M step after each batch, on running statistics.

    Batch t replaces a share ``t ** -forgetting`` of them. At 1 nothing is forgotten; down to 0.5,
    the rows that a worse model has aligned count less and less. The group keeps its grid.
    """
    running = None
    for number, batch in enumerate(batches, 1):
        stats, share = statistics([batch], model), number**-forgetting
        report(model, float(stats.log_likelihood / stats.count))
        model, running = online_step(model, running, stats, 1 / share - 1)
        running *= share
    return model
