"""The kinds of value that a config holds, accepted as people type them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler
from pydantic.functional_validators import WrapValidator

from cnf.errors import quoted, suggestion


@dataclass(frozen=True)
class _Choice(BeforeValidator):
    options: tuple[str, ...] = ()

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {"enum": list(self.options)}


class _OrOneItem(BeforeValidator):
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed, listed["items"], {"type": "null"}]}


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold()).replace("+", "plus")


def any_spelling(options: Iterable[str]) -> str:
    """Return a pattern for what `choice` accepts, in the syntax of JSON Schema, without flags."""
    gap = r"[\s_-]*"

    def spelt(word: str) -> str:
        return "".join(f"[{letter}{letter.upper()}]{gap}" for letter in word)

    words = (spelt(_fold(o)).replace(spelt("plus"), rf"({spelt('plus')}|\+{gap})") for o in options)
    return f"^{gap}({'|'.join(words)})$"


def choice(options: Iterable[str]) -> BeforeValidator:
    """Accept one of `options`, whatever its letter case, hyphens and underscores."""
    known = {_fold(option): option for option in options}

    def validate(value: Any) -> str:
        if isinstance(value, str) and _fold(value) in known:
            return known[_fold(value)]
        fault = "it has no value" if value is None else f"{quoted(value)} is not a choice"
        raise ValueError(f"{fault}; {suggestion(str(value), known.values())}")

    return _Choice(validate, options=tuple(known.values()))


def or_auto(expected: str) -> WrapValidator:
    """Accept `auto` beside another type, with one message for both."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, str) and value.strip().casefold() == "auto":
            return "auto"
        try:
            return handler(value)
        except ValidationError:
            fault = "it has no value" if value is None else f"{quoted(value)} is not valid"
            raise ValueError(f"{fault}; write {expected}, or auto.") from None

    return WrapValidator(validate)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number; write one.")
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        raise ValueError(f"{value} could have a thousands point; write it without the point.")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    return _number(value)


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | int) else value


Whole = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Names = Annotated[list[str], _OrOneItem(_listed)]
Widths = Annotated[list[Count], Field(min_length=1), _OrOneItem(_listed)]
