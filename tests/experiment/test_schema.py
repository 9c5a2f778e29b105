import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

import cnf
from cnf.cli.init import examples
from cnf.config.json_schema import config_schema
from cnf.config.loading import all_keys, dump_config, load_config
from cnf.config.root import Config
from cnf.errors import InputError
from cnf.tasks import TASKS
from scripts.config_reference import with_current_reference

ROOT = Path(__file__).parents[2]
TOY = "data: {toy: moons}\n"
EDITOR = jsonschema.Draft7Validator(config_schema())

AS_TYPED = [
    "data: t.csv\nobjective:\ntrain:",
    "data: {path: t.csv, drop: [no, 007, 1.50], context: site, header: No, sheet: 2024}",
    "data: {path: t.csv, drop: , dequantize: {age: 1e0}, duplicates: DROP, header: 1}",
    "data: {path: t.csv, dequantize: [a, 7]}",
    "data: {toy: Eight Gaussians, dequantize: all, rows: 1e3}",
    TOY + "model: {activation: SiLU, hidden: 32, transform: Whiten, affine: 'true'}",
    TOY + "model: {transform: {positive: a, bounded: {b: [-inf, 1e3], c: [0, null]}}}",
    TOY + "solver: {method: Tsit5, rtol: 1e-3, steps: null}\ntrace: Hutch++",
    TOY + "solver: {steps: AUTO}\ntrain: {steps: 2e3, batch_size: 1_024, compile: Auto}",
    "model: {dim: 2, base: 'mine.py:start'}\nobjective: {kind: ground-state, potential: Quartic}",
    "model: {dim: 1}\nobjective: {kind: fokker_planck, drift: 'a.py:b', diffusion: [[1e-1]]}",
]


def load(text):
    Path("config.yaml").write_text(text, encoding="utf-8")
    config = load_config("config.yaml")
    size = (1000, 2) if config.data else ()
    return TASKS[config.objective.kind].resolve(config, *size)


def test_the_schema_is_valid():
    EDITOR.check_schema(EDITOR.schema)


@pytest.mark.parametrize("text", [*AS_TYPED, *examples().values()], ids=lambda text: text[-30:])
def test_an_editor_accepts_what_the_reader_accepts_and_what_a_run_saves(text):
    EDITOR.validate(yaml.safe_load(text))
    EDITOR.validate(yaml.safe_load(dump_config(load(text), Path())))


@pytest.mark.parametrize(
    "fault",
    [
        "trian: {}",
        "train: {stpes: 5}",
        "train: {steps: many}",
        "train: {steps: 0}",
        "train: {steps: 1.5}",
        "train: {momentum: 1}",
        "train: {compile: maybe}",
        "train: 5",
        "trace: exakt",
        "model: {activation: relu}",
        "model: {hidden: []}",
        "model: {hidden: [8, wide]}",
        "model: {blocks: 1001}",
        "model: {base: {kind: gaussian, maen: 1}}",
    ],
)
def test_an_editor_marks_what_the_reader_refuses(fault):
    assert not EDITOR.is_valid(yaml.safe_load(TOY + fault))
    with pytest.raises(InputError):
        load(TOY + fault)


def test_every_key_is_described():
    for key in all_keys(Config):
        schema = EDITOR.schema
        for part in key.split("."):
            schema = schema["properties"][part]
        assert schema["description"], key


def test_the_manuals_reference_is_current():
    page = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert page == with_current_reference(page), "run the command that the page names"
    assert [key for key in all_keys(Config) if f"`{key}`" not in page] == []


@pytest.mark.usefixtures("no_figures")
@pytest.mark.filterwarnings("ignore::cnf.errors.Notice")
def test_the_reference_prints_the_defaults_that_a_run_gets():
    rows = np.random.default_rng(0).normal(size=(624, 2))  # 500 to train on
    config = cnf.train({"data": {"path": rows}, "train": {"steps": 1}}).config
    page = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    printed = dict(re.findall(r"^\| `(\w+\.\w+)` \| `([^`]*)` \|", page, re.MULTILINE))
    del printed["train.steps"], printed["train.compile"]
    assert {"solver.method", "train.learning_rate", "model.hidden"} <= printed.keys()
    for name, default in printed.items():
        section, key = name.split(".")
        if section != "objective" or key in config[section]:
            assert config[section][key] == yaml.safe_load(default), name
