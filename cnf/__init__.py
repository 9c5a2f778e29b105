"""Continuous normalizing flows with exact density derivatives.

The public names are those of `__init__.pyi`, and each loads on first use.
"""

from importlib.util import find_spec
from pathlib import Path

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _require_our_solvers() -> None:
    spec = find_spec("solvers")
    ours = Path(__file__).resolve().parents[1] / "solvers" / "__init__.py"
    if spec is not None and spec.origin is not None and Path(spec.origin).resolve() != ours:
        raise ImportError(
            f"{spec.origin} hides the package 'solvers' that cnf-toolkit installs; "
            "rename it, or take its folder off the import path."
        )


_require_our_solvers()
