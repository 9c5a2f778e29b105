"""The task of a Hamiltonian's ground state."""

from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.quasirandom import SobolEngine

from cnf.config.objectives import GroundStateConfig
from cnf.config.types import per_coordinate
from cnf.flow.model import CNF
from cnf.objectives.schrodinger import Schrodinger
from cnf.plots import overview
from cnf.problems.catalog import Harmonic, Hooke, Quartic
from cnf.problems.densities import Estimate
from cnf.progress import progress_bar
from cnf.runs.run import Run
from cnf.tasks.equation import EquationTask, TrialCall, finite, with_error

_SAMPLES_AT_ONCE, _FEWEST_GROUPS = 2048, 16


class GroundStateTask(EquationTask[Schrodinger]):
    kind = "ground_state"

    def build(self, keys: GroundStateConfig, dim: int) -> Schrodinger:
        potential = keys.potential.build(dim)
        return Schrodinger(potential, masses=per_coordinate(keys.masses, dim, "objective.masses"))

    def trial_calls(self, t: Tensor, x: Tensor) -> Iterator[TrialCall]:
        yield TrialCall("potential", self.equation.potential, [x], [(len(x),), (len(x), 1)])

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        flow.compiled = self.config.train.compile is True  # as training has built its kernel
        atom, generator = self.equation, self.fresh_generator(flow)
        size = min(_SAMPLES_AT_ONCE, n // _FEWEST_GROUPS)
        groups = []
        with progress_bar("Evaluating") as report:
            for index in range(n // size):
                report(index * size / n, "")
                groups.append(atom.local_energy(flow, _sobol_samples(flow, size, generator)))
        energies = torch.stack(groups).cpu().double()
        found = with_error("energy", Estimate.of(energies.mean(1)))
        found |= {"energy_variance": finite(energies.var()), "samples": energies.numel()}
        if not self.transform.bounded and isinstance(atom.potential, Harmonic | Quartic | Hooke):
            exact = atom.potential.ground_energy(atom.masses.expand(flow.event_shape))
            if exact is not None:
                found |= {"exact_energy": exact, "energy_error": finite(energies.mean() - exact)}
        return found

    @classmethod
    def figure(cls, run: Run, flow: CNF) -> Figure:
        return overview.wave_function(flow, run.columns)


def _sobol_samples(flow: CNF, n: int, generator: torch.Generator) -> Tensor:
    """Draw a scrambled Sobol set. Its mean is unbiased, and far steadier in few dimensions."""
    (dim,), like = flow.event_shape, next(flow.parameters())
    if flow.base is not None or dim > SobolEngine.MAXDIM:
        return flow.sample(n, generator=generator)
    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    uniform = SobolEngine(dim, scramble=True, seed=seed).draw(n, dtype=torch.float64)
    return flow.from_base(torch.special.ndtri(uniform.clamp(2**-31, 1 - 2**-31)).to(like))
