"""Simulated particle images: views of a built-in molecule, and noisy rotated copies of any views."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from mra_torch.core.devices import CPU, chunk_rows, generator, normal
from mra_torch.core.errors import InputError
from mra_torch.core.limits import MAX_BOX, MAX_CLASSES, check_count, check_memory, check_range
from mra_torch.core.tensors import as_tensor
from mra_torch.images.geometry import rotate, translate
from mra_torch.simulation.flaws import colour
from mra_torch.simulation.rows import check_weights

DOMAINS, BLOBS_PER_DOMAIN = 9, 40


def _rotations(count: int, random: torch.Generator) -> Tensor:
    """Uniformly random orthogonal matrices."""
    q, r = torch.linalg.qr(normal((count, 3, 3), random))
    return q * r.diagonal(dim1=1, dim2=2).sign()[:, None]


def particle_views(count: int, size: int = 65, seed: int = 0) -> Tensor:
    """Random projections ``(count, size, size)`` of a lumpy molecule made of Gaussian blobs."""
    count = check_count("the number of views", count, 1, MAX_CLASSES)
    size = check_count("size", size, 8, MAX_BOX)
    shape = generator(0, 6)
    centres = torch.nn.functional.normalize(normal((DOMAINS, 1, 3), shape), dim=2) * 0.36
    blobs = (centres + 0.1 * normal((DOMAINS, BLOBS_PER_DOMAIN, 3), shape)).flatten(0, 1)
    places = (blobs - blobs.mean(0)) @ _rotations(count, generator(seed, 7))[..., :2]
    axis = (torch.arange(size, dtype=torch.float32, device=CPU) - size // 2) / (size / 2)
    y, x = (-((places[..., None] - axis) / 0.045).square() / 2).exp().unbind(2)
    views = y.mT @ x
    return views / views.square().mean().sqrt()


def project(volume: Any, count: int, seed: int = 0) -> Tensor:
    """Random projections ``(count, H, H)`` of a cubic map."""
    values = as_tensor(volume, "the volume").float().cpu()
    matrices = torch.nn.functional.pad(_rotations(count, generator(seed, 7)), (0, 1))
    grids = (affine_grid(x[None], [1, 1, *values.shape], align_corners=True) for x in matrices)
    turned = (grid_sample(values[None, None], grid, align_corners=True) for grid in grids)
    return torch.stack([x[0, 0].sum(0) for x in turned])


@dataclass(frozen=True)
class ImageSample:
    """Images with the truth about each."""

    images: Tensor
    angles: Tensor  # degrees, counter-clockwise
    offsets: Tensor  # (n, 2): pixels, as (y, x)
    labels: Tensor  # -1 for empty picks


def simulate_images(
    views: Any,
    n: float,
    snr: float,
    weights: Any = None,
    seed: int = 0,
    *,
    max_offset: float = 0.0,
    empty: float = 0.0,
    noise_correlation: float = 0.0,
) -> ImageSample:
    """Rotate, move and add noise to ``views (K, H, H)``.

    ``snr`` is the views' mean squared pixel over the noise's variance. Offsets are uniform within
    ``±max_offset`` pixels, and a share ``empty`` of the images holds only noise.
    """
    views, n = as_tensor(views, "views").float(), check_count("n", n, 1)
    if views.ndim != 3 or views.shape[1] != views.shape[2]:
        raise InputError(f"Expected square views of shape (K, H, H), got {tuple(views.shape)}.")
    device, size = views.device, views.shape[-1]
    check_memory(f"Simulating {n:,} images", 4.0 * n * size**2, device, "Lower n.")
    sigma = float(views.square().mean() / check_range("snr", snr, 1e-9)) ** 0.5
    correlation = check_range("noise_correlation", noise_correlation, -0.999, 0.999)
    random = generator(seed, 8)
    draws = torch.rand(5, n, generator=random, dtype=torch.float64, device=CPU).to(device)
    edges = check_weights(weights, len(views)).cumsum(0)[:-1].to(device)
    labels = torch.bucketize(draws[0], edges, right=True)
    angles, offsets = 360 * draws[1], (2 * draws[2:4].T - 1) * check_range("max_offset", max_offset)
    present = draws[4] >= check_range("empty", empty, 0, 1)
    images = views.new_empty((n, size, size))
    for rows in torch.arange(n, device=device).split(chunk_rows(size**2, device)):
        clean = rotate(views[labels[rows]], angles[rows]) * present[rows, None, None]
        noise = colour(colour(normal(clean.shape, random, device), correlation).mT, correlation).mT
        images[rows] = (translate(clean, offsets[rows]) if max_offset else clean) + sigma * noise
    return ImageSample(images, angles, offsets, torch.where(present, labels, -1))
