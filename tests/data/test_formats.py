"""Workbooks and Parquet files."""

import datetime
import sys
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from cnf.data.options import TableFormat, format_set_by
from cnf.data.reading import read_table
from cnf.data.writing import PassedColumns, check_writable, write_table
from cnf.errors import InputError, Notice

DAY = datetime.datetime(2024, 2, 1)
ROWS = [["id", "day", "x", "n"], ["007", DAY, 1.234, 3], ["008", DAY, -2, None]]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("in.xlsx")
    return "in.xlsx"


def copied(source, out, numeric=()):
    table = read_table(source)
    passed = PassedColumns(table, range(len(table.names)), numeric, out)
    write_table(out, table.names, [], (list(passed.of(part)) for part in table.parts()))
    return out


def test_a_sheet_is_found_below_titles_and_beside_empty_columns():
    rows = [["Survey"], [], [None, "Rows", 2], *([None, *row] for row in ROWS)]
    with pytest.warns(Notice, match="title or comment on row 1, 3"):
        table = read_table(workbook(data=rows, empty=[]))
    assert (table.names, table.text(0)) == (ROWS[0], ["007", "008"])
    assert table.numbers(2).tolist() == [1.234, -2]
    with pytest.raises(InputError, match="sheet 'data', row 6, column 'n': the value is missing"):
        table.numbers(3)
    assert len(read_table("in.xlsx", TableFormat(skip_lines=4, header=False))) == 2


@pytest.mark.parametrize("typed", [["1.234", "-2"], ["1,234", "-2,0"], [" 1.234 ", -2]])
def test_numbers_that_a_sheet_holds_as_text_are_read(typed):
    table = read_table(workbook(data=[["x"], *([cell] for cell in typed)]))
    assert table.numbers(0).tolist() == [1.234, -2]


def test_an_error_in_a_sheet_is_named_and_not_taken_for_a_missing_value():
    with pytest.raises(InputError, match="row 3, column 'x': '#DIV/0!' is not a number"):
        read_table(workbook(data=[["x"], [1.5], ["#DIV/0!"], [2], [3]])).numbers(0)


def test_a_choice_of_sheets_is_the_users_unless_only_one_has_numbers():
    with pytest.warns(Notice, match="read sheet 'data'"):
        assert read_table(workbook(notes=[["Read me"]], data=ROWS)).names == ROWS[0]
    with (
        pytest.raises(InputError, match=r"sheets 'May', 'June'; set data\.sheet"),
        format_set_by("keys"),
    ):
        read_table(workbook(May=ROWS, June=[["y"], [5]]))
    for sheet in ("june", "2"):
        assert read_table("in.xlsx", TableFormat(sheet=sheet)).names == ["y"]
    with pytest.raises(InputError, match="did you mean 'June'"):
        read_table("in.xlsx", TableFormat(sheet="Juni"))


def test_a_sheet_keeps_its_types_on_the_way_through(tmp_path):
    out = copied(workbook(data=ROWS), tmp_path / "out.xlsx")
    assert [list(row) for row in openpyxl.load_workbook(out).active.values] == ROWS
    out = copied("in.xlsx", tmp_path / "out.parquet")
    assert [list(row.values()) for row in parquet.read_table(out).to_pylist()] == ROWS[1:]


def test_text_in_a_sheet_is_never_a_formula_an_error_or_a_rounded_number(tmp_path):
    text = ["=1+1", "#N/A", "007", "@A1", "bell\a"]
    columns = [text, pd.Series([10**17 + 1] * 5), np.array([np.nan, -np.inf, 1, 2, 3])]
    write_table(tmp_path / "out.xlsx", ["=name", "long"], ["p"], [columns])
    names, long, p = openpyxl.load_workbook("out.xlsx").active.columns
    assert [cell.value for cell in names] == ["=name", *text[:-1], "bell_x0007_"]
    assert {cell.data_type for cell in names} == {"s"}
    assert long[1].value == "100000000000000001"
    assert [cell.value for cell in p] == ["p", None, "-inf", 1, 2, 3]


def test_characters_that_xml_forbids_are_escaped_as_excel_does(tmp_path):
    write_table(tmp_path / "out.xlsx", ["a\uffff"], [], [[["b\ufffe", "c\ud800", "\ufffd😀"]]])
    (column,) = openpyxl.load_workbook("out.xlsx").active.columns
    assert [cell.value for cell in column] == ["a_xFFFF_", "b_xFFFE_", "c_xD800_", "\ufffd😀"]


def test_text_too_long_for_a_cell_is_refused_and_not_cut(tmp_path):
    with pytest.raises(InputError, match="too long"):
        write_table(tmp_path / "out.xlsx", ["note"], [], [[["x" * 40_000]]])
    assert not list(tmp_path.iterdir())


def test_text_becomes_a_number_only_if_nothing_is_lost_or_the_run_reads_it_as_one(tmp_path):
    (tmp_path / "in.csv").write_text("id,part,n,y,x\n007,1.10,1,0.5,1.50\n8,1.2,,2,1E2\n")
    out = copied("in.csv", tmp_path / "out.parquet", numeric=[4])
    assert parquet.read_table(out).to_pydict() == {
        "id": ["007", "8"],
        "part": ["1.10", "1.2"],
        "n": [1, None],
        "y": [0.5, 2],
        "x": [1.5, 100],
    }


