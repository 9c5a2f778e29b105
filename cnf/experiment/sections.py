"""Groups of config keys."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, model_serializer, model_validator

from cnf.errors import listing


class Section(BaseModel):
    """A group of keys. One with a `shorthand` may be written as that key's value alone."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expanded(cls, value: Any) -> Any:
        return cls.expand(value)

    @classmethod
    def expand(cls, value: Any) -> Any:
        if value is None:
            return {}
        if cls.shorthand is None or isinstance(value, Mapping | cls):
            return value
        return {cls.shorthand: value}

    @classmethod
    def subsection(cls, key: str | int) -> "type[Section] | None":
        field = cls.model_fields.get(str(key))
        kinds = () if field is None else (field.annotation, *get_args(field.annotation))
        return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


class Kinded(Section):
    """A section whose `kind` decides which other keys it has.

    If `own` is one of its kinds, a reference to the user's code, or the object itself, may stand
    for the whole section.
    """

    shorthand = "kind"
    keys: ClassVar[dict[str, tuple[str, ...]]]
    required: ClassVar[tuple[str, ...]] = ()

    kind: str

    @classmethod
    def expand(cls, value: Any) -> Any:
        named = isinstance(value, str) and ":" not in value
        if "own" in cls.keys and not (named or value is None or isinstance(value, Mapping | cls)):
            return {"kind": "own", "source": value}
        return super().expand(value)

    @model_validator(mode="after")
    def _keys_of_the_kind(self) -> Self:
        own = self.keys[self.kind]
        for key in sorted(self.model_fields_set - {"kind", *own}):
            others = f", which has {listing(own)}" if own else ""
            raise ValueError(
                f"{key} is no key of kind {self.kind}{others}; remove it, or set kind."
            )
        for key in own:
            if (key in self.required or self.kind == "own") and getattr(self, key) is None:
                raise ValueError(f"kind {self.kind} needs the key {key}; add it.")
        return self

    @model_serializer(mode="wrap")
    def _without_other_kinds(self, handler: Any) -> dict[str, Any]:
        return {k: v for k, v in handler(self).items() if k in ("kind", *self.keys[self.kind])}

    @property
    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.keys[self.kind]}
