"""A signal can come at any moment of a call. Its handler may raise, or use the buffer itself."""

import contextlib
import itertools
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import storages
from storages import PERBuffer, Ring, Sequences
from tests.helpers import count_up, make

PACKAGE = str(Path(storages.__file__).parent)


def signalled(call, buffer, moment, handler, within=PACKAGE):
    """Make the call, with the handler run at its n-th moment. Returns whether it has that many."""

    def profile(frame, event, _):  # Python handles signals at these two events
        inside = frame.f_code.co_filename.startswith(within)
        if inside and event in ("call", "c_return") and next(moments) == moment:
            handler()

    moments = itertools.count()
    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call(buffer)
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def rows(start, stop, episode_length=3):
    """The arguments of `extend` for two envs. Every value tells its step and its env."""
    t = np.arange(start, stop)[:, None] + [0, 1000]
    frames = np.stack([t, t + 1], -1).astype(np.float32)
    step = {"obs": frames, "action": t, "next_obs": frames + 1, "reward": t, "state": -t}
    ends = (t + 1) % episode_length == 0
    return step | {"terminated": ends, "truncated": ends & False, "extras": {"note": 2 * t}}


def add(buffer, t, episode_length=3):
    if isinstance(buffer, Ring):
        return buffer.store(first=t, second=[t, t], third=-t)
    return buffer.add(**pytree.tree_map(lambda leaf: leaf[0], rows(t, t + 1, episode_length)))


def filled(kind, count=9, size=6, episode_length=3):
    if kind == "ring":
        buffer = Ring(size, seed=0)
    else:
        sequences = Sequences(2, 1, 1) if kind == "sequences" else None
        options = {"n_step": 2, "frame_stack": 2, "on_gap": "cut", "sequences": sequences}
        buffer = make(PERBuffer, 2 * size, 2, **options)
    for t in range(count):
        add(buffer, t, episode_length)
    return buffer


def plain(nest):
    return [leaf.tolist() for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def contents(buffer):
    if isinstance(buffer, Ring):
        return plain([buffer.take(), buffer.sample(8)]) if len(buffer) else []
    found = [len(buffer), buffer.num_added, plain(buffer.take()) if buffer.num_rows else None]
    if buffer.can_sample:
        ids = buffer.item_ids()
        found += plain([buffer.get(ids), buffer.priorities(ids), buffer.sample(8)])
    return found


def fate(buffer, t=10):
    """What a buffer holds, and what it and a copy of it hold after row t and a lap of others."""
    found = [contents(buffer)]
    add(buffer, t)
    found.append(contents(buffer))
    if isinstance(buffer, Ring):
        return found
    buffer.extend(**rows(t + 1, t + buffer.size + 3, episode_length=1))
    return [*found, contents(pickle.loads(pickle.dumps(buffer)))]


def assert_unlocked(buffer):
    thread = threading.Thread(target=buffer.previous, args=[0], daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


def press_ctrl_c():
    raise KeyboardInterrupt


def assert_whole_or_not_at_all(fresh, call, t=10, every=1):
    call(done := fresh())
    fates = fate(fresh(), t), fate(done, t)
    assert fates[0] != fates[1]
    for moment in itertools.count(0, every):
        if not signalled(call, buffer := fresh(), moment, press_ctrl_c):
            break
        assert fate(buffer, t) in fates, f"torn at moment {moment}"
        assert_unlocked(buffer)
    assert moment > 0


CHANGES = {
    "add": lambda buffer: add(buffer, 9),
    "cut": lambda buffer: buffer.cut(),
    "set_values": lambda buffer: buffer.set_values("note", [8, 15, 9], [1, 2, 3]),
    "update_priorities": lambda buffer: buffer.update_priorities([8, 15, 9], [5.0, 7.0, 0.5]),
    "set_rows": lambda ring: ring.set_values("second", [0, -1], [[1, 2], [3, 4]]),
}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("ring", "add"),
        ("ring", "set_rows"),
        ("steps", "add"),
        ("steps", "set_values"),
        ("steps", "update_priorities"),
        ("sequences", "cut"),
    ],
)
def test_ctrl_c_leaves_a_change_to_a_full_buffer_whole_or_undone(kind, change):
    assert_whole_or_not_at_all(lambda: filled(kind), CHANGES[change])


@pytest.mark.parametrize("kind", ["ring", "sequences"])
def test_ctrl_c_leaves_the_first_row_whole_or_undone(kind):
    every = 1 if kind == "ring" else 7  # a buffer's first row has very many moments
    assert_whole_or_not_at_all(lambda: filled(kind, 0), lambda one: add(one, 0), 1, every)


@pytest.mark.parametrize("kind", ["steps", "sequences"])
def test_ctrl_c_leaves_a_row_whole_or_undone_while_a_side_store_grows(kind):
    """Episodes of one step each need room for a first observation, and for a state."""
    buffer = filled(kind, 1, size=40, episode_length=1)
    nbytes = buffer.nbytes
    for t in range(1, 40):
        add(buffer, t, 1)
        if buffer.nbytes > nbytes:
            break
    else:
        pytest.fail("no row made the buffer grow")
    assert_whole_or_not_at_all(lambda: filled(kind, t, 40, 1), lambda one: add(one, t, 1), t + 1)


