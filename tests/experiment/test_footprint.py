import re
from pathlib import Path

import numpy as np
import pytest

import cnf
from cnf.cli import main
from cnf.config.model import ModelConfig
from cnf.data import memory
from cnf.errors import InputError


@pytest.mark.parametrize("time", ["none", "concat", "gate"])
@pytest.mark.parametrize("affine", [False, True])
def test_the_count_is_that_of_the_real_matrices(time, affine):
    shape = {"hidden": [5, 7], "time": time, "time_degree": 3, "affine": affine}
    field = cnf.MLP(4, context_dim=2, **shape)
    real = sum(weight.numel() for weight in field.parameters() if weight.ndim == 2)
    assert ModelConfig(blocks=2, **shape).count_weights(4, 2) == 2 * real


@pytest.mark.parametrize(
    ("shape", "message"),
    [((20, 300), "A model of 602,000 weights .* fewer columns"), ((2000, 2), "A batch of 1,600 ")],
)
def test_a_model_that_cannot_fit_its_table_is_refused(monkeypatch, shape, message):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**7)
    config = {
        "data": {"path": np.random.default_rng(0).normal(size=shape)},
        "model": {"hidden": [1000]},
        "train": {"steps": 1, "batch_size": 10**6},
        "device": "cpu",
    }
    with pytest.raises(InputError, match=message):
        cnf.train(config, out="run")


TABLE = "data: {toy: moons, rows: 200}\ntrace: hutchinson"
ATOM = "model: {dim: 1, base: gaussian}\nobjective: {kind: ground_state, potential: harmonic}"
WELL = "model: {dim: 1}\nobjective: {kind: fokker_planck, drift: double_well, diffusion: 1}"


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (TABLE, "solver.steps=100000000"),
        (TABLE, "solver.max_step_size=1e-9"),
        (TABLE, "solver.rtol=1e300"),
        (TABLE, "model.t1=1e300"),
        (TABLE, "model.t1=1e300 dtype=float64"),
        (TABLE, "model.t1=1e-300"),
        (TABLE, "model.t1=1e8"),
        (ATOM, "model.t1=1e15"),
        (TABLE, "solver.rtol=1e-14 solver.atol=1e-14"),
        (TABLE, "solver.atol=1e-30 solver.rtol=1e-30 dtype=float64"),
        (ATOM, "train.evaluation_samples=1e9"),
        (TABLE, "trace.probes=1e8"),
        (TABLE, "trace.probes=1e5"),
        (TABLE, "train.learning_rate=1e300"),
        (TABLE, "objective.kinetic=1e300"),
        (ATOM, "objective.masses=1e-300"),
        (ATOM, "objective.potential.stiffness=1e300"),
        (ATOM, "model.base.mean=[-1e30]"),
        (ATOM, "model.base.scale=1e-30"),
        (WELL, "model.t1=1e30"),
        (WELL, "objective.directions=1e8 objective.residual_weight=1"),
        (WELL, "objective.directions=1e5 objective.residual_weight=1"),
        (WELL, "objective.diffusion=1e300"),
        (WELL, "objective.emphasis=1e300"),
        (WELL, "train.effort=1e-300"),
    ],
)
def test_an_absurd_number_is_refused_by_its_key(config, overrides, monkeypatch, capsys):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**7)
    Path("config.yaml").write_text(config)
    with pytest.raises(SystemExit) as stop:
        main(["train", "config.yaml", "--out", "run", *overrides.split()])
    assert stop.value.code == 1
    assert re.search(f"Error: .*{overrides.partition('=')[0]}", capsys.readouterr().err)
    assert not Path("run").exists()


@pytest.mark.usefixtures("no_figures")
def test_a_huge_number_may_stand_for_no_limit(quick):
    bounds = {"kind": "standardize", "bounded": {"a": [-20, 1e30]}}
    config = quick(train={"seconds": 1e300}, model={"transform": bounds})
    config["solver"] = {"max_step_size": 1e30}
    assert cnf.train(config).metrics["status"] == "finished"
