"""How alike classes are in shape."""

from collections.abc import Iterable

import torch

from mra_torch.core.fourier import correlator, fast_length
from mra_torch.core.tensors import power
from mra_torch.model import Model


def unlike(model: Model, classes: Iterable[int], limit: float) -> list[int]:
    """Those of ``classes`` that are no louder, fainter, negated or mirrored copy of an earlier one.

    ``limit`` is the cosine from which one counts as a copy.
    """
    signals = model.signals * model.noise.with_means(False).precision.sqrt()
    signals = signals / power(signals).sum((1, 2), True).sqrt().clamp_min(1e-30)
    correlate = correlator(signals, fast_length(4 * model.d))
    cosines = (correlate(x).abs().amax(2) for x in (signals, signals.conj_physical()))
    alike, kept = (torch.maximum(*cosines) > limit).tolist(), list[int]()
    for k in classes:
        if not any(alike[k][j] for j in kept):
            kept.append(k)
    return kept
