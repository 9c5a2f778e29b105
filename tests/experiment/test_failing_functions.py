"""Runs whose functions write to their arguments, raise or turn NaN."""

import math
import random
from pathlib import Path

import pytest
import torch

import cnf
from cnf.cli import main
from cnf.experiment import train

pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore::cnf.errors.Notice", "ignore:Jets"),
]
SOUND = {
    "target": lambda x: -(x - 1).square().sum(-1) / 2,
    "potential": lambda x: x.square().sum(-1) / 2,
    "drift": lambda t, x: 1 - x,
    "diffusion": lambda t, x: 1 + 0.1 * x.sin(),
    "log_prob": torch.distributions.Normal(0.0, 1.0).log_prob,
    "rsample": torch.distributions.Normal(0.0, 1.0).rsample,
}
MARCHING = {"kind": "fokker_planck", "method": "gauss_newton"}
DESCENDING = {"kind": "fokker_planck", "method": "descent", "time_points": 1}
CASES = [
    ("target", {"kind": "reverse_kl", "annealing": 0}),
    ("potential", {"kind": "ground_state"}),
    ("log_prob", {"kind": "ground_state"}),
    ("rsample", {"kind": "reverse_kl"}),
    ("drift", DESCENDING),
    ("drift", DESCENDING | {"stationary": True}),
    ("diffusion", DESCENDING),
    ("drift", MARCHING),
    ("diffusion", MARCHING),
    ("drift", MARCHING | {"stationary": True}),
]
NEEDS = {"reverse_kl": ["target"], "ground_state": ["potential"]}


def config(objective, steps=12, **functions):
    functions, base = SOUND | functions, torch.distributions.Normal(0.0, 1.0)
    base.log_prob, base.rsample = functions["log_prob"], functions["rsample"]
    needs = NEEDS.get(objective["kind"], ["drift", "diffusion"])
    settings = {
        "model": {"dim": 1, "hidden": [4], "base": base},
        "objective": objective | {key: functions[key] for key in needs},
        "train": {"steps": steps, "batch_size": 64, "evaluation_samples": 64, "compile": False},
    }
    if objective.get("method") != "gauss_newton":
        settings["solver"] = {"method": "midpoint", "steps": 2}
        settings["train"] |= {"validate_every": 4, "learning_rate": 0.05}
    return settings


@pytest.mark.parametrize("fault", ["raises", "NaN"])
@pytest.mark.parametrize(("role", "objective"), CASES, ids=str)
def test_a_function_that_fails_at_any_step_is_named_and_the_best_weights_kept(
    role, objective, fault, monkeypatch
):
    step, jobs = random.Random(f"{role} {objective} {fault}").randrange(1, 12), []
    prepare = train.prepare

    def prepared(*arguments):
        jobs.append(prepare(*arguments))
        return jobs[0]

    def failing(*arguments):
        broken = jobs and jobs[0].trainer.step >= step
        if broken and fault == "raises":
            raise KeyError("no such table")
        return SOUND[role](*arguments) * (math.nan if broken else 1)

    monkeypatch.setattr(train, "prepare", prepared)
    key = "model.base" if role in ("log_prob", "rsample") else f"objective.{role}"
    with pytest.raises(cnf.TrainingError, match=key) as failure:
        cnf.train(config(objective, **{role: failing}), "run")
    message = str(failure.value)
    assert "learning_rate" not in message
    assert role == "rsample" or "x = [" in message
    assert ("test_failing_functions.py, line" in message) == (fault == "raises")
    assert isinstance(failure.value.__cause__, KeyError) == (fault == "raises")
    if jobs[0].trainer.best_step:
        sound = jobs[0].result().own_base and torch.distributions.Normal(0.0, 1.0)
        run = cnf.Run.open("run", base=sound)
        assert run.metrics["best_step"] == jobs[0].trainer.best_step
        assert run.log_prob(torch.zeros(1, 1)).isfinite().all()
    else:
        assert not Path("run").exists()


