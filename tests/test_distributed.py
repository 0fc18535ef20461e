"""Sharded buffers on a private Ray, with real processes and real kills."""

import functools
import itertools
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch

ray = pytest.importorskip("ray")

from storages import EREBuffer, PERBuffer, ReplayBuffer, Sequences, Transitions  # noqa: E402
from storages.distributed import RateLimit, ShardedBuffer, connect  # noqa: E402
from storages.distributed.chunks import Tray  # noqa: E402
from tests.helpers import fits  # noqa: E402
from tests.items import assert_same_items, key_of  # noqa: E402
from tests.test_signals import PACKAGE, signalled  # noqa: E402
from tests.world import World  # noqa: E402

PLAIN = {"num_proc": 1, "autoreset": "disabled", "gamma": 1.0, "seed": 0}
sharded = functools.partial(ShardedBuffer, patience=300)  # so that a slow machine is no failure


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with connect():
        yield


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def add_steps(writer, start, stop):
    """Steps of one running episode, whose observation at step t is t."""
    for t in range(start, stop):
        writer.add([float(t)], [0], [t + 1.0], [1.0], [False], [False])
    writer.flush()


def draw(buffer, batches, size=50):
    """The observations and ids of many draws."""
    drawn = [(batch.obs, batch.idxs) for batch in buffer.generate_batches(batches, size)]
    obs, ids = map(torch.cat, zip(*drawn))
    return obs.long().numpy(), ids.numpy()


def ids_by_obs(buffer, batches=40):
    obs, ids = draw(buffer, batches)
    return dict(zip(obs.tolist(), ids.tolist()))


def kill(process_id):
    process = psutil.Process(process_id)
    process.kill()
    until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("autoreset", "sequences", "compress"),
    [("same_step", None, ["pixels"]), ("next_step", Sequences(4, 2, 1), False)],
)
def test_every_item_equals_that_of_a_local_buffer_of_its_writer(autoreset, sequences, compress):
    options = {"num_proc": 2, "autoreset": autoreset, "sequences": sequences, "gamma": 0.9}
    options |= {"n_step": 3, "frame_stack": {"pixels": 3}}
    twins = [PERBuffer(120, **options) for _ in range(3)]
    worlds = [World(np.random.default_rng(i), 2, autoreset, 3, 0.1) for i in range(3)]
    factory = PERBuffer.create_factory(360, seed=0, compress=compress, **options)
    with sharded(factory, writers=3, shards=2, chunk_rows=3) as buffer:
        writers = [buffer.writer(index) for index in range(3)]
        for row, (writer, twin, world) in itertools.product(range(59), zip(writers, twins, worlds)):
            if row == 40:
                world.reset(), twin.cut(), writer.cut()
            arguments = world.row()[0]
            twin.add(**arguments), writer.add(**arguments)
            arguments["obs"]["pixels"][...] = 0  # the writer must have copied it
        for writer in writers:
            writer.flush()
        buffer.sync()
        assert len(buffer) == sum(map(len, twins))

        items = [twin.get(twin.item_ids()) for twin in twins]
        expected = items[0].cat(items)
        places, seen = {key: i for i, key in enumerate(key_of(expected))}, set()
        for batch in buffer.generate_batches(3, 600):
            seen |= set(batch.idxs.tolist())
            assert_same_items(batch, expected[[places[key] for key in key_of(batch)]])
        assert len(seen) == buffer.num_items == len(places) == sum(one.num_items for one in twins)

        errors = torch.zeros((4, 600) if sequences else 600)
        errors[..., batch.idxs == batch.idxs[0]] = 1e12
        assert buffer.after_gradients(batch, {"errors": errors})["beta"] == pytest.approx(0.4)
        buffer.sync()
        assert (buffer.sample(9).idxs == batch.idxs[0]).all()


