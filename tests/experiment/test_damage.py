"""With any one file of a run damaged or missing, the density is right or refused, never wrong."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import cnf
from cnf.cli import main
from cnf.errors import InputError, Notice
from cnf.runs.format import FILES
from cnf.runs.run import saved_arrays
from cnf.tasks import figures

pytestmark = pytest.mark.filterwarnings("ignore::cnf.errors.Notice")

NEEDED, RECORDS = ("run.json", "weights.safetensors"), ("config.yaml", "metrics.json", "log.csv")


def flipped(content, rng):
    changed = bytearray(content)
    changed[rng.integers(len(changed))] ^= 1 << rng.integers(8)
    return bytes(changed)


def another_digit(content, rng):
    at = rng.choice([i for i, byte in enumerate(content) if chr(byte) in "012345678"])
    return content[:at] + bytes([content[at] + 1]) + content[at + 1 :]


DAMAGES = {
    "missing": lambda content, rng: None,
    "empty": lambda content, rng: b"",
    "cut": lambda content, rng: content[: rng.integers(len(content) - 1)],
    "zeroed at its end": lambda content, rng: content[:-64] + bytes(64),
    "noise": lambda content, rng: rng.bytes(len(content)),
    "one bit": flipped,
    "one digit": another_digit,
}


@pytest.fixture
def blank_figures(monkeypatch):
    for name in figures.FIGURES:
        monkeypatch.setitem(figures.FIGURES, name, lambda run: Figure((0.1, 0.1)))


@pytest.fixture
def config(quick, frame, blank_figures):
    return quick(data={"path": frame.assign(dose=np.linspace(0, 1, 200) ** 2), "context": "dose"})


def damaged_copy(name, damage, seed=0):
    shutil.rmtree("copy", ignore_errors=True)
    path = Path(shutil.copytree("whole", "copy"), name)
    content = DAMAGES[damage](path.read_bytes(), np.random.default_rng(seed))
    path.unlink() if content is None else path.write_bytes(content)


def outcome(call):
    """Return what a call gives, or the message of its refusal."""
    try:
        return call()
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("name", FILES)
def test_the_density_is_right_or_the_file_is_named(config, name):
    rows = config["data"]["path"].head(3)
    whole = cnf.train(config, "whole")
    expected = whole.log_prob(rows)
    for damage in DAMAGES:
        for seed in range(8 if damage.startswith("one") and not name.endswith("png") else 1):
            damaged_copy(name, damage, seed)
            run = outcome(lambda: cnf.Run.open("copy"))
            if isinstance(run, str):
                assert name in NEEDED
                assert name in run or "has run format" in run
                continue
            assert name != "weights.safetensors"
            assert torch.equal(run.log_prob(rows), expected)
            assert "Density of a, b" in str(run)
            assert isinstance(result := outcome(run.evaluate), dict) or "copy" in result
            if name == "data.safetensors":
                with pytest.raises(InputError, match=name):
                    saved_arrays(run)


@pytest.mark.parametrize("name", FILES)
def test_resuming_mends_it(config, name):
    whole = cnf.train(config, "whole")
    for damage in ("missing", *(() if name.endswith("png") else ("zeroed at its end", "cut"))):
        damaged_copy(name, damage)
        run = cnf.train(config, "copy", resume=True)
        assert run.metrics["test"] == whole.metrics["test"]
        for each in {*FILES} - {"metrics.json"}:
            assert Path("copy", each).read_bytes() == Path("whole", each).read_bytes()


OBJECTIVES = {
    "fokker_planck": {"drift": "ornstein_uhlenbeck", "diffusion": 0.5, "time_points": 2},
    "ground_state": {"potential": "quartic"},
    "reverse_kl": {"target": lambda x: -((x - 1) ** 2).sum(-1)},
}


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("kind", OBJECTIVES)
def test_an_equations_run_is_mended_too_and_no_command_gives_a_traceback(kind):
    config = {
        "model": {"dim": 1, "hidden": [4]},
        "objective": {"kind": kind, **OBJECTIVES[kind]},
        "solver": {"method": "midpoint", "steps": 2},
        "train": {"steps": 2, "batch_size": 8, "evaluation_samples": 32},
    }
    whole = cnf.train(config, "whole")
    for seed, name in enumerate((*NEEDED, *RECORDS, "data.safetensors")):
        damaged_copy(name, ("cut", "missing")[(seed + len(kind)) % 2], seed)
        for command in ("evaluate copy", "sample copy -n 1 --out out.csv --overwrite"):
            fails = name in NEEDED or (name, command) == ("metrics.json", "evaluate copy")
            with pytest.raises(SystemExit, match=f"^{int(fails)}$"):
                main(command.split())
        cnf.train(config, "copy", resume=True)
        assert cnf.Run.open("copy").evaluate() == whole.evaluate()
        for each in {*FILES} - {"metrics.json"}:
            assert Path("copy", each).read_bytes() == Path("whole", each).read_bytes()


@pytest.mark.parametrize("damage", ["missing", "empty", "one bit"])
def test_either_checkpoint_may_be_lost(config, damage):
    config["train"]["checkpoint_seconds"] = 1e-9
    cnf.train(config, "whole")
    older, newer = sorted(Path("whole/checkpoints").iterdir())
    for path in older, newer:
        damaged_copy(path.relative_to("whole"), damage)
        cnf.train(config, "copy", resume=True)
        weights = [Path(folder, "weights.safetensors").read_bytes() for folder in ("copy", "whole")]
        assert weights[0] == weights[1]


def test_resuming_mends_weights_that_have_no_checksum(config):
    cnf.train(config, "whole")
    damaged_copy("weights.safetensors", "zeroed at its end")
    with pytest.raises(InputError, match=r"safetensors is damaged.*checksum.*resume=True"):
        cnf.load("copy")
    manifest = json.loads(Path("copy/run.json").read_text())
    del manifest["checksums"]
    Path("copy/run.json").write_text(json.dumps(manifest | {"format": 2}))
    cnf.load("copy")
    cnf.train(config, "copy", resume=True)
    weights = [Path(folder, "weights.safetensors").read_bytes() for folder in ("copy", "whole")]
    assert weights[0] == weights[1]


def test_weights_of_an_older_run_that_are_not_finite_are_refused(saved):
    path = saved / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-8] + b"\xff" * 8)
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        cnf.load(saved)


def test_a_manifest_with_other_spacing_and_line_ends_is_not_damaged(config):
    run = cnf.train(config, "whole")
    manifest = json.loads(Path("whole/run.json").read_text())
    Path("whole/run.json").write_text(
        json.dumps(manifest, indent=8, sort_keys=True), newline="\r\n"
    )
    assert cnf.Run.open("whole").columns == run.columns


@pytest.mark.parametrize("name", RECORDS)
def test_a_missing_record_is_named_and_the_commands_work(saved, name, capsys):
    (saved / name).unlink()
    with pytest.warns(Notice, match=f"{name} is missing"):
        cnf.Run.open(saved)
    for command in ("evaluate saved table.csv", "log-prob saved table.csv --out out.csv"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
    assert np.isfinite(pd.read_csv("out.csv").log_prob).all()


def test_any_entry_of_the_metrics_may_be_edited(saved):
    metrics = json.loads((saved / "metrics.json").read_text())
    rows = pd.read_csv("table.csv").head(2)
    expected = cnf.Run.open(saved).evaluate(rows)

    def edits(entries):
        for key in entries:
            yield {other: value for other, value in entries.items() if other != key}
            yield from (entries | {key: value} for value in (None, "text", [1], {"a": 1}, 7))

    for edited in (*edits(metrics), *(metrics | {"test": t} for t in edits(metrics["test"])), []):
        (saved / "metrics.json").write_text(json.dumps(edited))
        run = cnf.Run.open(saved)
        assert "Density of level" in str(run)
        assert isinstance(result := outcome(run.evaluate), dict) or "metrics.json is" in result
    assert run.evaluate(rows) == expected


def test_a_figure_that_fails_costs_only_itself(config, monkeypatch, capsys):
    monkeypatch.setitem(figures.FIGURES, "density.png", lambda run: 1 / 0)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        assert cnf.train(config, "run").metrics["status"] == "finished"
    assert "density.png was not drawn: ZeroDivisionError" in str(notes[-1].message)
    assert [path.name for path in Path("run").glob("*.png")] == ["training.png"]
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["plot", "run"])
    assert "Error: Could not draw density.png" in capsys.readouterr().err
