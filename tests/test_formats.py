"""What earlier releases stored still opens, holds the same, and goes on the same."""

import json
import pickle
import shutil

import numpy as np
import pytest

import storages
from tests.formats import make_1, make_2, make_sharded_2
from tests.formats.make_1 import BUFFERS, CASES, PICKLED, SHARDED
from tests.helpers import fits


def recorded(path):
    with np.load(path) as file:
        return dict(file)


def assert_equal(found, expected):
    """Stored data is the same to the bit. What is worked out from it may round differently."""
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        is_stored = any(root in name for root in ("obs", "action", "extras", "state"))
        if is_stored or array.dtype.kind != "f":
            np.testing.assert_array_equal(found[name], array, name)
        else:
            np.testing.assert_allclose(found[name], array, 1e-6, 1e-6, err_msg=name)


def assert_goes_on_as_recorded(buffer, name):
    expected = recorded(BUFFERS / f"{name}.npz")
    settings, found = json.loads(expected.pop("settings").item()), buffer.settings
    assert type(buffer) is CASES[name].kind
    assert json.loads(json.dumps({key: found[key] for key in settings})) == settings
    assert_equal(make_1.history(buffer, CASES[name].num_rows), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_version_1_goes_on_as_it_did(name):
    assert_goes_on_as_recorded(storages.load(BUFFERS / f"{name}.relive"), name)


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_version_1_loses_nothing_when_it_is_saved_again(name, tmp_path):
    storages.load(BUFFERS / f"{name}.relive", scratch_dir=tmp_path).save(tmp_path / "again")
    assert_goes_on_as_recorded(storages.load(tmp_path / "again"), name)


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_of_version_1_goes_on_as_it_did(name):
    assert_goes_on_as_recorded(pickle.loads((BUFFERS / f"{name}.pickle").read_bytes()), name)


@pytest.mark.parametrize("name", ["empty", "ere-constant", "ere-adaptive"])
def test_a_saved_ere_buffer_still_takes_its_window_from_the_fill(name):
    assert storages.load(BUFFERS / f"{name}.relive").settings["window_base"] == "fill"


@pytest.mark.parametrize("name", ["reset-pending", "sequences-next-step"])
def test_a_file_of_version_1_is_drawn_from_by_its_priorities(name):
    buffer, expected = storages.load(BUFFERS / f"{name}.relive"), recorded(BUFFERS / f"{name}.npz")
    masses = expected["0 priorities"] ** expected["0 alpha"]
    assert fits(buffer.sample(20_000).idxs, dict(zip(expected["0 get['idxs']"], masses)))


@pytest.mark.parametrize("name", make_2.IN_STEP)
def test_a_file_of_version_2_goes_on_as_that_of_version_1_did(name):
    assert_goes_on_as_recorded(storages.load(make_2.BUFFERS / f"{name}.relive"), name)


@pytest.mark.parametrize("name", make_2.OUT_OF_STEP)
def test_a_file_of_version_2_goes_on_out_of_step_as_it_did(name):
    buffer = storages.load(make_2.BUFFERS / f"{name}.relive")
    assert_equal(make_2.history(buffer), recorded(make_2.BUFFERS / f"{name}.npz"))


def only(transitions, keys):
    chosen = np.isin(transitions["keys"], keys)
    return {name: leaf[chosen] for name, leaf in transitions.items() if name != "weights"}


@pytest.mark.parametrize("source", [SHARDED, make_sharded_2.FOLDER], ids=["1", "2"])
def test_a_sharded_checkpoint_of_each_version_goes_on(source, tmp_path):
    pytest.importorskip("ray")
    from storages.distributed import connect

    saved, later = recorded(SHARDED / "saved.npz"), recorded(SHARDED / "later.npz")
    folder = shutil.copytree(source / "checkpoint", tmp_path / "checkpoint")
    with connect():
        with make_1.open_sharded(folder) as sharded:
            assert len(sharded) == sharded.num_items == len(saved["keys"])
            found = make_1.transitions(make_1.whole_window(sharded))
            assert_equal(only(found, found["keys"]), only(saved, saved["keys"]))
            np.testing.assert_allclose(found["weights"], saved["weights"], rtol=0.01)
            *_, narrowest = sharded.generate_batches(8, 4)
            assert narrowest.ck < len(sharded) / 2

            make_1.write_to(sharded, [4] * 3, clock=500)
            found = make_1.transitions(make_1.whole_window(sharded))
            sharded.checkpoint()
        with make_1.open_sharded(folder) as sharded:
            again = make_1.transitions(make_1.whole_window(sharded))

    # Which old steps make room is the shard's choice. Those that stay must be as they were.
    new = np.setdiff1d(later["keys"], saved["keys"])
    old = np.setdiff1d(found["keys"], new)
    assert_equal(only(found, new), only(later, new))
    assert_equal(only(found, old), only(saved, old))
    assert len(found["keys"]) >= 0.9 * len(later["keys"])
    assert np.array_equal(found["['obs']['where'][0]"], found["['next_obs']['where'][0]"])
    assert_equal(only(again, again["keys"]), only(found, found["keys"]))
