"""The paper's ``T⁽⁵⁾``, whitened by ``T⁽⁴⁾``, without ever forming either.

Read as a matrix on pairs of coefficients, ``T⁽⁴⁾`` is block diagonal by the pairs' total frequency,
and each block has rank K. Whitening turns the pairs into a signal of K channels, and what is left
of ``T⁽⁵⁾`` is that signal's bispectrum with the data.
"""

import numpy as np
import torch
from torch import Tensor

from mra_torch.invariants.dense import Layout, moment_tensor, polyspectrum
from mra_torch.invariants.tables import Table, multisets, orderings


def _entries(moments: Tensor, table: Table, *parts: np.ndarray) -> Tensor:
    """The moments whose factors are ``parts`` side by side; their leading axes broadcast."""
    shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    tuples = np.concatenate([np.broadcast_to(x, (*shape, x.shape[-1])) for x in parts], -1)
    found = Layout(*(torch.as_tensor(x, device=moments.device) for x in table.locate(tuples)))
    return polyspectrum(moments, found)


def whitened_fifth(moments: Tensor, table: Table, num_classes: int, floor: float) -> Tensor:
    """``Σ e ⊗ e ⊗ R(l) θ[k]`` over classes and shifts, with the ``e`` orthonormal.

    ``moments`` are debiased, and eigenvalues of ``T⁽⁴⁾`` are raised to ``floor``. The shape is
    ``(K d, K d, C d)``.
    """
    d, channels, device = table.d, table.channels, moments.device
    pairs = multisets(table.size, 2)
    totals = (pairs // channels).sum(1) % d
    keys = np.array([table.size, 1])
    mirror = np.searchsorted(pairs @ keys, np.sort(table.negated[pairs], 1) @ keys)
    roots = torch.as_tensor(orderings(pairs) ** 0.5, device=device)
    blocks = [np.flatnonzero(totals == total) for total in range(d // 2 + 1)]

    whitening = moments.new_zeros((len(pairs), num_classes))
    for total, block in enumerate(blocks):
        own, opposite = (torch.as_tensor(x, device=device) for x in (block, mirror[block]))
        matrix = _entries(moments, table, pairs[block, None], pairs[mirror[block]])
        values, vectors = torch.linalg.eigh(matrix * roots[own] * roots[own, None])
        values, vectors = values[-num_classes:], vectors[:, -num_classes:]
        if 2 * total % d == 0:  # The whitened signal is real, so this coefficient must be.
            twins = vectors[np.searchsorted(block, mirror[block])]
            vectors = vectors * (-0.5j * (vectors * twins).sum(0).angle()).exp()
        values = values.clamp_min(floor).maximum(1e-14 * values.abs().max())
        rows = vectors.conj() * values.rsqrt() * roots[own, None]
        whitening[opposite], whitening[own] = rows.conj_physical(), rows

    spectrum = moments.new_zeros((d, d, num_classes, num_classes, channels))
    second = torch.as_tensor(totals, device=device)
    for total, block in enumerate(blocks):
        last = (-(total + totals) % d * channels)[:, None, None] + np.arange(channels)[:, None]
        values = _entries(moments, table, pairs[block, None, None], pairs[:, None], last)
        half = torch.einsum("pa,pqc->qac", whitening[block.tolist()], values)
        spectrum[total].index_add_(0, second, half[:, :, None] * whitening[:, None, :, None])
        if 2 * total % d:
            spectrum[-total] = spectrum[total].flip(0).roll(1, 0).conj()
    return moment_tensor(spectrum.permute(2, 3, 4, 0, 1), d, 3)
