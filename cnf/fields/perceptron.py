"""Recognising the networks that have a closed form, and collecting their weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cnf._torch_compat import has_hooks
from cnf.calculus.elementwise import Series
from cnf.fields.activations import series_of
from cnf.fields.closed_form import ClosedForm, couplings
from cnf.fields.mlp import MLP
from cnf.fields.route import CONTEXT, Block, Tensors


def has_closed_form(field: Any, event: tuple[int, ...]) -> bool:
    """Say whether a field is exactly a perceptron, with nothing that changes what a layer does."""
    if type(field) not in (MLP, nn.Sequential) or len(event) != 1 or hasattr(field, "divergence"):
        return False
    if any("forward" in vars(layer) or has_hooks(layer) for layer in field.modules()):
        return False
    if type(field) is MLP:
        linears = [*field.layers, field.conditioning, field.affine]
        known = all(layer is None or type(layer) is nn.Linear for layer in linears)
        return known and series_of(field.activation) is not None
    layers = list(_flattened(field))
    return any(type(layer) is nn.Linear for layer in layers) and all(
        type(layer) is nn.Linear or series_of(layer) is not None for layer in layers
    )


def closed_form_block(field: MLP | nn.Sequential, dim: int, *, divergence: bool) -> Block:
    """Bind a perceptron's current weights; `divergence` says that the exact one will be needed."""
    if isinstance(field, MLP):
        layers = [each for layer in field.layers for each in (layer, field.activation)][:-1]
    else:
        layers = list(_flattened(field))
    weights, biases, activations = _alternating(layers)
    if (weights[0].shape[1], weights[-1].shape[0]) != (dim, dim):
        raise ValueError(
            f"The field maps {weights[0].shape[1]} numbers to {weights[-1].shape[0]}, but the flow "
            f"has dim={dim}; give the field that many inputs and outputs."
        )
    shared: dict[str, Tensor | None] = {**couplings(weights)} if divergence else {}
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        shared |= {f"weight{index}": weight, f"bias{index}": bias}
    width = max(len(weight) for weight in weights) * (dim if divergence and len(weights) > 3 else 1)
    if not isinstance(field, MLP):
        return Block(ClosedForm(activations), lambda _: _present(shared), width, False)

    degree, conditioning = field.time_degree, field.conditioning
    if conditioning is not None and degree:
        shared["time"] = conditioning.weight[:, :degree]
    if field.affine is not None:
        shared["affine"] = matrices = field.affine.weight.unflatten(0, (-1, dim))
        shared["affine_trace"] = matrices.diagonal(0, 1, 2).sum(-1)
        shared["affine_bias"] = field.affine.bias.unflatten(0, (-1, dim))

    def tensors(context: Tensor | None) -> Tensors:
        if conditioning is None or not field.context_dim:
            return _present(shared)
        field.check_context(context)
        assert context is not None
        share = functional.linear(context, conditioning.weight[:, degree:])
        return _present({**shared, CONTEXT: share})

    return Block(ClosedForm(activations, degree, field.t1), tensors, width, field.context_dim > 0)


def _flattened(network: nn.Sequential) -> Iterator[nn.Module]:
    for layer in network:
        if type(layer) is nn.Sequential:
            yield from _flattened(layer)
        elif type(layer) is not nn.Identity:
            yield layer


def _alternating(
    layers: list[nn.Module],
) -> tuple[list[Tensor], list[Tensor | None], tuple[Series, ...]]:
    """Rewrite a chain of layers with exactly one linear map before and after each activation."""
    like = next(layer.weight for layer in layers if isinstance(layer, nn.Linear))
    weights: list[Tensor] = []
    biases: list[Tensor | None] = []
    activations: list[Series] = []

    def fill_gap() -> None:
        if len(weights) == len(activations):
            width = len(weights[-1]) if weights else like.shape[1]
            weights.append(torch.eye(width, dtype=like.dtype, device=like.device))
            biases.append(None)

    for layer in layers:
        if (series := series_of(layer)) is not None:
            fill_gap()
            activations.append(series)
            continue
        assert isinstance(layer, nn.Linear)
        if len(weights) == len(activations):
            weights.append(layer.weight)
            biases.append(layer.bias)
        else:
            weights[-1] = layer.weight @ weights[-1]
            biases[-1] = layer.bias if biases[-1] is None else layer(biases[-1])
    fill_gap()
    return weights, biases, tuple(activations)


def _present(tensors: dict[str, Tensor | None]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
