import pytest
import tensorly
import torch
from helpers import error

import mra_torch as mra


@pytest.mark.parametrize("decompose", ["jennrich", "cp"])
def test_decompositions_rebuild_a_low_rank_tensor(decompose):
    factors = [torch.randn(size, 4, dtype=torch.float64) for size in (7, 6, 5)]
    tensor = torch.einsum("ar,br,cr->abc", *factors)
    weights, found = getattr(mra.decomposition, decompose)(tensor, 4)
    assert torch.allclose(torch.einsum("r,ar,br,cr->abc", weights, *found), tensor, atol=1e-7)
    assert tensorly.get_backend() == "numpy"


@pytest.mark.parametrize(("d", "classes"), [(11, 1), (11, 2), (11, 6), (12, 3), (12, 6)])
def test_jennrich_is_exact_without_noise(d, classes):
    signals = torch.randn(classes, d, dtype=torch.float64)
    sample = mra.simulate(signals, 400, 0, torch.arange(classes) + 2)
    result = mra.recover(sample.observations, classes, method="jennrich")
    found = mra.match(result.signals, signals)
    assert found.error < 1e-6
    assert result.converged
    assert torch.allclose(
        result.weights[found.order], torch.bincount(sample.labels).double() / 400, atol=1e-6
    )


def test_jennrich_says_when_it_has_not_found_the_signals():
    signal = mra.make_signals("gaussian", 1, 15)
    mirrored = torch.cat([signal, signal.flip(1)])  # Order 5 needs power spectra that differ.
    rows = mra.simulate(mirrored, 20_000, 0.3).observations
    result = mra.recover(rows, 2, method="jennrich")
    assert error(result.signals, mirrored) > 0.2
    assert not result.converged
    assert "method=likelihood" in " ".join(result.notes)