@pytest.fixture(scope="module")
def unequal():
    """Writers of 10, 20 and 30 steps on two shards, and the error that each step is given."""
    options = {"alpha": 1.0, "beta": 1.0, "cmin": 3, "eta_schedule": "constant"}
    options |= {"window_base": "fill"}
    factory = EREBuffer.create_factory(300, **PLAIN, **options)
    with sharded(factory, writers=3, shards=2) as buffer:
        with pytest.raises(ValueError, match="check can_sample"):
            buffer.sample(1)
        for index in range(3):
            add_steps(buffer.writer(index), 100 * index, 110 * index + 10)
        buffer.update_storage_parameter("eta", 1.0)
        ids = ids_by_obs(buffer)
        errors = {t: (1 + t % 5) * (1, 12, 3)[t // 100] for t in ids}
        assert len(errors) == 60
        buffer.update_priorities(list(ids.values()), list(errors.values()))
        yield buffer, errors


def test_draws_follow_the_priorities_across_shards_of_unequal_mass(unequal):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 1.0)
    obs, _ = draw(buffer, 400)
    assert fits(obs, errors)
    assert not fits(obs, {t: error * (1 if t // 100 == 1 else 2) for t, error in errors.items()})


def test_queued_errors_reach_their_shards_in_order_and_are_copies(unequal):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 1.0)
    by_obs = ids_by_obs(buffer, batches=600)  # step 0 is one draw in 1,020
    ids, reported = np.array([by_obs[0], by_obs[100]]), np.full(2, 1e12)
    buffer.update_priorities(ids, reported)
    ids[:], reported[:] = (by_obs[100], by_obs[101]), (errors[100], 1e12)
    buffer.update_priorities(ids, reported)
    ids[:] = reported[:] = 0
    buffer.sync()
    drawn = set(buffer.sample(50).obs.tolist())
    buffer.update_priorities([by_obs[0], by_obs[101]], [errors[0], errors[101]])
    assert drawn == {0, 101}


def test_any_slice_of_a_batch_is_a_fair_sample(unequal):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 1.0)
    batches = list(buffer.generate_batches(600, 50))
    for part in slice(10), slice(-10, None):
        assert fits(torch.cat([batch[part].obs for batch in batches]).long(), errors)


def test_a_view_reaches_the_shards_and_prefetched_batches_of_another_are_dropped(unequal):
    buffer, _ = unequal
    for view, longest in (None, 1), (Transitions(3), 3), (Transitions(2), 2), (None, 1):
        for batch in buffer.sample(50, view), *buffer.generate_batches(2, 50, view=view):
            assert batch.n_step.max() == longest
            assert torch.equal(batch.next_obs, batch.obs + batch.n_step)
    with pytest.raises(ValueError, match="view must be"):
        buffer.sample(5, Transitions)


def test_weights_are_the_inverse_of_the_real_probabilities(unequal):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 1.0)
    batches = list(buffer.generate_batches(400, 50))
    implied = {}
    for batch in batches:
        masses = np.array([errors[t] for t in batch.obs.long().tolist()])
        assert batch.per_weights.numpy() == pytest.approx(masses.min() / masses, rel=1e-4)
        implied |= dict(zip(batch.obs.long().tolist(), masses.min() / batch.per_weights.numpy()))
    assert fits(torch.cat([batch.obs for batch in batches]).long(), implied)


def test_weights_use_the_split_that_was_made_although_the_masses_moved(unequal, monkeypatch):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 1.0)
    exchange = buffer._fetcher.exchange

    def with_stale_masses(*request):
        return [reply._replace(masses=np.ones_like(reply.masses)) for reply in exchange(*request)]

    monkeypatch.setattr(buffer._fetcher, "exchange", with_stale_masses)
    batches = list(buffer.generate_batches(200, 50))
    totals = [sum(e for t, e in errors.items() if t // 100 % 2 == shard) for shard in (0, 1)]
    real = {t: error / totals[t // 100 % 2] for t, error in errors.items()}
    assert fits(torch.cat([batch.obs for batch in batches]).long(), real)
    chances = np.array([real[t] for t in batches[-1].obs.long().tolist()])
    assert batches[-1].per_weights.numpy() == pytest.approx(chances.min() / chances, rel=1e-4)


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_ere_draws_from_the_same_share_of_each_shards_newest_steps(unequal, alpha):
    buffer, errors = unequal
    buffer.update_storage_parameter("eta", 0.31 ** (1 / 500))  # batch 1 of 2 keeps 31%
    buffer.update_storage_parameter("alpha", alpha)
    batches = list(buffer.generate_batches(2, 50, num_epochs=100))
    buffer.update_storage_parameter("alpha", 1.0)
    assert [batch.ck for batch in batches] == [60, 18] * 100
    recent = {t: e**alpha for t, e in errors.items() if 114 <= t < 200 or t >= 218}
    assert fits(torch.cat([batch.obs for batch in batches[1::2]]).long(), recent)
    walk = [buffer.sample(1).ck for _ in range(200)]
    assert walk == sorted(walk, reverse=True) and walk[0] > walk[-1]


def test_bad_input_raises_for_the_side_that_gave_it(unequal):
    buffer, _ = unequal
    batch, writer = buffer.sample(2), buffer.writer(0)
    for errors, message in ([1.0, np.nan], "finite"), ([1.0] * 3, "shape"), (None, "errors"):
        with pytest.raises(ValueError, match=message):
            buffer.after_gradients(batch, {"errors": errors})
    with pytest.raises(ValueError, match="ids from this buffer"):
        buffer.update_priorities([-1], [1.0])
    writer.add([0.0], [0], [1.0], [0.0], [False], [False])
    with pytest.raises(ValueError, match="action has shape"):
        writer.add([1.0], [0, 0], [2.0], [0.0], [False], [False])
    with pytest.raises(ValueError, match="obs is not the previous next_obs"):
        add_steps(writer, 5, 6)
    buffer.sync()
    assert len(buffer) == 60


def test_the_learner_goes_on_after_ctrl_c_in_any_of_pythons_locks(unequal, ctrl_c):
    def learn(buffer):
        buffer.sample(4)
        buffer.sync()

    buffer, press = unequal[0], functools.partial(signal.raise_signal, signal.SIGINT)
    for moment in itertools.count():
        if not signalled(learn, buffer, moment, press, within=threading.__file__):
            break
        thread = threading.Thread(target=learn, args=[buffer], daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive(), f"a lock stayed taken at moment {moment}"
    assert moment > 0


def test_ctrl_c_in_a_flush_loses_no_step_and_leaves_none_of_rays_locks_taken(ctrl_c):
    press = functools.partial(signal.raise_signal, signal.SIGINT)
    within = PACKAGE + "/distributed", ray._private.worker.__file__
    with sharded(ReplayBuffer.create_factory(10_000, **PLAIN), writers=1) as buffer:
        writer = buffer.writer(0)
        add_steps(writer, 0, 1)
        for moment in itertools.count():
            writer.add([moment + 1.0], [0], [moment + 2.0], [1.0], [False], [False])
            if not signalled(type(writer).flush, writer, moment, press, within):
                break
            assert not ray._private.worker.global_worker.lock._is_owned()
        buffer.sync()
        assert moment > 0 and len(buffer) == moment + 2


def test_a_writer_sends_each_row_that_it_took_just_before_ctrl_c(monkeypatch):
    def put_then_ctrl_c(*arguments):
        put(*arguments)
        raise KeyboardInterrupt

    put = Tray.put
    with sharded(ReplayBuffer.create_factory(100, **PLAIN), writers=1, chunk_rows=2) as buffer:
        writer = buffer.writer(0)
        add_steps(writer, 0, 1)
        monkeypatch.setattr(Tray, "put", put_then_ctrl_c)
        for t in range(1, 6):
            with pytest.raises(KeyboardInterrupt):
                add_steps(writer, t, t + 1)
        monkeypatch.undo()
        add_steps(writer, 6, 7)
        buffer.sync()
        batch = buffer.sample(200)
        pairs = set(zip(batch.obs.tolist(), batch.next_obs.tolist()))
        assert pairs == {(t, t + 1) for t in range(7)}


def test_on_a_cluster_a_shard_asks_for_a_cpu_and_stays_off_a_head_without_one(monkeypatch):
    """The private Ray stands in for such a head, before the autoscaler has added a node."""
    monkeypatch.setattr(ray, "cluster_resources", dict)
    before, asked, kill = set(ray._private.state.actors()), [], ray.kill

    def look_and_kill(actor):
        (new,) = set(ray._private.state.actors()) - before
        table = ray._private.state.state._connect_and_get_accessor().get_actor_info(actor._actor_id)
        asked.append((ray._private.state.actors(new)["State"], table))
        kill(actor)

    monkeypatch.setattr(ray, "kill", look_and_kill)
    with pytest.raises(TimeoutError, match="no free CPU"):
        sharded(ReplayBuffer.create_factory(10, **PLAIN), writers=1, timeout=1)
    ((state, table),) = asked
    assert state == "PENDING_CREATION"
    assert (
        ray.core.generated.gcs_pb2.ActorTableData.FromString(table).required_resources["CPU"] == 1
    )


def test_a_rate_limit_holds_back_whichever_side_runs_ahead():
    factory = ReplayBuffer.create_factory(10_000, **PLAIN)
    limit = RateLimit(samples_per_insert=2, warmup=20, slack=40)
    with sharded(factory, writers=2, chunk_rows=5, rate_limit=limit) as buffer:
        add_steps(buffer.writer(0), 0, 25)  # and idle from then on
        buffer.sample(10)
        buffer._timeout, patient = 0.2, buffer._timeout
        with pytest.raises(TimeoutError, match="rate limit"):
            buffer.sample(2)
        buffer._timeout = patient

        eager = threading.Thread(target=add_steps, args=(buffer.writer(1), 0, 375), daemon=True)
        eager.start()
        until(lambda: buffer.sync() or len(buffer) >= 65)
        eager.join(0.5)
        assert eager.is_alive()
        for sampled in range(20, 761, 10):
            assert (buffer.sample(10).per_weights == 1).all()
            assert 20 + sampled / 2 <= len(buffer) <= 20 + sampled / 2 + 40 + 3 * 5
        eager.join()
        assert len(buffer) == 400
    with pytest.raises(ray.exceptions.RayActorError):  # and does not wait for ever
        add_steps(buffer.writer(0), 0, 1)
    with pytest.raises(ValueError, match="closed"):
        buffer.sync()


def test_a_killed_actor_is_restarted_and_its_episode_is_cut():
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
    class Actor:
        def __init__(self, writer):
            self.writer = writer

        def play(self, start, stop):
            for t in range(start, stop):
                self.writer.add([float(t)], [0], [t + 1.0], [1.0], [False], [False])
            return os.getpid()

    factory = ReplayBuffer.create_factory(100, n_step=3, **PLAIN)
    with sharded(factory, writers=1, chunk_rows=4) as buffer:
        actor = Actor.remote(buffer.writer(0))
        process_id = ray.get(actor.play.remote(0, 10))
        until(lambda: buffer.sync() or len(buffer) == 8)
        kill(process_id)  # with steps 8 and 9 unsent
        assert ray.get(actor.play.remote(8, 12)) != process_id
        until(lambda: buffer.sync() or len(buffer) == 12)
        batch = buffer.sample(500)
        windows = dict(zip(batch.obs.tolist(), batch.n_step.tolist()))
        assert [windows[t] for t in range(12)] == [3] * 6 + [2, 1, 3, 3, 2, 1]


def test_a_killed_shard_comes_back_from_its_checkpoint_while_the_learner_goes_on(tmp_path):
    factory = PERBuffer.create_factory(200, alpha=1.0, n_step=2, **PLAIN)
    with sharded(factory, writers=2, shards=2, checkpoint_dir=tmp_path) as buffer:
        steady, unlucky = buffer.writer(0), buffer.writer(1)
        add_steps(steady, 0, 10)
        add_steps(unlucky, 100, 110)
        buffer.checkpoint()
        add_steps(unlucky, 110, 120)
        buffer.sync()
        old_ids = ids_by_obs(buffer)
        lost = [old_ids[t] for t in range(110, 120)]
        buffer.sync()

        kill(ray.get(buffer.shards[1].process_id.remote()))
        buffer.update_priorities(lost, [1e6] * 10)  # before the learner knows
        assert set(buffer.sample(50).obs.tolist()) <= set(range(110))
        add_steps(unlucky, 120, 130)  # these take the places of the lost steps
        until(lambda: buffer.sync() or len(buffer) == 30)
        buffer.update_priorities(lost, [1e6] * 10)  # and after
        buffer.sync()

        obs, ids = draw(buffer, 60)
        assert fits(obs, dict.fromkeys([*range(10), *range(100, 110), *range(120, 130)], 1))
        assert not set(lost) & set(ids.tolist())
        batch = buffer.sample(300)
        assert set(batch.obs[batch.n_step == 1].tolist()) == {9, 109, 129}

        frozen = psutil.Process(ray.get(buffer.shards[0].process_id.remote()))
        buffer.sync()
        frozen.suspend()
        try:
            buffer._fetcher._patience = 1.0
            assert buffer.sample(50).obs.min() >= 100
        finally:
            frozen.resume()
        until(lambda: buffer.sync() or len(buffer) == 30)
