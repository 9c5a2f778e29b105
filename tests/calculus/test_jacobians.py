import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import eigs, gmres
from torch import nn
from torch.autograd.functional import jacobian

import cnf
from tests.flows import points
from tests.oracle import assert_close, assert_same_gradients, weight_difference

TOLERANCES = {"autodiff": 1e-9, "finite-difference": 1e-5}
methods = pytest.mark.parametrize("method", TOLERANCES)


def normed_convolution():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh()).double()


@methods
def test_products_and_their_gradients_match_the_dense_jacobian(method):
    fn, x = normed_convolution(), points(2, 1, 3, 3).requires_grad_()
    v, noise = points(*x.shape).requires_grad_(), points(2, 2, 2, 2).requires_grad_()
    dense = jacobian(fn, x, create_graph=True).reshape(16, 18)
    op, tolerance = cnf.JacobianOperator(fn, x, method=method), TOLERANCES[method]
    assert (op.shape, op.T.shape) == ((16, 18), (18, 16))
    for found, expected in [
        (op @ v, (dense @ v.flatten()).reshape(noise.shape)),
        (op.T @ noise, (noise.flatten() @ dense).reshape(x.shape)),
    ]:
        assert_close(found, expected, tolerance)
        tensors = [x, v, noise, *fn.parameters()]
        assert_same_gradients(found.square().mean(), expected.square().mean(), tensors, tolerance)
    columns = points(18, 3)
    assert_close(op @ columns, dense @ columns, tolerance)
    assert_close(op.T.T @ columns[:, 0], dense @ columns[:, 0], tolerance)


@methods
def test_a_loss_on_a_product_trains(method):
    fn, x, noise = normed_convolution(), points(2, 1, 3, 3), points(2, 2, 2, 2)
    optimiser, losses = torch.optim.Adam(fn.parameters(), 0.05), []
    for _ in range(20):
        loss = (cnf.JacobianOperator(fn, x, method=method).T @ noise).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_the_gradient_of_a_product_through_layer_norm_matches_differences():
    fn = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh()).double()
    x, v = points(3), points(3)
    assert_close(
        *weight_difference(lambda: (cnf.JacobianOperator(fn, x) @ v).square().sum(), fn), 1e-6
    )


@methods
def test_running_statistics_move_once(method):
    fn, twin, x = nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double(), points(4, 2)
    op = cnf.JacobianOperator(fn, x, method=method)
    op.T @ (op @ x)
    twin(x)
    assert_close(fn.running_var, twin.running_var)


def test_finite_differences_take_one_batched_evaluation_an_input():
    calls = []

    def fn(x):
        calls.append(x)
        return x.sin()

    op = cnf.JacobianOperator(fn, points(50), method="finite-difference")
    calls.clear()
    op.T @ points(50)
    assert len(calls) == 1


def test_finite_differences_serve_a_function_outside_torch():
    x, v = points(4), points(4)
    op = cnf.JacobianOperator(lambda x: torch.tensor(np.sin(x.numpy())), x, "finite-difference")
    assert_close(op @ v, x.cos() * v, 1e-6)
    assert_close(op.T @ v, x.cos() * v, 1e-6)
    assert_close(op @ torch.zeros_like(v), [0] * 4)


@methods
def test_scipy_solves_and_finds_eigenvalues(method):
    matrix, x, b = points(8, 8) / 4, points(8), points(8).numpy()

    def fn(x):
        return 3 * x + (matrix @ x).tanh()

    dense, op = jacobian(fn, x).numpy(), cnf.JacobianOperator(fn, x, method=method).to_scipy()
    np.testing.assert_allclose(gmres(op, b, rtol=1e-8)[0], np.linalg.solve(dense, b), atol=1e-6)
    largest = abs(eigs(op, 1, v0=b)[0][0])
    assert largest == pytest.approx(abs(np.linalg.eigvals(dense)).max(), abs=1e-6)
    np.testing.assert_allclose(op.H @ (1j * b), 1j * b @ dense, atol=1e-6)


def test_a_vector_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"takes shape \(3,\)"):
        cnf.JacobianOperator(torch.sin, points(3)) @ points(4)


def stencil(x):
    padded = nn.functional.pad(x, (1, 1))
    return padded[:-2] * x.sin() + padded[2:] ** 2


def test_a_tridiagonal_jacobian_takes_three_passes():
    passes = []

    def counted(x):
        y = stencil(x)
        y.register_hook(passes.append)
        return y

    x = points(1000)
    pattern = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(1000, 1000))
    found = cnf.sparse_jacobian(counted, x, pattern)
    assert len(passes) == 3
    assert_close(found.to_dense(), jacobian(stencil, x, vectorize=True))


@given(st.integers(1, 7), st.integers(1, 7), st.floats(0, 1), st.integers(0, 99))
def test_any_pattern_gives_the_dense_jacobian(outputs, inputs, density, seed):
    torch.manual_seed(seed)
    pattern = torch.rand(outputs, inputs) < density
    weight, x = points(outputs, inputs).requires_grad_(), points(inputs).requires_grad_()

    def fn(x):
        return ((weight * pattern) @ x).sin()

    given_as = [pattern, pattern.numpy(), pattern.to_sparse(), pattern.float()][seed % 4]
    found = cnf.sparse_jacobian(fn, x, given_as, verify=True).to_dense()
    expected = jacobian(fn, x, create_graph=True)
    assert_close(found, expected)
    if pattern.any():
        assert_same_gradients(found.square().sum(), expected.square().sum(), [weight, x])


def test_a_pattern_that_omits_entries_is_caught():
    with pytest.raises(ValueError, match="omits"):
        cnf.sparse_jacobian(stencil, points(6), torch.eye(6), verify=True)
    with pytest.raises(ValueError, match="omits"):
        cnf.sparse_jacobian(stencil, points(6), torch.eye(6) + torch.eye(6).roll(1, 1).triu())
