"""Mini-batch EM on the sample, with each particle at its likeliest offset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.basis.disc import DiscBasis
from mra_torch.core.devices import normal
from mra_torch.data.ranks import Ranks
from mra_torch.data.shard import Shard
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import online_step
from mra_torch.model import Batch, Model, Statistics
from mra_torch.particles.sample import chunk_size
from mra_torch.particles.wiener import signal_power

# Views that a class does not quite match read as gains, and wider ones let junk in. Tuned.
WIDEST_GAIN = 0.02
# A light class is noisy, and so gets lighter. Below this share of the mean weight it is given up, and
# the heaviest is split with its coefficients nudged by this share, but not in a round's last steps.
STARVED, NUDGE, SETTLING = 0.15, 0.3, 3
EVENING = -0.5  # the power of its weight that a class is given while it learns. Tuned.
LEAST_EMPTY = 0.01  # the weight kept for empty picks, which faint classes would take for good
LEAST_SPREAD = 0.1  # squared pixels: the likeliest offsets are closer to zero than the true ones


class Round(NamedTuple):
    stage: str
    width: int  # of the disc in pixels, which is 2.2 for each cycle across it
    steps: int  # mini-batches
    memory: tuple[float, float]  # in batches, at its first step and at its last
    boldness: float  # the factor on the signal in the Wiener filter; above 1, classes part sooner
    fine: bool = False  # whether offsets are found to a fraction of a pixel
    hard: bool = False  # each particle goes to one class and angle, without which faint ones stay round
    tested: bool = False  # whether its classes are sharp enough to show that particles are centred


def _statistics(
    shard: Shard, basis: DiscBasis, model: Model, count: int, plan: Round
) -> tuple[Statistics, Tensor]:
    """Of this rank's share of a mini-batch, with the sum of its squared offsets."""
    spectra, locate = shard.kept.draw(-(-count // shard.parts)), basis.locator(model, plan.fine)
    squares, size = model.weights.new_zeros(()), 4 * chunk_size(shard)

    def batches() -> Iterator[Batch]:
        for start in range(0, len(spectra), size):
            offsets, lengths = locate(part := spectra[start : start + size])
            squares.add_(lengths.sum())
            yield basis.batch(part, offsets)

    return statistics(batches(), model, plan.hard), squares


def _evened(model: Model) -> Model:
    """With weights that favour the light classes, or a blurred one would draw in all that is unsure."""
    weights, used = model.weights.clone(), slice(model.num_classes)
    shares = weights[used].clamp_min(STARVED / model.num_classes) ** EVENING
    weights[used] = shares * (weights[used].sum() / shares.sum())
    weights[model.num_classes :].clamp_min_(LEAST_EMPTY)
    return replace(model, weights=weights)


def _imagined(model: Model, stats: Statistics) -> Statistics:
    """A batch that ``model`` fits exactly, or a round would learn each class anew from one batch."""
    shares = model.weights[:, None]
    sums = {"responsibilities": shares * stats.responsibilities.sum(0), "residual": 0 * stats.residual}
    return replace(stats, curvature=shares[..., None] * stats.curvature.sum(0), **sums)


def _fed(model: Model, running: Statistics, random: torch.Generator) -> tuple[Model, Statistics]:
    """With the heaviest classes split in two, in place of any that have starved."""
    weights, order = model.weights[: model.num_classes].sort()
    starved = min(int((weights < STARVED * weights.mean()).sum()), len(order) // 2)
    if not starved:
        return model, running
    children, parents = order[:starved], order.flip(0)[:starved]
    source = torch.arange(len(model), device=model.device).index_copy_(0, children, parents)
    shares = torch.ones_like(model.weights).index_fill_(0, torch.cat([children, parents]), 0.5)
    split = model.select(source)
    draws = normal(model.signals[parents].shape, random, model.device)
    nudges = model.signals[parents] * draws * NUDGE
    split.signals.index_add_(0, children, nudges).index_add_(0, parents, -nudges)
    weights = split.weights * shares
    return replace(split, weights=weights / weights.sum()), running.selected(source, shares)


def learn(
    ranks: Ranks,
    basis: DiscBasis,
    model: Model,
    plan: Round,
    batch: int,
    count: int,
    random: torch.Generator,
) -> Iterator[tuple[DiscBasis, Model, float]]:
    """Each step's basis and model, and log likelihood per particle. The sample has ``count``."""
    running, disc, (first, last) = None, basis.disc(model.device), plan.memory
    for step in range(plan.steps):
        stats, squares = ranks.total(_statistics, basis, _evened(model), batch, plan)
        memory = min(first + (last - first) * step / plan.steps, max(count / batch, 1))
        kept = 1 - 1 / memory
        if running is None and plan.tested | plan.fine:
            running = _imagined(model, stats) * memory
        updated, running = online_step(model, running, stats, kept)
        # Fading sums are of more particles than they count, but not of more than there are.
        factor = (count / running.count).clamp_max(1 + kept * (step > 2))
        variance = updated.noise.variance / (running.curvature * factor + 1e-9)
        used = slice(model.num_classes)
        signal = plan.boldness * signal_power(updated.signals[used], variance[used], disc)
        signals = updated.signals.clone()
        signals[used] *= (signal / (signal + variance[used])).clamp_min(1e-4)
        running, model = running.moved(signals - updated.signals), replace(updated, signals=signals)
        if step < plan.steps - SETTLING:
            model, running = _fed(model, running, random)
        if isinstance(model.gain, NormalGain):
            model = replace(model, gain=NormalGain(min(model.gain.variance, WIDEST_GAIN)))
        if basis.spread and plan.tested | plan.fine:
            variance = float(squares / stats.count) / 2 + LEAST_SPREAD
            basis = replace(basis, spread=((basis.spread**2 + variance) / 2) ** 0.5)
        yield basis, model, float(stats.log_likelihood / stats.count)
