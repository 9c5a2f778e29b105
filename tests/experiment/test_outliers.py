"""One stray value, in any place and any role of a column, is named and spoils nothing."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cnf
from cnf.config.loading import load_config
from cnf.data.outliers import find_outliers
from cnf.data.toys import moons
from cnf.errors import InputError, Notice
from cnf.objectives.minibatches import outlier_fence
from cnf.runs.evaluation import summarise
from cnf.runs.summary import describe_result
from cnf.tasks.dataset import load_dataset

pytestmark = [
    pytest.mark.filterwarnings("ignore::cnf.errors.Notice"),
    pytest.mark.usefixtures("no_figures"),
]

ROWS, PARTS = 400, ("training", "validation", "test")
ROLES = {"context": ["dose", "flag", "rare", "site"], "dequantize": ["visits"], "drop": ["unused"]}
BOUNDS = {"amount": (0, None), "share": (0, 1)}


def table_of_every_role(seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(moons(ROWS, rng), columns=["a", "b"]).assign(
        amount=rng.gamma(4, 0.25, ROWS),
        visits=rng.poisson(3, ROWS).astype(float),
        dose=rng.normal(size=ROWS),
        share=rng.beta(4, 4, ROWS),
        rare=(np.arange(ROWS) % 50 == 0).astype(float),
        unused=rng.normal(size=ROWS),
        flag=rng.integers(2, size=ROWS).astype(float),
        site=rng.choice(["north", "south"], ROWS),
    )


def load(table, **keys):
    data = load_config({"data": {"path": table, **keys}}).data
    return load_dataset(data, BOUNDS if "amount" in table else {}, 0)


def with_cell(table, row, column, value):
    return table.assign(**{column: table[column].mask(table.index == row, value)})


@pytest.mark.parametrize("column", ["a", "b", "amount", "share", "visits", "dose", "flag", "rare"])
@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    part=st.sampled_from(PARTS),
    size=st.sampled_from([99, 9999, 2**31, 1e20, 3.4e38, 1e300]),
    sign=st.sampled_from([-1, 1]),
)
def test_a_stray_number_costs_its_row_and_changes_no_other(column, seed, part, size, sign):
    table = table_of_every_role(seed)
    clean = load(table, **ROLES)
    row = getattr(clean, part)[seed % 40]
    value = sign * (max(size, 999) if column == "rare" else size)  # Eight ones show no tail.
    if column == "share" or (column == "amount" and sign < 0):  # far out on the log scale
        value = 1e-20 / size
    with pytest.warns(Notice, match=rf"left out 1 row .* in row {row + 1}, column '{column}'"):
        found = load(with_cell(table, row, column, value), **ROLES)
    for name in PARTS:
        kept = getattr(clean, name)[getattr(clean, name) != row]
        assert np.array_equal(found.table_rows[getattr(found, name)], kept)
    assert np.array_equal(found.points, np.delete(clean.points, row, 0))
    assert np.allclose(found.context, np.delete(clean.context, row, 0), rtol=0.1, atol=0.1)
    assert (found.facts["outlier_rows"], found.facts["dropped_rows"]) == (1, 1)


@pytest.mark.parametrize("part", PARTS)
def test_a_stray_number_beyond_a_bound_is_refused_and_in_a_dropped_column_is_harmless(part):
    table = table_of_every_role()
    clean = load(table, **ROLES)
    row = getattr(clean, part)[0]
    for column, value in ("amount", -9999), ("share", 99):
        with pytest.raises(InputError, match=rf"row {row + 1}, column '{column}': {value}"):
            load(with_cell(table, row, column, value), **ROLES)
    found = load(with_cell(table, row, "unused", -9999), **ROLES)
    assert np.array_equal(found.points, clean.points)


@pytest.mark.parametrize("part", PARTS)
def test_a_stray_category_is_named_and_never_held_out(part):
    table = table_of_every_role()
    clean = load(table, **ROLES)
    row = getattr(clean, part)[0]
    with pytest.warns(Notice, match=rf"'site' has a category .*'nroth' in row {row + 1}\)"):
        found = load(with_cell(table, row, "site", "nroth"), **ROLES)
    assert sorted(found.training) == sorted({*clean.training, row})
    assert sorted([*found.training, *found.validation, *found.test]) == list(range(ROWS))


@pytest.mark.parametrize(
    ("part", "column"), [*zip(PARTS, "aba", strict=True), ("training", "dose")]
)
def test_a_stray_number_costs_a_fit_under_a_twentieth_of_a_nat(quick, part, column):
    table, fresh = (table_of_every_role(seed)[["a", "b", "dose"]] for seed in (0, 1))
    row = getattr(load(table), part)[0]
    clean, spoilt = (
        cnf.train(quick(data={"path": rows, "context": "dose"}))
        for rows in (table, with_cell(table, row, column, -9999))
    )
    for rows in (None, fresh):
        figures = [run.evaluate(rows)["mean_log_prob"] for run in (clean, spoilt)]
        assert figures[1] == pytest.approx(figures[0], abs=0.05)


def test_a_stray_validation_row_that_is_kept_does_not_choose_the_weights(quick, frame):
    row = load(frame).validation[0]
    clean = cnf.train(quick())
    with pytest.warns(Notice, match=rf"far below .* validation part .*\(row {row + 1}: "):
        spoilt = cnf.train(quick(data={"path": with_cell(frame, row, "a", 99), "outliers": "keep"}))
    assert spoilt.metrics["best_step"] == clean.metrics["best_step"] > 0
    assert spoilt.metrics["test"] == clean.metrics["test"]


def test_a_value_in_its_columns_range_that_breaks_a_close_relation_is_an_outlier(frame):
    frame["b"] = frame.a + 0.01 * frame.b[::-1].to_numpy()
    with pytest.warns(Notice, match=r"left out 1 row .* in row 8, column 'b'"):
        assert 7 not in load(with_cell(frame, 7, "b", frame.a[7] + 1)).table_rows


def test_a_far_value_that_the_rest_of_its_row_predicts_is_real():
    rng = np.random.default_rng(0)
    sugar, alcohol, noise = rng.uniform(-1, 1, (3, 500))
    sugar[7], alcohol[7], noise[7] = 2.5, -2.5, 25
    density = sugar - alcohol + 0.1 * noise
    table = pd.DataFrame({"sugar": sugar, "alcohol": alcohol, "density": density})
    assert [find_outliers(table[name].to_numpy()).tolist() for name in table] == [[], [], [7]]
    assert load(table).facts["outlier_rows"] == 0
    assert load(with_cell(table, 7, "sugar", -1.0)).facts["outlier_rows"] == 1
    table.loc[7] = -9999, 0, -9999
    assert load(table).facts["outlier_rows"] == 1


@pytest.mark.parametrize(("count", "keys"), [(1, {"outliers": "keep"}), (12, {})])
def test_outliers_that_are_asked_for_or_common_are_kept_and_named(frame, count, keys):
    frame.loc[: count - 1, "a"] = -9999
    with pytest.warns(Notice, match=rf"kept {count} outlier.*-9999.0 in row 1, column 'a'"):
        assert len(load(frame, **keys).points) == len(frame)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.uniform(size=n),
        lambda rng, n: rng.lognormal(0, 2, n),
        lambda rng, n: rng.standard_t(2, n),
        lambda rng, n: rng.pareto(1, n),
        lambda rng, n: rng.poisson(0.05, n).astype(float),
        lambda rng, n: rng.lognormal(size=n) * (rng.random(n) < 0.1),
        lambda rng, n: rng.normal(size=n) + 100 * (rng.random(n) < 0.02),
    ],
)
def test_heavy_tails_rare_counts_and_small_clusters_are_seldom_taken_for_outliers(draw):
    rng = np.random.default_rng(0)
    assert sum(len(find_outliers(draw(rng, 1000))) > 0 for _ in range(200)) <= 4


@pytest.mark.parametrize("column", ["level", "dose"])
@pytest.mark.parametrize("value", [-9999, 1e30, 1e155, 1e200, -1.7e308])
def test_a_stray_value_in_a_later_table_is_named_or_harmless(saved, column, value):
    run, table = cnf.Run.open(saved), pd.read_csv("table.csv").head(30)
    others = run.log_prob(table.drop(4)).mean().item()
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        result = run.evaluate(with_cell(table, 4, column, value))
    assert all(note.category is Notice for note in notes)
    named = any(re.search(r"\(row 5\b", str(note.message)) for note in notes)
    assert named or (not result["failed_rows"] and abs(result["mean_log_prob"] - others) < 0.5)


def test_a_stray_context_is_named_wherever_it_is_used(saved):
    run, table = cnf.Run.open(saved), with_cell(pd.read_csv("table.csv").head(6), 4, "dose", -9999)
    for use in run.log_prob, run.derivatives, lambda rows: run.sample(1, context=rows):
        with pytest.warns(Notice, match=r"'dose' is over 30 standard deviations .*\(row 5\)"):
            use(table)


def test_a_row_whose_log_density_overflows_is_named_and_counted(saved):
    run, table = cnf.Run.open(saved), pd.read_csv("table.csv").head(30)
    with pytest.warns(Notice, match=r"infinite at 1 row of the data frame \(row 5\)"):
        result = run.evaluate(with_cell(table, 4, "level", 1e200))
    others = run.log_prob(table.drop(4)).mean().item()
    assert result["mean_log_prob"] == pytest.approx(others, abs=1e-4)
    assert describe_result(result).endswith("leaving out 1 row without a finite result")


@pytest.mark.parametrize("row", [0, 1023, 2048])
def test_a_row_that_decides_a_mean_is_named_in_any_block(row):
    log_prob = torch.randn(2049, dtype=torch.float64).index_fill(0, torch.tensor(row), -1e4)
    with pytest.warns(Notice, match=rf"1 row of rows \({row}: -1e\+04\)"):
        result = summarise(log_prob.split(1024), "rows", str)
    assert result["mean_log_prob"] == pytest.approx(log_prob.mean().item())
    assert result["standard_error"] == pytest.approx(log_prob.std().item() / 2049**0.5)


@pytest.mark.parametrize(("rows", "strays"), [(20, 2), (50, 2), (100, 3), (1000, 60)])
def test_stray_rows_do_not_hide_each_other(rows, strays):
    log_prob = -torch.linspace(1, 5, rows, dtype=torch.float64)
    log_prob[:strays] = -1e4 - torch.arange(strays)
    without = log_prob[strays:].mean()
    with pytest.warns(Notice, match=f"at {strays} rows of .* from {without:.4f} to"):
        summarise([log_prob], "rows", str)


def test_a_tail_without_a_gap_is_fenced_at_its_99th_percentile():
    assert outlier_fence(torch.linspace(0, 1, 101)) == pytest.approx(10.99)
    assert outlier_fence(torch.linspace(0, 100, 101)) == pytest.approx(99 + 3 * 49)
    assert outlier_fence(torch.tensor([2.0])) == 12
