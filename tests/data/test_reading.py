import bz2
import gzip
import io
import lzma
import os
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cnf.data import files
from cnf.data.layout import parse_delimited
from cnf.data.options import TableFormat, format_set_by
from cnf.data.reading import read_table
from cnf.data.table import BLOCK_ROWS
from cnf.errors import InputError, Notice

CLEAN = "id,größe,mass\n007,1.75,1070.5\n008,-1.5,55.25\n009,2,82\n"
VALUES = [[1.75, 1070.5], [-1.5, 55.25], [2, 82]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **form):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, TableFormat(**form))

    return read


def numbers(table, names=None):
    indices = [table.index(n, "is read") for n in names] if names else range(len(table.names))
    return np.column_stack([table.numbers(index) for index in indices]).tolist()


def assert_clean(table):
    assert numbers(table, ["größe", "mass"]) == VALUES
    assert [cell.strip() for cell in table.text(table.index("id", "is read"))] == [
        "007",
        "008",
        "009",
    ]
    assert len(table.names) == 3


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "runs of spaces": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n   "),
    "spaces around separators": CLEAN.replace(",", " , "),
    "quoted header": CLEAN.replace("id,größe,mass", '"id" , "größe","mass" '),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "decimal commas": EUROPEAN,
    "decimal commas between spaces": EUROPEAN.replace(";", " "),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands commas": CLEAN.replace("1070.5", '"1,070.5"'),
    "thousands points": EUROPEAN.replace("1070", "1.070"),
    "thousands spaces": EUROPEAN.replace("1070", "1\u202f070"),
    "exponents": CLEAN.replace("1.75", "175E-002").replace("82", "0.82D+02"),
    "typographic digits": CLEAN.replace("-", "\u2212").replace("82", "\uff18\uff12"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "other letter case": CLEAN.replace("mass", "Mass"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the rows only": CLEAN.replace("\n", ",\n").replace("mass,", "mass"),
    "leading separators": "," + CLEAN.replace("\n", "\n,"),
    "excel's separator line": "sep=;\n" + EUROPEAN,
    "header in a comment": "# " + CLEAN.replace(",", " "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "trailing nulls": CLEAN + "\0" * 512,
    "fast bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SAME)
def test_a_table_reads_the_same_however_it_was_saved(read, kind):
    assert_clean(read(SAME[kind]))


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("Survey of 2024\n\n" + CLEAN, "on line 1"),
        ("Survey,,\nRows,3,\n" + CLEAN, "on line 1, 2"),
        (",body,body\n" + CLEAN, "on line 1"),
        ("# by me, today\n" + CLEAN + "# end\n", "on line 1, 6"),
        (CLEAN.replace("009", "# 010,1,2\n009"), "on line 4"),
        ("```csv\n" + CLEAN + "```\n", "on line 1, 6"),
        (CLEAN.encode("latin-1"), "Latin-1"),
    ],
)
def test_whatever_is_skipped_or_guessed_is_announced(read, content, notice):
    with pytest.warns(Notice, match=notice):
        assert_clean(read(content))


def test_a_table_without_a_header_keeps_its_first_row(read):
    with pytest.warns(Notice, match="no header"):
        table = read("1.5 2\n3 4\n")
    assert (table.names, numbers(table)) == (["x1", "x2"], [[1.5, 2], [3, 4]])


@pytest.mark.parametrize(
    "comment",
    [
        *("# Created in 2026", "# seed 42 0.5", "## Created in 2026", "#\tCreated\tin\t2026"),
        *("#Created on 26 December", "# 2026 12 26", "#0.5 1.5 2.5 3.5"),
        *("% Created in 2026", "%% second run", "// seed 42 0.5", "! 0.5 1.5 2.5 3.5"),
    ],
)
@pytest.mark.parametrize("place", [0, 2, 400])
@pytest.mark.filterwarnings("ignore:.*has no header")
def test_a_comment_with_as_many_words_as_there_are_columns_is_skipped(read, comment, place):
    lines = ["0.5 1.5 2.5 3.5"] * 400
    lines.insert(place, comment)
    with pytest.warns(Notice, match=f"comment on line {place + 1}"):
        table = read("\n".join(lines))
    assert numbers(table) == [[0.5, 1.5, 2.5, 3.5]] * 400


@pytest.mark.parametrize("text", ["#seed=1\nx\n0.5\n1.5\n", "#Two runs\nx y\n0.5 1\n1.5 2\n"])
def test_a_comment_as_wide_as_the_header_below_it_is_skipped(read, text):
    with pytest.warns(Notice, match="comment on line 1"):
        assert numbers(read(text), ["x"]) == [[0.5], [1.5]]


@pytest.mark.parametrize("code", ["#N/A", "#DIV/0!", "#WERT!", "#12", "####"])
def test_a_code_among_numbers_begins_a_row(read, code):
    assert read(f"x,y\n{code},0.5\n" + "1.5,2\n" * 9).cell(0, 0) == code


@pytest.mark.parametrize("text", ["% fat,x\n1,0.5\n% second day\n2,1.5\n", "% x\n1 0.5\n2 1.5\n"])
@pytest.mark.filterwarnings("ignore:.*comment on line 3")
def test_a_header_may_begin_with_a_percent_sign(read, text):
    table = read(text)
    assert (table.names[0][0], numbers(table)) == ("%", [[1, 0.5], [2, 1.5]])


def test_a_lone_hash_among_symbols_begins_a_row(read):
    table = read("mark site x\n# north 0.5\n* south 1.5\n# east 2.5\n")
    assert (table.text(0), numbers(table, ["x"])) == (["#", "*", "#"], [[0.5], [1.5], [2.5]])


def test_rows_that_begin_with_a_hash_are_not_comments(read):
    table = read("#,x\n#1,0.5\n#N/A,1.5\n3,2.5\n")
    assert table.names == ["#", "x"]
    assert numbers(table, ["x"]) == [[0.5], [1.5], [2.5]]


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ("x\n1,5\n2,25\n", "x", [1.5, 2.25]),
        ("a;b;c;x\nu;v;w;1,5\nu;v;w;2,5\n", "x", [1.5, 2.5]),
        ("tags,x\na;b,1.5\nc;d,2.5\n", "x", [1.5, 2.5]),
        ("place,x\nRoom 123456 East,1.5\nRoom 654321 West,2\n", "x", [1.5, 2]),
        ('note,x\n"a, ""b""\nc",1.5\nd,2\n', "x", [1.5, 2]),
        ("x;y\n1,234;0,5\n2,345;1,5\n", "x", [1.234, 2.345]),
        ('x,y\n"1,234",0.5\n"2,345",1.5\n', "x", [1234, 2345]),
        ("x;y\n1.234;7\n2.345;8\n", "x", [1.234, 2.345]),
        ("x\n1000000000.001\n0.30000000000000004\n", "x", [1000000000.001, 0.1 + 0.2]),
    ],
)
def test_the_rest_of_a_table_settles_what_one_line_leaves_open(read, content, column, expected):
    assert numbers(read(content), [column]) == [[value] for value in expected]


