"""What the layers share: checking their input, and products of its coefficients."""

from typing import Any

import torch
from torch import Tensor

from mra_torch.core.errors import InputError
from mra_torch.core.fourier import transform
from mra_torch.core.limits import MAX_CHANNELS, MAX_LENGTH, check_count
from mra_torch.invariants.products import Planes, products, unfold


def checked(layer: torch.nn.Module, x: Any, shape: tuple[int | str, ...]) -> Tensor:
    """``x`` in at least float32, if it is real and ends in ``shape``; names match any length."""
    name, wanted = type(layer).__name__, ", ".join(["...", *map(str, shape)])
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(
            f"{name} expected a real floating-point tensor of shape ({wanted}), got {got}."
        )
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim < len(shape) or any(isinstance(size, int) and got != size for got, size in sizes):
        raise InputError(f"{name} expected shape ({wanted}), got {tuple(x.shape)}.")
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RowLayer(torch.nn.Module):
    """A layer on rows ``(..., d)``, or ``(..., C, d)`` with ``channels=C``."""

    def __init__(self, d: int, channels: int | None) -> None:
        super().__init__()
        name = type(self).__name__
        self.d = check_count(f"{name}'s d", d, 2, MAX_LENGTH)
        if channels is not None:
            channels = check_count(f"{name}'s channels", channels, 1, MAX_CHANNELS)
        self.channels = channels
        self.row_shape = (self.d,) if self.channels is None else (self.channels, self.d)

    def rows(self, x: Any, *leading: str) -> Tensor:
        """The input as ``(..., C, d)``."""
        x = checked(self, x, (*leading, *self.row_shape))
        return x if self.channels else x[..., None, :]

    def unchannelled(self, x: Tensor) -> Tensor:
        """The inverse of `rows`."""
        return x if self.channels else x[..., 0, :]

    def constant(self, name: str, values: Any) -> None:
        """A buffer that follows the layer's device and stays out of its ``state_dict``."""
        self.register_buffer(name, torch.as_tensor(values).clone(), persistent=False)

    def extra_repr(self) -> str:
        return f"d={self.d}" + (f", channels={self.channels}" if self.channels else "")


def spectrum(rows: Tensor) -> Tensor:
    return transform(torch.fft.rfft, rows, norm="ortho")


def invariants(rows: Tensor, index: Tensor) -> Planes:
    """The products that ``index`` names, of rows ``(..., C, d)``; shape ``(entries, ...)``."""
    planes = unfold(spectrum(rows), rows.shape[-1])
    if not torch.compiler.is_compiling():
        return products(planes, index)
    # Inductor's CPU kernel for the gradient of these gathers writes out of bounds. It leaves
    # complex operations to PyTorch's own kernels.
    values = products(planes.complex(), index)
    return Planes(values.real, values.imag)
