"""Suggesting a role for each column of a table, for the config that `cnf init` drafts."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnf.data.cells import is_accounting_negative, is_number
from cnf.data.dependence import nearly_dependent_columns
from cnf.data.dequantize import grid_width, is_discrete
from cnf.data.ends import turn_filled_by
from cnf.data.outliers import find_outliers
from cnf.data.selection import can_be_standardised, categories_of, is_identifier
from cnf.data.table import Table
from cnf.errors import InputError, listing, quoted

_MOST_MISSING, _MOST_MISSING_TEXT = 0.5, 0.25  # A context is worth fewer rows than a measurement.
_TYPO_FRACTION = 0.01  # More text than this among numbers is the column's nature.

# Names are compared in lower case, and without what parts their words.
_LOG_WEIGHTS = re.compile(r"(log|ln)(w|wt|weights?)")
_WEIGHTS = re.compile(
    r"weights|mult|multiplicity|fnlwgt|(p|f|sample|sampling|survey|importance|frequency|freq|"
    r"posterior|design|final|row|case|event)(weights?|wt|wgt)"
)
_WEIGHTS_OR_A_MASS = re.compile(r"weight|wt|wgt|w")
_OF_A_BODY = re.compile(r"height|length|width|age|size|species|sex|mpg|price|volume")
_DIAGNOSTIC = re.compile(
    r"(minus|neg)?(log|ln)(l|p|like|likelihood|lik|post|posterior|prior|prob)\d*|chi2|chisq|"
    r"acceptstat|acceptancerate|acceptprob|divergent|diverging|treedepth|nleapfrog"
)
_BOOKKEEPING = re.compile(r"chain|draw|iter|iteration|walker|step|stepsize|nsteps|lp")
_LEAST_RANGE = 4  # Row weights reach this far below their median, which masses seldom do.

Role = tuple[str | None, str]
"""The key of `data` under which to list a column, or None to model it, and the reason."""


class Weighting(NamedTuple):
    """A column that seems to hold row weights. One that is not `sure` may be a measurement."""

    name: str
    key: str
    sure: bool


@dataclass(frozen=True)
class Survey:
    """The suggested roles of a table's columns, and how many rows lack a needed value."""

    columns: dict[str, dict[str, str]]
    """For `drop`, `context` and `dequantize`, the columns to list there, each with its reason."""
    weights: Weighting | None
    incomplete_rows: int
    angles: dict[str, tuple[float, float]]
    """The modelled columns that fill a turn in degrees or in radians, each with its ends."""


def survey(table: Table) -> Survey:
    """Suggest roles that training accepts, and that leave it at least half of the rows."""
    for name in table.names:
        table.index(name, "is surveyed")  # a config could not tell two of a name apart
    missing = {index: table.missing(index) for index in range(len(table.names))}
    weights, diagnostics = _find_weights(table), _sampler_diagnostics(table)
    named: dict[int, Role] = dict.fromkeys(diagnostics, ("drop", "a sampler's diagnostic"))
    if weights is not None and weights.sure:
        named[table.names.index(weights.name)] = weights.key, ""
    roles = {i: named.get(i) or _role(table, i, gaps) for i, gaps in missing.items()}
    used = [index for index, (key, _) in roles.items() if key != "drop"]

    def incomplete() -> np.ndarray:
        return np.any([missing[i] for i in roles if roles[i][0] != "drop"], axis=0)

    for index in sorted(used, key=lambda index: -missing[index].sum()):
        if incomplete().mean() > _MOST_MISSING:
            roles[index] = "drop", _missing_in(missing[index])
    if incomplete().any():  # A column may vary only in the rows that are left out.
        table = table.take(np.flatnonzero(~incomplete()))
        for index in (index for index in used if roles[index][0] != "drop" and index not in named):
            roles[index] = _role(table, index, np.zeros(len(table), bool))
    roles |= _dependent(table, roles)
    if not (modelled := _modelled(roles)):
        raise InputError(f"{table.source} has no column of varying numbers; check the file.")
    columns = {
        wanted: {table.names[i]: reason for i, (key, reason) in roles.items() if key == wanted}
        for wanted in ("drop", "context", "dequantize")
    }
    if weights is not None and weights.name in columns["drop"]:
        weights = None
    turns = {table.names[index]: turn_filled_by(table.parsed(index)) for index in modelled}
    angles = {name: turn for name, turn in turns.items() if turn is not None}
    return Survey(columns, weights, int(incomplete().sum()), angles)


def _modelled(roles: dict[int, Role]) -> list[int]:
    return [index for index, (key, _) in roles.items() if key in (None, "dequantize")]