CALLS = {
    "add": lambda buffer, _: add(buffer, 9),
    "add another": lambda buffer, _: add(buffer, 50),
    "sample": lambda buffer, _: plain(buffer.sample(64)),
    "update": lambda buffer, _: CHANGES["update_priorities"](buffer),
    "save": lambda buffer, path: buffer.save(path),
    "pickle": lambda buffer, _: contents(pickle.loads(pickle.dumps(buffer))),
}


@pytest.mark.parametrize(
    ("kind", "outer", "inner"),
    [
        ("sequences", "add", "save"),
        ("steps", "add", "pickle"),
        ("steps", "add", "sample"),
        ("steps", "add", "add another"),
        ("steps", "sample", "sample"),
        ("steps", "sample", "add"),
        ("steps", "update", "save"),
        ("steps", "save", "add"),
        ("ring", "add", "save"),
        ("ring", "add", "sample"),
        ("ring", "add", "add another"),
    ],
)
def test_a_handlers_call_is_refused_or_comes_wholly_before_or_after(kind, outer, inner, tmp_path):
    path, results = tmp_path / "a", {}
    filled(kind, 2).save(path)
    old_file = path.read_bytes()

    def fresh():
        path.write_bytes(old_file)
        results.clear()
        buffer = filled(kind)
        buffer.sample(64)  # a first batch has many more moments, which only allocate
        return buffer

    def run_outer(buffer):
        results["outer"] = CALLS[outer](buffer, path)

    def run_inner(buffer):
        with contextlib.suppress(RuntimeError):
            results["inner"] = CALLS[inner](buffer, path)

    def outcome(buffer):
        file = "old" if path.read_bytes() == old_file else fate(storages.load(path))
        return dict(results), file, fate(buffer)

    allowed = []
    for order in [run_outer], [run_inner, run_outer], [run_outer, run_inner]:
        buffer = fresh()
        for call in order:
            call(buffer)
        assert len(results) == len(order)
        allowed.append(outcome(buffer))
    for moment in itertools.count(0, 3 if outer == "save" else 1):
        buffer = fresh()
        if not signalled(run_outer, buffer, moment, lambda buffer=buffer: run_inner(buffer)):
            break
        assert outcome(buffer) in allowed, f"torn at moment {moment}"
    assert moment > 0 and list(tmp_path.iterdir()) == [path]


def test_files_that_a_timers_handler_saves_during_add_are_whole(tmp_path):
    def handler(*_):
        with contextlib.suppress(RuntimeError):
            buffer.save(tmp_path / str(len(signals)))
        signals.append(True)

    buffer, signals, t = count_up(make(PERBuffer, 8), 1), [], 1
    buffer.save(tmp_path / "first")
    before = signal.signal(signal.SIGALRM, handler)
    try:
        for count in range(100):
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
            while len(signals) == count:
                buffer.add([float(t)], [t], [t + 1.0], [t], [False], [False])
                t += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    for path in tmp_path.iterdir():
        loaded = storages.load(path)
        loaded = count_up(loaded, 1, start=loaded.num_added)
        batch = loaded.get(ids := loaded.item_ids())
        assert len(loaded) == len(ids) == min(8, loaded.num_added)
        for field in batch.obs, batch.action, batch.reward, batch.next_obs - 1:
            assert field.tolist() == ids.tolist()


def test_add_goes_on_after_ctrl_c_between_the_two_tables_that_grow_with_trajectories():
    buffer = filled("steps", count=2, size=40, episode_length=1)
    buffer._store.payload.first_obs.reserve(50)  # the index has not followed
    for t in range(2, 30):
        add(buffer, t, episode_length=1)
    index = buffer._store.index
    assert index.cells["trajectory"].max() < len(index.trajectories)
    assert contents(buffer) == contents(filled("steps", count=30, size=40, episode_length=1))


@pytest.fixture
def interrupt():
    """Repeats a call until a real signal raises in it, after so many seconds."""

    def until_signal(call, seconds):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # a `__del__` may swallow the error
                call()
            time.sleep(0.001)

    previous = signal.signal(signal.SIGALRM, lambda *_: press_ctrl_c())
    yield until_signal
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def test_real_signals_never_leave_a_buffer_locked(interrupt):
    """Where Python handles signals changes between releases, so simulated ones are not enough."""
    ring = filled("ring")
    for _ in range(2000):
        interrupt(lambda: [ring.reset() for _ in range(20)], 5e-5)
        ring.reset()
    assert_unlocked(ring)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # zipfile's __del__
def test_ctrl_c_in_a_save_leaves_a_whole_file_and_no_thread(tmp_path):
    ring, path, threads = filled("ring"), tmp_path / "ring", set(sys._current_frames())
    ring.save(path)
    for moment in itertools.count():
        if not signalled(lambda one: one.save(path), ring, moment, press_ctrl_c):
            break
        assert plain(storages.load(path).take()) == plain(ring.take())
    deadline = time.monotonic() + 60
    while sys._current_frames().keys() - threads:
        assert time.monotonic() < deadline
        time.sleep(0.01)
