"""Saves on two ranks with a fault at each call to storage in turn. It runs under faulty_storage.c,
and forks the ranks. At the end it fails a background save of its own, and so exits with 1."""

import atexit
import collections
import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import coloshard
from support.command import snapshot
from support.sweep import CALLS
from support.sync_order import Disk

RANKS, FAILED = 2, 3
WORK, LOG, MEETING = (Path(name).resolve() for name in ["work", "calls.log", "meeting"])
CHECKPOINT = WORK / "ckpt"

torch.set_num_threads(1)
model = torch.nn.Linear(3, 4)
optimizer = torch.optim.AdamW(model.parameters())


def save_on_rank(rank, step, settings, waits):
    os.environ.update(settings, OMPI_COMM_WORLD_RANK=str(rank))
    os.environ.update(STORAGE_ROOT=str(WORK), STORAGE_LOG=str(LOG))
    ctypes.CDLL(None).faulty_storage_rearm()
    dist.init_process_group("gloo", MEETING.as_uri(), rank=rank, world_size=RANKS)
    model.weight.data.fill_(step)
    options = {"optimizer": optimizer, "step": step, "state": {"rank": rank}, "threads": 1}
    future = coloshard.save(model, CHECKPOINT, background=True, **options)
    dist.destroy_process_group()
    if waits and future.exception():
        sys.exit(FAILED if isinstance(future.exception(), coloshard.StorageError) else 1)


def save(step, fault="none none 1", victim=0, waits=True, **settings):
    """Returns the ranks' exit codes."""
    LOG.write_text("")
    MEETING.unlink(missing_ok=True)
    settings |= {"STORAGE_FAULT": fault, "STORAGE_RANK": str(victim)}
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=save_on_rank, args=(n, step, settings, waits)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def restore_old():
    shutil.rmtree(WORK)
    shutil.copytree("old", CHECKPOINT)


def resumed_step():
    step = coloshard.materialize(model, "nowhere", resume=CHECKPOINT).step
    assert (model.weight == step).all()
    return step


def points():
    """A kill at every call of the save that was logged last, and a full disk at every eighth."""
    lines = LOG.read_text().replace("\tswap\t", "\trename\t").splitlines()
    counts = collections.Counter(tuple(line.split("\t")[1:3]) for line in lines)
    for (rank, call), count in counts.items():
        for at in range(1, count + 1) if call in CALLS else []:
            yield from (
                (int(rank), call, fault, at) for fault in ["kill", "fail"][: 1 + (at % 8 == 1)]
            )


def main():
    coloshard.save(model, "warm-up", optimizer=optimizer)  # so that no rank pays for imports
    gc.freeze()
    assert save(1, "write slow 12", waits=False) == [0, 0]  # the ranks leave without waiting
    assert resumed_step() == 1
    (CHECKPOINT / "notes.txt").write_text("the user's")
    old = snapshot(shutil.copytree(CHECKPOINT, "old"))
    assert save(2) == [0, 0]
    Disk().follow(LOG.read_text()).check_success()
    new, tried = snapshot(CHECKPOINT), list(points())
    for point in tried:
        victim, call, fault, at = point
        restore_old()
        codes = save(2, f"{call} {fault} {at}", victim)
        found = snapshot(CHECKPOINT)
        assert found in [old, new], point
        assert found == new or codes[1 - victim] == FAILED, (point, codes)
        assert codes[victim] == (-signal.SIGKILL if fault == "kill" else codes[1 - victim]), point

    # Without a swap, a kill between two renames leaves the old checkpoint under another name.
    for at in range(1, 6):
        restore_old()
        save(2, f"rename kill {at}", STORAGE_LIKE_NFS="1")
        if not CHECKPOINT.exists():
            break
    assert not CHECKPOINT.exists() and resumed_step() == 1
    assert save(2, STORAGE_LIKE_NFS="1") == [0, 0]
    assert snapshot(CHECKPOINT) == new and os.listdir(WORK) == ["ckpt"]
    print(len(tried), "faults")


if __name__ == "__main__":
    atexit.register(Path("handler-ran").touch)  # after the package's own, which is made later
    main()
    coloshard.save(model, LOG, background=True)  # a file, which no checkpoint replaces