def _role(table: Table, index: int, missing: np.ndarray) -> Role:
    is_text = table.is_text(index)
    if missing.mean() > (_MOST_MISSING_TEXT if is_text else _MOST_MISSING):
        return "drop", _missing_in(missing)
    table = table.take(np.flatnonzero(~missing))
    if is_text:
        return _role_of_text(table, index)
    values = table.parsed(index)
    if not np.isfinite(values).all():
        return "drop", _mixed_with_text(table, index, values)
    if is_identifier(table.names[index], values):
        return "drop", "an identifier"
    values = np.delete(values, find_outliers(values))
    distinct = len(np.unique(values))
    if distinct == 1:
        return "drop", "constant"
    if not can_be_standardised(values):
        return "drop", "too large or too small to standardise"
    if not is_discrete(values):
        return None, ""
    if distinct == 2 or (width := grid_width(values)) is None:
        return "context", f"only {distinct} different numbers"
    return "dequantize", f"{distinct:,} different numbers, in steps of {width:g}"


def _role_of_text(table: Table, index: int) -> Role:
    levels = categories_of(table, index)
    if levels is not None:
        return ("context", f"{len(levels)} categories") if len(levels) > 1 else ("drop", "constant")
    texts = (cell for part in table.parts() for cell in part.text(index) if not is_number(cell))
    example = quoted(next(texts, table.cell(0, index)), 30)
    return "drop", f"too many different texts for categories, such as {example}"


def _mixed_with_text(table: Table, index: int, values: np.ndarray) -> str:
    """Return the reason to drop a column of numbers and text. A mistyped measurement is refused."""
    texts, numbers = np.flatnonzero(~np.isfinite(values)), values[np.isfinite(values)]
    first = table.cell(int(texts[0]), index)
    are_names = (numbers == numbers.round()).all() and len(np.unique(numbers)) == len(numbers)
    are_typos = len(texts) <= max(1, _TYPO_FRACTION * len(table)) and not are_names
    if are_typos or is_accounting_negative(first):
        raise InputError(
            f"{table.bad_cell(int(texts[0]), index, len(texts) - 1)}. If the column holds names "
            "or codes, write a config that lists it under data.drop."
        )
    return f"text among its numbers, such as {quoted(first, 30)} in {table.row_name(texts[0])}"


def _missing_in(missing: np.ndarray) -> str:
    return f"missing in {missing.sum():,} of {len(missing):,} rows"


def _dependent(table: Table, roles: dict[int, Role]) -> dict[int, Role]:
    """Drop each modelled column that the numeric context and earlier columns determine."""
    given = [i for i, (key, _) in roles.items() if key == "context" and not table.is_text(i)]
    if not (modelled := _modelled(roles)):
        return {}
    order, dropped = given + modelled, dict[int, Role]()
    points = np.column_stack([table.parsed(index) for index in order])
    outlying = np.concatenate([find_outliers(values) for values in points.T])
    for found in nearly_dependent_columns(np.delete(points, outlying, 0)):
        if found.column >= len(given):
            others = listing((quoted(table.names[order[i]], 30) for i in found.on), 4)
            dropped[order[found.column]] = "drop", f"{found.relation} of {others}"
    return dropped


def _sampler_diagnostics(table: Table) -> list[int]:
    """Return the positions of the columns in which a sampler reports on itself."""
    names = [name.strip().casefold() for name in table.names]
    # Stan's names end in two underscores, Cobaya's have a part after them, R's start with a point.
    stems = [_folded(name.partition("__")[0]) for name in names]
    found = [
        name.endswith("__")
        or name in (".chain", ".draw", ".iteration")
        or bool(_DIAGNOSTIC.fullmatch(stem))
        for name, stem in zip(names, stems, strict=True)
    ]
    # Alone, logP is more likely a chemist's measurement, and a chain or a step anyone's.
    telling = any(hit and stem != "logp" for hit, stem in zip(found, stems, strict=True))
    if not (telling or {"chain", "draw"} <= set(stems)):
        return []
    return [i for i, stem in enumerate(stems) if found[i] or _BOOKKEEPING.fullmatch(stem)]


def _find_weights(table: Table) -> Weighting | None:
    """Return the column whose name and values best suit row weights, if any do."""
    folded, found = list(map(_folded, table.names)), list[Weighting]()
    sampled = bool(_sampler_diagnostics(table))
    measured = not sampled and any(map(_OF_A_BODY.match, folded))
    for index, name in enumerate(folded):
        log, sure = bool(_LOG_WEIGHTS.fullmatch(name)), bool(_WEIGHTS.fullmatch(name))
        if not (log or sure or _WEIGHTS_OR_A_MASS.fullmatch(name)) or table.is_text(index):
            continue
        values = table.parsed(index)
        values = values[np.isfinite(values)]
        if log and len(values):
            found.append(Weighting(table.names[index], "log_weights", not measured))
        elif values.any() and values.min() >= 0:
            # Multiplicities start at 1, and normalised weights have a sum or a mean of 1.
            scaled = np.isclose([values.min(), values.sum(), values.mean()], 1, rtol=1e-4).any()
            wide = name != "w" and _LEAST_RANGE * values.min() < np.median(values)
            likely = sampled or (not measured and (scaled or wide))
            found.append(Weighting(table.names[index], "weights", bool(sure or likely)))
    return max(found, key=lambda weighting: weighting.sure, default=None)


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"^\s*-", "minus", name.casefold()))
