"""`cnf init`: the shipped example configs, and a draft for the user's table."""

import os
import re
import shlex
from dataclasses import asdict
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from cnf.data.files import expanded
from cnf.data.options import TableFormat
from cnf.data.reading import read_table
from cnf.data.survey import survey
from cnf.errors import InputError, quoted, suggestion


def examples() -> dict[str, str]:
    """Return the text of each shipped config by its name."""
    shipped = sorted((files("cnf") / "configs").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8")
        for file in shipped
        if file.name.endswith(".yaml")
    }


def list_examples() -> str:
    texts = examples()
    width = max(map(len, texts))
    lines = [f"  {name:{width}}  {_first_sentence(text)}" for name, text in texts.items()]
    usage = "`cnf init TABLE` writes a config for your table, and `cnf init NAME` one of these:"
    return "\n".join([usage, *lines])


def write_starter(source: str, form: TableFormat, out: Path | None) -> str:
    """Write the example, or a config for the table, that `source` names. Nothing is replaced."""
    texts, path = examples(), expanded(source)
    name = source.casefold().removesuffix(".yaml").replace("-", "_")
    if name not in texts and not path.exists() and not path.suffix:
        raise InputError(f"{quoted(source)} is no example and no file; {suggestion(name, texts)}")
    table_stem = re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name, flags=re.IGNORECASE)
    out = out or Path(f"{name if name in texts else Path(table_stem).stem}.yaml")
    taken = InputError(f"{out} already exists; move it, or choose another --out.")
    if os.path.lexists(out):
        raise taken
    text = texts[name] if name in texts else _config_for(path, form, out.parent)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise taken from None
    return f"Wrote {out}. Look it over, then run: cnf train {shlex.quote(str(out))}"


def _config_for(path: Path, form: TableFormat, folder: Path) -> str:
    found, plain = survey(read_table(path, form)), asdict(TableFormat())
    place = path if path.is_absolute() else Path(os.path.relpath(path.resolve(), folder.resolve()))
    lines = ["data:", f"  path: {_inline(place.as_posix())}"]
    lines += [f"  {k}: {_inline(v)}" for k, v in asdict(form).items() if v != plain[k]]
    if found.weights is not None:
        name, key, sure = found.weights
        lines.append(
            f"  {key}: {_inline(name)}  # how much each row counts; remove if it is a measurement"
            if sure
            else f"  # {key}: {_inline(name)}  # if this says how much each row counts"
        )
    for key, reasons in found.columns.items():
        if reasons:
            lines.append(f"  {key}:")
            lines += [f"    - {_inline(name)}  # {reason}" for name, reason in reasons.items()]
    if found.incomplete_rows:
        lines.append(f"  missing: drop  # rows that lack a value: {found.incomplete_rows:,}")
    if found.angles:
        lines += ["# model:  # if these columns, which fill a turn, are angles", "#   space:"]
        lines.append("#     periodic:")
        lines += [f"#       {_inline(k)}: {_inline(list(v))}" for k, v in found.angles.items()]
    return "\n".join([*lines, "# train: {seconds: 60}", ""])


def _inline(value: Any) -> str:
    style = None if str(value).isprintable() else '"'
    options: dict[str, Any] = {"default_flow_style": True, "allow_unicode": True, "width": 10**9}
    return yaml.safe_dump([value], default_style=style, **options).strip()[1:-1]


def _first_sentence(text: str) -> str:
    comment = takewhile(lambda line: line.startswith("#"), text.splitlines())
    return re.split(r"(?<=\.) ", " ".join(line.lstrip("# ") for line in comment))[0]
