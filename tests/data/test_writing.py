import csv

import numpy as np
import pytest

from cnf.data.reading import read_table
from cnf.data.writing import check_writable, write_table
from cnf.errors import InputError, Notice


def write(path, given, results, **options):
    names = ([name for name, _ in columns] for columns in (given, results))
    write_table(path, *names, [[values for _, values in given + results]], **options)


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("name", ["out.csv", "new/out.tsv", "out.csv.gz", "out.tsv.xz", "o.bz2"])
def test_what_is_written_reads_back_exactly(tmp_path, name, decimal):
    text, values = ["007", 'a, "b";\nc', "Zürich"], np.array([0.1 + 0.2, 1e9 + 1e-6, -1e-300])
    write(tmp_path / name, [("id", text)], [("-x", values)], decimal=decimal)
    table = read_table(tmp_path / name)
    assert table.text(0) == text
    assert np.array_equal(table.numbers(table.index("-x", "was written")), values)


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    risky, harmless = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1"], ["-1.50", "+1e3", "-2,5", "a=b"]
    write(tmp_path / "out.csv", [("=name", risky + harmless)], [])
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == ["'=name", *("'" + cell for cell in risky), *harmless]


def test_a_missing_result_is_an_empty_cell_and_a_taken_name_is_numbered(tmp_path):
    with pytest.warns(Notice, match="'p_2'"):
        write(tmp_path / "out.csv", [("p", ["a", "b"])], [("p", np.array([np.nan, -np.inf]))])
    assert (tmp_path / "out.csv").read_text() == "p,p_2\na,\nb,-inf\n"


def test_an_existing_table_survives_a_refusal_and_a_failed_write(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("precious")
    with pytest.raises(InputError, match="--overwrite"):
        write(path, [], [("x", np.ones(1))])
    with pytest.raises(ValueError, match="shorter"):
        write(path, [("id", ["a", "b"])], [("x", np.ones(1))], overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]
    write(path, [], [("x", np.ones(1))], overwrite=True)
    assert path.read_text() == "x\n1.0\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [("out.xls", "use .csv"), (".", "not a regular file"), ("file/out.csv", "inside")],
)
def test_an_impossible_output_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        check_writable(tmp_path / name, overwrite=True)


def test_a_carriage_return_cannot_begin_a_row_with_a_formula(tmp_path):
    write(tmp_path / "out.csv", [("note", ["a\r=1+1"])], [])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["note"], ["a\n=1+1"]]


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    def parts():
        (tmp_path / "out.csv").write_text("precious")
        yield [np.ones(1)]

    with pytest.raises(InputError, match="already exists"):
        write_table(tmp_path / "out.csv", [], ["x"], parts())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]
