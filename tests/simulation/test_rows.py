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


def test_windows_gains_and_mirrors_are_as_the_sample_says():
    signal, flaws = draw(0, 12), {"jitter": 3, "gain_spread": 0.3, "negated": 0.2, "mirrored": 0.4}
    sample = mra.simulate(signal, 4000, 0, **flaws)
    for row, step, gain, mirrored in zip(
        sample.observations[:50], sample.shifts, sample.gains, sample.mirrored, strict=False
    ):
        source = signal.flip(0) if mirrored else signal
        recording = torch.cat([source.flip(0), source, source.flip(0)])
        assert torch.allclose(row, gain * recording[12 - step : 24 - step])
    assert sample.shifts.unique().tolist() == list(range(-3, 4))
    found = (
        sample.gains.abs().mean(),
        (sample.gains < 0).double().mean(),
        sample.mirrored.double().mean(),
    )
    assert found == pytest.approx((1, 0.2, 0.4), abs=0.03)


def test_the_noise_has_the_flaws_asked_for():
    def noise(**flaws):
        return mra.simulate(torch.zeros(1, 2, 20), 5000, 1, **flaws).observations

    assert noise(gaps=0.3).isnan().float().mean() == pytest.approx(0.3, abs=0.01)
    padded = noise(padding=0.5).isnan().float().mean((0, 1))
    assert padded[[9, 15]].tolist() == pytest.approx([0, 0.5], abs=0.03)
    assert (noise(spikes=0.02).abs() > 20).float().mean() == pytest.approx(0.02, abs=0.002)
    assert noise(noise_tails=1).abs().median() == pytest.approx(1, abs=0.02)
    assert noise(channel_correlation=0.7).prod(1).mean() == pytest.approx(0.7, abs=0.02)
