"""How wide the classes are."""

import torch

from mra_torch.core.tensors import add_at
from mra_torch.images.disc import Disc
from mra_torch.images.geometry import radii
from mra_torch.model import Model

# The disc reaches this much beyond the radius that holds this share of the classes' detail. Tuned.
MARGIN, SHARE_INSIDE = 1.2, 0.975
NARROWEST = 0.25  # of the box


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
    return min(max(2 * MARGIN * radius / disc.size, NARROWEST), 1)
