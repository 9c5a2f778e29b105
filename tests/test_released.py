"""What was written against release 8d02534 keeps working. Its fixtures are never edited.

They are the examples of its manual, and a record of its signatures, config keys and flags.
"""

import json
from functools import reduce
from importlib import import_module
from inspect import signature

import pytest
import typer

from cnf.cli.app import app
from cnf.config.loading import all_keys
from cnf.config.root import Config
from tests.manual import (
    blocks,
    found,
    load_configs,
    read,
    readers_folder,  # noqa: F401
    run_commands,
    run_python,
)

PAGES = found("tests/fixtures/release/*.txt")
INTERFACE = json.loads(read("tests/fixtures/release/interface.json"))


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_its_examples_run(page):
    run_python(page)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", ["README", "command-line"])
def test_its_commands_run(page):
    run_commands(f"tests/fixtures/release/{page}.txt")


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_its_configs_are_valid(page):
    load_configs(page)


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_name_still_takes_its_arguments(name):
    package, *parts = name.split(".")
    found = reduce(getattr, parts, import_module(package))
    if (released := INTERFACE["names"][name]) is None:
        return
    positional, required, optional = (released[k].split() for k in ("order", "needs", "takes"))
    now = signature(found)
    assert list(now.parameters)[: len(positional)] == positional
    now.bind_partial(*positional)
    now.bind(**dict.fromkeys(required))
    now.bind(**dict.fromkeys(required + optional))


def test_its_config_keys_remain():
    assert set(INTERFACE["keys"]) <= set(all_keys(Config))


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_its_flags_remain(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(INTERFACE["flags"][command].split()) <= flags
