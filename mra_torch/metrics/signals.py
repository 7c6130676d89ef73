"""Distances between signals that ignore shifts, and between sets that ignore order too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.shifts import best_shift, shift
from mra_torch.core.tensors import as_tensor

# Windows are compared this many samples apart, and so many times either way. `match` does the rest.
WINDOW_STEP, WINDOW_STEPS = 1 / 32, 160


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
    unit = 2.0 ** torch.frexp(b.abs().max()).exponent.sub(1).to(b)  # so that no square overflows
    a, b = a / unit, b / unit
    costs = torch.stack([rho(t, a, fractional=fractional, channels=True) for t in b])
    order = pair_classes(costs.square())
    shifts = best_shift(b, a[order], fractional=fractional)
    aligned = shift(a[order], shifts[:, None])
    distances = _norm(aligned - b)
    if estimate.is_complex() or truth.is_complex():
        aligned = torch.complex(*aligned.chunk(2, -2))
    error = float(distances.double().norm() / b.double().norm())
    return Match(order, shifts, aligned.reshape(truth.shape) * unit, distances * unit, error)


def nearest_forms(
    truth: Tensor, estimate: Tensor, *, mirror: bool, signed: bool, windows: bool
) -> Tensor:
    """Each true signal in the form that is nearest to an estimate, of those the data cannot tell apart.

    Those are its ``mirror`` image, its negative if gains are ``signed``, and for ``windows`` the same
    a few samples further on, with the signal continued by its reverse.
    """
    if not (mirror or signed or windows):
        return truth
    a, b = _pair(estimate, truth, channels=truth.ndim > 2)
    b = torch.stack([b, b.flip(-1)][: 1 + mirror], 1)
    b = torch.cat([b, -b][: 1 + signed], 1)
    if windows:
        steps = torch.arange(-WINDOW_STEPS, WINDOW_STEPS, device=b.device) * WINDOW_STEP
        b = shift(torch.cat([b, b.flip(-1)], -1)[:, :, None], steps[:, None]).flatten(1, 2)
        b = b[..., : a.shape[-1]]
    centred = [x - x.mean(-1, True) for x in (a, b)]
    if windows:
        distances = torch.cdist(centred[1].flatten(2), centred[0].flatten(1)[None]).amin(2)
    else:
        apart = [rho(centred[1], x, fractional=True, channels=True) for x in centred[0]]
        distances = torch.stack(apart).amin(0)
    # A symmetric signal is nearest in several forms, of which the mean may prefer one.
    distances = distances + 0.1 * torch.cdist(b.mean(-1), a.mean(-1)[None]).amin(2)
    forms = b[torch.arange(len(b), device=b.device), distances.argmin(1)]
    forms = torch.complex(*forms.chunk(2, -2)) if truth.is_complex() else forms
    return forms.reshape(truth.shape)
