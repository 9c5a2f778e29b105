"""The config's `model` section: the field, the base and the transform."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnf.config.fields import MOST_COORDINATES, FieldConfig, MLPConfig, NetworkConfig
from cnf.config.functions import MixtureKeys
from cnf.config.particles import Few, particles_in
from cnf.config.references import Parameters
from cnf.config.sections import OneOf, Section, Variant, chosen
from cnf.config.types import (
    Count,
    Finite,
    Matrix,
    Names,
    Number,
    Numbers,
    Positive,
    Sizes,
    Source,
    choice,
)
from cnf.data.cells import find_label, is_number
from cnf.data.ends import ends_in
from cnf.errors import InputError, counted, quoted, suggestion
from cnf.fields.box import Box

_Limits = dict[str, list[Number | None]]
_Scale = Annotated[Sizes, Field(description="The standard deviations: a number or a list.")]


class TransformConfig(Section):
    shorthand = "kind"

    kind: Annotated[str, choice(["identity", "standardize", "whiten", "warp"])] = chosen(
        "`whiten` also removes correlations, and `warp` first removes skew and heavy tails. "
        "With another base than `normal` or `uniform`, the default is `standardize`; with your own "
        "loss, it is `identity`."
    )
    positive: Names = Field([], description="Columns that are above 0.")
    bounded: _Limits = Field(
        {},
        description="`{column: [lower, upper]}`, with `null` for an open end. Values must lie "
        "strictly inside, and the density vanishes at a bound. If it does not, use `space.walls`.",
    )

    @field_validator("bounded")
    @classmethod
    def _ordered_with_null_for_infinity(cls, bounded: _Limits) -> _Limits:
        checked: _Limits = {}
        for name, pair in bounded.items():
            ends = [-math.inf, math.inf]
            limits = [end if v is None else v for v, end in zip(pair, ends, strict=False)]
            if len(pair) != 2 or not limits[0] < limits[1]:
                raise ValueError(f"{quoted(name)} has bounds {pair}; write [lower, upper].")
            checked[name] = [limit if math.isfinite(limit) else None for limit in limits]
        return checked

    @model_validator(mode="after")
    def _one_bound_a_column(self) -> Self:
        for name in self.bounded:
            if name in self.positive:
                raise ValueError(f"{quoted(name)} is both positive and bounded; keep one.")
        return self

    @property
    def bounds(self) -> dict[str, tuple[float | None, float | None]]:
        positive = dict.fromkeys(self.positive, (0.0, None))
        return {**positive, **{name: (low, high) for name, (low, high) in self.bounded.items()}}


class SpaceConfig(Section):
    periodic: dict[str, list[Finite]] = Field(
        {},
        description="`{name: [lower, upper]}` for angles and phases, in their own units. Values "
        "beyond the ends are wrapped.",
    )
    walls: dict[str, list[Finite]] = Field(
        {},
        description="`{name: [lower, upper]}` for coordinates between reflecting walls, at which "
        "the density is finite. Values may lie on them.",
    )

    @field_validator("periodic", "walls")
    @classmethod
    def _two_ordered_ends(cls, ends: dict[str, list[float]]) -> dict[str, list[float]]:
        for name, pair in ends.items():
            if len(pair) != 2 or not pair[0] < pair[1]:
                raise ValueError(f"{quoted(name)} has the ends {pair}; write [lower, upper].")
        return ends

    @model_validator(mode="after")
    def _one_kind_a_coordinate(self) -> Self:
        for name in self.periodic.keys() & self.walls.keys():
            raise ValueError(f"{quoted(name)} is both periodic and between walls; keep one.")
        return self

    @property
    def ends(self) -> dict[str, list[float]]:
        return self.periodic | self.walls

    @classmethod
    def of(cls, box: Box | None, names: Sequence[str]) -> Self:
        """Return the keys that give coordinates with these names this space."""
        keys: dict[str, Any] = {"periodic": {}, "walls": {}}
        for name, ends in zip(names, ends_in(box, len(names)), strict=True):
            if ends is not None:
                keys["periodic" if ends.periodic else "walls"][name] = [ends.lower, ends.upper]
        return cls(**keys)

    def kept(self, earlier: Box | None, names: Sequence[str], key: str) -> Box | None:
        """Return the space of the earlier run that `key` names, unless this one differs from it."""
        if self.box(names) not in (None, earlier):
            raise InputError(
                f"model.space differs from that of the run of {key}, which is kept; remove it, or "
                "train that run in this space."
            )
        return earlier

    def box(self, names: Sequence[str]) -> Box | None:
        """Return the space of coordinates with these names, or `None` if they are all open."""
        given: dict[int, str] = {}
        for name in self.ends:
            if len(found := find_label(name, list(names))) != 1:
                raise InputError(
                    f"model.space names {quoted(name)}, which is no modelled coordinate; "
                    f"{suggestion(name, names)}"
                )
            if given.setdefault(found[0], name) != name:
                raise InputError(f"model.space names {quoted(names[found[0]])} twice; keep one.")
        keys = [given.get(axis, "") for axis in range(len(names))]
        lower, upper = zip(*(self.ends.get(key, (None, None)) for key in keys), strict=True)
        return Box(lower, upper, [key in self.periodic for key in keys]) if given else None


class BaseConfig(Variant):
    """The base distribution, which is the density at t = 0."""

    default_kind = "normal"

    kind: str = Field(
        description="The standard normal, a Gaussian, a mixture, a run, your own or free fermions. "
        "`uniform` fills a space, and is normal in its open coordinates. There it is the default, "
        "unless the density evolves from it."
    )


class NormalBaseConfig(BaseConfig):
    kind: Literal["normal"] = "normal"


class UniformBaseConfig(BaseConfig):
    kind: Literal["uniform"]


class GaussianBaseConfig(BaseConfig):
    kind: Literal["gaussian"]
    mean: Numbers = Field(0.0, description="The Gaussian's mean: a number or a list.")
    scale: _Scale = 1.0
    covariance: Matrix | None = Field(
        None, description="A covariance matrix, which `scale` multiplies on both sides."
    )


class MixtureBaseConfig(MixtureKeys, BaseConfig):
    kind: Literal["mixture"]
    scale: _Scale = 1.0


class RunBaseConfig(BaseConfig):
    kind: Literal["run"]
    path: str = Field(description="An earlier run, whose final density is copied into the new one.")
    source: Source = Field(None, description="That run's own base, if it has one.")
    parameters: Parameters = {}


class OwnBaseConfig(BaseConfig):
    kind: Literal["own"]
    source: Source = Field(
        description="`file.py:name` of a torch distribution, or of a function that returns one."
    )
    parameters: Parameters = {}


class SlaterBaseConfig(BaseConfig):
    kind: Literal["slater"]
    up: Few = Field(description="The fermions of one spin, which come first.")
    down: Few = Field(0, description="Those of the other spin.")
    scale: Positive | None = chosen(
        "The trap's length; for a ground state, by default that of the least energy."
    )
    atomic: bool | None = chosen(
        "Fill the orbitals in an atom's order; by default if nuclei do the binding."
    )

    def shape(self, event: tuple[int, ...]) -> tuple[int, int]:
        """Return the number of particles and their dimension, if the spins add up to the first."""
        count, dim = particles_in(event, "A Slater model.base")
        if self.up + self.down != count:
            raise InputError(
                f"model.base has {self.up} + {self.down} fermions, and model.shape "
                f"{counted(count, 'particle')}; mend one."
            )
        return count, dim


class BlocksConfig(NetworkConfig):
    """The keys that define a flow's blocks, in a config and in `run.json` alike."""

    field: OneOf[FieldConfig] = Field(MLPConfig(), description="The kind of vector field.")

    def count_weights(self, dim: int, context_dim: int) -> int:
        """Count the entries of all blocks' matrices."""
        return self.blocks * self.field.count_weights(self, dim, context_dim)


