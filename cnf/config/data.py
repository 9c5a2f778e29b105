"""The config's `data` section: the table, and how it is read and split."""

from dataclasses import fields
from numbers import Real
from os import PathLike
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from cnf.config.sections import Section
from cnf.config.types import Count, Fraction, Names, Positive, Whole, choice
from cnf.data.cells import is_number
from cnf.data.options import TableFormat, decimal_named, separator_named
from cnf.data.toys import TOYS
from cnf.errors import quoted

DEFAULT_TOY_ROWS = 20_000
_DEQUANTIZE_SCHEMA: dict[str, Any] = {
    "items": {"type": "string"},
    "additionalProperties": {"type": "number", "exclusiveMinimum": 0},
}


def _dequantized(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, str):
        word = value.strip().casefold()
        if word in ("true", "yes", "on", "all", "auto"):
            return True
        if word in ("false", "no", "off", "none"):
            return False
        return [value]
    try:
        return False if value is None else handler(value)
    except ValidationError:
        raise ValueError(
            f"{quoted(value)} is not valid; write true, a list of columns, or widths above 0 "
            "such as {age: 1}."
        ) from None


def is_table(validation: Any) -> bool:
    """Whether a value of `data.validation` stands for a table, and not for a fraction."""
    if isinstance(validation, str):
        return not is_number(validation) and not validation.rstrip().endswith("%")
    return not isinstance(validation, Real | None)


def _or_table(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    return _one_file(value) if is_table(value) else handler(value)


def _one_file(value: Any) -> Any:
    several = isinstance(value, list) and all(isinstance(item, str | PathLike) for item in value)
    if several or (isinstance(value, str) and "\0" in value):
        raise ValueError(f"{quoted(value)} is not a path; give that of one table.")
    return value


class DataConfig(Section):
    shorthand = "path"

    path: Annotated[Any, AfterValidator(_one_file)] = Field(
        None, description="The table's file or, in Python, the table itself."
    )
    toy: Annotated[str, choice(TOYS)] | None = Field(
        None, description="A built-in two-dimensional density, in place of a table."
    )
    rows: Annotated[Count, Field(le=10**8)] | None = Field(
        None, description=f"How many rows of the toy to draw; {DEFAULT_TOY_ROWS:,} unless set."
    )
    drop: Names = Field([], description="Columns to leave out.")
    context: Names = Field([], description="Columns to condition on, of numbers or categories.")
    weights: str | None = Field(None, description="A column that says how much each row counts.")
    log_weights: str | None = Field(None, description="A column of the weights' logarithms.")
    time: str | None = Field(
        None, description="For your own loss: a column with the flow's time of each row."
    )
    missing: Annotated[str, choice(["refuse", "drop"])] = Field(
        "refuse", description="What becomes of rows that lack a value in a column that is used."
    )
    duplicates: Annotated[str, choice(["keep", "drop"])] = Field(
        "keep", description="What becomes of rows that repeat an earlier one, before the split."
    )
    outliers: Annotated[str, choice(["drop", "keep"])] = Field(
        "drop", description="What becomes of the few rows with a value far from all others."
    )
    dequantize: Annotated[
        bool | list[str] | dict[str, Positive],
        WrapValidator(_dequantized),
        WithJsonSchema(_DEQUANTIZE_SCHEMA),
    ] = Field(
        False,
        description="Columns to spread over their grid with uniform noise: a list, "
        "`{name: width}`, or `true` for all that are discrete or rounded.",
    )
    validation: Annotated[
        Fraction,
        WrapValidator(_or_table),
        PlainSerializer(lambda value: value if isinstance(value, float) else None),
        WithJsonSchema({"type": "string", "ge": 0, "lt": 1}),
    ] = Field(0.1, description="The fraction of rows that guides training, or a table of them.")
    test: Fraction = Field(0.1, description="The fraction of rows held out for the final figure.")
    separator: Annotated[str, AfterValidator(separator_named)] | None = Field(
        None, description="comma, semicolon, tab, space or one character; detected unless set."
    )
    decimal: Annotated[str, AfterValidator(decimal_named)] | None = Field(
        None, description="point or comma; detected unless set."
    )
    header: bool | None = Field(
        None, description="Whether a line names the columns; detected unless set."
    )
    skip_lines: Annotated[Whole, Field(ge=0, le=10**9)] = Field(
        0, description="Lines to ignore at the top of the file or sheet."
    )
    encoding: str | None = Field(
        None, description="The text's encoding, such as cp1251; detected unless set."
    )
    sheet: str | None = Field(
        None, description="A workbook's sheet, by name or counted from 1; needed among several."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.toy is None):
            raise ValueError("it needs one source; set either data.path or data.toy.")
        if self.toy is None and self.rows is not None:
            raise ValueError("data.rows is the size of a toy; remove it to use the whole table.")
        if self.validation_fraction + self.test >= 1:
            raise ValueError("validation and test leave no rows to train on; lower them.")
        if self.weights is not None and self.log_weights is not None:
            raise ValueError("weights and log_weights say the same; keep one.")
        return self

    @property
    def validation_fraction(self) -> float:
        return 0.0 if is_table(self.validation) else self.validation

    @property
    def table_format(self) -> TableFormat:
        return TableFormat(**{key.name: getattr(self, key.name) for key in fields(TableFormat)})
