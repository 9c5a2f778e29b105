"""The config's keys for the optimiser and its budget."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cnf.experiment.sections import Section
from cnf.experiment.values import (
    Count,
    Positive,
    Share,
    choice,
    or_auto,
)

DEFAULT_STEPS = 2000


class TrainConfig(Section):
    steps: Count | None = None
    seconds: Positive | None = None
    batch_size: Count = 256
    optimizer: Annotated[str, choice(["adam", "soap"])] = "adam"
    learning_rate: Positive = 3e-3
    momentum: Share = 0.9
    evaluation_samples: Annotated[Count, Field(ge=16)] = 8192
    compile: Annotated[bool | Literal["auto"], or_auto("true or false")] = "auto"

    @model_validator(mode="after")
    def _some_budget(self) -> Self:
        if self.steps is None and self.seconds is None:
            self.steps = DEFAULT_STEPS
        return self
