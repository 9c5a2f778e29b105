"""What a task reads from a system of particles before training: its symmetry, size and cusps.

All of it is measured from the energy or the target, so the user's own is served as a built-in is.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cnf.config.model import GaussianBaseConfig
from cnf.config.particles import PairsConfig, particles_in
from cnf.config.root import Config, Defaults
from cnf.errors import InputError, notify
from cnf.fields.links import Link, Links
from cnf.flow.transforms import ColumnTransform
from cnf.problems.particles import Boltzmann, ParticleEnergy
from cnf.runs.format import Manifest, SlaterBase
from cnf.runs.saved_flow import SavedFlow

Function = Callable[[Tensor], Tensor]
"""One number for each of some points, which it takes and gives in float64 on the CPU."""

_SAME_VALUE = 1e-3  # of the values' spread, which float32's rounding stays below
_FARTHEST_SCALE = 1e6
_TOUCHING = 2.0**-10  # of the scale


def pair_defaults(*, laplacians: bool) -> Defaults:
    """Return the defaults of `model` for a field of pairs.

    Without Laplacians, which magnify roughness, its functions of distance can be much finer.
    """
    return {"field": {"channels": 3, "basis": 12 if laplacians else 32}, "time_degree": 2}


def with_species(
    config: Config, function: object, start: SavedFlow | None, *traits: Sequence[object]
) -> Config:
    """Fill in the field's centres, and split its species by each trait and by any charges."""
    field, (count, dim) = pairs_of(config), shape_of(config)
    energy = function.energy if isinstance(function, Boltzmann) else function
    centres, labels = field.centres, field.links((count, dim)).species
    earlier = None if start is None else start.manifest.model.field.options["centres"]
    if isinstance(energy, ParticleEnergy):
        traits, nuclei = (*traits, energy.charges[:count].tolist()), energy.nuclei.tolist()
        # An earlier run's centres follow the nuclei, as in a scan of a bond's length.
        if nuclei and centres == earlier and (start is None or len(earlier or [0]) == len(nuclei)):
            centres = nuclei
    links = Links.of(count, dim, list(zip(labels, *traits, strict=True)), centres)
    if start is not None and links.species != labels:
        raise InputError(
            "The weights of train.init do not fit, as that run took particles for alike which "
            "differ here in spin, mass or charge; remove train.init."
        )
    same = links.species == labels and field.species
    species = field.species if same else [str(label) for label in links.species]
    return with_field(config, species=species, centres=[list(c) for c in links.centres])


def spread_of(points: Tensor) -> float:
    """Return the root mean square of the coordinates."""
    return float(points.square().mean().sqrt())


def rounded(number: float) -> float:
    """Return three digits of a measured number, for the config."""
    return float(f"{number:.3g}")


def sized(config: Config, scale: float) -> Config:
    """Give the field, and a base that was left out, this spread about the origin."""
    if "base" not in config.model.model_fields_set:
        base = GaussianBaseConfig(kind="gaussian", scale=scale)
        config = config.replace(model=config.model.replace(base=base))
    return with_field(config, scale=pairs_of(config).scale or scale)


def with_field(config: Config, **keys: object) -> Config:
    return config.replace(model=config.model.replace(field=pairs_of(config).replace(**keys)))


def pairs_of(config: Config) -> PairsConfig:
    assert isinstance(config.model.field, PairsConfig)
    return config.model.field


def shape_of(config: Config) -> tuple[int, int]:
    return particles_in(config.model.event(config.model.dim or 1), "model.field")


def species_of(manifest: Manifest) -> Sequence[str] | None:
    """Return a label for each particle of a saved flow, if its field or its base knows of any."""
    field, base = manifest.model.field, manifest.base
    if isinstance(base, SlaterBase):
        return ["up"] * base.up + ["down"] * base.down
    if isinstance(field, PairsConfig):
        return field.species or ["0"] * manifest.model.event(len(manifest.columns.modelled))[0]
    return None


def broken_exchange(function: Function, x: Tensor, labels: Sequence[object]) -> str | None:
    """Name two particles with one label whose exchange changes the function, if there are any."""
    values = function(x)
    finite = values[values.isfinite()]
    if len(finite) < 2:
        return None
    allowed = _SAME_VALUE * (finite - finite.median()).abs().median() + 1e-5 * values.abs()
    for later, label in enumerate(labels):
        if (first := labels.index(label)) != later:
            order = list(range(len(labels)))
            order[first], order[later] = later, first
            if ((function(x[:, order]) - values).abs() > allowed).double().mean() > 0.1:
                return f"particles {first + 1} and {later + 1}"
    return None


