"""Fokker-Planck configs that state only their equation."""

import math
import os
import signal
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from scipy import stats

import cnf
from cnf.config.loading import load_config
from cnf.errors import InputError, TrainingError
from cnf.experiment.job import prepare
from cnf.flow.backends.cpu_kernel import library
from cnf.objectives.distributed import SINGLE_PROCESS
from cnf.tasks.fokker_planck import FokkerPlanckTask
from cnf.training.gauss_newton import GaussNewtonTrainer
from cnf.training.schedule import Budget
from solvers import SolverError


def config(drift="double_well", diffusion=0.25, model=None, stationary=False, **keys):
    objective = {"kind": "fokker_planck", "drift": drift, "diffusion": diffusion}
    return {
        "model": model or {"dim": 1},
        "objective": objective | {"stationary": stationary},
        "train": {"effort": 0.02, "evaluation_samples": 256} | keys,
        "device": "cpu",
    }


def quietly(config, out="run", **options):
    """Return the run, and its notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cnf.Notice)
        run = cnf.train(config, out, **options)
    return run, " ".join(str(warning.message) for warning in caught)


def trainer_of(config):
    return prepare(load_config(config), Budget(None, None), SINGLE_PROCESS, Path(), None).trainer


def kl_on_line(x, exact, log_prob):
    """Return KL(exact || flow) by the trapezoidal rule, in a form that is nowhere negative."""
    ratio = log_prob.double() - exact
    return float(torch.trapezoid(exact.exp() * (ratio.expm1() - ratio), x))


BOTH = pytest.mark.parametrize("stationary", [False, True], ids=["evolving", "stationary"])


@pytest.mark.parametrize(("unit", "pace"), [(1.0, 1.0), (1e-3, 500.0)])
@pytest.mark.usefixtures("no_figures")
def test_marching_finds_a_density_that_splits_in_any_units(unit, pace):
    """Benes's drift, tanh x with D = 1/2, keeps the form cosh(x) N(x; 0, 1 + t)."""
    base = {"kind": "mixture", "means": [[-unit], [unit]], "scale": unit}
    model = {"names": ["offset"], "t1": 2 / pace, "base": base}
    equation = lambda t, x: pace * unit * (x / unit).tanh(), pace * unit**2 / 2
    run, notices = quietly(config(*equation, model, effort=0.2))
    assert run.metrics["solution"]["converged"], notices
    assert run.history.time.iloc[-1] == pytest.approx(2 / pace)
    x = torch.linspace(-14, 14, 400, dtype=torch.float64)
    for t in (0.1, 0.9, 2):
        exact = x.cosh().log() - x**2 / (2 + 2 * t) - (1 + t + math.log(2 * math.pi * (1 + t))) / 2
        found = run.log_prob({"offset": unit * x.numpy()}, t=t / pace) + math.log(unit)
        assert kl_on_line(x, exact, found) < 1e-4


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("start", [1.0, 1.03])
def test_marching_follows_a_brief_pulse(start):
    def drift(t, x):
        return 20 * ((t > start) & (t < start + 0.05)) - x

    run, notices = quietly(config(drift, 1.0, {"dim": 1, "t1": 2}, effort=0.1))
    mean = 20 * math.expm1(0.05) * math.exp(start - 1.5)
    x = torch.linspace(-2, 3, 11, dtype=torch.float64)
    found = run.log_prob(x[:, None], t=1.5)
    assert found.tolist() == pytest.approx(stats.norm(mean).logpdf(x), abs=0.02), notices


@pytest.mark.usefixtures("no_figures")
def test_a_quick_start_leaves_no_pull_that_crushes_the_tails_later():
    run, _ = quietly(config(model={"dim": 1, "t1": 3}, effort=0.3))
    x = torch.tensor([[-2.4], [2.4], [-3.0], [3.0]], dtype=torch.float64)
    ratios = run.log_prob(x) / -((x[:, 0] ** 2 - 1) ** 2)  # That at rest, less a small constant.
    assert (ratios[:2] < 2).all()
    assert (ratios[2:] < 1e4).all()  # Far beyond the cloud. A lasting pull gives over 1e6.


def test_a_stationary_density_on_a_half_line_is_found_and_drawn():
    model = {"names": ["rate"], "transform": {"positive": "rate"}}
    equation = lambda t, x: 1 - x, lambda t, x: x / 3
    run, notices = quietly(config(*equation, model, stationary=True, effort=0.2))
    assert run.metrics["solution"]["converged"], notices
    assert set(run.history.polishing) == {0, 1}
    x = torch.linspace(1e-3, 9, 900, dtype=torch.float64)
    exact = torch.from_numpy(stats.gamma(3, scale=1 / 3).logpdf(x))
    assert kl_on_line(x, exact, run.log_prob({"rate": x.numpy()})) < 1e-4
    assert Path("run/density.png").is_file()


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({}, "gauss_newton"),
        ({"train": {"seconds": 5, "effort": 2}, "model": {"dim": 16, "t1": 3}}, "gauss_newton"),
        ({"model": {"dim": 17}}, "descent"),
        ({"train": {"steps": 5}}, "descent"),
        ({"train": {"learning_rate": 0.1}}, "descent"),
        ({"model": {"dim": 1, "hidden": [4]}}, "descent"),
        ({"solver": "rk4"}, "descent"),
    ],
)
def test_the_method_follows_from_the_keys(changes, method):
    resolved = FokkerPlanckTask.resolve(load_config(config() | changes))
    assert resolved.objective.options["method"] == method


