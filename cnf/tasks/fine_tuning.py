"""Starting from an earlier run's weights and transform, as `train.init` asks."""

from pathlib import Path

from torch import nn

from cnf.config.fields import FieldConfig, NetworkConfig
from cnf.config.model import SlaterBaseConfig, SpaceConfig
from cnf.config.particles import PairsConfig
from cnf.config.root import Config
from cnf.errors import InputError, notify, quoted
from cnf.runs.format import OwnBase, SlaterBase
from cnf.runs.reader import first_base, own_field, read_weights
from cnf.runs.saved_flow import SavedFlow


def read_start(config: Config) -> tuple[Config, SavedFlow | None]:
    """Return the run that `train.init` names, and the config with that run's model filled in."""
    if config.train.init is None:
        return config, None
    try:
        start = read_weights(Path(config.train.init).expanduser(), own_field(config), "train.init")
    except InputError as error:
        raise (
            error if "train.init" in str(error) else InputError(f"In train.init: {error}")
        ) from None
    model, earlier, columns = config.model, start.manifest.model, start.manifest.columns
    keys = {key: getattr(earlier, key) for key in NetworkConfig.model_fields}
    keys |= {"dim": len(columns.names)}
    asked = {key: getattr(model, key) for key in keys.keys() & model.model_fields_set}
    for key, value in sorted((asked | {"field": model.field.kind}).items()):
        if value not in (None, had := keys.get(key, earlier.field.kind)):
            raise InputError(
                f"The weights of train.init do not fit, as model.{key} is {quoted(value)} here and "
                f"{quoted(had)} in that run; remove model.{key}, or train.init."
            )
    if config.data is None:
        if columns.context:
            raise InputError("train.init names a run with context, which only data can give.")
        keys["names"] = model.names or columns.names
        if len(keys["names"]) == len(columns.names):
            space = model.space.kept(earlier.box, keys["names"], "train.init")
            keys["space"] = SpaceConfig.of(space, keys["names"])
    if model.base.kind == "normal" and start.manifest.base is not None:
        if isinstance(first := first_base(start), OwnBase):
            raise InputError(
                f"train.init names a run that starts from your own base, {first.source}, and "
                "opening a run imports no code; give model.base as that run's config does."
            )
        notify("The run keeps the base of train.init, as model.base names no other.")
    field = own_field(config)
    if field is not None and not isinstance(field.source, nn.Module):
        keys["field"] = field.replace(
            parameters=earlier.field.options["parameters"] | field.parameters
        )
    if isinstance(model.field, PairsConfig):
        keys["field"] = _pairs_of_start(model.field, earlier.field)
    if isinstance(base := start.manifest.base, SlaterBase) and model.base.kind in (
        "normal",
        "slater",
    ):
        had = base.model_dump(exclude={"dim"})
        given = model.base.model_dump(exclude_unset=True, exclude_none=True, exclude={"kind"})
        keys["base"] = SlaterBaseConfig(**had | given)
    return config.replace(model=model.replace(**keys)), start


def _pairs_of_start(field: PairsConfig, earlier: FieldConfig) -> FieldConfig:
    """Return the earlier run's field. Its cusps follow the potential, and its centres may move."""
    assert isinstance(earlier, PairsConfig)
    moved = field.centres and len(field.centres) == len(earlier.centres or [0])
    own = {"cusps", "fermions", *["centres"] * bool(moved)}
    for key, had in earlier.model_dump(exclude=own).items():
        if (value := getattr(field, key)) not in (None, had):
            raise InputError(
                f"The weights of train.init do not fit, as model.field.{key} is {quoted(value)} "
                f"here and {quoted(had)} in that run; remove it, or train.init."
            )
    return earlier.replace(**field.model_dump(include=own))
