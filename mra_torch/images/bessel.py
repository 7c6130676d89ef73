"""The Fourier–Bessel basis: ``J_m(z r) exp(i m φ)`` on the disc inside a square box.

Rotating an image counter-clockwise by α multiplies its coefficients by ``exp(−i m α)``, which is
what a cyclic shift does to a row's. The radial index plays the part of the channel.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mra_torch.core.devices import CPU
from mra_torch.images.geometry import radii

# The highest radial frequency, as a share of Nyquist's. Sampled, the basis is nearly orthonormal.
BAND = 0.9
TABLE_STEP = 0.02  # linear interpolation in the table of J is then good to 3e-5
ADDITION_TERMS = 7  # J_k(h) is under 1e-7 beyond this k, for h up to 1


def _bessel_table(orders: int, top: float) -> Tensor:
    """``J_m(x)`` for each order, with x in steps of ``TABLE_STEP`` to beyond ``top``.

    SciPy would take seconds over all of it, so it gives the whole x, and the addition theorem
    ``J_m(x + h) = Σ_k J_{m+k}(x) J_{−k}(h)`` fills in the rest.
    """
    from scipy.special import jv  # `import mra_torch` loads no SciPy

    k = np.arange(-ADDITION_TERMS, ADDITION_TERMS + 1)
    whole = jv(np.arange(k[0], orders + k[-1])[:, None], np.arange(int(top) + 2))
    steps = jv(-k[:, None], np.arange(0, 1, TABLE_STEP))
    return (torch.from_numpy(whole).unfold(0, len(k), 1) @ torch.from_numpy(steps)).flatten(1)


def _bessel_zeros(orders: int, top: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order, index and value of the first ``most`` zeros of each ``J_m``, up to ``top``."""
    from scipy.special import jn_zeros

    # J_m has no zero below m, and its zeros are over 3 apart.
    zeros = (jn_zeros(m, min(most, int((top - m) / 3) + 1)) for m in range(orders))
    found = [(m, q, z) for m, row in enumerate(zeros) for q, z in enumerate(row) if z <= top]
    m, q, z = torch.tensor(found, dtype=torch.float64, device=CPU).T
    return m.long(), q.long(), z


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
        orders = min(angular or size**2, int(top) + 1)
        table, (m, q, z) = _bessel_table(orders, top), _bessel_zeros(orders, top, radial or size)
        self.shape = (radial or int(q.max()) + 1, angular or int(m.max()) + 1)
        zeros = z.new_zeros(self.shape).index_put_((q, m), z)
        self.register_buffer("zeros", zeros.float(), persistent=False)

        r = radii(size, CPU)[size // 2 :, size // 2 :].flatten() / (size / 2)
        pixels = (r < 1).nonzero()[:, 0]
        self.register_buffer("pixels", pixels, persistent=False)
        y, x = pixels // self.reach, pixels % self.reach
        copies = ((2 - (x == 0).double()) * (2 - (y == 0).double()))[:, None]
        turns = torch.atan2(-y.double(), x.double())[:, None] * torch.arange(orders, device=CPU)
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
                matrix = values * waves[part][:, m[chosen]]
                self.register_buffer(f"matrix{parity}{part}", matrix, persistent=False)

    def _groups(self) -> list[tuple[int, int, Tensor, Tensor]]:
        """Each quarter of the functions: its sign under y → −y and x → −x, its slots and values."""
        signs = {"00": (1, 1), "01": (-1, -1), "10": (1, -1), "11": (-1, 1)}
        buffers = dict(self.named_buffers())
        return [(*signs[x], buffers[f"slots{x}"], buffers[f"matrix{x}"]) for x in signs]

    def forward(self, images: Tensor) -> Tensor:
        centre = self.size // 2
        after, before = slice(centre, None), slice(centre + 1 - self.reach, centre + 1)
        lower, upper = images[..., after, :], images[..., before, :].flip(-2)
        by_y = {1: lower + upper, -1: lower - upper}
        values, places = [], []
        for y_sign, x_sign, slots, matrix in self._groups():
            rows = by_y[y_sign]
            folded = rows[..., after].add(rows[..., before].flip(-1), alpha=x_sign).flatten(-2)
            values.append(folded.index_select(-1, self.pixels) @ matrix.to(images.dtype))
            places.append(slots)
        parts = images.new_zeros((*images.shape[:-2], 2 * self.shape[0] * self.shape[1]))
        parts = parts.index_add(-1, torch.cat(places), torch.cat(values, -1))
        parts = parts.unflatten(-1, (*self.shape, 2))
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
            quadrant = parts.new_zeros((len(parts), half**2)).index_copy_(1, self.pixels, values)
            quadrant = quadrant.view(-1, half, half) * overlap
            for y in (1, -1):
                for x in (1, -1):
                    sign = ((y_sign if y < 0 else 1) * (x_sign if x < 0 else 1)) ** exponent
                    images[:, centre + y * axis[:, None], centre + x * axis] += sign * quadrant
        return images

    @property
    def dof(self) -> Tensor:
        """``(Q, M)``: the degrees of freedom of each coefficient."""
        return (self.zeros > 0) * (1 + (torch.arange(self.shape[1], device=self.zeros.device) > 0))

    def images(self, coefficients: Tensor) -> Tensor:
        """The inverse of ``forward``, within the band."""
        return self.adjoint(coefficients * self.dof)

    def variances(self, variance: Tensor) -> Tensor:
        """Of each pixel, given those of independent coefficients."""
        return self.adjoint(variance * self.dof * (1 + 1j), exponent=2)


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def fourier_bessel(size: int, device: torch.device) -> FourierBessel:
    return FourierBessel(size).to(device)
