"""Warm-up, stalls and the choice to compile."""

import math
from pathlib import Path

import pytest

import cnf
from cnf.config.loading import load_config
from cnf.config.root import resolve
from cnf.experiment import train as training
from cnf.experiment.job import prepare
from cnf.flow.backends.cpu_kernel import library
from cnf.objectives.distributed import SINGLE_PROCESS
from cnf.training.schedule import Budget, Schedule
from cnf.training.trainer import Descent
from cnf.training.validation import Validation, Validator

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def rates(monkeypatch):
    seen, step = [], Descent.step

    def noting(descent, rate, spent):
        seen.append(rate)
        return step(descent, rate, spent)

    monkeypatch.setattr(Descent, "step", noting)
    return seen


def test_a_stall_anneals_from_the_best_weights_and_stops(quick, monkeypatch, rates):
    def best_at_step_twenty(validator, gap):
        return Validation(abs(len(rates) - 20.0), 0.1, 0.0)

    def restoring(validator, original=Validator.restore_best):
        restored.append(len(rates))
        original(validator)

    restored = []
    monkeypatch.setattr(Validator, "evaluate", best_at_step_twenty)
    monkeypatch.setattr(Validator, "restore_best", restoring)
    limits = {"steps": 1000, "patience": 3, "validate_every": 10, "hold": 0, "compile": False}
    metrics = cnf.train(quick(train=limits), "out").metrics
    assert (metrics["steps"], metrics["best_step"], metrics["stalled"]) == (70, 20, True)
    assert restored == [50, 70]
    assert rates[50:] == pytest.approx([0.03 * (1 - k / 20) for k in range(20)], rel=0.02)
    rates.clear()
    on = quick(train=limits | {"steps": 80, "patience": None})
    metrics = cnf.train(on, "out", resume=True).metrics
    assert (metrics["steps"], metrics["stalled"]) == (80, False)


def test_the_rate_holds_its_peak_and_then_falls(quick, rates):
    cnf.train(quick(train={"steps": 10, "hold": 0.6}))
    assert rates[1:7] == [0.03] * 6
    assert rates[8] == pytest.approx(0.015)


def test_a_warm_up_is_not_judged_and_ends_with_enough_solver_steps(quick, monkeypatch, rates):
    def gap(validator, converged):
        return 0.25 / validator._trained.solver.steps

    monkeypatch.setattr(Validator, "solver_gap", gap)
    monkeypatch.setattr(Schedule, "count_stall", lambda *_: stalls.append(len(rates)))
    stalls, train = [], {"steps": 40, "patience": 1, "validate_every": 10}
    config = quick(objective={"warm_start": 0.5}, solver={"steps": "auto"}, train=train)
    log = cnf.train(config).history
    assert log.solver_steps.tolist() == [4, 4, 4, 9, 9]
    assert log.solver_gap.isna().tolist() == [True] * 3 + [False] * 2
    assert stalls == [30]
    assert rates[19:21] == pytest.approx([0.0075, 0.003])


def test_building_a_kernel_is_not_taken_for_the_cost_of_a_validation(quick, monkeypatch):
    def evaluate(validator, gap):
        clock[0] += 0.1 if clock[0] else 5
        return Validation(-clock[0], 0.1, 0.0)

    def step(descent, rate, spent):
        clock[0] += 0.01
        return 0.0

    clock = [0.0]
    monkeypatch.setattr(training, "Budget", lambda *limits: Budget(*limits, lambda: clock[0]))
    monkeypatch.setattr(Validator, "evaluate", evaluate)
    monkeypatch.setattr(Descent, "step", step)
    run = cnf.train(quick(train={"steps": None, "seconds": 10, "compile": True}))
    assert 9.8 < run.metrics["seconds"] <= 10


def test_a_longer_budget_neither_repeats_a_warm_up_nor_turns_back_progress():
    schedule = Schedule(warming_up=True)
    schedule.end_warm_up(50, 0.5)
    schedule.advance(99, 0.99)
    schedule.advance(100, 0.1)
    assert schedule.progress == 0.99
    assert schedule.rate_factor(550, 0.55) == pytest.approx(0.5)


def test_a_validation_that_fails_is_a_stall():
    schedule = Schedule(warming_up=False)
    for loss in (2.0, math.nan, 1.9999, math.inf):
        schedule.count_stall(loss, 1.0)
    assert schedule.stalls == 3


@pytest.mark.parametrize(
    ("changes", "kernel", "pays"),
    [
        ({"train": {"steps": 200}}, True, True),
        ({"train": {"steps": None, "seconds": 10}}, True, True),
        ({"train": {"steps": 20}}, True, False),
        ({"train": {"steps": 200}}, False, False),
        ({"train": {"steps": 200}, "trace": "hutchinson"}, True, True),
        ({"train": {"steps": 200}, "objective": {"kinetic": 0.1}}, True, True),
        ({"train": {"steps": 200}, "solver": {"method": "torchdiffeq:rk4"}}, True, False),
        ({"train": {"steps": 2000}}, False, True),
        ({"train": {"steps": 2000, "seconds": 10}}, False, False),
    ],
)
def test_auto_compiles_sooner_where_the_fused_kernel_serves(
    quick, monkeypatch, changes, kernel, pays
):
    monkeypatch.setattr(library, "usable", lambda device, dtype: kernel)
    config = load_config(quick(**changes, device="cpu"))
    job = prepare(config, Budget(None, None), SINGLE_PROCESS, Path(), None)
    assert job.task.config.train.compile is pays


def test_a_tasks_defaults_yield_to_the_user(quick):
    untouched, timed = (
        resolve(load_config(quick() | {"train": t}), {"train": {"steps": 77, "patience": 4}}).train
        for t in ({}, {"seconds": 5})
    )
    assert (untouched.steps, timed.steps, timed.seconds, timed.patience) == (77, None, 5, 4)
