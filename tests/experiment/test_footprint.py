import numpy as np
import pytest

import cnf
from cnf.config.model import ModelConfig
from cnf.data import memory
from cnf.errors import InputError


@pytest.mark.parametrize("time", ["none", "concat", "gate"])
@pytest.mark.parametrize("affine", [False, True])
def test_the_count_is_that_of_the_real_matrices(time, affine):
    shape = {"hidden": [5, 7], "time": time, "time_degree": 3, "affine": affine}
    field = cnf.MLP(4, context_dim=2, **shape)
    real = sum(weight.numel() for weight in field.parameters() if weight.ndim == 2)
    assert ModelConfig(blocks=2, **shape).count_weights(4, 2) == 2 * real


@pytest.mark.parametrize(
    ("shape", "message"),
    [((20, 300), "A model of 602,000 weights .* fewer columns"), ((2000, 2), "A batch of 1,600 ")],
)
def test_a_model_that_cannot_fit_its_table_is_refused(monkeypatch, shape, message):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**7)
    config = {
        "data": {"path": np.random.default_rng(0).normal(size=shape)},
        "model": {"hidden": [1000]},
        "train": {"steps": 1, "batch_size": 10**6},
        "device": "cpu",
    }
    with pytest.raises(InputError, match=message):
        cnf.train(config, out="run")
