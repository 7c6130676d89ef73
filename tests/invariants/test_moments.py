import pytest
import torch
from helpers import dense_moment, direct_bispectrum
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra


@pytest.mark.parametrize(("d", "channels"), [(5, None), (6, None), (3, 2), (4, 2)])
def test_every_order_matches_brute_force(d, channels):
    rows = torch.randn(12, channels or 1, d, dtype=torch.float64) + 0.7
    moments = mra.Moments(d, 5, channels).update(rows if channels else rows[:, 0])
    for order in range(1, 6):
        assert torch.allclose(moments.tensor(order), dense_moment(rows, order))


@given(st.integers(2, 20), st.integers(1, 29))
def test_merging_parts_equals_one_pass(d, cut):
    rows = torch.randn(30, d, dtype=torch.float64) + 3
    merged = mra.Moments(d).update(rows[:cut]).merge(mra.Moments(d).update(rows[cut:]))
    assert merged.count == 30
    assert torch.allclose(merged.bispectrum(), direct_bispectrum(rows).mean(0))
    assert torch.allclose(
        merged.power_spectrum(), torch.fft.fft(rows, norm="ortho").abs().square().mean(0)
    )
    assert torch.allclose(merged.mean(), rows.mean())


@pytest.mark.parametrize("d", [3, 4])
def test_debiasing_is_exact_on_a_gaussian_quadrature(d):
    # Three-point Gauss–Hermite nodes, with weights 1:4:1, have the moments of noise up to order 5.
    nodes = torch.tensor([-(3**0.5), 0, 0, 0, 0, 3**0.5], dtype=torch.float64)
    signal = torch.randn(d, dtype=torch.float64)
    moments = mra.Moments(d, 5).update(signal + 0.8 * torch.cartesian_prod(*[nodes] * d))
    for order in range(1, 6):
        assert torch.allclose(
            moments.tensor(order, sigma=0.8), dense_moment(signal[None, None], order)
        )


def test_state_survives_casts_and_a_state_dict():
    moments = mra.Moments(8).update(1e4 * torch.randn(500, 8))
    expected, copy = moments.bispectrum(), mra.Moments(8)
    copy.load_state_dict(moments.half().to(torch.float32).state_dict())
    assert copy.count == 500
    assert torch.equal(copy.bispectrum(), expected)


def test_the_compiled_kernel_agrees():
    for d, n in ((10, 9000), (17, 300)):
        rows = torch.randn(n, d) + 1
        fused, plain = (
            mra.Moments(d, compile=flag).update(rows).bispectrum() for flag in (True, False)
        )
        assert torch.allclose(fused, plain, rtol=1e-4, atol=1e-4)


def test_compile_falls_back_without_a_compiler(python, tmp_path):
    code = (
        "import mra_torch as m, torch; print(float(m.Moments(6, "
        "compile=True).update(torch.ones(9, 6)).mean()))"
    )
    done = python(
        "-c", code, env={"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    )
    assert float(done.stdout) == pytest.approx(1)


def test_bad_input_is_named():
    with pytest.raises(mra.InputError, match=r"expected real rows of shape \(8,\)"):
        mra.Moments(8).update(torch.randn(4, 9))
    with pytest.raises(mra.InputError, match="too many"):
        mra.Moments(2000, 5)
    with pytest.raises(mra.InputError, match="order"):
        mra.Moments(8, 6)


def test_one_compiled_kernel_serves_every_size():
    for n in (100, 5000):  # Inductor sums long and short axes differently.
        mra.Moments(9, compile=True).update(torch.randn(n, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for d, n in ((12, 77), (30, 9000), (31, 64)):
            assert mra.Moments(d, compile=True).update(torch.randn(n, d)).count == n
