"""One harness for every layer."""

import copy
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import mra_torch as mra
from mra_torch import nn

D = 13


class Against(torch.nn.Module):
    """`RhoLoss` with a fixed target, so that it takes one input as the other layers do."""

    def __init__(self, channels):
        super().__init__()
        self.loss = nn.RhoLoss(channels, reduction="none")
        self.register_buffer("target", torch.randn(2, *([channels] if channels else []), D))

    def forward(self, x):
        return self.loss(x, self.target)


@dataclass
class Case:
    name: str
    build: Any
    channels: int | None

    def input(self, *batch):
        row = (D,) if self.channels is None else (self.channels, D)
        if self.name == "Recover":
            sets = [
                mra.simulate(torch.randn(2, *row), 14, 0.02, [2, 1], seed=1).observations
                for _ in range(torch.Size(batch).numel())
            ]
            return torch.stack(sets).reshape(*batch, 14, *row)
        shape = {"RhoLoss": (2, *row), "SteerableExpansion": (D, D)}.get(self.name, row)
        return torch.randn(*batch, *shape)


BUILDERS = {
    "PowerSpectrum": lambda c: nn.PowerSpectrum(D, c),
    "Bispectrum": lambda c: nn.Bispectrum(D, c),
    "MomentTensor": lambda c: nn.MomentTensor(D, 3 if c is None else 2, c),
    "Invariants": lambda c: nn.Invariants(D, c, sigma=0.3, selective=c is not None),
    "Mixture": lambda c: nn.Mixture(D, 2, c, oversample=c or 1),
    "Recover": lambda c: nn.Recover(D, 1 if c is None else 2, c),
    "RhoLoss": Against,
}
CASES = [Case(name, build, c) for name, build in BUILDERS.items() for c in (None, 2)]
CASES.append(Case("SteerableExpansion", lambda c: nn.SteerableExpansion(D, 2, 3), None))


def each(*skipped):
    cases = [case for case in CASES if case.name not in skipped]
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.name}-{case.channels}")


def real(output):
    output = output.signals if isinstance(output, nn.Recovered) else output
    return torch.view_as_real(output) if output.is_complex() else output


def close(a, b, tolerance=1e-4):
    return torch.allclose(real(a).double(), real(b).double(), rtol=tolerance, atol=tolerance)


@each("SteerableExpansion")
def test_shifts_change_nothing(case):
    layer, x = case.build(case.channels), case.input(3)
    steps = torch.randint(D, x.shape[: -2 if case.channels else -1])
    assert close(layer(mra.shift(x, steps[..., None] if case.channels else steps)), layer(x))


@each()
def test_any_leading_axes(case):
    layer, x = case.build(case.channels), case.input(2, 2)
    assert close(real(layer(x))[1, 0], layer(x[1, 0]))


@each()
def test_gradcheck(case):
    layer, x = case.build(case.channels).double(), case.input().double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: real(layer(x)), x, fast_mode=True)


@each()
def test_half_precision_and_autocast_compute_in_float32(case):
    layer, x = case.build(case.channels), case.input(2).half()
    expected = layer(x.float())
    with torch.autocast("cpu"):
        assert real(layer(x)).dtype == torch.float32
        assert close(layer(x), expected, 1e-6)
    assert real(layer(x.bfloat16())).dtype == torch.float32
    assert close(layer.half()(x), expected, 2e-2)


@each()
def test_state_dict_deepcopy_and_devices(case):
    layer, other, x = case.build(case.channels), case.build(case.channels), case.input(2)
    other.load_state_dict(layer.state_dict())
    assert close(other(x), layer(x), 0)
    assert close(copy.deepcopy(layer)(x), layer(x), 0)
    expected = layer(x)
    with torch.device("meta"):
        found = layer(x)
    assert close(found, expected, 0)
    if case.name not in ("Recover", "RhoLoss"):  # These two look at values.
        assert layer.to("meta")(x.to("meta")).is_meta


@each("Recover")
def test_gradients_are_finite_at_zero(case):
    x = torch.zeros_like(case.input(2), requires_grad=True)
    real(case.build(case.channels)(x)).sum().backward()
    assert x.grad.isfinite().all()


@each("Recover", "RhoLoss")
def test_compile_vmap_and_export(case):
    layer, x = case.build(case.channels), case.input(3)
    torch._dynamo.reset()
    assert close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert close(torch.vmap(layer)(x), layer(x))
    assert close(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert layer(x[:0]).shape[0] == 0


@each()
def test_errors_name_the_layer_and_both_shapes(case):
    layer, x = case.build(case.channels), case.input(2)
    with pytest.raises(ValueError, match=rf"{case.name} expected.*{D}\).*got.*{D - 1}\)"):
        layer(x[..., 1:])
    with pytest.raises(ValueError, match=rf"{case.name} expected.*floating.*got torch.int64"):
        layer(x.long())


@pytest.mark.gpu
@each()
def test_the_gpu_agrees(case):
    layer, x = case.build(case.channels), case.input(2)
    expected = real(copy.deepcopy(layer).double()(x.double()))
    with torch.autocast("cuda"):
        assert close(real(layer.cuda()(x.cuda())).cpu(), expected, 1e-3)


class Parent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.ones(len(CASES), D))
        self.layers = torch.nn.ModuleList(case.build(case.channels) for case in CASES)
        self.moments = mra.Moments(D)

    def forward(self, inputs):
        self.moments(inputs[0])
        parts = zip(self.layers, self.gains, inputs, strict=True)
        return sum(real(layer(gain * x)).square().mean() for layer, gain, x in parts)


def train_on_rank(rank, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    parent = Parent()
    alone, inputs = copy.deepcopy(parent), [[case.input(2 + r) for case in CASES] for r in range(2)]
    shared = torch.nn.parallel.DistributedDataParallel(parent)
    for _ in range(2):
        shared(inputs[rank]).backward()
        alone(inputs[_]).backward()
    for ours, theirs in zip(parent.parameters(), alone.parameters(), strict=True):
        assert close(ours.grad, theirs.grad, 1e-3)
    assert parent.moments.count == 2 * (2 + rank)
    torch.distributed.destroy_process_group()


def test_two_ranks_average_their_gradients(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (tmp_path / "rendezvous",), nprocs=2)


@pytest.mark.filterwarnings("ignore:Torchinductor")
@pytest.mark.parametrize("name", ["Bispectrum", "MomentTensor", "Mixture", "SteerableExpansion"])
def test_inductor_gets_the_gradient_right(name):
    case = next(case for case in CASES if case.name == name)
    layer, x = case.build(None), case.input(20).requires_grad_()
    torch._dynamo.reset()
    outputs = [real(f(x)) for f in (torch.compile(layer, fullgraph=True), layer)]
    weights = torch.randn(outputs[0].shape)
    assert close(*(torch.autograd.grad((y * weights).sum(), x)[0] for y in outputs), 1e-3)
