"""The invariants of one order, of each row. Coefficients are those of ``fft(x, norm="ortho")``."""

import torch
from torch import Tensor

from mra_torch.core.devices import CPU
from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_memory
from mra_torch.invariants.dense import Layout, layout, moment_tensor, polyspectrum
from mra_torch.invariants.tables import table
from mra_torch.nn.layer import RowLayer, invariants


class Polyspectrum(RowLayer):
    """The non-redundant invariants of one ``order``, and the full array that they stand for."""

    index: Tensor

    def __init__(self, d: int, order: int, channels: int | None) -> None:
        super().__init__(d, channels)
        self.order, self.table = order, table(self.d, self.channels or 1, order)
        self.constant("index", self.table.by_order[order])

    def entries(self, x: Tensor) -> Tensor:
        return invariants(self.rows(x), self.index).complex().movedim(0, -1)

    def layout(self, device: torch.device) -> Layout:
        position, sign = layout(self.table, self.order, device)
        return Layout(position - self.table.span(self.order).start, sign)


class PowerSpectrum(Polyspectrum):
    """``|X[k]|²`` for k from 0 to d // 2: ``(..., d)`` to ``(..., d // 2 + 1)``.

    With channels the output is ``(..., C, C, d // 2 + 1)``. The diagonal holds each channel's
    power; ``X[a] conj(X[b])`` has its real part above the diagonal and its imaginary part below.
    """

    position: Tensor
    sign: Tensor
    below: Tensor

    def __init__(self, d: int, channels: int | None = None) -> None:
        super().__init__(d, 2, channels)
        position, sign = (x[..., : self.d // 2 + 1].numpy() for x in self.layout(CPU))
        self.constant("position", position)
        self.constant("sign", sign)
        self.constant("below", torch.ones(position.shape[:2], dtype=torch.bool).tril(-1)[..., None])
        self.output_size = position.size

    def forward(self, x: Tensor) -> Tensor:
        cross = polyspectrum(self.entries(x), Layout(self.position, self.sign))
        if not self.channels:
            return cross.real[..., 0, 0, :]
        return torch.where(self.below, cross.imag, cross.real)


class Bispectrum(Polyspectrum):
    """``X[j] X[k] conj(X[j + k])``, each value once: ``(..., d)`` to complex ``(..., output_size)``.

    That is about a twelfth of the ``d × d`` matrix, which `full` rebuilds. It determines a signal
    with no zero coefficient up to a shift (Kakarala, 2009).
    """

    def __init__(self, d: int, channels: int | None = None) -> None:
        super().__init__(d, 3, channels)
        self.output_size = len(self.index)
        self._layout: Layout | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.entries(x)

    def full(self, entries: Tensor) -> Tensor:
        """The layer's output as ``(..., d, d)``, or ``(..., C, C, C, d, d)`` with channels."""
        if not entries.is_complex() or entries.shape[-1:] != (self.output_size,):
            raise InputError(
                f"Bispectrum.full expected the layer's complex output (..., {self.output_size}), got "
                f"{entries.dtype} of shape {tuple(entries.shape)}."
            )
        if self._layout is None or self._layout.position.device != entries.device:
            self._layout = self.layout(entries.device)
        matrix = polyspectrum(entries, self._layout)
        return matrix if self.channels else matrix[..., 0, 0, 0, :, :]


class MomentTensor(Polyspectrum):
    """The paper's ``T⁽ʳ⁾(x)``, the mean over shifts of ``(R(l) x)^⊗r``.

    ``(..., d)`` to ``(..., d, …, d)`` with ``order`` axes; with channels each has length ``C d``.
    """

    position: Tensor
    sign: Tensor

    def __init__(self, d: int, order: int, channels: int | None = None) -> None:
        super().__init__(d, order, channels)
        self.output_size = self.table.size**order
        check_memory(f"MomentTensor({d}, {order})", 16 * self.output_size, CPU, "Lower the order.")
        for name, values in self.layout(CPU)._asdict().items():
            self.constant(name, values.numpy())

    def forward(self, x: Tensor) -> Tensor:
        spectrum = polyspectrum(self.entries(x), Layout(self.position, self.sign))
        return moment_tensor(spectrum, self.d, self.order)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, order={self.order}"
