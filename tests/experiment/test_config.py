from pathlib import Path

import numpy as np
import pytest

from cnf.config.loading import dump_config, load_config
from cnf.config.objectives import ObjectiveConfig
from cnf.data import memory
from cnf.data.toys import TOYS
from cnf.errors import InputError
from cnf.tasks import TASKS
from cnf.tasks.table import LikelihoodTask

ROOT = Path(__file__).parents[2]
TOY = "data: {toy: moons}\n"
QUARTIC = "model: {dim: 1}\nobjective: {kind: ground_state, potential: quartic}\n"


def resolved(config):
    return LikelihoodTask.resolve(config, 1000, 2)


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_values_are_read_as_people_type_them(load):
    text = (
        "data: {path: t.csv, drop: [no, 007, 1.50], context: site}\r\n"
        "model:\r\n  activation:\xa0SiLU\t\r\n  hidden: 32\r\n"
        "solver: {method: Tsit5, rtol: 1e-3}\r\n"
        "trace: Hutch++\r\n"
        "train: {steps: 2e3, batch_size: 1_024, compile: FALSE}\r\n"
        "objective:\r\n"
    )
    config = resolved(load(text.encode("utf-16")))
    assert (config.data.drop, config.data.context) == (["no", "007", "1.50"], ["site"])
    assert (config.model.activation, config.model.hidden) == ("silu", [32])
    assert (config.solver.method, config.solver.rtol) == ("tsit5", 1e-3)
    assert (config.trace.kind, config.trace.probes) == ("hutchplusplus", 2)
    assert (config.train.steps, config.train.batch_size) == (2000, 1024)
    assert config.train.compile is False


def test_a_path_is_relative_to_where_it_was_written(load, tmp_path):
    assert load("data: {path: t.csv}").data.path == str(tmp_path / "t.csv")
    assert load("data: t.csv").data.path == str(tmp_path / "t.csv")
    assert load("data: t.csv", "data.path=a #1.csv").data.path == "a #1.csv"


def test_overrides_reach_into_shorthands_and_take_yaml_values(load):
    config = load(
        TOY + "trace: hutchinson\ntrain: {steps: 5}",
        *("trace.probes=4", "model.hidden=[8, 9]", "train.steps=null", "train.seconds=1e1"),
        *("model.transform.bounded.x1=[-9, null]", "data.separator=,"),
    )
    assert (config.trace.kind, config.trace.probes) == ("hutchinson", 4)
    assert (config.train.steps, config.train.seconds) == (None, 10)
    assert (config.model.hidden, config.data.separator) == ([8, 9], ",")
    assert config.model.transform.bounds == {"x1": (-9, None)}


