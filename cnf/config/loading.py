"""Reading a config from a file or a dict, with KEY=VALUE overrides, and writing it as YAML."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cnf.config.data import is_table
from cnf.config.fields import MLP_KEYS
from cnf.config.limits import require_room_to_train
from cnf.config.references import CodeConfig
from cnf.config.root import Config
from cnf.config.sections import Section, Variant
from cnf.config.types import not_a_choice
from cnf.config.yaml_text import MAX_CHARACTERS, KeyPath, dump_yaml, parse_yaml, unquoted
from cnf.data.files import expanded, read_text
from cnf.errors import InputError, quoted, suggestion

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list, such as [a, b]",
    "too": "a list with at least one entry",
    "dict": "a group of `key: value` lines",
    "model": "a group of `key: value` lines",
}


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Read and validate a config. Its paths come back relative to the working folder."""
    places: dict[KeyPath, str]
    if isinstance(source, Mapping):
        name, raw, places = "the config", dict(source), {}
    elif isinstance(source, str | os.PathLike):
        name, (raw, places) = str(source), _read(expanded(source))
    else:
        raise InputError(
            f"A config is a path or a dict, not {type(source).__name__}; "
            "to fit a table, pass {'data': {'path': table}}."
        )
    for override in overrides:
        keys, value = _parse_override(override)
        raw = with_value(raw, keys, value, Config)
        places = {path: place for path, place in places.items() if path[: len(keys)] != keys}
        places[keys] = f"The override {quoted(override)}"
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        # A misspelt key explains whatever else is missing, so it is reported first.
        fault = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        raise InputError(_explain(fault, places, name)) from None
    require_room_to_train(config)
    return config


def dump_config(config: Config, folder: Path) -> str:
    """Write out every key, for a file in `folder`. A table or a function in memory is left out."""
    fields = type(config.train).model_fields
    # A key that the training's method has no use for was never chosen, and may not be null.
    unused = {
        k for k, v in config.train if v is None and NoneType not in get_args(fields[k].annotation)
    }
    idle = set(MLP_KEYS if config.model.field.kind == "own" else ())
    plain = config.model_dump(exclude={"data": {"path"}, "model": idle, "train": unused})
    if config.data is not None:
        on_disk = isinstance(config.data.path, str | os.PathLike)
        plain["data"] = {"path": config.data.path if on_disk else None} | plain["data"]
        if isinstance(config.data.validation, str | os.PathLike):
            plain["data"]["validation"] = config.data.validation
    plain = _with_paths(plain, Config, lambda path: _relative(path, folder))
    return dump_yaml(_without_objects(plain))


