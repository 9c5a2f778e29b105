"""The config's keys for particles: their field and their built-in energies."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import combinations
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from cnf.config.fields import FieldConfig, NetworkConfig
from cnf.config.functions import OwnPotentialConfig, PotentialConfig, TargetConfig
from cnf.config.references import Parameters, imported
from cnf.config.sections import OneOf, Variant, chosen
from cnf.config.types import (
    Count,
    Finite,
    Matrix,
    Numbers,
    Positive,
    Source,
    Weight,
    Whole,
    per_coordinate,
)
from cnf.errors import InputError, counted
from cnf.fields.cusps import Cusps
from cnf.fields.links import Links
from cnf.fields.pairs import PairField
from cnf.problems import particles

Few = Annotated[Whole, Field(ge=0, le=100)]
_MOST_PARTICLES = 300


def particles_in(event: tuple[int, ...], key: str) -> tuple[int, int]:
    """Return the number of particles and their dimension, which `key` cannot do without."""
    if len(event) != 2:
        raise InputError(f"{key} is for particles; set model.shape to [particles, dimensions].")
    if event[0] > _MOST_PARTICLES:
        raise InputError(f"{key} is for up to {_MOST_PARTICLES} particles; lower model.shape.")
    return event[0], event[1]


class PairsConfig(FieldConfig):
    takes_events = True

    kind: Literal["pairs"]
    species: list[str] | None = chosen(
        "A label for each particle. By default they differ only in spin, mass and charge."
    )
    centres: Matrix | None = chosen(
        "Fixed points that act on the particles; by default the built-in nuclei, or the origin."
    )
    scale: Positive | None = chosen("The typical spread of a coordinate; by default measured.")
    channels: Few | None = chosen("The vectors at each particle that give forces between three.")
    basis: Annotated[Count, Field(le=100)] | None = chosen("Terms in each function of distance.")
    cusps: list[Finite] | None = chosen(
        "The slope of log psi where a link vanishes, for each pair of species and then for each "
        "species at each centre. By default it is measured from the potential; `[]` is none."
    )
    fermions: bool | None = chosen("Whether psi vanishes where two of a species meet.")

    def links(self, event: tuple[int, ...]) -> Links:
        try:
            return Links.of(*particles_in(event, "model.field"), self.species, self.centres)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"In model.field: {error}") from None

    def build(self, network: NetworkConfig, dim: int, context_dim: int) -> nn.Module:
        if context_dim or network.box is not None:
            key = "data.context" if context_dim else "model.space"
            raise InputError(f"The field of kind pairs cannot have {key}; remove one of them.")
        links, sizes = self.links(network.event(dim)), {"scale", "channels", "basis"}
        return PairField(
            links.particles,
            links.dim,
            species=links.species,
            centres=links.centres,
            time_degree=network.time_degree * (network.time != "none"),
            t1=network.t1,
            **self.model_dump(include=sizes, exclude_none=True),
        )

    def closing_block(self, event: tuple[int, ...], duration: float) -> nn.Module | None:
        if not self.cusps:
            return None
        links = self.links(event)
        if len(self.cusps) != len(links.kinds):
            raise InputError(
                f"model.field.cusps has {counted(len(self.cusps), 'slope')} for "
                f"{counted(len(links.kinds), 'kind')} of link; remove it, to have them measured."
            )
        nodes = [bool(self.fermions) and links.are_alike(kind[0]) for kind in links.kinds]
        return Cusps(links, self.cusps, nodes, self.scale or 1.0, duration)

    def count_weights(self, network: NetworkConfig, dim: int, context_dim: int) -> int:
        functions = len(self.links(network.event(dim)).kinds) * (1 + 3 * (self.channels or 0))
        return (1 + network.time_degree) * functions * (self.basis or 1)

    def output_weights(self, block: nn.Module) -> list[Tensor]:
        return [block._outputs()] if isinstance(block, PairField) else []

    def describe(self, network: NetworkConfig) -> str:
        cusps = ", and then cusps" if self.cusps else ""
        return f"of pair forces with {counted(self.channels or 0, 'channel')}{cusps}"


class PairEnergyConfig(Variant):
    kind: str = Field(description="A Gaussian bump, a polynomial in the distance r, or your own.")

    @abstractmethod
    def build(self) -> particles.PairEnergy: ...


class GaussianPairConfig(PairEnergyConfig):
    kind: Literal["gaussian"]
    strength: Finite = Field(1.0, description="The factor of exp(-r^2 / (2 width^2)).")
    width: Positive = Field(1.0, description="The bump's width.")

    def build(self) -> particles.PairEnergy:
        return particles.GaussianPair(**self.options)


class PolynomialPairConfig(PairEnergyConfig):
    kind: Literal["polynomial"]
    quadratic: Finite = Field(0.0, description="The factor of (r - distance)^2.")
    quartic: Weight = Field(0.0, description="The factor of (r - distance)^4.")
    distance: Weight = Field(0.0, description="The distance about which it is expanded.")

    def build(self) -> particles.PairEnergy:
        return particles.PolynomialPair(**self.options)


class OwnPairConfig(PairEnergyConfig):
    kind: Literal["own"]
    source: Source = Field(description="`file.py:name` of a function of each distance r.")
    parameters: Parameters = {}

    def build(self) -> particles.PairEnergy:
        return imported(self.source, self.parameters, "The energy's pair", arguments=1)


class ParticlesConfig(PotentialConfig):
    kind: Literal["particles"]
    omega: Weight = Field(0.0, description="A trap: each particle has omega^2 |x|^2 / 2.")
    tether: Weight = Field(0.0, description="The factor of half the squared norm of their mean.")
    charges: Numbers = Field(
        0.0, description="A charge, or one for each particle. Two at a distance r have q q' / r."
    )
    nuclei: Matrix | None = Field(None, description="The places of fixed charges.")
    nuclear_charges: Numbers = Field(1.0, description="Their charge, or one for each.")
    pair: OneOf[PairEnergyConfig] | None = Field(None, description="A further energy of each pair.")

    def build(self, dim: int) -> Callable:
        return self.build_for((dim,))

    def build_for(self, event: tuple[int, ...]) -> Callable:
        (count, dim), nuclei = particles_in(event, "An energy of kind particles"), self.nuclei or []
        for place in nuclei:
            per_coordinate(place, dim, "Each of the energy's nuclei")
        if any(one == other for one, other in combinations(nuclei, 2)):
            raise InputError("Two of the energy's nuclei are at one place; move or remove one.")
        charges = per_coordinate(self.charges, count, "The energy's charges", "particles")
        fixed = per_coordinate(self.nuclear_charges, len(nuclei), "nuclear_charges", "nuclei")
        if nuclei and not any(charges):
            raise InputError(
                "The energy has nuclei, but no charges; for electrons, set those to -1."
            )
        pair = None if self.pair is None else self.pair.build()
        return particles.ParticleEnergy(self.omega, self.tether, charges, nuclei, fixed, pair)


class BoltzmannConfig(TargetConfig):
    kind: Literal["boltzmann"]
    energy: OneOf[PotentialConfig] = Field(description="The energy, as a ground state's potential.")
    temperature: Positive = Field(1.0, description="The density is exp(-energy / temperature).")

    def build(self, dim: int) -> Callable:
        return self.build_for((dim,))

    def build_for(self, event: tuple[int, ...]) -> Callable:
        if isinstance(self.energy, OwnPotentialConfig):
            energy = self.energy.imported_as("objective.target.energy")
        else:
            energy = self.energy.build_for(event)
        return particles.Boltzmann(energy, self.temperature)
