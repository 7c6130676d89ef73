import pytest
import torch

import mra_torch as mra


def draw(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_simulated_rows_follow_the_model():
    signals = draw(0, 2, 7)
    sample = mra.simulate(signals, 20_000, 0.5, [3, 1], seed=1)
    clean = torch.stack(
        [
            signals[k].roll(int(step))
            for k, step in zip(sample.labels[:3000], sample.shifts, strict=False)
        ]
    )
    assert (sample.observations[:3000] - clean).std() == pytest.approx(0.5, rel=0.02)
    assert sample.labels.float().mean() == pytest.approx(0.25, abs=0.01)
    assert torch.bincount(sample.shifts).min() > 2600
    assert torch.equal(
        sample.observations, mra.Simulation(signals, 20_000, 0.5, [3, 1], seed=1).tensor()
    )
