"""The continuous adjoint: gradients from a second solve, from t1 back to t0."""

from solvers.backsolve.forward import integrate

__all__ = ["integrate"]
