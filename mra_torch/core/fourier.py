"""Fourier transforms that stay fast at awkward lengths, and accept empty batches."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fft import fft, irfft, rfft

from mra_torch.core.shifts import degrees_of_freedom, real_irfft

# On a CPU, an FFT whose length has a large prime factor is 8 times slower. Up to this many
# frequencies a matrix product beats it.
MAX_DENSE_FREQUENCIES = 128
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
    slow = x.is_cpu and not is_fast(points) and frequencies <= MAX_DENSE_FREQUENCIES
    return slow and not torch.compiler.is_compiling()  # A trace must not fill the cache.


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # A later caller may need gradients.
def _matrix(points: int, frequencies: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """``(points, 2 frequencies)``: the matrix of ``rfft``, as real and imaginary parts."""
    turns = [torch.arange(n, device="cpu", dtype=torch.float64) for n in (points, frequencies)]
    angle = torch.outer(*turns) * (2 * torch.pi / points)
    return (scale * torch.stack([angle.cos(), -angle.sin()], -1)).flatten(1).to(dtype)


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
        parts = values @ _matrix(points, frequencies, values.dtype, points ** (-ortho / 2))
        return torch.view_as_complex(parts.unflatten(-1, (frequencies, 2)))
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
    return torch.view_as_real(counted).flatten(-2) @ _matrix(d, frequencies, real.dtype, d**-0.5).T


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
    frequencies, real = templates.shape[-1], templates.real
    dense, stride = _by_matrix(real, points, frequencies), -(-2 * (frequencies - 1) // points)
    counted = degrees_of_freedom(stride * points, real.device)[:frequencies].to(real)
    counted = torch.ones_like(counted) if dense else counted  # irfft counts most frequencies twice
    spectra = cross_spectra(torch.complex(real / counted, templates.imag / -counted))

    def correlate(rows: Tensor) -> Tensor:
        cross = spectra(rows)
        if dense:
            return torch.view_as_real(cross).flatten(2) @ _matrix(points, frequencies, real.dtype).T
        values = transform(irfft, cross, n=stride * points, norm="forward")
        return values[..., ::stride] if stride > 1 else values

    return correlate
