import csv
import json
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from conftest import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mra_torch as mra

SMALL = ("data.n=2000", "data.d=24", "num_classes=2")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_default_run_shows_every_stage(python, tmp_path):
    done = python(ROOT / "train.py", env={"MPLCONFIGDIR": str(tmp_path / "first")})
    assert "font" not in done.stdout + done.stderr
    (folder,) = tmp_path.glob("outputs/*/*")
    assert done.returncode == 0
    assert f"tensorboard --logdir {folder}" in done.stdout
    names = {
        "signals.npy",
        "weights.npy",
        "result.npz",
        "assignments.csv",
        "summary.json",
        "signals.png",
    }
    assert names < {path.name for path in folder.iterdir()}
    assert summary(folder)["relative_error"] < 0.02
    events = EventAccumulator(str(folder)).Reload()
    stages = {f"objective/{name}" for name in ("jennrich", "cp", "moments", "likelihood")}
    assert stages | {"rho/class_2", "rho/relative", "weights/class_2"} < set(
        events.Tags()["scalars"]
    )
    assert len(events.Images("signals")) > 3
    assert events.PluginTagToContent("hparams")
    first = sorted(events.Tags()["images"] + events.Tags()["scalars"])[:3]
    assert first == [f"0 overview/{x}" for x in ("1 signals", "2 weights", "3 rho")]


def test_a_file_is_fitted_then_resumed_then_used_to_label(train, tmp_path):
    signals = torch.randn(2, 24)
    sample = mra.simulate(signals, 2000, 0.5, [2, 1])
    (tmp_path / "parts").mkdir()
    np.save(tmp_path / "parts/=1+1.npy", sample.observations[:900])
    np.savetxt(tmp_path / "parts/b.csv", sample.observations[900:], delimiter=",")
    np.save(tmp_path / "truth.npy", signals)
    data = ("data=file", "data.path=parts", "data.truth=truth.npy")
    train(*data, "num_classes=auto", "hydra.run.dir=first")
    train(*data, "num_classes=2", "start=first", "hydra.run.dir=second")
    train(*data, "assign=first/result.npz", "hydra.run.dir=labels")
    assert summary(tmp_path / "second")["relative_error"] < 0.03
    assert not (tmp_path / "labels/result.npz").exists()
    rows = list(csv.DictReader((tmp_path / "labels/assignments.csv").read_text().splitlines()))
    assert [int(row["label"]) for row in rows] == sample.labels.tolist()
    assert rows[0]["source"] == "'=1+1.npy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.sigm=3"], "data.sigm"),
        (["+data.sigm=3"], "Did you mean data.sigma"),
        (["data.d=many"], "data.d"),
        (["data.sigma=-1"], "sigma must be"),
        (["data.n=3"], "too few"),
        (["device=cuda:99"], "CUDA"),
        (["method=jennrich", "num_classes=12"], "at most 8"),
        (["data=particles", "data.n=1e9"], "memory"),
        (["data=file", "data.path=nowhere.npy", "num_classes=1"], "nowhere.npy"),
        (["data=file", "data.path=a=b (1).npy"], """'data.path="a=b (1).npy"'"""),
        (["data=file", "data.path=a,b.npy"], "in quotes"),
        (["data.path=a.npy"], "data=file"),
        (["hydra.run.dir=/dev/null/run"], "Cannot write"),
    ],
)
def test_bad_settings_get_one_message_and_leave_nothing(train, tmp_path, arguments, message):
    assert message in train(*arguments, fails=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_run_folder_is_not_overwritten_unless_asked(train, tmp_path):
    train(*SMALL, "hydra.run.dir=run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    assert "overwrite=true" in train(*SMALL, "hydra.run.dir=run", "seed=1", fails=True)
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    train(*SMALL, "hydra.run.dir=run", "seed=1", "overwrite=true")
    assert not set(tmp_path.glob("run/events*")) & set(before)


def test_a_full_disk_is_a_clear_error(python, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    done = python(ROOT / "train.py", *SMALL, "hydra.run.dir=run", preexec_fn=limit)
    assert done.returncode == 1
    assert "Cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("run/.partial*"))


def test_a_ctrl_c_during_garbage_collection_is_not_lost(python):
    code = """if True:
        import signal, time
        from mra_torch.app import main, run
        class Garbage:
            def __del__(self):
                raise KeyboardInterrupt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run.solve = lambda *arguments: (Garbage() and None, [time.sleep(0.1) for _ in range(100)])
        main.main()
    """
    done = python("-c", code)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)


def test_ctrl_c_leaves_the_last_stage(tmp_path):
    command = [
        sys.executable,
        ROOT / "train.py",
        "data.n=2e6",
        "data.d=40",
        "data.sigma=7",
        "num_classes=2",
        f"hydra.run.dir={tmp_path}",
    ]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        while not (tmp_path / "weights.npy").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not summary(tmp_path)["finished"]
    assert (mra.load(tmp_path).finished, mra.load(tmp_path).stage) == (False, "moments")


def test_a_sweep_runs_in_parallel(python, tmp_path):
    done = python(
        ROOT / "train.py",
        "-m",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        *SMALL,
        "data.sigma=0.3,0.9",
    )
    assert done.returncode == 0, done.stderr
    assert [
        summary(x)["sigma"] for x in sorted(tmp_path.glob("multirun/*/*/[01]"))
    ] == pytest.approx([0.3, 0.9], rel=0.05)


def test_overwriting_removes_what_the_old_run_wrote_and_nothing_else(train, tmp_path):
    def names():
        return {path.name.partition(".out.")[0] for path in (tmp_path / "run").iterdir()}

    again = "hydra.run.dir=run", "overwrite=true"
    train("data=particles", "data.n=200", "data.size=17", "num_classes=1", "hydra.run.dir=run")
    own = {"notes.txt", "figure.png", "set_aside.star"}
    for name in own:
        (tmp_path / "run" / name).write_text("mine")
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    train(*SMALL, *again, "data.n=3", fails=True)
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    train(*SMALL, *again)
    train(*SMALL, "hydra.run.dir=fresh")
    assert names() == own | {x.name.partition(".out.")[0] for x in (tmp_path / "fresh").iterdir()}
    own_data = "data=file", "data.path=run/signals.npy", "num_classes=1"
    assert "write over its data" in train(*own_data, *again, fails=True)
    train(*SMALL, *again, "assign=run")
    assert names() == own | {"config.yaml", "summary.json", "assignments.csv", "result.npz"}
