"""The manual's tables of config keys: python -m cnf.experiment.reference docs/config.md"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from cnf.errors import listing
from cnf.experiment.config import Config
from cnf.experiment.schema import Schema, config_schema
from cnf.experiment.sections import Kinded, Section

MARK = "<!-- The rest is generated: python -m cnf.experiment.reference docs/config.md -->"


def with_current_reference(page: str) -> str:
    """Return the page with everything below its mark written anew."""
    return "\n".join([page[: page.index(MARK)] + MARK, *_tables(Config, config_schema(), ""), ""])


def _tables(section: type[Section], schema: Schema, path: str) -> Iterator[str]:
    keys, prefix = schema["properties"], f"{path}." if path else ""
    yield f"\n### `{path}`\n\n{schema['description']}" if path else "\n### At the top"
    yield "\n| Key | Default | Meaning |\n| --- | --- | --- |"
    for key, value in keys.items():
        if section.subsection(key) is None:
            default = f"`{_as_yaml(value['default'])}`" if "default" in value else ""
            words = [_kinds_with(section, key), value["description"], _choices(value)]
            meaning = " ".join(filter(None, words)).replace("|", "\\|")
            yield f"| `{prefix}{key}` | {default} | {meaning} |"
    for key, value in keys.items():
        if (inner := section.subsection(key)) is not None:
            description = f"{_kinds_with(section, key)} {value['description']}".strip()
            yield from _tables(inner, value | {"description": description}, prefix + key)


def _kinds_with(section: type[Section], key: str) -> str:
    if not issubclass(section, Kinded) or key == "kind":
        return ""
    return f"For {listing(f'`{kind}`' for kind, keys in section.keys.items() if key in keys)}:"


def _choices(schema: Schema) -> str:
    if len(words := schema.get("enum", [])) > 1:
        return f"One of {listing(f'`{word}`' for word in words)}."
    return "".join(map(_choices, schema.get("anyOf", [])))


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(with_current_reference(page.read_text(encoding="utf-8")), encoding="utf-8")
