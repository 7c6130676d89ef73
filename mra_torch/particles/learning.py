"""Mini-batch EM on the sample, with each particle at its likeliest offset."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.assumptions.gain import NormalGain
from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.offsets import ROUGH, THOROUGH
from mra_torch.data.ranks import Ranks
from mra_torch.data.shard import Shard
from mra_torch.images.disc import Disc
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import online_step
from mra_torch.likelihood.patterns import halved
from mra_torch.model import Batch, Model, Statistics
from mra_torch.particles.sample import chunk_size
from mra_torch.particles.wiener import signal_power

# All tuned. Views that a class does not quite match read as gains, and wider ones let junk in.
WIDEST_GAIN = 0.02
BOLDNESS = 1.5  # on the signal in the Wiener filter, since the classes have yet to sharpen
# A light class is noisy, and so gets lighter. Below this share of the mean weight it is given up, and
# the heaviest is split with its coefficients nudged by this share, but not in a round's last steps.
STARVED, NUDGE, SETTLING = 0.15, 0.3, 3
RAREST = 0.02  # the same share where views are discrete, and a light class may be a rare one
# On a continuum, a blurred class would draw in every particle that is unsure. So each class learns
# with this power of its weight.
EVENING = -0.5
LEAST_EMPTY = 0.01  # the weight kept for empty picks, which faint classes would take for good
WIDEST_SPREAD = 1 / 7  # of the box: further out, a particle would leave it
LEAST_SPREAD = 0.1  # squared pixels, so that a search that has begun cannot shrink to nothing


class Round(NamedTuple):
    stage: str
    width: int  # of the disc in pixels, which is 2.2 for each cycle across it
    steps: int  # mini-batches
    memory: tuple[float, float]  # in batches, at its first step and at its last
    first: bool = False  # its classes start as noise, and say nothing of the offsets' spread
    # Offsets are found to a fraction of a pixel. Before that, each particle goes wholly to one class
    # and angle, or faint classes would stay round.
    fine: bool = False
    tested: bool = False  # its classes are sharp enough to show that particles are centred


def _statistics(
    shard: Shard, basis: DiscBasis, model: Model, count: int, fine: bool
) -> tuple[Statistics, Tensor]:
    """Of this rank's share of a mini-batch, with the sum of its squared offsets."""
    spectra = shard.kept.draw(-(-count // shard.parts), basis.size)
    locate = basis.locator(model, THOROUGH if fine else ROUGH)
    squares, size = model.weights.new_zeros(()), 4 * chunk_size(shard)

    def batches() -> Iterator[Batch]:
        for start in range(0, len(spectra), size):
            located = locate(part := spectra[start : start + size])
            squares.add_(located.squares.sum())
            yield basis.batch(part, located.offsets)

    return statistics(batches(), model, hard=not fine), squares


def _imagined(model: Model, stats: Statistics) -> Statistics:
    """A batch that ``model`` fits exactly, or a round would learn each class anew from one batch."""
    shares = model.weights[:, None]
    sums = {
        "responsibilities": shares * stats.responsibilities.sum(0),
        "residual": 0 * stats.residual,
    }
    return replace(stats, curvature=shares[..., None] * stats.curvature.sum(0), **sums)


def _at_gain_one(model: Model, gain: NormalGain, stats: Statistics) -> Model:
    """In clean images the gains make up for any scale of the classes, which EM would then not mend."""
    signals = model.signals * (stats.gain_moments[1] / stats.gain_moments[0]).clamp(0.5, 2)
    return replace(model, signals=signals, gain=NormalGain(min(gain.variance, WIDEST_GAIN)))


def _filtered(model: Model, variance: Tensor, disc: Disc) -> Model:
    """With the Wiener filter on signals that have this ``variance``."""
    used, signals = slice(model.num_classes), model.signals.clone()
    signal = BOLDNESS * signal_power(signals[used], variance[used], disc)
    signals[used] *= (signal / (signal + variance[used])).clamp_min(1e-4)
    return replace(model, signals=signals)


@dataclass(frozen=True)
class Learner:
    """One round, in batches of ``size`` from a sample of ``count``."""

    ranks: Ranks
    plan: Round
    size: int
    count: int
    discrete: bool
    random: np.random.Generator

    def steps(self, basis: DiscBasis, model: Model) -> Iterator[tuple[DiscBasis, Model, float]]:
        """Each step's basis and model, and log likelihood per particle."""
        plan, running = self.plan, None
        memories = np.linspace(*plan.memory, plan.steps).clip(max=self.count / self.size).tolist()
        for step, memory in enumerate(memories):
            stats, squares = self.ranks.total(
                _statistics, basis, self._evened(model), self.size, plan.fine
            )
            if running is None and not plan.first:
                running = _imagined(model, stats) * memory
            updated, running = online_step(model, running, stats, 1 - 1 / memory)
            # Fading sums are of more particles than they count, but not of more than there are.
            factor = (self.count / running.count).clamp_max(2 - 1 / memory if step > 2 else 1)
            variance = updated.noise.variance / (running.curvature * factor + 1e-9)
            model = _filtered(updated, variance, basis.disc(model.device))
            running = running.moved(model.signals - updated.signals)
            if step < plan.steps - SETTLING:
                model, running = self._fed(model, running)
            if isinstance(model.gain, NormalGain):
                model = _at_gain_one(model, model.gain, stats)
            if basis.spread and not plan.first:
                seen = min(float(squares / stats.count), (WIDEST_SPREAD * basis.shape[0]) ** 2)
                seen += LEAST_SPREAD
                basis = replace(basis, spread=((basis.spread**2 + seen) / 2) ** 0.5)
            yield basis, model, float(stats.log_likelihood / stats.count)

    def _evened(self, model: Model) -> Model:
        weights, used = model.weights.clone(), slice(model.num_classes)
        if not self.discrete:
            shares = weights[used].clamp_min(STARVED / model.num_classes) ** EVENING
            weights[used] = shares * (weights[used].sum() / shares.sum())
        weights[model.num_classes :].clamp_min_(LEAST_EMPTY)
        return replace(model, weights=weights)

    def _fed(self, model: Model, running: Statistics) -> tuple[Model, Statistics]:
        """With the heaviest classes split in two, in place of any that have starved."""
        weights, order = model.weights[: model.num_classes].sort()
        least = (RAREST if self.discrete else STARVED) * weights.mean()
        if not (starved := min(int((weights < least).sum()), len(order) // 2)):
            return model, running
        children, parents = order[:starved], order.flip(0)[:starved]
        source = torch.arange(len(model), device=model.device).index_copy_(0, children, parents)
        model, shares = halved(
            model, source, children, nudged(model.signals[parents], NUDGE, self.random)
        )
        return model, running.selected(source, shares)


def nudged(signals: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """Random steps of about this ``share`` of each coefficient."""
    return signals * torch.as_tensor(random.normal(0, share, signals.shape), device=signals.device)
