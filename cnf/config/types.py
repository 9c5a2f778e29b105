"""The types of a config's values, accepted as people write them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cnf.errors import InputError, quoted, suggestion


@dataclass(frozen=True)
class _Choice(BeforeValidator):
    """A validator whose JSON Schema is the list of its options."""

    options: tuple[str, ...] = ()

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {"enum": list(self.options)}


class _OrOneItem(BeforeValidator):
    """A list's validator whose JSON Schema also allows a single item, or null."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed, listed["items"], {"type": "null"}]}


def fold(name: str) -> str:
    """Return a name without what `choice` ignores: its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name.casefold()).replace("+", "plus")


def any_spelling(options: Iterable[str]) -> str:
    """Return a pattern for what `choice` accepts, in the syntax of JSON Schema, without flags."""
    gap = r"[\s_-]*"

    def spelt(word: str) -> str:
        return "".join(f"[{letter}{letter.upper()}]{gap}" for letter in word)

    words = (spelt(fold(o)).replace(spelt("plus"), rf"({spelt('plus')}|\+{gap})") for o in options)
    return f"^{gap}({'|'.join(words)})$"


def choice(options: Iterable[str]) -> BeforeValidator:
    """Accept one of `options`, whatever its letter case, hyphens and underscores."""
    known = {fold(option): option for option in options}

    def validate(value: Any) -> str:
        if isinstance(value, str) and fold(value) in known:
            return known[fold(value)]
        raise ValueError(not_a_choice(value, known.values()))

    return _Choice(validate, options=tuple(known.values()))


def not_a_choice(value: Any, options: Iterable[str]) -> str:
    fault = "it has no value" if value is None else f"{quoted(value)} is not a choice"
    return f"{fault}; {suggestion(str(value), options)}"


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


def either(expected: str, *types: Any) -> AfterValidator:
    """Accept the first of these types that fits, with one message if none does."""
    adapters = [TypeAdapter(kind) for kind in types]

    def validate(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        for adapter in adapters:
            try:
                return adapter.validate_python(value)
            except ValidationError:
                continue
        raise ValueError(f"{quoted(value)} is not valid; write {expected}.")

    return AfterValidator(validate)


def _reference(value: Any) -> Any:
    if isinstance(value, str) and not all(value.rpartition(":")):
        raise ValueError(f"{quoted(value)} names no code; write file.py:name or module:name.")
    if isinstance(value, int | float | list | dict):
        raise ValueError(f"{quoted(value)} is not valid; write a kind, or file.py:name.")
    return value


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    if not rows or not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("the rows must all have the same length; write [[1, 0], [0, 1]].")
    return rows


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
Repeats = Annotated[Whole, Field(ge=1, le=10**5)]  # of what every solve does again
Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Finite = Annotated[Number, Field(allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Names = Annotated[list[str], _OrOneItem(_listed)]
Widths = Annotated[list[Count], Field(min_length=1), _OrOneItem(_listed)]
Matrix = Annotated[list[list[Finite]], AfterValidator(_rectangular)]
Numbers = Annotated[Any, either("a number or a list of numbers", Finite, list[Finite])]
Sizes = Annotated[Any, either("a number above 0, or a list of them", Positive, list[Positive])]
Source = Annotated[Any, AfterValidator(_reference)]


def per_coordinate(
    value: float | list[float], dim: int, key: str, things: str = "coordinates"
) -> list[float]:
    """Return `Numbers` as a list with one entry for each coordinate, or each of other things."""
    if not isinstance(value, list):
        return [value] * dim
    if len(value) != dim:
        raise InputError(f"{key} has {len(value)} numbers for {dim} {things}; give {dim}.")
    return value


def square_matrix(rows: list[list[float]], dim: int, key: str) -> torch.Tensor:
    if (len(rows), len(rows[0])) != (dim, dim):
        raise InputError(f"{key} is {len(rows)} by {len(rows[0])}; make it {dim} by {dim}.")
    return torch.tensor(rows, dtype=torch.float64)
