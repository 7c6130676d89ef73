"""Rows as a `Mixture` has scored them, and what their posterior says about each."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import rfft
from torch.nn.functional import pad

from mra_torch.assumptions.reflections import reflect
from mra_torch.core.shifts import real_irfft


class Scored(NamedTuple):
    """The log density of n rows with each class, reflection and shift is ``logits + constant``."""

    logits: Tensor  # (n, K, M, G)
    constant: Tensor  # (n,)
    gains: Tensor | float  # (n, K, M, G): the posterior mean of each row's gain
    rows: Tensor  # (n, C, d), finite in their gaps
    present: Tensor  # (n, C, d)
    signals: Tensor  # (K, C, length)
    elements: list[tuple[bool, bool]]  # whether each reflection is mirrored, and negated
    leading: torch.Size  # the axes that n stands for

    @property
    def posterior(self) -> Tensor:
        return self.logits.flatten(1).softmax(1).view_as(self.logits)

    def shaped(self, values: Tensor) -> Tensor:
        return values.reshape(self.leading + values.shape[1:])

    def _turns(self, weights: Tensor) -> Tensor:
        return rfft(weights)[..., None, : self.signals.shape[-1] // 2 + 1]

    def _reflected(self, coefficients: Tensor, element: tuple[bool, bool]) -> Tensor:
        return reflect(coefficients, *element, self.signals.shape[-1], self.rows.shape[-1])

    def clean(self, baseline: bool) -> Tensor:
        """``(n, C, length)``: the rows without their noise, and what lies beyond their ends."""
        variants = torch.stack([self._reflected(rfft(self.signals), x) for x in self.elements], 1)
        turns = self._turns(self.posterior * self.gains)
        clean = real_irfft((variants * turns).sum((1, 2)), n=self.signals.shape[-1])
        if not baseline:
            return clean
        left = (self.rows - clean[..., : self.rows.shape[-1]]) * self.present
        return clean + left.sum(2, True) / self.present.sum(2, True).clamp_min(1)

    def aligned(self, filling: Tensor | None) -> Tensor:
        """``(n, C, length)``, with ``filling`` where a row shows nothing."""
        rows, extra = self.rows, (0, self.signals.shape[-1] - self.rows.shape[-1])
        if filling is not None:
            rows = pad(rows, extra).where(pad(self.present, extra), filling)
        back = rfft(rows)[:, None] * self._turns(self.posterior.sum(1)).conj()
        aligned = torch.stack(
            [*map(self._reflected, back.unbind(1), self.elements, strict=True)]
        ).sum(0)
        return real_irfft(aligned, n=self.signals.shape[-1])
