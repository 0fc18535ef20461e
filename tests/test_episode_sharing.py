"""A folder of episodes beside the user's files, other threads, other processes and Ctrl-C."""

import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from storages import CheckpointError, EpisodeBuffer, episodes
from tests.episode_stores import FOLDER, GZIP, HDF5, every_kind, kinds

FORMATS = Path(__file__).parent / "formats"
PACKAGE = str(Path(episodes.__file__).parent)


def opened(kind, folder, max_episodes=3, **options):
    return kind(folder, max_episodes, 4, {"x": "int", "y": "int"}, {"task": "int"}, **options)


def store(buffer, task):
    """Every value of an episode is its task, which also sets its length."""
    buffer.store_episode(x=[task] * (1 + task % 4), y=[task] * (1 + task % 4), task=task)


def moments_for(kind):
    """A compressed write has a thousand moments, and takes milliseconds."""
    return itertools.count(step=61 if kind is GZIP else 1)


def whole_tasks(data):
    lengths = data["_lens" if "_lens" in data else "episode_lens"].tolist()
    for x, y, task, length in zip(*(data[name].tolist() for name in ("x", "y", "task")), lengths):
        assert length == 1 + task % 4
        assert x == y == [task] * length + [0] * (max(lengths) - length)
    return data["task"].tolist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


@contextmanager
def at_each_call(action):
    """Run `action` where Python runs signal handlers: as a function starts or a builtin returns."""

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_interrupted(call, moment, interrupt=None):
    """Whether `call` gets as far as that moment, at which Ctrl-C or `interrupt` comes."""
    moments = itertools.count()

    def action():
        if next(moments) == moment:
            if interrupt is None:
                signal.raise_signal(signal.SIGINT)
            else:
                interrupt()

    try:
        with at_each_call(action):
            call()
    except KeyboardInterrupt:
        pass
    return next(moments) > moment


def test_only_our_files_are_removed(tmp_path):
    for name in "episodes-expert.npy", "episodes-field3.npy":
        np.save(tmp_path / name, [1, 2])
    theirs = contents(tmp_path)
    with opened(FOLDER, tmp_path) as buffer:
        store(buffer, 1)
    EpisodeBuffer(tmp_path, 2, 2, {"x": "int"}, overwrite=True).close()
    ours = ["episodes.json", *(f"episodes-{name}.npy" for name in ("index", "lengths", "field0"))]
    assert contents(tmp_path).items() >= theirs.items()
    assert contents(tmp_path).keys() == {*theirs, *ours}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["episodes.json", "episodes-index.npy", "episodes-field1.npy"])
