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


def em_from(rows, signal, shares, sigma, limit=1500):
    """EM for one signal and its shifts' probabilities, from these, until it moves by under 1e-5."""
    points = torch.arange(len(signal), device=rows.device)
    orbit = (points - points[:, None]) % len(signal)
    for _ in range(limit):
        posterior = torch.addmm(shares.log(), rows, signal[orbit].T / sigma**2).softmax(1)
        sums = torch.zeros_like(signal).index_add_(
            0, orbit.flatten(), (posterior.T @ rows).flatten()
        )
        old, signal, shares = signal, sums / len(rows), posterior.mean(0)
        if (signal - old).norm() < 1e-5 * signal.norm():
            break
    return signal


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


def pass_by_fft(rows, signals):
    """One E and M step, on rows that fit the cache. The quicker of two ways is a bare pass."""
    spectra = rfft(rows)[:, None]
    logits = irfft(spectra * rfft(signals).conj(), n=rows.shape[-1])
    return (spectra * rfft(logits.flatten(1).softmax(1).view_as(logits)).conj()).sum(0)


def pass_by_matrix(rows, signals):
    shifted = signals.repeat(1, 2).unfold(1, rows.shape[-1], 1)[:, 1:].flatten(0, 1)
    return (rows @ shifted.T).softmax(1).T @ rows


def woody(rows, rounds=10):
    """Align each row to the running average by cross-correlation, without wrapping, and repeat."""
    d, rows = rows.shape[-1], rows - rows.mean(1, True)
    average, points = rows.mean(0), torch.arange(d)
    for _ in range(rounds):
        lags = irfft(rfft(rows, 2 * d) * rfft(average, 2 * d).conj()).argmax(1)
        lags = (lags + d) % (2 * d) - d
        source = points + (lags - lags.float().mean().round().long())[:, None]
        inside = (source >= 0) & (source < d)
        average = (rows.gather(1, source.clamp(0, d - 1)) * inside).sum(0) / inside.sum(0)
    return average


def cyclic_k_shape(rows, classes, limit=100):
    """k-Shape (Paparrizos and Gravano) with cyclic normalised cross-correlation. Returns labels."""
    d, points = rows.shape[-1], torch.arange(rows.shape[-1], device=rows.device)
    rows = torch.nn.functional.normalize(rows - rows.mean(1, True))
    labels = torch.randint(classes, (len(rows),), device=rows.device)
    lags, shapes = labels.new_zeros((len(rows), classes)), rows.new_zeros((classes, d))
    for _ in range(limit):
        for k in labels.unique():
            members = rows.gather(1, (points + lags[:, k, None]) % d)[labels == k]
            shape = torch.linalg.svd(members, full_matrices=False)[2][0]
            shapes[k] = shape * (members @ shape).sum().sign()
        best, lags = irfft(rfft(rows)[:, None] * rfft(shapes).conj(), n=d).max(2)
        labels, old = best.argmax(1), labels
        if torch.equal(labels, old):
            break
    return labels
