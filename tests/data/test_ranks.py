import signal

import numpy as np
import pytest
import torch
from conftest import ROOT
from helpers import error
from torch.distributed import run as launcher
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

import mra_torch as mra
from mra_torch.app import torchrun


@pytest.fixture
def two_ranks(tmp_path, monkeypatch, capfd):
    """Run a script under torchrun, which has no need to import torch again. Returns any errors."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setattr(
            signal, "signal", lambda *arguments: None
        )  # The handlers stay pytest's.
        try:
            launcher.main(["--standalone", "--nproc-per-node=2", *map(str, arguments)])
        except ChildFailedError:
            return capfd.readouterr().err
        return None

    return run


def test_two_ranks_agree_with_one(two_ranks, tmp_path):
    rows = mra.simulate(torch.randn(2, 30), 60_000, 2.0, dead=0.01).observations
    np.save(tmp_path / "rows.npy", rows)
    assert two_ranks(ROOT / "train.py", "data=file", "data.path=rows.npy", "num_classes=2") is None
    (folder,) = tmp_path.glob("outputs/*/*")
    shared, alone = mra.load(folder), mra.recover(rows, 2)
    assert shared.set_aside == alone.set_aside
    assert error(shared.signals, alone.signals) < 0.2 * alone.predicted_error


class FailsOnRankOne(mra.Simulation):
    def chunks(self, size, part=0, parts=1):
        if part == 1:
            raise OSError("the disk has gone")
        return super().chunks(size, part, parts)


def fail_on_rank(rank, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    source = FailsOnRankOne(mra.make_signals("gaussian", 1, 24), 500, 0.5)
    with pytest.raises(mra.FitError, match="Rank 1: OSError: the disk has gone"):
        mra.recover(source, 1, group=torch.distributed.group.WORLD)
    if rank == 0:  # Without a group the library must not wait for the other rank.
        assert mra.recover(source, 1).verdict == "ok"
    torch.distributed.destroy_process_group()


def test_a_failing_rank_ends_all_with_its_message(tmp_path):
    torch.multiprocessing.spawn(fail_on_rank, (tmp_path / "rendezvous",), nprocs=2)


def classify_on_rank(rank, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    group = torch.distributed.group.WORLD
    views = mra.particle_views(5, 25)
    sample = mra.simulate_images(views, 1000, 0.5, empty=0.1)
    images = sample.images[sample.labels.argsort()]  # so that each rank lacks some of the views
    images[-3:] = 0  # all in the second rank's share
    shared, alone = mra.recover_images(images, 5, group=group), mra.recover_images(images, 5)
    assert shared.set_aside == pytest.approx(alone.set_aside, abs=2)
    assert shared.set_aside["dead"] == 3
    errors = (mra.match_images(x.signals, views).error for x in (shared, alone))
    assert next(errors) == pytest.approx(next(errors), rel=0.1)
    assert mra.recover_images([images[::4]], 5, group=group).verdict == "ok"
    # One batch is all that there is, so the second rank has no rows.
    rows = [
        mra.simulate(mra.make_signals("gaussian", 2, 20), 900, 0.5, fractional=True).observations
    ]
    assert error(mra.recover(rows, 2, group=group).signals, mra.recover(rows, 2).signals) < 1e-3
    torch.distributed.destroy_process_group()


def test_two_ranks_classify_images_as_one_does_and_one_may_be_idle(tmp_path):
    torch.multiprocessing.spawn(classify_on_rank, (tmp_path / "rendezvous",), nprocs=2)


TROUBLE = """
import os, signal, sys, time
from mra_torch import Simulation
from mra_torch.app import main

kind, chunks = sys.argv.pop(), Simulation.chunks

def troubled(self, size, part=0, parts=1):
    if part == 1 and kind == "stuck":
        time.sleep(1000)
    if part == 1 and kind == "frozen":
        os.system(f"(trap '' TERM; sleep 4; kill -9 {os.getpid()}) & kill -STOP {os.getpid()}")
    if part == 0 and parts == 1 and kind == "slow":
        time.sleep(4)
        Simulation.chunks = chunks
    return chunks(self, size, part, parts)

Simulation.chunks = troubled
if kind == "late" and os.environ["RANK"] == "1":
    Simulation.__init__ = lambda *arguments, **options: time.sleep(1000)
main.main()
"""


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("stuck", "Rank 1 has read none"),
        ("frozen", "Rank 1 has not answered"),
        ("late", "Rank 1 has not opened"),
        ("slow", None),
    ],
)
def test_a_stuck_rank_ends_the_job_and_a_long_step_does_not(two_ranks, tmp_path, kind, message):
    (tmp_path / "job.py").write_text(TROUBLE)
    errors = two_ranks("job.py", "data.n=2000", "num_classes=1", "rank_timeout=2", kind)
    assert errors is None if message is None else message in errors


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    for name, value in {"LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(mra.InputError, match="2 GPUs for 4 ranks"):
        torchrun.local_device("cuda")
