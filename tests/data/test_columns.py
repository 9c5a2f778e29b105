import numpy as np
import pandas as pd
import pytest

from cnf.data.reading import read_table
from cnf.data.selection import find_roles, select_columns
from cnf.data.survey import survey
from cnf.errors import InputError, Notice


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"{row:03}" for row in range(60)],
            "dose": rng.normal(50, 5, 60),
            "a": rng.normal(size=60),
            "site": ["north", "south", "Zürich"] * 20,
            "b": rng.uniform(size=60),
        }
    )


def select(frame, drop=("id",), context=("dose", "site"), bounds=None):
    table = read_table(frame)
    return select_columns(table, *find_roles(table, drop, context), bounds)[:2]


@pytest.mark.filterwarnings("error")
def test_numbers_are_standardised_and_text_is_one_hot(frame):
    columns, points = select(frame)
    context = columns.encode_context(read_table(frame))
    assert np.array_equal(points, frame[["a", "b"]])
    assert np.allclose(context[:, 0], (frame.dose - frame.dose.mean()) / frame.dose.std(ddof=0))
    assert context[:3, 1:].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert columns.describe_context(context[1]) == f"dose = {frame.dose[1]:.4g}, site = south"


def test_later_tables_are_matched_by_name_and_encoded_as_in_training(frame):
    columns, points = select(frame)
    later = frame.loc[[2], ["b", "site", "a", "dose"]].assign(extra="?", site=" zu\u0308rich")
    later = read_table(later.rename(columns={"a": "A "}))
    assert np.array_equal(columns.points(later), points[[2]])
    assert np.array_equal(
        columns.encode_context(later), columns.encode_context(read_table(frame))[[2]]
    )


def test_a_table_without_names_follows_the_training_order(frame):
    columns, points = select(frame)
    for layout in (frame, frame.drop(columns="id")):
        assert np.array_equal(columns.points(read_table(layout.to_numpy())), points)
    with pytest.raises(InputError, match="3 columns without names, and the run needs 4"):
        columns.points(read_table(np.zeros((2, 3))))


def test_a_column_that_differs_in_case_only_does_not_stand_in_for_another(frame):
    frame = frame.rename(columns={"a": "t", "b": "T"})
    columns, points = select(frame)
    assert np.array_equal(columns.points(read_table(frame.iloc[:, ::-1])), points)
    with pytest.raises(InputError, match="no column 't'"):
        columns.points(read_table(frame.drop(columns="t")))


def test_an_unseen_category_is_refused_with_the_nearest(frame):
    columns, _ = select(frame)
    frame.loc[4, "site"] = "nroth"
    with pytest.raises(InputError, match=r"row 5, column 'site'.*did you mean 'north'"):
        columns.encode_context(read_table(frame))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"drop": ["idd"]}, "no column 'idd', which data.drop names; did you mean 'id'"),
        ({}, {"drop": ["id", "site"]}, "'site' is in both"),
        ({}, {"drop": ["id", "a", "b"]}, "No column .* is left"),
        ({}, {"context": []}, "row 1, column 'site'.*data.drop or data.context"),
        ({}, {"bounds": {"a": (0, None)}}, "row .*, column 'a'.*not strictly inside"),
        ({}, {"bounds": {"dose": (0, None)}}, "'dose' has bounds .* but is not modelled"),
        ({"a": 3.0}, {}, "'a' is 3 in every row"),
        ({"a": lambda f: 1e200 * f.a}, {}, "change its unit"),
        ({"c": lambda f: f.a - 2 * f.b + 1}, {}, "'c' is a copy or a linear combination"),
        ({"dose": ["high", *range(59)]}, {}, "row 1, column 'dose': 'high' is not a number"),
        ({"site": [None, *["north"] * 59]}, {}, "row 1, column 'site': the value is missing"),
        ({"site": lambda f: "no. " + f.id}, {}, "too many different texts"),
        ({"c": lambda f: "no. " + f.id}, {}, "'c': 'no. 000' is text.*identifies the rows"),
        ({"a": 3.0, "c": "x", "d": np.nan}, {}, "'a' is 3 .* Nor can 'c', 'd' be modelled"),
        ({"a": lambda f: f.a.mask(f.index == 7)}, {}, "row 8, column 'a'.*is missing"),
    ],
)
def test_columns_without_a_density_are_refused_by_name(frame, change, options, message):
    with pytest.raises(InputError, match=message):
        select(frame.assign(**change), **options)


def test_two_modelled_columns_cannot_share_a_name(frame):
    with pytest.raises(InputError, match="2 columns called 'a'"):
        select(frame.rename(columns={"b": "a"}))


@pytest.mark.parametrize(
    ("change", "options", "notice"),
    [
        ({}, {"drop": []}, "'id' numbers the rows"),
        ({"userId": np.arange(60) ** 2}, {}, "'userId' numbers the rows"),
        ({"a": 1.7e18 + 256 * (np.arange(60) % 5)}, {}, "float64 rounds it to steps of 256"),
        ({"site": ["north", "North"] * 30}, {}, "'North', 'north' as separate"),
        ({"a": lambda f: [*f.a[:-1], f.a[:-1].sum()]}, {"drop": ["id", "b"]}, "row 60 is the sum"),
    ],
)
def test_doubtful_columns_are_pointed_out(frame, change, options, notice):
    with pytest.warns(Notice, match=notice):
        select(frame.assign(**change), **options)


def test_an_index_saved_by_pandas_is_not_modelled(frame, tmp_path):
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "table.csv")
    with pytest.warns(Notice, match="left out the first column"):
        columns, _ = select(tmp_path / "table.csv")
    assert columns.names == ["a", "b"]


@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
@pytest.mark.parametrize("drop", [[], ["x1"]])
def test_an_empty_first_column_keeps_its_place_in_the_names(frame, tmp_path, drop):
    frame[["id", "a", "b"]].assign(id="").to_csv(tmp_path / "t.csv", header=False, index=False)
    columns, points = select(tmp_path / "t.csv", drop, ())
    assert columns.names == ["x2", "x3"]
    assert np.array_equal(points, frame[["a", "b"]])
    assert np.array_equal(columns.points(read_table(tmp_path / "t.csv")), points)


@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_an_empty_first_column_shifts_no_other_in_a_later_table(frame, tmp_path):
    (tmp_path / "t.csv").write_text(",0.5,0.25,7.5\n")
    table = read_table(tmp_path / "t.csv")
    columns, _ = select(frame[["id", "a", "b", "dose"]], ["id", "dose"], ())
    assert columns.points(table).tolist() == [[0.5, 0.25]]
    columns, _ = select(frame[["dose", "a", "b", "id"]], ["id"], ())
    with pytest.raises(InputError, match="begins with an empty column and lacks 'dose'"):
        columns.points(table)


@pytest.mark.parametrize("first", ["7.5", "(7.5)"])
def test_accountants_negatives_are_named_as_such(frame, first):
    frame["a"] = [first, *(f"({row}.5)" for row in range(59))]
    with pytest.raises(InputError, match="minus sign in front"):
        select(frame)
    assert survey(read_table(frame)).columns["drop"]["a"].endswith(".5)'")