def test_a_table_of_text_alone_has_a_header(read):
    assert read("site\nNew York\nSan Remo\n").text(0) == ["New York", "San Remo"]
    assert read("site,kind\nnorth,a\n").names == ["site", "kind"]


def test_columns_numbered_by_pandas_are_not_a_row(read):
    frame = pd.DataFrame(np.arange(8).reshape(4, 2) + 0.5)
    with pytest.warns(Notice, match="numbers the columns"):
        assert numbers(read(frame.to_csv(index=False))) == frame.to_numpy().tolist()


@pytest.mark.parametrize(
    ("content", "message", "form", "expected"),
    [
        ("x;y\n1,234;7\n", "line 2, column 'x'.*--decimal", {"decimal": "comma"}, [[1.234, 7]]),
        ("x;y\n1.234;0,5\n", "line 2, column 'x'.*--decimal", {"decimal": ","}, [[1234, 0.5]]),
        ("1,5\n2,25\n", "--separator", {"separator": ";", "header": False}, [[1.5], [2.25]]),
        ("2023,2024\n" + "0.5,1\n" * 3, "line 1.*--header", {"header": True}, [[0.5, 1]] * 3),
        ("x,2024\n0.5,1\n0.5,1\n", "line 1.*--header", {"header": True}, [[0.5, 1]] * 2),
        ("Title\nx\n1.5\n2.5\n", "line 2.*'x'", {"skip_lines": 1}, [[1.5], [2.5]]),
        ("A title\n1.5,2\n3,4\n", "--skip-lines", {"skip_lines": 1}, [[1.5, 2], [3, 4]]),
    ],
)
@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_an_ambiguous_table_is_refused_until_an_option_settles_it(
    read, content, message, form, expected
):
    with pytest.raises(InputError, match=message), format_set_by("flags"):
        numbers(read(content))
    assert numbers(read(content, **form)) == expected


