import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra

sizes, seeds = st.integers(2, 24), st.integers(0, 1000)


def draw(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(sizes, seeds, st.integers(-50, 50))
def test_whole_and_fractional_shifts_are_rolls(d, seed, step):
    x = draw(seed, d)
    assert torch.equal(mra.shift(x, torch.tensor(step)), x.roll(step))
    assert torch.allclose(mra.shift(x, torch.tensor(float(step))), x.roll(step))


@given(sizes, seeds)
def test_rho_is_the_least_distance_over_rolls(d, seed):
    a, b = draw(seed, 2, d)
    least = min((a - b.roll(step)).norm() for step in range(d))
    assert torch.allclose(mra.rho(a, b), least)
    assert torch.allclose(mra.rho(a, b, relative=True), least / b.norm())
    assert mra.rho(a, b, fractional=True) <= least + 1e-9


@given(st.integers(3, 24), seeds, st.floats(0, 30))
def test_fractional_rho_undoes_any_shift(d, seed, step):
    x = draw(seed, d)
    assert mra.rho(mra.shift(x, torch.tensor(step, dtype=torch.float64)), x, fractional=True) < 1e-3


@given(st.integers(1, 4), seeds)
def test_match_finds_the_best_pairing(classes, seed):
    estimate, truth = draw(seed, 2, classes, 9)
    best = min(
        mra.rho(estimate[list(p)], truth).norm() for p in itertools.permutations(range(classes))
    )
    found = mra.match(estimate, truth)
    assert found.error == pytest.approx(float(best / truth.norm()))
    assert torch.allclose((found.aligned - truth).norm(dim=1), found.distances)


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


def test_the_bound_is_the_known_shift_error_at_low_noise_and_cubic_at_high():
    signals = draw(0, 2, 15)
    assert mra.cramer_rao(signals, None, 0.1, 1000) == pytest.approx(
        0.1 * (30 / 500) ** 0.5 / float(signals.norm()), rel=0.03
    )
    ratio = mra.cramer_rao(signals[:1], None, 24, 1000) / mra.cramer_rao(
        signals[:1], None, 12, 1000
    )
    assert ratio == pytest.approx(8, rel=0.15)
