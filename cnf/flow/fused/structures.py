"""The structures of `source/task.hpp` and `source/stepper.hpp`, field for field."""

from collections.abc import Sequence
from ctypes import POINTER, Array, Structure, c_double, c_long, c_void_p
from functools import cache
from itertools import pairwise

from torch import Tensor

from cnf.calculus import elementwise
from cnf.calculus.elementwise import Series, Softplus
from cnf.fields.closed_form import ClosedForm
from cnf.fields.route import CONTEXT, Tensors
from solvers.methods.runge_kutta import Tableau

_ACTIVATIONS = (
    elementwise.tanh,
    elementwise.sigmoid,
    Softplus,
    elementwise.silu,
    elementwise.gelu,
    elementwise.gelu_tanh,
    elementwise.sin,
)
_EXTRAS = ("coupling", "below", "above", "time", CONTEXT, "affine", "affine_bias", "affine_trace")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Parameter(Structure):
    _fields_ = _fields(c_void_p, "values gradient")


class Layer(Structure):
    _fields_ = (
        *_fields(Parameter, "weight bias"),
        *_fields(c_long, "outputs inputs activation"),
        *_fields(c_double, "beta threshold"),
    )


class Network(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_long, "dim depth with_divergence gated time_degree"),
        ("horizon", c_double),
        *_fields(Parameter, " ".join(_EXTRAS)),
    )


class Method(Structure):
    _fields_ = (("stages", c_long), *_fields(POINTER(c_double), "nodes couplings weights error"))


class Task(Structure):
    _fields_ = (
        ("network", Network),
        ("method", Method),
        *_fields(c_long, "batch threads times_differ"),
        *_fields(c_void_p, "t0 t1 scales"),
    )


class Forward(Structure):
    _fields_ = (
        ("steps", c_long),
        ("grid", POINTER(c_double)),
        *_fields(c_void_p, "before after"),
        ("starts", POINTER(c_void_p)),
        *_fields(c_void_p, "slope end_slope error"),
    )


class Backward(Structure):
    _fields_ = (
        ("steps", c_long),
        ("grid", POINTER(c_double)),
        ("starts", POINTER(c_void_p)),
        ("cotangent", c_void_p),
    )


def address(tensor: Tensor | None) -> int | None:
    """The tensor must be contiguous, and outlive every use of its address."""
    return None if tensor is None else tensor.data_ptr()


def addresses(tensors: Sequence[Tensor]) -> Array[c_void_p]:
    return (c_void_p * len(tensors))(*map(address, tensors))


def doubles(numbers: Sequence[float]) -> Array[c_double]:
    return (c_double * len(numbers))(*numbers)


def is_well_formed(route: ClosedForm, tensors: Tensors, batch: int, dim: int) -> bool:
    """Say whether each tensor has the shape at which the kernel reads it, as it checks nothing."""
    hidden = [len(tensors[f"weight{index}"]) for index in range(len(route.activations))]
    outputs, terms = sum(hidden) * (1 + _is_gated(tensors, sum(hidden))), route.time_degree + 1
    shapes = {
        "time": (outputs, route.time_degree),
        CONTEXT: (batch, outputs),
        "affine": (terms, dim, dim),
        "affine_bias": (terms, dim),
    }
    for index, (inputs, width) in enumerate(pairwise((dim, *hidden, dim))):
        shapes |= {f"weight{index}": (width, inputs), f"bias{index}": (width,)}
    # The other tensors are computed from these.
    return all(tensors[name].shape == shape for name, shape in shapes.items() if name in tensors)


def network(
    route: ClosedForm, tensors: Tensors, gradients: Tensors, *, with_divergence: bool
) -> Network:
    def parameter(name: str) -> Parameter:
        return Parameter(address(tensors.get(name)), address(gradients.get(name)))

    depth = len(route.activations)
    layers = (Layer * (depth + 1))()
    for index, series in enumerate((*route.activations, None)):
        weight, bias = parameter(f"weight{index}"), parameter(f"bias{index}")
        layers[index] = Layer(weight, bias, *tensors[f"weight{index}"].shape, *_activation(series))
    gated = _is_gated(tensors, sum(layer.outputs for layer in layers[:depth]))
    sizes = layers[0].inputs, depth, with_divergence, gated, route.time_degree
    return Network(layers, *sizes, route.t1, *map(parameter, _EXTRAS))


def _is_gated(tensors: Tensors, units: int) -> bool:
    if CONTEXT in tensors:
        return tensors[CONTEXT].shape[-1] == 2 * units
    return "time" in tensors and len(tensors["time"]) == 2 * units


def _activation(series: Series | None) -> tuple[float, ...]:
    if isinstance(series, Softplus):
        return _ACTIVATIONS.index(Softplus), series.beta, series.threshold
    return () if series is None else (_ACTIVATIONS.index(series),)


@cache
def method(tableau: Tableau) -> Method:
    stages = len(tableau.weights)
    square = [x for row in ((), *tableau.couplings) for x in (*row, *[0.0] * (stages - len(row)))]
    rows = (0.0, *tableau.nodes), square, tableau.weights, tableau.error
    return Method(stages, *map(doubles, rows))