def test_parquet_keeps_its_types_and_values_on_the_way_through(tmp_path):
    rows = 1500
    given = pa.table(
        {
            "id": [None, *range(2**60, 2**60 + rows - 1)],
            "day": [DAY.date()] * rows,
            "x": pa.array(np.arange(rows) / 8, pa.float32()),
            "site": pa.array(["north"] * (rows - 1) + ["south"]).dictionary_encode(),
            "tags": [["a", "b"]] * rows,
            "price": [Decimal("1.250")] * rows,
            "note": [None] * rows,
        }
    )
    parquet.write_table(given, "in.parquet", row_group_size=600)
    for table in (read_table("in.parquet"), read_table(given.select([0, 1, 2, 3]))):
        assert np.array_equal(table.numbers(2), np.arange(rows) / 8)
        assert table.is_text(3)
    assert set(read_table("in.parquet").numbers(5)) == {1.25}
    out = copied("in.parquet", tmp_path / "out.parquet")
    assert parquet.read_table(out).to_pydict() == given.to_pydict()
    assert read_table(copied("in.parquet", tmp_path / "out.csv")).cell(2, 0) == str(2**60 + 1)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("in.parquet", "pyarrow.parquet", "parquet"), ("in.xlsx", "openpyxl", "excel")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    write_table(tmp_path / name, [], ["x"], [[np.ones(1)]])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"Reading {name} needs .*\[{extra}\]"):
        read_table(name)
    with pytest.raises(InputError, match=rf"Writing .*\[{extra}\]"):
        check_writable(tmp_path / name, overwrite=True)


def test_a_doubtful_decimal_mark_in_a_column_that_only_passes_through_stops_nothing(tmp_path):
    (tmp_path / "in.csv").write_text("a;b;code\n0,5;0.25;1.234\n")
    out = copied("in.csv", tmp_path / "out.parquet")
    assert parquet.read_table(out).to_pylist() == [{"a": "0,5", "b": 0.25, "code": 1.234}]


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="Parquet had no views")
def test_a_parquet_column_of_string_views_is_text(tmp_path):
    sites = ["north", None, "a name that is too long to be inlined"]
    parquet.write_table(pa.table({"site": pa.array(sites, pa.string_view())}), "in.parquet")
    table = read_table("in.parquet")
    assert (table.is_text(0), table.text(0)) == (True, [sites[0], "", sites[2]])
    out = copied("in.parquet", tmp_path / "out.parquet")
    assert parquet.read_table(out).to_pydict() == {"site": sites}


def test_a_parquet_file_of_categories_alone_is_read():
    pd.DataFrame({"site": pd.Categorical(["b", "a"])}, index=[7, 3]).to_parquet("in.parquet")
    table = read_table("in.parquet")
    assert (table.names, table.text(0)) == (["site"], ["b", "a"])


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        (pa.table({"x": np.zeros(0)}), "is empty"),
        (pa.table([[1], [2]], ["x", "x"]), "2 columns called 'x'"),
    ],
)
def test_a_parquet_file_that_is_no_table_says_why(given, fault):
    parquet.write_table(given, "in.parquet")
    with pytest.raises(InputError, match=fault):
        read_table("in.parquet")


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 27, reason="Parquet may lack list views")
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (lambda: pa.list_view(pa.int64()), [1, 2]),
        (lambda: pa.large_list_view(pa.string_view()), ["a"]),
        (lambda: pa.list_(pa.string_view()), ["a"]),
        (lambda: pa.struct([("page_view", pa.string_view())]), {"page_view": "a"}),
        (lambda: pa.map_(pa.string(), pa.string_view()), [("a", "b")]),
    ],
)
def test_arrows_views_are_read_at_any_depth(tmp_path, kind, value):
    given = pa.table({"x": [0.5, 1.5, 2.5], "tags": pa.array([value, None, value], kind())})
    parquet.write_table(given, "in.parquet")
    for table in (read_table("in.parquet"), read_table(given)):
        assert table.take(np.array([0, 2])).text(1) == [str(value)] * 2
    out = copied("in.parquet", tmp_path / "out.parquet")
    assert parquet.read_table(out).to_pydict() == given.to_pydict()


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 27, reason="Parquet may lack such JSON")
def test_an_extension_that_is_stored_as_views_is_text(tmp_path):
    tags = pa.array(["{}", "[1]"], pa.json_(pa.string_view()))
    parquet.write_table(pa.table({"x": [1, 2], "tags": tags}), "in.parquet")
    assert copied("in.parquet", tmp_path / "out.csv").read_text() == "x,tags\n1,{}\n2,[1]\n"


@pytest.mark.parametrize(
    "until",
    [
        pa.array([0, 2**31 - 1], pa.date32()),  # a database's infinity
        pa.array([0, 2**62], pa.timestamp("us")),
        pa.array([0, 10**17], pa.duration("s")),
        pa.array([[], [2**31 - 1]], pa.list_(pa.date32())),
    ],
)
def test_a_date_that_python_cannot_hold_passes_to_parquet_and_is_named_elsewhere(tmp_path, until):
    parquet.write_table(given := pa.table({"x": ["0,5", "2"], "until": until}), "in.parquet")
    assert read_table("in.parquet").numbers(0).tolist() == [0.5, 2]
    assert parquet.read_table(copied("in.parquet", tmp_path / "out.parquet")).equals(given)
    for name in ("out.csv", "out.xlsx"):
        with pytest.raises(InputError, match="'until' has a date outside the years 1 to 9999"):
            copied("in.parquet", tmp_path / name)
