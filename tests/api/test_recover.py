import numpy as np
import pytest
import torch
from helpers import TEXTBOOK, error

import mra_torch as mra
from mra_torch.api.checks import METHODS


@pytest.fixture(scope="module")
def easy():
    signals = mra.make_signals("gaussian", 2, 18, seed=3)
    return signals, mra.simulate(signals, 6000, 0.4, [0.65, 0.35], seed=3)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_recovers_whatever_the_units_baselines_and_dead_rows(easy, method):
    signals, sample = easy
    rows = 1e-7 * (sample.observations + 50 + 200 * torch.randn(6000, 1))
    rows[::50] = 3e-6
    for data, units in ((sample.observations, 1), (rows, 1e-7)):
        result = mra.recover(data, 2, method=method)
        assert error(result.signals / units, signals, centred=units < 1) < 0.025
        assert result.weights.tolist() == pytest.approx([0.65, 0.35], abs=0.025)
        assert result.sigma == pytest.approx(0.4 * units, rel=0.1)
        assert (result.verdict, result.converged, result.finished) == ("ok", True, True)
    assert result.set_aside["dead"] == 120


@pytest.mark.parametrize("method", METHODS)
def test_runs_repeat_and_ignore_the_hosts_defaults(easy, method):
    rows, state = easy[1].observations[:1500], torch.get_rng_state()
    expected = mra.recover(rows, 2, method=method, seed=5)
    # A tensor made without naming its device would land on "meta" and fail.
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        again = mra.recover(rows, 2, method=method, seed=5)
        assert again.assign(rows).labels.device.type == "cpu"
    assert torch.equal(again.signals, expected.signals)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("sigma", [0.1, 1.5, 3.0])
def test_the_default_reaches_the_bound(sigma):
    ratios = []
    for seed in range(3):
        signals = mra.make_signals("gaussian", 2, 36, seed=seed)
        rows = mra.simulate(signals, 80_000, sigma, seed=seed).observations
        result = mra.recover(rows, 2)
        ratios.append(
            error(result.signals, signals) / mra.cramer_rao(signals, None, sigma, len(rows))
        )
        assert result.decisions == TEXTBOOK
    assert np.median(ratios) < 1.25


def test_assign_gives_each_rows_class_and_shift(easy):
    _signals, sample = easy
    result = mra.recover(sample.observations, 2)
    found = result.assign(sample.observations.numpy())
    assert (found.labels == sample.labels).float().mean() > 0.99
    assert (
        sample.observations - mra.shift(result.signals[found.labels], found.shifts)
    ).std() < 0.41
    assert torch.allclose(found.probabilities.sum(1), torch.ones(6000), atol=1e-5)
    with pytest.raises(mra.InputError, match="shape"):
        result.assign(torch.randn(5, 17))


@pytest.mark.parametrize("method", ["likelihood", "moments", "cp"])
def test_channels_share_a_shift_and_keep_their_noise_levels(method):
    signals = torch.randn(2, 3, 12)
    sample, units = mra.simulate(signals, 20_000, 0.0), torch.tensor([[1.0], [100.0], [0.01]])
    levels = torch.tensor([[0.3], [0.8], [0.5]])
    result = mra.recover(
        (sample.observations + levels * torch.randn(20_000, 3, 12)) * units, 2, method=method
    )
    assert error(result.signals / units, signals) < 0.02
    assert torch.allclose(result.sigma, (levels * units)[:, 0], rtol=0.1)


def test_complex_rows_are_two_channels():
    signals = torch.randn(2, 21, dtype=torch.complex64)
    result = mra.recover(mra.simulate(signals, 5000, 0.6).observations, 2)
    assert result.signals.dtype == torch.complex64
    assert mra.match(result.signals, signals).error < 0.025


@pytest.mark.parametrize("sigma", [None, 0.0])
def test_noiseless_rows_come_back_exactly(sigma):
    signals = torch.randn(3, 25, dtype=torch.float64)
    result = mra.recover(mra.simulate(signals, 300, 0).observations, 3, sigma)
    assert error(result.signals, signals) < 1e-5
    assert result.decisions["row_noise"] == result.decisions["gain"] == "equal"


def test_the_callback_sees_every_stage_and_any_of_them_is_a_start(easy):
    _signals, sample = easy
    events = []
    mra.recover(sample.observations, 2, callback=events.append)
    ends = [event for event in events if event.stage_finished]
    assert [event.stage for event in ends] == ["jennrich", "cp", "moments", "search", "likelihood"]
    assert not any(event.result.finished for event in ends)
    resumed = mra.recover(sample.observations, 2, start=ends[0].result)
    assert error(resumed.signals, ends[-1].result.signals) < 1e-3


