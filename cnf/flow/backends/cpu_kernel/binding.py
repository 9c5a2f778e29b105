"""The ctypes binding of the kernel: its structures, field for field, and its entry points.

The kernel works on a packed state, `(batch, units, rows)`: the units are z's entries and then, if
it is carried, the divergence's integral, and the rows are those of their jets.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import CDLL, POINTER, Array, Structure, byref, c_double, c_long, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from cnf.calculus import elementwise
from cnf.calculus.elementwise import Series, Softplus
from cnf.fields.mlp_closed_form import Perceptron
from cnf.flow.dynamics import DensityState, Inputs, Layout, Parts, tensors_of
from solvers.methods.runge_kutta import Tableau

_BRIEF_WORK = 1.5e10  # multiplications for each thread: about a fifth of a second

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


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# The structures of `source/task.hpp` and `source/stepper.hpp`.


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
        *_fields(c_double, "origin horizon"),
        *_fields(Parameter, "coupling below above time context affine affine_bias affine_trace"),
    )


class Method(Structure):
    _fields_ = (("stages", c_long), *_fields(POINTER(c_double), "nodes couplings weights error"))


class Task(Structure):
    _fields_ = (
        ("network", Network),
        ("method", Method),
        *_fields(c_long, "batch threads times_differ cancelled"),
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


@dataclass(frozen=True)
class Kernel:
    """A built kernel with one solve's network, method and times.

    Steps count in progress from `t0` to `t1`, which are both `()` or both `(batch, 1)`.
    """

    library: CDLL
    route: Perceptron
    tableau: Tableau
    t0: Tensor
    t1: Tensor
    threads: int


class BoundKernel:
    """A kernel with a solve's flat inputs, for packed states like `like`.

    Backward passes add to `gradients`, which hold a tensor or `None` for each input.
    """

    def __init__(
        self,
        kernel: Kernel,
        layout: Layout,
        tensors: Parts,
        like: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> None:
        dense = [tensor.contiguous() for tensor in tensors]
        inputs, times = layout.fill(dense), (kernel.t0.contiguous(), kernel.t1.contiguous())
        pairs = zip(dense, gradients, strict=True)
        parameters = layout.fill([Parameter(_address(x), _address(dx)) for x, dx in pairs])
        scales = _packed_scales(inputs.scales, like)
        self._library = kernel.library
        self._step_work = _step_work(kernel, inputs, like)
        self._addressed = dense, times, scales, gradients
        self._task = Task(
            _network(kernel.route, inputs, parameters, units=like.shape[1]),
            _method(kernel.tableau),
            len(like),
            kernel.threads,
            kernel.t0.ndim > 0,
            False,
            *map(_address, (*times, scales)),
        )

    def steps(self, grid: Sequence[float], before: Tensor, starts: Sequence[Tensor]) -> Tensor:
        """Return the state at the grid's end. `starts`, if any, receive it before each step."""
        after = torch.empty_like(before)
        job = Forward(len(grid) - 1, _doubles(grid), _address(before), _address(after))
        job.starts = _addresses(starts) if starts else None
        self._run(self._library.forward, job)
        return after

    def slope(self, progress: float, state: Tensor) -> Tensor:
        """Return the state's rate of change in progress."""
        slope = torch.empty_like(state)
        job = Forward(0, _doubles([progress]), _address(state), end_slope=_address(slope))
        self._run(self._library.forward, job)
        return slope

    def attempt(self, start: float, end: float, before: Tensor, slope: Tensor) -> Parts:
        """Return the state after one step, the slope there, and the step's error estimate."""
        after, end_slope, error = results = tuple(torch.empty_like(before) for _ in range(3))
        job = Forward(1, _doubles([start, end]), _address(before), _address(after))
        job.slope, job.end_slope, job.error = map(_address, (slope, end_slope, error))
        self._run(self._library.forward, job)
        return results

    def pull_back(self, grid: Sequence[float], starts: Sequence[Tensor], cotangent: Tensor) -> None:
        """Turn the cotangent of the last state into that of the first, in place."""
        job = Backward(len(starts), _doubles(grid), _addresses(starts), _address(cotangent))
        self._run(self._library.backward, job)

    def _run(self, entry: Callable[..., bool], job: Structure) -> None:
        call = partial(entry, byref(self._task), byref(job))
        steps = max(job.steps, 1) * (3 if isinstance(job, Backward) else 1)
        brief = steps * self._step_work < _BRIEF_WORK
        if not (call() if brief else self._interruptibly(call)):
            raise MemoryError("The fused kernel ran out of memory; lower the flow's memory_budget.")

    def _interruptibly(self, call: Callable[[], bool]) -> bool:
        """Run the kernel in another thread, since Python handles signals only in between calls."""
        with ThreadPoolExecutor(1) as pool:
            try:
                future = pool.submit(call)
                while not wait([future], 0.1).done:
                    continue
            except BaseException:
                self._task.cancelled = True
                raise
        return future.result()


