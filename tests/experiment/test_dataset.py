import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cnf.config.loading import load_config
from cnf.data.dequantize import grid_width
from cnf.errors import InputError, Notice
from cnf.tasks.dataset import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::cnf.errors.Notice")

NORMAL = np.random.default_rng(0).normal(size=2000)


def load(table, bounds=None, seed=0, **keys):
    return load_dataset(load_config({"data": {"path": table, **keys}}).data, bounds or {}, seed)


@pytest.fixture
def rounded():
    return pd.DataFrame({"x": NORMAL, "age": 40 + 5 * NORMAL[::-1].round(), "y": NORMAL.round(1)})


@pytest.mark.parametrize(
    ("values", "width"),
    [
        (NORMAL.round(2), 0.01),
        ((NORMAL + 20).round(2).astype(np.float32).astype(float), 0.01),
        (1e9 + 7 + 25 * NORMAL.round(), 25),
        (((3 * NORMAL).round() / 3).round(4), 1 / 3),
        (((100 * NORMAL).round() / 60).round(6), 1 / 60),
        (np.append(NORMAL.round(1), [0.05, 0.53333, 1.25]), 0.1),
        (np.repeat([0.0, 10, 11], [50, 48, 2]), 1),
        (NORMAL, None),
        (np.where(NORMAL > 2, NORMAL, 0), None),
        (NORMAL.round() + 1e-4 * NORMAL[::-1], None),
    ],
)
def test_a_grid_is_found_only_where_there_is_one(values, width):
    assert grid_width(values) == (width and pytest.approx(width, rel=1e-4))


def test_dequantising_spreads_each_value_evenly_over_its_cell(rounded):
    with pytest.warns(Notice, match="dequantised 'age' by 5, 'y' by 0.1"):
        dataset = load(rounded, dequantize="All")
    noise = dataset.points - rounded.to_numpy()
    assert not noise[:, 0].any()
    for column, width in ((1, 5), (2, 0.1)):
        assert stats.kstest(noise[:, column], stats.uniform(-width / 2, width).cdf).pvalue > 0.01
    corner, extent = dataset.cells(dataset.test)
    assert np.allclose(extent, [0, 5, 0.1])
    assert np.allclose(corner + extent / 2, rounded.iloc[dataset.test])


def test_the_seed_fixes_the_noise_which_leaves_the_split_alone(rounded):
    first, again, other = (load(rounded, seed=seed, dequantize="AGE") for seed in (0, 0, 1))
    assert first.facts["dequantized"] == {"age": 5}
    assert np.array_equal(first.points, again.points)
    assert not np.array_equal(first.points, other.points)
    assert np.array_equal(first.test, load(rounded).test)


def test_noise_of_a_stated_width_stays_inside_the_bounds(rounded):
    lower = rounded.age.min() - 1
    dataset = load(rounded, {"age": (lower, None)}, dequantize={"age": 30})
    corner, extent = dataset.cells(np.arange(len(rounded)))
    assert lower < corner[:, 1].min() < lower + 1e-3
    assert np.allclose((corner + extent)[:, 1], rounded.age + 15)


@pytest.mark.parametrize(
    ("asked", "message"),
    [("x", "no even grid"), ("aeg", "did you mean 'age'"), ({"age": 0}, "widths above 0")],
)
def test_what_cannot_be_dequantised_is_refused(rounded, asked, message):
    with pytest.raises(InputError, match=message):
        load(rounded, dequantize=asked)


def test_discrete_columns_are_named_until_they_are_dequantised(rounded):
    with pytest.warns(Notice, match=r"data\.dequantize.* for 'age' \(\d values\), 'y' \(\d\d "):
        load(rounded)
    with pytest.warns(Notice, match=r"data\.drop for 'y' \(\d\d values\)\.$"):
        load(rounded, dequantize="age")


def test_duplicates_are_reported_and_dropped_before_the_split_on_request(frame):
    frame.loc[0, "a"] = 0.0
    table = pd.concat([frame[:3], frame]).assign(id=range(203), site="north")
    table.iloc[3, 0], table.iloc[5, 3] = -0.0, "south"
    roles = {"drop": "id", "context": "site"}
    with pytest.warns(Notice, match=r"kept 2 duplicate rows of 203 \(row 4, row 5\).*duplicates"):
        assert len(load(table, **roles).points) == 203
    with pytest.warns(Notice, match="left out 2 duplicate rows"):
        dataset = load(table, **roles, duplicates="drop")
    rows = np.concatenate([dataset.training, dataset.validation, dataset.test])
    assert sorted(dataset.table_rows[rows]) == [0, 1, 2, *range(5, 203)]
    assert np.array_equal(dataset.points, table.iloc[dataset.table_rows, :2])


def test_missing_values_cost_their_rows_only_on_request_and_only_in_used_columns(frame):
    table = frame.assign(note=None, site=["none", "some"] * 100)
    table.loc[[1, 7], "a"], table.loc[9, "site"] = np.nan, None
    roles = {"drop": "note", "context": "site"}
    with pytest.raises(InputError, match=r"row 2, column 'a'.*data\.missing"):
        load(table, **roles)
    with pytest.warns(
        Notice, match=r"3 rows of 200 .*2 in 'a', 1 in 'site'\): row 2, row 8, row 10"
    ):
        dataset = load(table, **roles, missing="drop")
    assert np.array_equal(dataset.points, frame.drop([1, 7, 9]))
    assert (dataset.facts["dropped_rows"], dataset.table_rows[1]) == (3, 2)
    with pytest.raises(InputError, match="'note' has no value in any row"):
        load(table, context="site", missing="drop")
