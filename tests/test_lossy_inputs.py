"""Values that could not be stored as they were meant."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch

from storages import Ring, Sequences
from tests.helpers import make

NOW = 1.7e9  # seconds since 1970. float32 holds this, and then every 128th.
FORMS = {
    "array": lambda value: np.array([value]),
    "tensor": lambda value: torch.tensor([value], dtype=torch.float64),
    "list": lambda value: [value],
}


def add_clock(buffer, name, value):
    """Add an episode of one step, with `value` in one field."""
    step = {"obs": {"clock": [0.0]}, "next_obs": {"clock": [0.0]}, "action": {"clock": [0.0]}}
    step |= {"state": {"clock": [0.0]}, "extras": {"clock": [0.0]}, name: {"clock": value}}
    buffer.add(**step, reward=[0], terminated=[True], truncated=[False])


class TestALargeFloat64:
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("earlier_rows", [0, 1])
    @pytest.mark.parametrize("name", ["obs", "next_obs", "action", "extras", "state"])
    def test_that_the_cast_changes_is_refused(self, name, earlier_rows, form):
        buffer = make(sequences=Sequences(1))
        for _ in range(earlier_rows):
            add_clock(buffer, name, FORMS[form](NOW))
        for value in NOW + 1, -NOW - 1, 2.0**24 + 1:
            with pytest.raises(
                ValueError, match=rf"(?s){name.removeprefix('next_')}.clock.*fields="
            ):
                add_clock(buffer, name, FORMS[form](value))
        assert len(buffer) == earlier_rows

    def test_is_refused_on_every_way_in(self, placement):
        buffer, ring = make(autoreset="same_step", **placement), Ring(9, **placement)
        buffer.add([0.0], [0], [0.0], [0], [0], [0], extras={"clock": [0.0]})
        ring.store(clock=0.0)
        zeros, late, extras = np.zeros((2, 1)), np.array([NOW + 1]), {"clock": [0.0]}
        rows = np.array([[0], late])
        for call in (
            lambda: buffer.extend(*[zeros] * 6, extras={"clock": rows}),
            lambda: buffer.add(
                [0.0], [0], [0.0], [0], [0], [1], {"final_obs": late}, extras=extras
            ),
            lambda: buffer.set_values("clock", [0], late),
            lambda: ring.store(clock=NOW + 1),
            lambda: ring.set_values("clock", [0], late),
            lambda: add_clock(copy.deepcopy(make()), "obs", late),
            lambda: copy.deepcopy(buffer).set_values("clock", [0], late),
            lambda: add_clock(make(fields={"obs.clock": (None, ())}), "obs", late),
        ):
            with pytest.raises(ValueError, match="fields="):
                call()
        assert (len(buffer), len(ring)) == (1, 1)
        assert buffer.get([0]).extras["clock"].item() == ring["clock"].item() == 0

    @pytest.mark.parametrize(("dtype", "distinct"), [("float64", 60), ("float32", 1)])
    def test_is_stored_as_its_declared_dtype(self, dtype, distinct):
        buffer, ring = make(fields={"obs.clock": dtype}), Ring(99, fields={"clock": dtype})
        for t in range(60):
            if t == 30:
                buffer, ring = copy.deepcopy((buffer, ring))
            add_clock(buffer, "obs", np.array([NOW + t]))
            ring.store(clock=NOW + t)
        assert len(buffer.take()["obs"]["clock"].unique()) == distinct
        assert len(ring["clock"].unique()) == distinct

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("value", [0.1, 2.0**24 - 0.3, NOW, -(2.0**100), np.inf, np.nan])
    def test_passes_if_it_is_exact_and_a_small_one_may_round(self, value, form):
        buffer = make()
        add_clock(buffer, "obs", FORMS[form](value))
        np.testing.assert_equal(buffer.get([0]).obs["clock"].item(), np.float32(value))


Pose = namedtuple("Pose", "position speed")
Swapped = namedtuple("Swapped", "speed position")


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("name", ["obs", "next_obs", "final_obs", "action", "state", "extras"])
def test_a_namedtuple_in_another_order_is_matched_by_name_or_refused(name, copied):
    def add(buffer, **changes):
        step = dict.fromkeys(["obs", "next_obs", "action", "state", "extras"], Pose([1], [2]))
        step |= changes
        info = {"final_obs": step.pop("final_obs", step["next_obs"])}
        step["extras"] = {"pose": step["extras"]}
        buffer.add(**step, reward=[0], terminated=[True], truncated=[False], info=info)

    buffer = make(autoreset="same_step", sequences=Sequences(1))
    add(buffer)
    buffer = copy.deepcopy(buffer) if copied else buffer
    try:
        add(buffer, **{name: Swapped(speed=[2], position=[1])})
    except ValueError as error:
        assert name.removeprefix("final_") in str(error) and len(buffer) == 1
    add(buffer)
    batch = buffer.get(buffer.item_ids())
    for pose in batch.obs, batch.action, batch.state, batch.extras["pose"]:
        assert 2 not in pose.position and 1 not in pose.speed


HOW_TO_DROP = r"(?i)drop|remove|leave .*out|FilterObservation"


@pytest.mark.parametrize(
    "text",
    ["go", b"go", ["go"], ("go",), np.array(["go"]), np.array(["go"], object)],
    ids=["str", "bytes", "list", "tuple", "array", "objects"],
)
def test_text_is_refused_with_its_field_and_how_to_drop_it(text):
    buffer, obs = make(), {"image": np.zeros((1, 3), np.uint8), "mission": text}
    for call in (
        lambda: buffer.add(obs, [0], obs, [0], [0], [0]),
        lambda: buffer.add([0], [0], [0], [0], [0], [0], extras={"mission": text}),
        lambda: Ring(9).store(mission=text),
    ):
        with pytest.raises(ValueError, match="mission") as raised:
            call()
        raised.match(HOW_TO_DROP)
    del obs["mission"]
    buffer.add(obs, [0], obs, [0], [0], [0])
    assert len(buffer) == 1
