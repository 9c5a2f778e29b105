"""The race's peer in JAX, which needs the `benchmarks` extra."""

from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.cases import Case
from benchmarks.race import measure
from benchmarks.timing import in_own_process

pytestmark = pytest.mark.skipif(not find_spec("folx"), reason="needs the benchmarks extra")


def test_folx_trains_by_its_forward_laplacian_and_agrees(capfd):
    case = Case(2, (4,), 3)
    found = in_own_process(measure, "jax-folx", case, "train", "cpu").result
    assert "full hessian" not in capfd.readouterr().err
    np.testing.assert_allclose(found, measure("eager", case, "train", "cpu").result, rtol=1e-3)
