"""Comparing class averages with known views, whatever their rotation, offset and order."""

import torch
from torch import Tensor
from torch.fft import fftshift, irfft, irfft2, rfft2

from mra_torch.core.shifts import best_shift
from mra_torch.images.bessel import fourier_bessel
from mra_torch.images.geometry import radii, resample, rotate, translate
from mra_torch.metrics.signals import Match, pair_classes, rho

# Angles are found on images this small, in so many rounds with offsets to 1/8 pixel. Tuned.
SEARCH_SIZE, ROUNDS, SUBPIXELS = 33, 4, 8


def _rings(images: Tensor) -> Tensor:
    """Rows ``(n, C, d)`` that a rotation of the images shifts."""
    basis = fourier_bessel(min(images.shape[-1], SEARCH_SIZE), images.device)
    return irfft(basis(resample(images, basis.size)), n=2 * basis.shape[1] - 1, norm="ortho")


def _centres(images: Tensor) -> Tensor:
    """The centres of the images' energy, as offsets ``(n, 2)``."""
    axis = torch.arange(images.shape[-1], device=images.device) - images.shape[-1] // 2
    energy = images.square() / images.square().sum((1, 2), True).clamp_min(1e-30)
    return torch.stack([(energy.sum(2) * axis).sum(1), (energy.sum(1) * axis).sum(1)], 1)


def _best_offsets(images: Tensor, templates: Tensor) -> Tensor:
    size = images.shape[-1]
    fits = fftshift(irfft2(rfft2(templates) * rfft2(images).conj(), s=(size, size)), (1, 2))
    best = resample(fits, SUBPIXELS * size).flatten(1).argmax(1)
    side = SUBPIXELS * size
    return (torch.stack([best // side, best % side], 1) - side // 2) / SUBPIXELS


def match_images(estimate: Tensor, truth: Tensor, *, translations: bool = False) -> Match:
    """`match` for images ``(K, H, H)``, inside the inscribed disc. Its ``shifts`` are degrees."""
    scale = truth.abs().max()
    estimate, truth = (estimate.to(truth.device) / scale).float(), (truth / scale).float()
    disc = radii(truth.shape[-1], truth.device) < truth.shape[-1] / 2
    centre = _centres(truth) * translations
    moved = translate(estimate, -_centres(estimate * disc)) if translations else estimate
    ours, theirs = _rings(moved), _rings(translate(truth, -centre))
    costs = torch.stack([rho(x, ours, fractional=True, channels=True) for x in theirs])
    order = pair_classes(costs.square())
    for _ in range(ROUNDS if translations else 1):
        angles = best_shift(theirs, ours[order], fractional=True) * (360 / ours.shape[-1])
        aligned = rotate(moved[order], angles)
        if translations:
            centre = _best_offsets(aligned, truth)
            aligned, theirs = translate(aligned, centre), _rings(translate(truth, -centre))
    distances = ((aligned - truth) * disc).flatten(1).norm(dim=1)
    error = float(distances.norm() / (truth * disc).norm())
    return Match(order, angles, aligned * scale, distances * scale, error)
