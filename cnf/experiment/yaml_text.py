"""YAML as plain data that remembers the line of each key.

Scalars stay text, and the schema converts them. YAML's own guesses would read 1e-3 as text, a
column called `no` as false and one called `007` as seven.
"""

import re
from typing import Any

import yaml

from cnf.errors import InputError, quoted

KeyPath = tuple[str | int, ...]

MAX_CHARACTERS = 1_000_000
_MAX_VALUES = 100_000  # aliases can make a short file expand without bound
_MAX_DEPTH = 20
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:\w+")


def parse_yaml(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the document, and the line on which each key or list item stands."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} is too long for a config; a table belongs under data.path.")
    # What copying from a web page or a README adds.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text).replace("\xa0", " ")
    text = re.sub(r"(?m)[ \t]+$", "", text)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(_syntax_fault(error, text, name)) from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply; flatten it.") from None
    lines: dict[KeyPath, int] = {}
    return (None if root is None else _plain(root, (), lines, name)), lines


def _plain(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], name: str) -> Any:
    place = f"{name}, line {node.start_mark.line + 1}"
    if len(path) > _MAX_DEPTH or len(lines) > _MAX_VALUES:
        raise InputError(f"{place}: the config is too deep or too large; write out its aliases.")
    if not _PLAIN_TAG.fullmatch(node.tag):
        raise InputError(f"{place}: a config holds plain values only; remove the tag that has a !.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        lines.update({(*path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
        return [_plain(item, (*path, i), lines, name) for i, item in enumerate(node.value)]
    mapping = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{name}, line {line}: a key must be a name; remove its brackets.")
        if key.value in mapping:
            raise InputError(
                f"{name}, line {line}: key {quoted(key.value)} repeats the one on line "
                f"{lines[*path, key.value]}; keep one of them."
            )
        lines[*path, key.value] = line
        mapping[key.value] = _plain(value, (*path, key.value), lines, name)
    return mapping


def _syntax_fault(error: yaml.YAMLError, text: str, name: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{name} holds control characters; save it as plain text."
    line = error.problem_mark.line
    if "'\\t'" in str(error.problem):
        return f"{name}, line {line + 1}: YAML does not allow a tab here; use spaces."
    if error.context_mark is not None and error.problem_mark.index >= len(text.rstrip()):
        line = error.context_mark.line  # an unclosed bracket is found only at the end
    return (
        f"{name}, line {line + 1}: this is not valid YAML ({error.problem}); check the "
        "indentation, brackets and quotes there and just above."
    )
