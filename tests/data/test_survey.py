import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnf.config.loading import load_config
from cnf.data.reading import read_table
from cnf.data.survey import survey
from cnf.errors import InputError
from cnf.tasks.dataset import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::cnf.errors.Notice")

ROWS = 300
RNG = np.random.default_rng(0)
X, Y, NUMBERS = RNG.normal(size=ROWS), RNG.normal(size=ROWS), range(1000, 1000 + ROWS)


def emptied(values, fraction):
    return pd.Series(values).mask(RNG.random(ROWS) < fraction)


def names(fraction_of_text):
    return [f"obj{n}" if RNG.random() < fraction_of_text else str(n) for n in NUMBERS]


DROPPED = {
    "mostly names": names(0.8),
    "mostly numbers": names(0.2),
    "one name": ["obj999", *map(str, NUMBERS[1:])],
    "grades": RNG.choice(["1", "2", "3", "3+"], ROWS),
    "cabin": emptied(RNG.choice(list("ABC"), ROWS), 0.77),
    "deck": emptied(RNG.choice(list("ABC"), ROWS), 0.4),
    "sparse": emptied(RNG.normal(size=ROWS), 0.6),
    "empty": [None] * ROWS,
    "constant": emptied([1.5] * ROWS, 0.1),
    "total": (X + 2 * Y).round(6),
    "tiny": 1e-200 * RNG.normal(size=ROWS),
    "date": pd.date_range("2026-01-01", periods=ROWS).astype(str),
}
KEPT = {
    "age": emptied(RNG.normal(size=ROWS), 0.2),
    "height": emptied(RNG.normal(size=ROWS), 0.4),
    "weight": emptied(RNG.normal(size=ROWS), 0.4),
    "port": emptied(RNG.choice(list("CQS"), ROWS), 0.02),
    "flag": RNG.integers(2, size=ROWS),
    "visits": RNG.poisson(3, ROWS),
    "coded": [-9999, *RNG.normal(size=ROWS - 1)],
    "coded visits": [-9999, *RNG.poisson(3, ROWS - 1)],
}


def table(*chosen):
    return pd.DataFrame({"x": X, "y": Y} | {name: (DROPPED | KEPT)[name] for name in chosen})


@pytest.mark.parametrize("name", DROPPED)
def test_a_column_of_no_use_is_dropped_and_costs_no_row(tmp_path, name):
    table(name).to_csv(tmp_path / "table.csv", index=False)
    found = survey(read_table(tmp_path / "table.csv"))
    assert (list(found.columns["drop"]), found.incomplete_rows) == ([name], 0)


@pytest.mark.parametrize("name", KEPT)
def test_a_useful_column_is_kept_at_the_cost_of_its_gaps(name):
    found = survey(read_table(frame := table(name)))
    assert (found.columns["drop"], found.incomplete_rows) == ({}, frame[name].isna().sum())


def test_a_product_of_other_columns_is_dropped():
    frame = np.exp(table()).assign(z=np.exp(X + Y)).round(4)
    reasons = survey(read_table(frame)).columns["drop"]
    assert reasons == {"z": "a product or ratio of powers of 'x', 'y'"}


def test_one_mistyped_measurement_is_for_the_user_to_correct():
    with pytest.raises(InputError, match=r"row 1, column 'y': '1\.2\.3' is not a number"):
        survey(read_table(table().assign(y=["1.2.3", *Y[1:]])))


def test_a_rare_name_among_repeated_numbers_need_not_cost_its_rows():
    with pytest.raises(InputError, match=r"'LINE' is not a number.*data\.drop"):
        survey(read_table(table().assign(ticket=["LINE", *(str(n // 2) for n in NUMBERS[1:])])))


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*DROPPED, *KEPT, *KEPT]), unique=True, min_size=3))
def test_a_draft_trains_on_at_least_half_of_the_rows(chosen):
    found = survey(read_table(frame := table(*chosen)))
    keys = {key: list(reasons) for key, reasons in found.columns.items()}
    dataset = load_dataset(
        load_config({"data": {"path": frame, "missing": "drop", **keys}}).data, {}, 0
    )
    rows = len(dataset.points) + dataset.facts["outlier_rows"]
    assert rows == ROWS - found.incomplete_rows >= ROWS / 2