@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *(
            (name, e)
            for name in ("Δt", "ÉÈÊ", "масса")
            for e in ("utf-8", "utf-16-le", "utf-16-be")
        ),
        ("ÅÄÖ", "cp1252"),
        ("€", "cp1252"),
    ],
)
def test_a_short_table_keeps_names_that_do_not_look_like_prose(read, name, encoding):
    table = read(f"b|{name}\r\n-41.7|139.25\r\n".encode(encoding))
    assert (table.names, numbers(table)) == (["b", name], [[-41.7, 139.25]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_for_the_encoding_cuts_no_character_in_two(read, encoding):
    site = "😀" * 50
    assert set(read(("site,x\n" + f"{site},1.5\n" * 7000).encode(encoding)).text(0)) == {site}


def test_one_accent_after_megabytes_of_ascii_settles_the_encoding(read):
    with pytest.warns(Notice, match="Latin-1"):
        table = read(("note,x\n" + f"{'a' * 1000},1.5\n" * 3000 + "é,2\n").encode("cp1252"))
    assert table.cell(3000, 0) == "é"


@pytest.mark.parametrize(
    ("early", "late", "encoding"),
    [
        ("ü".encode(), b"\xe9", "cp1252"),
        (b"\x80", b"\x81", "latin-1"),
        ("Á".encode(), b"\x80", "latin-1"),  # the first holds a byte that cp1252 lacks
    ],
)
def test_one_byte_after_megabytes_of_other_accents_settles_the_encoding(
    read, early, late, encoding
):
    rows = [b"a" * 500] * 200 + [early * 500] * 3000 + [b"a" * 500] * 200 + [late]
    with pytest.warns(Notice, match="Latin-1"):
        table = read(b"note,x\n" + b"".join(row + b",1.5\n" for row in rows))
    assert table.text(0) == [row.decode(encoding) for row in rows]


@pytest.mark.filterwarnings("error")
def test_utf_8_with_little_ascii_is_not_taken_for_latin_1(read, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 70_000)
    assert set(read("site,xy\n" + "東京都,1\n" * 40_000 + "大阪,2\n").text(0)) == {"東京都", "大阪"}


def test_latin_1_that_is_also_valid_utf_16_is_read_as_latin_1(read):
    with pytest.warns(Notice, match="Latin-1"):
        table = read("Á,za\r?,47.5\rñ,2.5\r".encode("latin-1"))
    assert (table.names, numbers(table, ["za"])) == (["Á", "za"], [[47.5], [2.5]])


def test_compression_is_told_by_content_and_not_by_name(tmp_path):
    (tmp_path / "plain.csv.gz").write_bytes(CLEAN.encode())
    (tmp_path / "other.csv.gz").write_bytes(bz2.compress(CLEAN.encode()))
    for path in tmp_path.iterdir():
        assert_clean(read_table(path))


def test_a_stated_encoding_is_used(read):
    assert read("масса\n1.5\n".encode("cp1251"), encoding="cp1251").names == ["масса"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("# nothing\n", "only comments"),
        ("x,y\n1.5,2\n\n3,\n", "line 4, column 'y': the value is missing"),
        ("x,y\n1.5,2\nNaN,4\n", "line 3, column 'x': the value is missing"),
        ("x,y\nNaN,NaN\n1.5,2\n3,4\n", "line 2, column 'x': the value is missing"),
        ("NaN,NaN\n1.5,2\n3,4\n", "line 1, column 'x1': the value is missing"),
        ("x,y\n1.5,2\n3,-inf\n", "line 3, column 'y': '-inf' is not finite"),
        ("x,y\n1.5,2\n3,1_2\n", "'1_2' is not a number"),
        ("x,y\n1.5,2\n3,10²\n", "'10²' is not a number"),
        ("x,y\n1.5,2\n3,12 kg\n", "'12 kg' is not a number"),
        ("x,y\n1.5,2\n3,(4.5)\n", "line 3.*minus sign in front"),
        ("x,y\n1.5,2\n3,4.5-\n", "line 3.*minus sign in front"),
        ("x,y\n1.5,\n3,\n", "'y' has no value in any row"),
        ("x,y\nm,kg\n1.5,2\n3,4\n", "line 2.*units"),
        ("x;y\n1,5;2\n2,5;2\n3.5;4\n", "line 4.*another decimal mark"),
        ("x,y\n1.5,2\n3\n5,6\n7,8\n", "line 3 has 1 field where the table has 2"),
        ("x,y\n1.5,2\n3,4,5\n5,6\n7,8\n", "line 3 has 3 fields"),
        ("x,y\n3,4,5\n1.5,2\n5,6\n7,8\n", "line 2 has 3 fields"),
        ('x,y\n1.5,2\n3,"4\n5,6\n', "line 3: a quoted field"),
        ('x,y\n1.5,2\n3,"4"5\n', "line 3: a quoted field"),
        pytest.param("x,y\n1.5," + "a" * 200_000, "line 2: a field runs past", id="long field"),
        ("id,x\na,1.5\nb,2\nTotal,3.5\n", "line 4.*totals"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged archive"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:10] + b"\xff" * 40, "damaged archive"),
        (CLEAN.encode("utf-8-sig") + b"\xe9,1,2", "save it again as UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "save it again as UTF-8"),
        (b"PAR1\x15\x04", "Parquet"),
        (bytes(range(256)), "not a text file"),
    ],
)
@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_a_fault_is_named_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        numbers(read(content))


def test_a_path_that_is_not_a_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no file .*absent\.csv"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_table(tmp_path)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def test_numpy_files_are_read_and_never_unpickled(read):
    array = np.array(VALUES)
    assert numbers(read(saved(np.save, array.astype(">f8")))) == VALUES
    assert numbers(read(saved(np.savez, rows=array))) == VALUES
    assert numbers(read(saved(np.savez, b=array[:, 1], a=array[:, 0])), ["a", "b"]) == VALUES
    assert numbers(read(saved(np.save, np.rec.fromarrays(array.T, names="a,b"))), "ab") == VALUES
    with pytest.raises(InputError, match="Python objects"):
        read(saved(np.save, np.array([{}])))
    with pytest.raises(InputError, match=r"x \(3, 2\), y \(3,\)"):
        read(saved(np.savez, x=array, y=array[:, 0]))


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_a_zip_archive_is_read_if_it_holds_one_file(read):
    assert_clean(read(zipped(table=CLEAN)))
    with pytest.raises(InputError, match="an archive of a, b"):
        read(zipped(a=CLEAN, b=CLEAN))
    with pytest.raises(InputError, match="damaged archive"):
        read(zipped(table=CLEAN)[:-30])
    with pytest.raises(InputError, match="damaged workbook"):
        read(zipped(**{"xl/workbook.xml": "<workbook/>"}))


@pytest.mark.parametrize(
    "source",
    [
        VALUES,
        np.array(VALUES),
        torch.tensor(VALUES, requires_grad=True),
        pd.DataFrame(VALUES, columns=["a", "b"], index=[7, 7, 3]),
        pd.DataFrame(VALUES).astype("Float64"),
        pd.DataFrame(VALUES).astype(str),
        {"a": [1.75, -1.5, 2], "b": torch.tensor([1070.5, 55.25, 82])},
    ],
)
def test_tables_in_memory_are_read(source):
    assert numbers(read_table(source)) == VALUES


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.zeros((0, 2)), "is empty"),
        ([[1, 2], [3]], "unequal length"),
        (np.array([1 + 2j]), "not a number"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "row 2, column 'x1': the value is missing"),
        (pd.DataFrame({"a": [1, None]}, dtype="Int64"), "row 2, column 'a': the value is missing"),
    ],
)
def test_faults_in_memory_are_named(source, message):
    with pytest.raises(InputError, match=message):
        numbers(read_table(source))


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e12, 1e12)] * 2), min_size=1, max_size=6),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|."]),
)
def test_numbers_come_back_exactly_in_every_dialect(rows, dialect):
    separator, decimal = dialect
    lines = [["a", "b"], ["0.5", "0.25"], *(map(repr, row) for row in rows)]
    text = "\n".join(separator.join(line).replace(".", decimal) for line in lines)
    table = parse_delimited(io.StringIO(text), "table", TableFormat())
    assert numbers(table)[1:] == [list(row) for row in rows]


