import math

import numpy as np
import pytest
import scipy.special
import torch

import mra_torch as mra
from mra_torch.images.bessel import FourierBessel
from mra_torch.images.geometry import resample, rotate


@pytest.mark.parametrize("size", [32, 33])
def test_the_basis_inverts_and_steers(size):
    basis, views = FourierBessel(size), resample(mra.particle_views(2, 19), size)
    coefficients = basis(views)
    assert (basis.images(coefficients) - views).norm() < 0.03 * views.norm()
    turned = coefficients * (-1j * math.radians(40) * torch.arange(basis.shape[1])).exp()
    assert (basis(rotate(views, torch.tensor([40.0, 40]))) - turned).norm() < 0.02 * turned.norm()


def test_rotation_is_counter_clockwise_and_features_ignore_it():
    views, expansion = mra.particle_views(2, 49), mra.nn.SteerableExpansion(49)
    assert torch.allclose(
        rotate(views, torch.tensor([90.0, 90])), views.rot90(1, (1, 2)), atol=0.01
    )
    network = torch.nn.Sequential(expansion, mra.nn.Invariants(expansion.d, expansion.channels))
    features, turned = network(views), network(rotate(views, torch.tensor([33.0, 211])))
    assert (features - turned).norm() < 0.02 * (features[0] - features[1]).norm()


def test_the_functions_are_bessels_that_vanish_at_the_rim():
    basis, (q, m) = FourierBessel(41), (3, 5)
    assert float(basis.zeros[q, m]) == pytest.approx(scipy.special.jn_zeros(m, q + 1)[q])
    coefficients = torch.zeros(1, *basis.shape)
    coefficients[0, q, m] = 1
    found = basis.adjoint(coefficients)[0, 20, 20:]
    expected = torch.tensor(scipy.special.jv(m, float(basis.zeros[q, m]) * np.arange(21) / 20.5))
    assert torch.allclose(found / found.norm(), (expected / expected.norm()).float(), atol=1e-4)
