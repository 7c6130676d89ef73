"""How wide the classes are, and how fine."""

import torch
from torch import Tensor

from mra_torch.core.tensors import add_at, power
from mra_torch.images.disc import Disc
from mra_torch.images.geometry import radii
from mra_torch.model import Model
from mra_torch.particles.wiener import by_ring

# The disc reaches this much beyond the radius that holds this share of the classes' detail. Tuned.
MARGIN, SHARE_INSIDE = 1.2, 0.975
LEAST_DIAMETER = 0.25  # of the box
# A ring is in use if it has this SNR in a class, or this share of the strongest ring's. Sharper
# classes then reach so many times as far. Tuned.
CLEAR, WEAKEST, SHARPENING = 20, 0.01, 2.5


def diameter(model: Model, disc: Disc, corrected: bool) -> float:
    """As a share of the box. If ``corrected`` for a CTF, the lowest frequencies are mostly noise."""
    detail = disc.bessel.images(model.signals * disc.cycles ** (corrected / 2)).square()
    detail = (model.weights[:, None, None] * detail).sum(0)
    rings = (radii(disc.width, disc.device) * 4).long()
    sums, areas = (add_at(rings, x, 4 * disc.width) for x in (detail, torch.ones_like(detail)))
    # What is left near the rim is noise, and is as strong everywhere.
    rim = slice(round(1.8 * disc.width), 2 * disc.width - 1)
    inside = (sums - areas * sums[rim].sum() / areas[rim].sum())[: rim.stop].cumsum(0)
    if not inside[-1] > 0:
        return disc.width / disc.size
    radius = (int((inside >= SHARE_INSIDE * inside[-1]).int().argmax()) + 1) / 4
    return min(max(2 * MARGIN * radius / disc.size, LEAST_DIAMETER), 1)


def band(model: Model, disc: Disc, gram: Tensor, particles: float) -> float:
    """The cycles per box that are worth steering by, from first classes of so many ``particles`` in all.

    Beyond the signal of a smooth particle, classes would learn noise and hold on to it.
    """
    shares = model.weights / model.num_classes
    energy = shares @ by_ring(power(model.signals) * model.noise.precision * gram, disc)
    snr = particles * energy / by_ring(torch.ones_like(gram), disc)[0].clamp_min(1)
    in_use = snr >= (WEAKEST * snr.max()).clamp_max(CLEAR)
    return SHARPENING * int(in_use.nonzero()[-1]) * disc.size / disc.width
