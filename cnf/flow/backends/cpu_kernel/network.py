"""A perceptron's tensors, as the kernel reads them."""

from itertools import pairwise

from torch import Tensor

from cnf.calculus import elementwise
from cnf.calculus.elementwise import Series, Softplus
from cnf.fields.mlp_closed_form import Perceptron
from cnf.flow.backends.cpu_kernel.structures import Layer, Network, Parameter
from cnf.flow.dynamics import Inputs

# In the order of `source/activations.hpp`.
_ACTIVATIONS = (
    elementwise.tanh,
    elementwise.sigmoid,
    Softplus,
    elementwise.silu,
    elementwise.gelu,
    elementwise.gelu_tanh,
    elementwise.sin,
)


def is_well_formed(route: Perceptron, inputs: Inputs, batch: int, dim: int) -> bool:
    """Say whether each tensor has the shape at which the kernel reads it, as it checks nothing."""
    weights, terms = inputs.weights, route.time_degree + 1
    hidden = [len(matrix) for matrix in weights.matrices[:-1]]
    outputs = sum(hidden) * (1 + _is_gated(inputs))
    # The couplings and the traces are computed from these.
    shapes: list[tuple[Tensor | None, tuple[int, ...]]]
    shapes = [(weights.time, (outputs, route.time_degree)), (inputs.context, (batch, outputs))]
    for index, (size, width) in enumerate(pairwise((dim, *hidden, dim))):
        shapes += [(weights.matrices[index], (width, size)), (weights.biases[index], (width,))]
    if (affine := weights.affine) is not None:
        shapes += [(affine.matrices, (terms, dim, dim)), (affine.biases, (terms, dim))]
    return all(tensor is None or tensor.shape == shape for tensor, shape in shapes)


def network_of(route: Perceptron, inputs: Inputs, parameters: Inputs) -> Network:
    """Describe a perceptron. `parameters` has a `Parameter` for each tensor of `inputs`."""
    own, absent, depth = parameters.weights, Parameter(), len(route.activations)
    layers = (Layer * (depth + 1))()
    for index, series in enumerate((*route.activations, None)):
        shape, bias = inputs.weights.matrices[index].shape, own.biases[index] or absent
        layers[index] = Layer(own.matrices[index], bias, *shape, *_activation(series))
    dim = layers[0].inputs
    network = Network(layers, dim, depth, _is_gated(inputs), route.time_degree)
    network.origin, network.horizon = map(float, inputs.weights.span or (0.0, route.t1))
    network.time, network.context = own.time or absent, parameters.context or absent
    if len(own.couplings) == 2:
        network.below, network.above = own.couplings
    elif own.couplings:
        (network.coupling,) = own.couplings
    if own.affine is not None:
        network.affine, network.affine_trace, network.affine_bias = own.affine
    return network


def _is_gated(inputs: Inputs) -> bool:
    units, time = sum(map(len, inputs.weights.matrices[:-1])), inputs.weights.time
    if inputs.context is not None:
        return inputs.context.shape[-1] == 2 * units
    return time is not None and len(time) == 2 * units


def _activation(series: Series | None) -> tuple[float, ...]:
    if isinstance(series, Softplus):
        return _ACTIVATIONS.index(Softplus), series.beta, series.threshold
    return () if series is None else (_ACTIVATIONS.index(series),)
