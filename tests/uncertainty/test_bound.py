import pytest
import torch

import mra_torch as mra


def draw(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_the_bound_is_the_known_shift_error_at_low_noise_and_cubic_at_high():
    signals = draw(0, 2, 15)
    assert mra.cramer_rao(signals, None, 0.1, 1000) == pytest.approx(
        0.1 * (30 / 500) ** 0.5 / float(signals.norm()), rel=0.03
    )
    ratio = mra.cramer_rao(signals[:1], None, 24, 1000) / mra.cramer_rao(
        signals[:1], None, 12, 1000
    )
    assert ratio == pytest.approx(8, rel=0.15)
