"""Reading a run's flow from its folder, without running any code that the folder names."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.distributions import Distribution

from cnf.config.fields import OwnFieldConfig
from cnf.config.model import OwnBaseConfig, RunBaseConfig
from cnf.config.references import blaming, imported
from cnf.config.root import Config, find_device
from cnf.errors import InputError, on_command_line, option
from cnf.flow.bases import check_base
from cnf.flow.transforms import ColumnTransform
from cnf.runs import format as layout
from cnf.runs.format import Manifest, OwnBase, RunBase
from cnf.runs.saved_flow import SavedFlow, Weights, manifest_of, new_blocks

_SAME_VELOCITY = 1e-4


def read_flow(
    folder: str | os.PathLike[str], device: str | torch.device, base: Any = None, field: Any = None
) -> SavedFlow:
    """Read a run's manifest and weights, with the user's own `base` and `field` if it has those."""
    folder, device = Path(folder).expanduser(), find_device(device)
    saved = read_weights(folder, field)
    first = first_base(saved)
    if isinstance(first, OwnBase) and base is None:
        raise _needs_code(folder, "starts from your own base", "base", first.source)
    if base is not None and not isinstance(first, OwnBase):
        raise InputError(f"{folder} holds its base itself; do not pass one.")
    if isinstance(first, OwnBase) and not isinstance(base, Distribution):
        base = own_base(base, first.parameters)
    return SavedFlow(saved.manifest, saved.weights.to(device), base)


def read_weights(folder: Path, field: Any = None, key: str | None = None) -> SavedFlow:
    """Read a run onto the CPU, without any base of the user's.

    `field` is the user's own, as a config or a caller gives it. With a config's `key` for the run,
    it may be one that the run has no use for.
    """
    manifest = layout.read_manifest(folder)
    with layout.reading(folder / layout.MANIFEST):
        chain = list(_with_bases(manifest))
    own = [each.model.field for each in chain if isinstance(each.model.field, OwnFieldConfig)]
    if own and field is None:
        if key is not None:
            raise InputError(
                f"{key} names a run of your own field, {own[0].source}, and opening a run imports "
                "no code; name that in model.field."
            )
        raise _needs_code(folder, "has your own field", "field", own[0].source)
    if field is not None and not own and key is None:
        raise InputError(f"{folder} holds its field itself; leave out {option('field')}.")
    with nullcontext() if own else layout.reading(folder / layout.MANIFEST):
        saved = SavedFlow(manifest, _empty_weights(manifest, field).double())
    with layout.reading(folder / layout.WEIGHTS) as path:
        state = safetensors.torch.load(layout.verified_bytes(path, manifest))
        if not own:
            saved.weights.load_state_dict(state)
            if not all(weight.isfinite().all() for weight in saved.weights.parameters()):
                raise ValueError("a weight is not finite")  # all that shows without a checksum
    if own:
        given = "model.field" if key else option("field")
        _load_own(saved, state, f"The weights of {key or folder} do not fit {given}")
    return saved


def rebuilt(manifest: Manifest, state: dict[str, torch.Tensor], config: Config) -> SavedFlow:
    """Return the flow that a config has trained, from its manifest and its weights."""
    field, given = own_field(config), config.model.base
    saved = SavedFlow(manifest, _empty_weights(manifest, field).double())
    saved.weights.load_state_dict(state)
    if not isinstance(given, OwnBaseConfig | RunBaseConfig):
        return saved
    return SavedFlow(manifest, saved.weights, own_base(given.source, given.parameters))


def first_base(saved: SavedFlow) -> layout.Base | None:
    """Return the base of the first run in a chain of runs that each start from the last."""
    return list(_with_bases(saved.manifest))[-1].base


def own_field(config: Config) -> OwnFieldConfig | None:
    return config.model.field if isinstance(config.model.field, OwnFieldConfig) else None


def read_base_run(config: Config, dim: int | None = None) -> SavedFlow:
    """Read the run that a config names as its base, which must have `dim` coordinates if given."""
    given = config.model.base
    assert isinstance(given, RunBaseConfig)
    saved = read_weights(Path(given.path).expanduser(), own_field(config), "model.base.path")
    columns, first = saved.manifest.columns, first_base(saved)
    if columns.context or dim not in (None, len(columns.names)):
        raise InputError(
            f"model.base.path names {given.path}, which cannot be the base; "
            f"choose a run of {dim or 'the same'} coordinates without context."
        )
    if isinstance(first, OwnBase) and given.source is None:
        raise InputError(
            f"{given.path} starts from your own base, {first.source}, and opening a run imports no "
            "code; name that in model.base.source."
        )
    if given.source is not None and not isinstance(first, OwnBase):
        raise InputError(f"{given.path} holds its base itself; remove model.base.source.")
    own = own_base(given.source, given.parameters, saved.event)
    return SavedFlow(saved.manifest, saved.weights, own)


def own_base(
    source: Any, parameters: dict[str, Any], event: tuple[int, ...] | None = None
) -> Distribution | None:
    """Return the distribution that a config names, or that the function it names returns."""
    found = imported(source, parameters, "model.base", arguments=0)
    with blaming("model.base is not usable"):
        base = found() if callable(found) and not isinstance(found, Distribution) else found
        if event is not None or not isinstance(base, Distribution):
            check_base(base, event or ())
    return base


def _empty_weights(manifest: Manifest, field: Any) -> Weights:
    shape, columns, base = manifest.model, manifest.columns, manifest.base
    if isinstance(record := shape.field, OwnFieldConfig):  # whose own `source` is never imported
        configured = isinstance(field, OwnFieldConfig)
        source, parameters = (field.source, field.parameters) if configured else (field, {})
        source = imported(source, {}, "model.field", arguments=0)
        parameters = {} if isinstance(source, nn.Module) else record.parameters | parameters
        shape = shape.replace(field=record.replace(source=source, parameters=parameters))
    transform = ColumnTransform(len(columns.names), **shape.transform_options(columns))
    earlier = _empty_weights(manifest_of(base), field) if isinstance(base, RunBase) else None
    return Weights(new_blocks(shape, columns), transform, earlier)


def _load_own(saved: SavedFlow, state: dict[str, torch.Tensor], unfit: str) -> None:
    """Put saved weights into the user's own modules, and refuse any but those that were trained."""
    remedy = "give the module that was trained, built with the same parameters"
    try:
        saved.weights.load_state_dict(state)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip().rstrip(".")
        raise InputError(f"{unfit} ({reason}); {remedy}.") from None
    each: SavedFlow | None = saved
    while each is not None:
        if (expected := each.manifest.field_check) is not None:
            with blaming(f"{unfit}, which failed"):
                found = each.field_check() or []
            if not np.allclose(found, expected, rtol=_SAME_VELOCITY, atol=1e-12):
                raise InputError(f"{unfit}, which makes another velocity of them; {remedy}.")
        each = each.earlier()


def _needs_code(folder: Path, has: str, name: str, source: str) -> InputError:
    how = f"--{name} file.py:name" if on_command_line.get() else f"cnf.load(folder, {name}=...)"
    return InputError(
        f"{folder} {has}, {source}, and opening a run imports no code; pass it, as in {how}."
    )


def _with_bases(manifest: Manifest) -> Iterator[Manifest]:
    yield manifest
    if isinstance(manifest.base, RunBase):
        yield from _with_bases(manifest_of(manifest.base))
