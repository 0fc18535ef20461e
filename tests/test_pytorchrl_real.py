"""The adapter under PyTorchRL's own algorithms. `make test-pytorchrl` gives it an environment."""

import numpy as np
import pytest
import torch

prl = pytest.importorskip("pytorchrl")

import gym  # noqa: E402
from pytorchrl.agent.actors import OffPolicyActor  # noqa: E402
from pytorchrl.agent.actors.memory_networks import GruNet  # noqa: E402
from pytorchrl.agent.algorithms import DDPG, DDQN, SAC, TD3  # noqa: E402

from storages.adapters import pytorchrl as adapter  # noqa: E402

# Release 3.2.15 leaves DDQN abstract. Its update code is used as it is.
DDQN.__abstractmethods__ = frozenset()
DDQN.gamma, DDQN.update_every = SAC.gamma, SAC.update_every

FACTORIES = {
    "uniform": adapter.ReplayBuffer.create_factory(500),
    "n-step": adapter.NStepReplayBuffer.create_factory(500, n_step=3),
    "per": adapter.PERBuffer.create_factory(500, 2, alpha=0.6, beta=0.4, default_error=1),
    "ere": adapter.EREBuffer.create_factory(500, alpha=0.6, default_error=1, eta=0.996, cmin=20),
}


@pytest.mark.parametrize("storage_name", FACTORIES)
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("kind", "recurrent"), [(SAC, False), (SAC, True), (DDQN, False)])
def test_their_updates_fit_the_rewards_through_our_storage(kind, recurrent, shared, storage_name):
    """Episodes have three steps and pay 1 in the last, so each value is known."""
    torch.manual_seed(0)
    np.random.seed(0)
    actions = gym.spaces.Box(-1, 1, (1,)) if kind is SAC else gym.spaces.Discrete(2)
    actions.seed(0)
    actor = OffPolicyActor(
        "cpu", gym.spaces.Box(0, 1, (3,)), actions, prl.SAC if kind is SAC else prl.DDQN,
        recurrent_net=GruNet if recurrent else None, num_critics=2 if kind is SAC else 1,
    )  # fmt: skip
    rates = {"lr_q": 0.03, "initial_alpha": 1e-4} if kind is SAC else {"lr": 0.03}
    algorithm = kind(
        torch.device("cpu"), None, actor, gamma=0.5, polyak=0.8, update_every=4, **rates
    )
    collector = FACTORIES[storage_name]("cpu", actor, algorithm, None)
    learner = collector if shared else FACTORIES[storage_name]("cpu", actor, algorithm, None)

    obs, rhs, done = actor.actor_initial_states(torch.eye(3)[:1])
    losses = []
    for _ in range(25):
        for _ in range(6):
            action = torch.tensor(actions.sample()).float().view(1, 1)
            next_rhs = algorithm.acting_step(obs, rhs, done)[2] if recurrent else rhs
            next_obs, ended = obs.roll(1, 1), obs[:, 2:]
            row = prl.DataTransition(obs, rhs, done, action, ended, next_obs, next_rhs, ended, [{}])
            collector.insert_transition(row._asdict())
            obs, rhs, done = next_obs, next_rhs, ended
        data = collector.get_all_buffer_data()
        collector.reset()
        learner.insert_data_slice(data)
        learner.before_gradients()
        for batch in learner.generate_batches(6, 32):
            _, info = algorithm.compute_gradients(batch, grads_to_cpu=False)
            info = learner.after_gradients(batch, {prl.ALGORITHM: info})[prl.ALGORITHM]
            algorithm.apply_gradients()
            losses.append(info.get("loss_q1", info.get("loss_q")))

    buffer = learner.buffer
    assert len(buffer) == 150 and sum(losses[-10:]) < sum(losses[:10]) / 3
    if not recurrent:
        given = (torch.zeros(3, 1),) if kind is SAC else ()
        values = actor.get_q_scores(torch.eye(3), rhs, torch.zeros(3, 1), *given)["q1"][:, 0]
        assert values.tolist() == pytest.approx([0.25, 0.5, 1], abs=0.12)
    if storage_name in ("per", "ere"):
        assert buffer.priorities(buffer.item_ids()).median() < 0.5


@pytest.mark.parametrize("storage_name", ["per", "ere"])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("kind", [TD3, DDPG])
def test_algorithms_that_report_no_errors_run_on_flat_priorities(kind, recurrent, storage_name):
    torch.manual_seed(0)
    actor = OffPolicyActor(
        "cpu", gym.spaces.Box(0, 1, (3,)), gym.spaces.Box(-1, 1, (1,)), getattr(prl, kind.__name__),
        recurrent_net=GruNet if recurrent else None, num_critics=2 if kind is TD3 else 1,
        noise="NoNoise",
    )  # fmt: skip
    algorithm = kind(torch.device("cpu"), None, actor, gamma=0.5, update_every=4, lr_q=0.03)
    storage = FACTORIES[storage_name]("cpu", actor, algorithm, None)
    obs, rhs, done = actor.actor_initial_states(torch.eye(3)[:1])
    for _ in range(30):
        next_obs, ended = obs.roll(1, 1), obs[:, 2:]
        row = prl.DataTransition(obs, rhs, done, done * 0, ended, next_obs, rhs, ended, [{}])
        storage.insert_transition(row._asdict())
        obs, done = next_obs, ended

    losses = []
    for batch in storage.generate_batches(40, 32):
        _, info = algorithm.compute_gradients(batch, grads_to_cpu=False)
        info = storage.after_gradients(batch, {prl.ALGORITHM: info})[prl.ALGORITHM]
        algorithm.apply_gradients()
        losses.append(info.get("loss_q1", info.get("loss_q")))
    assert losses[-1] < losses[0] / 3
    assert len(storage.buffer.priorities(storage.buffer.item_ids()).unique()) == 1
