"""Jennrich's algorithm and CP by alternating least squares, for any real tensor of order 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorly as tl
import torch
from tensorly.cp_tensor import CPTensor, cp_normalize
from tensorly.decomposition import parafac
from tensorly.tenalg import khatri_rao, mode_dot, multi_mode_dot
from torch import Tensor

from mra_torch.core.devices import full_precision, generator, normal
from mra_torch.core.errors import InputError
from mra_torch.core.limits import check_count
from mra_torch.core.tensors import as_tensor

ITERATIONS = 30
JUDGES = 48  # So many slices show which probe has done best.


@contextmanager
def backend(device: torch.device) -> Iterator[None]:
    """tensorly on PyTorch, for this thread and this block only."""
    # tensorly makes a few tensors without naming a device.
    with tl.backend_context("pytorch", local_threadsafe=True), full_precision(), device:
        yield


def _checked(tensor: Any, rank: int) -> Tensor:
    tensor = as_tensor(tensor, "the tensor")
    if tensor.ndim != 3 or tensor.is_complex() or not tensor.isfinite().all():
        raise InputError(
            f"Expected a real, finite tensor of order 3, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)}."
        )
    shape = tuple(tensor.shape)
    check_count(f"The rank of a tensor of shape {shape}", rank, 1, min(shape[:2]))
    return tensor


def _orthogonal(tensor: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
    """``Q`` and ``V`` with ``tensor ≈ Σ q ⊗ q ⊗ v`` and ``Q`` orthogonal."""
    slices = mode_dot(tensor, probes, 2).movedim(2, 0)
    bases = torch.stack([tl.eigh((x + x.T) / 2)[1] for x in slices])

    def third(tensor: Tensor, vectors: Tensor) -> Tensor:
        return (mode_dot(tensor, vectors.T, 0) * vectors.T[..., None]).sum(1).T

    # The components are orthogonal, so the most energy kept is the least residual.
    some = tensor[..., :: -(-tensor.shape[2] // JUDGES)].contiguous()
    energies = torch.stack([third(some, vectors).square().sum() for vectors in bases])
    best = bases[energies.argmax()]
    return best, third(tensor, best)


def _general(tensor: Tensor, rank: int, probes: Tensor) -> list[Tensor]:
    """Factors from the eigenvectors of ``A B⁻¹``, for two slices ``A`` and ``B``."""
    bases = [tl.eigh(m @ m.T)[1][:, -rank:] for m in (tl.unfold(tensor, mode) for mode in (0, 1))]
    core = multi_mode_dot(tensor, bases, modes=[0, 1], transpose=True)
    candidates = []
    for pair in zip(probes, probes.roll(1, 0) + 0.5 * probes.roll(1, 1), strict=True):
        a, b = (mode_dot(core, probe, 2) for probe in pair)
        vectors = torch.linalg.eig(a @ torch.linalg.pinv(b))[1]
        first = vectors.real + vectors.imag  # Noise can make a pair complex; this spans its plane.
        second = (torch.linalg.pinv(first) @ b).T
        design = khatri_rao([first, second])
        third = (torch.linalg.pinv(design) @ tl.unfold(core, 2).T).T
        residual = float((third @ design.T - tl.unfold(core, 2)).norm())
        candidates.append((residual, [bases[0] @ first, bases[1] @ second, third]))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def jennrich(
    tensor: Any, rank: int, *, gram: Any = None, floor: float = 0.0, probes: int = 8, seed: int = 0
) -> CPTensor:
    """Decompose ``tensor = Σ a ⊗ b ⊗ c`` by diagonalising random slices of it.

    The ``a`` must be linearly independent, the ``b`` too, and no two ``c`` parallel (Harshman,
    1970; Perry et al., 2019, Section 4).

    Parameters
    ----------
    gram
        If ``a = b``, a positive combination ``Σ w a aᵀ``, such as the second moment. Whitening by
        it makes the eigenproblem symmetric, which withstands far more noise.
    floor
        Eigenvalues of ``gram`` are raised to this; twice their sampling error serves well.
    probes
        Random slices to try. The one that leaves the least residual is kept.

    Returns
    -------
    A ``CPTensor`` of PyTorch tensors whose factors have unit columns.
    """
    tensor = _checked(tensor, rank)
    shape = (check_count("probes", probes, 1), tensor.shape[2])
    directions = normal(shape, generator(seed, 3), tensor.device).to(tensor.dtype)
    with backend(tensor.device):
        if gram is None:
            factors = _general(tensor, rank, directions)
        else:
            values, basis = tl.eigh(as_tensor(gram, "gram").to(tensor))
            limits = torch.finfo(tensor.dtype)
            least = values[-1].abs() * limits.eps + limits.tiny
            roots, basis = values[-rank:].clamp_min(floor).maximum(least).sqrt(), basis[:, -rank:]
            whitened = multi_mode_dot(tensor, [basis / roots] * 2, modes=[0, 1], transpose=True)
            vectors, third = _orthogonal(whitened, directions)
            factors = [(basis * roots) @ vectors] * 2 + [third]
        return cp_normalize(CPTensor((tensor.new_ones(rank), factors)))


def cp(
    tensor: Any,
    rank: int,
    *,
    init: CPTensor | None = None,
    iterations: int = ITERATIONS,
    seed: int = 0,
) -> CPTensor:
    """Fit ``tensor ≈ Σ a ⊗ b ⊗ c`` by alternating least squares, starting from `jennrich`.

    From a random start it fails on these tensors even without noise, so ``init`` defaults to
    Jennrich's answer. Returns a ``CPTensor`` whose factors have unit columns.
    """
    tensor = _checked(tensor, rank)
    start = jennrich(tensor, rank, seed=seed) if init is None else init
    scale = tensor.norm().clamp_min(torch.finfo(tensor.dtype).tiny)
    with backend(tensor.device):
        factors = [factor.clone() for factor in start.factors]
        factors[2] *= start.weights / scale
        weights, factors = parafac(
            tensor / scale,
            rank,
            n_iter_max=check_count("iterations", iterations, 1),
            init=CPTensor((tensor.new_ones(rank), factors)),
            tol=0,
            l2_reg=4 * torch.finfo(tensor.dtype).eps,  # a vanished component stops no solve
            random_state=seed % 2**32,
        )
        return cp_normalize(CPTensor((weights * scale, factors)))