def test_a_pipe_is_read_and_an_endless_line_is_not(read, monkeypatch):
    source, sink = os.pipe()
    with os.fdopen(sink, "wb") as file:
        file.write(gzip.compress(CLEAN.encode()))
    with os.fdopen(source):
        assert_clean(read_table(f"/dev/fd/{source}"))
    monkeypatch.setattr(files, "LONGEST_LINE", 100)
    with pytest.raises(InputError, match="a line of over 100 characters"):
        read(gzip.compress(b"1" * 1000))


LONG = np.random.default_rng(0).normal(size=(3 * BLOCK_ROWS + 5, 2))


def long_text(last_line=""):
    return "x,y\n" + "".join(f"{x!r},{y!r}\n" for x, y in LONG.tolist()) + last_line


def test_rows_and_lines_keep_their_places_across_blocks_on_disk(read, monkeypatch):
    monkeypatch.setattr("cnf.data.table._MOST_BYTES_IN_MEMORY", 100)
    with pytest.warns(Notice, match="comment on line 3080"):
        table = read(long_text("\n# one more\n1,2\n"))
    assert numbers(table) == [*LONG.tolist(), [1, 2]]
    some = table.take(np.array([3, BLOCK_ROWS, len(LONG)]))
    assert numbers(some) == [*LONG[[3, BLOCK_ROWS]].tolist(), [1, 2]]
    assert some.row_names(np.arange(3)) == "line 5, line 1026, line 3081"