def test_batches_from_a_loader_equal_the_tensor(easy):
    _, sample = easy
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(sample.observations, sample.labels), 700
    )
    assert torch.equal(mra.recover(loader, 2).signals, mra.recover(sample.observations, 2).signals)


def test_streaming_equals_caching(monkeypatch):
    source = mra.Simulation(torch.randn(2, 30), 70_000, 1.0, dead=0.01)
    cached = mra.recover(source, 2)
    monkeypatch.setattr("mra_torch.data.shard.CPU_CACHE_BYTES", 0)
    streamed = mra.recover(source, 2)
    assert torch.equal(streamed.signals, cached.signals)
    assert streamed.count + streamed.set_aside["dead"] == 70_000


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((50,), {}, r"shape \(n, d\)"),
        ((50, 1), {}, "samples in each row"),
        ((3, 20), {}, "too few"),
        ((4, 70_000), {}, "65,536"),
        ((50, 10), {"sigma": -1}, "sigma"),
        ((50, 10), {"num_classes": 0}, "num_classes"),
        ((50, 10), {"num_classes": 6, "method": "jennrich"}, "at most 5"),
        ((50, 10), {"num_classes": 4, "method": "moments"}, "can identify at most"),
        ((50, 900), {"method": "jennrich"}, "too many"),
        ((50, 10), {"method": "newton"}, "method must be"),
        ((50, 10), {"shift": "whole"}, "no option 'shift'"),
        ((50, 10), {"device": "cuda:99"}, "CUDA"),
    ],
)
def test_bad_input_is_refused_by_name(shape, arguments, message):
    with pytest.raises(mra.InputError, match=message):
        mra.recover(torch.randn(shape), **{"num_classes": 2} | arguments)


def test_importing_loads_no_heavy_module(python):
    heavy = {"hydra", "tensorboard", "matplotlib", "tensorly", "pandas", "scipy"}
    done = python("-c", f"import sys, mra_torch; print({heavy} & set(sys.modules))")
    assert done.stdout.strip() == "set()"


FORMS = {
    "reversed": lambda x: x.numpy()[::-1],
    "rows that need gradients": lambda x: list(x.clone().requires_grad_()),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arrays_in_unusual_forms(form):
    signals = torch.randn(2, 16)
    result = mra.recover(form(mra.simulate(signals, 500, 0.3).observations), 2)
    assert mra.match(result.signals, signals).error < 0.05


@pytest.mark.parametrize("form", [list, torch.as_tensor])
def test_an_unsupported_device_is_refused(form):
    with pytest.raises(mra.InputError, match="CPU or a CUDA GPU, got meta"):
        mra.recover(form(torch.zeros(50, 16, device="meta")), 1)


@pytest.mark.parametrize("method", ["likelihood", "moments"])
@pytest.mark.parametrize("row", [torch.arange(10.0), torch.arange(33.0).square().sin()])
def test_identical_rows(row, method):
    result = mra.recover(row.repeat(50, 1), 1, method=method)
    assert result.verdict == "ok"
    assert mra.match(result.signals, row).error < 1e-4


@pytest.mark.parametrize("units", [1e-200, 1e200])
def test_units_whose_squares_overflow(units):
    signals = torch.randn(2, 16, dtype=torch.float64)
    rows = mra.simulate(signals, 500, 0.3).observations
    plain, scaled = mra.recover(rows, 2), mra.recover(rows * units, 2)
    assert scaled.predicted_error == pytest.approx(plain.predicted_error, rel=1e-3)
    errors = mra.match(scaled.signals, signals * units), mra.match(plain.signals, signals)
    assert errors[0].error == pytest.approx(errors[1].error, rel=1e-3)


def test_a_long_step_still_gives_word(monkeypatch):
    rows, events = mra.simulate(torch.randn(2, 20), 500, 0.3).observations, []
    monkeypatch.setattr("mra_torch.results.progress.QUIET_SECONDS", -1)  # as if each were long

    def callback(event):
        events.append(event)
        if event.stage_finished:
            event.result.assign(rows)  # which must not call back in turn

    mra.recover(rows, 2, callback=callback)
    words = [event for event in events if event.result is None]
    assert {event.stage for event in words} >= {"moments", "likelihood"}
    assert all(event.read == 0 for event in words)


@pytest.mark.parametrize("d", [47, 60, 97, 128])
def test_constant_rows_are_dead_however_they_are_transformed(d):
    rows = mra.simulate(torch.randn(1, d).double(), 300, 0.5).observations
    rows[:40] = 10 * torch.randn(40, 1).double()
    assert mra.recover(rows, 1).set_aside["dead"] == 40
