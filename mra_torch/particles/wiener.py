"""The Wiener filter: each coefficient of an average, times the share of its power that is signal."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from mra_torch.core.tensors import power
from mra_torch.images.disc import Disc

# A coefficient is judged with so many of its angular neighbours, and as if so many more had shown
# its ring to be even. Tuned.
NEIGHBOURS, EVEN = 3, 6


def rings_of(disc: Disc) -> Tensor:
    """``(Q, M)``: each function's ring, in whole cycles per diameter."""
    return (disc.bessel.zeros / math.pi).round().long()


def by_ring(values: Tensor, disc: Disc) -> Tensor:
    """``values (K, Q, M)``, summed over each ring's degrees of freedom."""
    members = rings_of(disc).view(-1, 1) == torch.arange(disc.width // 2 + 1, device=values.device)
    return (values * disc.bessel.dof).flatten(1) @ members.to(values)


def signal_power(averages: Tensor, variance: Tensor, disc: Disc) -> Tensor:
    """``(K, Q, M)``: what all classes show about each coefficient, at each class's level on its ring."""
    rings, weights = rings_of(disc), variance**-2 * (disc.bessel.dof > 0)
    excess = weights * (power(averages) - variance)
    on_rings, total = by_ring(excess, disc), by_ring(weights, disc) + 1e-300
    shared = (on_rings.sum(0) / total.sum(0)).clamp_min(0)
    own = ((on_rings / total + shared) / 2).maximum(shared / 4)
    # The functions that do not turn hold what all views share, so they are judged apart.
    sums = torch.stack([excess.sum(0), weights.sum(0)])
    sums[..., 1:] = avg_pool1d(sums[..., 1:], NEIGHBOURS, 1, NEIGHBOURS // 2)
    shape = (sums[0] / (sums[1] * shared[rings] + 1e-300)).clamp(0, 1e6)
    classes = NEIGHBOURS * len(averages)
    return own[:, rings] * (classes * shape + EVEN) / (classes + EVEN)
