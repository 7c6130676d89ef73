import pytest
import torch
from helpers import error, known_shift_average

import mra_torch as mra
from mra_torch.likelihood.e_step import Likelihood


@pytest.mark.parametrize(("d", "sigma"), [(72, 0.4), (311, 1.0)])
def test_smooth_similar_signals(d, sigma):
    signals = mra.make_signals("smooth", 3, d, seed=d)
    sample = mra.simulate(signals, 4000, sigma)
    found = error(mra.recover(sample.observations, 3).signals, signals, fractional=True)
    assert found < 2 * error(known_shift_average(sample, 3), signals)


def test_a_rare_loud_class_is_not_junk_but_magnified_rows_are():
    signals = torch.randn(2, 30) * torch.tensor([[1.0], [10.0]])
    assert (
        error(
            mra.recover(mra.simulate(signals, 4000, 0.5, [19, 1]).observations, 2).signals, signals
        )
        < 0.01
    )
    rows = mra.simulate(signals[:1], 4000, 0.5).observations
    rows[:80] *= 20
    assert mra.recover(rows, 1).set_aside["junk"] == 80


@pytest.mark.parametrize(
    ("d", "classes", "n"), [(400, 2, 2000), (60, 8, 8000), (3, 1, 3000), (30, 2, 30)]
)
def test_long_short_many_and_few(d, classes, n):
    signals = mra.make_signals("gaussian", classes, d, seed=1)
    sample = mra.simulate(signals, n, 0.3 if min(d, n) < 40 else 1.2)
    result = mra.recover(sample.observations, classes)
    assert (
        error(result.signals, signals)
        < 2 * error(known_shift_average(sample, classes), signals) + 0.01
    )


def test_faint_long_classes_are_found_in_a_few_dozen_passes(monkeypatch):
    signals = mra.make_signals("gaussian", 2, 320)
    sample, scored, terms = mra.simulate(signals, 5000, 4.6), [], Likelihood.terms

    def counted(self, chunk):
        scored.append(len(chunk.rows) * len(self.signals))
        return terms(self, chunk)

    monkeypatch.setattr(Likelihood, "terms", counted)
    with torch.device("meta"):  # where any tensor would land that does not name its device
        result = mra.recover(sample.observations, 2)
    assert error(result.signals, signals) < 1.8 * error(known_shift_average(sample, 2), signals)
    assert sum(scored) < 70 * 2 * 5000
