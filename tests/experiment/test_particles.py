"""Systems of particles from a config, against exact answers."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import cnf
from cnf.config.loading import load_config
from cnf.errors import InputError, Notice
from cnf.tasks.ground_state import GroundStateTask
from cnf.training.natural_gradient import NaturalGradient, winsorized
from tests.experiment.conftest import FIXTURES
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::cnf.Notice")

TRAP = {"kind": "particles", "omega": 1}
DOT = TRAP | {"charges": -1}
BRIEF = {"steps": 2, "batch_size": 8, "evaluation_samples": 16, "figures": False}


def ground_state(potential=DOT, shape=(3, 2), spins=(3, 0), train=BRIEF, model=(), **objective):
    base = {"base": {"kind": "slater", "up": spins[0], "down": spins[1]}} if spins else {}
    return {
        "model": {"shape": list(shape), "field": "pairs"} | base | dict(model),
        "objective": {"kind": "ground_state", "potential": potential} | objective,
        "train": train,
    }


def resolved(config):
    return GroundStateTask(load_config(config | {"device": "cpu"})).config


def test_fermions_with_harmonic_pair_forces_reach_their_exact_energy():
    # The centre of mass keeps the trap's frequency, and the rest has sqrt(1 + 2 k N).
    exact = 1 + 4 * math.sqrt(1 + 2 * 0.5 * 3)
    potential = TRAP | {"pair": {"kind": "polynomial", "quadratic": 0.5}}
    train = {"steps": 400, "batch_size": 32, "evaluation_samples": 1024}
    run = cnf.train(ground_state(potential, train=train))
    found = run.metrics["solution"]
    assert found["converged"]
    assert -3 * found["energy_standard_error"] < found["energy"] - exact < 2e-3
    assert (run.folder / "density.png").is_file()


def test_two_electrons_reach_tauts_energy_with_the_error_that_was_asked_for():
    potential = {"kind": "particles", "omega": 0.5, "charges": -1}
    train = {"steps": 150, "batch_size": 256, "evaluation_samples": 256, "figures": False}
    config = ground_state(potential, (2, 3), (1, 1), train, standard_error=4e-4)
    found = cnf.train(config).metrics["solution"]
    assert found["samples"] > 256
    assert found["energy_standard_error"] <= 4e-4
    assert -3 * found["energy_standard_error"] < found["energy"] - 2 < 4e-3


def test_sampling_for_an_error_out_of_reach_ends_with_the_budget():
    train = BRIEF | {"steps": 4, "batch_size": 32}
    run = cnf.train(ground_state(shape=(2, 2), spins=None, train=train, standard_error=1e-9))
    assert run.metrics["solution"]["samples"] == 4 * 32 // 4


def test_a_boltzmann_density_has_both_its_states_and_its_log_z():
    pair = {"kind": "polynomial", "quadratic": -4, "quartic": 0.9, "distance": 4}
    energy = {"kind": "particles", "tether": 1, "pair": pair}
    config = {
        "model": {"shape": [2, 2], "field": "pairs"},
        "objective": {"kind": "reverse_kl", "target": {"kind": "boltzmann", "energy": energy}},
        "train": {"steps": 150, "batch_size": 128, "evaluation_samples": 2048, "figures": False},
    }
    run = cnf.train(config)
    r = np.linspace(0, 9, 9001)
    radial = 2 * np.pi * r * np.exp(4 * (r - 4) ** 2 - 0.9 * (r - 4) ** 4) * 1e-3
    found = run.metrics["solution"]
    assert found["converged"]
    assert abs(found["log_z"] - math.log(2 * np.pi * radial.sum())) < 0.04
    x = run.flow.sample(2000)
    share = ((x[:, 0] - x[:, 1]).norm(dim=1) > 4).double().mean()
    assert abs(share - radial[r > 4].sum() / radial.sum()) < 0.05


def test_a_population_finds_a_state_that_the_flow_would_not():
    target = {"kind": "mixture", "means": [[0, 0], [6, 6]], "scale": 0.5}
    config = {
        "model": {"dim": 2, "hidden": [16, 16]},
        "objective": {"kind": "reverse_kl", "target": target},
        "train": {"steps": 300, "evaluation_samples": 2048, "figures": False},
    }
    found = cnf.train(config).metrics["solution"]
    assert min(found["mode_shares"]) > 0.4
    assert abs(found["log_z_error"]) < 0.05


def test_the_natural_gradient_also_trains_a_perceptron():
    config = {
        "model": {"dim": 1, "hidden": [8]},
        "objective": {"kind": "ground_state", "potential": "quartic"},
        "solver": {"steps": 3},
        "train": {"optimizer": "natural", "steps": 60, "batch_size": 64, "figures": False},
    }
    assert abs(cnf.train(config).metrics["solution"]["energy_error"]) < 2e-3


@pytest.mark.parametrize("size", [3, 30])
def test_a_natural_step_is_the_damped_least_squares_one_within_its_radius(size):
    jacobian, wanted = torch.randn(10, size).double(), torch.randn(10).double()
    optimizer = NaturalGradient([torch.zeros(size).double()])
    fisher = jacobian.T @ jacobian / 10 + 0.1 * torch.eye(size).double()
    expected = torch.linalg.solve(fisher, jacobian.T @ wanted / 10)
    assert_close(optimizer.solve(jacobian, wanted, 0.1, 100)[0], expected)
    (short,) = optimizer.solve(jacobian, wanted, 0.1, 0.01)
    assert_close((jacobian @ short).square().mean().sqrt(), 0.01)


def test_only_outliers_are_clipped():
    costs = torch.cat([torch.randn(999), torch.tensor([1e6])])
    assert torch.equal(winsorized(costs)[:-1], costs[:-1])
    assert winsorized(costs)[-1] < 1e5


def own_atom(x):
    return (x[:, 0] - x[:, 1]).norm(dim=1).reciprocal() - 2 * x.norm(dim=2).reciprocal().sum(1)


@pytest.mark.parametrize(
    ("config", "slopes"),
    [
        (ground_state(own_atom, (2, 3), (1, 1)), [0.5, -2, -2]),
        (ground_state(DOT, (3, 2), (2, 1)), [1 / 3, 1, 0, 0]),
        (ground_state(DOT, (3, 3), None, masses=4), [2, 0]),
        (ground_state(TRAP | {"pair": "gaussian"}, spins=None), []),
    ],
)
def test_katos_slopes_are_measured_from_the_potential(config, slopes):
    assert resolved(config).model.field.cusps == pytest.approx(slopes, rel=1e-3)


def test_the_scale_follows_the_trap_and_species_follow_mass_and_charge():
    potential = {"kind": "particles", "omega": 0.01}
    assert resolved(ground_state(potential)).model.base.scale == pytest.approx(10, rel=0.02)
    potential = TRAP | {"charges": [1, 1, -1, 1]}
    config = ground_state(potential, (4, 2), None, masses=[1, 2, 1, 1])
    assert resolved(config).model.field.species == ["0", "1", "2", "0"]


def test_an_own_pair_energy_is_found_beside_its_config(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/mine.py").write_text("def yukawa(r):\n    return 3 * (-r).exp() / r\n")
    config = ground_state(TRAP | {"pair": "mine.py:yukawa"}, (2, 3), None)
    (tmp_path / "work/config.yaml").write_text(json.dumps(config))
    task = GroundStateTask(load_config("work/config.yaml", ["device=cpu"]))
    assert task.config.model.field.cusps == pytest.approx([1.5, 0], rel=1e-3)


def lopsided(x):
    return x.square().sum((1, 2)) + x[:, 0, 0]


class Uneven(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(start) * torch.arange(3.0)[:, None])

    def forward(self, t, z):
        return self.rate * z


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ground_state(model={"field": "mlp"}), "no bound for fermions; set model.field to pairs"),
        (ground_state(spins=(2, 2)), r"2 \+ 2 fermions, and model.shape 3 particles"),
        (ground_state(shape=[6], spins=None), r"set model.shape to \[particles, dimensions\]"),
        (ground_state(lopsided), "objective.potential changes when particles 1 and 2"),
        (ground_state(lambda x: x.square().sum(1)), r"objective.potential returned shape"),
        (ground_state(masses=[1, 1, 2]), "Fermions of one spin must be alike"),
        (ground_state({"kind": "particles", "charges": 1}), "there may be no ground state"),
        (ground_state(model={"field": Uneven(0.3)}), "The flow changes when particles"),
        (ground_state(DOT, (2, 1), (1, 1)), "On a line, a singularity"),
        (ground_state({"kind": "particles", "charges": [1, -1]}, (2, 3), None), "`tether`"),
        (ground_state(model={"transform": {"positive": ["x1"]}}), "remove the bounds"),
        (ground_state() | {"solver": {"rtol": 1e-5}}, "needs equal steps"),
        (ground_state() | {"solver": {"method": "kvaerno5", "steps": 2}}, "needs equal steps"),
        (
            ground_state(model={"field": "mlp", "base": cnf.Slater(3, 0, 2)}),
            "no bound for fermions",
        ),
        (
            ground_state(model={"base": cnf.Slater(3, 0, 2)}, masses=[1, 1, 2]),
            "Fermions of one spin must be alike",
        ),
        (ground_state(TRAP | {"nuclei": [[0, 0]]}), "nuclei, but no charges"),
        (ground_state(model={"field": {"kind": "pairs", "cusps": [1]}}), "1 slope for 2 kinds"),
    ],
)
def test_what_would_give_a_wrong_energy_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        cnf.train(config)


def test_an_own_field_that_learns_to_tell_fermions_apart_reports_no_energy():
    train = BRIEF | {"steps": 10, "learning_rate": 0.1}
    found = cnf.train(ground_state(model={"field": Uneven(0.0)}, train=train)).metrics["solution"]
    assert not found["converged"]
    assert "energy" not in found
    assert "no bound for fermions" in found["advice"]


def test_fermions_stay_fermions_under_an_earlier_run():
    cnf.train(ground_state(TRAP, (2, 1), (2, 0)), "first")
    model = {"field": "mlp", "base": {"kind": "run", "path": "first"}}
    with pytest.raises(InputError, match="no bound for fermions"):
        cnf.train(ground_state(TRAP, (2, 1), None, model=model))


def test_an_energy_that_cannot_be_imported_is_called_by_its_key(tmp_path):
    target = {"kind": "boltzmann", "energy": {"kind": "own", "source": "math:no_such_energy"}}
    config = {"model": {"dim": 2}, "objective": {"kind": "reverse_kl", "target": target}}
    with pytest.raises(cnf.InputError, match=r"objective\.target\.energy"):
        cnf.train(config, tmp_path / "run")


def cluster(**model):
    energy = {"kind": "particles", "pair": {"kind": "polynomial", "quadratic": 1}}
    objective = {"kind": "reverse_kl", "target": {"kind": "boltzmann", "energy": energy}}
    return {"model": {"shape": [2, 1], "field": "pairs"} | model, "objective": objective}


def test_a_free_cluster_has_no_boltzmann_density():
    with pytest.raises(InputError, match="`tether`"):
        cnf.train(cluster())


@pytest.mark.parametrize(
    ("shape", "transform", "axis"),
    [
        ([2, 1], {"positive": ["x1", "x2"]}, 1),
        ([2, 2], {"bounded": {"x1": [-1, 1], "x3": [-1, 1]}}, 2),
    ],
)
def test_a_cluster_that_its_bounds_let_escape_is_refused(shape, transform, axis):
    with pytest.raises(cnf.InputError, match=f"moved together along axis {axis}"):
        cnf.train(cluster(shape=shape, transform=transform))


def test_bounds_alone_confine_a_cluster():
    config = cluster(transform={"bounded": {"x1": [-1, 1], "x2": [-1, 1]}})
    train = {"steps": 30, "batch_size": 64, "evaluation_samples": 2048, "figures": False}
    found = cnf.train(config | {"train": train}).metrics["solution"]
    exact = 2 * math.sqrt(math.pi) * math.erf(2) + math.exp(-4) - 1
    assert abs(found["log_z"] - math.log(exact)) < 0.03


@pytest.mark.parametrize(("omega", "charge", "atomic"), [(1, 0.01, False), (0, 2, True)])
def test_orbitals_are_in_the_order_of_what_binds(omega, charge, atomic):
    potential = DOT | {"omega": omega, "nuclei": [[0, 0, 0]], "nuclear_charges": charge}
    with pytest.warns(Notice, match="Orbitals are filled in the order"):
        assert resolved(ground_state(potential, (2, 3), (2, 0))).model.base.atomic is atomic


def test_a_later_run_follows_a_moved_nucleus_but_cannot_split_a_species():
    def molecule(place, charges=-1, **train):
        potential = DOT | {"charges": charges, "nuclei": [[0, place], [0, -place]]}
        return ground_state(potential, (2, 2), None, BRIEF | train)

    first = cnf.train(molecule(0.5), "first")
    later = cnf.train(molecule(0.6, init="first", learning_rate=1e-9))
    assert later.config["model"]["field"]["centres"] == [[0, 0.6], [0, -0.6]]
    cusps = [run.config["model"]["field"]["cusps"] for run in (first, later)]
    assert cusps[1] == pytest.approx(cusps[0], rel=1e-3)
    assert later.flow.blocks[0].route.links.centres == ((0, 0.6), (0, -0.6))
    torch.testing.assert_close(later.flow.state_dict(), first.flow.state_dict())
    with pytest.raises(InputError, match="differ here in spin, mass or charge"):
        cnf.train(molecule(0.5, [-1, -2], init="first"))


def test_a_short_reverse_kl_reaches_a_far_target():
    config = {
        "model": {"dim": 2},
        "objective": {"kind": "reverse_kl", "target": lambda x: -2 * (x - 10).square().sum(1)},
        "train": {"steps": 200, "batch_size": 128, "evaluation_samples": 2048, "figures": False},
    }
    found = cnf.train(config).metrics["solution"]
    assert found["converged"]
    assert abs(found["log_z"] - math.log(math.pi / 2)) < 0.02


def test_an_open_shell_is_pointed_out():
    with pytest.warns(Notice, match="last shell is not full"):
        cnf.train(ground_state(TRAP, (2, 2), (2, 0)))


def test_a_run_resumes_exactly_and_starts_another():
    config = ground_state(train=BRIEF | {"steps": 12, "validate_every": 4})
    whole = cnf.train(config, "whole")
    cnf.train(config, "parts", callback=lambda row, flow: row["step"] == 4)
    resumed = cnf.train(config, "parts", resume=True)
    assert whole.metrics["best_step"] == 12
    torch.testing.assert_close(resumed.flow.state_dict(), whole.flow.state_dict(), rtol=0, atol=0)
    # The saved config spells out all that was measured.
    again = cnf.train("whole/config.yaml", "again")
    assert again.metrics["solution"] == whole.metrics["solution"]
    later = cnf.train(ground_state(spins=None, train=BRIEF | {"init": "whole"}))
    first, last = later.history.validation_loss.iloc[0], whole.history.validation_loss.iloc[-1]
    assert first == pytest.approx(last, abs=1e-3)


def test_a_table_of_particles_is_fitted_with_their_symmetry():
    x = torch.randn(400, 3, 2) + 2 * torch.randn(400, 1, 2)
    config = {
        "data": {"path": x.flatten(1)},
        "model": {"shape": [3, 2], "field": "pairs", "transform": "identity"},
        "train": {"steps": 40, "figures": False},
    }
    run = cnf.train(config)
    assert run.history.validation_loss.iloc[-1] < run.history.validation_loss.iloc[0] - 1
    torch.testing.assert_close(run.flow.log_prob(x[:9].flip(1)), run.flow.log_prob(x[:9]))


def test_a_saved_run_of_fermions_keeps_its_density():
    run = cnf.Run.open(shutil.copytree(FIXTURES / "format-3-particles", "saved"))
    table = pd.read_csv(FIXTURES / "format-3-particles.csv")
    expected = torch.tensor(table.pop("log_prob").to_numpy())
    assert_close(run.log_prob(table).double(), expected, 1e-4)
