"""The built-in jet rules. Importing a module of rules enters them in the table."""

from cnf.calculus.rules import composite, linear, pointwise, products
from cnf.calculus.rules.table import RULES

__all__ = ["RULES", "composite", "linear", "pointwise", "products"]
