"""Mixtures of buffers, and the slicing and joining of batches that they rest on."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from storages import (
    BaseBatch,
    Batch,
    EREBuffer,
    Mixture,
    PERBuffer,
    ReplayBuffer,
    RolloutBuffer,
    Sequences,
    Transitions,
    Window,
)
from storages.mixing import deal
from storages.native.intrinsics import Random
from tests.helpers import assert_same, count_up, fits, make, needs_cuda, step
from tests.items import assert_same_items
from tests.world import World


def counting(kind=ReplayBuffer, rows=10, start=0, **options):
    return count_up(make(kind, **options), rows, start)


def drawn(mixture, batches=400, size=50, part=slice(None)):
    return torch.cat([mixture.sample(size).obs[part] for _ in range(batches)]).long()


def of_worlds(sequences=None, **placement):
    """Wrapped buffers of nested observations, with 1, 3 and 2 envs."""
    buffers = []
    for kind, num_proc in (ReplayBuffer, 1), (PERBuffer, 3), (EREBuffer, 2):
        options = {"n_step": 3, "frame_stack": {"pixels": 3}, "sequences": sequences} | placement
        buffers.append(make(kind, 60, num_proc, "next_step", **options))
        World(np.random.default_rng(num_proc), num_proc, "next_step", 3, 0.1).feed(
            buffers[-1], rows=70
        )
    return buffers


@dataclasses.dataclass
class Pairs(BaseBatch):
    time_major = ("obs", "step_ids")

    obs: torch.Tensor
    step_ids: torch.Tensor
    idxs: torch.Tensor
    ck: int


@dataclasses.dataclass
class PairsView:
    """Each step and the next, which is -1 at the end."""

    is_contiguous: bool = True

    def read(self, reader, draw):
        batch, later = Transitions(1).read(reader, draw), reader.store.shift(draw.ids, 1)
        ids = torch.from_numpy(np.stack([draw.ids, np.where(later == draw.ids, -1, later)]))
        obs = torch.stack([batch.obs, batch.next_obs], 1).T
        return Pairs(obs.contiguous() if self.is_contiguous else obs, ids, batch.idxs, batch.ck)


def test_even_a_tiny_share_gets_its_due():
    masses, random = np.array([0.0, 1, 0, 69, 30, 0]), Random(0)
    owners, counts = map(np.array, zip(*(deal(5, masses, random) for _ in range(20_000))))
    assert (counts.sum(1) == 5).all() and (abs(counts - masses / 20) < 1).all()
    assert counts.mean(0) == pytest.approx(masses / 20, abs=0.01)
    assert (counts == (owners[..., None] == np.arange(6)).sum(1)).all()


@pytest.mark.parametrize("part", [slice(None), slice(5), slice(-5, None)])
def test_any_slice_is_drawn_by_the_shares_and_each_buffers_own_sampler(part):
    prioritized = counting(PERBuffer, 20, 100, alpha=1.0, num_proc=2)
    ids = prioritized.item_ids()
    prioritized.update_priorities(ids, 1 + ids // 2 % 4)
    mixture = Mixture([counting(), prioritized], [0.25, 0.75], seed=0)
    chances = dict.fromkeys(range(10), 0.25 / 10)
    chances |= {100 + t: 0.75 * (1 + t % 4) / 50 for t in range(20)}
    obs = drawn(mixture, 1000, 25, part)
    assert fits(obs, chances)
    assert not fits(obs, {t: chance * (1.5 if t < 100 else 1) for t, chance in chances.items()})


def test_counts_are_exact_and_shares_can_be_set():
    mixture = Mixture([counting(), counting(start=100)], [1, 1], seed=0)
    assert {int((mixture.sample(256).obs < 100).sum()) for _ in range(50)} == {128}
    mixture.shares = 3, 7
    assert mixture.shares == (0.3, 0.7)
    assert {int((mixture.sample(256).obs < 100).sum()) for _ in range(50)} == {76, 77}
    assert fits(drawn(mixture, 2000, 1) // 100, {0: 3, 1: 7})


def test_each_buffer_keeps_its_own_window_and_weights():
    options = {"eta": 0.26 ** (1 / 500), "cmin": 1, "eta_schedule": "constant", "capacity": 20}
    recent = counting(EREBuffer, 20, 100, alpha=1.0, beta=1.0, **options)
    recent.update_priorities(range(20), np.arange(1, 21))
    mixture = Mixture([counting(), recent], [1, 1], seed=0)
    batches = list(mixture.generate_batches(2, 40, num_epochs=150))
    assert [batch.ck for batch in batches] == [10 + 20, 10 + 5] * 150
    chances = dict.fromkeys(range(10), 9) | {t: t - 99 for t in range(115, 120)}
    assert fits(Batch.cat(batches[1::2]).obs.long(), chances)
    uniform, weighted = batches[0][batches[0].obs < 100], batches[0][batches[0].obs >= 100]
    masses = weighted.obs - 99
    assert (uniform.per_weights == 1).all()
    assert torch.allclose(weighted.per_weights, masses.min() / masses)
    assert mixture.after_gradients(batches[0], {"errors": np.ones(40)}).keys() >= {"beta", "eta"}
    assert [mixture.sample(2).ck for _ in range(200)][::199] == [30, 21]


def test_an_empty_buffers_share_goes_to_the_others():
    empty = make()
    mixture = Mixture([counting(), empty, counting(start=100)], [1, 6, 3], seed=0)
    assert (mixture.sample(40).obs < 100).sum() == 10
    count_up(empty, 5, 200)
    assert (mixture.sample(40).obs >= 200).sum() == 24
    assert len(mixture) == mixture.num_items == 25
    unready = Mixture([make(), counting()], [1, 0])
    assert mixture.can_sample and not unready.can_sample
    with pytest.raises(ValueError, match="check can_sample"):
        unready.sample(1)


@pytest.mark.parametrize("sequences", [None, Sequences(4, 2, 1)])
def test_each_item_is_what_its_buffer_holds_and_its_error_goes_there(sequences, placement):
    buffers = of_worlds(sequences, **placement)
    mixture = Mixture(buffers, [1, 2, 3], seed=0)
    batch = mixture.sample(50)
    mixture.sample(50)  # which must not write to the same memory
    ids, owners = batch.idxs // 3, batch.idxs % 3
    for index, buffer in enumerate(buffers):
        assert_same_items(batch[owners == index], buffer.get(ids[owners == index]))
    errors = (1.0 + batch.idxs).expand((4, 50) if sequences else 50)
    mixture.after_gradients(batch, {"errors": errors})
    own = owners == 1
    assert torch.allclose(buffers[1].priorities(ids[own]), 1.0 + batch.idxs[own].double())


@pytest.mark.parametrize(
    ("bad_id", "bad_error", "message"),
    [(1, np.nan, "finite"), (1, 1e300, "overflow"), (99, 1, "ids so far"), (-1, 1, "never gave")],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_bad_report_changes_nothing_in_any_buffer(bad_id, bad_error, message, culprit):
    buffers = [counting(PERBuffer), counting(PERBuffer)]
    mixture = Mixture([Mixture([buffer], [1]) for buffer in buffers], [1, 1])
    with pytest.raises(ValueError, match=message):
        mixture.update_priorities([0, 1, 2 * bad_id + culprit], [5, 5, bad_error])
    with pytest.raises(ValueError, match="errors has shape"):
        mixture.update_priorities([0, 1], [5, 5, 5])
    with pytest.raises(ValueError, match="needs info"):
        mixture.after_gradients(mixture.sample(2))
    assert all((buffer.priorities(range(10)) == 1).all() for buffer in buffers)


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_a_view_reaches_each_buffer_and_its_step_ids_lead_back(is_contiguous):
    fields = {"latent": ("float32", (2,), 0.0)}
    buffers = [counting(fields=fields), counting(start=100, num_proc=2, fields=fields)]
    mixture = Mixture(buffers, [1, 1], seed=0)
    assert mixture.sample(50, Transitions(3)).n_step.max() == 3
    (batch,) = mixture.generate_batches(1, 400, view=PairsView(is_contiguous))
    assert torch.equal(batch.step_ids[0], batch.idxs) and batch.ck == 30
    assert torch.equal(batch.step_ids[1] == -1, batch.obs[0] % 100 == 9)
    assert fits(batch.obs[0, :100].long() // 100, {0: 1, 1: 1})
    with pytest.raises(ValueError, match="ids so far"):
        mixture.set_values("latent", [0, 999], np.ones((2, 2)))
    assert not buffers[0].take()["extras"]["latent"].any()
    mixture.set_values("latent", batch.step_ids, batch.obs[..., None].expand(-1, -1, 2))
    for columns in (buffer.take() for buffer in buffers):
        assert torch.equal(columns["extras"]["latent"][..., 1], columns["obs"])


def test_unlike_buffers_are_refused_by_name():
    with pytest.raises(ValueError, match=r"transitions.*sequences of 3"):
        Mixture([make(), make(sequences=Sequences(3))], [1, 1])
    for fields, message in [
        ({"obs": "float16"}, r"obs: float32\[B\].*obs: float16\[B\]"),
        ({"bonus": ("int8", (2,), 0)}, r"extras.bonus: int8\[B, 2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            Mixture([counting(), counting(fields=fields)], [1, 1]).sample(1)
    with pytest.raises(ValueError, match=r"Batch.*Pairs"):
        Mixture([counting(), counting(view=PairsView())], [1, 1]).sample(4)


@pytest.mark.parametrize(
    ("buffers", "shares", "message"),
    [
        ([], [], "buffers must be"),
        (make(), [1], "buffers must be"),
        ([make(RolloutBuffer)], [1], "buffers must be"),
        ([make()], [1, 1], "each of the 1 buffers"),
        ([make()], 1, "each of the 1 buffers"),
        ([make()], [0], "not all 0"),
        ([make()], [-1], "a share must be"),
        ([make()], [np.nan], "a share must be"),
    ],
)
def test_bad_arguments_are_named(buffers, shares, message):
    with pytest.raises(ValueError, match=message):
        Mixture(buffers, shares)


def test_a_seeded_mixture_repeats_and_a_copy_goes_on_the_same():
    first, second = (Mixture(of_worlds(), [1, 2, 3], seed=4) for _ in range(2))
    assert_same(first.sample(20), second.sample(20))
    copies = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = first.sample(20)
    for one in copies:
        assert_same(one.sample(20), expected)


def test_a_sharded_buffer_can_be_a_part():
    pytest.importorskip("ray")
    from storages.distributed import ShardedBuffer, connect

    options = {"num_proc": 1, "autoreset": "disabled", "gamma": 0.99, "alpha": 1.0, "seed": 0}
    factory = PERBuffer.create_factory(100, **options)
    with connect(), ShardedBuffer(factory, writers=1, patience=300) as sharded:
        mixture = Mixture([counting(), sharded], [1, 2], seed=0)
        assert mixture.sample(9).obs.max() < 100
        with sharded.writer(0) as writer:
            for t in range(100, 110):
                writer.add([float(t)], [0], [t + 1.0], [1.0], [False], [False])
        batch = mixture.sample(500)
        mixture.after_gradients(batch, {"errors": batch.obs - 99})
        sharded.sync()
        chances = dict.fromkeys(range(10), 1 / 10) | {t + 99: 2 * t / 55 for t in range(1, 11)}
        assert fits(drawn(mixture), chances)
        pairs = mixture.sample(50, PairsView(is_contiguous=False))
        assert torch.equal(pairs.step_ids[0], pairs.idxs)
        assert torch.equal(pairs.step_ids[1] == -1, pairs.obs[0] % 100 == 9)
        assert torch.equal(pairs.obs[1], pairs.obs[0] + 1)
        with pytest.raises(ValueError, match="ShardedBuffer cannot rewrite"):
            mixture.set_values("latent", batch.idxs, batch.obs)


@pytest.mark.parametrize("sequences", [None, Sequences(4, 2, 1)])
def test_batches_are_sliced_and_joined_along_the_batch_axis(sequences):
    buffer = of_worlds(sequences)[1]
    batch = buffer.get(ids := buffer.item_ids()[:7])
    assert len(batch) == 7
    for index in slice(2, 5), slice(0), [5, 0, 0], np.array([-1]), ids % 2 == 0, []:
        assert_same(batch[index], buffer.get(ids[index]) if len(ids[index]) else batch[:0])
    joined = Batch.cat([batch[:3], batch[3:]])
    assert_same(joined, batch)
    assert (batch[:3].ck, joined.ck) == (batch.ck, 2 * batch.ck)
    with pytest.raises(TypeError, match="slice"):
        batch[0]
    with pytest.raises(ValueError, match="unlike"):
        Batch.cat([batch, dataclasses.replace(batch, reward=batch.reward.double())])
    if sequences:
        with pytest.raises(ValueError, match="axis 1 must be 7"):
            batch.flat()[:2]


def test_a_rollout_batch_is_sliced_and_joined():
    buffer = make(RolloutBuffer, 4)
    for t in range(4):
        step(buffer, t, t + 1, value=[0.0], log_prob=[0.0])
    buffer.compute_returns_and_advantage([0.0])
    (batch,) = buffer.generate_batches(4)
    assert_same(batch.cat([batch[:1], batch[1:]]), batch)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_batch_moves_to_a_device_without_its_ids(device):
    batch = of_worlds(Sequences(3))[0].sample(4).to(device)
    assert batch.obs["pixels"].device.type == batch.state[0].device.type == device
    assert batch.idxs.is_cpu and len(batch[[0, 2]]) == 2


def test_batches_stay_right_when_the_view_the_size_or_a_parts_device_changes():
    parts = [count_up(make(), 20), count_up(make(), 20, start=100)]
    mixture = Mixture(parts, [1, 1], seed=0)
    for size, view in [(8, None), (8, None), (8, Window(2)), (8, Window(3)), (6, Window(3))]:
        batch = mixture.sample(size, view)
        expected = batch.idxs // 2 + 100 * (batch.idxs % 2)
        assert (batch.obs[0] if view else batch.obs).tolist() == expected.tolist()
    for part in parts:
        part.device = "meta"
    assert mixture.sample(6, Window(3)).obs.is_meta
