"""Limits on a training's numbers and memory, so that what can never work is refused at once."""

from collections.abc import Iterator
from typing import Any

import torch

from cnf.config.root import Config
from cnf.config.sections import Section
from cnf.data.columns import Columns
from cnf.data.memory import require_memory
from cnf.errors import InputError

_COPIES_OF_WEIGHTS = 6  # with their gradient, two moments, their average and the best so far
_COPIES_OF_LAYERS = 4  # a layer's input, value and slope, and a gradient
_SMALLEST = {"model": {"hidden": [], "time_degree": 1, "affine": False}, "train": {"batch_size": 1}}
# Keys that may be as large as one likes, and keys by which training divides.
_UNBOUNDED = {"seconds", "checkpoint_seconds", "max_step_size", "masses", "weights"}
_DIVISORS = {"t1", "masses", "scale"}
_LONGEST_SPAN = 1e6  # Over a longer one, the first change of the weights throws every point away.
_ROUNDING_OF_ERRORS = 0.01  # in a step's error estimate, in units of eps times the step


def require_usable_numbers(config: Config) -> None:
    """Refuse numbers whose squares the config's dtype cannot hold, and steps that cannot arrive."""
    finfo = torch.finfo(getattr(torch, config.dtype))
    for key, value in _numbers(config.replace(data=None), ""):
        name = key.rpartition(".")[2]
        large = abs(value) > finfo.max**0.5 and name not in _UNBOUNDED
        if large or (name in _DIVISORS and value < finfo.tiny**0.5):
            wider = ", or set dtype to float64" if config.dtype == "float32" else ""
            raise InputError(
                f"{key} is {value:g}, which is too {'large' if large else 'small'} to square in "
                f"{config.dtype}; bring it nearer to 1{wider}."
            )
    if config.model.t1 > _LONGEST_SPAN and config.objective.kind != "fokker_planck":
        raise InputError(
            f"model.t1 is {config.model.t1:g}, which is too long to solve; only a Fokker-Planck "
            "equation gives time a meaning, so leave it at 1."
        )
    _require_usable_steps(config, finfo.eps)


def _require_usable_steps(config: Config, eps: float) -> None:
    """Refuse a solver whose grid, tolerances or longest step cannot take it to `model.t1`."""
    solver, length = config.solver.resolved(), config.model.t1 / config.model.blocks
    too_tight = max(solver.rtol, solver.atol) * solver.max_steps < _ROUNDING_OF_ERRORS * eps
    if solver.grid and not min(solver.grid) <= 0 < config.model.t1 <= max(solver.grid):
        raise InputError(
            f"solver.grid must reach from 0 to model.t1, which is {config.model.t1:g}."
        )
    if too_tight and not (solver.steps or solver.grid or solver.method.startswith("scipy:")):
        raise InputError(
            f"solver.rtol and solver.atol are too far below {config.dtype}'s precision, "
            f"{eps:.1g}, for {solver.max_steps:,} steps to meet them; raise them."
        )
    if solver.max_step_size and length / solver.max_step_size > solver.max_steps:
        raise InputError(
            f"{solver.max_steps:,} steps of solver.max_step_size cannot cross a block of length "
            f"{length:g}; raise it, or solver.max_steps."
        )


def require_room_to_train(config: Config) -> None:
    """Refuse a config whose weights or batches cannot fit in memory, before any data is read.

    A key that is still to be chosen counts as its smallest value.
    """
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
    """Refuse a resolved config whose weights or batches cannot fit in memory with this table."""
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
    directions = 2 * (config.objective.options.get("directions") or 0)
    for key, count in ("objective.directions", directions), ("trace.probes", config.trace.probes):
        require_memory(
            batch * dim * (count or 0) * _itemsize(config),
            f"The random vectors of {batch:,} samples",
            f"lower {key} or train.batch_size",
        )


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yield each real number with its key, but for those in mappings: bounds and `parameters`."""
    if isinstance(value, float):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _numbers(item, key)
    elif isinstance(value, Section):
        for name, item in value:
            yield from _numbers(item, f"{key}.{name}" if key else name)


def _on_host(config: Config) -> bool:
    return not config.device.startswith("cuda")


def _itemsize(config: Config) -> int:
    return getattr(torch, config.dtype).itemsize
