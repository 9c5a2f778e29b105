import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.stats
import torch

import cnf
from cnf.errors import InputError, Notice, TrainingError
from cnf.objectives.likelihood import Likelihood
from cnf.training.schedule import learning_rate_factor
from cnf.training.validation import Validation, Validator

pytestmark = pytest.mark.usefixtures("no_figures")


def weights(run):
    return torch.nn.utils.parameters_to_vector(run.flow.parameters())


def held_out(run, split):
    return safetensors.numpy.load_file(run.folder / "data.safetensors")[f"{split}_rows"]


def tamper_with_loss(monkeypatch, change):
    """Pass the loss of step 1, 2, ... through `change(step, loss)`."""
    original, steps = Likelihood.loss, iter(range(1, 10**6))
    monkeypatch.setattr(Likelihood, "loss", lambda *args: change(next(steps), original(*args)))


def test_a_trained_density_integrates_to_one_and_its_laplacian_to_zero(quick):
    run = cnf.train(
        quick(
            data={"path": None, "toy": "moons", "rows": 3000},
            model={"hidden": [16, 16]},
            solver={"method": "rk4", "steps": 3},
            objective={"kinetic": 0.02},
            train={"steps": 100, "batch_size": 128},
        )
    )
    test = run.metrics["test"]
    assert test["mean_log_prob"] > test["gaussian_mean_log_prob"] + 0.3

    x, y = torch.linspace(-3.5, 3.5, 151), torch.linspace(-2.5, 2.5, 151)
    with torch.no_grad():
        result = cnf.load(run.folder).derivatives(torch.cartesian_prod(x, y))
    cell = float((x[1] - x[0]) * (y[1] - y[0]))
    assert float(result.prob.sum()) * cell == pytest.approx(1, abs=1e-3)
    assert float(result.prob_laplacian.sum()) * cell == pytest.approx(0, abs=1e-3)
    assert float(result.prob_laplacian.abs().sum()) * cell > 10


def test_a_conditional_run_learns_from_both_kinds_of_context(quick):
    rng = np.random.default_rng(0)
    dose, site = rng.uniform(100, 200, 600), rng.choice(["north", "south"], 600)
    level = np.where(site == "north", 1, -1) * dose / 100 + rng.normal(0, 0.1, 600)
    table = pd.DataFrame({"site": site, "level": level, "dose": dose})
    run = cnf.train(
        quick(
            data={"path": table, "context": ["dose", "site"]},
            model={"hidden": [16]},
            solver={"method": "rk4"},
            train={"steps": 80},
        )
    )
    assert (run.columns, run.context_columns) == (["level"], ["dose", "site"])
    given = pd.DataFrame({"site": ["north", "north", "south"], "dose": [120, 180, 180]})
    means = run.sample(300, context=given).level.to_numpy().reshape(3, 300).mean(1)
    assert means == pytest.approx([1.2, 1.8, -1.8], abs=0.1)


def test_bounded_columns_keep_their_samples_inside_and_their_mass_at_one(quick):
    table = {"share": np.random.default_rng(0).beta(2, 5, 200) * 10 + 0.1}
    bounded = {"transform": {"bounded": {"share": [0.1, 10.1]}}}
    run = cnf.train(quick(data={"path": table}, model=bounded))
    assert run.sample(2000).share.between(0.1, 10.1, inclusive="neither").all()
    density = run.log_prob({"share": np.arange(-1, 11, 0.01) + 0.005}).exp()
    assert float(density.sum()) * 0.01 == pytest.approx(1, abs=1e-3)
    assert run.log_prob({"share": [0.1, 11]}).tolist() == [-math.inf] * 2


def test_reported_figures_are_those_of_the_saved_flow_on_rows_it_never_saw(quick, frame):
    frame = frame.assign(a=frame.a.abs() * 1000)
    transform = {"kind": "whiten", "positive": ["a"]}
    run = cnf.train(quick(data={"path": frame}, model={"transform": transform, "t1": 2}))
    test, validation = held_out(run, "test"), held_out(run, "validation")
    assert len({*test, *validation}) == 40
    assert run.evaluate()["mean_log_prob"] == pytest.approx(
        float(run.flow.log_prob(run.encode(frame.iloc[test])[0]).mean().detach()), abs=1e-4
    )
    assert run.metrics["validation"]["mean_log_prob"] == pytest.approx(
        -run.history.validation_loss.min(), abs=1e-4
    )
    seen = frame.drop(index=[*test, *validation])
    gaussian = scipy.stats.multivariate_normal(seen.mean(), seen.cov(ddof=0))
    assert run.metrics["test"]["gaussian_mean_log_prob"] == pytest.approx(
        gaussian.logpdf(frame.iloc[test]).mean()
    )


