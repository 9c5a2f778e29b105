"""The defaults that follow from a table's size. docs/fitting.md has the measurements."""

import math
from typing import Any

from cnf.experiment.config import Config

_NARROWEST, _WIDTH, _WIDEST = 64, 96, 256
_FEW_COLUMNS = 4
_BATCH = 256
_LANES = 32  # The fused kernel takes rows, and is fastest on widths, in multiples of this.
_MOST_STEPS = 4000
_MATCHING_STEPS_A_SOLVE = 5  # Flow matching takes this many steps in the time of one.


def adopt_table_defaults(config: Config, rows: int, dim: int) -> None:
    """Fill in the keys that the user left out, for `rows` training rows of `dim` columns."""
    model, objective = config.model, config.objective
    if "activation" not in model.model_fields_set and dim <= _FEW_COLUMNS:
        model.activation = "tanh"
    if "hidden" not in model.model_fields_set:
        least = _NARROWEST if dim <= _FEW_COLUMNS else _WIDTH
        model.hidden = [min(max(least, _LANES * math.ceil(2 * dim / _LANES)), _WIDEST)] * 2
    # About the error of a covariance matrix from these rows. The regularisers grow with it.
    scarcity = math.sqrt(dim / rows)
    steps = min(75 * rows ** (1 / 3), _MOST_STEPS)
    if objective.kind == "flow_matching":
        optimizer, rate, decay = "adam", 0.01, scarcity
        steps *= _MATCHING_STEPS_A_SOLVE
    else:
        # A high rate regularises. Without decay to match, it makes the field stiff and slow.
        optimizer, rate = "soap", min(max(0.75 * scarcity, 0.01), 0.04)
        decay = max(3.5 * scarcity, 0.08)
        # Rows that are not whitened can have thin directions, which noise would drown.
        if "noise" not in objective.model_fields_set and model.transform.kind != "standardize":
            objective.noise = _rounded(min(3 * scarcity, 0.6))
    if "optimizer" in config.train.model_fields_set and config.train.optimizer == "adam":
        rate = min(rate, 0.02)
    defaults: dict[str, Any] = {
        "steps": round(_rounded(steps)),
        "batch_size": min(_BATCH, _LANES * max(rows // (4 * _LANES), 1)),
        "optimizer": optimizer,
        "learning_rate": _rounded(rate * min(1.0, _WIDTH / max(model.hidden))),
        "weight_decay": _rounded(min(decay, 1.5)),
        "hold": 0.7,
        "average_share": 0.125,
        "patience": 6,
    }
    config.train.adopt(**defaults)


def _rounded(value: float) -> float:
    """Keep two digits, which read well in a run's config."""
    return float(f"{value:.2g}")
