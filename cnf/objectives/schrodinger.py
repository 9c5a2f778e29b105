"""Ground states by variational Monte Carlo, with psi the square root of a flow's density."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.directions import axes
from cnf.checks import shaped, whole_number
from cnf.flow import local
from cnf.flow.model import CNF
from cnf.objectives.batch import Batch


class Schrodinger:
    """The Hamiltonian H = -sum over i of (d^2/dx_i^2) / (2 m_i) + V(x), with hbar = 1.

    `potential(x)` gives one number a sample. `masses` is a number, or broadcasts against the
    flow's event shape. Since psi = sqrt(p) has no nodes, this finds the ground states of bosons
    and of distinguishable particles, not those of fermions.

    >>> import cnf, torch
    >>> atom = cnf.Schrodinger(lambda x: x.square().sum(-1) / 8)
    >>> atom.local_energy(cnf.CNF(lambda t, z: 0 * z, 1), torch.tensor([[0.0], [2.0]]))
    tensor([0.2500, 0.2500])
    """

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
        """Return (H psi) / psi, which is the same everywhere only for an eigenstate."""
        query = local.query_of(flow, x)
        flat, batch = query.x, len(query.x)
        try:
            masses = self.masses.to(flat.dtype).to(flat.device).expand(query.event)
        except RuntimeError:
            raise ValueError(
                f"masses has shape {tuple(self.masses.shape)}, which does not broadcast to the "
                f"points' {query.event}; give one number, or one for each coordinate."
            ) from None
        slopes, curvature = local.along(flow, query, axes(flat) * masses.flatten().rsqrt(), "sum")
        potential = self.potential(flat.reshape(batch, *query.event))
        potential = shaped("The potential", potential, (batch,), (batch, 1)).reshape(batch)
        return query.scalars(potential - curvature[:, 0] / 4 - slopes.square().sum(1) / 8)

    def loss(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return the mean local energy of n independent samples, with the energy's gradient.

        That gradient is the covariance of the local energy with the gradient of log p, so its
        variance vanishes at the solution.
        """
        return self._losses(flow, Batch(whole_number("n", n, least=2), generator)).mean()

    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        x = batch.points(flow)
        with torch.no_grad():
            energies = self.local_energy(flow, x)
        return energies + batch.pulls(energies, flow.log_prob(x))
