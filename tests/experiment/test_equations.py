import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.image import imread

import cnf
from cnf.cli import main
from cnf.config.loading import load_config
from cnf.errors import InputError

CONFIGS = Path(__file__).parents[2] / "configs"
PHYSICS = """
import torch

def drift(t, x):
    return -x

def diffusion(t, x):
    return 0.5 + 0.1 * x.sin()

def bowl(x):
    return x.square().sum(-1)

def start():
    return torch.distributions.StudentT(5.0)

def one_column(t, x):
    return x[:, 0]

def logarithm(x):
    return x[:, 0].log()

def failing(x):
    return 1 / 0

def pair_distances(t, x):
    return x * (x[:, :, None] - x[:, None]).square().sqrt().sum(-1)
"""


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def quick(objective, **model):
    return {
        "model": {"dim": 2, "hidden": [4], **model},
        "objective": objective,
        "solver": {"method": "midpoint", "steps": 2},
        "train": {"steps": 2, "batch_size": 8, "evaluation_samples": 32},
    }


def relaxing(drift="ornstein_uhlenbeck", diffusion=0.5, **options):
    return {
        "kind": "fokker_planck",
        "drift": drift,
        "diffusion": diffusion,
        "time_points": 2,
    } | options


@pytest.fixture
def physics():
    Path("physics.py").write_text(PHYSICS)


@pytest.mark.parametrize(
    ("name", "steps", "figure", "limit"),
    [
        ("double_well", 200, "kl", 0.05),
        ("ornstein_uhlenbeck", 80, "kl", 0.1),
        ("ornstein_uhlenbeck_100", 80, "kl", 4),
        ("quartic", 80, "energy_error", 0.02),
        ("hooke", 80, "energy_error", 0.03),
        ("mixture_target", 80, "log_z_error", 0.3),
    ],
)
@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_a_short_version_of_each_config_approaches_its_answer(name, steps, figure, limit):
    short = [f"train.steps={steps}", "train.batch_size=128", "train.compile=true"]
    assert command("train", CONFIGS / f"{name}.yaml", *short, "train.evaluation_samples=1024") == 0
    run = cnf.Run.open(f"runs/{name}")
    assert abs(run.evaluate()[figure]) < limit
    assert imread(run.folder / "density.png").std() > 0.05


