"""The written-out gradients, against autograd on the textbook losses."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch import distributions
from torch.nn import functional

from algos import DQN, SAC
from algos.adam import Adam
from algos.envs import make_envs
from algos.lessons import Lesson, SequenceLesson
from algos.mlp import MLP
from algos.training import make_algorithm
from tests.test_algorithms import collected

SHAPES = [{}, {"hidden": ()}, {"hidden": (1, 8, 8)}, {"recurrent": True, "memory_size": 8}]


def prepared(kind, env_id, options):
    """An algorithm whose targets differ from it, its twin for autograd, and a weighted batch."""
    algorithm, buffer, _ = collected(kind, env_id, **options)
    for parameter in algorithm.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    twin = make_algorithm(algorithm.settings, make_envs(env_id, 1)).requires_grad_()
    twin.load_state_dict(algorithm.state_dict())
    batch = dataclasses.replace(buffer.sample(24), per_weights=torch.rand(24))
    return algorithm, twin, batch


def mean(batch, losses, weighted):
    mask = getattr(batch, "mask", torch.ones(24, dtype=torch.bool))
    return (losses.view(mask.shape) * (batch.per_weights if weighted else 1))[mask].mean()


def lesson_of(batch):
    return SequenceLesson(batch, 4) if hasattr(batch, "mask") else Lesson(batch)


def gradients_of_update(algorithm, batch):
    """The update's report, and what it gives each optimizer, which then takes no step."""
    given = []
    for optimizer in algorithm.optimizers:
        optimizer.step = given.append
    torch.manual_seed(1)
    report = algorithm.update(batch)
    assert all(gradient.is_contiguous() for gradients in given for gradient in gradients)
    return report, given


def assert_gradients(found, loss, *parameters):
    wanted = torch.autograd.grad(loss, [p for group in parameters for p in group])
    torch.testing.assert_close(found, list(wanted), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("options", SHAPES, ids=str)
def test_dqn_descends_the_weighted_huber_loss_of_double_q_learning(options):
    dqn, twin, batch = prepared(DQN, "CartPole-v1", options)
    batch.discount *= 3 * torch.randn_like(batch.discount)  # so both parts of the loss occur
    lesson, actor = lesson_of(batch), twin.actor
    features, next_features = lesson.features(actor.torso)
    rows, choice = torch.arange(len(features)), actor.head(next_features).argmax(1)
    next_value = twin.target.head(lesson.next_features(twin.target.torso))[rows, choice]
    wanted = (lesson.returns + lesson.discount * next_value).detach()
    value = actor.head(features)[rows, lesson.action]
    loss = mean(batch, functional.huber_loss(value, wanted, reduction="none"), weighted=True)

    report, (gradients,) = gradients_of_update(dqn, batch)
    torch.testing.assert_close(report["errors"].flatten(), value - wanted)
    torch.testing.assert_close(report["loss"], loss)
    assert_gradients(gradients, loss, actor.head.parameters(), actor.torso.parameters())


def squashed(head, features):
    center, log_std = head(features).chunk(2, 1)
    gaussian = distributions.Normal(center, log_std.clamp(-20, 2).exp())
    tanh = distributions.TanhTransform(cache_size=1)
    policy = distributions.TransformedDistribution(gaussian, tanh)
    action = policy.rsample()
    return action, policy.log_prob(action).sum(1)


def values(critics, features, action):
    return critics(torch.cat([features, action], 1).expand(2, -1, -1))[..., 0]


@pytest.mark.parametrize("options", SHAPES, ids=str)
@pytest.mark.parametrize("log_std", [0, 2], ids=["free", "partly clamped"])
def test_sac_descends_its_three_losses(options, log_std):
    sac, twin, batch = prepared(SAC, "Pendulum-v1", options | {"temperature": 0.3})
    for algorithm in sac, twin:
        [*algorithm.actor.head.parameters()][-1].data[0, 1] = log_std
    lesson, actor, temperature = lesson_of(batch), twin.actor, twin.log_temperature.exp().detach()
    torch.manual_seed(1)
    features, next_features = lesson.features(actor.torso)
    action, log_density = squashed(actor.head, next_features)
    next_values = values(twin.target_critics, lesson.next_features(twin.target_torso), action)
    soft_value = next_values.min(0).values - temperature * log_density
    wanted = (lesson.returns + lesson.discount * soft_value).detach()
    errors = values(twin.critics, features, lesson.action / 2) - wanted
    critic_loss = mean(batch, errors.square().mean(0), weighted=True)

    action, log_density = squashed(actor.head, features.detach())
    value = values(twin.critics, features.detach(), action).min(0).values
    losses = temperature * log_density - value - twin.log_temperature * (log_density.detach() - 1)
    actor_loss = mean(batch, losses, weighted=False)

    report, (for_critics, for_actor) = gradients_of_update(sac, batch)
    torch.testing.assert_close(report["errors"].flatten(), errors.abs().mean(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(report["loss"], critic_loss)
    assert_gradients(for_critics, critic_loss, twin.critics.parameters(), actor.torso.parameters())
    assert_gradients(for_actor, actor_loss, actor.head.parameters(), [twin.log_temperature])


@pytest.mark.parametrize("sizes", [(3, 5, 4, 1), (1, 1, 2), (4, 3)], ids=str)
def test_members_are_separate_plain_networks(sizes):
    mlp, inputs = MLP(sizes, members=2), torch.randn(2, 7, sizes[0])
    *hidden, last = zip(*[mlp.parameters()] * 2)
    for member, x in enumerate(inputs):
        for weight, bias in hidden:
            x = torch.relu(x @ weight[member] + bias[member])
        torch.testing.assert_close(mlp(inputs)[member], x @ last[0][member] + last[1][member])


def test_adam_takes_the_steps_of_torchs():
    ours = [torch.randn(5, 3), torch.randn(())]
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours, 0.01), torch.optim.Adam(theirs, 0.01)
    for _ in range(20):
        for parameter in theirs:
            parameter.grad = torch.randn_like(parameter)
        adam.step([parameter.grad for parameter in theirs])
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("kind", "env_id"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
@pytest.mark.parametrize("recurrent", [False, True])
def test_compiling_captures_whole_graphs_and_changes_nothing(kind, env_id, recurrent, monkeypatch):
    """A read of a tensor's value, which would wait for a GPU, would break the graph."""
    whole = functools.partial(torch.compile, fullgraph=True, backend="eager")
    monkeypatch.setattr(torch, "compile", whole)
    torch.compiler.reset()
    states = []
    for compiled in False, True:
        algorithm, buffer, _ = collected(kind, env_id, recurrent=recurrent, compile=compiled)
        for batch in buffer.generate_batches(2, 8):
            algorithm.update(batch)
        states.append(list(algorithm.parameters()))
    torch.testing.assert_close(*states)
