"""Batches are pytrees whose structure does not depend on the window that they came from."""

import pytest
import torch
from torch.utils import _pytree as pytree

from storages import EREBuffer, Sequences
from tests.helpers import count_up, make

either_item = pytest.mark.parametrize("sequences", [None, Sequences(2)], ids=["steps", "sequences"])


def batches_of_two_buffers(sequences=None):
    return [count_up(make(sequences=sequences), rows).sample(4) for rows in (10, 20)]


@either_item
def test_ck_is_an_int_and_no_part_of_the_structure(sequences):
    one, other = batches_of_two_buffers(sequences)
    assert type(one.ck) is type(other.ck) is int and one.ck < other.ck
    assert pytree.tree_structure(one) == pytree.tree_structure(other)


@either_item
def test_batches_of_two_buffers_can_be_joined(sequences):
    one, other = batches_of_two_buffers(sequences)
    both = pytree.tree_map(lambda *leaves: torch.cat(leaves, -1), one, other)
    assert type(both) is type(one)
    assert torch.equal(both.obs, torch.cat([one.obs, other.obs], -1))
    assert both.idxs.tolist() == one.idxs.tolist() + other.idxs.tolist()


def test_vmap_takes_a_batch_and_a_stack_of_batches():
    def target(batch):
        return batch.reward + batch.discount * batch.next_obs

    batches = batches_of_two_buffers()
    stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *batches)
    assert torch.equal(torch.vmap(target)(stacked), torch.stack([*map(target, batches)]))
    axes = pytree.tree_map(lambda _: 0, batches[0])
    for batch in batches:
        assert torch.equal(torch.vmap(target, (axes,))(batch), target(batch))
        assert torch.equal(torch.vmap(lambda item: item)(batch).obs, batch.obs)


def test_a_mapped_batch_can_report_its_errors():
    buffer = count_up(make(EREBuffer, alpha=1), 10)
    half = pytree.tree_map(lambda leaf: leaf[:2], buffer.sample(4))
    buffer.after_gradients(half, {"errors": [5, 5]})
    assert buffer.priorities(half.idxs).tolist() == pytest.approx([5, 5])


@either_item
@pytest.mark.parametrize("maps", [False, True], ids=["fields", "tree_map"])
def test_a_compiled_loss_is_compiled_once_while_the_buffer_grows(maps, sequences):
    def loss(batch):
        batch = pytree.tree_map(lambda leaf: leaf.double(), batch) if maps else batch
        return (batch.per_weights * (batch.reward - batch.obs / 2) ** 2).mean()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, buffer = [], make(sequences=sequences)
    torch.compiler.reset()
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for start in range(0, 60, 5):
        batch = count_up(buffer, 5, start).sample(4)
        assert compiled(batch) == loss(batch)
    assert len(graphs) == 1
