"""What `add` takes and refuses, and what the constructors check."""

import gc
import weakref
from collections import OrderedDict, namedtuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from storages import EREBuffer, PERBuffer, ReplayBuffer, Ring, Sequences
from tests.helpers import assert_same, count_up, make, step

ROW = {"obs": [[1.0, 2.0]], "action": [0], "next_obs": [[1.0, 2.0]], "reward": [0]}
ROW |= {"terminated": [False], "truncated": [False]}


class Nested(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.observation_space = spaces.Dict(
            a=spaces.Tuple((spaces.Discrete(5), spaces.MultiBinary((2, 3)))),
            b=spaces.Dict(c=spaces.Box(0, 1, ())),
        )

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.final = self.observation_space.sample()
        return self.final, 0, False, True, {}


@pytest.mark.parametrize("num_envs", [1, 2])
def test_nested_spaces_come_back_as_they_went_in(num_envs, placement):
    envs = gym.vector.SyncVectorEnv([Nested] * num_envs, autoreset_mode="SameStep")
    buffer = ReplayBuffer(10, envs, **placement)
    obs, _ = envs.reset(seed=0)  # a final leaf that by chance is the reset one holds its step back
    buffer.add(obs, np.zeros(num_envs, int), *envs.step(np.zeros(num_envs, int)))
    batch, final = buffer.get(range(num_envs)), envs.envs[-1].final
    assert_same(batch.obs, torch.utils._pytree.tree_map(torch.as_tensor, obs))
    assert batch.next_obs["a"][0][-1] == final["a"][0]
    assert batch.next_obs["a"][1][-1].tolist() == final["a"][1].tolist()
    assert batch.next_obs["b"]["c"][-1].item() == final["b"]["c"]


def test_dicts_match_by_key_and_named_tuples_keep_their_names():
    pair = namedtuple("Pair", "left right")
    buffer = make()
    obs = OrderedDict(z=[1], a=[2.0])
    buffer.add(obs, pair([3], [4]), {"a": [6.0], "z": [5]}, [0], [0], [0])
    batch = buffer.get([0])
    assert (batch.obs["z"], batch.next_obs["z"], batch.action.right) == (1, 5, 4)


def test_the_first_reward_does_not_fix_an_integer_dtype():
    buffer = make()
    step(buffer, 0, 1, reward=0)
    step(buffer, 1, 2, reward=0.5)
    assert buffer.get([0, 1]).reward.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor([255], dtype=torch.uint8),
        torch.tensor([2**24 + 1]),
        torch.tensor([True]),
        torch.tensor([1.5], dtype=torch.float16),
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.tensor([65535], dtype=torch.uint16),
        torch.tensor([1 + 2j]),
        torch.zeros(1, 0),
    ],
    ids=str,
)
def test_dtypes_are_kept(value, placement):
    buffer = make(**placement)
    buffer.add(value, value, value, [0], [0], [0])
    batch = buffer.get([0])
    assert_same([batch.obs, batch.action, batch.next_obs], [value] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_is_kept_never_changes(dtype):
    buffer, ring = make(), Ring(50, seed=0)
    for value in torch.arange(50, dtype=dtype):
        buffer.add(value[None], value[None], value[None], [0], [1], [0])
        ring.store(obs=value)
    for sample in (lambda: buffer.sample(8).obs), (lambda: ring.sample(8)["obs"]):
        pairs = [(obs, obs.clone()) for obs in (sample() for _ in range(6))]
        assert all(torch.equal(*pair) for pair in pairs)


def test_float64_is_stored_as_float32_unless_declared():
    buffer = make(fields={"action": "float64"})
    buffer.add([0.1], [0.1], [0.1], [0], [0], [0])
    batch = buffer.get([0])
    assert (batch.obs.item(), batch.action.item()) == (np.float32(0.1), 0.1)


def test_odd_arrays_are_read_by_value(placement):
    buffer = make(**placement)
    backwards = np.arange(4, dtype=">f4")[None, ::-1]
    frozen = np.broadcast_to(np.int64(3), (1,))
    buffer.add(backwards, frozen, backwards, torch.ones(1, 1), np.ones((1, 1)), torch.zeros(1))
    batch = buffer.get([0])
    assert batch.obs.tolist() == [[3, 2, 1, 0]]
    assert (batch.action.item(), batch.reward.item(), batch.terminated.item()) == (3, 1, True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 0.7),
        ("uint8", 300),
        ("uint8", np.int8(-1)),
        ("int64", np.nan),
        ("int64", 1e30),
        ("int64", np.uint64(2**63)),
        ("bool", 2),
        ("float32", 1e39),
        ("float32", 2**24 + 1),
        ("float16", np.float32(1e6)),
        ("float32", 1j),
    ],
)
def test_a_lossy_cast_raises_and_names_the_field(dtype, value, placement):
    buffer = make(fields={"obs.image": dtype}, **placement)
    with pytest.raises(ValueError, match=r"obs\.image"):
        buffer.add({"image": [value]}, [0], {"image": [0]}, [0], [0], [0])
    buffer.add({"image": [1.0]}, [0], {"image": [0]}, [0], [0], [0])
    assert buffer.get([0]).obs["image"].item() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [1.0, 2.0]}, "obs has shape"),
        ({"next_obs": [[1.0]]}, "next_obs has shape"),
        ({"next_obs": {"a": [[1.0, 2.0]]}}, "obs"),
        ({"action": [[0]]}, "action has shape"),
        ({"action": ["left"]}, "action"),
        ({"action": None}, "action"),
        ({"action": [0.5]}, "action holds 0.5"),
        ({"reward": [np.nan]}, "reward must be finite"),
        ({"reward": [1e39]}, "reward must be finite"),
        ({"reward": 1.0}, "reward has shape"),
        ({"terminated": [2]}, "terminated must be"),
        ({"truncated": [np.nan]}, "truncated must be"),
        ({"truncated": {}}, "truncated"),
        ({"terminal": [0.5]}, "terminal must be"),
        ({"extras": {"surprise": [1]}}, "unknown field extras.surprise"),
    ],
)
def test_a_bad_row_raises_and_stores_nothing(change, message):
    buffer = make(PERBuffer)
    buffer.add(**ROW)
    with pytest.raises(ValueError, match=message):
        buffer.add(**ROW | change)
    buffer.add(**ROW)
    assert len(buffer) == buffer.num_rows == 2


