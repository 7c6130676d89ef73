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
