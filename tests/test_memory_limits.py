"""`MemoryError` comes before the machine runs out, here on a made-up small machine."""

import gc

import numpy as np
import psutil
import pytest

import storages
from storages import PERBuffer, ReplayBuffer, Ring
from tests.helpers import make

MB = 1 << 20
RAM, FRAME = 300 * MB, MB // 16
KEPT_BLOCKS, NOISE = 256 * MB, 24 * MB


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


@pytest.fixture
def small_machine(monkeypatch):
    """Like a real system, it counts a page as used only once it has been written."""
    holding(ReplayBuffer, 1).sample(1)  # loading kernels takes memory too
    process, real, before = psutil.Process(), psutil.virtual_memory(), resident()

    def virtual_memory():
        available = RAM - (process.memory_info().rss - before)
        return real._replace(total=RAM, available=available, free=available)

    monkeypatch.setattr(psutil, "virtual_memory", virtual_memory)


def write(buffer, rows=1):
    frame = np.ones((1, FRAME), np.uint8)
    for _ in range(rows):
        if isinstance(buffer, Ring):
            buffer.store(obs=frame)
        else:
            buffer.add(frame, [0], frame, [0], [False], [False])


def holding(kind, megabytes, **options):
    """A buffer that has one row, and will take that much memory when it is full."""
    size = megabytes * MB // FRAME
    buffer = Ring(size, **options) if kind is Ring else make(kind, size, **options)
    write(buffer)
    return buffer


@pytest.mark.usefixtures("small_machine")
class TestOnASmallMachine:
    @pytest.mark.parametrize("kind", [ReplayBuffer, Ring])
    def test_buffers_that_fit_only_one_at_a_time_are_refused(self, kind):
        buffers = [holding(PERBuffer, 115), holding(Ring, 115)]
        with pytest.raises(MemoryError):
            holding(kind, 115)
        del buffers[0]
        gc.collect()
        assert len(holding(kind, 115)) == 1

    def test_a_loaded_buffer_counts_too(self, tmp_path):
        holding(ReplayBuffer, 115).save(tmp_path / "a")
        gc.collect()
        buffers = [storages.load(tmp_path / "a") for _ in range(2)]
        with pytest.raises(MemoryError):
            buffers.append(storages.load(tmp_path / "a"))

    def test_a_full_buffer_is_not_counted_twice(self):
        full = holding(ReplayBuffer, 115)
        write(full, full.size)
        assert len(holding(ReplayBuffer, 115)) == 1

    def test_a_buffer_on_disk_takes_none_of_the_ram(self, tmp_path):
        on_disk = holding(ReplayBuffer, 115, scratch_dir=tmp_path)
        assert len(holding(ReplayBuffer, 230)) == len(on_disk)

    def test_short_episodes_of_stacked_frames_never_take_more_than_there_is(self):
        buffer, stack = (
            make(capacity=220 * MB // FRAME, frame_stack=4),
            np.ones((1, 4, FRAME), "u1"),
        )
        with pytest.raises(MemoryError):
            for added in range(buffer.size):  # noqa: B007
                buffer.add(stack, [0], stack, [0], [True], [False])
                assert buffer.nbytes <= RAM
        assert len(buffer) == added
        assert not added or buffer.get([0, added - 1]).obs.all()


def test_the_blocks_of_dropped_batches_are_bounded_and_counted():
    buffer = holding(ReplayBuffer, 1)
    buffer.sample(1)
    before, nbytes = resident(), buffer.nbytes
    for size in 400, 410, 420, 430:  # each of about 50 MB
        batches = [buffer.sample(size) for _ in range(2)]
        del batches
        counted = buffer.nbytes - nbytes
        assert resident() - before - NOISE <= counted <= KEPT_BLOCKS


def test_the_blocks_of_a_rings_dropped_batches_are_bounded():
    ring = Ring(2)
    ring.store(**dict.fromkeys("abcdef", np.ones(FRAME, np.uint8)))
    ring.sample(1)
    before = resident()
    batches = [ring.sample(640) for _ in range(2)]  # 40 MB a column
    del batches
    assert resident() - before <= KEPT_BLOCKS + NOISE
