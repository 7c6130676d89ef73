import torch
from hypothesis import given
from hypothesis import strategies as st

from mra_torch.core.fourier import back_projection, correlator, harmonics


@given(st.integers(2, 40), st.integers(2, 50), st.integers(1, 3))
def test_any_number_of_points_and_frequencies_matches_the_sums(points, frequencies, channels):
    rows, templates = torch.randn(2, 3, channels, frequencies, dtype=torch.complex128)
    waves = (
        2j
        * torch.pi
        / points
        * torch.arange(points).double().outer(torch.arange(frequencies).double())
    ).exp()
    expected = torch.einsum("ncf,kcf,jf->nkj", rows, templates.conj(), waves).real
    assert torch.allclose(correlator(templates, points)(rows), expected)
    assert torch.allclose(harmonics(expected, frequencies), (expected + 0j) @ waves.conj())
    sums = torch.einsum("nkj,ncf,jf->kcf", expected + 0j, rows, waves)
    assert torch.allclose(back_projection(rows, expected), sums)
