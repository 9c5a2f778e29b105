"""Frozen groups of config keys, and the unions of those that have a `kind`."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import CoreSchema

from cnf.config.types import fold
from cnf.errors import listing


class Section(BaseModel):
    """A frozen group of keys. One with a `shorthand` may be written as that key's value alone."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expanded(cls, value: Any) -> Any:
        return cls.expand(value)

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Return a section as it was written, with any shorthand expanded to a mapping."""
        if value is None:
            return {}
        if cls.shorthand is None or isinstance(value, Mapping | Section):
            return value
        return {cls.shorthand: value}

    @classmethod
    def all_fields(cls) -> dict[str, Any]:
        """Return pydantic's record of every key that may stand in this section."""
        return cls.model_fields

    @classmethod
    def subsection(cls, key: str | int) -> "type[Section] | None":
        field = cls.all_fields().get(str(key))
        types = () if field is None else (field.annotation, *get_args(field.annotation))
        types = (*types, *(inner for t in types for inner in get_args(t)))  # of an optional family
        return next((t for t in types if isinstance(t, type) and issubclass(t, Section)), None)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with values for the keys that were left out, here or in subsections."""
        changes = {}
        for key, default in defaults.items():
            if isinstance(inner := getattr(self, key), Section):
                changes[key] = inner.with_defaults(default)
            elif key not in self.model_fields_set:
                changes[key] = default
        return self.replace(**changes)


class Variant(Section):
    """A family of sections that stand at the same key. `OneOf[Family]` is their tagged union.

    Each subclass with a literal `kind` is a member. If `own` is one of the kinds, a reference to
    the user's code, or the object itself, may stand for the whole section, and a section with that
    reference under its `code_key` needs no kind.
    """

    shorthand = "kind"
    default_kind: ClassVar[str | None] = None
    code_key: ClassVar[str] = "source"

    kind: str

    @classmethod
    def kinds(cls) -> "dict[str, type[Variant]]":
        """Return this family's members, in the order of their definition."""
        members = dict.fromkeys(get_args(cls.model_fields["kind"].annotation), cls)
        for subclass in cls.__subclasses__():
            members |= subclass.kinds()
        return members

    @classmethod
    def all_fields(cls) -> dict[str, Any]:
        members = [cls, *cls.kinds().values()]
        keys = dict.fromkeys(key for member in members for key in member.model_fields)
        return {k: next(m.model_fields[k] for m in members if k in m.model_fields) for k in keys}

    @classmethod
    def expand(cls, value: Any) -> Any:
        named = isinstance(value, str) and ":" not in value
        if "own" in cls.kinds() and not (named or isinstance(value, Mapping | Section | None)):
            return {"kind": "own", cls.code_key: value}
        if "own" in cls.kinds() and isinstance(value, Mapping) and cls.code_key in value:
            return {"kind": "own", **value}
        return super().expand(value)

    @classmethod
    def tagged(cls, value: Any) -> Any:
        """Return a section with its kind in the exact spelling, if its keys suit that kind."""
        if not isinstance(section := cls.expand(value), Mapping):
            return section
        names = {fold(kind): kind for kind in cls.kinds()}
        kind = names.get(fold(str(section.get("kind", cls.default_kind))))
        if kind is None:
            return section  # The union says what is wrong with it.
        fields = cls.kinds()[kind].model_fields
        if section.keys() <= cls.all_fields().keys():  # or else a misspelt key explains the rest
            own = [key for key in fields if key != "kind"]
            for key in sorted(section.keys() - fields.keys()):
                others = f", which has {listing(own)}" if own else ""
                raise ValueError(f"{key} is no key of kind {kind}{others}; remove it, or set kind.")
            for key in own:
                if fields[key].is_required() and section.get(key) is None:
                    raise ValueError(f"kind {kind} needs the key {key}; add it.")
        return {**section, "kind": kind}

    @property
    def options(self) -> dict[str, Any]:
        """The keys other than `kind`, as keyword arguments."""
        return {key: value for key, value in self if key != "kind"}


def _union_of_kinds(family: type[Variant], handler: GetCoreSchemaHandler) -> CoreSchema:
    members: list[Any] = list(family.kinds().values())
    union = reduce(operator.or_, members)
    tagged: Any = Annotated[union, Field(discriminator="kind"), BeforeValidator(family.tagged)]
    return handler.generate_schema(tagged)


_Family = TypeVar("_Family", bound=Variant)
OneOf = Annotated[_Family, GetPydanticSchema(_union_of_kinds)]


def chosen(description: str) -> Any:
    """Declare a key whose default depends on the problem. It is `None` until `resolve` sets it."""
    return Field(None, description=description)
