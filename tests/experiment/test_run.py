"""The committed format-1 run must open, and give these densities, in every release.

Never regenerate it: a new format gets a fixture of its own beside it.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cnf
from cnf.errors import InputError, Notice
from cnf.runs.evaluation import TableEvaluator
from solvers import MaxStepsError

RECORDED = pd.read_csv(Path(__file__).parents[1] / "fixtures" / "format-1-log-prob.csv")


def test_a_run_of_format_1_gives_its_recorded_densities(saved):
    run = cnf.Run.open(saved)
    assert (run.columns, run.context_columns) == (["level", "share"], ["dose", "site"])
    assert np.allclose(run.log_prob(RECORDED), RECORDED.log_prob, rtol=0, atol=1e-5)
    x, context = run.encode(RECORDED)
    with torch.no_grad():
        log_prob = cnf.load(saved).log_prob(x, context=context)
    assert np.allclose(log_prob, RECORDED.log_prob, rtol=0, atol=1e-3)


def test_a_run_of_format_1_keeps_its_records(saved):
    run = cnf.Run.open(saved)
    assert run.config["model"]["blocks"] == 2
    assert run.history.step.iloc[-1] == run.metrics["steps"]
    assert run.evaluate()["mean_log_prob"] == run.metrics["test"]["mean_log_prob"]


def test_the_density_does_not_depend_on_the_stored_config(saved):
    (saved / "config.yaml").write_text("model: {activation: tanh}")
    assert np.allclose(cnf.Run.open(saved).log_prob(RECORDED), RECORDED.log_prob, rtol=0, atol=1e-5)


def test_derivatives_are_in_the_tables_own_units(saved):
    run, rows = cnf.Run.open(saved), RECORDED.head(4)
    result, laplacian = run.derivatives(rows), 0
    for axis, (name, h) in enumerate({"level": 1e-2, "share": 1e-4}.items()):
        stencil = pd.concat([rows.assign(**{name: rows[name] + k * h}) for k in (-1, 0, 1)])
        below, centre, above = run.log_prob(stencil).reshape(3, -1)
        assert torch.allclose(result.score[:, axis], (above - below) / (2 * h), rtol=1e-4)
        laplacian += (above - 2 * centre + below) / h**2
    assert torch.allclose(result.log_prob_laplacian, laplacian, rtol=1e-4)


class Square(torch.nn.Linear):
    """dz/dt = z^2, whose path back from x blows up on the way if x < -1."""

    def forward(self, t, z):
        return z * z


def test_a_row_that_blows_up_costs_only_itself():
    x = np.array([0.5, -3, 0, -2, 1])
    density = TableEvaluator(cnf.CNF(Square(1, 1), 1).double(), columns=None)
    log_prob = density.log_prob(x[:, None], None).numpy()
    assert np.isnan(log_prob).tolist() == [False, True, False, True, False]
    x = x[::2]
    expected = -((x / (1 + x)) ** 2 + np.log(2 * np.pi)) / 2 - 2 * np.log1p(x)
    assert np.allclose(log_prob[::2], expected, atol=1e-4)


@pytest.mark.parametrize("accused", [[], [0]])
def test_a_failure_that_names_the_wrong_row_still_costs_only_the_right_one(
    saved, monkeypatch, accused
):
    log_prob = cnf.CNF.log_prob

    def stuck_on_one_row(flow, x, **options):
        if (x[:, 0] == RECORDED.level[5]).any():
            raise MaxStepsError("stuck", "give up", 0.5, accused)
        return log_prob(flow, x, **options)

    monkeypatch.setattr(cnf.CNF, "log_prob", stuck_on_one_row)
    with pytest.warns(Notice, match=r"\(row 6\)"):
        score = cnf.Run.open(saved).evaluate(RECORDED)
    assert (score["rows"], score["failed_rows"]) == (len(RECORDED) - 1, 1)
    assert score["mean_log_prob"] == pytest.approx(RECORDED.log_prob.drop(5).mean(), abs=1e-5)


def test_a_mean_over_rows_outside_the_bounds_is_refused(saved):
    with pytest.raises(InputError, match=r"row 1: 'share' is outside \(0\.0, 1\.0\)"):
        cnf.Run.open(saved).evaluate(RECORDED.assign(share=1.5))


def test_a_newer_format_is_refused_whatever_else_it_holds(saved):
    (saved / "run.json").write_text(json.dumps({"kind": "cnf-toolkit run", "format": 999}))
    with pytest.raises(InputError, match=r"format 999.*upgrade"):
        cnf.load(saved)


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors"])
def test_a_damaged_or_missing_file_is_named(saved, name):
    (saved / name).write_bytes(b"")
    with pytest.raises(InputError, match=f"{name} is damaged"):
        cnf.Run.open(saved)
    (saved / name).unlink()
    with pytest.raises(InputError, match=name):
        cnf.Run.open(saved)


def test_opening_a_run_executes_nothing_from_it(saved):
    (saved / "config.yaml").write_text("seed: !!python/object/apply:os.mkdir [executed]")
    with pytest.warns(Notice, match=r"config\.yaml is damaged"):
        cnf.Run.open(saved)
    assert not Path("executed").exists()


def test_a_run_prints_what_it_models_and_how_well(saved):
    run = cnf.Run.open(saved)
    assert "Density of level, share, given dose, site" in str(run)
    assert f"test rows: {run.metrics['test']['mean_log_prob']:.4f}" in str(run)


def test_a_sample_that_blows_up_costs_only_itself():
    z = torch.randn(8, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    density = TableEvaluator(cnf.CNF(Square(1, 1), 1).double(), columns=None)
    x = density.sample(8, None, None, torch.Generator().manual_seed(3))
    assert 0 < (z > 1).sum() < 8
    assert torch.allclose(x, (z / (1 - z)).where(z < 1, torch.nan), rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("key", ["t1", "time", "blocks", "hidden"])
def test_a_manifest_never_takes_a_configs_default(saved, key):
    manifest = json.loads((saved / "run.json").read_text())
    del manifest["model"][key]
    (saved / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        cnf.load(saved)


ONE_CONTEXT = {"site": "north", "dose": 12.5}


@pytest.mark.parametrize(
    "context",
    [
        ONE_CONTEXT,
        [ONE_CONTEXT],
        pd.Series(ONE_CONTEXT),
        {"site": np.str_("north"), "dose": torch.tensor(12.5)},
        {"site": "north", "dose": [12.5]},
        pd.DataFrame([ONE_CONTEXT | {"level": 0.0}], index=[7]),
    ],
)
def test_samples_come_beside_their_context_in_any_form(saved, context):
    run = cnf.Run.open(saved)
    drawn, expected = (
        run.sample(3, context=given, generator=torch.Generator().manual_seed(0))
        for given in (context, pd.DataFrame([ONE_CONTEXT]))
    )
    pd.testing.assert_frame_equal(drawn, expected)
    assert list(drawn) == ["site", "dose", "level", "share"]
    assert drawn[["site", "dose"]].to_dict("records") == [ONE_CONTEXT] * 3
    assert run.log_prob(drawn).isfinite().all()


def test_one_row_and_single_values_are_tables_too(saved):
    run, row = cnf.Run.open(saved), RECORDED.iloc[2]
    for table in (row, dict(row), dict(row) | {"level": [row.level] * 2}):
        assert np.allclose(run.log_prob(table), row.log_prob, rtol=0, atol=1e-4)
