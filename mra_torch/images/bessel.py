"""The Fourier–Bessel basis: ``J_m(z r) exp(i m φ)`` on the disc inside a square box.

Rotating an image counter-clockwise by α multiplies its coefficients by ``exp(−i m α)``, which is
what a cyclic shift does to a row's. The radial index plays the part of the channel.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from mra_torch.basis.pixels import radii
from mra_torch.devices import CPU

# The highest radial frequency, as a share of Nyquist's. Sampled, the basis is nearly orthonormal.
BAND = 0.9
TABLE_STEP = 0.02  # linear interpolation in the table of J is then good to 3e-5


def _bessel_table(top: float) -> Tensor:
    """``J_m(x)`` on a grid of x, for all m at once: the Fourier series of ``exp(i x sin t)``."""
    count = 1 << math.ceil(math.log2(2 * top + 64))
    x = torch.arange(0, top + 2 * TABLE_STEP, TABLE_STEP, dtype=torch.float64, device=CPU)
    phase = (
        x[:, None]
        * (torch.arange(count, dtype=torch.float64, device=CPU) * (2 * math.pi / count)).sin()
    )
    series = torch.fft.rfft(phase.cos() + phase.sin(), norm="forward")[:, : int(top) + 1]
    return (series.real - series.imag).T


class FourierBessel(torch.nn.Module):
    """Images ``(..., size, size)`` to coefficients ``(..., Q, M)`` and back; absent ones are zero.

    Each function is even or odd in x and in y, so an image is folded into one quadrant in four ways
    and each meets a quarter of the functions: a quarter of the work and a sixteenth of the storage.
    """

    zeros: Tensor
    pixels: Tensor

    def __init__(self, size: int, radial: int | None = None, angular: int | None = None) -> None:
        super().__init__()
        self.size, self.reach, top = size, (size + 1) // 2, BAND * math.pi * size / 2
        table = _bessel_table(top)
        order = torch.arange(len(table), device=CPU)[:, None]
        place = torch.arange(table.shape[1] - 1, device=CPU)
        # J_m has no zero below m; there the table holds only rounding errors.
        crossing = (table[:, :-1] * table[:, 1:] < 0) & (place * TABLE_STEP > order)
        m, cell = crossing.nonzero().T
        z = (cell + table[m, cell] / (table[m, cell] - table[m, cell + 1])) * TABLE_STEP
        q = crossing.cumsum(1)[m, cell] - 1
        kept = (z <= top) & (q < (radial or size)) & (m < (angular or len(table)))
        m, z, q = m[kept], z[kept], q[kept]
        self.shape = (radial or int(q.max()) + 1, angular or int(m.max()) + 1)
        zeros = z.new_zeros(self.shape).index_put_((q, m), z)
        self.register_buffer("zeros", zeros.float(), persistent=False)

        r = radii(2 * self.reach - 1, CPU)[self.reach - 1 :, self.reach - 1 :].flatten() / (
            size / 2
        )
        pixels = (r < 1).nonzero()[:, 0]
        self.register_buffer("pixels", pixels, persistent=False)
        y, x = pixels // self.reach, pixels % self.reach
        copies = ((2 - (x == 0).double()) * (2 - (y == 0).double()))[:, None]
        turns = torch.atan2(-y.double(), x.double())[:, None] * order.T
        waves, table = (turns.cos().float(), -turns.sin().float()), table.float()
        for parity in (0, 1):
            chosen = m % 2 == parity
            position = r[pixels, None].float() * (z[chosen] / TABLE_STEP).float()
            cells = position.long() + m[chosen] * table.shape[1]
            values = torch.lerp(table.take(cells), table.take(cells + 1), position.frac_())
            values *= copies.float() / 4 / (values.square().T @ copies.float()).T.sqrt()
            for part in (0, 1):
                slots = 2 * (q[chosen] * self.shape[1] + m[chosen]) + part
                self.register_buffer(f"slots{parity}{part}", slots, persistent=False)
                self.register_buffer(
                    f"matrix{parity}{part}", values * waves[part][:, m[chosen]], persistent=False
                )

    def _groups(self) -> list[tuple[int, int, Tensor, Tensor]]:
        """Each quarter of the functions: its sign under y → −y and x → −x, its slots and values."""
        return [
            (
                (-1) ** part,
                (-1) ** (parity + part),
                getattr(self, f"slots{parity}{part}"),
                getattr(self, f"matrix{parity}{part}"),
            )
            for parity in (0, 1)
            for part in (0, 1)
        ]

    def forward(self, images: Tensor) -> Tensor:
        centre, half = self.size // 2, self.reach
        lower, upper = (
            images[..., centre : centre + half, :],
            images[..., centre + 1 - half : centre + 1, :].flip(-2),
        )
        by_y = {1: lower + upper, -1: lower - upper}
        values, places = [], []
        for y_sign, x_sign, slots, matrix in self._groups():
            rows = by_y[y_sign]
            folded = torch.add(
                rows[..., centre : centre + half],
                rows[..., centre + 1 - half : centre + 1].flip(-1),
                alpha=x_sign,
            )
            values.append(
                folded.flatten(-2).index_select(-1, self.pixels) @ matrix.to(images.dtype)
            )
            places.append(slots)
        parts = images.new_zeros((*images.shape[:-2], 2 * self.shape[0] * self.shape[1]))
        parts = parts.index_add(-1, torch.cat(places), torch.cat(values, -1)).unflatten(
            -1, (*self.shape, 2)
        )
        return torch.complex(parts[..., 0], parts[..., 1])

    def adjoint(self, coefficients: Tensor, exponent: int = 1) -> Tensor:
        """The images whose inner product with an image is ``Re⟨coefficients, forward(image)⟩``."""
        parts = torch.view_as_real(coefficients.to(torch.complex64)).flatten(1)
        centre, half = self.size // 2, self.reach
        images = parts.new_zeros((len(parts), self.size, self.size))
        axis = torch.arange(half, device=parts.device)
        # A pixel on an axis is its own mirror image, and is added to twice.
        overlap = ((1 + (axis == 0)) * (1 + (axis[:, None] == 0))) ** (exponent - 1)
        for y_sign, x_sign, slots, matrix in self._groups():
            values = parts[:, slots] @ (matrix if exponent == 1 else matrix**exponent).T
            quadrant = (
                parts.new_zeros((len(parts), half * half))
                .index_copy_(1, self.pixels, values)
                .view(-1, half, half)
                * overlap
            )
            for y in (1, -1):
                for x in (1, -1):
                    sign = ((y_sign if y < 0 else 1) * (x_sign if x < 0 else 1)) ** exponent
                    images[:, centre + y * axis[:, None], centre + x * axis] += sign * quadrant
        return images

    @property
    def degrees(self) -> Tensor:
        """``(Q, M)``: the real numbers in each coefficient."""
        return (self.zeros > 0) * (1 + (torch.arange(self.shape[1], device=self.zeros.device) > 0))

    def images(self, coefficients: Tensor) -> Tensor:
        """The inverse of ``forward``, within the band."""
        return self.adjoint(coefficients * self.degrees)

    def variances(self, variance: Tensor) -> Tensor:
        """Of each pixel, given those of independent coefficients."""
        return self.adjoint(variance * self.degrees * (1 + 1j), exponent=2)


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def fourier_bessel(size: int, device: torch.device) -> FourierBessel:
    return FourierBessel(size).to(device)
