"""An error names what its caller can set: a flag, a config's key, or an argument."""

import re
from pathlib import Path

import pytest

import cnf
from cnf.cli import main
from cnf.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::cnf.errors.Notice")

HEADER, FLAG = "level;share;dose;site\n", re.compile(r"(?<!\w)--\w")
TABLES = {
    "missing": HEADER + "1.5;0.5;2;north\n" * 20 + ";0.5;2;north\n",
    "decimal": HEADER + "1,234;1;2;north\n" * 20,
    "separator": "1,5\n2,25\n",
    "header": "2023,2024\n" + "0.5,1\n" * 3,
    "skip_lines": "A title\n1.5,2\n3,4\n",
}


def refusal(call, *arguments, **keywords):
    with pytest.raises(InputError) as error:
        call(*arguments, **keywords)
    return str(error.value)


def failure(command, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(command.split())
    return capsys.readouterr().err


@pytest.mark.parametrize("key", TABLES)
def test_a_tables_option_is_named_as_the_caller_sets_it(saved, capsys, key):
    Path("in.csv").write_text(TABLES[key])
    Path("fit.yaml").write_text("data: {path: in.csv, context: [dose, site]}")
    said = failure("evaluate saved in.csv", capsys)
    assert "--" + key.replace("_", "-") in said
    assert "data." not in said
    for said in (failure("train fit.yaml", capsys), refusal(cnf.train, "fit.yaml")):
        assert f"data.{key}" in said
        assert not FLAG.search(said)
    said = refusal(cnf.Run.open(saved).log_prob, "in.csv")
    assert "data." not in said
    assert not FLAG.search(said)


def test_arguments_are_named_in_python_and_flags_on_the_command_line(saved, quick, capsys):
    assert "as --context" in failure("sample saved -n 1 --out out.csv", capsys)
    assert "as `context`" in refusal(cnf.Run.open(saved).sample, 1)
    assert "another `out`, or pass overwrite=True" in refusal(cnf.train, quick(), saved)
    assert "`cnf train` wrote" in failure("plot absent", capsys)
    assert "`cnf.train` wrote" in refusal(cnf.load, "absent")
