"""A loss between sets of signals."""

import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.metrics.signals import pair_classes, rho
from mra_torch.nn.layer import checked


class RhoLoss(torch.nn.Module):
    """``Σ ρ²`` between sets of signals ``(..., K, d)``, whose classes are paired at least cost.

    Parameters
    ----------
    channels
        With ``channels=C``, sets are ``(..., K, C, d)``.
    relative
        Divide by the target's squared norm.
    fractional
        Minimise over real shifts.
    reduction
        ``"mean"``, ``"sum"`` or ``"none"``, over the leading axes.
    """

    def __init__(
        self,
        channels: int | None = None,
        *,
        relative: bool = False,
        fractional: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise InputError(
                f"RhoLoss expected reduction to be mean, sum or none, got {reduction!r}."
            )
        self.channels, self.reduction = channels, reduction
        self.relative, self.fractional = relative, fractional

    def _sets(self, x: Tensor, shape: tuple[int | str, ...]) -> Tensor:
        x = checked(self, x, shape)
        x = x if self.channels else x[..., None, :]
        return x if x.ndim > 2 else x[None]

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        leading = (self.channels,) if self.channels else ()
        target = self._sets(target, (*leading, "d"))
        estimate = self._sets(estimate, (*leading, target.shape[-1]))
        batches = zip(estimate.shape[-4::-1], target.shape[-4::-1], strict=False)
        if estimate.shape[-3] != target.shape[-3] or any(
            a != b and 1 not in (a, b) for a, b in batches
        ):
            raise InputError(
                f"RhoLoss expected as many sets and classes as the target's {tuple(target.shape[:-2])}, "
                f"got {tuple(estimate.shape[:-2])}."
            )
        pairs = target[..., None, :, :], estimate[..., None, :, :, :]
        costs = rho(*pairs, fractional=self.fractional, channels=True).square()
        loss = costs.gather(-1, pair_classes(costs)[..., None]).sum((-2, -1))
        if self.relative:
            size = target.square().sum((-3, -2, -1))
            loss = loss / torch.where(size > 0, size, 1)
        return loss if self.reduction == "none" else getattr(loss, self.reduction)()

    def extra_repr(self) -> str:
        return f"channels={self.channels}, relative={self.relative}, fractional={self.fractional}"
