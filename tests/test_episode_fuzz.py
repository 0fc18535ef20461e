"""An edited folder of episodes is refused and left alone, or gives a sound buffer that goes on.

For a long run: FUZZ_SEEDS=5000 pytest tests/test_episode_fuzz.py
"""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from storages import CheckpointError, EpisodeBuffer
from storages.inspection import summarize

FORMATS = Path(__file__).parent / "formats"
SEEDS = int(os.environ.get("FUZZ_SEEDS", 120))

NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 2**31 - 1, 10**10, 2**63 - 1]
VALUES = [*NUMBERS, 10**400, 0.5, 2.0, float("nan"), float("inf"), None, True, False]
VALUES += ["", "x", "episode_lens", "\ud800", "float32", "int32", "bool", "complex64", "object"]
VALUES += [[], [0], [2], [2, 2], [10**6] * 2, [1] * 70, [[1], []], {}, {"x": ["int32", [], 1]}]
DTYPES = ["<f4", ">f4", "<i4", "<u4", "<i8", ">i8", "|b1", "|V2", "|O", "<U1", "", [("a", "<i4")]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    half_full = tmp_path_factory.mktemp("half-full")
    with EpisodeBuffer(half_full, 6, 3, {"x": ("float", 2, 1)}, {"task": "int"}) as buffer:
        for length in 1, 3, 2:
            buffer.store_episode(x=np.zeros((length, 2)), task=length)
    return [half_full, FORMATS / "episodes-1-wrapped", FORMATS / "episodes-1-killed"]


def edit_description(folder, rng):
    path = folder / "episodes.json"
    parent = description = json.loads(path.read_text())
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.15:
        del parent[key]
    elif rng.random() < 0.15 and isinstance(parent, dict):
        parent[str(rng.choice(VALUES))] = parent.pop(key)
    else:
        parent[key] = rng.choice(VALUES)
    path.write_text(json.dumps(description))


def edit_header(folder, rng):
    path = rng.choice(sorted(folder.glob("*.npy")))
    array = np.load(path)
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    shapes = [array.shape[::-1], (array.size,), (), (rng.choice(VALUES), *array.shape[1:])]
    key = rng.choice(list(header))
    choices = {"descr": DTYPES, "fortran_order": [True], "shape": shapes}[key]
    header[key] = rng.choice(rng.choice([choices, choices, VALUES]))
    text = repr(header).encode().ljust(117) + b"\n"
    path.write_bytes(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + array.tobytes())


def edit_bytes(folder, rng):
    path = rng.choice(sorted([*folder.glob("*.npy"), folder / "episodes.json"]))
    data = path.read_bytes()
    at = rng.randrange(rng.choice([12, 80, len(data)]))
    byte = rng.choice([rng.randbytes(1), rng.choice([b"(", b"'", b"\n", b"\0", b"9", b"["])])
    edits = [byte + data[at + 1 :]] * 3 + [data[at + 1 :], byte + data[at:], b"", b"[" * 10**5]
    path.write_bytes(data[:at] + rng.choice(edits))


def edit_index(folder, rng):
    for _ in range(rng.randint(1, 3)):
        array = np.load(folder / rng.choice(["episodes-index.npy", "episodes-lengths.npy"]), "r+")
        value = np.int64(rng.choice([0, rng.choice(NUMBERS)]))
        array[rng.randrange(len(array))] = value.astype(array.dtype)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def sound_contents(buffer):
    """Check that all ways of reading agree with the lengths, and return what was read."""
    count, lengths = len(buffer), buffer.episode_lens
    assert 0 <= count <= buffer.max_episodes and not lengths[count:].any()
    assert ((lengths[:count] > 0) & (lengths[:count] <= buffer.max_timesteps)).all()
    assert count == buffer.max_episodes or buffer.episode_index == count
    for name, array in buffer.data.items():
        assert array.flags.c_contiguous, name
    if count:
        (batch,) = buffer.dataloader(99)
        assert batch["_mask"].sum(1).tolist() == lengths[:count].tolist()
        assert len(next(iter(buffer.dataloader(99, timestep_level=True))).popitem()[1]) == sum(
            lengths
        )
    return {name: repr(tensor.tolist()) for name, tensor in buffer.get_all_data().items()}


def try_folder(folder):
    before = contents(folder)
    try:
        summary = str(summarize(folder))
    except CheckpointError as error:
        assert folder.name in str(error)
        for read_only in True, False:
            with pytest.raises(CheckpointError, match=folder.name):
                EpisodeBuffer.from_folder(folder, read_only)
        assert contents(folder) == before
        return "refused"

    reader = EpisodeBuffer.from_folder(folder, read_only=True)
    found = sound_contents(reader)
    assert f"{len(reader)} of {reader.max_episodes}" in summary and contents(folder) == before
    with EpisodeBuffer.from_folder(folder) as writer:
        assert sound_contents(writer) == found
        name, array = next(iter(writer.data.items()))
        for length in 2, 1:
            if not writer.circular and len(writer) == writer.max_episodes:
                writer.clear()
            slot = writer.episode_index
            writer.store_episode(**{name: np.ones((length, *array.shape[2:]))})
            assert writer.episode_lens[slot] == length
        found = sound_contents(writer)
    assert sound_contents(reader) == sound_contents(EpisodeBuffer.from_folder(folder)) == found
    return "opened"


@pytest.mark.parametrize("edit", [edit_description, edit_header, edit_bytes, edit_index])
def test_an_edited_folder_is_refused_or_sound(folders, tmp_path, edit):
    outcomes = Counter()
    for seed in range(SEEDS):
        rng = random.Random(seed)
        folder = shutil.copytree(rng.choice(folders), tmp_path / f"seed-{seed}")
        edit(folder, rng)
        outcomes[try_folder(folder)] += 1
        shutil.rmtree(folder)
    print(outcomes)
    assert outcomes["refused"] and outcomes["opened"]


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [("index", 0, -1), ("index", 1, 2), ("index", 2, 0), ("lengths", 1, 0)],
)
def test_an_index_that_would_hide_or_mix_episodes_is_refused(
    folders, tmp_path, name, position, value
):
    folder = shutil.copytree(folders[0], tmp_path / "copy")
    np.load(folder / f"episodes-{name}.npy", "r+")[position] = value
    assert try_folder(folder) == "refused"


def test_a_count_that_is_too_low_hides_no_episode(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "copy")
    np.load(folder / "episodes-index.npy", "r+")[0] = 1
    for read_only in True, False:
        buffer = EpisodeBuffer.from_folder(folder, read_only)
        assert buffer.get_all_data()["task"].tolist() == [1, 3, 2]
