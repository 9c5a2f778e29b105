"""Every rule against finite differences, through the two nested orders that a flow needs."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cnf
from cnf.calculus import diagnostics
from cnf.calculus.jet import RULES, Frame
from tests.flows import points
from tests.oracle import assert_close, central_difference

_generator = torch.Generator().manual_seed(1)


def constant(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=_generator)


ROW, MATRIX, KERNEL, KERNEL_2D = (
    constant(4),
    constant(4, 4),
    constant(2, 2, 3),
    constant(2, 1, 2, 2),
)
BYTES = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
PAIR, MASK = constant(2), constant(4) > 0


def in_place(x):
    y = x * 2
    alias = y
    y += x.sin()
    y.mul_(x).tanh_()
    return F.silu(y, inplace=True) + alias


# Each takes x of shape (3, 2, 4).
WITH_RULES = {
    "activations": lambda x: x.tanh() + torch.sigmoid(x) * F.silu(x) - F.softplus(x, 2, 50),
    "gelu": lambda x: F.gelu(x) * F.gelu(x, approximate="tanh") + F.mish(x) + F.logsigmoid(x),
    "waves": lambda x: x.sin() * torch.cos(2 * x) + torch.atan(x) + x.erf() + x.cosh(),
    "powers": lambda x: x**3 + x.exp().log1p().sqrt() + (1 + x.square()).rsqrt().log() + 2**x,
    "tensor powers": lambda x: x.exp() ** ROW + torch.pow(ROW.abs(), x) + torch.pow(3, x),
    "varying powers": lambda x: x.exp() ** x.sin() + torch.float_power(x.cosh(), ROW),
    "logaddexp": lambda x: torch.logaddexp(x, x.sin()) * torch.logaddexp(ROW, x),
    "quotients": lambda x: x / 3 + 2 / x.exp() + ROW / x.cosh() + x / ROW + x.sin() / x.exp(),
    "integer divisor": lambda x: x.sin() / torch.tensor([3, 7, 9, 11]),
    "sums": lambda x: (1 - x) * (ROW - x) * torch.sub(x, x.sin(), alpha=2) * (-x + 1) * (ROW + x),
    "broadcasts": lambda x: x[0, 0].sin() * x[:, :1, :1] + MATRIX[:2] * x.sum() + x[0, 0, 0].exp(),
    "addcmul": lambda x: torch.addcmul(ROW, x, x.sin(), value=3) + torch.lerp(ROW, x, x.sigmoid()),
    "piecewise": lambda x: (
        (F.relu(x) + F.leaky_relu(x) + F.elu(x) + abs(x) + x.clamp(max=0.1)) ** 3
    ),
    "reductions": lambda x: (
        (x.sin().sum((0, 2), keepdim=True) * x.mean(dim=1)[:, None]).mean().exp()
    ),
    "numpy keywords": lambda x: (
        x.sin().sum(axis=1, keepdim=True) * torch.mean(x, axis=2, keepdims=True)
        + x.var(axis=1, keepdims=True) * x.softmax(axis=1) * x.logsumexp(axis=2, keepdims=True)
        + torch.cat([x[:, 1:], x[:, :1]], axis=1) * torch.linalg.norm(x, axis=1, keepdims=True)
    ),
    "all axes kept": lambda x: x.sin().sum(dim=None, keepdim=True),
    "numpy scalars": lambda x: np.sqrt(2) * x.sin() + (np.log(3) - x) ** 3 + x / np.float32(3),
    "narrow constants": lambda x: (
        (x - BYTES) ** 3 + torch.add(x, BYTES, alpha=200) * x / ROW.float() / 500
    ),
    "spreads": lambda x: x.var(-1) * torch.std(x, dim=2, correction=0) + x.var(2, False),
    "logsumexp": lambda x: x.logsumexp(-1) * torch.logsumexp(x, (0, 2), keepdim=True)[..., 0],
    "softmax": lambda x: x.softmax(1) * F.softmax(x, dim=-1) + F.log_softmax(x, 0),
    "norms": lambda x: x.norm(dim=-1) * torch.linalg.norm(x, dim=2) + torch.norm(x, p=2),
    "normalize": lambda x: F.normalize(x, dim=-1) @ MATRIX,
    "cdist": lambda x: torch.cdist(x, MATRIX),
    "reshaping": lambda x: x.view(6, -1).unsqueeze(0).flatten(1).sin().squeeze().view_as(x) * x,
    "transposes": lambda x: x.permute(2, 0, 1).transpose(0, 1).mT.contiguous().sin() * x[0].T.t(),
    "indexing": lambda x: (
        x[..., 1:3].sin() * x[:, :, [0, 0]] * x[-1, None, :, ::2] + x[..., MASK].sum()
    ),
    "gathering": lambda x: x.gather(2, x.argsort(2)).sin() * x.index_select(0, torch.tensor([1])),
    "pieces": lambda x: (
        x.chunk(2, -1)[0] * x.split([1, 3], 2)[0] * x.unbind(0)[1][:, :2] * F.glu(x)
    ),
    "iteration": lambda x: sum(row.sin() for row in x),
    "joining": lambda x: torch.cat([x.sin(), ROW.expand(3, 1, 4), x], 1).tanh(),
    "stacking": lambda x: torch.stack([x.sin(), torch.ones_like(x), x], dim=-1).tanh(),
    "moving": lambda x: x.roll(1, 2) * x.flip(0).cumsum(1).sin() * x.diff().sum() * x.tril(),
    "repeating": lambda x: x.repeat(1, 2, 1).sin() * x.repeat_interleave(2, 1),
    "padding": lambda x: F.pad(x, (1, 2), value=3.0).sin() * F.pad(x, (2, 1), "circular"),
    "choosing": lambda x: (
        torch.where(x > 0, x.sin(), 0.5) * x.exp().where(MASK, x).masked_fill(x < -1, 2)
    ),
    "linear": lambda x: (
        F.linear(x.sin(), MATRIX, ROW).tanh() * F.linear(x, x[0].repeat(2, 1), x[0, 0])
    ),
    "matmul": lambda x: (x @ MATRIX).sin() @ x.mT + (MATRIX[:2] @ x.mT) * (x @ ROW)[..., None],
    "bmm": lambda x: torch.bmm(x, x.mT.sin()) + torch.outer(x[0, 0, :2], PAIR),
    "einsum": lambda x: (
        torch.einsum("bij,jk,blk->bil", x, MATRIX, x.sin()) + torch.einsum("bij->i", x)
    ),
    "conv1d": lambda x: F.conv1d(x.sin(), KERNEL, PAIR, padding=2, dilation=2).tanh(),
    "conv of two jets": lambda x: F.conv1d(x, x[:2, :, :3].sin(), x[0, :, 0]),
    "conv2d": lambda x: F.conv2d(x[:, None].sin(), KERNEL_2D, PAIR, stride=(1, 2)).tanh(),
    "transposed conv": lambda x: F.conv_transpose1d(x.sin(), KERNEL, PAIR, 2).tanh(),
    "resampling": lambda x: F.interpolate(F.avg_pool1d(x.sin(), 2), scale_factor=2.0) * x,
    "layer norm": lambda x: F.layer_norm(x, (4,), ROW, ROW.flip(0), 0.1) * F.layer_norm(x, (2, 4)),
    "rms norm": lambda x: F.rms_norm(x, (4,), ROW),
    "group norm": lambda x: F.group_norm(x, 2, PAIR, PAIR) * F.group_norm(x, 1),
    "instance norm": lambda x: F.instance_norm(x, weight=PAIR, bias=PAIR),
    "frozen batch norm": lambda x: F.batch_norm(x, PAIR, PAIR.exp(), PAIR, PAIR).sin(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True),
    "dropout off": lambda x: F.dropout(x.sin(), 0.5, training=False),
    "conversions": lambda x: (
        x.clone().to(torch.float64).type_as(ROW).double().sin() + x.new_ones(4)
    ),
    "in place": in_place,
}
WITHOUT_RULES = {
    "pointwise": lambda x: torch.erfinv(x.tanh() / 2) + torch.lgamma(x.exp()),
    "two inputs": lambda x: torch.atan2(x, x.cos() + 2),
    "cumprod": lambda x: x.cumprod(-1),
    "several outputs": lambda x: x.sort(-1).values.sin() * x.max(1, keepdim=True)[0],
    "slogdet": lambda x: torch.linalg.slogdet(x[..., :2] + 3 * torch.eye(2)).logabsdet,
    "solve": lambda x: torch.linalg.solve(x[..., :2] + 3 * torch.eye(2), x[..., 2:]),
    "masked attention": lambda x: F.scaled_dot_product_attention(x, x, x, MATRIX[:2, :2]),
}


@pytest.fixture(autouse=True)
def _nothing_announced_yet(monkeypatch):
    monkeypatch.setattr(diagnostics, "_announced", set())


def assert_right_to_third_order(fn):
    x, u, v = points(3, 2, 4), points(2, 3, 2, 4), points(2, 3, 2, 4)

    def slopes(x):
        return fn(cnf.Jet(x, u, None, Frame("none"))).first

    def bends(x):
        return slopes(cnf.Jet(x, v, None, Frame("none"))).first

    assert_close(fn(cnf.Jet(x, u, None, Frame("none"))).value, fn(x))
    assert_close(slopes(x), torch.stack([central_difference(fn, x, w) for w in u]), 1e-6)
    assert_close(bends(x), torch.stack([central_difference(slopes, x, w) for w in v]), 1e-5)
    pairs = torch.stack([central_difference(bends, x, w, 1e-6) for w in v])
    expected = {
        "pairs": pairs[[0, 0, 1], [0, 1, 1]],
        "each": pairs[[0, 1], [0, 1]],
        "sum": (pairs[0, 0] + pairs[1, 1])[None],
    }
    for curvature, second in expected.items():
        found = slopes(cnf.Jet(x, v, None, Frame(curvature)))
        assert_close(found.first, bends(x))
        assert_close(found.second, second, 1e-5)


@pytest.mark.parametrize("name", WITH_RULES)
def test_rule(name):
    with warnings.catch_warnings(action="error"):
        assert_right_to_third_order(WITH_RULES[name])


@pytest.mark.parametrize("name", WITHOUT_RULES)
def test_fallback_is_right_and_announced_once(name):
    with pytest.warns(UserWarning, match="no rule") as caught:
        assert_right_to_third_order(WITHOUT_RULES[name])
    assert len({str(warning.message) for warning in caught}) == len(caught)


def test_layer_norm_where_torch_is_wrong():
    def first_output(s):
        return nn.LayerNorm(2, eps=1.0).double()(torch.cat([s, -s], 1))[:, 0]

    s = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    second = cnf.laplacian(first_output, s)
    assert_close(second, [-0.530330], 1e-6)
    assert_close(torch.autograd.grad(second, s)[0], [[0.795495]], 1e-6)


def test_a_users_rule_replaces_the_fallback_for_function_and_method(monkeypatch):
    def erfinv(u):
        y = torch.erfinv(u.value)
        slope = torch.pi**0.5 / 2 * torch.exp(y * y)
        return u.chain(y, slope, 2 * y * slope**2)

    for op in (torch.erfinv, torch.Tensor.erfinv):
        monkeypatch.setitem(RULES, op, None)
    cnf.register_jet_rule(torch.erfinv, erfinv)
    with warnings.catch_warnings(action="error"):
        assert_right_to_third_order(lambda x: torch.erfinv(x.tanh() / 2) * (x.sin() / 2).erfinv())
