"""What a GPU needs, checked on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mra_torch as mra


class RealEnds(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._fft_c2r.default and len(arguments[1]) == 1:
            values, (axis,), _, length = arguments
            ends = values.movedim(axis, 0)[[0, length // 2][: 2 - length % 2]]
            assert ends.imag.abs().max() <= 1e-5 * values.abs().max()
            self.calls += 1
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    "flaws", [{}, {"fractional": True, "mirrored": 0.4}, {"gaps": 0.1}], ids=str
)
def test_inverse_transforms_get_real_values_at_both_ends(flaws):
    signals = torch.randn(2, 24)
    with RealEnds() as mode:
        rows = mra.simulate(signals, 600, 0.5, **flaws).observations
        result = mra.recover(rows, 2)
        result.assign(rows)
        mra.match(result.signals, signals, fractional=True)
        mra.nn.Mixture(24, 2, oversample=2).denoise(rows, ~rows.isnan())
    assert mode.calls


def test_the_callers_precision_is_restored_in_either_style(python):
    code = """if True:
        import torch
        from mra_torch.core.devices import full_precision
        matmul = torch.backends.cuda.matmul
        torch.backends.fp32_precision = "tf32"
        with full_precision():
            assert not matmul.allow_tf32
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
        matmul.allow_tf32 = True
        with full_precision():
            assert not matmul.allow_tf32
        assert matmul.allow_tf32
    """
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
