"""Goodness of fit: what the residuals show that noise would not, and how large it is.

Real rows always misfit a little, so each finding is judged by its size beside the signals. Rows
that vary about their class in a pattern have no one true signal: a missing class, a warp or a poor
maximum leaves the estimate off by up to the size of that pattern.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mra_torch.assumptions.base import SIGNIFICANT
from mra_torch.core.fourier import half_spectrum, samples_of
from mra_torch.core.shifts import degrees_of_freedom
from mra_torch.core.tensors import power
from mra_torch.likelihood.residuals import Residuals
from mra_torch.model import Batch, Model

# A pattern of relative size s is taken as an error of this many s. The true error can reach s, which
# is then two thirds of the three deviations that the verdict promises.
ERROR_PER_SIZE = 0.5
POOR = 0.2  # the size from which the signals are a poor summary of their rows
# The rows looked at, which hold at most this many values: all of a few, and a share of many.
FEWEST_ROWS, SHARE_OF_ROWS, MOST_VALUES = 2000, 1 / 4, 1 << 21
COEFFICIENTS = 64  # the strongest, among which patterns are sought
LEVELS = 16  # bins of the fitted value, in each of which the noise is measured
QUIET = 0.8  # Noise with less than this share of its variance has been squeezed.


@dataclass(frozen=True)
class Misfit:
    """Sizes are relative to the signals less their means."""

    pattern: float  # of the rows' variation about their classes, beyond the noise
    saturation: float  # of what seems to be cut off the signals' extremes
    by_sample: Tensor  # (K, d): the variance of the aligned residuals, over the noise's
    modes: Tensor  # (K, M, C, F): the errors that those two stand for

    @property
    def size(self) -> float:
        return (self.pattern**2 + self.saturation**2) ** 0.5


def misfit_of(model: Model, sample: Batch, count: int, seed: int) -> Misfit:
    """``sample`` is from ``count`` rows."""
    wanted = min(max(FEWEST_ROWS, SHARE_OF_ROWS * count), max(MOST_VALUES / model.dimension, 64))
    residuals = Residuals.of(model, sample[: int(wanted)], seed)
    patterns, cut = _patterns(residuals), _saturation(residuals)[:, None]
    size = _energy(model, model.signals[:, None]) + 1e-300
    pattern, saturation = ((_energy(model, x) / size) ** 0.5 for x in (patterns, cut))
    squares = residuals.by_position(residuals.whitened.square() * residuals.weights).sum(1)
    by_sample = squares / residuals.by_position(residuals.weights > 0).sum(1)
    modes = torch.cat([patterns, cut], 1) * ERROR_PER_SIZE
    return Misfit(pattern, saturation, by_sample[:, : model.row_length], modes)


def _energy(model: Model, modes: Tensor) -> float:
    """Of ``modes (K, M, C, F)`` as rows show them, without their means."""
    shown = power(model.shown(modes)) * degrees_of_freedom(model.row_length, model.device)
    return float(shown[..., 1:].sum())


def _patterns(residuals: Residuals) -> Tensor:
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
    edge = (1 + ratio.sqrt()) ** 2 + SIGNIFICANT * scatter
    modes = model.signals.new_zeros((len(model), 0, *noise.dof.shape))
    if not torch.linalg.cholesky_ex(torch.diag_embed(edge.expand(-1, width)) - covariances)[
        1
    ].any():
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
    modes = modes.new_zeros((len(model), kept, len(strength))).index_copy_(
        2, chosen, found * others
    )
    return modes.unflatten(2, noise.dof.shape) * noise.variance.sqrt()


def _saturation(residuals: Residuals) -> Tensor:
    """``(K, C, F)``: about what is missing from extremes at which the noise is squeezed.

    Clipping flattens noise and signal alike. Counts are quiet where they are low too, but their
    variance follows a straight line.
    """
    model, (samples, means) = residuals.model, residuals.centred()
    fitted = samples_of(residuals.fitted, model.d) + means * residuals.levels
    signals = samples_of(model.signals, model.d)
    signals = signals + (means * residuals.levels).mean(0) * (model.noise.dof[:, :1] == 0)
    low, high = signals.amin((0, 2))[:, None], signals.amax((0, 2))[:, None]
    first = LEVELS * torch.arange(model.channels, device=model.device)[:, None]

    def bins(values: Tensor) -> Tensor:
        scaled = (values - low.to(values)) * (LEVELS / (high - low + 1e-30)).to(values)
        return scaled.clamp_(0, LEVELS - 1).long() + first

    index, regular = bins(fitted).flatten(), residuals.regular.to(samples)
    counts, squares = (
        torch.bincount(index, x.flatten(), LEVELS * model.channels).view(-1, LEVELS).double()
        for x in (regular, samples.square())
    )
    counts = counts + 1e-9
    variance, level = squares / counts, torch.arange(LEVELS, device=model.device).to(counts)
    centre = (counts * level).sum(1, True) / counts.sum(1, True)
    typical = squares.sum(1, True) / counts.sum(1, True)
    slope = (squares * (level - centre)).sum(1, True) / (counts * (level - centre) ** 2).sum(
        1, True
    )
    expected = typical + (slope * (level - centre)).clamp_max(0)
    ratio = variance / expected.clamp_min(1e-300) * (1 + SIGNIFICANT * (2 / counts).sqrt())
    squeezed = (ratio < QUIET) & (counts > 50) & model.noise.fitted.any(1, True)
    # Only a run of such bins that reaches an end of the range counts.
    runs = squeezed | (counts <= 50)
    squeezed &= runs.cumprod(1).bool() | runs.flip(1).cumprod(1).flip(1).bool()
    lost = ((1 - ratio.sqrt()) * squeezed).flatten()[bins(signals)]
    return half_spectrum(lost * (signals - signals.median(2, True).values))
