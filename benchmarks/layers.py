"""Every layer, forward and backward."""

from functools import partial

import torch

import mra_torch as mra
from benchmarks.baselines import direct_bispectrum
from benchmarks.tools import timed
from mra_torch import nn


def both_ways(layer, x):
    output = layer(x.requires_grad_())
    output = output[0] if isinstance(output, tuple) else output
    (output.real if output.is_complex() else output).sum().backward()


def peer(d):
    """PyPI's `bispectrum`, if it is installed."""
    try:
        from bispectrum import CnonCn
    except ImportError, OSError:
        return None
    return CnonCn(d, selective=False)


def layers(device):
    """Milliseconds for a forward and a backward pass, at d=32 and d=128 with a batch of 256."""
    rows = partial(torch.randn, 256, device=device)

    def sets(d):
        return mra.simulate(
            mra.make_signals("gaussian", 2, d).to(device), 2000, 0.5, [2, 1]
        ).observations

    cases = {
        "direct bispectrum": (lambda d: direct_bispectrum, rows),
        "PyPI's `bispectrum`": (peer, rows),
        "`Bispectrum`": (nn.Bispectrum, rows),
        "`PowerSpectrum`": (nn.PowerSpectrum, rows),
        "`Invariants`": (nn.Invariants, rows),
        "`Invariants`, selective": (partial(nn.Invariants, selective=True), rows),
        "`MomentTensor`, order 2": (partial(nn.MomentTensor, order=2), rows),
        "`Mixture`, K=4": (partial(nn.Mixture, num_classes=4), rows),
        "`RhoLoss`, K=4": (lambda d: partial(nn.RhoLoss(), target=rows(4, d)), partial(rows, 4)),
        "`Recover`, K=2, one set of 2,000": (partial(nn.Recover, num_classes=2), sets),
        "`SteerableExpansion`, d × d": (nn.SteerableExpansion, lambda d: rows(d, d)),
    }
    direct = None
    for name, (build, draw) in cases.items():
        times = {}
        for d in (32, 128):
            layer = build(d)
            layer = layer.to(device) if isinstance(layer, torch.nn.Module) else layer
            times[f"d={d}"] = (
                "not installed"
                if layer is None
                else 1e3 * timed(partial(both_ways, layer, draw(d)), 3 if draw is sets else 15)[0]
            )
        direct = direct or times["d=128"]
        compared = "ispectrum" in name and layer is not None
        yield (
            {"layer": name}
            | times
            | {"direct ÷ this, d=128": direct / times["d=128"] if compared else ""}
        )