def anchor_paths(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the relative paths of a file in `folder` relative to the working folder."""
    return _with_paths(raw, Config, lambda path: str(folder / expanded(path)))


def _with_paths(raw: Any, section: type[Section], change: Callable[[Path], str]) -> Any:
    """Apply `change` to every path in a section, and to the file of every `file.py:name`."""
    if not isinstance(written := section.expand(raw), Mapping):
        return raw  # Validation will say what is wrong with it.
    changed = dict(written)
    for key, value in changed.items():
        if (inner := section.subsection(key)) is not None:
            changed[key] = _with_paths(value, inner, change)
        elif key in ("path", "init", "validation") and isinstance(value, str | os.PathLike):
            changed[key] = change(Path(value)) if key != "validation" or is_table(value) else value
        elif key == "diffusion" and isinstance(value, Mapping):
            changed[key] = _with_paths(value, CodeConfig, change)
        elif key in ("source", "diffusion") and isinstance(value, str) and ".py:" in value:
            file, _, name = value.rpartition(":")
            changed[key] = f"{change(Path(file))}:{name}"
    return changed if isinstance(raw, Mapping) or changed != written else raw


def _without_objects(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _without_objects(value) for key, value in plain.items()}
    return plain if isinstance(plain, str | int | float | list) else None


def _relative(path: Path, folder: Path) -> str:
    path = expanded(path).resolve()
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:  # another drive
        return str(path)


def _is_table_name(path: Path) -> bool:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() != ".gz"]
    return bool(suffixes) and suffixes[-1] in (".csv", ".tsv", ".npy", ".npz", ".parquet", ".xlsx")


def _read(path: Path) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    if _is_table_name(path):
        raise InputError(
            f"{path} is a table, not a config; give a YAML file with data: {{path: {path.name}}}, "
            "which `cnf init` can write for it."
        )
    raw, lines = parse_yaml(read_text(path, MAX_CHARACTERS), str(path))
    if not isinstance(raw, dict | None):
        raise InputError(f"{path} is not a config; write lines such as data: {{path: table.csv}}.")
    places = {keys: f"{path}, line {line}" for keys, line in lines.items()}
    return anchor_paths(raw or {}, path.parent), places


def _parse_override(override: str) -> tuple[tuple[str, ...], Any]:
    key, equals, text = override.partition("=")
    keys = tuple(key.strip().split("."))
    if not equals or not all(keys):
        raise InputError(
            f"{quoted(override)} is not an override; write KEY=VALUE, such as train.steps=500."
        )
    if text.lstrip().startswith(("[", "{", '"', "'")) or text.strip() in ("", "null", "~"):
        return keys, parse_yaml(text, f"The override {quoted(override)}", keys)[0]
    return keys, unquoted(text, keys)  # YAML would trip over some paths and separators


def with_value(raw: Any, keys: tuple[str, ...], value: Any, section: type[Section] | None) -> Any:
    """Return a copy of a section as it was written, with a value at some keys within it."""
    if not keys:
        return value
    if section is not None:
        raw = section.expand(raw)
    elif keys[0] == "parameters" and raw is not None:
        raw = CodeConfig.expand(raw)  # a diffusion, which is no section when it is numbers
    group = dict(raw) if isinstance(raw, Mapping) else {}
    inner = None if section is None else section.subsection(keys[0])
    return group | {keys[0]: with_value(group.get(keys[0]), keys[1:], value, inner)}


def _located(location: KeyPath) -> tuple[KeyPath, type[Section]]:
    """Return an error's path without the unions' tags, and the last section on that path."""
    path: KeyPath = ()
    section: type[Section] = Config
    parts = iter(location)
    for key in parts:
        path = (*path, key)
        if (inner := section.subsection(key)) is not None:
            section = inner
            if issubclass(inner, Variant):
                next(parts, None)
    return path, section


def all_keys(section: type[Section], prefix: str = "") -> list[str]:
    """Return the dotted name of every key in a section, and in the sections within it."""
    keys = []
    for key in section.all_fields():
        inner = section.subsection(key)
        keys += [prefix + key, *(all_keys(inner, f"{prefix}{key}.") if inner else [])]
    return keys


def _explain(fault: ErrorDetails, places: dict[KeyPath, str], name: str) -> str:
    """Return a validation error as one sentence: the place, the key, the fault and the remedy."""
    (path, section), value = _located(fault["loc"]), fault["input"]
    untagged = value if fault["type"] == "union_tag_not_found" else {}
    if unknown := [key for key in untagged if key not in section.all_fields()]:  # such as `knd`
        fault, path = {**fault, "type": "extra_forbidden"}, (*path, unknown[0])
    elif fault["type"].startswith("union_tag"):
        path = (*path, "kind")
    known = [path[:length] for length in range(len(path), 0, -1) if path[:length] in places]
    below = [keys for keys in places if path and keys[: len(path)] == path]
    place = places[(known or below)[0]] if known or below else name
    key = ".".join(part for part in path if isinstance(part, str))
    if fault["type"] in ("extra_forbidden", "invalid_key"):
        return f"{place}: unknown key {quoted(key)}; {_key_remedy(str(path[-1]), section)}"
    if fault["type"] == "value_error":
        return f"{place}: {f'in {key}, ' if key else ''}{fault['ctx']['error']}"
    if fault["type"] == "union_tag_invalid" and issubclass(section, Variant):
        return f"{place}: in {key}, {not_a_choice(value['kind'], section.kinds())}"
    if fault["type"] in ("missing", "union_tag_not_found"):
        return f"{place}: {key} is missing; add it."
    expected = _EXPECTED.get(fault["type"].split("_")[0])
    expected = expected or fault["msg"].removeprefix("Input should be ")
    found = "has no value" if value is None else f"is {quoted(value)}"
    return f"{place}: {key} {found}; make it {expected}."


def _key_remedy(key: str, section: type[Section]) -> str:
    if ":" in key:
        return "put a space after the colon."
    elsewhere = [full for full in all_keys(Config) if key in (full, full.rpartition(".")[2])]
    if elsewhere:
        return f"it belongs at {' or '.join(elsewhere)}, with each part on a level of its own."
    return suggestion(key, section.all_fields())
