"""The kinds of vector field that a config or a run's manifest can name."""

from abc import abstractmethod
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from cnf.config.sections import Section, Variant, chosen
from cnf.config.types import Count, Positive, Widths, choice
from cnf.errors import listing
from cnf.fields.activations import ACTIVATIONS
from cnf.fields.mlp import MLP, TIME_MODES


class NetworkConfig(Section):
    """The keys of `model` from which a field of any kind is built."""

    hidden: Widths = chosen("The layers' widths; add blocks before a third layer.")
    activation: Annotated[str, choice(ACTIVATIONS)] = chosen("The hidden layers' smooth function.")
    time: Annotated[str, choice(TIME_MODES)] = Field(
        "gate", description="How time reaches the layers."
    )
    time_degree: Annotated[Count, Field(le=100)] = chosen(
        "The degree of the layers' polynomials in time."
    )
    affine: bool = chosen("Add A(t) z + b(t) to the field.")
    blocks: Annotated[Count, Field(le=1000)] = Field(
        1, description="Networks that share the time span, one after another."
    )
    t1: Positive = Field(1.0, description="The time of the data; the base is at 0.")


class FieldConfig(Variant):
    """A kind of field with its own keys. The same record stands in a config and in `run.json`."""

    default_kind = "mlp"

    kind: str = Field(description="The network of each block.")

    @abstractmethod
    def build(self, network: NetworkConfig, dim: int, context_dim: int) -> nn.Module:
        """Return one block, with weights drawn from torch's global generator."""

    @abstractmethod
    def count_weights(self, network: NetworkConfig, dim: int, context_dim: int) -> int:
        """Count the entries of one block's matrices, without building it."""

    @abstractmethod
    def output_weights(self, block: nn.Module) -> list[nn.Parameter]:
        """Return the weights that, when zero, make a new block's velocity zero."""

    def describe(self, network: NetworkConfig) -> str:
        """Return the words that follow "3 blocks" in a run's summary."""
        return f"of kind {self.kind}"


class MLPConfig(FieldConfig):
    kind: Literal["mlp"] = "mlp"

    def build(self, network: NetworkConfig, dim: int, context_dim: int) -> nn.Module:
        options = network.model_dump(include=NetworkConfig.model_fields.keys() - {"blocks"})
        return MLP(dim, context_dim=context_dim, **options)

    def count_weights(self, network: NetworkConfig, dim: int, context_dim: int) -> int:
        degree = 0 if network.time == "none" else network.time_degree
        layers = sum(a * b for a, b in pairwise([dim, *network.hidden, dim]))
        shifts_and_gates = sum(network.hidden) * (2 if network.time == "gate" else 1)
        affine = network.affine * (1 + degree) * dim**2
        return layers + (degree + context_dim) * shifts_and_gates + affine

    def output_weights(self, block: nn.Module) -> list[nn.Parameter]:
        assert isinstance(block, MLP)
        return list(block.layers[-1].parameters())

    def describe(self, network: NetworkConfig) -> str:
        return f"with {network.activation} layers of width {listing(network.hidden)}"
