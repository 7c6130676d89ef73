"""Fourier transforms that stay fast at awkward lengths, and accept empty batches."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fft import fft, irfft, rfft

from mra_torch.core.shifts import degrees_of_freedom, real_irfft

# A matrix product beats an FFT up to this many frequencies. It does so up to the second on a GPU,
# and where the length has a large prime factor, which makes a CPU's FFT 8 times slower.
FEW_FREQUENCIES, MAX_DENSE_FREQUENCIES = 32, 128
FEW_CHANNELS = 4  # With more, a matrix product for each frequency beats a loop over them.


def is_fast(length: int, primes: tuple[int, ...] = (2, 3, 5, 7, 11, 13)) -> bool:
    for prime in primes:
        while length % prime == 0:
            length //= prime
    return length == 1


def fast_length(least: float) -> int:
    """The next multiple of 4 whose FFT is quickest."""
    length = math.ceil(least / 4) * 4
    while not is_fast(length, (2, 3, 5)):
        length += 4
    return length


def _by_matrix(x: Tensor, points: int, frequencies: int) -> bool:
    most = FEW_FREQUENCIES if x.is_cpu and is_fast(points) else MAX_DENSE_FREQUENCIES
    return frequencies <= most and not torch.compiler.is_compiling()  # A trace must not be cached.


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # A later caller may need gradients.
def _roots(
    points: int, frequencies: int, dtype: torch.dtype, device: torch.device, ortho: bool
) -> Tensor:
    point, frequency = (torch.arange(n, device="cpu") for n in (points, frequencies))
    # The smallest angles are the most exact, so a constant row leaks the least.
    steps = (point.outer(frequency) + points // 2) % points - points // 2
    roots = (steps.double() * (-2j * math.pi / points)).exp()
    return (roots * points ** (-ortho / 2)).to(device, dtype.to_complex())


def _matrix(points: int, frequencies: int, like: Tensor, ortho: bool = False) -> Tensor:
    """``(points, frequencies)``: the matrix of ``rfft``."""
    return _roots(points, frequencies, like.dtype.to_real(), like.device, ortho)


def _parts(coefficients: Tensor) -> Tensor:
    """With real and imaginary parts in turn along the last axis."""
    return torch.view_as_real(coefficients).flatten(-2)


def _paired(parts: Tensor) -> Tensor:
    return torch.view_as_complex(parts.unflatten(-1, (parts.shape[-1] // 2, 2)))


def transform(function: Callable[..., Tensor], x: Tensor, axes: int = 1, **options: Any) -> Tensor:
    """An FFT over the last ``axes`` of ``x``. FFT libraries refuse an empty batch; this does not."""
    if x.numel():
        return function(x, **options)
    one = function(x.flatten(0, -axes - 1).sum(0), **options)
    return one.expand(*x.shape[:-axes], *one.shape)


def harmonics(values: Tensor, frequencies: int, ortho: bool = False) -> Tensor:
    """The Fourier coefficients of real ``values (..., points)``, as many as are asked for."""
    points, norm = values.shape[-1], "ortho" if ortho else None
    if _by_matrix(values, points, frequencies):
        return _paired(values @ _parts(_matrix(points, frequencies, values, ortho)))
    if frequencies <= points // 2 + 1:
        return transform(rfft, values, norm=norm)[..., :frequencies]
    return fft(values, norm=norm)[..., torch.arange(frequencies, device=values.device) % points]


def half_spectrum(rows: Tensor) -> Tensor:
    """``rfft(rows, norm="ortho")``."""
    return harmonics(rows, rows.shape[-1] // 2 + 1, ortho=True)


def samples_of(coefficients: Tensor, d: int) -> Tensor:
    """The inverse of `half_spectrum`, for rows of ``d`` samples."""
    real, frequencies = coefficients.real, coefficients.shape[-1]
    if not _by_matrix(real, d, frequencies):
        return transform(real_irfft, coefficients, n=d, norm="ortho")
    counted = coefficients * degrees_of_freedom(d, real.device).to(real.dtype)
    return _parts(counted) @ _parts(_matrix(d, frequencies, real, ortho=True)).T


def resampled_spectrum(variance: Tensor, old: int, new: int) -> Tensor:
    """A power spectrum ``(..., F)`` of rows of ``old`` samples, for rows of ``new``."""
    position = torch.arange(new // 2 + 1, device=variance.device) * (old / new)
    position[1:].clamp_(1, old // 2)  # Frequency 0 may hold a baseline.
    below, above = (variance[..., x.long()] for x in (position.floor(), position.ceil()))
    return below + (above - below) * position.frac()


def cross_spectra(templates: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from rows ``(n, C, F)`` to ``Σ row · template`` over channels, ``(n, K, F)``."""
    if templates.shape[1] > FEW_CHANNELS:
        many = templates.permute(2, 1, 0).contiguous()
        return lambda rows: (
            (rows.permute(2, 0, 1).contiguous() @ many).permute(1, 2, 0).contiguous()
        )
    first, *others = templates.unbind(1)

    def by_channel(rows: Tensor) -> Tensor:
        cross = rows[:, :1] * first
        for channel, template in enumerate(others, 1):
            cross = torch.addcmul(cross, rows[:, channel, None], template)
        return cross

    return by_channel


