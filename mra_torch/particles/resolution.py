"""Each class's resolution, from the ring correlation between the averages of two halves of it.

Both halves were aligned to one class, so their noise agrees wherever that class steered them. Only
other frequencies count.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from mra_torch.basis.disc import DiscBasis
from mra_torch.basis.offsets import NARROW
from mra_torch.core.tensors import power
from mra_torch.data.ranks import Ranks
from mra_torch.images.disc import Disc
from mra_torch.model import Model
from mra_torch.particles.averaging import Sums, summed
from mra_torch.particles.wiener import by_ring

THRESHOLD = 0.143  # Rosenthal and Henderson, 2003
DEVIATIONS = 1.7  # which chance reaches once in twenty


def _agreed(sums: Sums, on: Disc, band: float) -> Tensor:
    """``(K,)``: the cycles per box to which the halves agree, or NaN if that is not beyond ``band``."""
    halves = sums.aligned / (sums.mass * sums.squares + 1e-30).sqrt()
    first, second = halves * (on.cycles > band + on.size / on.width / 2)
    products = (
        (first * second.conj()).real,
        power(first),
        power(second),
        power(first) * power(second),
    )
    by_rings = torch.stack([by_ring(x, on) for x in products])
    free, rings = by_rings[1].any(0), torch.arange(by_rings.shape[2], device=on.device)
    shared, ours, theirs, chance = 3 * avg_pool1d(by_rings, 3, 1, 1)  # One ring is too few values.
    # In a round class only a few coefficients count, and they can agree by chance.
    agrees = (
        shared > (THRESHOLD**2 * ours * theirs).maximum(DEVIATIONS**2 * chance).sqrt()
    ) | ~free
    last = (rings * (agrees.cumprod(1).bool() & free)).amax(1).double()
    return (last * on.size / on.width).where(last > 0, math.nan)


def resolution(ranks: Ranks, basis: DiscBasis, model: Model, full: DiscBasis, sums: Sums) -> Tensor:
    """``(K,)``, in Å or pixels. If a class ends within the band, all are aligned again in less of it."""
    on, used = basis.disc(model.device), slice(model.num_classes)
    cycles = _agreed(sums, full.disc(model.device), on.band)[used]
    if cycles.isnan().any():
        band = NARROW[-1].band * on.band
        noise = replace(model.noise, dof=model.noise.dof * (on.cycles <= band))
        sums = ranks.total(summed, basis, basis, replace(model, noise=noise), NARROW)
        cycles = cycles.where(~cycles.isnan(), _agreed(sums, on, band)[used])
    return basis.shape[0] * (basis.pixel_size or 1) / cycles