def test_a_key_that_the_method_cannot_follow_is_refused():
    stated = config(learning_rate=0.1)
    stated["objective"]["method"] = "gauss_newton"
    with pytest.raises(InputError, match=r"train\.learning_rate.*objective\.method to descent"):
        cnf.train(stated, "run")


@pytest.mark.parametrize("diffusion", [0, [0]])
def test_a_stationary_density_without_noise_is_refused(diffusion):
    with pytest.raises(InputError, match=r"diffusion is 0.*no stationary density"):
        cnf.train(config(diffusion=diffusion, stationary=True), "run")


@pytest.mark.usefixtures("no_figures")
def test_a_flow_that_cannot_be_measured_has_not_converged(monkeypatch):
    def fail(*_):
        raise SolverError("The state is NaN", "check the weights.", 1.0, [0])

    monkeypatch.setattr(FokkerPlanckTask, "measure", fail)
    run, notices = quietly(config(steps=2))
    assert run.metrics["solution"]["converged"] is False
    assert "cannot be measured. The state is NaN" in notices


@pytest.mark.parametrize(
    "objective",
    [
        {"kind": "ground_state", "potential": lambda x: x.square().sum(-1)},
        {"kind": "reverse_kl", "target": lambda x: -x.square().sum(-1)},
        {"kind": "fokker_planck", "drift": "double_well", "diffusion": 1, "method": "descent"},
    ],
    ids=lambda objective: objective["kind"],
)
@pytest.mark.usefixtures("no_figures")
def test_the_effort_multiplies_the_steps_of_a_descent(objective):
    run, _ = quietly(config(effort=0.001) | {"objective": objective})
    assert run.metrics["steps"] == 2


@BOTH
@pytest.mark.usefixtures("no_figures")
def test_an_interrupted_run_and_a_saved_config_both_give_the_same_weights(stationary, monkeypatch):
    fused = library.usable("cpu", torch.float32)
    settings = config(diffusion=1.0, stationary=stationary, effort=0.05, compile=fused)
    whole, _ = quietly(settings, "whole")
    quietly("whole/config.yaml", "again")
    step = GaussNewtonTrainer.damped_step

    def signalling(trainer, *arguments):
        if trainer.step == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(GaussNewtonTrainer, "damped_step", signalling)
        with pytest.raises(KeyboardInterrupt, match="goes on from"):
            quietly(settings, "stopped")
    stopped = cnf.Run.open("stopped")
    assert 7 < stopped.metrics["steps"] < whole.metrics["steps"]
    assert stopped.flow.log_prob(torch.zeros(1, 1)).isfinite()
    del stopped.metrics["solution"]  # as when a second interrupt cuts the report short
    with pytest.raises(InputError, match=r"did not finish.*resume"):
        stopped.evaluate()
    quietly(settings, "stopped", resume=True)
    weights = {
        Path(run, "weights.safetensors").read_bytes() for run in ("whole", "again", "stopped")
    }
    assert len(weights) == 1


@BOTH
@pytest.mark.parametrize(
    "limit", [{"seconds": 0.001}, {"effort": 0.001}], ids=["seconds", "effort"]
)
def test_a_run_cut_short_says_so_and_what_to_raise(stationary, limit):
    def ring(t, x):
        return -4 * x * (x.square().sum(-1, keepdim=True) - 1)

    settings = config(ring, 0.3, {"dim": 2, "t1": 4}, stationary, **{"effort": 1} | limit)
    run, notices = quietly(settings)
    assert not run.metrics["solution"]["converged"]
    assert f"train.{next(iter(limit))}" in notices
    assert Path("run/density.png").is_file()
    assert Path("run/training.png").is_file()


@pytest.mark.usefixtures("no_figures")
def test_more_effort_on_resuming_starts_again():
    short, _ = quietly(config(effort=0.005))
    longer, _ = quietly(config(effort=0.03), resume=True)
    assert longer.metrics["steps"] > short.metrics["steps"]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["train"]["effort"] == 0.03
    assert torch.equal(
        *(run.log_prob([[0.5]]) for run in (longer, quietly(config(effort=0.03), "b")[0]))
    )


@pytest.mark.usefixtures("no_figures")
def test_a_drift_that_fails_late_keeps_the_blocks_before_it():
    def drift(t, x):
        if x.requires_grad and t.min() > 0.6 and t.max() < 0.9:
            raise KeyError("no table for this time")
        return -x

    with pytest.raises(TrainingError, match=r"objective\.drift.*no table for this time"):
        quietly(config(drift, effort=0.1))
    run = cnf.Run.open("run")
    assert run.metrics["status"] == "failed"
    exact = stats.norm(scale=math.sqrt(0.25 + 0.75 * math.exp(-0.8))).logpdf(0.5)
    assert float(run.log_prob([[0.5]], t=0.4)) == pytest.approx(exact, abs=0.01)


@pytest.mark.usefixtures("no_figures")
def test_a_diffusion_that_is_negative_at_the_start_is_named():
    settings = config(lambda t, x: 1 - x, lambda t, x: 1 + x)
    with pytest.warns(cnf.Notice, match=r"negative at 1\d\.\d% .* model\.transform"):
        trainer_of(settings)


def test_the_progress_is_the_time_reached():
    shown = []
    trainer_of(config()).fit(lambda *told: shown.append(told), lambda *_, now: None, lambda: False)
    done = [fraction for fraction, _ in shown]
    assert done == sorted(done)
    assert shown[0] == (0, "t = 0, block 1")
    assert 0.5 < done[-1] < 1
