import pytest
import torch
from helpers import error, known_shift_average

import mra_torch as mra


@pytest.mark.parametrize(
    ("weights", "flaws"),
    [([1], {}), ([1, 1, 1, 1], {}), ([49, 49, 2], {}), ([1, 1], {"noise_spread": 5})],
)
def test_auto_counts_the_classes(weights, flaws):
    signals = torch.randn(len(weights), 36)
    result = mra.recover(mra.simulate(signals, 15_000, 1.1, weights, **flaws).observations, "auto")
    assert result.num_classes == len(weights) == min(result.criteria, key=result.criteria.get)
    assert error(result.signals, signals) < 0.07


def test_two_noise_levels_hide_no_class():
    signals = torch.randn(2, 45)
    levels = torch.tensor([[0.4], [2.0]]).repeat(3000, 1)
    rows = mra.simulate(signals, 6000, 0).observations + levels * torch.randn(6000, 45)
    assert error(mra.recover(rows, "auto").signals, signals, centred=True) < 0.02


def test_spare_classes_are_named():
    signals = torch.randn(2, 36)
    sample = mra.simulate(signals, 10_000, 1.0)
    result = mra.recover(sample.observations, 4)
    assert result.spare == (2, 3)
    assert result.weights[2:].tolist() == [0, 0]
    assert error(result.signals[:2], signals) < 1.2 * error(known_shift_average(sample, 2), signals)


def test_a_class_that_has_lost_its_rows_is_spare():
    rows = mra.simulate(torch.randn(1, 30), 2000, 0.5).observations
    start = mra.recover(
        torch.cat([rows, rows[:1].flip(1).expand(40, -1) + 2]), 2, mirror="separate"
    )
    assert (start.spare, mra.recover(rows, 2, start=start).spare) == ((), (1,))


def test_two_close_classes_that_a_pilot_takes_for_one():
    signals = 0.9**0.5 * torch.randn(128) + 0.1**0.5 * torch.randn(2, 128)
    result = mra.recover(mra.simulate(signals, 4000, 3.0).observations, 2)
    assert error(result.signals, signals) < 0.13
    assert result.verdict == "ok"


def test_repeated_rows_are_no_further_evidence():
    rows = mra.simulate(torch.randn(2, 24), 600, 0.7).observations
    once, repeated = mra.recover(rows, 2), mra.recover(rows.repeat(8, 1), "auto")
    assert repeated.num_classes == 2
    assert repeated.decisions == once.decisions
    assert repeated.predicted_error == pytest.approx(once.predicted_error, rel=0.1)


@pytest.mark.parametrize(
    ("classes", "d", "n", "sigma"),
    [(11, 48, 6000, 0.6), (2, 30, 40_000, 1.9), (1, 30, 20_000, 2.2)],
)
def test_a_plain_count_is_fitted_once(classes, d, n, sigma):
    rows, fitted = mra.simulate(torch.randn(classes, d), n, sigma).observations, []

    def callback(event):
        if event.stage_finished and event.stage == "likelihood":
            fitted.append(event.result.model.num_classes)

    result = mra.recover(rows, "auto", callback=callback)
    assert fitted == [classes]
    assert set(result.criteria) == {classes - 1, classes, classes + 1} - {0}
    assert min(result.criteria.values()) == result.criteria[classes]


@pytest.mark.parametrize(("n", "sigma", "share"), [(20_000, 0.4, 0.002), (60_000, 1.6, 0.025)])
def test_a_rare_class_is_counted(n, sigma, share):
    rows = mra.simulate(torch.randn(3, 28), n, sigma, [0.5, 0.5, share]).observations
    assert mra.recover(rows, "auto", max_classes=3).num_classes == 3


@pytest.mark.parametrize(("n", "d", "classes"), [(3, 16, "auto"), (9, 16, "auto"), (300, 2, 1)])
def test_the_smallest_jobs_run(n, d, classes):
    for seed in range(3):
        rows = mra.simulate(torch.randn(1, d), n, 0.2, seed=seed).observations
        assert mra.recover(rows, classes).num_classes == 1


def test_spikes_are_not_counted_as_classes():
    rows = mra.simulate(torch.randn(2, 30), 700, 0.5, spikes=0.02).observations
    result = mra.recover(rows, "auto")
    assert (result.num_classes, result.decisions["outliers"]) == (2, "samples")
