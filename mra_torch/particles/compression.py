"""The noise spectrum of images, and the few combinations of coefficients that stand above it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mra_torch.images.bessel import FourierBessel

# A function with m/z above this lives in the outer third of the disc, where there is only noise.
RIM = 0.65
# Tuned: the size of the compressed rows. A pass costs in proportion to it.
MAX_CHANNELS, MAX_FREQUENCIES, FEWEST_FREQUENCIES = 10, 32, 4
# Noise is not resolved below this share of the strongest coefficient: rotating pixels adds as much.
NOISE_FLOOR = 1e-5


def radial_profile(values: Tensor, basis: FourierBessel, used: Tensor) -> Tensor:
    """``values (Q, M)`` of the ``used`` coefficients, smoothed into a function of radial frequency."""
    z, known = basis.zeros.flatten().double(), basis.zeros[used].double()
    knots = torch.arange(int(z.max()) + 2, dtype=z.dtype, device=z.device)
    weights = (-(((knots[:, None] - known) / (1 + known / 25)) ** 2) / 2).softmax(1)
    profile = (weights @ values[used].clamp_min(1e-30).log()).exp()
    smooth = torch.lerp(profile[z.long()], profile[z.long() + 1], z.frac())
    return smooth.view_as(values).clamp_min(1e-30)


def rim_noise(covariances: Tensor, basis: FourierBessel) -> Tensor:
    """The noise variance ``(Q, M)``, from functions that do not reach the particle."""
    variance = covariances.diagonal(dim1=1, dim2=2).T
    order = torch.arange(basis.shape[1], device=variance.device)
    share = torch.where(basis.zeros > 0, order / basis.zeros, 0)
    rim = share >= min(RIM, 0.9 * float(share.max()))
    return radial_profile(variance, basis, rim).maximum(NOISE_FLOOR * variance.max())


def second_moments(coefficients: Tensor) -> Tensor:
    """``(M, Q, Q)``, summed over ``(n, Q, M)``. The real part is that of mirrored images too."""
    transposed = coefficients.flatten(1).T.contiguous()
    parts = torch.view_as_real(transposed).view(*coefficients.shape[1:], -1)
    parts = parts.transpose(0, 1)
    return (parts @ parts.mT).double()


@dataclass(frozen=True)
class Compression:
    """For each angular frequency, the principal components of the whitened coefficients."""

    vectors: Tensor  # (F, Q, C), with zero columns where a frequency has fewer components

    @classmethod
    def fit(
        cls, covariances: Tensor, noise: Tensor, count: int, basis: FourierBessel
    ) -> "Compression":
        whitening = (noise.rsqrt() * (basis.zeros > 0)).T[:MAX_FREQUENCIES]
        transform = torch.diag_embed(whitening)
        # A constant added to an image must change nothing.
        ones = torch.ones(basis.size, basis.size, dtype=torch.float32, device=noise.device)
        constant = torch.nn.functional.normalize(basis(ones)[:, 0].real * whitening[0], dim=0)
        transform[0] -= (whitening[0] * constant)[:, None] * constant
        whitened = transform.mT @ covariances[: len(transform)] @ transform
        values, vectors = torch.linalg.eigh(whitened)
        values, vectors = values.flip(1)[:, :MAX_CHANNELS], vectors.flip(2)[..., :MAX_CHANNELS]
        # The largest eigenvalue that noise gives (Marchenko and Pastur), with room for its error.
        dof = basis.dof.T[: len(values)]
        edge = 1.03 * (1 + ((dof > 0).sum(1, True) / (count * dof[:, :1])).sqrt()) ** 2
        kept = values > edge.maximum(1e-4 * values.max())
        kept[:FEWEST_FREQUENCIES, 0] = True
        channels, frequencies = int(kept.sum(1).max()), int(kept[:, 0].nonzero().max()) + 1
        # Each component has about unit variance, whatever the noise.
        deviation = values[:, 0].clamp_min(1e-30).sqrt().mean()
        vectors = transform @ vectors * (kept / deviation)[:, None]
        return cls(vectors[:frequencies, :, :channels])

    def __call__(self, coefficients: Tensor) -> Tensor:
        """``(n, Q, M)`` to ``(n, C, F)``."""
        kept = coefficients[..., : len(self.vectors)]
        return torch.einsum("nqf,fqc->ncf", kept, self.vectors.to(kept.dtype))

    def expand(self, signals: Tensor, noise: Tensor) -> Tensor:
        """``(K, C, F)`` back to the least ``(K, Q, M)``, in units of the noise, that give them."""
        frequencies, deviation = len(self.vectors), noise.sqrt()
        back = torch.linalg.pinv(self.vectors * deviation.T[:frequencies, :, None])
        kept = torch.einsum("kcf,fcq->kqf", signals, back.to(signals.dtype))
        return torch.nn.functional.pad(kept, (0, noise.shape[1] - frequencies)) * deviation

    def functions(self, basis: FourierBessel) -> tuple[Tensor, Tensor]:
        """The same map straight from pixels: images ``(M, size, size)``, and the slot of each."""
        used = self.vectors.any(1).T[..., None].repeat(1, 1, 2)
        used[:, 0, 1] = False
        c, f, part = used.nonzero().T
        coefficients = self.vectors.new_zeros((len(c), *basis.shape), dtype=torch.complex128)
        values = self.vectors[f, :, c] * torch.where(part == 1, 1j, 1)[:, None]
        coefficients[torch.arange(len(c), device=c.device), :, f] = values
        return basis.adjoint(coefficients), 2 * (c * len(self.vectors) + f) + part
