"""The task of a Hamiltonian's ground state."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.quasirandom import SobolEngine

from cnf.config.model import SlaterBaseConfig
from cnf.config.objectives import GroundStateConfig
from cnf.config.root import Config
from cnf.config.types import per_coordinate
from cnf.errors import InputError, notify
from cnf.fields.box import Bounds, Box, units_of
from cnf.fields.cusps import kato_slopes
from cnf.flow.boxed_base import unboxed
from cnf.flow.model import CNF
from cnf.flow.slater import Slater
from cnf.objectives.schrodinger import Schrodinger, refuse_walls, slater_under
from cnf.plots import overview
from cnf.problems.catalog import Harmonic, Hooke, Quartic, built_in
from cnf.problems.densities import Estimate
from cnf.progress import progress_bar
from cnf.runs.run import Run
from cnf.tasks import particles
from cnf.tasks.equation import EquationTask, TrialCall, finite, with_error

_SAMPLES_AT_ONCE, _FEWEST_GROUPS = 2048, 16
_TRIAL_SAMPLES, _EXCHANGED_SAMPLES = 1024, 64
_FIRST_STEPS_OF_PAIRS = 6
# The energy is then within about 1% of the kinetic energy. An atom's soft tails need the least.
_MOST_SPREAD, _MOST_SPREAD_OF_PAIRS, _MOST_SPREAD_OF_ATOMS = 0.2, 0.3, 0.1
_SMALL_ERROR = 3e-4  # of the kinetic energy


class GroundStateTask(EquationTask[Schrodinger]):
    kind = "ground_state"

    natural: ClassVar = {"steps": 500, "batch_size": 512, "learning_rate": 0.1}

    _trained_samples = 0
    """How many samples the reported run trained on. A quarter as many may refine its energy."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._most_spread = _MOST_SPREAD_OF_PAIRS if self.of_particles else _MOST_SPREAD
        if not self.of_particles:
            return
        if self.transform.bounded:
            raise InputError(
                "Particles have their ground state in open space; remove the bounds of "
                "model.transform, and confine them by objective.potential."
            )
        self.first_solver_steps = _FIRST_STEPS_OF_PAIRS
        self.config = self._for_particles(self.config)

    def _for_particles(self, config: Config) -> Config:
        """Fill in the keys of the field and of the base that follow from the Hamiltonian."""
        atom, base, event = self.equation, config.model.base, particles.shape_of(config)
        slater = base if isinstance(base, SlaterBaseConfig) else None
        free = Slater(slater.up, slater.down, slater.shape(event)[1]) if slater else None
        potential, masses = self.on_host(atom._potential), atom.masses.cpu()
        z = _unit_trap_samples(free, event, config.seed)
        self.try_out_shapes(z)
        traits = [*map(tuple, masses.tolist())], free.spins if free else [0] * event[0]
        config = particles.with_species(config, atom.potential, self.start, *traits)
        field = particles.pairs_of(config)
        links = field.links(event)

        # The trap's length comes from the rounded spread, so that the saved config gives the same.
        given, unit = slater and slater.scale, particles.spread_of(z)
        spread = field.scale or particles.rounded(
            unit * (given or particles.scale_of_least_energy(potential, z, masses))
        )
        scale = given or particles.rounded(spread / unit)
        x = scale * z
        particles.check_energy(
            "objective.potential", potential, x[:_EXCHANGED_SAMPLES], links, self.transform
        )
        atom._kinetic_scale = kinetic = particles.kinetic_energy(z, masses) / scale**2
        error = particles.rounded(_SMALL_ERROR * kinetic)
        config = config.with_defaults({"objective": {"standard_error": error}})

        strengths = particles.coulomb_strengths(potential, x, links, scale)
        attraction = particles.attraction_of_nuclei(x, links, strengths)
        if atomic := attraction > kinetic:  # In an atom it is at least twice as much.
            self._most_spread = _MOST_SPREAD_OF_ATOMS
        if slater:
            base = _with_orbitals(slater, scale, atomic=atomic, nuclei=bool(attraction))
            config = config.replace(model=config.model.replace(base=base))
        fermions = bool(slater) if field.fermions is None else field.fermions
        slopes = kato_slopes(links, strengths, masses[:, 0].tolist(), fermions)
        slopes = slopes if field.cusps is None else field.cusps
        config = particles.with_field(config, cusps=slopes, fermions=fermions)
        return config if self.start else particles.sized(config, spread)

    def prepare(self, flow: CNF) -> None:
        super().prepare(flow)
        if fault := self._broken_exchange(flow):
            raise InputError(fault)
        if isinstance(flow.base, Slater) and not flow.base.closed_shells:
            notify(
                "The fermions' last shell is not full, and the flow keeps the symmetry of the "
                "orbitals that were chosen in it; a state of another symmetry or spin may be lower."
            )

    @torch.no_grad()
    def _broken_exchange(self, flow: CNF) -> str | None:
        """Say so if the potential or the flow tells apart fermions of one spin."""
        # The task has tried the potential on a field of pairs, whose species the equation checks.
        known = self.of_particles and isinstance(flow.base, Slater)
        if (slater := slater_under(flow.base)) is None or (known and flow.transform is None):
            return None
        x = flow.sample(_EXCHANGED_SAMPLES, generator=self.fresh_generator(flow))
        parts = {"objective.potential": self.equation._potential, "The flow": flow.log_prob}
        for name, function in parts.items():
            if pair := particles.broken_exchange(function, x, slater.spins):
                return (
                    f"{name} changes when {pair} are exchanged, so the energy is no bound for "
                    "fermions; the potential, model.field and model.transform must not."
                )
        return None

    def build(self, keys: GroundStateConfig, dim: int) -> Schrodinger:
        refuse_walls(self.config.model.space.box(self.columns.names))
        event, masses = self.config.model.event(dim), keys.masses
        if isinstance(masses, list) and len(masses) == event[0]:  # one for each particle
            masses = [mass for mass in masses for _ in range(dim // event[0])]
        masses = torch.tensor(per_coordinate(masses, dim, "objective.masses"), dtype=torch.float64)
        return Schrodinger(self.function_of(keys.potential, dim), masses=masses.reshape(event))

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        yield TrialCall("potential", self.equation.potential, [x], [(len(x),), (len(x), 1)])

    def report(self, run: Run) -> dict[str, Any]:
        self._trained_samples = run.metrics["steps"] * self.batch_size
        return super().report(run)

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        if fault := self._broken_exchange(flow):  # which an own field at rest did not show
            return {"converged": False, "advice": fault}
        atom = self.equation
        energies, potentials = self._local_energies(flow, n)
        found = with_error("energy", Estimate.of(energies.mean(1)))
        found |= {"energy_variance": finite(energies.var()), "samples": energies.numel()}
        kinetic = float((energies - potentials).mean())
        kinetic = max(kinetic, _rotors_energy(flow.space, atom.masses))
        spread = _relative_spread(energies, kinetic, math.prod(flow.event_shape))
        found |= {"energy_spread": finite(spread), "converged": spread <= self._most_spread}
        potential = built_in(atom.potential)
        everywhere = not self.transform.bounded and flow.space is None
        if everywhere and isinstance(potential, Harmonic | Quartic | Hooke):
            exact = potential.ground_energy(atom.masses.flatten().cpu())
            if exact is not None:
                found |= {"exact_energy": exact, "energy_error": finite(energies.mean() - exact)}
        return found

    def _local_energies(self, flow: CNF, n: int) -> Tensor:
        """Return the local energies and the potentials, `(2, independent groups, samples)`.

        There are n, or as many more as their spread says that the wanted error needs.
        """
        atom, generator = self.equation, self.fresh_generator(flow)
        size = min(_SAMPLES_AT_ONCE, n // _FEWEST_GROUPS)
        wanted = self.config.objective.options["standard_error"] or math.inf
        groups: list[Tensor] = []
        count, most = n // size, self._trained_samples // (4 * size)
        with progress_bar("Evaluating") as report:
            while len(groups) < count:
                report(len(groups) / count, "")
                x = _sobol_samples(flow, size, generator)
                groups.append(torch.stack(atom._energy_and_potential(flow, x)).cpu())
                if len(groups) == count:
                    error = Estimate.of(torch.stack(groups)[:, 0].mean(1)).standard_error
                    if error > wanted:
                        # A rare outlier overstates the need, so the count at most doubles.
                        count = min(math.ceil(count * min(1.1 * (error / wanted) ** 2, 2)), most)
        return torch.stack(groups, 1).double()

    def advice(self, solution: dict[str, Any]) -> str:
        spread = solution["energy_spread"]
        amount = "too wide to measure" if spread is None else f"{spread:.2g}"
        return (
            f"The local energy's spread is {amount}, where the true state's is 0 and "
            f"{self._most_spread} would do, so the energy is only an upper bound. "
            f"Train for longer (train.steps, train.seconds), or {self.enlarging}."
        )

    @classmethod
    def figure_of_coordinates(cls, run: Run, flow: CNF) -> Figure:
        return overview.wave_function(flow, run.columns)


def _with_orbitals(
    slater: SlaterBaseConfig, scale: float, *, atomic: bool, nuclei: bool
) -> SlaterBaseConfig:
    """Give the base a trap's length and, unless it has one, an order of its orbitals."""
    if slater.atomic is None and nuclei and max(slater.up, slater.down) > 1:
        notify(
            f"Orbitals are filled in the order of {'an atom' if atomic else 'a trap'}. If "
            "both a trap and nuclei matter, try the other as well, by model.base.atomic."
        )
    return slater.replace(scale=scale, atomic=atomic if slater.atomic is None else slater.atomic)


def _unit_trap_samples(fermions: Slater | None, event: tuple[int, ...], seed: int) -> Tensor:
    """Return samples of the free particles' ground state, in float64 on the CPU."""
    generator, like = torch.Generator().manual_seed(seed), torch.empty((), dtype=torch.float64)
    if fermions:
        return fermions.draw((_TRIAL_SAMPLES,), like, generator)
    shape = _TRIAL_SAMPLES, *event
    return like.new_empty(shape).normal_(0, 0.5**0.5, generator=generator)


def _relative_spread(energies: Tensor, kinetic: float, dim: int) -> float:
    """Return the local energy's mean absolute deviation over kinetic / sqrt(dim).

    That is the same in any units, for any zero of the potential, and for many copies of a system.
    Unlike the variance, it is not ruled by the few samples at a cusp.
    """
    deviation = float((energies - energies.mean()).abs().mean())
    return deviation * math.sqrt(dim) / kinetic if kinetic > 0 else math.inf


def _rotors_energy(space: Box | None, masses: Tensor) -> float:
    """Return a quarter of the free rotors' gaps, as an oscillator's kinetic energy is of its own.

    On a circle the kinetic energy can vanish, and so cannot set the scale of errors alone.
    """
    if space is None:
        return -math.inf
    axes = zip(masses.flatten().tolist(), units_of(space), space.periodic, strict=True)
    return sum(1 / (8 * mass * unit**2) for mass, unit, periodic in axes if periodic)


def _sobol_samples(flow: CNF, n: int, generator: torch.Generator) -> Tensor:
    """Draw a scrambled Sobol set. Its mean is unbiased, and far steadier in few dimensions."""
    dim, like = math.prod(flow.event_shape), next(flow.parameters())
    if unboxed(flow.base) is not None or dim > SobolEngine.MAXDIM:
        return flow.sample(n, generator=generator)
    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    uniform = SobolEngine(dim, scramble=True, seed=seed).draw(n, dtype=torch.float64)
    z = torch.special.ndtri(uniform.clamp(2**-31, 1 - 2**-31)).to(like)
    if flow.space is not None:
        z = Bounds(flow.space, z).at_fractions(uniform.to(like), z)
    return flow.from_base(z.unflatten(1, flow.event_shape))
