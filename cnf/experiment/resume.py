"""A training's fingerprint, which a resumed training and every other process must match."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from cnf.config.data import is_table
from cnf.config.root import Config
from cnf.errors import InputError, listing, option, quoted
from cnf.tasks.base import Task

Fingerprint = dict[str, Any]

# These say how long and on what a training runs, and not what it learns.
_FREE_KEYS = {
    *("train.steps", "train.seconds", "train.patience", "train.compile"),
    *("train.checkpoint_seconds", "train.tensorboard", "train.evaluation_samples"),
    *("train.effort", "train.figures", "objective.tolerance", "objective.standard_error"),
}
_SAME_LOSS = 1e-4


def request_of(config: Config, out: object) -> str:
    """Return what tells one process's training from another's, before any file is read."""
    keys = _flattened(config.model_dump(exclude={"data": {"path"}, "device": True}))
    table = config.data and config.data.path
    return repr((keys, str(out), Path(table).name if isinstance(table, str | PathLike) else None))


def fingerprint_of(task: Task) -> Fingerprint:
    """Return a task's config and a hash of its data. Paths are left out, as a project may move."""
    config = task.config
    keys = _flattened(config.model_dump(exclude={"data": {"path"}}))
    keys["device"] = config.device.partition(":")[0]
    keys["model.transform.bounded"] = config.model.transform.bounded
    keys |= {f"model.space.{kind}": ends for kind, ends in config.model.space}
    return {
        "config": {key: value for key, value in keys.items() if key not in _FREE_KEYS},
        "modelled columns": task.columns.names,
        "context columns": task.columns.context_names,
        "training rows": task.facts.get("training_rows"),
        "values": task.digest,
    }


def same_settings(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two configs, as YAML gives them, agree but for paths, budgets and devices."""
    first, second = _flattened(one), _flattened(other)
    return first.keys() == second.keys() and all(
        first[key] == second[key] for key in first.keys() - _FREE_KEYS - {"device"}
    )


def as_begun(config: Config, before: Fingerprint) -> Config:
    """Give a reverse KL the population that it began with. Earlier releases had none."""
    if config.objective.kind != "reverse_kl":
        return config
    population = before["config"].get("objective.population")
    return config.with_defaults({"objective": {"population": population}})


def device_of(fingerprint: Fingerprint) -> str:
    return fingerprint["config"]["device"]


def difference_on_resuming(before: Fingerprint, now: Fingerprint) -> str | None:
    """Return `difference` but for the device, which a resumed training may change."""
    return difference(before | {"config": before["config"] | {"device": device_of(now)}}, now)


def difference(before: Fingerprint, now: Fingerprint) -> str | None:
    """Say how `now` departs from `before`. A key that a later release adds is no departure."""
    changed = [
        f"{key} was {quoted(value)} and is now {quoted(now['config'].get(key))}"
        for key, value in before["config"].items()
        if value != now["config"].get(key)
    ]
    if of_data := [change for change in changed if change.startswith("data.")]:
        return listing(of_data, limit=4)
    # Other keys come after the table's size, since their defaults may follow from it.
    for part in ("modelled columns", "context columns", "training rows"):
        if before[part] != now[part]:
            return (
                f"the data has changed (its {part} were {quoted(before[part])} "
                f"and are now {quoted(now[part])})"
            )
    if changed:
        return listing(changed, limit=4)
    if before["values"] != now["values"]:
        return "the data has changed (in its values, or in the order of its rows)"
    return None


def difference_in_loss(before: float, now: float) -> str | None:
    """Say if the untrained flow's loss has moved, which shows a change in the user's functions."""
    if math.isclose(before, now, rel_tol=_SAME_LOSS, abs_tol=_SAME_LOSS / 100) or (
        math.isnan(before) and math.isnan(now)
    ):
        return None
    return (
        "the base, the field or a function of the objective has changed "
        f"(the untrained flow's loss was {before:.6g} and is now {now:.6g})"
    )


def refuse_to_resume(folder: Path, change: str | None) -> None:
    if change is not None:
        raise InputError(
            f"Cannot resume {folder}, as {change}; put that back, "
            f"or start again with {option('overwrite', True)} in place of {option('resume', True)}."
        )


def _flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in section.items():
        if key == "parameters":  # as one value, so that an added parameter is a change too
            keys[prefix + key] = value
        elif key == "diffusion" and (isinstance(value, str | Mapping) or callable(value)):
            parameters = value["parameters"] if isinstance(value, Mapping) else {}
            keys |= {prefix + key: "a function", f"{prefix}{key}.parameters": parameters}
        elif isinstance(value, Mapping):
            keys |= _flattened(value, f"{prefix}{key}.")
        elif key == "init":
            keys[prefix + key] = value and "a run"
        elif key == "validation" and is_table(value):
            keys[prefix + key] = None
        elif key not in ("path", "source"):
            plain = isinstance(value, str | int | float | list | None)
            keys[prefix + key] = value if plain else "a function"
    return keys