def test_a_change_of_units_changes_nothing_else(quick, frame):
    plain = cnf.train(quick())
    far = frame.assign(a=1e9 + frame.a / 100, b=frame.b * 1e-9)
    with pytest.warns(Notice, match="column 'a' faithfully"):
        run = cnf.train(quick(data={"path": far}))
    x, _ = run.encode(far)
    assert x.dtype == torch.float64
    expected, result = plain.derivatives(frame), run.flow.derivatives(x)
    assert torch.allclose(result.log_prob, expected.log_prob + math.log(1e11), atol=1e-3)
    assert torch.allclose(result.score * x.new_tensor([1e-2, 1e-9]), expected.score, atol=1e-3)


@pytest.mark.parametrize(
    "choice",
    [
        {"trace": {"kind": "hutchinson", "probes": 2, "noise": "gaussian"}},
        {"trace": "hutch++", "objective": {"jacobian_norm": 0.01}},
        {"objective": {"kinetic": 0.01}},
        {"objective": {"jacobian_norm": 0.01}},
        {"solver": {"method": "Bosh3", "steps": None, "rtol": 1e-2, "atol": 1e-2}},
        {"solver": {"method": "torchdiffeq:rk4", "steps": 2}},
        {"solver": {"method": "tsit5", "steps": None, "rtol": 1e-3, "adjoint": "backsolve"}},
        {"model": {"blocks": 2, "time": "concat", "time_degree": 2, "affine": True}},
        {"dtype": "float64"},
    ],
    ids=str,
)
def test_each_choice_takes_effect_and_learns(quick, choice):
    run = cnf.train(quick(**choice))
    losses = run.history.validation_loss
    assert losses.iloc[-1] < losses.iloc[0] - 0.3
    assert weights(run).tolist() != weights(cnf.train(quick())).tolist()
    assert run.flow.trace == "exact"
    assert run.flow.solver.steps is None


def test_a_seed_fixes_the_run_and_global_random_state_is_untouched(quick):
    state = torch.get_rng_state()
    first = cnf.train(quick(trace="hutchinson"))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(weights(cnf.train(quick(trace="hutchinson"))), weights(first))
    assert not torch.equal(weights(cnf.train(quick(trace="hutchinson", seed=1))), weights(first))


def test_a_moved_project_trains_again_from_its_resolved_config(quick, frame):
    Path("project").mkdir()
    frame.to_csv("project/table.csv", index=False)
    first = cnf.train(quick(data={"path": "project/table.csv"}), "project/runs/first")
    assert first.config["model"]["activation"] == "silu"
    assert first.config["train"]["compile"] is False
    Path("project").rename("moved")
    for config in ("moved/runs/first/config.yaml", cnf.Run.open("moved/runs/first").config):
        assert torch.equal(weights(cnf.train(config)), weights(first))


def test_without_a_test_set_evaluation_says_what_it_falls_back_on(quick):
    assert cnf.train(quick(data={"test": 0})).evaluate()["split"] == "validation"
    run = cnf.train(quick(data={"test": 0, "validation": 0}))
    assert run.metrics["training_rows"] == 200
    with pytest.raises(InputError, match="no held-out figure"):
        run.evaluate()