def test_a_failed_first_row_fixes_no_shapes():
    buffer = make()
    with pytest.raises(ValueError, match="reward"):
        buffer.add(**ROW | {"reward": [np.inf]})
    step(buffer, 0, 1)
    assert buffer.sample(1).obs.shape == (1,)


def test_extend_stores_all_rows_or_none():
    buffer = count_up(make(capacity=4), 3)
    before, obs, zeros = buffer.take(), np.arange(3.0, 13)[:, None], np.zeros((10, 1), int)
    gapped = obs + (obs == 12)
    with pytest.raises(ValueError, match="at row 9"):
        buffer.extend(gapped, zeros, obs + 1, zeros, zeros, zeros)
    buffer.extend(obs[:0], zeros[:0], obs[:0], zeros[:0], zeros[:0], zeros[:0])
    assert_same(buffer.take(), before)
    with pytest.raises(ValueError, match="info must be a list"):
        buffer.extend(obs, zeros, obs + 1, zeros, zeros, zeros, {})


def test_extras_have_defaults_and_can_be_rewritten(placement):
    buffer = make(capacity=3, fields={"bonus": ("float32", (2,), 7)}, **placement)
    for t in range(4):
        step(buffer, t, t + 1, extras={"tag": [t]} | ({"bonus": [[1, 2]]} if t == 2 else {}))
    with pytest.raises(ValueError, match=r"lacks extras\.tag"):
        step(buffer, 4, 5)
    buffer.set_values("tag", [0, 3, 3, 1], [50, 60, 70, 80])
    extras = buffer.get([1, 2, 3]).extras
    assert extras["bonus"].tolist() == [[7, 7], [1, 2], [7, 7]]
    assert extras["tag"].tolist() == [80, 2, 70]
    for name, ids, values in [("obs", [1], [0]), ("tag", [4], [0]), ("tag", [1], [0.5])]:
        with pytest.raises(ValueError):
            buffer.set_values(name, ids, values)


def test_inputs_and_batches_share_no_memory_with_the_buffer(placement):
    buffer = make(**placement)
    row = {name: np.array(value) for name, value in ROW.items()}
    buffer.add(**row)
    before = buffer.take()
    for array in row.values():
        array[...] = 1
    for tensor in torch.utils._pytree.tree_leaves(buffer.sample(2)):
        tensor.fill_(1)
    assert_same(buffer.take(), before)
    assert buffer.sample(2).per_weights.tolist() == [1, 1]


