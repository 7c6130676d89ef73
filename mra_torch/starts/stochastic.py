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
    noise, draws = (
        like.noise,
        normal((num_classes, *like.signals.shape[1:], 2), random, like.device),
    )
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
        order = torch.randperm(len(rows), generator=random).to(rows.coefficients.device)
        yield from (rows[some] for some in order.tensor_split(max(len(rows) // size, 1)))


def _path(model: Model, settled: int, batches: Iterable[Batch], report: Report) -> Iterator[Tensor]:
    """The signals before each step. All but the first ``settled`` are held at the wandering size."""
    wanders = (torch.arange(len(model), device=model.device) >= settled)[:, None, None]
    for number, batch in enumerate(batches):
        excess = (WANDERING_SNR / model.row_snr.clamp_min(1e-30)).sqrt()[:, None, None] - 1
        model = replace(model, signals=model.signals + excess * wanders * model.centred_signals)
        yield model.signals
        stats = statistics([batch], model)
        least = torch.where(wanders, 1, CALM) * (len(batch) / len(model))
        model = replace(
            model, signals=model.signals + stats.residual / stats.curvature.maximum(least)
        )
        if number % 8 == 0:
            report(model, float(stats.log_likelihood / stats.count))


def stochastic_em(search: Search, start: Model) -> tuple[Model, int]:
    """As many classes as ``start`` has, and how many of them fit more than the noise of the pilot."""
    rows, wanted = search.pilot, len(start)
    total, random = wanted + max(1, wanted // 4), generator(int(search.random.integers(2**62)))
    per_class = STEP_SHARE * math.sqrt(len(rows) / wanted * start.dimension)
    size = math.ceil(total * min(per_class, MOST_STEP_ROWS * start.dimension))
    batches, steps = _batches(rows, size, random), max(STEPS, len(rows) // size // 2)
    model, mean, last, most, idle = start, start.signals, start.signals[:0], -1, 0
    while True:
        empty = of_noise(model, 1, 0, random).signals
        found = search.prune(_with_signals(model, mean, empty, empty=1), wanted, 0, margin=0)
        settled = found.num_classes
        if settled == wanted:
            return replace(found, empty_classes=0).select(slice(wanted)), settled
        if settled > most:
            noise, most, idle = found.noise.updated(statistics([rows], found)), settled, 0
        seeds = of_noise(model, total, WANDERING_SNR, random).signals
        every = _with_signals(replace(model, noise=noise), found.signals[:settled], last, seeds)
        others = [k for k in unlike(every, range(len(every)), SAME) if k >= settled]
        spare = range(len(every) - total, len(every))  # Short rows have few shapes that are unlike.
        model = every.select([*dict.fromkeys([*range(settled), *others, *spare])][:total])
        if (idle := idle + 1) > PATIENCE:
            return model.select(slice(wanted)), settled
        path = list(_path(model, settled, islice(batches, steps), search.report))
        mean, last = torch.stack(path[steps // 2 :]).mean(0), path[-1]
