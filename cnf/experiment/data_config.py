"""The config's keys for the table and how it is read."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from cnf.data.dialect import TableFormat, decimal_named, separator_named
from cnf.data.toys import TOYS
from cnf.experiment.sections import Section
from cnf.experiment.values import (
    Count,
    Names,
    Share,
    Whole,
    choice,
)

DEFAULT_TOY_ROWS = 20_000


class DataConfig(Section):
    shorthand = "path"

    path: Any = None  # or, in Python, the table itself
    toy: Annotated[str, choice(TOYS)] | None = None
    rows: Annotated[Count, Field(le=10**8)] | None = None
    drop: Names = []
    context: Names = []
    validation: Share = 0.1
    test: Share = 0.1
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: Annotated[Whole, Field(ge=0, le=10**9)] = 0
    encoding: str | None = None

    @field_validator("separator")
    @classmethod
    def _separator(cls, value: str | None) -> str | None:
        return None if value is None else separator_named(value)

    @field_validator("decimal")
    @classmethod
    def _decimal(cls, value: str | None) -> str | None:
        return None if value is None else decimal_named(value)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.toy is None):
            raise ValueError("it needs one source; set either data.path or data.toy.")
        if self.toy is None and self.rows is not None:
            raise ValueError("data.rows is the size of a toy; remove it to use the whole table.")
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave no rows to train on; lower them.")
        if self.toy is not None:
            self.rows = self.rows or DEFAULT_TOY_ROWS
        return self

    @property
    def table_format(self) -> TableFormat:
        return TableFormat(
            self.separator, self.decimal, self.header, self.skip_lines, self.encoding
        )