def test_autograd_graphs_are_not_kept_alive(placement):
    buffer = make(PERBuffer, **placement)
    source = torch.ones(1, requires_grad=True)
    value = source * 2
    buffer.add(value, value, value, value, [0], [0])
    buffer.update_priorities([0], value)
    references = [weakref.ref(source), weakref.ref(value)]
    del source, value
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not buffer.sample(1).obs.requires_grad


def test_rows_can_be_added_in_and_out_of_inference_mode(placement):
    buffer = make(**placement)
    with torch.inference_mode():
        step(buffer, 0, 1)
    step(buffer, 1, 2)
    assert buffer.get([1]).obs.item() == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("capacity", value) for value in (None, 0, -1, 1.5, "9", True)],
        ("size", 5),
        ("envs", "CartPole-v1"),
        *[("num_proc", value) for value in (None, 0)],
        *[("autoreset", value) for value in (None, "auto")],
        *[("n_step", value) for value in (0, 2.5)],
        *[("gamma", value) for value in (-0.1, 1.1, np.nan, None)],
        *[("sequences", value) for value in (8, Sequences(100))],
        *[("frame_stack", value) for value in (0, {"pixels": 0}, "4")],
        ("fields", ["obs"]),
        *[("fields", {"x": value}) for value in ("text", ("int8", -1), ("uint8", (), 300), ())],
        ("fields", {"reward": "float64"}),
        ("fields", {"obs": ("uint8", (), 0)}),
        ("on_gap", "ignore"),
        ("missing_final_obs", "guess"),
        ("device", "abacus"),
        ("storage_device", "cuda:99"),
        *[("scratch_dir", value) for value in (3, __file__)],
        *[("seed", value) for value in (-1, "a")],
        *[("alpha", value) for value in (-1, np.inf, 1000)],
        *[("beta", value) for value in (-1, 2)],
        *[("epsilon", value) for value in (0, -1)],
        ("default_error", np.nan),
        ("anneal_steps", 0),
        *[("eta", value) for value in (0, 1.1)],
        ("cmin", 0),
        *[("eta_schedule", value) for value in ("cosine", "linear")],
        ("window_base", "size"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name.removesuffix("s")):
        make(EREBuffer, **{name: value})


@pytest.mark.parametrize(
    "option", [{"fields": {"obs.imgae": "uint8"}}, {"frame_stack": {"imgae": 2}}]
)
def test_a_misspelled_leaf_is_named(option):
    with pytest.raises(ValueError, match="imgae"):
        make(**option).add({"image": [[0, 0]]}, [0], {"image": [[0, 0]]}, [0], [0], [0])


def test_capacity_rounds_up_to_whole_rows():
    buffer = make(capacity=1e1, num_proc=4)
    assert (buffer.size, buffer.capacity) == (3, 12)


def test_a_buffer_that_cannot_fit_is_refused_with_its_bytes_and_a_remedy():
    with pytest.raises(MemoryError, match="lower its capacity"):
        make(capacity=10**13)
    obs = np.zeros((1, 10**7), np.uint8)
    with pytest.raises(MemoryError, match=r"10,000,0\d\d,\d+,\d+ bytes.*frame_stack.*scratch_dir"):
        make(capacity=10**6).add(obs, [0], obs, [0], [0], [0])


@pytest.mark.parametrize("row", [1, 2046, 2047, 2048, 4999])
def test_a_fault_anywhere_in_a_large_extend_stores_nothing(row):
    """Its 5,000 rows are too many for one block."""
    buffer, never = make(capacity=6000), np.zeros((5000, 1), bool)
    path = np.arange(5001, dtype=np.float32)[:, None, None].repeat(500, 2)
    obs, reward = path[:-1].copy(), path[1:, :, 0]
    obs[row, 0, -1] = -1
    with pytest.raises(ValueError, match=f"not the previous next_obs in env 0 at row {row},"):
        buffer.extend(obs, never, path[1:], reward, never, never)
    with pytest.raises(ValueError, match=r"truncated has shape \(4999, 1\), but 5000 rows"):
        buffer.extend(path[:-1], never, path[1:], reward, never, never[1:])
    assert len(buffer) == 0
    buffer.extend(path[:-1], never, path[1:], reward, never, never)
    assert buffer.locate([row]).after.item() == 4999 - row
    np.testing.assert_array_equal(buffer.take()["obs"], path[:-1])
