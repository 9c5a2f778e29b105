"""Continuous normalizing flows with exact density derivatives. Names load on first use."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cnf import plots as plots
    from cnf.calculus.jacobians import JacobianOperator as JacobianOperator
    from cnf.calculus.jacobians import sparse_jacobian as sparse_jacobian
    from cnf.calculus.jet import Jet as Jet
    from cnf.calculus.operators import hessian_diagonal as hessian_diagonal
    from cnf.calculus.operators import jacobian_diagonal as jacobian_diagonal
    from cnf.calculus.operators import laplacian as laplacian
    from cnf.calculus.rules import register_jet_rule as register_jet_rule
    from cnf.experiment.run import Run as Run
    from cnf.experiment.run import load as load
    from cnf.experiment.training import train as train
    from cnf.fields.mlp import MLP as MLP
    from cnf.fields.sequence import SequenceEncoder as SequenceEncoder
    from cnf.flow.estimators import Hutchinson as Hutchinson
    from cnf.flow.estimators import HutchPlusPlus as HutchPlusPlus
    from cnf.flow.model import CNF as CNF
    from cnf.flow.results import Derivatives as Derivatives
    from cnf.flow.transforms import ColumnTransform as ColumnTransform
    from cnf.objectives.fokker_planck import FokkerPlanck as FokkerPlanck
    from cnf.objectives.reverse_kl import ReverseKL as ReverseKL
    from cnf.objectives.schrodinger import Schrodinger as Schrodinger
    from solvers import Solver as Solver

_HOMES = {
    "CNF": "cnf.flow.model",
    "ColumnTransform": "cnf.flow.transforms",
    "Derivatives": "cnf.flow.results",
    "FokkerPlanck": "cnf.objectives.fokker_planck",
    "HutchPlusPlus": "cnf.flow.estimators",
    "Hutchinson": "cnf.flow.estimators",
    "JacobianOperator": "cnf.calculus.jacobians",
    "Jet": "cnf.calculus.jet",
    "MLP": "cnf.fields.mlp",
    "ReverseKL": "cnf.objectives.reverse_kl",
    "Run": "cnf.experiment.run",
    "Schrodinger": "cnf.objectives.schrodinger",
    "SequenceEncoder": "cnf.fields.sequence",
    "Solver": "solvers",
    "hessian_diagonal": "cnf.calculus.operators",
    "jacobian_diagonal": "cnf.calculus.operators",
    "laplacian": "cnf.calculus.operators",
    "load": "cnf.experiment.run",
    "register_jet_rule": "cnf.calculus.rules",
    "sparse_jacobian": "cnf.calculus.jacobians",
    "train": "cnf.experiment.training",
}
__all__ = [*_HOMES, "plots"]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("cnf.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'cnf' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


def _require_our_solvers() -> None:
    spec = find_spec("solvers")
    ours = Path(__file__).resolve().parents[1] / "solvers" / "__init__.py"
    if spec is not None and spec.origin is not None and Path(spec.origin).resolve() != ours:
        raise ImportError(
            f"{spec.origin} hides the package 'solvers' that cnf-toolkit installs; "
            "rename it, or take its folder off the import path."
        )


_require_our_solvers()
