"""The config's keys for the optimiser and its budget."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cnf.experiment.sections import Section
from cnf.experiment.values import Count, Positive, Share, Weight, choice, or_auto

DEFAULT_STEPS = 2000
_BUDGET = {"steps", "seconds"}


class TrainConfig(Section):
    steps: Count | None = Field(
        None,
        description="Stop after this many steps. Without `seconds`, equations take 2,000, "
        "and tables choose by their size.",
    )
    seconds: Positive | None = Field(
        None, description="Stop after this much wall-clock time, compiling and validation included."
    )
    batch_size: Count = Field(
        256,
        description="Rows or samples in a step, over all processes. Tables choose by their size.",
    )
    optimizer: Annotated[str, choice(["adam", "soap"])] = Field(
        "soap",
        description="Adam, or SOAP: Adam in each weight matrix's eigenbases. "
        "Flow matching: `adam`.",
    )
    learning_rate: Positive = Field(
        0.03,
        description="The peak of a short rise and a cosine fall to zero. "
        "Equations: 0.02. Tables choose by their size.",
    )
    hold: Share = Field(
        0.0,
        description="The share of the budget before the rate begins to fall. Tables: 0.7.",
    )
    momentum: Share = Field(
        0.9, description="The decay of the gradient's running mean. Stationary equations: 0.25."
    )
    weight_decay: Weight = Field(
        0.0,
        description="Each step shrinks the weight matrices by this times the learning rate. "
        "Tables choose by their size.",
    )
    average_share: Annotated[Positive, Field(le=1)] = Field(
        0.05,
        description="The share of the steps so far that the running average of the weights spans. "
        "Tables: 0.125.",
    )
    average_steps: Count = Field(
        200, description="The most steps that the running average of the weights spans."
    )
    validate_every: Count = Field(250, description="The most steps between two validations.")
    patience: Count | None = Field(
        None,
        description="After this many validations without a gain, anneal briefly and stop. "
        "`null` uses the whole budget. Tables choose their own.",
    )
    evaluation_samples: Annotated[Count, Field(ge=16)] = Field(
        8192, description="Samples behind the errors that an equation's run reports."
    )
    compile: Annotated[bool | Literal["auto"], or_auto("true or false")] = Field(
        "auto", description="Compile the field. `auto` does where the run is long enough to gain."
    )
    checkpoint_seconds: Positive = Field(10.0, description="Seconds between two checkpoints.")
    tensorboard: bool = Field(
        False, description="Also write the log as TensorBoard events, which needs that extra."
    )

    @model_validator(mode="after")
    def _some_budget(self) -> Self:
        if self.steps is None and self.seconds is None:
            self.steps = DEFAULT_STEPS
            self.model_fields_set.difference_update(_BUDGET)
        return self

    def adopt(self, **defaults: Any) -> None:
        """Take a task's own defaults for the keys that the user left out.

        A budget from the user, in steps or in seconds, displaces both of the task's.
        """
        given = self.model_fields_set
        given = given | _BUDGET if given & _BUDGET else given
        for key in defaults.keys() - given:
            setattr(self, key, defaults[key])