@pytest.mark.parametrize(
    ("last_line", "message"),
    [("1,x", "line 3079, column 'y'"), ("1", "line 3079 has 1 field"), ("1,2,3", "3079 has 3")],
)
def test_a_fault_far_down_is_named(read, last_line, message):
    with pytest.raises(InputError, match=message):
        numbers(read(long_text(last_line)))


def test_a_late_row_settles_the_decimal_mark_and_the_encoding_for_all(read):
    text = "x;note\n" + "1.234;a\n" * 2 * BLOCK_ROWS + "0,5;größe\n"
    with pytest.warns(Notice, match="Latin-1"):
        table = read(text.encode("latin-1"))
    assert (len(table), table.text(1)[-1]) == (2 * BLOCK_ROWS + 1, "größe")
    assert next(table.parts()).numbers(0)[0] == 1234


def test_a_decimal_mark_does_not_apply_to_numbers_among_text():
    assert numbers(read_table(pd.DataFrame({"x": [1.234, "0,5", "2,5"]}))) == [
        [1.234],
        [0.5],
        [2.5],
    ]


def test_a_line_may_be_longer_than_any_field(read):
    row = ",".join(["0." + "3" * 300] * 500)
    assert numbers(read(f"{row}\n{row}\n", header=False)) == [[1 / 3] * 500] * 2


@pytest.mark.parametrize(("first", "rest", "is_text"), [("1", "A", True), ("A", "1,5", False)])
def test_the_whole_of_a_sorted_column_says_whether_it_is_text(first, rest, is_text):
    cells = [first] * (BLOCK_ROWS + 1) + ["NA"] * BLOCK_ROWS + [rest] * (BLOCK_ROWS + 2)
    assert read_table({"grade": cells}).is_text(0) is is_text


def test_any_row_can_show_that_whole_numbers_are_two_columns(read):
    with pytest.warns(Notice, match="no header"):
        assert numbers(read("1,5\n" * 400 + "2,-3\n"))[-2:] == [[1, 5], [2, -3]]
