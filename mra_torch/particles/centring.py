"""Finding where in its box each particle lies."""

from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.basis.base import Score
from mra_torch.basis.pixels import PixelBasis, stencil
from mra_torch.particles.stack import Stack

# Tuned: so many images are tried this many pixels off centre, and must gain so many nats.
TEST_IMAGES, TEST_STEP, OFF_CENTRE_NATS = 1000, 1.5, 20.0
FIRST_SPREAD = 1 / 20  # of the box, before any offset is known: about a picker's error


def is_off_centre(stack: Stack, pixels: PixelBasis, score: Score) -> bool:
    """Whether some spread of offsets explains the images better than none."""
    images = torch.cat(stack.images[: -(-TEST_IMAGES // len(stack.images[0]))])[:TEST_IMAGES]
    values = pixels.scores_around(images, TEST_STEP, score)
    distances = stencil(TEST_STEP, images.device).square().sum(1)
    priors = torch.stack([(-distances / (2 * spread**2)).log_softmax(0) for spread in (0.7, 1.5)])
    gains = (values[:, None] + priors).logsumexp(2) - values[:, distances == 0]
    return float(gains.sum(0).max()) > OFF_CENTRE_NATS


def on_the_mean(stack: Stack, noise: Tensor) -> Stack:
    """Centred on the rotational mean of all images, which sharpens as they are centred."""
    for _ in range(3):
        mean = torch.zeros_like(stack.coefficients[0][0])
        mean[:, 0] = sum(x[:, :, 0].sum(0) for x in stack.coefficients) / len(stack)
        finder = stack.basis.images((mean / noise)[None])[0]
        pixels = replace(stack.pixels, finder=finder, spread=FIRST_SPREAD * stack.basis.size)
        stack = Stack(stack.images, tuple(map(pixels.first_offsets, stack.images)), pixels)
    return stack


def on_the_classes(stack: Stack, pixels: PixelBasis, score: Score, step: float) -> Stack:
    chunks = zip(stack.images, stack.offsets, strict=True)
    offsets = tuple(pixels.better_offsets(x, old, step, score) for x, old in chunks)
    # A posterior mean is closer to zero than the truth, by about half a pixel's deviation.
    spread = float(torch.cat(offsets).square().mean() + 0.25) ** 0.5
    return Stack(stack.images, offsets, replace(pixels, spread=spread))
