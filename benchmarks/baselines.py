"""The plain ways of doing the same jobs, in float32 PyTorch with the same threads."""

import torch
from torch.fft import fft, irfft, rfft
from torch.nn.functional import affine_grid, grid_sample


def direct_bispectrum(rows):
    """The full ``d × d`` matrix of each row."""
    spectrum, index = fft(rows), torch.arange(rows.shape[-1], device=rows.device)
    return (
        spectrum[:, :, None]
        * spectrum[:, None, :]
        * spectrum[:, (index[:, None] + index) % len(index)].conj()
    )


def summed_bispectrum(rows):
    """In chunks that fit a CPU's cache, or that fill a GPU."""
    size = max(1, (40_000_000 if rows.is_cuda else 400_000) // rows.shape[-1] ** 2)
    total = 0
    for chunk in rows.split(size):
        total = total + direct_bispectrum(chunk).sum(0)
    return total


def plain_em(rows, classes, sigma, seed=0, limit=5000):
    """Full-batch EM from a random start, until the signals move by less than ``K · 1e-5``."""
    d, spectra = rows.shape[-1], rfft(rows)
    signals = torch.randn(classes, d, generator=torch.Generator().manual_seed(seed)).to(rows.device)
    weights = rows.new_full((classes,), 1 / classes)
    for _ in range(limit):
        logits = irfft(spectra[:, None] * rfft(signals).conj(), n=d) / sigma**2
        logits += (weights.log() - signals.square().sum(1) / (2 * sigma**2))[:, None]
        posterior = logits.flatten(1).softmax(1).view_as(logits)
        mass = posterior.sum((0, 2)).clamp_min(1e-12)
        updated = irfft((spectra[:, None] * rfft(posterior).conj()).sum(0), n=d) / mass[:, None]
        moved, signals, weights = (
            (updated - signals).norm() / updated.norm(),
            updated,
            mass / len(rows),
        )
        if moved < classes * 1e-5:
            break
    return signals


def pixel_em(images, classes, sigma, angles=72, seed=0):
    """EM over rotated copies of each class, until it gains under 1e-4 nats per image."""
    size, flat = images.shape[-1], images.flatten(1)
    turn = torch.arange(angles, device=images.device) * (2 * torch.pi / angles)
    matrices = torch.stack(
        [turn.cos(), -turn.sin(), 0 * turn, turn.sin(), turn.cos(), 0 * turn], 1
    ).view(-1, 2, 3)
    forth, back = (
        affine_grid(x, [angles, 1, size, size], align_corners=True)
        for x in (matrices, matrices * torch.tensor([[1, -1, 1], [-1, 1, 1]]).to(matrices))
    )
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    views = torch.stack([images[part[:30]].mean(0) for part in order.chunk(classes)])
    weights, last = images.new_full((classes,), 1 / classes), -float("inf")
    while True:
        templates = grid_sample(
            views.expand(angles, -1, -1, -1), forth, align_corners=True
        ).flatten(2)
        logits = (flat @ templates.flatten(0, 1).T).view(
            -1, angles, classes
        ) - templates.square().sum(2) / 2
        logits = (logits / sigma**2 + weights.log()).flatten(1)
        value, posterior = float(logits.logsumexp(1).double().mean()), logits.softmax(1)
        if abs(value - last) < 1e-4:
            return views
        posterior = posterior.masked_fill_(
            posterior < 1e-20, 0
        )  # subnormal numbers would slow it unfairly
        mass, last = posterior.view(-1, classes).sum(0).clamp_min(1e-12), value
        sums = grid_sample(
            (posterior.T @ flat).view(angles, classes, size, size), back, align_corners=True
        )
        views, weights = sums.sum(0) / mass[:, None, None], mass / len(images)