@pytest.mark.filterwarnings("ignore:The training solver")
def test_the_best_weights_are_kept_and_not_the_last(quick, monkeypatch):
    tamper_with_loss(monkeypatch, lambda step, loss: loss if step <= 20 else -loss)
    run = cnf.train(quick(train={"steps": 60}))
    losses = run.history.validation_loss
    assert losses.iloc[-1] > losses.min() + 0.1
    assert run.metrics["best_step"] == run.history.step[losses.idxmin()]
    assert run.metrics["validation"]["mean_log_prob"] == pytest.approx(-losses.min(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:The training solver")
def test_a_coarse_solver_is_refined_when_automatic_and_reported_when_not(quick):
    long = {"steps": 60}
    refined = cnf.train(quick(solver={"method": "euler", "steps": "auto"}, train=long))
    assert refined.history.solver_steps.iloc[-1] > refined.history.solver_steps.iloc[0]
    with pytest.warns(Notice, match=r"raise solver\.steps"):
        fixed = cnf.train(quick(solver={"method": "euler", "steps": 1}, train=long))
    assert set(fixed.history.solver_steps) == {1}


def test_training_that_runs_away_with_the_solvers_error_goes_back(quick, monkeypatch):
    evaluate, seen = Validator.evaluate, {}

    def runaway_at_step_forty(validator, gap):
        return (
            Validation(9.0, 0.1, solver_gap=8.0)
            if len(seen) == 40
            else evaluate(validator, gap=gap)
        )

    def loss(objective, flow, *rest, original=Likelihood.loss):
        seen[len(seen)] = torch.nn.utils.parameters_to_vector(flow.parameters()).detach()
        return original(objective, flow, *rest)

    monkeypatch.setattr(Validator, "evaluate", runaway_at_step_forty)
    monkeypatch.setattr(Likelihood, "loss", loss)
    run = cnf.train(quick(solver={"steps": "auto"}, train={"steps": 41, "hold": 0}))
    assert run.history.solver_steps.tolist() == [4, 4, 4, 6]
    assert run.history.learning_rate.iloc[-1] == pytest.approx(
        0.015 * learning_rate_factor(40 / 41)
    )
    assert (seen[40] - seen[20]).norm() < (seen[39] - seen[20]).norm() / 2


def test_a_few_bad_batches_are_skipped(quick, monkeypatch):
    faults = {3: lambda loss: loss * math.nan, 5: lambda loss: loss + (0 * loss).sqrt()}
    tamper_with_loss(monkeypatch, lambda step, loss: faults.get(step, torch.clone)(loss))
    with pytest.warns(Notice, match="2 of 12 steps were skipped"):
        run = cnf.train(quick())
    assert weights(run).isfinite().all()
    assert run.metrics["best_step"] == 12


def test_a_lasting_bad_loss_is_diagnosed_and_what_was_learnt_is_kept(quick, monkeypatch):
    tamper_with_loss(monkeypatch, lambda step, loss: loss * math.inf if step > 10 else loss)
    with pytest.raises(TrainingError, match=r"loss was not finite on 20 .* in out.*learning_rate"):
        cnf.train(quick(train={"steps": 100}), "out")
    run = cnf.Run.open("out")
    assert run.metrics["status"] == "diverged"
    assert weights(run).isfinite().all()


def test_a_solver_that_always_fails_leaves_no_run(quick):
    with pytest.raises(TrainingError, match=r"solver failed \(MaxStepsError\)"):
        cnf.train(quick(solver={"method": "tsit5", "steps": None, "max_steps": 1}), "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("events", [False, True])
def test_a_training_that_diverges_before_any_gain_frees_the_folder(quick, monkeypatch, events):
    if events:
        pytest.importorskip("tensorboard")
    tamper_with_loss(monkeypatch, lambda step, loss: -loss if step <= 3 else loss * math.nan)
    with pytest.raises(TrainingError, match="nothing had been learnt"):
        cnf.train(quick(train={"steps": 100, "tensorboard": events}), "out")
    assert not Path("out").exists()


def interrupt_at_step_ten(step, loss):
    if step == 10:
        raise KeyboardInterrupt
    return loss


def test_an_interrupt_keeps_the_best_weights_and_the_run_it_was_to_replace(quick, monkeypatch):
    old = cnf.train(quick(), "out")
    tamper_with_loss(monkeypatch, interrupt_at_step_ten)
    with (
        pytest.raises(KeyboardInterrupt, match=r"step 9; .* in out-2"),
        pytest.warns(Notice, match="left as it is"),
    ):
        cnf.train(quick(seed=1), "out", overwrite=True)
    assert torch.equal(weights(cnf.Run.open("out")), weights(old))
    metrics = json.loads(Path("out-2/metrics.json").read_text())
    assert (metrics["status"], metrics["best_step"]) == ("interrupted", 9)
    assert metrics["test"]["rows"] == 20


def test_a_budget_in_seconds_alone_ends_the_run(quick):
    assert cnf.train(quick(train={"steps": None, "seconds": 1e-6})).metrics["steps"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"solver": {"method": "tsit6"}}, "solver section.*tsit5"),
        ({"solver": {"method": "scipy:RK45", "steps": None, "adjoint": "direct"}}, "backsolve"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"model": {"hidden": [10**6, 10**6]}}, "lower model.hidden"),
        ({"data": {"path": np.eye(5)}}, "has 5 rows"),
    ],
)
def test_what_cannot_be_trained_is_refused_and_leaves_nothing(quick, change, message):
    with pytest.raises(InputError, match=message):
        cnf.train(quick(**change), "out")
    assert list(Path().iterdir()) == []


@pytest.mark.gpu
def test_a_run_trained_on_cuda_gives_the_same_density_on_the_cpu(quick, frame):
    run = cnf.train(quick(device="cuda", trace="hutchinson"))
    assert torch.allclose(run.log_prob(frame).cpu(), cnf.Run.open(run.folder).log_prob(frame))
