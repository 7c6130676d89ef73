"""Distances between signals that ignore shifts, and between sets that ignore order too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.shifts import best_shift, shift
from mra_torch.core.tensors import as_tensor


def _pair(a: Any, b: Any, channels: bool) -> tuple[Tensor, Tensor]:
    """Both as real ``(..., C, d)`` of one dtype on one device, keeping gradients."""
    a, b = (x if isinstance(x, Tensor) else as_tensor(x, "signals") for x in (a, b))
    axes = 2 if channels else 1
    if min(a.ndim, b.ndim) < axes or a.shape[-axes:] != b.shape[-axes:]:
        raise InputError(
            f"Expected signals of one size, got shapes {tuple(a.shape)} and {tuple(b.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    pair = [x.to(a.device, dtype) for x in (a, b)]
    pair = [x if channels else x[..., None, :] for x in pair]
    a, b = (torch.cat([x.real, x.imag], -2) if dtype.is_complex else x for x in pair)
    return a, b


def _norm(signals: Tensor) -> Tensor:
    return torch.linalg.vector_norm(signals, dim=(-2, -1))


def rho(
    a: Any, b: Any, *, relative: bool = False, fractional: bool = False, channels: bool = False
) -> Tensor:
    """The paper's distance ``ρ(a, b) = min over l of ‖a − R(l) b‖``.

    Parameters
    ----------
    a, b
        Shape ``(..., d)``, or ``(..., C, d)`` with ``channels``; leading axes broadcast.
    relative
        Divide by ``‖b‖``.
    fractional
        Minimise over real shifts, not only whole ones.
    """
    a, b = _pair(a, b, channels)
    distance = _norm(a - shift(b, best_shift(a, b, fractional=fractional)[..., None]))
    return distance / _norm(b) if relative else distance


@dataclass(frozen=True)
class Match:
    """Estimated classes paired with true ones. Every field is in the order of the truth.

    If fewer classes were estimated than there are, the nearest estimate serves the rest.
    """

    order: Tensor  # which estimate belongs to each true class
    shifts: Tensor  # the shift that lays it over the truth
    aligned: Tensor  # the estimates, reordered and shifted
    distances: Tensor  # ρ per class
    error: float  # ‖aligned − truth‖ / ‖truth‖ over all classes


def pair_classes(costs: Tensor) -> Tensor:
    """For each row of ``costs (..., K, K')`` a column, distinct while they last, at least cost."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    tables = costs.detach().reshape(-1, *costs.shape[-2:]).nan_to_num().cpu().numpy()
    order = tables.argmin(-1)
    for chosen, table in zip(order, tables, strict=True):
        rows, columns = linear_sum_assignment(table)
        chosen[rows] = columns
    return torch.from_numpy(order).to(costs.device).reshape(costs.shape[:-1])


def match(estimate: Any, truth: Any, *, fractional: bool = False) -> Match:
    """Pair the classes of ``estimate`` and ``truth``, ``(K, d)`` or ``(K, C, d)``, one to one."""
    estimate, truth = (torch.atleast_2d(as_tensor(x, "signals")) for x in (estimate, truth))
    a, b = _pair(estimate, truth, channels=truth.ndim > 2)
    costs = torch.stack([rho(t, a, fractional=fractional, channels=True) for t in b])
    order = pair_classes(costs.square())
    shifts = best_shift(b, a[order], fractional=fractional)
    aligned = shift(a[order], shifts[:, None])
    distances = _norm(aligned - b)
    if estimate.is_complex() or truth.is_complex():
        aligned = torch.complex(*aligned.chunk(2, -2))
    error = float(distances.double().norm() / b.double().norm())
    return Match(order, shifts, aligned.reshape(truth.shape), distances, error)
