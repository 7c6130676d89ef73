"""Stochastic EM, for rows so faint that EM on a fixed set of them settles on their noise.

Each step sees a few fresh rows, so a class forgets the noise that it holds. It wanders until it meets a
signal, and there it stays.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from mra_torch.core.devices import generator, normal
from mra_torch.likelihood.e_step import statistics
from mra_torch.model import Batch, Model, Report
from mra_torch.starts.likeness import unlike
from mra_torch.starts.search import Search

# A step gives each class this share of the geometric mean of its rows and a row's values, up to half of
# those values. With fewer rows a faint signal is lost again; with more, the noise is learnt by heart.
STEP_SHARE, MOST_STEP_ROWS = 0.065, 0.5  # Tuned, like all below.
WANDERING_SNR = 5.5  # A fainter class hardly moves, and a louder one aligns the noise.
CALM = 3  # A class that has settled moves so many times slower.
STEPS = 48  # in a round, or as many as take half the rows
SAME = 0.5  # the cosine from which two noisy classes are taken for one
PATIENCE = 4  # rounds without one more class


def of_noise(like: Model, num_classes: int, snr: float, random: torch.Generator) -> Model:
    """Classes of random noise, of about this ``snr``, with the mean of ``like``."""
    noise = like.noise
    draws = normal((num_classes, *like.signals.shape[1:], 2), random, like.device)
    deviation = (snr / 2 * noise.variance / like.dimension).sqrt() * noise.dof.sign()
    signals = torch.view_as_complex(draws.double()) * deviation
    signals[:, :, 0] = like.weights @ like.signals[:, :, 0].real
    return _with_signals(like, signals).with_group(like.group)


def _with_signals(like: Model, *signals: Tensor, empty: int = 0) -> Model:
    """At equal weights."""
    joined = torch.cat(signals)
    return replace(like.select([0] * len(joined)), signals=joined, empty_classes=empty)


def _batches(rows: Batch, size: int, random: torch.Generator) -> Iterator[Batch]:
    while True:
        order = torch.randperm(len(rows), generator=random, device=random.device)
        parts = order.to(rows.coefficients.device).tensor_split(max(len(rows) // size, 1))
        yield from (rows[part] for part in parts)


def _path(model: Model, settled: int, batches: Iterable[Batch], report: Report) -> Iterator[Tensor]:
    """The signals before each step. All but the first ``settled`` are held at the wandering size."""
    wanders = (torch.arange(len(model), device=model.device) >= settled)[:, None, None]
    for number, batch in enumerate(batches):
        excess = (WANDERING_SNR / model.row_snr.clamp_min(1e-30)).sqrt()[:, None, None] - 1
        model = replace(model, signals=model.signals + excess * wanders * model.centred_signals)
        yield model.signals
        stats = statistics([batch], model)
        least = torch.where(wanders, 1, CALM) * (len(batch) / len(model))
        step = stats.residual / stats.curvature.maximum(least)
        model = replace(model, signals=model.signals + step)
        if number % 8 == 0:
            report(model, float(stats.log_likelihood / stats.count))


def _settled(search: Search, model: Model, most: int, random: torch.Generator) -> Model:
    """Its classes that are worth their price in the BIC, and an empty one for all other rows."""
    empty = of_noise(model, 1, 0, random).signals
    return search.prune(_with_signals(model, model.signals, empty, empty=1), most, 0, margin=0)


def _filled(found: Model, wandering: Tensor, total: int, random: torch.Generator) -> Model:
    """The classes of ``found``, then the ``wandering`` signals that copy none, then fresh noise."""
    settled, seeds = found.num_classes, of_noise(found, total, WANDERING_SNR, random).signals
    known = _with_signals(found, found.signals[:settled], wandering, seeds)
    others = [k for k in unlike(known, range(len(known)), SAME) if k >= settled]
    signals = found.signals[:settled], known.signals[others], seeds
    return _with_signals(found, *signals).select(slice(total))


def stochastic_em(search: Search, start: Model) -> tuple[Model, int]:
    """As many classes as ``start`` has, and how many of them have settled. Those come first."""
    rows, wanted = search.pilot, len(start)
    total, random = wanted + max(1, wanted // 4), generator(int(search.random.integers(2**62)))
    per_class = STEP_SHARE * math.sqrt(len(rows) / wanted * start.dimension)
    size = math.ceil(total * min(per_class, MOST_STEP_ROWS * start.dimension))
    batches, steps = _batches(rows, size, random), max(STEPS, len(rows) // size // 2)
    found, wandering, counts = _settled(search, start, wanted, random), start.signals[:0], []
    while found.num_classes < wanted:
        counts.append(found.num_classes)
        idle = len(counts) - 1 - counts.index(max(counts))
        if not idle:  # The noise is what the settled classes leave.
            found = replace(found, noise=found.noise.updated(statistics([rows], found)))
        model = _filled(found, wandering, total, random)
        if idle == PATIENCE:
            return model.select(slice(wanted)), found.num_classes
        path = torch.stack([*_path(model, counts[-1], islice(batches, steps), search.report)])
        mean = replace(model, signals=path[steps // 2 :].mean(0))
        found, wandering = _settled(search, mean, wanted, random), path[-1]
    return replace(found, empty_classes=0).select(slice(wanted)), wanted
