"""Getting values into tensors, and working on the tensors inside other values."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.errors import InputError


def as_tensor(values: Any, name: str = "the observations") -> Tensor:
    """Any numeric array as a tensor of float32, float64 or their complex forms.

    Half precision and integers of up to 16 bits become float32, wider integers float64, so no
    value changes. Memory is shared where it can be: do not write to the result.
    """
    if isinstance(values, list | tuple) and values and all(isinstance(x, Tensor) for x in values):
        if len(kinds := {(tuple(x.shape), str(x.device)) for x in values}) > 1:
            raise InputError(f"{name} must have one shape and device, got {sorted(kinds)[:4]}.")
        values = torch.stack(values)
    if isinstance(values, Tensor):
        if values.device.type not in ("cpu", "cuda"):
            raise InputError(
                f"Expected {name} on the CPU or a CUDA GPU, got {values.device}. Use .cpu() first."
            )
        values = values.detach().to_dense()
        if values.is_floating_point() or values.is_complex():
            return values.to(torch.promote_types(values.dtype, torch.float32))
        return values.to(torch.float32 if values.element_size() <= 2 else torch.float64)
    try:
        array = np.ma.filled(values * 1.0, np.nan) if np.ma.isMA(values) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, not values of type {array.dtype}.")
    dtype = np.result_type(array.dtype.newbyteorder("="), np.float32)
    if dtype not in (np.float32, np.complex64):
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    array = np.require(array, dtype, ["C", "W", "A", "E"])
    # NumPy calls a single reversed row contiguous.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def as_channels(rows: Tensor) -> Tensor:
    """``(n, d)`` or ``(n, C, d)`` as real ``(n, C, d)``; imaginary parts follow the real ones."""
    rows = rows[:, None] if rows.ndim == 2 else rows
    return torch.cat([rows.real, rows.imag], 1) if rows.is_complex() else rows


def power(coefficients: Tensor) -> Tensor:
    """The squared modulus, without the square root that ``abs`` would take."""
    return torch.addcmul(coefficients.real.square(), coefficients.imag, coefficients.imag)


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T`` for large float32 matrices. On AMD processors, oneDNN takes half MKL's time."""
    if left.is_cpu and left.numel() and torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(left.to_mkldnn(), right.to_mkldnn()).to_dense()
    return left @ right.T


def add_at(index: Tensor, values: Tensor, size: int) -> Tensor:
    """``(size,)``, float64: the sum of the ``values`` that have each ``index``."""
    total = values.new_zeros(size, dtype=torch.float64)
    return total.index_add_(0, index.flatten(), values.flatten().double())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """``value`` with ``function`` applied to every tensor in its tuples and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        mapped = {x.name: map_tensors(function, getattr(value, x.name)) for x in fields(value)}
        return replace(value, **mapped)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_tensors(function, item) for item in value)
    return value


def moved(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