class ModelConfig(BlocksConfig):
    dim: Annotated[Count, Field(le=MOST_COORDINATES)] | None = Field(
        None, description="The number of coordinates. An equation needs it, `names` or `shape`."
    )
    names: Names = Field(
        [], description="The names of an equation's coordinates; by default `x1`, `x2` and so on."
    )
    space: SpaceConfig = Field(
        SpaceConfig(), description="The columns or coordinates that are periodic or between walls."
    )
    base: OneOf[BaseConfig] = Field(
        NormalBaseConfig(), description="The density at t = 0, before the transform."
    )
    transform: TransformConfig = Field(
        TransformConfig(),
        description="The fixed map from the flow's space to the table's units. For an equation it "
        "only imposes bounds, on coordinates by their names.",
    )

    @field_validator("names")
    @classmethod
    def _fit_for_a_header(cls, names: list[str]) -> list[str]:
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{quoted(name)} stands twice; give each coordinate its own name.")
            if not name or name != name.strip() or not name.isprintable() or is_number(name):
                raise ValueError(f"{quoted(name)} cannot head a table's column; write a word.")
        return names

    @model_validator(mode="after")
    def _one_boundary_a_coordinate(self) -> Self:
        for name in self.space.ends.keys() & self.transform.bounds.keys():
            raise ValueError(
                f"{quoted(name)} has ends in both space and transform; keep walls if its density "
                "reaches them, and otherwise the transform's bounds."
            )
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _one_name_a_coordinate(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        model = handler(value)
        if model.names and model.dim not in (None, count := len(model.names)):
            raise ValueError(f"dim is {model.dim}, but names has {count}; remove dim, or mend one.")
        model = model.replace(dim=len(model.names)) if model.names else model
        if model.shape and model.dim not in (None, count := math.prod(model.shape)):
            key = "names" if model.names else "dim"
            raise ValueError(
                f"shape has {count} entries, but {key} says {model.dim}; remove one, or mend it."
            )
        return model.replace(dim=math.prod(model.shape)) if model.shape else model
