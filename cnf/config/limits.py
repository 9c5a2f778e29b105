"""Lower bounds on a training's memory, so that what can never fit is refused at once."""

from cnf.config.root import Config
from cnf.data.columns import Columns
from cnf.data.memory import require_memory

_COPIES_OF_WEIGHTS = 6  # with their gradient, two moments, their average and the best so far
_COPIES_OF_LAYERS = 4  # a layer's input, value and slope, and a gradient
_SMALLEST = {"model": {"hidden": [], "time_degree": 1, "affine": False}, "train": {"batch_size": 1}}


def require_room_to_train(config: Config) -> None:
    """Judge by the config alone. A key that is still to be chosen counts as its smallest value."""
    config = config.with_defaults(_SMALLEST)
    dim, train = config.model.dim or 1, config.train
    _require_room_for_weights(config, dim, 0, "lower model.hidden, model.blocks or model.dim")
    if config.data is None and _on_host(config):
        _require_room_for_batch(config, dim, train.batch_size)
        require_memory(
            train.evaluation_samples * dim * 8,
            f"Evaluating {train.evaluation_samples:,} samples",
            "lower train.evaluation_samples",
        )


def require_room_for_table(config: Config, columns: Columns, rows: int) -> None:
    """Judge a resolved config, once the training rows and their width are known."""
    dim = len(columns.names)
    remedy = "lower model.hidden or model.blocks, or use fewer columns or categories"
    _require_room_for_weights(config, dim, columns.context_dim, remedy)
    if _on_host(config):
        _require_room_for_batch(config, dim, min(config.train.batch_size, rows))


def _require_room_for_weights(config: Config, dim: int, context_dim: int, remedy: str) -> None:
    weights = config.model.count_weights(dim, context_dim)
    copies = _COPIES_OF_WEIGHTS if _on_host(config) else 1
    require_memory(weights * copies * _itemsize(config), f"A model of {weights:,} weights", remedy)


def _require_room_for_batch(config: Config, dim: int, batch: int) -> None:
    require_memory(
        batch * (dim + sum(config.model.hidden)) * _COPIES_OF_LAYERS * _itemsize(config),
        f"A batch of {batch:,} samples",
        "lower train.batch_size",
    )


def _on_host(config: Config) -> bool:
    return not config.device.startswith("cuda")


def _itemsize(config: Config) -> int:
    return 4 if config.dtype == "float32" else 8
