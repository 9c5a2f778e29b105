"""Names for an equation's coordinates, and parameters for the user's own functions."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cnf
from cnf.cli import main
from cnf.config.loading import dump_config, load_config
from cnf.errors import InputError
from cnf.experiment.train import run_training
from cnf.tasks.fokker_planck import FokkerPlanckTask

pytestmark = pytest.mark.filterwarnings("ignore::cnf.errors.Notice")

PHYSICS = """
import torch

def drift(t, x, rate=1.0):
    return -rate * x

def diffusion(t, x, *, level=0.5):
    return level + 0 * x

def bowl(x, stiffness):
    return stiffness * x.square().sum(-1) / 2

def start(scale=1.0):
    return torch.distributions.Normal(0.0, scale)

def anything(t, x, **given):
    return given

fixed = torch.distributions.Normal(0.0, 1.0)
"""
QUICK = """
solver: {method: midpoint, steps: 2}
train: {steps: 2, batch_size: 8, evaluation_samples: 32}
"""
SHORT_FORMS = """
model: {names: [position, speed], hidden: [4]}
objective: {kind: fokker_planck, drift: "physics.py:drift", diffusion: "physics.py:diffusion"}
"""


@pytest.fixture(autouse=True)
def _files():
    Path("work").mkdir()
    Path("work/physics.py").write_text(PHYSICS)


def load(text, *overrides):
    Path("work/flow.yaml").write_text(text + QUICK)
    return load_config("work/flow.yaml", overrides)


def train(*overrides, text=SHORT_FORMS, resume=False):
    return run_training(load(text, *overrides), "run", name=None, overwrite=False, resume=resume)


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_names_stand_in_for_dim_in_bounds_and_in_tables():
    run = train("model.transform.positive=speed")
    assert (run.columns, run.config["model"]["dim"]) == (["position", "speed"], 2)
    assert command("sample", "run", "-n", 50, "--out", "drawn.csv") == 0
    drawn = pd.read_csv("drawn.csv")
    assert drawn["position"].min() < 0 < drawn["speed"].min()
    torch.testing.assert_close(run.log_prob(drawn[["speed", "position"]]), run.log_prob(drawn))
    assert command("derivatives", "run", "drawn.csv", "--out", "slopes.csv") == 0
    assert "score_speed" in pd.read_csv("slopes.csv")
    assert load_config("run/config.yaml").model.names == run.columns


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("3", 3),
        ("-1e-3", -0.001),
        (".5", 0.5),
        ("1_000", 1000),
        ("-.inf", -math.inf),
        ("true", True),
        ("no", False),
        ("null", None),
        ("cubic", "cubic"),
        ("'3'", "3"),
        ('"1e-3"', "1e-3"),
        ("'true'", "true"),
        ("[1, 2.5, [off, '4']]", [1, 2.5, [False, "4"]]),
        ("{path: 1e2, source: a}", {"path": 100.0, "source": "a"}),
    ],
)
def test_a_parameter_arrives_as_written_from_a_file_an_override_and_a_saved_config(written, value):
    code = f"{{source: 'physics.py:anything', parameters: {{k: {written}}}}}"
    text = "model: {dim: 1}\nobjective: {kind: fokker_planck, drift: %s, diffusion: %s}"
    overrides = [f"objective.{key}.parameters.k={written}" for key in ("drift", "diffusion")]
    configs = [load(text % (code, code)), load(text % (("physics.py:anything",) * 2), *overrides)]
    Path("saved.yaml").write_text(dump_config(FokkerPlanckTask.resolve(configs[0]), Path()))
    for config in (*configs, load_config("saved.yaml")):
        for function in (config.objective.drift.build(1), config.objective.build_diffusion()):
            assert repr(function(0, 0)) == repr({"k": value})


@pytest.mark.usefixtures("no_figures")
def test_parameters_reach_a_potential_a_target_and_a_base():
    text = "model: {dim: 1, hidden: [4], base: 'physics.py:start'}\nobjective: {kind: %s}"
    keys = ["model.base.parameters.scale=0.5", "train.learning_rate=1e-9"]
    atom = text % "ground_state, potential: {source: 'physics.py:bowl', parameters: {stiffness: 4}}"
    assert train(*keys, text=atom).evaluate()["energy"] == pytest.approx(1.0, abs=1e-4)
    fit = load(
        text % "reverse_kl, target: 'physics.py:bowl'",
        "objective.target.parameters={stiffness: -4}",
    )
    assert fit.objective.target.build(1)(torch.ones(1, 1)).item() == -2


@pytest.mark.usefixtures("no_figures")
def test_objects_in_a_dict_config_reach_the_function_and_are_saved_as_lists():
    parameters = {"centre": torch.tensor([0.0, 1.0]), "power": np.float64(2), "norm": torch.sum}

    def potential(x, centre, power, norm):
        return norm((x - centre.to(x)) ** power, -1)

    objective = {
        "kind": "ground_state",
        "potential": {"source": potential, "parameters": parameters},
    }
    steps = {"steps": 1, "batch_size": 8, "evaluation_samples": 32}
    run = cnf.train({"model": {"dim": 2, "hidden": [4]}, "objective": objective, "train": steps})
    saved = run.config["objective"]["potential"]["parameters"]
    assert saved == {"centre": [0, 1], "power": 2, "norm": None}


@pytest.mark.usefixtures("no_figures")
def test_resuming_needs_the_same_parameters():
    rate = "objective.drift.parameters.rate=3"
    assert train(rate).config["objective"]["drift"]["parameters"] == {"rate": 3}
    with pytest.raises(InputError, match=r"objective.drift.parameters was \{'rate': 3\}"):
        train("objective.drift.parameters.rate=2", resume=True)
    with pytest.raises(InputError, match=r"objective.diffusion.parameters was \{\}"):
        train(rate, "objective.diffusion.parameters.level=1", resume=True)
    assert train(rate, "train.steps=3", resume=True).metrics["steps"] == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.drift.parameters.rat=3", r"drift.parameters.rat is no .* did you mean 'rate'"),
        ("objective.drift.parameters.x=3", r"objective.drift.parameters.x is no parameter"),
        ("objective.diffusion.parameters.rate=3", r"objective.diffusion.parameters.rate is no"),
        ("objective.drift.parameters=3", r"objective.drift.parameters is 3; make it a group"),
        ("objective.diffusion.parameters=3", r"objective.diffusion.parameters is 3; make it a"),
        ("objective.diffusion={source: 'a.py:b', parameter: {}}", "did you mean 'parameters'"),
        ("objective.diffusion={parameters: {a: 1}}", "only a function has parameters"),
        ("objective.drift={kind: double_well, parameters: {}}", "parameters is no key of kind"),
        ("model.base={source: 'work/physics.py:fixed', parameters: {a: 1}}", "is no function"),
        ("model.dim=3", "dim is 3, but names has 2"),
        ("model.names=[a, a]", "'a' stands twice"),
        ("model.names=[a, 2]", "'2' cannot head"),
        ("model.transform.positive=x1", "'x1', no coordinate"),
    ],
)
def test_a_fault_names_its_key(override, message):
    with pytest.raises(InputError, match=message):
        train(override)


def test_a_table_keeps_its_own_names():
    with pytest.raises(InputError, match=r"remove model\.names"):
        load_config({"data": {"toy": "moons"}, "model": {"names": ["a", "b"]}})
