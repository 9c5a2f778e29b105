from types import SimpleNamespace

import pytest

from cnf.training.schedule import Budget, learning_rate_factor


@pytest.fixture
def clock():
    return SimpleNamespace(now=100.0)


def test_compiling_and_the_last_validation_count_against_the_seconds(clock):
    budget = Budget(None, 60, lambda: clock.now)
    budget.reserve = 2
    clock.now += 18
    assert budget.spent(1) == 0
    clock.now += 20
    assert budget.spent(500) == 0.5
    clock.now += 20
    assert budget.spent(1000) == 1


def test_whichever_limit_is_nearer_decides(clock):
    budget = Budget(100, 10, lambda: clock.now)
    assert budget.spent(1) == 0.01
    clock.now += 5
    assert (budget.spent(10), budget.spent(80), budget.spent(100)) == (0.5, 0.8, 1)


def test_the_learning_rate_rises_briefly_then_falls_to_zero():
    start, peak, middle, end = map(learning_rate_factor, (0, 0.02, 0.5, 1))
    assert 0 < start < middle < peak <= 1
    assert end == 0
