"""From the entries of a table to the full arrays that they stand for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.devices import CPU
from mra_torch.core.fourier import transform
from mra_torch.core.limits import check_memory
from mra_torch.invariants.products import Planes
from mra_torch.invariants.tables import Table


class Layout(NamedTuple):
    """Where each element of a full array is found in a table."""

    position: Tensor
    sign: Tensor  # -1 where it is stored conjugated


def layout(table: Table, order: int, device: torch.device) -> Layout:
    """The polyspectrum of one order: ``order`` channel axes, then ``order − 1`` frequency axes.

    The last factor's frequency is minus the sum of the others.
    """
    shape = (table.channels,) * order + (table.d,) * (order - 1)
    job = f"The full array of order {order} for rows of {table.size} samples"
    check_memory(job, 40 * order * np.prod(shape, dtype=float), CPU, "Use a lower order.")
    axes = np.indices(shape)
    frequency = np.concatenate([axes[order:], -axes[order:].sum(0, keepdims=True) % table.d])
    tuples = np.moveaxis(frequency * table.channels + axes[:order], 0, -1)
    return Layout(*(torch.as_tensor(x, device=device) for x in table.locate(tuples)))


def polyspectrum(entries: Planes | Tensor, layout: Layout) -> Tensor:
    """The full array from a table's ``entries (..., count)``."""
    position, sign = layout
    return torch.complex(entries.real[..., position], entries.imag[..., position] * sign)


def moment_tensor(spectrum: Tensor, d: int, order: int) -> Tensor:
    """The paper's ``T⁽ʳ⁾`` from a `polyspectrum`, with ``order`` axes of ``C d`` samples.

    A shift-invariant tensor depends only on the lags of its indices from the last one.
    """
    batch = spectrum.ndim - (2 * order - 1)
    sizes, device = spectrum.shape[batch : batch + order], spectrum.device
    if order > 1:
        lags = tuple(range(1 - order, 0))
        spectrum = transform(torch.fft.ifftn, spectrum, order - 1, dim=lags, norm="forward")
    ranges = (torch.arange(channels * d, device=device) for channels in sizes)
    axes = [x.reshape(-1, *[1] * (order - 1 - j)) for j, x in enumerate(ranges)]
    index = [axis // d for axis in axes] + [(axis - axes[-1]) % d for axis in axes[:-1]]
    return (spectrum.real * d ** (-order / 2))[(..., *index)]
