"""An episode may have more steps than 16 bits can count."""

import copy

import numpy as np
import pytest
import torch

from storages import PERBuffer, Sequences
from tests.helpers import make

FRAMES, N_STEP = 3, 3
STOPS = [*range(65_530, 65_546), 65_580, 65_620, 131_070, 131_075, 131_090]


def stacks(t):
    """The observation before step t: the last three step numbers."""
    return torch.as_tensor(t)[..., None] + torch.arange(1 - FRAMES, 1)


def go(buffer, start, stop, truncated=False):
    t = np.arange(start, stop)[:, None]
    step = stacks(t), t, stacks(t + 1), t % 7, t < 0, (t == stop - 1) & truncated
    if len(t) == 1:
        buffer.add(*(column[0] for column in step), state=t[0])
    else:
        buffer.extend(*step, state=t)


def lifetime(size, copies, **options):
    """A buffer at many ages of its one episode, and whether that has ended."""
    buffer = make(PERBuffer, size, n_step=N_STEP, gamma=1, frame_stack=FRAMES, **options)
    for start, stop in zip([0, *STOPS], STOPS):
        go(buffer, start, stop, truncated=stop == STOPS[-1])
        buffer = copy.deepcopy(buffer) if copies else buffer
        yield buffer, stop, stop == STOPS[-1]


@pytest.mark.parametrize(("size", "copies"), [(50, False), (50, True), (70_000, True)])
def test_transitions_are_right_at_any_age(size, copies):
    for buffer, end, _ in lifetime(size, copies):
        t = torch.arange(max(0, end - size), end)
        batch, taken = buffer.get(t), (end - t).clamp(max=N_STEP)
        assert torch.equal(buffer.item_ids(), t) and torch.equal(batch.n_step, taken)
        assert torch.equal(batch.obs, stacks(t)) and torch.equal(batch.next_obs, stacks(t + taken))
        rewards = sum((t + k) % 7 * (k < taken) for k in range(N_STEP))
        assert torch.equal(batch.reward, rewards.float())
        assert not buffer.previous(40)["first"].any()


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("sequences", [Sequences(4, 2), Sequences(9, 3, 2), Sequences(2, 5, 1)])
def test_sequences_are_right_at_any_age(sequences, copies):
    burn_in, length = sequences.burn_in, sequences.length
    for buffer, end, has_ended in lifetime(50, copies, sequences=sequences):
        starts = torch.arange(end - 50 + burn_in, end if has_ended else end - length - N_STEP + 1)
        starts = starts[starts % sequences.stride == 0]
        assert torch.equal(buffer.item_ids(), starts)
        assert set(buffer.sample(200).idxs.tolist()) == set(starts.tolist())

        batch, t = buffer.get(starts), starts + torch.arange(-burn_in, length + N_STEP)[:, None]
        assert torch.equal(batch.valid, t <= end)
        assert torch.equal(batch.obs, stacks(t) * (t <= end)[..., None])
        assert torch.equal(batch.action, t * (t < end))
        assert torch.equal(batch.mask, t[burn_in : burn_in + length] < end)
        assert torch.equal(batch.state, starts - burn_in)
