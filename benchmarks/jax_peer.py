"""The same Laplacian in JAX, in its two fastest forms, and FFJORD's training pass.

`jax.hessian` is several times slower. A Laplacian's gradient is fastest with a checkpoint at each
evaluation of the field, rather than at each step or none.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor, nn

from benchmarks.cases import STEPS

Array = Any
Layers = list[tuple[Array, ...]]
Rate = Callable[[Array], Array]


def velocity(layers: Layers, z: Array) -> Array:
    *hidden, (weight, bias) = layers
    for inner, shift in hidden:
        z = jnp.tanh(inner @ z + shift)
    return weight @ z + bias


def to_base(rate: Rate, y: Array, *, checkpoint: bool) -> Array:
    """Solve for a state that may be a tree of arrays, as folx's is."""
    rate, size = jax.checkpoint(rate) if checkpoint else rate, -1 / STEPS

    def step(y: Array, _: None) -> tuple[Array, None]:
        def advanced(slope: Callable[..., Array], *rates: Array) -> Array:
            return jax.tree.map(lambda leaf, *k: leaf + size * slope(*k), y, *rates)

        k1 = rate(y)
        k2 = rate(advanced(lambda a: a / 3, k1))
        k3 = rate(advanced(lambda a, b: b - a / 3, k1, k2))
        k4 = rate(advanced(lambda a, b, c: a - b + c, k1, k2, k3))
        return advanced(lambda a, b, c, d: (a + 3 * (b + c) + d) / 8, k1, k2, k3, k4), None

    return jax.lax.scan(step, y, length=STEPS)[0]


def normal_log_prob(z: Array) -> Array:
    return -(z**2 + math.log(2 * math.pi)).sum() / 2


def exact_rate(layers: Layers, y: Array) -> Array:
    value, push = jax.linearize(partial(velocity, layers), y[:-1])
    return jnp.append(value, jnp.trace(jax.vmap(push)(jnp.eye(len(value)))))


def log_prob_from_base(y: Array) -> Array:
    return y[-1] + normal_log_prob(y[:-1])


def training_loss(
    layers: Layers, x: Array, probe: Array, penalty: float, checkpoint: bool
) -> Array:
    def rate(y: Array) -> Array:
        value, pull = jax.vjp(partial(velocity, layers), y[:-3])
        (product,) = pull(probe)
        return jnp.append(value, jnp.stack([product @ probe, value @ value, product @ product]))

    y = to_base(rate, jnp.append(x, jnp.zeros(3)), checkpoint=checkpoint)
    return -penalty * (y[-2] + y[-1]) - y[-3] - normal_log_prob(y[:-3])


def by_folx(rate: Rate, x: Array, *, checkpoint: bool) -> Array:
    from folx import forward_laplacian  # The other form runs without it.

    # folx has no rule for a checkpoint, and takes a whole Hessian if it meets one.
    start = forward_laplacian(lambda x: jnp.append(x, 0))(x)
    y = to_base(forward_laplacian(rate), start, checkpoint=checkpoint)
    return forward_laplacian(log_prob_from_base)(y).laplacian


def by_nested_jvp(rate: Rate, x: Array, *, checkpoint: bool) -> Array:
    def log_prob(x: Array) -> Array:
        return log_prob_from_base(to_base(rate, jnp.append(x, 0), checkpoint=checkpoint))

    def along(axis: Array) -> Array:
        return jax.jvp(lambda u: jax.jvp(log_prob, (u,), (axis,))[1], (x,), (axis,))[1]

    return jax.vmap(along)(jnp.eye(len(x))).sum()


def moved(tensor: Tensor) -> Array:
    jax.config.update("jax_default_matmul_precision", "highest")  # As torch's is, on a GPU.
    return jax.device_put(tensor.detach().cpu().numpy(), jax.devices(tensor.device.type)[0])


def layers_of(network: nn.Sequential) -> Layers:
    return [tuple(map(moved, layer.parameters())) for layer in list(network)[::2]]


def make_training_pass(
    network: nn.Sequential, x: Tensor, probe: Tensor, penalty: float, *, checkpoint: bool
) -> Callable[[], Array]:
    """Return a call that gives the first weight's gradient of FFJORD's loss."""

    def loss(layers: Layers, *points: Array) -> Array:
        each = partial(training_loss, layers, penalty=penalty, checkpoint=checkpoint)
        return jax.vmap(each)(*points).mean()

    gradients, inputs = jax.jit(jax.grad(loss)), (layers_of(network), moved(x), moved(probe))
    return lambda: jax.block_until_ready(gradients(*inputs))[0][0]


def make_job(runner: str, network: nn.Sequential, x: Tensor, *, train: bool) -> Callable[[], Array]:
    """Return a call that gives the Laplacians, or the first weight's gradient of their loss."""
    method = by_folx if runner == "jax-folx" else by_nested_jvp
    layers, points = layers_of(network), moved(x)

    def laplacians(layers: Layers, points: Array) -> Array:
        return jax.vmap(partial(method, partial(exact_rate, layers), checkpoint=train))(points)

    if not train:
        values = jax.jit(laplacians)
        return lambda: values(layers, points).block_until_ready()
    gradients = jax.jit(jax.grad(lambda *inputs: (laplacians(*inputs) ** 2).mean()))
    return lambda: jax.block_until_ready(gradients(layers, points))[0][0]
