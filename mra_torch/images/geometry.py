"""Cropping, moving and turning square images about pixel ``size // 2``.

teamtomo's ``torch-fourier-shift`` and ``torch-fourier-rescale`` (0.6) do the first two as well,
but are slower, and the second moves the centre of an odd box.
"""

import math

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import grid_sample


def radii(size: int, device: torch.device) -> Tensor:
    """Each pixel's distance from the centre, which is pixel ``size // 2``."""
    axis = torch.arange(size, dtype=torch.float64, device=device) - size // 2
    return torch.hypot(axis, axis[:, None])


def levelled(images: Tensor) -> tuple[Tensor, Tensor]:
    """Images less their background, which is the mean of their corners, and that background."""
    size = images.shape[-1]
    corners = (radii(size, images.device) >= size / 2).flatten().to(images.dtype)
    rough = images[:, :1, :1]  # taken out first, so that a constant image comes out exactly zero
    images = images - rough
    level = (images.flatten(1) @ (corners / corners.sum()))[:, None, None]
    return images.sub_(level), (rough + level).flatten()


def resample(images: Tensor, size: int) -> Tensor:
    """``(..., H, H)`` cropped or padded in Fourier space to ``size``, about the centre."""
    old, device = images.shape[-1], images.device
    if size == old:
        return images
    axes = (torch.arange(n, dtype=torch.float64, device=device) for n in (size, old))
    new, known = ((axis - len(axis) // 2) / len(axis) for axis in axes)
    top = (min(size, old) - 1) // 2
    frequency = torch.arange(-top, top + 1, dtype=torch.float64, device=device) * (2j * math.pi)
    matrix = ((new[:, None] * frequency).exp() @ (-frequency[:, None] * known).exp()).real / old
    return matrix.to(images.dtype) @ images @ matrix.T.to(images.dtype)


def translation(offsets: Tensor, shape: tuple[int, ...]) -> Tensor:
    """What moving images by ``offsets (n, 2)``, as (y, x), multiplies their ``rfft2`` by."""
    like = {"dtype": offsets.dtype, "device": offsets.device}
    rows = (-2j * math.pi * offsets[:, :1] * torch.fft.fftfreq(shape[0], **like)).exp()
    columns = (-2j * math.pi * offsets[:, 1:] * torch.fft.rfftfreq(shape[1], **like)).exp()
    return rows[:, :, None] * columns[:, None]


def translate(images: Tensor, offsets: Tensor) -> Tensor:
    shape = images.shape[-2:]
    return irfft2(rfft2(images) * translation(offsets.to(images.dtype), shape), s=shape)


def rotate(images: Tensor, angles: Tensor) -> Tensor:
    """``images (n, H, H)``, each turned counter-clockwise by its angle in degrees about ``H // 2``."""
    size = images.shape[-1]
    fine = resample(images, 2 * size)  # on which bicubic interpolation loses no detail
    axis = torch.arange(size, dtype=images.dtype, device=images.device) - size // 2
    points = torch.complex(axis.expand(size, -1), axis[:, None].expand(-1, size))
    turns = (1j * angles.to(images.dtype).deg2rad()).exp()
    turned = torch.view_as_real(points * turns[:, None, None])
    grid = (2 * turned + size) * (2 / (2 * size - 1)) - 1
    return grid_sample(fine[:, None], grid, "bicubic", "border", align_corners=True)[:, 0]