@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_the_users_code_is_found_beside_the_config_and_never_needed_again(physics, capsys):
    Path("work").mkdir()
    shutil.move("physics.py", "work")
    config = quick(relaxing("physics.py:drift", "physics.py:diffusion"), t1=2, dim=1)
    Path("work/flow.yaml").write_text(json.dumps(config))
    assert command("train", "work/flow.yaml", "--out", "run") == 0
    assert "Mean square residual" in capsys.readouterr().out
    again = load_config("run/config.yaml").objective
    assert Path(again.drift.source).resolve() == Path("work/physics.py:drift").resolve()

    shutil.rmtree("work")
    assert command("sample", "run", "-n", 5, "--time", 0, "--seed", 1, "--out", "start.csv") == 0
    assert command("derivatives", "run", "start.csv", "--time", 0, "--out", "slopes.csv") == 0
    table = pd.read_csv("slopes.csv")
    assert table["score_x1"].tolist() == pytest.approx((-table["x1"]).tolist())
    expected = torch.randn(5, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    assert table["x1"].tolist() == pytest.approx(expected[:, 0].tolist())
    assert command("plot", "run") == command("evaluate", "run") == 0
    assert command("sample", "run", "-n", 5, "--time", 3, "--out", "late.csv") == 1
    assert "times 0 to 2" in capsys.readouterr().err


@pytest.mark.usefixtures("no_figures")
@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
class TestInPython:
    def test_functions_and_modules(self, physics, monkeypatch):
        monkeypatch.delitem(sys.modules, "physics", raising=False)
        for potential in (lambda x: x.square().sum(-1), "physics:bowl"):
            run = cnf.train(
                quick({"kind": "ground_state", "potential": potential, "masses": [1, 2]})
            )
            assert set(run.evaluate()) == {
                "energy",
                "energy_standard_error",
                "energy_variance",
                "energy_spread",
                "converged",
                "advice",
                "samples",
            }
        sys.modules.pop("physics")

    @pytest.mark.parametrize(
        ("base", "at_origin"),
        [
            ({"kind": "gaussian", "mean": [1, 0], "scale": 2}, -3.349171),
            ({"kind": "gaussian", "covariance": [[2, 1], [1, 2]]}, -2.387183),
            ({"kind": "mixture", "means": [[-1, 0], [2, 0]], "weights": [3, 1]}, -2.553819),
        ],
    )
    def test_the_initial_density_is_the_base_exactly(self, base, at_origin):
        run = cnf.train(quick(relaxing(), base=base))
        assert "kl" not in run.evaluate()
        assert cnf.load(run.folder).log_prob(torch.zeros(2), t=0).item() == pytest.approx(
            at_origin, abs=1e-5
        )

    def test_a_run_can_start_where_another_ended_and_outlive_it(self):
        first, x = cnf.train(quick(relaxing()), out="first"), torch.randn(3, 2)
        cnf.train(quick(relaxing(), base={"kind": "run", "path": "first"}), out="second")
        shutil.rmtree("first")
        second = cnf.load("second")
        torch.testing.assert_close(second.log_prob(x, t=0), first.flow.log_prob(x))
        assert not torch.allclose(second.log_prob(x), first.flow.log_prob(x))

    def test_a_run_with_the_users_base_asks_for_it(self, physics):
        run, x = cnf.train(quick(relaxing(), base="physics.py:start"), out="run"), torch.randn(3, 2)
        with pytest.raises(InputError, match=r"physics.py:start.*base=\.\.\."):
            cnf.load("run")
        flow = cnf.load("run", base=torch.distributions.StudentT(5.0))
        torch.testing.assert_close(flow.log_prob(x), run.flow.log_prob(x))

    def test_a_table_may_have_another_base(self, frame):
        base = {"kind": "mixture", "means": [[-1, -1], [1, 1]], "scale": 0.5}
        run = cnf.train(quick("likelihood", base=base) | {"data": {"path": frame}})
        assert run.flow.base.component_distribution.mean.tolist() == base["means"]

    def test_a_stationary_density_on_a_positive_coordinate(self):
        objective = relaxing(lambda t, x: 2 / x - 1, 1.0, stationary=True)
        config = quick(objective, dim=1, hidden=[8, 8], transform={"positive": ["x1"]})
        config["train"] |= {"steps": 150, "batch_size": 128}
        config["solver"]["method"] = "rk4"
        x = torch.tensor([[1.0], [3.0], [5.0]])
        expected = torch.distributions.Gamma(3.0, 1.0).log_prob(x[:, 0])
        torch.testing.assert_close(cnf.train(config).flow.log_prob(x), expected, atol=0.05, rtol=0)

    def test_a_stationary_density_under_a_drift_that_circulates(self):
        drift = {"kind": "ornstein_uhlenbeck", "last_rate": 2, "rotation": 2, "centre": 1}
        config = quick(relaxing(drift, stationary=True), dim=3, time_degree=1)
        config["train"] |= {"steps": 200, "batch_size": 128, "evaluation_samples": 512}
        config["solver"]["method"] = "rk4"
        assert cnf.train(config).evaluate()["kl"] < 5e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (quick(relaxing("physics.py:one_column")), r"objective.drift returned shape \(67,\)"),
        (quick(relaxing(diffusion="physics.py:bowl")), "objective.diffusion failed.*TypeError"),
        (quick(relaxing("physics.py:drfit")), "did you mean 'drift'"),
        (quick(relaxing("absent.py:drift")), "absent.py, which does not exist"),
        (quick(relaxing("absent:drift")), "could not import absent"),
        (quick(relaxing("physics.py:pair_distances", residual_weight=1)), "triu_indices"),
        (
            quick({"kind": "reverse_kl", "target": "physics.py:logarithm"}),
            "target is NaN.* at x = ",
        ),
        (quick({"kind": "ground_state", "potential": "physics.py:failing"}), "physics.py, line 23"),
        (quick({"kind": "ground_state", "potential": "hooke"}), "set model.dim to 6"),
        (quick({"kind": "ground_state"}), "needs the key potential"),
        (quick(relaxing("double_wel")), "did you mean 'double_well'"),
        (quick(relaxing({"kind": "double_well", "rate": 2})), "rate is no key of kind double_well"),
        (quick(relaxing({"depth": 2})), "objective.drift.kind is missing"),
        (quick(relaxing(diffusion=[1, 2, 3])), "has 3 entries"),
        (quick(relaxing(diffusion=[[1, 2], [2, 1]])), "negative eigenvalue"),
        (quick(relaxing(diffusion="a quarter")), "write a number"),
        (quick(relaxing(), dim=None), "needs a dimension"),
        (quick(relaxing(), base={"kind": "mixture", "means": [[0, 0, 0]]}), "3 numbers for 2"),
        (quick(relaxing(), base={"kind": "run", "path": "absent"}), "no run at absent"),
        (quick(relaxing(), transform={"positive": ["x3"]}), "'x3', no coordinate"),
        (quick(relaxing()) | {"data": {"toy": "moons"}}, "uses no data"),
    ],
)
def test_a_fault_is_named_before_training_starts(physics, config, message):
    with pytest.raises(InputError, match=message):
        cnf.train(config, out="run")
    assert not Path("run").exists()


def test_an_equations_run_of_format_1_opens_with_its_chain_of_bases():
    run = cnf.Run.open(Path(__file__).parents[1] / "fixtures" / "format-1-equation")
    x = torch.tensor([[-1.0], [0.5]])
    assert run.log_prob(x).tolist() == pytest.approx([-0.542879, -1.905735], abs=1e-5)
    assert run.log_prob(x, t=0.5).tolist() == pytest.approx([-0.27164, -0.99938], abs=1e-5)
    assert run.evaluate()["mean_square_residual"] == pytest.approx(5.261247)
