import pytest
import torch

from storages import saving
from storages.memory.tensor import TensorMemory
from tests.helpers import needs_cuda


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
def one_thread():
    """Small networks on several threads crawl when the machine is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
