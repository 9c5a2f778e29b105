"""The config's JSON Schema, for editors.

An editor gives values YAML's types, whereas the reader converts text. So that it accepts whatever
the reader does, numbers may also be text here, names may be numbers, and choices have any case.
Rules that tie several keys together are left to the reader.
"""

from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from cnf.config.root import Config
from cnf.config.sections import Section, Variant
from cnf.config.types import any_spelling

Schema = dict[str, Any]

_NUMBER = r"^\s*[+-]?([\d_]+\.?[\d_]*|\.\d+)([eE][+-]?\d+)?\s*$|" + any_spelling(
    ["inf", "infinity", "plusinf", "plusinfinity"]
)
_TRUTH = any_spelling(["true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0"])
_AS_TYPED: dict[str, Schema] = {
    "integer": {"type": ["integer", "string"], "pattern": _NUMBER},
    "number": {"type": ["number", "string"], "pattern": _NUMBER},
    "boolean": {
        "type": ["boolean", "string", "integer"],
        "pattern": _TRUTH,
        "minimum": 0,
        "maximum": 1,
    },
    "string": {"type": ["string", "number", "boolean"]},
}
# Pydantic leaves these as they are when a validator stands between a number and its limits.
_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def config_schema() -> Schema:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "cnf-toolkit config"}
    return head | _section_schema(Config)


def _section_schema(section: type[Section]) -> Schema:
    if issubclass(section, Variant):
        return _family_schema(section)
    schema = _keys_schema(section)
    if section.shorthand is None:
        return {"type": ["object", "null"]} | schema
    short = _value_schema(section.model_fields[section.shorthand])
    return schema | {"if": {"type": ["object", "null"]}, "else": short}


def _family_schema(family: type[Variant]) -> Schema:
    """Return one flat schema with the keys of every kind, which editors complete better."""
    schema, kinds = _keys_schema(family), _as_typed({"enum": list(family.kinds())})
    kind = schema["properties"]["kind"] = {"description": family.model_fields["kind"].description}
    kind |= kinds
    if family.default_kind is None:
        schema["anyOf"] = [{"required": [key]} for key in ("kind", "source")]
    else:
        kind["default"] = family.default_kind
    own = [{"type": "string", "pattern": ":"}] if "own" in family.kinds() else []
    return schema | {"if": {"type": ["object", "null"]}, "else": {"anyOf": [kinds, *own]}}


def _keys_schema(section: type[Section]) -> Schema:
    properties = {}
    for key, field in section.all_fields().items():
        schema = {"description": field.description}
        if (inner := section.subsection(key)) is not None:
            properties[key] = schema | _section_schema(inner)
        else:
            known = not field.is_required() and field.default is not None
            properties[key] = schema | ({"default": field.default} if known else {})
            properties[key] |= _value_schema(field)
    return {"properties": properties, "additionalProperties": False}


def _value_schema(field: FieldInfo) -> Schema:
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return _as_typed(TypeAdapter(kind).json_schema())


def _as_typed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_as_typed(option) for option in schema]
    if not isinstance(schema, dict):
        return schema
    if words := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return {"anyOf": [{"enum": words}, {"type": "string", "pattern": any_spelling(words)}]}
    nested = {_LIMITS.get(key, key): _as_typed(value) for key, value in schema.items()}
    return nested | _AS_TYPED.get(schema.get("type", ""), {})