def _step_work(kernel: Kernel, inputs: Inputs, like: Tensor) -> float:
    """Return about how many multiplications a forward step costs each thread."""
    (batch, units, rows), matrices = like.shape, inputs.weights.matrices
    network = sum(matrix.numel() + 60 * len(matrix) for matrix in matrices)
    passes = units if len(matrices) > 3 else 2  # A deep network's divergence takes one for each.
    return max(batch / kernel.threads, 16) * rows * network * passes * len(kernel.tableau.weights)


def pack(state: DensityState) -> Tensor:
    """Pack a state whose parts have the batch first."""
    jets = [torch.cat([state.z[:, None], *state.z_rows], 1).mT]
    if state.change is not None:
        jets.append(torch.cat([state.change[:, None, None], *state.change_rows], 1).mT)
    return torch.cat(jets, 1).contiguous()


def unpack(packed: Tensor, like: DensityState) -> Parts:
    """Return the flat parts of a packed state, shaped as those of `like`."""
    dim, counts = like.z.shape[1], [1, *(rows.shape[1] for rows in like.z_rows)]
    parts = [part for jet in (packed[:, :dim], packed[:, dim:]) for part in jet.mT.split(counts, 1)]
    return tuple(
        part.reshape(model.shape).clone(memory_format=torch.contiguous_format)
        for part, model in zip(parts, tensors_of(like), strict=False)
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


def _network(route: Perceptron, inputs: Inputs, parameters: Inputs, *, units: int) -> Network:
    """Describe a perceptron. `parameters` has a `Parameter` for each tensor of `inputs`."""
    own, absent, depth = parameters.weights, Parameter(), len(route.activations)
    layers = (Layer * (depth + 1))()
    for index, series in enumerate((*route.activations, None)):
        shape, bias = inputs.weights.matrices[index].shape, own.biases[index] or absent
        layers[index] = Layer(own.matrices[index], bias, *shape, *_activation(series))
    dim = layers[0].inputs
    network = Network(layers, dim, depth, units > dim, _is_gated(inputs), route.time_degree)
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


def _packed_scales(scales: Parts, like: Tensor) -> Tensor | None:
    if not scales:
        return None
    columns = [like.new_ones(len(like), 1), *(scale[..., 0].T for scale in scales)]
    return torch.cat(columns, 1).contiguous()


def _activation(series: Series | None) -> tuple[float, ...]:
    if isinstance(series, Softplus):
        return _ACTIVATIONS.index(Softplus), series.beta, series.threshold
    return () if series is None else (_ACTIVATIONS.index(series),)


@cache
def _method(tableau: Tableau) -> Method:
    stages = len(tableau.weights)
    square = [x for row in ((), *tableau.couplings) for x in (*row, *[0.0] * (stages - len(row)))]
    rows = (0.0, *tableau.nodes), square, tableau.weights, tableau.error
    return Method(stages, *map(_doubles, rows))


def _address(tensor: Tensor | None) -> int | None:
    """Return the address of a tensor, which must be contiguous and outlive every use of it."""
    return None if tensor is None else tensor.data_ptr()


def _addresses(tensors: Sequence[Tensor]) -> Array[c_void_p]:
    return (c_void_p * len(tensors))(*map(_address, tensors))


def _doubles(numbers: Sequence[float]) -> Array[c_double]:
    return (c_double * len(numbers))(*numbers)
