"""A forked child gets right batches or a clear error, and never hangs."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import storages
from storages import PERBuffer, Ring
from tests.children import in_child
from tests.helpers import make


def write(buffer, k):
    """A row in which every number is k."""
    wide = np.full((1, 20_000), k, np.float32)
    if isinstance(buffer, Ring):
        buffer.store(obs=wide[0], action=wide[0], next_obs=wide[0])
    else:
        buffer.add(wide, wide, wide, [k], [True], [False])


def read(buffer):
    """The k of each row of a batch. torch's own threads would hang in a child, so NumPy checks."""
    batch = buffer.sample(16)
    names = "obs", "action", "next_obs"
    rows = np.hstack([batch[n] if isinstance(batch, dict) else getattr(batch, n) for n in names])
    assert (rows == rows[:, :1]).all()
    return set(rows[:, 0].tolist())


def written(kind, **options):
    buffer = Ring(3, **options) if kind is Ring else make(kind, 3, **options)
    write(buffer, 1)
    read(buffer)
    return buffer


either_kind = pytest.mark.parametrize("kind", [PERBuffer, Ring])


@either_kind
def test_a_child_forked_while_a_thread_adds_reads_and_writes_whole_rows(kind):
    def collect():
        k = 1
        while not done.is_set():
            write(buffer, k := k + 1)

    def use():
        read(buffer)
        read(pickle.loads(pickle.dumps(buffer)))
        for _ in range(3):
            write(buffer, -1)
        return read(buffer)

    buffer, done = written(kind), threading.Event()
    collector = threading.Thread(target=collect, daemon=True)
    collector.start()
    try:
        for _ in range(12):
            assert in_child(use, patience=30) == {-1}
            assert collector.is_alive() and min(read(buffer)) > 0
    finally:
        done.set()
    collector.join()


@either_kind
def test_a_child_reads_its_parents_scratch_file_until_the_parent_writes(kind, tmp_path):
    def after_the_parents_write(call):
        forked.set()
        assert has_written.wait(30)
        call()

    def write_after_the_fork():
        assert forked.wait(30)
        write(buffer, 1)
        has_written.set()

    buffer, context = written(kind, scratch_dir=tmp_path), multiprocessing.get_context("fork")
    assert in_child(read, buffer) == read(buffer)
    with pytest.raises(RuntimeError, match="scratch_dir"):
        in_child(write, buffer, 2)
    for call in (
        lambda: read(buffer),
        lambda: len(buffer.take()),
        lambda: buffer.save(tmp_path / "a"),
        lambda: pickle.dumps(buffer),
    ):
        forked, has_written = context.Event(), context.Event()
        threading.Thread(target=write_after_the_fork, daemon=True).start()
        with pytest.raises(RuntimeError, match="scratch_dir"):
            in_child(after_the_parents_write, call)
    assert 2 not in read(buffer) and not (tmp_path / "a").exists()


@either_kind
def test_a_child_may_have_a_scratch_file_of_its_own(kind, tmp_path):
    def use():
        loaded = storages.load(tmp_path / "a", scratch_dir=tmp_path)
        return read(loaded), read(written(kind, scratch_dir=tmp_path))

    parents = written(kind, scratch_dir=tmp_path)
    parents.save(tmp_path / "a")
    assert in_child(use) == ({1}, {1})


FIRST_IMPORT_IN_A_CHILD = """
import multiprocessing, sys
import numpy as np, torch

def child():
    import storages

    buffer = storages.PERBuffer(3, num_proc=1, autoreset="disabled")
    wide = np.full((1, 99), 7, np.float32)
    buffer.add(wide, [0], wide, [0], [True], [False])
    assert (buffer.sample(4096).obs.numpy() == 7).all()

torch.set_num_threads(2)
torch.ones(1 << 22).exp().sum()  # starts torch's threads
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(60)
sys.exit("the child hangs" if process.is_alive() else process.exitcode)
"""


def test_a_first_import_works_in_the_child_of_a_parent_that_used_torchs_threads():
    written(PERBuffer)  # so that the child finds its kernels compiled
    subprocess.run(
        [sys.executable, "-c", FIRST_IMPORT_IN_A_CHILD],
        check=True,
        cwd=Path(__file__).parent.parent,
    )
