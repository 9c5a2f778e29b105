"""A training whose base is an earlier run starts from that run's density."""

import numpy as np
import pandas as pd
import pytest
import torch

import cnf
from cnf.errors import InputError, Notice
from cnf.runs.run import saved_arrays

pytestmark = [
    pytest.mark.filterwarnings("ignore::cnf.errors.Notice"),
    pytest.mark.usefixtures("no_figures"),
]

BASE = {"kind": "run", "path": "first"}


@pytest.fixture
def frame(frame):
    return pd.DataFrame({"a": 500 + 30 * frame.a, "b": 0.01 * np.exp(frame.b)})


@pytest.fixture
def follower(quick):
    def config(table, base=BASE, **model):
        return quick(data={"path": table}) | {"model": {"hidden": [8], "base": base, **model}}

    return config


def assert_starts_from(run, earlier, table):
    rows = table.iloc[saved_arrays(run)["validation_rows"]]
    expected = earlier.log_prob(rows)
    assert run.history.validation_loss[0] == pytest.approx(-expected.mean().item(), abs=1e-3)
    assert torch.allclose(cnf.Run.open(run.folder).log_prob(rows, t=0), expected, atol=1e-4)


@pytest.mark.parametrize(
    "transform", ["standardize", "whiten", "warp", {"kind": "warp", "positive": "b"}]
)
def test_it_starts_there_whatever_the_transform(quick, follower, frame, transform):
    first = cnf.train(quick(model={"transform": transform}), "first")
    moved = frame.assign(a=frame.a + 15)[["b", "a"]]
    second = cnf.train(follower(moved), "second")
    assert_starts_from(second, first, moved)
    assert second.columns == ["a", "b"]
    assert second.metrics["best_step"] > 0


def test_runs_can_follow_one_another_by_either_objective_and_with_context(quick, follower, frame):
    cnf.train(quick(model={"transform": {"positive": "b"}}), "first")
    second = cnf.train(follower(frame) | {"objective": "flow_matching"}, "second")
    table = frame.assign(site=["north", "south"] * 100)
    config = follower(table, BASE | {"path": "second"})
    config["data"]["context"] = "site"
    assert_starts_from(cnf.train(config), second, table)


def test_the_saved_config_of_such_a_run_trains_it_again(quick, follower, frame):
    cnf.train(quick(model={"transform": {"kind": "warp", "positive": "b"}}), "first")
    frame.to_csv("table.csv", index=False)
    second = cnf.train(follower("table.csv"), "second")
    assert cnf.train("second/config.yaml", "again").metrics["test"] == second.metrics["test"]


def test_what_differs_from_the_base_run_is_named(quick, follower, frame):
    cnf.train(quick(), "first")
    with pytest.warns(Notice, match="took 'c' for 'a'"):
        assert cnf.train(follower(frame[["b"]].assign(c=frame.a))).columns == ["c", "b"]
    with pytest.warns(Notice, match="keeps the transform of its base run"):
        cnf.train(follower(frame, transform="warp"))
    with pytest.raises(InputError, match="column 'b' other bounds"):
        cnf.train(follower(frame, transform={"positive": "b"}))
    with pytest.raises(InputError, match="a run of 'a', 'b', which cannot be the base of 'a'"):
        cnf.train(follower(frame[["a"]]))


def test_an_equation_does_not_impose_its_base_runs_bounds_twice(quick, frame):
    first = cnf.train(quick(model={"transform": {"positive": "b"}}), "first")
    model = {"names": ["a", "b"], "hidden": [8], "base": BASE, "transform": {"positive": "b"}}
    objective = {"kind": "reverse_kl", "target": lambda x: -(x.log() ** 2).sum(-1)}
    train = {"steps": 1, "evaluation_samples": 64}
    second = cnf.train({"model": model, "objective": objective, "train": train})
    assert torch.allclose(second.log_prob(frame, t=0), first.log_prob(frame), atol=1e-4)
