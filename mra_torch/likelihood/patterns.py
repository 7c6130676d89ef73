"""The ways in which aligned rows vary about their class, beyond the noise."""

from dataclasses import replace

import torch
from torch import Tensor

from mra_torch.core.fourier import half_spectrum
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import power
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model

DEVIATIONS = 5.0  # of the largest eigenvalue, which chance reaches once in a million
COEFFICIENTS = 64  # the strongest, among which patterns are sought


def patterns(residuals: Residuals) -> Tensor:
    """``(K, M, C, F)``: the principal components of the aligned residuals that stand out from noise.

    Each is one deviation long. Noise alone has eigenvalues up to the Marchenko–Pastur edge.
    """
    model, noise = residuals.model, residuals.model.noise
    strength = model.weights @ (power(model.signals) * noise.precision).flatten(1)
    strength[:: noise.dof.shape[1]] = 0
    chosen = strength.topk(min(COEFFICIENTS, int(strength.count_nonzero()))).indices
    root = degrees_of_freedom(model.d, model.device).sqrt().expand_as(noise.dof).flatten()[chosen]
    values = residuals.whitened * residuals.weights.sqrt()
    level = max(1.0, float(values.square().sum() / (residuals.weights > 0).sum()))
    aligned = residuals.aligned(half_spectrum(values)).flatten(1)[:, chosen] * root.to(values)
    aligned, width = torch.view_as_real(aligned).flatten(1) / level**0.5, 2 * len(chosen)
    members = [aligned[residuals.labels == k] for k in range(len(model))]
    counts = strength.new_tensor([max(len(x), 1) for x in members])[:, None]
    covariances = torch.stack([x.T @ x for x in members]).double() / counts[..., None]
    ratio = width / counts
    # The largest eigenvalue scatters about that edge by Tracy and Widom's law.
    scatter = (1 + ratio.sqrt()) ** (4 / 3) * (ratio + 1e-9) ** (-1 / 6) * counts ** (-2 / 3)
    edge = (1 + ratio.sqrt()) ** 2 + DEVIATIONS * scatter
    modes = model.signals.new_zeros((len(model), 0, *noise.dof.shape))
    beyond = torch.linalg.cholesky_ex(torch.diag_embed(edge.expand(-1, width)) - covariances).info
    if not beyond.any():  # which is far quicker to learn than the eigenvalues
        return modes
    eigenvalues, vectors = torch.linalg.eigh(covariances)
    # A true variance of 1 + s shows as (1 + s) (1 + ratio / s).
    middle = (eigenvalues - 1 - ratio) / 2
    excess = (middle + (middle.square() - ratio).clamp_min(0).sqrt()) * (eigenvalues > edge)
    kept = int((eigenvalues > edge).sum(1).max())
    parts = (vectors * (excess.clamp_min(0) * level).sqrt()[:, None]).mT[:, width - kept :]
    found = torch.view_as_complex(parts.unflatten(2, (-1, 2)).contiguous()) / root
    # Strong coefficients stand for the others, which were not looked at.
    others = (strength.sum() / strength[chosen].sum()).sqrt()
    modes = modes.new_zeros((len(model), kept, len(strength)))
    modes.index_copy_(2, chosen, found * others)
    return modes.unflatten(2, noise.dof.shape) * noise.variance.sqrt()


def explains(model: Model, rows: Batch) -> bool:
    """Whether the classes leave no pattern in ``rows``, as a class that holds two signals would."""
    return not patterns(Residuals.of(model, rows, seed=0)).numel()


def halved(model: Model, source: Tensor, children: Tensor, steps: Tensor) -> tuple[Model, Tensor]:
    """The classes ``source``, in which the ``children`` are copies, and each one's share of its weight.

    A child and its parent part by ``steps`` to either side.
    """
    split, shares = model.select(source), source.bincount()[source].to(model.weights).reciprocal()
    split.signals.index_add_(0, children, steps).index_add_(0, source[children], -steps)
    weights = split.weights * shares
    return replace(split, weights=weights / weights.sum()), shares


def split(model: Model, rows: Batch) -> Model | None:
    """With a class cut in two along the strongest pattern in ``rows``, if there is one."""
    if not (modes := patterns(Residuals.of(model, rows, seed=0))).numel():
        return None
    sizes = (power(modes[:, -1]) * model.noise.precision).sum((1, 2))
    count, everyone = model.num_classes, torch.arange(len(model), device=model.device)
    parent = (model.weights * sizes.square())[:count].argmax(0, keepdim=True)
    source = torch.cat([everyone[:count], parent, everyone[count:]])
    grown = halved(model, source, source.new_tensor([count]), modes[parent, -1])[0]
    return grown.with_group(model.group)
