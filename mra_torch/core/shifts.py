"""Cyclic shifts, whole and fractional, and the search for the best one."""

import math

import torch
from torch import Tensor
from torch.fft import irfft, rfft

# Newton's method converges from the best point of a grid this much finer than the samples.
SEARCH_POINTS_PER_SAMPLE = 8
NEWTON_STEPS = 4  # Each doubles the correct digits.


def degrees_of_freedom(d: int, device: torch.device) -> Tensor:
    """Real numbers in each of the ``d // 2 + 1`` Fourier coefficients: 1 at 0 and d/2, else 2."""
    frequency = torch.arange(d // 2 + 1, device=device)
    return 2 - (2 * frequency % d == 0).double()


def phases(
    shifts: Tensor, d: int, count: int | None = None, dtype: torch.dtype = torch.complex128
) -> Tensor:
    """What a shift multiplies the first ``count`` Fourier coefficients by; ``(..., count)``."""
    frequency = torch.arange(count or d // 2 + 1, device=shifts.device, dtype=torch.float64)
    turns = (shifts.double()[..., None] / d * frequency).frac()
    angle = turns.to(dtype.to_real()) * (-2 * math.pi)
    return torch.complex(angle.cos(), angle.sin())


def nearest_sample(elements: Tensor, size: int, d: int) -> Tensor:
    """The whole shift nearest to each of these ``elements`` of a grid of ``size`` around the row."""
    return (2 * d * elements + size) // (2 * size) % d


def real_irfft(coefficients: Tensor, n: int, norm: str | None = None) -> Tensor:
    """``irfft`` without the imaginary parts at frequencies 0 and n/2, which only a CPU is sure to ignore."""
    frequency = torch.arange(coefficients.shape[-1], device=coefficients.device)
    imag = coefficients.imag * ((frequency > 0) & (2 * frequency != n))
    return torch.fft.irfft(torch.complex(coefficients.real, imag), n=n, norm=norm)


def shift(signals: Tensor, shifts: Tensor) -> Tensor:
    """``R(l) θ``: roll each signal ``(..., d)`` by its own shift ``(...)``; axes broadcast.

    Integer shifts move samples exactly. Floating ones interpolate trigonometrically.
    """
    d = signals.shape[-1]
    if shifts.is_floating_point():
        spectrum = rfft(signals)
        return real_irfft(spectrum * phases(shifts, d).to(spectrum.dtype), n=d)
    source = (torch.arange(d, device=signals.device) - shifts[..., None]) % d
    signals, source = torch.broadcast_tensors(signals, source)
    return signals.gather(-1, source)


def best_shift(signals: Tensor, templates: Tensor, *, fractional: bool = False) -> Tensor:
    """The ``l`` that minimises ``‖signal − R(l) template‖``.

    Parameters
    ----------
    signals, templates
        Real, shape ``(..., C, d)``; leading axes broadcast and channels share the shift.

    Returns
    -------
    Shape ``(...)``: integers, or float64 if ``fractional``.
    """
    d = signals.shape[-1]
    # Means do not depend on the shift, and large ones would swamp what does.
    left, right = (rfft((x - x.mean(-1, True)).detach().double()) for x in (signals, templates))
    harmonics = (left * right.conj()).sum(-2)
    if not fractional:
        return irfft(harmonics, n=d).argmax(-1)
    harmonics = harmonics * degrees_of_freedom(d, signals.device)
    harmonics = torch.nn.functional.pad(harmonics, (0, d - d // 2))
    if d % 2 == 0:  # A fractional shift scales the last coefficient by cos(πl), and so the norm.
        harmonics[..., d] = -right[..., -1].real.square().sum(-1) / 4
    points = SEARCH_POINTS_PER_SAMPLE
    best = irfft(harmonics, n=points * d).argmax(-1).double() / points
    omega = torch.arange(d + 1, device=signals.device, dtype=torch.float64) * (2 * math.pi / d)
    for _ in range(NEWTON_STEPS):
        terms = harmonics * phases(-best, d, d + 1)
        step = -(terms.imag * omega).sum(-1) / (terms.real * omega**2).sum(-1)
        best = best + step.nan_to_num(0.0).clamp(-1 / points, 1 / points)
    return best % d


def canonical_shift(signals: Tensor) -> Tensor:
    """The whole shift that puts the peak of each ``(..., C, d)`` signal's first channel mid-row."""
    d = signals.shape[-1]
    return (d // 2 - signals[..., 0, :].argmax(-1)) % d