def check_energy(
    key: str, function: Function, x: Tensor, links: Links, bounds: ColumnTransform
) -> None:
    """Refuse an energy that a field of pairs cannot serve, and notice centres far from the base."""
    _check_exchanges(key, function, x, links)
    _check_confinement(key, function, x, bounds)
    centres = x.new_tensor(links.centres)
    if centres.mean(0).norm() > max(2 * centres.std(0, correction=0).norm(), spread_of(x) / 2):
        notify("The field's centres lie far from the origin, where the base is; move them there.")


def _check_exchanges(key: str, function: Function, x: Tensor, links: Links) -> None:
    """Refuse a function that tells apart particles which the field cannot."""
    if pair := broken_exchange(function, x, links.species):
        raise InputError(
            f"{key} changes when {pair} are exchanged, which the field takes for alike; give "
            "them different labels in model.field.species."
        )


def _check_confinement(key: str, function: Function, x: Tensor, bounds: ColumnTransform) -> None:
    """Refuse a function that lets the particles move off together along an axis without bounds."""
    values = function(x)
    size = (values - values.median()).abs().median()
    below, above = (
        end.view(x.shape[1:]).isfinite().any(0).tolist() for end in (bounds.lower, bounds.upper)
    )
    for axis, shift in enumerate(4 * spread_of(x) * torch.eye(x.shape[2]).to(x)):
        if below[axis] and above[axis]:
            continue
        moved = function(x - shift if above[axis] else x + shift)
        if (moved - values).abs().median() < 1e-5 * size:
            raise InputError(
                f"{key} is the same wherever the particles are moved together along axis "
                f"{axis + 1}, so they have no density; hold their mean, as the built-in energy's "
                "`tether` or `omega` does."
            )


def attraction_of_nuclei(x: Tensor, links: Links, strengths: Sequence[float]) -> float:
    """Return the typical |q| / r at points x, summed over the centres that attract so."""
    centres, total = x.new_tensor(links.centres), 0.0
    for kind, strength in zip(links.kinds, strengths, strict=True):
        for link in kind if strength < 0 and links.moved_by(kind[0]) == 1 else ():
            distances = (x[:, link.particle] - centres[link.partner - links.particles]).norm(dim=1)
            total -= strength / float(distances.median())
    return total


def kinetic_energy(z: Tensor, masses: Tensor) -> float:
    """Return that of the unit trap's state, from its samples z, by the virial theorem."""
    return float((z.square() / (2 * masses)).mean(0).sum())


def scale_of_least_energy(potential: Function, z: Tensor, masses: Tensor) -> float:
    """Return the length of the trap whose state has the least energy. z samples the unit trap's."""
    kinetic = kinetic_energy(z, masses)

    def energy(log_scale: float) -> float:
        scale = math.exp(log_scale)
        total = kinetic / scale**2 + float(potential(scale * z).mean())
        return total if math.isfinite(total) else math.inf

    # Downhill from 1, so that the potential is not tried much beyond where the state lives.
    best, least = 0.0, energy(0.0)
    for stride in (1.0, 0.3, 0.1, 0.03, 0.01):
        for step in (stride, -stride):
            while abs(best) < math.log(_FARTHEST_SCALE) and (new := energy(best + step)) < least:
                best, least = best + step, new
    if abs(best) >= math.log(_FARTHEST_SCALE):
        how = "spread out" if best > 0 else "draw together"
        raise InputError(
            f"The energy keeps falling as the particles {how}, so there may be no ground state; "
            "check objective.potential, or set model.field.scale."
        )
    return math.exp(best)


def coulomb_strengths(potential: Function, x: Tensor, links: Links, scale: float) -> list[float]:
    """Return for each kind of link the q of a singularity q / r, or 0 if it has none such."""
    return [_strength(potential, x[:8], links, kind[0], scale) for kind in links.kinds]


def _strength(potential: Function, x: Tensor, links: Links, link: Link, scale: float) -> float:
    # Powers of two keep the distances exact in float32.
    gap, x = _TOUCHING * 2.0 ** round(math.log2(scale)), x.clone()
    if links.moved_by(link) == 2:
        x[:, link.partner] = place = (x[:, link.partner] / gap).round() * gap
    else:
        place = x.new_tensor(links.centres[link.partner - links.particles]).float().double()

    def at(distance: float) -> Tensor:
        """Return the mean of both sides, from which a smooth part's slope drops out."""
        sides = x.repeat(2, 1, 1, 1)
        sides[:, :, link.particle] = place
        sides[:, :, link.particle, 0] += x.new_tensor([[distance], [-distance]])
        return potential(sides.flatten(0, 1)).view(2, -1).mean(0)

    near, middle, far = at(gap), at(2 * gap), at(4 * gap)
    strengths = torch.stack([2 * gap * (near - middle), 4 * gap * (middle - far)])
    strength = float(strengths[0].median())
    steady = ((strengths - strength).abs().median(1).values < 0.01 * abs(strength)).all()
    return float(f"{strength:.5g}") if steady else 0.0
