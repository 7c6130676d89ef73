"""The GPU against the CPU in float64, with TF32 and autocast switched on by the host."""

import pytest
import torch
from conftest import ROOT
from helpers import error, true_error
from stacks import VIEWS, table

import mra_torch as mra
from mra_torch.api.checks import METHODS

pytestmark = pytest.mark.gpu
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu")


@pytest.fixture(autouse=True)
def careless_host():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with torch.autocast("cuda"):
        yield
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("compile", [False, True])
def test_moments(compile):
    rows = torch.randn(50_000, 31) + 1
    found = mra.Moments(31, compile=compile).update(rows.cuda()).bispectrum()
    assert found.is_cuda
    assert torch.allclose(
        found.cpu(), mra.Moments(31).update(rows.double()).bispectrum(), rtol=1e-5, atol=1e-5
    )


def test_a_seed_simulates_the_same_data():
    signals, flaws = torch.randn(2, 20), {"fractional": True, "spikes": 0.01, "baseline": 1}
    rows = [mra.simulate(x, 500, 1.0, **flaws).observations for x in (signals, signals.cuda())]
    assert torch.allclose(rows[0], rows[1].cpu(), atol=1e-3)


@pytest.mark.parametrize("launch", [(), TORCHRUN])
def test_train_alone_and_over_nccl(python, launch):
    done = python(*launch, ROOT / "train.py", "device=cuda", "data.d=32", "data.n=1e6")
    assert "Verdict:         ok" in done.stdout, done.stderr


@pytest.mark.parametrize("d", [19, 20])
@pytest.mark.parametrize("method", METHODS)
def test_recover(method, d):
    rows = mra.simulate(torch.randn(2, d), 100_000, 0.6, [2, 1]).observations
    expected, found = (
        mra.recover(rows.double(), 2, method=method),
        mra.recover(rows.cuda(), 2, method=method),
    )
    assert found.signals.is_cuda
    assert error(found.signals.cpu(), expected.signals) < 0.2 * expected.predicted_error


def test_rows_that_do_not_fit_are_fed_from_the_host(monkeypatch):
    rows = mra.simulate(
        torch.randn(2, 40), 1_000_000, 1.0, fractional=True, noise_spread=3
    ).observations
    kept = mra.recover(rows, 2, device="cuda")
    monkeypatch.setattr("mra_torch.data.shard.GPU_CACHE_SHARE", 0)
    assert (
        error(mra.recover(rows, 2, device="cuda").signals, kept.signals, fractional=True)
        < 0.2 * kept.predicted_error
    )


@pytest.mark.parametrize(
    "flaws",
    [
        {"fractional": True, "sigma": 0.02},
        {"noise_correlation": 0.6, "baseline": 3},
        {"uneven": True, "sigma": 2.0},
        {"jitter": 5},
        {"gain_spread": 0.3, "noise_spread": 4, "junk": 0.01},
        {"negated": 0.3, "mirrored": 0.3},
        {"gaps": 0.2, "noise_correlation": 0.5},
        {"spikes": 0.01},
        {"channel_correlation": 0.7},
    ],
    ids=str,
)
def test_flaws_are_decided_as_on_the_cpu(flaws, tmp_path):
    signals = torch.randn(2, 3, 32) if "channel_correlation" in flaws else torch.randn(2, 32)
    rows = mra.simulate(signals, 6000, **{"sigma": 0.7} | flaws).observations
    expected, found = mra.recover(rows, 2), mra.recover(rows.cuda(), 2)
    assert (found.decisions, found.set_aside) == (expected.decisions, expected.set_aside)
    assert true_error(found, signals.cuda(), **flaws) < 1.3 * true_error(expected, signals, **flaws)
    found.save(tmp_path / "a.npz")
    labels = mra.load(tmp_path / "a.npz").assign(rows).labels
    assert (found.assign(rows.cuda()).labels.cpu() == labels).float().mean() > 0.999


def test_classes_are_counted_in_repeated_rows():
    rows = mra.simulate(torch.randn(5, 32).cuda(), 5000, 0.8).observations.repeat(3, 1)
    assert mra.recover(rows, "auto").num_classes == 5


def test_particles_with_ctfs(tmp_path):
    source, sample = table(tmp_path)
    result = mra.recover_images(source, 3, device="cuda")
    paired = mra.match_images(result.signals, VIEWS, translations=True)
    assert paired.error < 0.16
    labels = result.assign(source, device="cuda").labels
    assert (paired.order[sample.labels] == labels).float().mean() > 0.95


def test_images():
    images = mra.simulate_images(mra.particle_views(3, 33), 2000, 0.2, max_offset=2).images
    expected, found = mra.recover_images(images, 3), mra.recover_images(images, 3, device="cuda")
    assert (
        mra.match_images(found.signals, expected.signals, translations=True).error
        < expected.predicted_error
    )
