"""Fourier transforms that stay fast at awkward lengths, and accept empty batches."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

# An FFT whose length has a large prime factor is 8 times slower. Up to this many frequencies a
# matrix product beats it.
MAX_DENSE_FREQUENCIES = 128


def is_fast(length: int, primes: tuple[int, ...] = (2, 3, 5, 7, 11, 13)) -> bool:
    for prime in primes:
        while length % prime == 0:
            length //= prime
    return length == 1


def waves(points: int, frequencies: int, device: torch.device) -> Tensor:
    """``(points, frequencies, 2)``: the matrix of ``rfft``, as real and imaginary parts."""
    position = torch.arange(points, device=device, dtype=torch.float64)
    angle = position[:, None] * position[:frequencies] * (2 * torch.pi / points)
    return torch.stack([angle.cos(), -angle.sin()], -1)


@lru_cache(maxsize=8)
def _matrix(d: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (waves(d, d // 2 + 1, device).flatten(1) / d**0.5).to(dtype)


def half_spectrum(rows: Tensor) -> Tensor:
    """``rfft(rows, norm="ortho")``, without gradients."""
    d = rows.shape[-1]
    if is_fast(d) or d // 2 >= MAX_DENSE_FREQUENCIES:
        return torch.fft.rfft(rows, norm="ortho")
    return torch.view_as_complex(
        (rows @ _matrix(d, rows.dtype, rows.device)).unflatten(-1, (-1, 2))
    )


def transform(fft: Callable[..., Tensor], x: Tensor, axes: int = 1, **options: Any) -> Tensor:
    """``fft`` over the last ``axes`` of ``x``. FFT libraries refuse an empty batch; this does not."""
    if x.numel():
        return fft(x, **options)
    one = fft(x.flatten(0, -axes - 1).sum(0), **options)
    return one.expand(*x.shape[:-axes], *one.shape)
