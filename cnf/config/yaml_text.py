"""YAML as plain data that remembers the line of each key.

Scalars stay text, and the schema converts them. YAML's own guesses would read 1e-3 as text, a
column called `no` as false and one called `007` as seven. Only the `parameters` of the user's
functions have no schema, so there an unquoted number or truth value is one.
"""

import re
from itertools import chain
from typing import Any

import yaml

from cnf.errors import InputError, quoted

KeyPath = tuple[str | int, ...]

MAX_CHARACTERS = 1_000_000
_MAX_VALUES = 100_000
_MAX_DEPTH = 20
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:\w+")
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*$", re.ASCII)
_NUMBER = re.compile(
    r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|\.?inf)$", re.ASCII | re.IGNORECASE
)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that also quotes text such as 1e-3, which `unquoted` would read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("+-.0123456789iI"))


class _BoundedLoader(yaml.SafeLoader):
    """A YAML loader with limits on size and depth. An alias counts as all that it stands for."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self._name, self._depth, self._values, self._characters = name, 0, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1
        is_alias = self.check_event(yaml.AliasEvent)
        self._check(self._depth, line)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        pending = [(node, self._depth)]
        while pending:
            part, depth = pending.pop()
            self._values += 1
            self._characters += len(part.value) if isinstance(part, yaml.ScalarNode) else 0
            self._check(depth, line)
            if is_alias and isinstance(part, yaml.CollectionNode):
                if part.end_mark is None:
                    raise InputError(
                        f"{self._name}, line {line}: an alias inside its own anchor is too deep; "
                        "write its value out."
                    )
                mapping = isinstance(part, yaml.MappingNode)
                inner = chain.from_iterable(part.value) if mapping else part.value
                pending += [(item, depth + 1) for item in inner]
        return node

    def _check(self, depth: int, line: int) -> None:
        place = f"{self._name}, line {line}"
        if depth > _MAX_DEPTH:
            raise InputError(
                f"{place}: the config is nested too deeply, over {_MAX_DEPTH} levels; flatten it."
            )
        if self._values > _MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise InputError(
                f"{place}: with its aliases written out, the config has over {_MAX_VALUES:,} "
                f"values or {MAX_CHARACTERS:,} characters; a table belongs under data.path."
            )


def dump_yaml(plain: Any) -> str:
    """Write plain data so that `parse_yaml` reads it back."""
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def unquoted(text: str, path: KeyPath) -> Any:
    """Return what a scalar without quotes stands for at this place in a config."""
    if "parameters" not in path:
        return text
    if _NUMBER.match(word := text.strip().lower()):
        return int(word) if _INTEGER.match(word) else float(word.replace(".inf", "inf"))
    return yaml.SafeLoader.bool_values.get(word, text)


def parse_yaml(text: str, name: str, path: KeyPath = ()) -> tuple[Any, dict[KeyPath, int]]:
    """Return a document that stands at `path`, and the line of each key or list item."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{name} is too long for a config, at over {MAX_CHARACTERS:,} characters; a table "
            "belongs under data.path."
        )
    if text.count(",") + text.count("- ") > _MAX_VALUES:  # seconds sooner than the loader
        raise InputError(
            f"{name} has over {_MAX_VALUES:,} values; a table belongs under data.path."
        )
    # What copying from a web page or a README adds.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text).replace("\xa0", " ")
    text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    try:
        root = _BoundedLoader(text, name).get_single_node()
    except yaml.YAMLError as error:
        raise InputError(_syntax_fault(error, text, name)) from None
    lines: dict[KeyPath, int] = {}
    return (None if root is None else _plain(root, path, lines, name)), lines


def _plain(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], name: str) -> Any:
    place = f"{name}, line {node.start_mark.line + 1}"
    if not _PLAIN_TAG.fullmatch(node.tag):
        raise InputError(f"{place}: a config holds plain values only; remove the tag that has a !.")
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":null"):
            return None
        return node.value if node.style else unquoted(node.value, path)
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
