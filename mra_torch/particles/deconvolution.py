"""The Wiener filter under a CTF, without taking the CTF's square as diagonal.

That suffices for aligning. But the CTF rises so steeply from frequency 0 that the averages would
have the wrong overall density.
"""

import torch
from torch import Tensor

from mra_torch.images.disc import Disc, Spectra, ring_numbers, spectra_of

STEPS = 25  # of conjugate gradients. Tuned: the error has stopped falling by then.


def deconvolved(sums: Tensor, mass: Tensor, gain: Tensor, rings: Tensor | None, on: Disc) -> Tensor:
    """The solution of ``(Σ AᵀA + ridge) θ = sums``, where ``mass`` is about the diagonal of that sum.

    ``rings (K, R)`` is the sum ring by ring. With no CTF, the solution is ``gain · sums / mass``.
    """
    scale = gain / mass
    if rings is None:
        return sums * scale
    squares = rings.float()[:, ring_numbers(on.size, on.device).clamp_max(rings.shape[1] - 1)]
    ridge = mass * (1 / gain.clamp_min(1e-6) - 1)

    def applied(signals: Tensor) -> Tensor:
        spectra = spectra_of(on.padded(on.bessel.images(signals)), on.size)
        return on.coefficients(Spectra(spectra * squares, None)) + ridge * signals

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return ((left * right.conj()).real * on.bessel.dof).sum((1, 2), True) + 1e-300

    solution, residual = torch.zeros_like(sums), sums
    direction = scale * residual
    size = dot(residual, direction)
    for _ in range(STEPS):
        change = applied(direction)
        step = size / dot(direction, change)
        solution, residual = solution + step * direction, residual - step * change
        last, size = size, dot(residual, scale * residual)
        direction = scale * residual + size / last * direction
    return solution