@pytest.mark.parametrize(
    ("solver", "method", "steps", "adjoint"),
    [
        ("{}", "rk4", "auto", "direct"),
        ("{adjoint: checkpoint}", "rk4", "auto", "checkpoint"),
        ("{steps: 8}", "rk4", 8, "direct"),
        ("midpoint", "midpoint", "auto", "direct"),
        ("{method: tsit5, steps: 3}", "tsit5", 3, "direct"),
        ("dopri5", "dopri5", None, "checkpoint"),
        ("SciPy:RK45", "scipy:RK45", None, "backsolve"),
        ("{rtol: 1e-3}", "tsit5", None, "checkpoint"),
        ("{steps: null}", "tsit5", None, "checkpoint"),
        ("{adjoint: backsolve}", "tsit5", None, "backsolve"),
    ],
)
def test_solver_keys_left_out_suit_those_given(load, solver, method, steps, adjoint):
    chosen = resolved(load(f"{TOY}solver: {solver}")).solver
    assert (chosen.method, chosen.steps, chosen.adjoint) == (method, steps, adjoint)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 5", r"line 3: unknown key 'train\.stpes'; did you mean 'steps'\?"),
        (
            "objective: {kind: ground_state, potential: {knd: quartic}}",
            r"line 2: unknown key 'objective\.potential\.knd'; did you mean 'kind'\?",
        ),
        ("learning_rate: 1", r"line 2: unknown key .* belongs at train\.learning_rate"),
        ("train: {steps:5}", "space after the colon"),
        ("seed: 1\nseed: 2", "line 3: key 'seed' repeats the one on line 2"),
        ("model: {activation: sillu}", "line 2: in model.activation.*did you mean 'silu'"),
        ("model:\n  hidden:\n  - 8\n  - wide", "line 5: model.hidden is 'wide'; make it a whole"),
        ("model: {hidden: []}", "at least one"),
        ("train: {steps: 0}", "train.steps is '0'; make it greater than or equal to 1"),
        ("train: {steps: 2.000}", "thousands point"),
        ("train: {learning_rate: inf}", "a finite number"),
        ("train:\n  batch_size:", "line 3: train.batch_size has no value"),
        ("train: {compile: maybe}", "true or false, or auto"),
        ("train: 5", "train is '5'; make it a group"),
        ("trace: {kind: hutchplusplus, probes: 1}", "line 2.*at least 2 probes"),
        ("trace: {probes: 2}", "exact trace has no probes"),
        ("model: {transform: {bounded: {a: [1, 0]}}}", r"write \[lower, upper\]"),
        ("model: {transform: {bounded: {a: [0]}}}", r"write \[lower, upper\]"),
        ("device: gpu", "use auto, cpu, cuda"),
        ("train:\n\tsteps: 5", "line 3: YAML does not allow a tab"),
        ("model: {hidden: [8\n\n", "line 2: this is not valid YAML"),
        ("seed: !!python/name:os.getcwd ''", "line 2: a config holds plain values"),
        ("seed: &a [*a]", "too deep"),
        ("seed: " + "[" * 600, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_line_and_remedy(load, text, message):
    with pytest.raises(InputError, match=message):
        load(TOY + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no data to fit"),
        ("dta: {toy: moons}", "did you mean 'data'"),
        ("x,y\n1,2", "is not a config"),
        ("data: {toy: moons, path: t.csv}", "either data.path or data.toy"),
        ("data: [a.csv, b.csv]", "give that of one table"),
        ("data: {path: t.csv, rows: 5}", "size of a toy"),
        ("data: {toy: moons, test: 0.5, validation: 0.5}", "no rows to train on"),
    ],
)
def test_a_config_needs_one_source_of_data(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_faulty_override_is_blamed_and_not_the_file(load):
    with pytest.raises(InputError, match=r"^The override 'train\.steps=many'"):
        load(TOY + "train: {steps: 5}", "train.steps=many")
    with pytest.raises(InputError, match=r"^The override 'trian\.steps=5'.*'train'"):
        load(TOY, "trian.steps=5")
    with pytest.raises(InputError, match="write KEY=VALUE"):
        load(TOY, "steps")


def test_a_dict_may_hold_an_array_and_is_left_unchanged():
    array = np.zeros((3, 2))
    source = {"data": {"path": array, "drop": [0]}, "model": {"hidden": (4, 4)}}
    config = load_config(source, ["data.test=0"])
    assert config.data.path is array
    assert (config.data.drop, config.model.hidden) == (["0"], [4, 4])
    assert list(source["data"]) == ["path", "drop"]


@pytest.mark.parametrize(
    "text",
    [
        TOY,
        "data: {path: t.csv, drop: ['null', größe], separator: tab}\ntrace: hutchinson\n"
        "solver: dopri5\nmodel: {transform: {positive: a, bounded: {b: [0, inf]}}}",
    ],
)
def test_a_resolved_config_reads_back_as_itself(load, tmp_path, text):
    config = resolved(load(text))
    assert load(dump_config(config, tmp_path)) == config


@pytest.mark.parametrize("toy", TOYS)
def test_every_toy_has_a_config(toy):
    assert load_config(ROOT / "configs" / f"{toy}.yaml").data.toy == toy


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "x" * 10**6, "over 1,000,000 characters"),
        ("seed: [" + "1," * 200_000 + "]", "yaml has over 100,000 values"),
        ("a: &a " + "x" * 10**5 + "\nb: [" + "*a," * 11 + "]", "line 3: with its aliases"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "line 7: with its aliases",
        ),
        ("a: &a " + "[" * 15 + "]" * 15 + "\nb: " + "[" * 15 + "*a" + "]" * 15, "over 20 levels"),
    ],
    ids=["long", "many values", "repeated text", "nested aliases", "deep through an alias"],
)
def test_a_config_beyond_the_limits_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(TOY + text)


def test_an_alias_stands_for_its_anchor(load):
    config = load("data: {path: t.csv, dequantize: &n [a, b]}\nmodel: {transform: {positive: *n}}")
    assert config.model.transform.positive == config.data.dequantize == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (
            TOY + "model: {hidden: [8000, 8000]}",
            "64,048,000 weights .* 1.00 GB; lower model.hidden",
        ),
        (QUARTIC + "train: {batch_size: 1e9}", "lower train.batch_size"),
        (
            QUARTIC.replace("dim: 1", "dim: 2") + "train: {evaluation_samples: 1e8}",
            "lower train.evaluation_samples",
        ),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_as_it_is_read(load, monkeypatch, text, remedy):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**9)
    with pytest.raises(InputError, match=remedy):
        load(text)


def test_a_config_is_frozen_and_resolving_leaves_it_as_it_was(load):
    config = load(TOY + "trace: hutchinson")
    before = config.model_dump()
    assert resolved(config).train.batch_size == 224
    assert config.model_dump() == before
    assert config.train.batch_size is config.solver.method is config.trace.probes is None
    with pytest.raises(ValueError, match="frozen"):
        config.train.steps = 5


def test_every_kind_of_objective_has_a_task():
    assert TASKS.keys() == ObjectiveConfig.kinds().keys()
