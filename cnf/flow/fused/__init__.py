"""Whole solves of a perceptron's flow in one CPU kernel, which is built at first use.

The C++ in `source/` repeats the mathematics of `cnf.fields.closed_form` and `solvers.methods`,
which remain its reference, and adds their transposes for the backward pass.
"""

from cnf.flow.fused.library import usable

__all__ = ["usable"]