def correlator(templates: Tensor, points: int) -> Callable[[Tensor], Tensor]:
    """A function for the inner products of rows with ``templates`` at equally spaced shifts.

    Both are Fourier coefficients, ``(n, C, F)`` and ``(K, C, F)``. The function gives
    ``(n, K, points)``, whose entry ``j`` is ``Σ Re(row · conj(template) · exp(2πi f j / points))``.
    """
    (classes, channels, frequencies), real = templates.shape, templates.real
    if _by_matrix(real, points, frequencies):
        matrix = _matrix(points, frequencies, real)
        if channels == 1:
            orbits = _parts(templates * matrix).flatten(0, 1).T
            return lambda rows: (_parts(rows[:, 0]) @ orbits).unflatten(1, (classes, points))
        summed = cross_spectra(templates.conj_physical())
        return lambda rows: _parts(summed(rows)) @ _parts(matrix).T
    stride = -(-2 * (frequencies - 1) // points)
    counted = degrees_of_freedom(stride * points, real.device)[:frequencies].to(real)
    spectra = cross_spectra(torch.complex(real / counted, templates.imag / -counted))

    def correlate(rows: Tensor) -> Tensor:
        values = transform(irfft, spectra(rows), n=stride * points, norm="forward")
        return values[..., ::stride] if stride > 1 else values

    return correlate


def aligned_sums(rows: Tensor, turns: Tensor) -> Tensor:
    """``Σ conj(turn) · row`` over ``rows (n, C, F)``, as ``(K, C, F)``. It uses up ``turns (n, K, F)``."""
    if rows.shape[1] == 1:
        return turns.mul_(rows.conj()).sum(0).conj()[:, None]
    left, right = turns.permute(2, 1, 0), rows.permute(2, 0, 1).conj()
    return (left.contiguous() @ right.contiguous()).permute(1, 2, 0).conj()


def back_projection(rows: Tensor, weights: Tensor) -> Tensor:
    """The adjoint of `correlator`: from ``weights (n, K, points)`` to templates ``(K, C, F)``."""
    (_, channels, frequencies), points = rows.shape, weights.shape[-1]
    if channels > 1 or not _by_matrix(weights, points, frequencies):
        return aligned_sums(rows, harmonics(weights, frequencies))
    sums = _paired(weights.flatten(1).T @ _parts(rows[:, 0])).unflatten(0, weights.shape[1:])
    return (sums * _matrix(points, frequencies, sums).conj()).sum(1, True)
