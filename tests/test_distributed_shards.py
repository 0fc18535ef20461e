"""A shard's own rules, called directly with no cluster."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

pytest.importorskip("ray")

from storages import CheckpointError, EREBuffer, PERBuffer, ReplayBuffer
from storages.distributed import RateLimit, ShardedBuffer, connect
from storages.distributed.lane import Lane, Recipe
from storages.distributed.messages import Chunk, Orders, Updates
from storages.distributed.mixing import Items, as_fields, split
from storages.distributed.packing import pack, unpack
from storages.distributed.rows import Rows
from storages.distributed.shard import Shard
from tests.helpers import assert_same, count_up, make

SHAPE = {"num_proc": 1, "autoreset": "disabled", "gamma": 1.0}


def recipe(kind=ReplayBuffer, capacity=100, lanes=1, **options):
    return Recipe.of(kind.create_factory(capacity, **SHAPE | options), None, None, None, lanes)


def chunk(session, number, start, rows=2, lane=0, resetting=(False,), dtype=np.float32):
    """Steps whose observation at step t is t."""
    t = np.arange(start, start + rows, dtype=dtype)[:, None].repeat(len(resetting), 1)
    never = np.zeros(t.shape, bool)
    steps = {"obs": t, "action": t, "next_obs": t + 1, "reward": t}
    steps |= {"terminated": never, "truncated": never}
    return Chunk(lane, session._replace(number=number), steps, np.array(resetting), False)


def windows(lane):
    return lane.buffer.get(lane.buffer.item_ids()).n_step.tolist()


def test_a_chunk_delivered_twice_is_stored_once_and_cuts_nothing():
    lane = Lane(recipe(n_step=3), 0, None)
    session = lane.open()
    chunks = [chunk(session, number, 2 * number) for number in (1, 1, 2, 1, 2, 3)]
    assert [lane.write(one) for one in chunks] == [2, 0, 2, 0, 0, 2]
    assert windows(lane) == [3, 3, 3, 3, 2, 1]


def test_a_missing_chunk_cuts_even_where_the_observations_fit():
    lane = Lane(recipe(n_step=3), 0, None)
    session = lane.open()
    lane.write(chunk(session, 1, 0))
    lane.write(chunk(session, 3, 2))
    assert windows(lane) == [2, 1, 2, 1]


def test_a_reset_row_after_a_missing_chunk_is_still_no_transition():
    lane = Lane(recipe(num_proc=2, autoreset="next_step"), 0, None)
    lane.write(chunk(lane.open(), 5, 0, resetting=(False, True)))
    assert lane.buffer.item_ids().tolist() == [0, 2, 3]


def test_a_new_writer_cuts_the_lane_and_shuts_out_the_old_one():
    lane = Lane(recipe(n_step=3), 0, None)
    old = lane.open()
    lane.write(chunk(old, 1, 0))
    lane.write(chunk(lane.open(), 1, 2))
    with pytest.raises(ValueError, match="newer writer 0"):
        lane.write(chunk(old, 2, 2))
    assert windows(lane) == [2, 1, 2, 1]


def test_a_restored_lane_knows_which_chunks_it_holds(tmp_path):
    lane = Lane(recipe(n_step=3), 0, tmp_path)
    session = lane.open()
    for number in 1, 2:
        lane.write(chunk(session, number, 2 * number))
        lane.save()
    assert len(list(tmp_path.glob("*/*"))) == 1
    restored = Lane(recipe(n_step=3), 0, tmp_path)
    assert [restored.write(chunk(session, n, 2 * n)) for n in (2, 3)] == [0, 2]
    assert windows(restored) == [3, 3, 2, 1, 2, 1]
    with pytest.raises(ValueError, match="another n_step"):
        Lane(recipe(n_step=2), 0, tmp_path)


def test_a_damaged_checkpoint_is_reported_to_the_caller(tmp_path):
    (tmp_path / "lane-0").mkdir()
    (tmp_path / "lane-0" / "1-1-1.relive").write_bytes(b"PK damaged")
    shard = Shard(recipe(), [0], tmp_path, math.inf, math.inf)
    with pytest.raises(CheckpointError, match="corrupt"):
        shard.open(0)


def test_an_update_for_another_life_of_the_shard_is_dropped():
    shard = Shard(recipe(PERBuffer, alpha=1), [0], None, math.inf, math.inf)
    shard.write(chunk(shard.open(0), 1, 0))
    update = Updates(np.array([0]), np.array([[9.0]]), 1)
    late = shard.exchange(Orders(-1, update, {}, math.inf), [(0, 1)], None)
    timely = shard.exchange(Orders(late.status.life, update, {}, math.inf), [(0, 1)], None)
    assert [*late.masses, *timely.masses] == pytest.approx([2, 10])


def test_the_running_maximum_fades_for_each_of_the_merged_updates():
    shard = Shard(recipe(PERBuffer, alpha=1), [0], None, math.inf, math.inf)
    session = shard.open(0)
    shard.write(chunk(session, 1, 0))
    life = shard.exchange(Orders(0, None, {}, 0), [], None).status.life
    shard.exchange(Orders(life, Updates(np.arange(2), np.zeros((1, 2)), 500), {}, 0), [], None)
    shard.write(chunk(session, 2, 2, rows=1))
    reply = shard.exchange(Orders(life, None, {}, 0), [(0, 1)], None)
    assert reply.masses == pytest.approx([0.999**500], abs=1e-5)


@pytest.mark.parametrize("depth", [1, 4])
def test_packing_sends_each_frame_once_and_loses_nothing(depth):
    rng = np.random.default_rng(0)
    frames = rng.random((30 + depth, 3, 50), np.float32)
    path = np.stack([frames[i : i + 31] for i in range(depth)], 2)
    obs, next_obs = path[:-1].copy(), path[1:].copy()
    obs[7, 1], next_obs[20, 2, 0, 0] = -0.0, np.nan  # cells that follow from nothing
    packed = pack(obs, next_obs, 3, depth)
    assert sum(part.nbytes for part in packed[1:]) < 1.4 * frames.nbytes
    assert [x.tobytes() for x in unpack(packed)] == [obs.tobytes(), next_obs.tobytes()]


def test_rows_of_a_single_env_may_be_tensors_and_scalars():
    options = {"envs": gym.make("CartPole-v1"), "fields": {"note": ("int8", (), 7)}}
    plan = recipe(frame_stack=2, **options)
    frames = torch.arange(4, dtype=torch.bfloat16)
    rows = Rows(plan.options, (frames[:2], 1, {}, (), frames[1:3]), 8)
    for t in range(2):
        rows.append((frames[t : t + 2], t, {}, (), frames[t + 1 : t + 3]), (0.5, t, 0, None), {})
    lane = Lane(plan, 0, None)
    lane.write(chunk(lane.open(), 1, 0)._replace(rows=rows.take()))
    fields = as_fields([Items.of(lane.buffer.get([0, 1]), 2)], torch.device("cpu"))
    assert_same(fields["next_obs"], frames.unfold(0, 2, 1)[1:])
    assert fields["terminated"].tolist() == [False, True]
    assert fields["extras"]["note"].tolist() == [7, 7]


def test_writers_with_unlike_dtypes_are_not_mixed():
    shard = Shard(recipe(lanes=2), [0, 1], None, math.inf, math.inf)
    shard.write(chunk(shard.open(0), 1, 0))
    shard.write(chunk(shard.open(1), 1, 0, lane=1, dtype=np.int64))
    with pytest.raises(ValueError, match=r"unlike steps: .*obs: int64"):
        shard.exchange(Orders(0, None, {}, 0), [(0, 1)], np.array([4]))


def test_counts_of_transitions_are_shared_among_the_lanes():
    settings = recipe(EREBuffer, 1000, lanes=4, anneal_steps=80).build(0).settings
    assert [settings[name] for name in ("size", "cmin", "anneal_steps")] == [250, 1250, 20]


def test_a_split_gives_even_a_tiny_share_its_due():
    masses = np.tile([0.0, 1, 0, 69, 30], (20_000, 1))
    counts = split(np.full(len(masses), 5), masses, np.random.default_rng(0))
    assert (counts.sum(1) == 5).all() and (abs(counts - masses / 20) < 1).all()
    assert counts.mean(0) == pytest.approx(masses[0] / 20, abs=0.01)


def test_the_mass_of_a_window_is_that_of_its_newest_items_across_the_wrap():
    buffer = count_up(make(PERBuffer, 20, alpha=0.5), 31)
    ids = buffer.item_ids()
    buffer.update_priorities(ids, ids.double() ** 2)
    for ck in 0, 1, 13, 20:
        assert buffer.mass(ck) == pytest.approx(sum(range(31 - ck, 31)))
    drawn, masses = buffer.draw(13, 50)
    assert drawn.min() >= 18 and masses == pytest.approx(drawn)
    with pytest.raises(ValueError, match="ck must be at most 20"):
        buffer.draw(21, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"writers": 0}, "writers must be at least 1"),
        ({"shards": 3}, "3 shards need at least as many writers"),
        ({"rate_limit": 4}, "must be a RateLimit"),
        ({"factory": torch.zeros}, "create_factory"),
        ({"factory": PERBuffer.create_factory(10)}, "gamma"),
        ({"factory": PERBuffer.create_factory(10, alpha=-1, **SHAPE)}, "alpha"),
        ({}, "connect to Ray first"),
    ],
)
def test_bad_arguments_are_named(options, message):
    factory = PERBuffer.create_factory(10, **SHAPE)
    with pytest.raises(ValueError, match=message):
        ShardedBuffer(**{"factory": factory, "writers": 2} | options)


def test_a_bad_limit_or_address_is_named():
    with pytest.raises(ValueError, match="samples_per_insert"):
        RateLimit(0)
    with pytest.raises(ValueError, match="HOST:PORT"), connect("no port"):
        pass
