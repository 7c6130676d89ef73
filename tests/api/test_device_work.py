"""A GPU stands idle whenever the host waits for a value, so smaller chunks must add no such wait."""

import mra_torch as mra
from mra_torch.data import shard
from mra_torch.likelihood import e_step
from tests.device_work import DeviceWork


def work_with_smaller_chunks(job, monkeypatch):
    with DeviceWork() as before:
        job()
    for module in (shard, e_step):
        monkeypatch.setattr(module, "chunk_rows", lambda values, device: (1 << 16) // values)
    with DeviceWork() as after:
        job()
    return before, after


def test_host_reads_do_not_grow_with_the_chunks(monkeypatch):
    rows = mra.simulate(mra.make_signals("gaussian", 2, 22), 60_000, 0.7).observations
    before, after = work_with_smaller_chunks(lambda: mra.recover(rows, 2), monkeypatch)
    assert after.operations > 1.5 * before.operations
    assert after.reads <= before.reads + 10 < 220  # Other draws may take one more step.


def test_labelling_reads_once_for_each_chunk():
    rows = mra.simulate(mra.make_signals("gaussian", 2, 22), 200_000, 0.7).observations
    result, reads = mra.recover(rows[:2000], 2), []
    for count in (2000, len(rows)):
        with DeviceWork() as work:
            chunks = len(list(result.assignments(rows[:count])))
        reads.append(work.reads - chunks)  # whether a chunk has gaps
    assert reads[0] == reads[1]
