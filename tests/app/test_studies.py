import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


EXPERIMENTS = {
    "class_averages": (
        ["data.size=24", "data.n=500", "data.snr=0.5", "num_classes=2"],
        lambda x: x["relative_error"] < 0.2,
    ),
    "sample_complexity": (
        ["study.n=1500", "study.sigmas=[0.05,0.15,0.4]", "study.trials=1"],
        lambda x: abs(x["exponents"]["cramer_rao"]["high_snr"] - 1) < 0.1,
    ),
    "heterogeneous": (
        ["study.n=2e4", "study.sigmas=[0.2,0.8]", "study.trials=1", "study.classes=[2]"],
        lambda x: x["errors"]["likelihood"][1] < x["errors"]["jennrich"][1],
    ),
    "lower_bound": (["study.n=2e4", "study.sigmas=[4,8,16]"], lambda x: abs(x["slope"] + 6) < 0.2),
    "non_generic": (
        ["study.n=3e4", "study.trials=1"],
        lambda x: [c["reported_undetermined"] for c in x["cases"].values()] == [0, 1, 0, 0],
    ),
    "published": (
        ["study.two_class_n=1000", "study.two_class_trials=1", "study.window_trials=1"],
        lambda x: x["window"]["our likelihood"][-1] < 0.9,
    ),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_at_a_small_size(train, tmp_path, name):
    settings, holds = EXPERIMENTS[name]
    train(f"experiment={name}", *settings, "hydra.run.dir=run")
    assert holds(summary(tmp_path / "run"))
    assert list(tmp_path.glob("run/*.png"))
    assert EventAccumulator(str(tmp_path / "run")).Reload().Tags()["images"]