def test_a_users_file_under_a_name_of_ours_is_left_alone(tmp_path, name, overwrite):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(CheckpointError, match=name):
        opened(FOLDER, tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


@kinds(FOLDER, HDF5)
@pytest.mark.usefixtures("ctrl_c")
def test_a_folder_opens_after_ctrl_c_while_it_was_made_anew(kind, tmp_path):
    with opened(kind, tmp_path) as buffer:
        store(buffer, 1)
    names = contents(tmp_path).keys()
    for moment in itertools.count(step=7 if kind is FOLDER else 37):
        if not is_interrupted(lambda: opened(kind, tmp_path, overwrite=True), moment):
            break
        with opened(kind, tmp_path) as buffer:
            assert not len(buffer) or whole_tasks(buffer.get_all_data()) == [1]
            buffer.clear()
            store(buffer, 1)
        assert contents(tmp_path).keys() == names
    assert moment > 50


@every_kind
def test_threads_keep_every_episode(kind, tmp_path):
    count = 900 if kind is FOLDER else 60
    buffer = opened(kind, tmp_path, count)

    def whole(task):
        store(buffer, task)

    def in_a_block(task):
        with buffer.one_episode(task=task):
            for _ in range(1 + task % 4):
                buffer.store(x=task, y=task)

    def without_a_block(task):
        buffer.store_meta_batch(task=[task])
        for _ in range(1 + task % 4):
            buffer.store(x=task, y=task)
        buffer.advance_episode()

    ways, interval = [whole, in_a_block, without_a_block], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda task: ways[task % 3](task), range(count)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(whole_tasks(buffer.get_all_data())) == list(range(count))


@every_kind
def test_steps_of_another_thread_are_not_ended_by_this_one_but_by_close(kind, tmp_path):
    buffer = opened(kind, tmp_path)
    thread = threading.Thread(target=lambda: buffer.store(x=7))
    thread.start()
    thread.join()
    with pytest.raises(ValueError, match="another thread"):
        buffer.advance_episode()
    buffer.close()
    assert buffer.get_all_data()["x"].tolist() == [[7]]


@every_kind
def test_a_fork_only_reads_and_leaves_the_lock_to_its_parent(kind, tmp_path):
    held = [opened(kind, tmp_path)]
    store(held[0], 1)
    held[0].store(x=4, y=4)

    def child():
        buffer = held.pop()
        for write in lambda: store(buffer, 2), buffer.store, buffer.clear, buffer.advance_episode:
            with pytest.raises(ValueError, match="forked"):
                write()
        assert buffer.read_only and whole_tasks(buffer.get_all_data()) == [1]
        buffer.close()
        buffer = write = None
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and len(held[0]) == 1
    with pytest.raises(BlockingIOError):
        opened(kind, tmp_path)


@kinds(FOLDER, HDF5)
@pytest.mark.parametrize(
    "read",
    [EpisodeBuffer.get_all_data, lambda buffer: next(iter(buffer.dataloader(99)))],
    ids=["get_all_data", "dataloader"],
)
@pytest.mark.parametrize("pause", [1, 2, 3, 5])
def test_a_reader_gets_whole_episodes_from_a_writer_that_never_rests(kind, tmp_path, read, pause):
    writer, tasks, calls = (
        opened(kind, tmp_path, 64, circular=True),
        itertools.count(1),
        itertools.count(),
    )
    for task in range(64):
        store(writer, 4 * task)  # the episodes to come are longer
    reader = pickle.loads(pickle.dumps(writer))
    with at_each_call(lambda: next(calls) % pause or store(writer, next(tasks))):
        data = read(reader)
    assert len(set(whole_tasks(data))) > 48 and next(tasks) > 5


def test_a_reader_of_a_killed_writers_folder_follows_the_next_writer(tmp_path):
    folder = shutil.copytree(FORMATS / "episodes-1-killed", tmp_path / "copy")
    reader = EpisodeBuffer.from_folder(folder, read_only=True)
    steps = pickle.loads(pickle.dumps(reader.dataset(timestep_level=True)))
    assert [step["x"].item() for step in steps][3:7] == [70, 71, 72, 73]
    with EpisodeBuffer.from_folder(folder) as writer:
        for task in 8, 9, 10:
            writer.store_episode(x=[task], task=task)
    data = reader.get_all_data()
    assert (data["x"].tolist(), data["task"].tolist()) == ([[9], [10], [8]], [9, 10, 8])


def test_a_reader_outlives_a_writer_that_is_killed_in_a_replacement(tmp_path):
    folder = shutil.copytree(FORMATS / "episodes-1-wrapped", tmp_path / "copy")
    reader = EpisodeBuffer.from_folder(folder, read_only=True)
    for path in (FORMATS / "episodes-1-killed").glob("*.npy"):
        with (folder / path.name).open("r+b") as file:
            file.write(path.read_bytes())
    assert reader.get_all_data()["task"].tolist() == [6, 7, 5]


def store_two(buffer):
    with buffer.batched_episode(2, task=[4, 8]):
        buffer.store_batch(x=[4, 8], y=[4, 8])


@kinds(FOLDER, HDF5)
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize(
    ("before", "write", "after"),
    [
        ([1], lambda buffer: store(buffer, 6), [1, 6]),
        ([1, 2, 3], lambda buffer: store(buffer, 6), [6, 2, 3]),
        ([1, 2], store_two, [8, 2, 4]),
        ([1, 5], lambda buffer: buffer.update(x=9, y=9, task=9), [9, 9]),
        ([1, 2], EpisodeBuffer.clear, []),
    ],
    ids=["store", "replace", "batch", "update", "clear"],
)
def test_a_write_is_whole_or_not_at_all_after_ctrl_c(kind, tmp_path, before, write, after):
    assert_whole_or_not_at_all(kind, tmp_path, before, write, after)


@pytest.mark.usefixtures("ctrl_c")
def test_a_compressed_replacement_is_whole_or_not_at_all_after_ctrl_c(tmp_path):
    assert_whole_or_not_at_all(
        GZIP, tmp_path, [1, 2, 3], lambda buffer: store(buffer, 6), [6, 2, 3]
    )


def assert_whole_or_not_at_all(kind, tmp_path, before, write, after):
    buffer, seen = opened(kind, tmp_path, circular=True), []
    reader = kind.from_folder(tmp_path, read_only=True)
    for moment in moments_for(kind):
        buffer.clear()
        for task in before:
            store(buffer, task)
        if not is_interrupted(lambda: write(buffer), moment):
            break
        assert np.count_nonzero(buffer.episode_lens) == len(buffer) and not buffer.timestep_index
        seen.append(whole_tasks(reader.get_all_data()) if len(reader) else [])
        store_two(buffer)
        assert {4, 8} <= set(whole_tasks(buffer.get_all_data()))
    assert seen == [before] * seen.count(before) + [after] * seen.count(after)
    assert before in seen and after in seen


@every_kind
def test_a_signal_handler_stores_its_episode_or_is_refused(kind, request, tmp_path):
    buffer, refused = opened(kind, tmp_path), []

    def handler(*_):
        try:
            store(buffer, 2)
        except RuntimeError as error:
            refused.append(str(error))

    request.addfinalizer(
        partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
    )
    send_signal = partial(signal.raise_signal, signal.SIGUSR1)

    for moment in moments_for(kind):
        buffer.clear()
        refusals = len(refused)
        if not is_interrupted(lambda: store(buffer, 1), moment, send_signal):
            break
        expected = [1] if len(refused) > refusals else [1, 2]
        assert sorted(whole_tasks(buffer.get_all_data())) == expected
    assert "signal handler" in refused[0]


def test_flush_syncs_every_array(tmp_path, monkeypatch):
    buffer, synced = opened(FOLDER, tmp_path), []
    store(buffer, 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    buffer.flush()
    assert sorted(synced) == sorted(path.stat().st_ino for path in tmp_path.glob("*.npy"))


@pytest.mark.parametrize("name", ["episodes-index.npy", "episodes-lengths.npy"])
def test_flushed_episodes_survive_a_power_cut_that_loses_a_later_page(tmp_path, name):
    with opened(FOLDER, tmp_path) as buffer:
        store(buffer, 1)
        buffer.flush()
        flushed = contents(tmp_path)[name]
        store(buffer, 2)
        store(buffer, 3)
    (tmp_path / name).write_bytes(flushed)
    for read_only in True, False:
        assert whole_tasks(opened(FOLDER, tmp_path, read_only=read_only).get_all_data()) == [1]
