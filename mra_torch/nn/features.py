"""Shift-invariant features for a network."""

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_range
from mra_torch.invariants.tables import Table, table
from mra_torch.nn.layer import RowLayer, invariants

# The selection keeps triples with a factor at one of this many lowest frequencies. One would
# determine a generic signal; more survive a weak coefficient.
ANCHORS = 3


def _selection(entries: Table, neighbours: bool) -> tuple[np.ndarray, np.ndarray]:
    """The pairs, and the triples ``(j, k, −j − k)`` with ``j ≤ ANCHORS``, each once.

    With ``neighbours``, each channel is tied only to the next few, which ties them all.
    """
    d, channels, pairs = entries.d, entries.channels, entries.by_order[2]
    if neighbours:
        pairs = pairs[(pairs[:, 0] - pairs[:, 1] + ANCHORS) % channels <= 2 * ANCHORS]
        own = np.tile(np.arange(channels), 2)
        of_channels = np.column_stack([(own + np.arange(2).repeat(channels)) % channels, own, own])
    else:
        of_channels = np.indices([channels] * 3).reshape(3, -1).T
    j, k, which = np.indices((min(ANCHORS, d - 1), d, len(of_channels))).reshape(3, -1)
    triples = np.column_stack([j + 1, k, (-j - 1 - k) % d]) * channels + of_channels[which]
    return pairs, triples[np.unique(np.minimum(*entries.keys(triples)), return_index=True)[1]]


class Invariants(RowLayer):
    """The mean, power spectrum and bispectrum as real features: ``(..., d)`` to ``(..., output_size)``.

    Parameters
    ----------
    sigma
        A known noise level, whose bias is taken out of the power spectrum. The triples have none,
        because those with a factor at frequency 0 are left out: they repeat the other features.
    selective
        Keep O(C d) products, not about ``C³ d² / 12``. With ``"frequencies"``, every combination
        of channels is kept, which is O(C³ d).
    fractional
        Keep only what fractional shifts leave unchanged too.
    normalize
        Divide each row by its deviation, add the logarithm of that as a feature, and take the cube
        root of large values. Features are then of order one in any units. Without it they are the
        plain products, and can be averaged over rows.
    """

    index: Tensor
    imaginary: Tensor
    is_power: Tensor

    def __init__(
        self,
        d: int,
        channels: int | None = None,
        *,
        sigma: float | None = None,
        selective: bool | str = False,
        fractional: bool = False,
        normalize: bool = True,
    ) -> None:
        super().__init__(d, channels)
        self.sigma = None if sigma is None else check_range("Invariants' sigma", sigma)
        self.selective, self.fractional, self.normalize = selective, fractional, normalize
        count = self.channels or 1
        low = table(self.d, count, 2)
        if isinstance(selective, str) and selective != "frequencies":
            raise InputError(
                f"Invariants expected selective to be a bool or 'frequencies', got {selective!r}."
            )
        if selective:
            pairs, triples = _selection(low, neighbours=selective != "frequencies")
        else:
            pairs, triples = low.by_order[2], table(self.d, count, 3).by_order[3]
        pairs = np.pad(pairs, ((0, 0), (0, 1)), constant_values=low.size)
        index = np.concatenate([pairs, triples])
        index = index[(index >= count).all(1)]
        if fractional:
            index = index[low.survival_of(index) == 1]
        self.constant("index", index)
        is_complex = (np.sort(index, 1) != np.sort(low.negated[index], 1)).any(1)
        self.constant("imaginary", np.flatnonzero(is_complex))
        is_power = (index[:, 2] == low.size) & (index[:, 1] == low.negated[index[:, 0]])
        self.constant("is_power", is_power)
        self.output_size = count * (1 + normalize) + len(index) + len(self.imaginary)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.rows(x)
        mean = rows.mean(-1, True)
        rows, scale = rows - mean, torch.ones_like(mean)
        if self.normalize:
            # The second term keeps the rounding errors of a constant row from being magnified.
            variance = rows.square().mean(-1, True) + 1e-8 * mean.square()
            if (
                self.fractional and self.d % 2 == 0
            ):  # Such shifts change the power at frequency d/2.
                last = (rows[..., ::2] - rows[..., 1::2]).mean(-1, True) / 2
                variance = (variance - last.square()).maximum(1e-6 * variance)
            scale = torch.where(variance > 0, variance, 1).sqrt()
        values = invariants(rows / scale, self.index)
        real, imag = values.real.movedim(0, -1), values.imag.movedim(0, -1)
        if self.sigma is not None:
            bias = (self.sigma / scale[..., 0]).square().clamp_max(1e12)
            real = real - bias.index_select(-1, self.index[:, 0] % scale.shape[-2]) * self.is_power
        first = mean[..., 0]
        if self.normalize:
            shrink = torch.addcmul(1 + real * real, imag, imag).log().mul(-1 / 3).exp()
            real, imag = real * shrink, imag * shrink
            first = torch.cat([(mean / scale).asinh(), scale.log10()], -2)[..., 0]
        return torch.cat([first, real, imag.index_select(-1, self.imaginary)], -1)

    def extra_repr(self) -> str:
        names = ("sigma", "selective", "fractional", "normalize")
        options = (f"{name}={getattr(self, name)}" for name in names)
        return ", ".join([super().extra_repr(), *options, f"output_size={self.output_size}"])
