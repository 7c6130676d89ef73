"""From the last pass's sums to filtered averages, with their errors."""

import math

import torch
from torch import Tensor

from mra_torch.core.tensors import power
from mra_torch.images.bessel import BAND
from mra_torch.images.disc import Disc
from mra_torch.images.geometry import radii, resample
from mra_torch.particles.averaging import Sums
from mra_torch.particles.deconvolution import deconvolved
from mra_torch.particles.wiener import by_ring, signal_power
from mra_torch.results.summary import Estimate

LEAST_SHARPNESS = 0.2  # Coefficients that alignment blurs more are next to nothing but noise.
LEAST_GAIN = 0.1  # The filter underrates faint rings, and a later sharpening needs them. Tuned.
# Between these shares of the radius, the expected signal falls to this share. Tuned.
EDGE, OUTSIDE = (0.85, 1.05), 0.02
SLOWEST_FALL = 0.7  # of the power from one ring to the next, beyond the band


def _inside(on: Disc, steering: Disc) -> Tensor:
    """``(width, width)``: 1 in the disc that steered, and falling to 0 about its edge."""
    distance = radii(on.width, on.device) / (on.size * steering.width / steering.size / 2)
    return ((EDGE[1] - distance) / (EDGE[1] - EDGE[0])).clamp(0, 1).float()


def _beyond_the_band(signal: Tensor, on: Disc) -> Tensor:
    """``(K, 1, 1)``: the power of the rings that would follow, shared out among the coefficients."""
    sizes = by_ring(torch.ones_like(signal[:1]), on)
    last = int(BAND * on.width / 2 - 0.5)  # the last whole ring
    rings = by_ring(signal, on)
    ratio = (
        (rings[:, last].sum() / (rings[:, last - 2].sum() + 1e-300)).sqrt().clamp_max(SLOWEST_FALL)
    )
    return (rings[:, last] * ratio / (1 - ratio) / sizes.sum())[:, None, None]


def estimated(
    sums: Sums, on: Disc, steering: Disc, used: Tensor, scale: float, count: int
) -> Estimate:
    """Of the ``used`` classes, in that order, from ``count`` particles."""
    aligned, mass, dof = sums.aligned.sum(0), sums.mass.sum(0) + 1e-9, on.bessel.dof
    left = (sums.squares - (power(aligned) / mass).sum(0)).maximum(1e-9 * sums.squares)
    noise = (left / max(count - len(mass), 1)).clamp_min(1e-30)
    # Doubt about the poses costs information. Where a class steers, it feeds its own noise back too.
    blurred = (-2 * (math.pi * on.cycles / on.box) ** 2 * sums.blur / count).exp()
    sharpness = (sums.sharpness / (sums.totals[:, None] + 1e-9))[used, None] * blurred**2
    sharpness = sharpness.clamp(LEAST_SHARPNESS, 1).where(on.cycles <= steering.band, 1)
    plain, variance = (aligned / mass)[used], noise / mass[used]
    signal = signal_power(plain, variance, on)
    gain = signal / (signal + variance)
    # Beyond the particle's disc there is little, so only what stands far above the noise is kept.
    inside, outer = _inside(on, steering), OUTSIDE * signal / (OUTSIDE * signal + variance)
    squares = None if sums.rings is None else sums.rings[used]
    filters = gain.clamp_min(LEAST_GAIN), outer
    solved = (deconvolved(aligned[used], mass[used], x, squares, on) for x in filters)
    within, beyond = map(on.bessel.images, solved)
    mean_gain = ((sums.gains[0] + 1) / (sums.gains[1] + 1))[used, None, None]
    images = on.restored(torch.lerp(beyond, within, inside)) * mean_gain

    kept = power(plain * gain)
    blur, tail = kept * (1 / blurred.clamp_min(0.5) - 1).square(), _beyond_the_band(kept, on)
    errors = variance * gain * (1 - gain + gain / sharpness**2) + blur
    within, beyond = (on.bessel.variances(x + tail) for x in (errors, variance * outer))
    errors = resample(on.padded(torch.lerp(beyond, within, inside)), on.box).clamp_min(0)
    stderr = errors.sqrt() * mean_gain * (on.size / on.box)
    sigma = ((noise * dof).sum() / dof.sum()).sqrt() * scale
    rings = on.cycles.round().long().flatten()
    powers = (torch.stack([kept, variance]) * dof).flatten(2)
    by_cycles = powers.new_zeros((2, len(plain), int(rings.max()) + 1)).index_add_(2, rings, powers)
    error = float(stderr.norm() / images.norm().clamp_min(1e-300))
    snr = by_cycles[0] / by_cycles[1].clamp_min(1e-300)
    images = images * scale + sums.background[0] / sums.background[1]
    return Estimate(images, stderr * scale, sigma[None], snr, error)