@pytest.mark.parametrize("spoil", [lambda result: None, lambda result: result[:5]])
@pytest.mark.parametrize(("role", "objective"), [CASES[index] for index in (0, 1, 4, 6)], ids=str)
def test_a_function_that_changes_its_shape_late_loses_no_weights(role, objective, spoil):
    def failing(*arguments):
        result = SOUND[role](*arguments)
        return spoil(result) if Path("run/log.csv").exists() and next(calls) > 12 else result

    calls = iter(range(1000))
    with pytest.raises(cnf.TrainingError, match=f"so far are in run.*because the {role} "):
        cnf.train(config(objective, steps=50, **{role: failing}), "run")


@pytest.mark.parametrize("value", ["float('nan')", "float('inf')", "1 / 0"])
def test_a_potential_with_a_hole_fails_the_command_with_a_point_in_it(value, capsys):
    Path("physics.py").write_text(
        "def potential(x):\n"
        "    beyond = x[:, 0] > 3.2\n"
        f"    return (x[:, 0] ** 2 / 50).masked_fill(beyond, {value} if beyond.any() else 0)\n"
    )
    Path("atom.yaml").write_text(
        "model: {dim: 1, hidden: [4]}\ntrain: {steps: 50}\n"
        "objective: {kind: ground_state, potential: 'physics.py:potential'}"
    )
    with pytest.raises(SystemExit) as stop:
        main(["train", "atom.yaml", "--out", "run"])
    message = capsys.readouterr().err
    assert stop.value.code == 1
    assert "objective.potential" in message
    assert float(message.partition("x = [")[2].partition("]")[0]) > 3.2


def test_a_mended_function_resumes_to_the_weights_of_a_sound_one():
    objective, calls = {"kind": "ground_state"}, iter(range(100))

    def potential(x):
        return SOUND["potential"](x) * (math.nan if next(calls) > 15 else 1)

    with pytest.raises(cnf.TrainingError, match="best weights so far are in run"):
        cnf.train(config(objective, potential=potential), "run")
    resumed = cnf.train(config(objective), "run", resume=True)
    assert resumed.metrics["status"] == "finished"
    whole = cnf.train(config(objective), "whole")
    torch.testing.assert_close(resumed.flow.state_dict(), whole.flow.state_dict(), rtol=0, atol=0)


def test_a_target_that_writes_to_its_argument_trains_its_own_density():
    def target(x):
        x -= 1
        return -(x**2).sum(-1) / 2

    run = cnf.train(config({"kind": "reverse_kl"}, steps=60, target=target) | {"solver": {}})
    assert run.flow.sample(4000).mean() == pytest.approx(1, abs=0.08)


def test_a_target_may_vanish_where_samples_are_rare_and_is_named_where_they_are_not():
    def truncated(wall):
        def target(x):
            return (-x.square().sum(1) / 2).masked_fill(x[:, 0] > wall, -math.inf)

        settings = config({"kind": "reverse_kl"}, steps=100, target=target)
        settings["train"] |= {"evaluation_samples": 16384, "learning_rate": 1e-4}
        return cnf.train(settings).metrics

    metrics = truncated(3.4)
    assert metrics["skipped_steps"] > 0
    mass = math.sqrt(math.pi / 2) * (1 + math.erf(3.4 / math.sqrt(2)))
    assert metrics["solution"]["log_z"] == pytest.approx(math.log(mass), abs=5e-4)
    with pytest.raises((cnf.InputError, cnf.TrainingError), match=r"objective.target .* x = \[2"):
        truncated(2.0)


@pytest.mark.parametrize(
    ("objective", "functions"),
    [
        ({"kind": "reverse_kl"}, {"target": lambda x: -x.square().sum(1) / x.square().mean()}),
        (DESCENDING, {"drift": lambda t, x: x.mean(0) - x}),
        (DESCENDING, {"drift": lambda t, x: t.flatten()[0] - x}),
    ],
)
def test_a_function_that_mixes_points_is_named(objective, functions):
    with pytest.warns(cnf.Notice, match="mixes the points"):
        cnf.train(config(objective, steps=1, **functions))


def test_a_drift_in_numpy_trains_but_its_error_is_not_claimed():
    def drift(t, x):
        return torch.from_numpy(-(x.detach().numpy() ** 3))

    solution = cnf.train(config(DESCENDING, steps=2, drift=drift)).metrics["solution"]
    assert not solution["converged"]
    assert "The drift changes with its input" in solution["advice"]
