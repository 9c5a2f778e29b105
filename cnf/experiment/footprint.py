"""The least memory that training needs, as far as a config alone tells."""

from itertools import pairwise

from cnf.data.memory import require_memory
from cnf.experiment.config import Config

_COPIES_OF_WEIGHTS = 6  # with their gradient, two moments, their average and the best so far
_COPIES_OF_LAYERS = 4  # a layer's input, value and slope, and a gradient


def require_room_to_train(config: Config) -> None:
    model, train, size = config.model, config.train, 4 if config.dtype == "float32" else 8
    dim = model.dim or 1
    weights = sum(a * b for a, b in pairwise([dim, *model.hidden, dim]))
    weights = model.blocks * (weights + model.affine * model.time_degree * dim**2)
    on_host = not config.device.startswith("cuda")
    require_memory(
        weights * size * (_COPIES_OF_WEIGHTS if on_host else 1),
        f"A model of {weights:,} weights",
        "lower model.hidden, model.blocks or model.dim",
    )
    if on_host and config.data is None:  # a table's batches are no larger than the table
        require_memory(
            train.batch_size * (dim + sum(model.hidden)) * size * _COPIES_OF_LAYERS,
            f"A batch of {train.batch_size:,} samples",
            "lower train.batch_size",
        )
        require_memory(
            train.evaluation_samples * dim * 8,
            f"Evaluating {train.evaluation_samples:,} samples",
            "lower train.evaluation_samples",
        )
