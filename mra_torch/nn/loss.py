"""A loss between sets of signals."""

import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.metrics.signals import pair_classes, rho
from mra_torch.nn.layer import checked


class RhoLoss(torch.nn.Module):
    """``Σ ρ²`` between sets of signals ``(..., K, d)``, whose classes are paired at least cost.

    The axis before the row is the classes. For a batch of rows, pass ``matching=False``::

        S = torch.randn(8, 32)
        RhoLoss()(S, S.flip(0))                # 0: the same eight classes, in another order
        RhoLoss(matching=False)(S, S.flip(0))  # the mean of ρ² over eight different pairs

    Parameters
    ----------
    channels
        With ``channels=C``, sets are ``(..., K, C, d)``.
    matching
        If false, each row of ``(..., d)`` is compared with the target's row in the same place.
    relative
        Divide by the target's squared norm.
    fractional
        Minimise over real shifts.
    reduction
        ``"mean"``, ``"sum"`` or ``"none"``, over the leading axes.
    """

    matching = True  # for layers that 0.1.0 pickled

    def __init__(
        self,
        channels: int | None = None,
        *,
        matching: bool = True,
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
        self.matching, self.relative, self.fractional = matching, relative, fractional

    def _sets(self, x: Tensor, shape: tuple[int | str, ...]) -> Tensor:
        x = checked(self, x, shape)
        x = x if self.channels else x[..., None, :]
        return x if self.matching and x.ndim > 2 else x[..., None, :, :]

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        leading = (self.channels,) if self.channels else ()
        target = self._sets(target, (*leading, "d"))
        estimate = self._sets(estimate, (*leading, target.shape[-1]))
        batches = zip(estimate.shape[-4::-1], target.shape[-4::-1], strict=False)
        if estimate.shape[-3] != target.shape[-3] or any(
            a != b and 1 not in (a, b) for a, b in batches
        ):
            end = -2 if self.matching else -3
            raise InputError(
                f"RhoLoss expected the target's leading axes {tuple(target.shape[:end])}, "
                f"got {tuple(estimate.shape[:end])}."
            )
        pairs = target[..., None, :, :], estimate[..., None, :, :, :]
        costs = rho(*pairs, fractional=self.fractional, channels=True).square()
        loss = costs.gather(-1, pair_classes(costs)[..., None]).sum((-2, -1))
        if self.relative:
            size = target.square().sum((-3, -2, -1))
            loss = loss / torch.where(size > 0, size, 1)
        return loss if self.reduction == "none" else getattr(loss, self.reduction)()

    def extra_repr(self) -> str:
        names = ("channels", "matching", "relative", "fractional")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
