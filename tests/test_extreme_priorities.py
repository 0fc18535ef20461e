"""No priorities leave a buffer without mass, or with an infinite one."""

import contextlib
import copy
import itertools

import numpy as np
import pytest

from storages import PERBuffer
from tests.children import in_child
from tests.helpers import count_up, make


def assert_drawable(buffer):
    batch, ids = buffer.sample(32), buffer.item_ids()
    assert len(ids) == len(buffer) and np.isin(batch.idxs, ids).all()
    assert batch.per_weights.isfinite().all() and batch.per_weights.max() == 1
    priorities = buffer.priorities(ids)
    assert priorities.isfinite().all() and (priorities > 0).all()


def go_on(buffer):
    """Draw, replace every item by a new one, and draw from a copy too."""
    assert_drawable(buffer)
    count_up(buffer, 5, start=buffer.num_added)
    assert_drawable(buffer)
    assert_drawable(copy.deepcopy(buffer))


@pytest.fixture(autouse=True)
def compiled_before_the_fork():
    buffer = count_up(make(PERBuffer, 4), 2)
    buffer.update_priorities([0], [1])
    go_on(buffer)


def test_new_items_can_be_drawn_after_very_many_errors_of_zero():
    def run():  # without a floor, the running maximum's mass would reach 0 after 7,500 updates
        buffer = count_up(make(PERBuffer, 4, alpha=100, epsilon=2e-3), 4)
        live, dead, zeros = np.array([5]), np.array([0]), np.zeros(1)
        count_up(buffer, 4, start=4)
        for _ in range(10_000):
            buffer.update_priorities(live, zeros)
            buffer.update_priorities(dead, zeros)
        go_on(buffer)

    in_child(run)


@pytest.mark.parametrize("alpha", [5e-324, 1e-300, 1e-17, 1e-9, 0.6, 1, 45, 1e9, 1e308])
def test_extreme_settings_and_errors_are_refused_or_leave_items_drawable(alpha):
    def run(epsilon, default_error, error, later_alpha):
        try:
            options = {"epsilon": epsilon, "default_error": default_error}
            buffer = make(PERBuffer, 4, alpha=alpha, beta=1, **options)
        except ValueError:
            return
        count_up(buffer, 4)
        with contextlib.suppress(ValueError):
            buffer.update_priorities(range(4), [error, error, error, 0])
        assert_drawable(buffer)
        with contextlib.suppress(ValueError):
            buffer.update_storage_parameter("alpha", later_alpha or alpha)
        go_on(buffer)

    def run_all():
        epsilons, errors = [5e-324, 1e-280, 1e-6, 1, 1e300], [0, 1e-320, 1e289, 1.7e308]
        for case in itertools.product(epsilons, [None, 0, 1.7e308], errors, [None, 2]):
            try:
                run(*case)
            except Exception as error:
                error.add_note(f"epsilon, default_error, error, later alpha: {case}")
                raise

    in_child(run_all)
