"""Jets, Laplacians of any function and Jacobian operators."""

# These enter their rules in the tables of `jet`, which therefore need not import them.
from cnf.calculus import propagation  # noqa: F401
from cnf.calculus.rules import linear, nonlinear  # noqa: F401
