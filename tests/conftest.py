import gc
import os
import signal

import pytest
import torch

from storages import saving
from storages.memory.tensor import TensorMemory
from tests.helpers import needs_cuda

# A child that collected an earlier test's emulator or Ray would wait for threads that it lacks.
os.register_at_fork(before=gc.collect)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU")


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "is built without CUDA"
        raise pytest.UsageError(f"--gpu needs a CUDA device, but torch {torch.__version__} {cause}")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports all that was frozen as leaked


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Spare each fork's collection all that imports and earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [item for item in items if needs_cuda.mark in item.iter_markers()]
    # Keep a file on one worker for its fixtures, and Ray on one, or two Rays starve each other.
    for item in items:
        starts_ray = "distributed" in item.nodeid or "shard" in item.name
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else item.path.stem))


@pytest.fixture(
    params=[
        "ram",
        "file",
        "tensor",
        pytest.param("cuda delivery", marks=needs_cuda),
        pytest.param("cuda storage", marks=needs_cuda),
    ]
)
def placement(request, tmp_path, monkeypatch):
    """The arguments for each place that a buffer can live in."""
    if request.param == "tensor":  # the GPU's memory class, on the CPU
        monkeypatch.setattr(saving, "choose_memory", lambda *_: TensorMemory(torch.device("cpu")))
    return {
        "file": {"scratch_dir": tmp_path / "scratch"},
        "cuda delivery": {"device": "cuda"},
        "cuda storage": {"device": "cuda", "storage_device": "cuda"},
    }.get(request.param, {})


@pytest.fixture
def ctrl_c():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def set_threads():
    """Sets the number of torch's threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(set_threads):
    """Small networks on several threads crawl when the machine is busy."""
    set_threads(1)
