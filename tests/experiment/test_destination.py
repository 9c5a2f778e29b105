import errno
import json
import os
import tempfile
from pathlib import Path

import pytest

from cnf.errors import InputError, Notice
from cnf.runs.format import KIND
from cnf.runs.writer import LOCK, Destination


def writer(mark):
    def write(staged):
        (staged / "run.json").write_text(json.dumps({"kind": KIND, "mark": mark}))
        (staged / "weights.safetensors").write_text(mark)

    return write


def publish(out, mark, overwrite=False):
    with Destination(out, "toy", overwrite=overwrite) as destination:
        return destination.publish(writer(mark), finished=True)


def snapshot():
    paths = [path for path in Path().rglob("*") if path.name != LOCK]
    return {str(path): path.is_file() and path.read_text() for path in paths}


def test_runs_without_a_name_never_collide():
    assert [publish(None, "x"), publish(None, "x")] == [Path("runs/toy"), Path("runs/toy-2")]


def test_a_run_is_replaced_only_on_request_and_the_users_files_stay():
    publish("out", "old")
    Path("out/notes.txt").write_text("mine")
    Path("out/density.png").write_text("stale")
    with pytest.raises(InputError, match="overwrite=True"):
        publish("out", "new")
    publish("out", "new", overwrite=True)
    assert set(snapshot()) == {"out", "out/notes.txt", "out/run.json", "out/weights.safetensors"}
    assert Path("out/weights.safetensors").read_text() == "new"


@pytest.mark.parametrize("out", ["other", "other/run.json", "other/run.json/below"])
def test_what_is_not_a_run_is_never_touched(out):
    Path("other").mkdir()
    Path("other/run.json").write_text('{"kind": "marathon"}')
    before = snapshot()
    with pytest.raises(InputError, match="`out`"):
        publish(out, "new", overwrite=True)
    assert snapshot() == before


def test_an_empty_working_folder_can_take_a_run():
    publish(".", "new")
    assert set(snapshot()) == {"run.json", "weights.safetensors"}


def test_resuming_without_a_name_takes_the_latest_folder():
    for name in ("toy", "toy-2", "toy-10", "toy-old", "toys-11"):
        Path("runs", name).mkdir(parents=True)
    with Destination(None, "toy", overwrite=False, resume=True) as destination:
        assert destination.folder == Path("runs/toy-10")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_a_run(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with pytest.warns(Notice, match="has no locks"):
        assert publish("out", "new") == Path("out")


def test_only_a_lock_that_can_outlive_its_process_is_offered_for_deleting():
    with Destination("out", "toy", overwrite=False):
        with pytest.raises(InputError, match=r"choose another `out`\.$"):
            publish("out", "new")
        Path("out", LOCK).write_text("1234")
        with pytest.raises(InputError, match=r"If it was killed, delete .*training\.lock"):
            publish("out", "new")


def test_another_programs_checkpoints_do_not_make_a_folder_ours():
    Path("other/checkpoints").mkdir(parents=True)
    Path("other/checkpoints/model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        Destination("other", "toy", overwrite=True, resume=True)


@pytest.mark.parametrize("failing_move", range(4))
def test_a_replacement_that_fails_half_way_restores_the_old_run(monkeypatch, failing_move):
    publish("out", "old")
    before, moves, replace = snapshot(), iter(range(99)), Path.replace

    def unreliable(source, target):
        if next(moves) == failing_move:
            raise OSError("disk trouble")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(OSError, match="disk trouble"):
        publish("out", "new", overwrite=True)
    assert snapshot() == before


def test_a_relative_folder_takes_a_run_where_scratch_paths_are_absolute(tmp_path, monkeypatch):
    make = tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **options: os.path.abspath(make(**options)))
    monkeypatch.chdir(tmp_path)
    folder = publish(Path("run"), "first")
    assert (folder / "weights.safetensors").read_text() == "first"
    assert not list(folder.glob(".p*"))
