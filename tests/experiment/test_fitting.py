"""The defaults for tables, and flow matching, from a config to a density."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import cnf
from cnf.config.loading import load_config
from cnf.errors import InputError
from cnf.tasks.table import LikelihoodTask
from cnf.training.schedule import Schedule

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.usefixtures("no_figures")


def resolved(rows, dim, **sections):
    config = load_config({"data": {"toy": "moons"}, **sections})
    return LikelihoodTask.resolve(config, rows, dim)


def two_humps(rows, seed):
    """Return x, whose humps' odds depend on the side, and its log-density given that."""
    rng = np.random.default_rng(seed)
    left = rng.random(rows) < 0.5
    odds = np.where(left, 0.85, 0.15)
    x = np.where(rng.random(rows) < odds, -2, 2) + rng.normal(0, 0.7, rows)
    low, high = (scipy.stats.norm(centre, 0.7).pdf(x) for centre in (-2, 2))
    table = pd.DataFrame({"x": x, "side": np.where(left, "left", "right")})
    return table, np.log(odds * low + (1 - odds) * high)


@pytest.mark.parametrize(
    ("objective", "model"),
    [
        ("flow_matching", {"blocks": 2, "t1": 2, "base": {"kind": "gaussian", "mean": 1}}),
        ({"kind": "flow_matching", "pairing": "optimal transport"}, {}),
        ({"warm_start": 0.9}, {}),
    ],
    ids=["blocks, span and base", "paired", "warm start"],
)
def test_flow_matching_learns_a_known_conditional_density(objective, model):
    run = cnf.train(
        {
            "data": {"path": two_humps(3000, 0)[0], "context": "side", "test": 0},
            "model": {"hidden": [24, 24], **model},
            "objective": objective,
            "train": {"steps": 400, "batch_size": 128, "learning_rate": 0.03},
        }
    )
    fresh, truth = two_humps(2000, 1)
    # The best Gaussian given the side is 0.37 nats short.
    assert float(run.log_prob(fresh).mean()) == pytest.approx(truth.mean(), abs=0.06)


def test_the_path_alone_fits_a_small_skewed_table():
    truth = scipy.stats.multivariate_normal(cov=0.7 + 0.3 * np.eye(3))
    seen, fresh = truth.rvs(200, random_state=0), truth.rvs(1000, random_state=1)
    run = cnf.train({"data": {"path": np.exp(seen)}})
    best = (truth.logpdf(fresh) - fresh.sum(1)).mean()
    assert float(run.log_prob(np.exp(fresh)).mean()) > best - 0.3
    assert run.metrics["test"]["mean_log_prob"] > run.metrics["test"]["gaussian_mean_log_prob"]


def test_more_rows_get_more_steps_and_less_regularisation():
    few, some, many = (resolved(rows, 10) for rows in (160, 5000, 10**6))
    assert few.train.steps < some.train.steps < many.train.steps
    assert few.train.weight_decay > some.train.weight_decay > many.train.weight_decay
    assert few.objective.noise > some.objective.noise > many.objective.noise
    assert resolved(8, 5000).objective.noise < 1


def test_keys_that_are_given_keep_their_values():
    train = {"seconds": 5, "learning_rate": 3e-3, "weight_decay": 0, "patience": None, "hold": 0}
    model = {"hidden": [128, 128], "transform": "whiten"}
    config = resolved(500, 4, train=train, model=model, objective={"noise": 0})
    assert config.train.model_dump(include={"steps", *train}) == train | {"steps": None}
    assert (config.model.hidden, config.model.transform.kind) == ([128, 128], "whiten")
    assert config.objective.noise == 0


def test_a_base_of_ones_own_choice_stays_in_standardised_units():
    base = {"kind": "mixture", "means": [[-1, 0], [1, 0]]}
    assert resolved(500, 2).model.transform.kind == "warp"
    assert resolved(500, 2, model={"base": base}).model.transform.kind == "standardize"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"objective": "flow_matching"}, "no data to fit"),
        ({"data": "t.csv", "objective": "flow_matching", "trace": "hutchinson"}, "takes no trace"),
        ({"data": "t.csv", "objective": {"pairing": "optimal_transport"}}, "set warm_start"),
        (
            {
                "model": {"dim": 1, "transform": "warp"},
                "objective": {"kind": "ground_state", "potential": "quartic"},
            },
            "no data to warp",
        ),
    ],
)
def test_keys_that_would_do_nothing_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        load_config(config)


@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_a_rounded_column_is_dequantised_afresh_in_every_batch():
    counts = np.random.default_rng(0).poisson(3, (40, 1)).astype(float)
    data = {"path": counts, "dequantize": True, "test": 0, "validation": 0}
    config = load_config({"data": data, "train": {"batch_size": 40}, "device": "cpu"})
    task, generator = LikelihoodTask(config), torch.Generator().manual_seed(0)
    first, second = (
        task.transform(task.objective.batch(generator).x.double()).ravel().sort().values
        for _ in range(2)
    )
    assert first.round().tolist() == second.round().tolist() == sorted(counts.ravel())
    assert (first != second).all()


def test_the_committed_run_of_format_2_gives_its_recorded_densities():
    """Never regenerate it: a new format gets a fixture of its own beside it."""
    run, recorded = cnf.Run.open(FIXTURES / "format-2"), pd.read_csv(FIXTURES / "format-2.csv")
    found = run.derivatives(recorded)
    assert found.log_prob.tolist() == pytest.approx(recorded.log_prob, abs=1e-5)
    assert found.log_prob_laplacian.tolist() == pytest.approx(recorded.laplacian, rel=1e-4)


def test_the_committed_run_of_format_3_gives_its_recorded_densities():
    """Its blocks have unequal lengths. Never regenerate it."""
    run, recorded = cnf.Run.open(FIXTURES / "format-3"), pd.read_csv(FIXTURES / "format-3.csv")
    for t, rows in recorded.groupby("t"):
        found = run.derivatives(rows, t=t)
        assert found.log_prob.tolist() == pytest.approx(rows.log_prob.tolist(), abs=1e-5)
        assert found.log_prob_laplacian.tolist() == pytest.approx(rows.laplacian.tolist(), rel=1e-4)


def test_a_base_of_format_1_within_a_run_is_brought_up_to_date_too(quick):
    run = cnf.train(quick(), "first")
    second = cnf.train(quick(model={"base": {"kind": "run", "path": str(run.folder)}}), "second")
    manifest = json.loads(Path("second/run.json").read_text())
    for part in (manifest, manifest["base"]["manifest"]):
        part["format"] = 1
        del part["model"]["warp"]
    Path("second/run.json").write_text(json.dumps(manifest))
    x = torch.ones(1, 2)
    assert torch.equal(cnf.load("second").log_prob(x), second.flow.log_prob(x))


def test_an_early_stop_still_brings_the_objective_to_its_end():
    schedule = Schedule(warming_up=False, progress=0.2)
    assert schedule.objective_progress(100) == 0.2
    schedule.begin_anneal(100, best_step=50)
    assert [schedule.objective_progress(s) for s in (100, 110, 120)] == pytest.approx([0.2, 0.6, 1])


def test_a_folder_of_checkpoints_alone_is_told_to_resume():
    Path("killed/checkpoints").mkdir(parents=True)
    with pytest.raises(InputError, match=r"has not finished.*resume=True"):
        cnf.load("killed")
