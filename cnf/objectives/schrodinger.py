"""Ground states by variational Monte Carlo, with psi the square root of a flow's density."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.user_functions import guarded, shaped
from cnf.errors import InputError
from cnf.fields.box import Box, walled_axes
from cnf.fields.mlp import MLP
from cnf.fields.pairs import PairField
from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.flow.slater import Slater
from cnf.objectives.base import Batch, Costs, Equation
from cnf.objectives.constants import constant_like
from solvers.checks import whole_number


def refuse_walls(space: Box | None) -> None:
    """Raise for reflecting walls, at which the local energy lacks a boundary term."""
    if walled_axes(space):
        raise InputError(
            "Between reflecting walls the mean local energy is no upper bound, so a ground state "
            "cannot have them; for a hard wall, where the wave function vanishes, use "
            "model.transform.bounded, or the bounds of a cnf.ColumnTransform."
        )


def slater_under(base: object) -> Slater | None:
    """Return the Slater base that a distribution is, or that its flows start from."""
    while base is not None and not isinstance(base, Slater):
        base = getattr(getattr(base, "flow", None), "base", getattr(base, "base_dist", None))
    return base


def _require_variational(flow: CNF) -> None:
    """Raise for a built-in field or a space in which the energy would be no upper bound."""
    refuse_walls(flow.space)
    slater = slater_under(flow.base)
    if slater is None or max(slater.up, slater.down) < 2:
        return
    for field in flow.modules():
        if isinstance(field, MLP):
            raise InputError(
                "A perceptron does not commute with exchanges, so its energy would be no bound for "
                "fermions; set model.field to pairs, or use a cnf.PairField."
            )
        species = field.route.links.species if isinstance(field, PairField) else slater.spins
        if len(set(zip(species, slater.spins, strict=False))) > len(set(slater.spins)):
            raise InputError(
                "Fermions of one spin must be alike, but the field's species tell them apart, as "
                "unequal masses or charges make them; put each kind in its own determinant."
            )


class Schrodinger(Equation):
    """The variational energy of H = -sum over i of (d^2/dx_i^2) / (2 m_i) + V(x), with hbar = 1.

    The wave function is psi = sqrt(p), which serves bosons and distinguishable particles. For
    fermions it takes the signs of a `Slater` base, and the field must commute with their exchanges,
    as a `PairField` does. A flow's space may have periodic coordinates, but no walls.

    Args:
        potential: V, a function from points `(batch, *event)` to one number a sample.
        masses: One positive number, or several that broadcast against the flow's event shape.

    Examples:
        >>> import cnf, torch
        >>> atom = cnf.Schrodinger(lambda x: x.square().sum(-1) / 8)
        >>> atom.local_energy(cnf.CNF(lambda t, z: 0 * z, 1), torch.tensor([[0.0], [2.0]]))
        tensor([0.2500, 0.2500])
    """

    _kinetic_scale: float | None = None
    """About the ground state's kinetic energy, where a task has measured that."""

    def __init__(
        self,
        potential: Callable[[Tensor], Tensor],
        *,
        masses: float | Sequence[float] | Tensor = 1.0,
    ) -> None:
        if not callable(potential):
            raise TypeError(f"potential must be a function of x, got {potential!r}.")
        self.potential = potential
        self.masses = (
            masses if isinstance(masses, Tensor) else torch.tensor(masses, dtype=torch.float64)
        )
        if can_read(self.masses) and not ((self.masses > 0) & self.masses.isfinite()).all():
            raise ValueError(f"masses must be positive, got {masses!r}.")

    def local_energy(self, flow: CNF, x: Tensor) -> Tensor:
        """Return the local energy (H psi) / psi, which is constant only for an eigenstate.

        Args:
            flow: The flow whose density is psi squared.
            x: Points `(..., *event)`.

        Returns:
            One energy for each point, `(...)`.
        """
        return self._energy_and_potential(flow, x)[0]

    def loss(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return the mean local energy of independent samples, with the energy's gradient.

        That gradient is the covariance of the local energy with the gradient of log p, so its
        variance vanishes at the solution.

        Args:
            flow: The flow whose density is psi squared.
            n: The number of samples, at least 2.
            generator: The source of the samples' randomness.
        """
        n, learns = whole_number("n", n, least=2), torch.is_grad_enabled()
        return self._losses(flow, Batch(n, generator, learns_equation=learns)).mean()

    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        _require_variational(flow)
        x = batch.points(flow)
        with torch.set_grad_enabled(batch.learns_equation):
            energies = self._potential(x) + self._kinetic_energy_of_fixed_flow(flow, x)
        return energies + batch.score_function_surrogate(energies, flow.log_prob(x))

    def _costs(self, flow: CNF, batch: Batch) -> Costs:
        x = batch.points(flow)
        energies = self._kinetic_energy(flow, x) + self._potential(x)
        # The unit is the first excitation of an oscillator like this one, or else like the base.
        kinetic, size = self._kinetic_scale, math.prod(flow.event_shape)
        quantum = 4 * kinetic / size if kinetic else float((0.5 / self.masses).mean())
        return Costs(x, energies / quantum, energies)

    def _validation_losses(self, flow: CNF, n: int, generator: torch.Generator) -> Tensor:
        return self.local_energy(flow, flow.sample(n, generator=generator))

    def _jobs(self, *, training: bool) -> tuple[Job, ...]:
        energies = Job("map"), Job("jets")
        return (*energies, Job("log_prob", gradients=True)) if training else energies

    def _loss_scale(self, loss: float) -> float:
        return self._kinetic_scale / 20 if self._kinetic_scale else max(abs(loss), 1e-3) / 30

    def _energy_and_potential(self, flow: CNF, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `local_energy`, and the potential's part of it."""
        _require_variational(flow)
        kinetic = self._kinetic_energy(flow, x)
        potential = self._potential(x.reshape(kinetic.numel(), *flow.event_shape))
        potential = potential.reshape(kinetic.shape)
        return potential + kinetic, potential

    def _potential(self, x: Tensor) -> Tensor:
        values = guarded("objective.potential", self.potential, x)
        return shaped("The potential", values, (len(x),), (len(x), 1)).reshape(len(x))

    def _kinetic_energy(self, flow: CNF, x: Tensor) -> Tensor:
        directions = self._scaled_axes(flow.event_shape, torch.as_tensor(x))
        found = flow.directional_derivatives(x, directions)
        return -found.second[..., 0] / 4 - found.first.square().sum(-1) / 8

    def _kinetic_energy_of_fixed_flow(self, flow: CNF, x: Tensor) -> Tensor:
        """Return the local kinetic energy, with a gradient in the masses alone."""
        with torch.no_grad():
            if not self.masses.requires_grad:
                return self._kinetic_energy(flow, x)
            _, first, second, _ = flow.directional_derivatives(x, curvature="each")
        inverse_masses = self._scaled_axes(flow.event_shape, x).square().sum(0).flatten()
        return -(second / 4 + first.square() / 8) @ inverse_masses

    def _scaled_axes(self, event: tuple[int, ...], like: Tensor) -> Tensor:
        """Return the axes divided by the roots of their masses, `(dim, *event)`."""
        try:
            masses = constant_like(self.masses, like).expand(event)
        except RuntimeError:
            raise ValueError(
                f"masses has shape {tuple(self.masses.shape)}, which does not broadcast to the "
                f"points' {event}; give one number, or one for each coordinate."
            ) from None
        return masses.flatten().rsqrt().diag().reshape(-1, *event)
