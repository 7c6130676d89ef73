"""A module that streams rows into their shift invariants."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from mra_torch.core.devices import CPU, full_precision
from mra_torch.core.errors import InputError
from mra_torch.core.fourier import half_spectrum
from mra_torch.core.limits import check_count, check_memory, check_range
from mra_torch.data.source import as_source
from mra_torch.invariants.corrections import add_constant, debias
from mra_torch.invariants.dense import layout, moment_tensor, polyspectrum
from mra_torch.invariants.sums import rows_per_chunk, sum_invariants
from mra_torch.invariants.tables import table


class Moments(torch.nn.Module):
    """Running means of the shift invariants of orders 1 to ``order``.

    Fourier coefficients are those of ``fft(y, norm="ortho")``. The sums are raw, so σ is needed
    only when they are read. They are float64 whatever the module is cast to, and are no buffers,
    so ``DistributedDataParallel`` leaves each rank its own.

    Parameters
    ----------
    d
        Samples per row.
    channels
        With ``channels=C``, rows are ``(..., C, d)`` and invariants cross channels.
    compile
        Fuse the sums with ``torch.compile``. The first call then takes seconds.
    """

    def __init__(
        self, d: int, order: int = 3, channels: int | None = None, compile: bool = False
    ) -> None:
        super().__init__()
        self.table = table(d, 1 if channels is None else channels, order)
        self.d, self.order, self.channels, self.fused = d, order, channels, compile
        self.reset()

    def reset(self) -> None:
        """Forget all rows."""
        self.count = 0
        self.sums = torch.zeros(len(self.table.index), dtype=torch.complex128, device=CPU)
        # The sums are of (row − offset): a large mean would leave no digits for the rest.
        self.offset = torch.zeros(self.table.channels, dtype=torch.float64, device=CPU)

    @torch.no_grad()
    @full_precision()
    def update(self, observations: Any) -> Self:
        """Add rows, on their device: an array ``(..., d)``, or anything that `recover` reads."""
        row = (self.d,) if self.channels is None else (self.channels, self.d)
        if getattr(observations, "ndim", None) == len(row):
            observations = observations[None]
        source = as_source(observations)
        if source.shape[1:][-len(row) :] != row or source.is_complex:
            raise InputError(
                f"Moments expected real rows of shape {row}, got "
                f"{'complex ' * source.is_complex}shape {source.shape}."
            )
        for chunk in source.chunks(rows_per_chunk(self.table, source.device)):
            self._add(chunk.reshape(-1, self.table.channels, self.d))
        return self

    def _add(self, rows: Tensor) -> None:
        self.to(rows.device)
        if not self.count:
            self.offset = rows.mean((0, 2)).double()
        rows = rows - self.offset[:, None].to(rows.dtype)
        # At unit scale, fifth powers stay inside the range of float32.
        scale = torch.maximum(rows.amax(), -rows.amin()).clamp_min(torch.finfo(rows.dtype).tiny)
        coefficients = half_spectrum(rows.div_(scale))
        sums = sum_invariants(coefficients, self.table, self.fused)
        for order in range(1, self.order + 1):
            sums[self.table.span(order).start :] *= scale
        self.sums = self.sums + sums
        self.count += len(rows)

    def forward(self, observations: Tensor) -> Tensor:
        """`update`, passing the rows through, so that the module can sit inside a network."""
        self.update(observations)
        return observations

    def merge(self, other: Moments) -> Self:
        """Add the rows that ``other`` has seen."""
        if other.table != self.table:
            raise InputError(f"Cannot merge {other} into {self}: they must be built alike.")
        if not self.count:
            self.sums, self.offset = other.sums.clone(), other.offset.clone()
        elif other.count:
            step = other.offset.to(self.offset.device) - self.offset
            self.sums = self.sums + add_constant(other.sums.to(step.device), self.table, step)
        self.count += other.count
        return self

    def invariants(self, sigma: float = 0.0) -> Tensor:
        """The mean of every entry of ``table``, with white noise of level ``sigma`` taken out."""
        if not self.count:
            raise InputError("Moments has seen no rows yet; call update first.")
        noise = self.offset.new_full((self.table.size,), check_range("sigma", sigma) ** 2)
        clean = debias(self.sums / self.count, self.table, noise)
        return add_constant(clean, self.table, self.offset)

    def _spectrum(self, order: int, sigma: float) -> Tensor:
        order = check_count("order", order, 1, self.order)
        return polyspectrum(self.invariants(sigma), layout(self.table, order, self.sums.device))

    def mean(self) -> Tensor:
        """The mean sample: a scalar, or ``(C,)``."""
        mean = self._spectrum(1, 0.0).real / self.d**0.5
        return mean if self.channels else mean[0]

    def power_spectrum(self, sigma: float = 0.0) -> Tensor:
        """``|Y[k]|²`` less σ², of shape ``(d,)`` or ``(C, d)``."""
        power = self._spectrum(2, sigma).real.diagonal().T
        return power if self.channels else power[0]

    def bispectrum(self, sigma: float = 0.0) -> Tensor:
        """``Y[j] Y[k] conj(Y[j + k])``, debiased; shape ``(d, d)`` or ``(C, C, C, d, d)``."""
        spectrum = self._spectrum(3, sigma)
        return spectrum if self.channels else spectrum[0, 0, 0]

    def tensor(self, order: int, sigma: float = 0.0) -> Tensor:
        """The paper's debiased ``T⁽ʳ⁾``, with ``order`` axes of ``d`` (or ``C d``) samples."""
        size = 16.0 * self.table.size ** check_count("order", order, 1, self.order)
        check_memory(f"A dense tensor of order {order}", size, self.sums.device, "Lower the order.")
        return moment_tensor(self._spectrum(order, sigma), self.d, order)

    def get_extra_state(self) -> Tensor:
        return torch.cat([self.offset, torch.view_as_real(self.sums).flatten()])

    def set_extra_state(self, state: Tensor) -> None:
        sizes = [len(self.offset), 2 * len(self.sums)]
        if state.shape != (sum(sizes),):
            raise InputError(f"The saved state does not belong to a {self}.")
        self.offset, sums = (x.to(self.offset, copy=True) for x in state.split(sizes))
        self.sums = torch.view_as_complex(sums.view(-1, 2))
        self.count = round(float(sums[0]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the module to another device, but not to another dtype."""
        device = fn(self.offset[:0]).device
        self.sums, self.offset = self.sums.to(device), self.offset.to(device)
        return self

    def extra_repr(self) -> str:
        return f"d={self.d}, order={self.order}, channels={self.channels}"
