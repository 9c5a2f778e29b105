"""The interface of `solve`: states, times, save times, options and errors."""

import dataclasses
import math
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solvers
from solvers import AdjointError, Backsolve, NonFiniteError, Solver, errors, solve
from tests.solvers.cases import decay, double, every_adjoint, tight

ROOT = Path(__file__).parents[2]
every_stepping = pytest.mark.parametrize(
    ("method", "steps"),
    [("tsit5", None), ("rk4", 20), ("torchdiffeq:dopri5", None), ("torchdiffeq:rk4", 20)],
)


@every_adjoint
@every_stepping
@pytest.mark.parametrize("shape", [(), (0,), (0, 2), (2, 0), (3,), (2, 3, 2)])
def test_states_of_any_shape(method, steps, adjoint, shape):
    y0 = torch.randn(shape, requires_grad=True)
    solution = solve(decay, y0, 0, 1, Solver(method, steps=steps, adjoint=adjoint), save_at=[0.5])
    (solution.y + solution.saved).sum().backward()
    assert_close(solution.y, y0 * math.exp(-1))
    assert_close(y0.grad, torch.full(shape, math.exp(-1) + math.exp(-0.5)), rtol=1e-4, atol=0)


@every_adjoint
def test_an_empty_batch_with_times_per_sample(adjoint):
    t1 = torch.ones(0, requires_grad=True)
    solution = solve(decay, torch.ones(0, 2), 0, t1, Solver(adjoint=adjoint), save_at=[0.0])
    (solution.y + solution.saved).sum().backward()
    assert (solution.saved.shape, t1.grad.shape) == ((1, 0, 2), (0,))


@every_adjoint
def test_named_tuples_and_parts_that_share_no_axis(adjoint):
    class Pair(NamedTuple):
        matrix: torch.Tensor
        total: torch.Tensor

    y0 = Pair(torch.ones(2, 3, requires_grad=True), torch.zeros(()))
    solution = solve(lambda t, y: (-y.matrix, y.matrix.sum()), y0, 0, 1, Solver(adjoint=adjoint))
    solution.y.total.backward()
    assert solution.saved is None
    assert_close(y0.matrix.grad, torch.full((2, 3), 1 - math.exp(-1)))


def test_strides_and_inputs_are_left_alone():
    y0 = torch.randn(3, 5).T
    copy = y0.clone()
    assert solve(lambda t, y: y, y0, 0, 1).y.stride() == y0.stride()
    assert torch.equal(y0, copy)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_result_has_the_states_dtype(dtype):
    def f(t, y):
        assert t.dtype == y.dtype == dtype
        return -y.double()

    y1 = solve(f, torch.ones(2, dtype=dtype), double(0.0), 1, Solver(rtol=1e-2, atol=1e-2)).y
    assert_close(y1, torch.full((2,), math.exp(-1), dtype=dtype), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    "save_at",
    [
        [0.1, 0, 0.05],
        (torch.tensor(0.1).double() - 2e-9, 0, 0.05),
        np.array([0.1, 0, 0.05]),
        torch.tensor([0.1, 0, 0.05]),
        double([[0.1], [0], [0.05]]),
    ],
)
def test_forms_of_save_at(save_at):
    saved = solve(decay, double([1.0]), 0, 0.1, tight(), save_at=save_at).saved
    assert_close(saved, double([[-0.1], [0], [-0.05]]).exp())


@pytest.mark.parametrize("steps", [None, 7])
def test_saving_changes_no_step_and_is_exact_at_the_ends(steps):
    y0, solver = torch.randn(3, 2), Solver(steps=steps)
    plain = solve(decay, y0, 2, -1, solver)
    saving = solve(decay, y0, 2, -1, solver, save_at=torch.linspace(2, -1, 50))
    assert torch.equal(saving.y, plain.y)
    assert torch.equal(saving.saved[[0, -1]], torch.stack([y0, plain.y]))


def test_time_gradients_of_saved_states_in_an_empty_span_are_refused():
    with pytest.raises(AdjointError, match="t0 equals t1"):
        solve(decay, double([1.0]), double(1.0, grad=True), 1, save_at=[1.0])


def test_a_trial_step_may_leave_the_domain_of_f():
    solution = solve(lambda t, y: -(y**1.5) / y.sqrt(), double([1.0]), 0, 60, Solver(atol=1e-2))
    assert 0 <= solution.y.item() < 1e-2
    assert solution.stats.rejected > 0


def test_overflow_of_the_state_alone_raises():
    with pytest.raises(NonFiniteError):
        solve(lambda t, y: torch.full_like(y, 1e37), torch.tensor([1e38]), 0, 100)


def test_errors_name_each_samples_own_time_and_survive_renumbering_and_pickling():
    with pytest.raises(NonFiniteError) as caught:
        solve(decay, torch.tensor([1.0] + [math.nan] * 10), torch.arange(11.0), 20)
    error = pickle.loads(pickle.dumps(caught.value.renumbered(100)))
    assert (type(error), error.time, error.samples) == (NonFiniteError, 1, list(range(101, 111)))
    assert "at t = 1 in samples 101, 102" in str(error)
    assert "108 and 2 more: check" in str(error)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": 3}, TypeError, "callable"),
        ({"f": lambda t, y: y[:, :1]}, ValueError, r"shape \(3, 1\).*shape \(3, 2\)"),
        ({"f": lambda t, y: (y,)}, ValueError, "tuple of length 1"),
        ({"f": lambda t, y: y.neg_()}, ValueError, "in place"),
        ({"f": lambda t, y: None}, ValueError, "NoneType"),
        ({"f": lambda t, y: 1j * y}, TypeError, "complex"),
        ({"y0": (torch.ones(2), torch.ones(2)), "f": lambda t, y: y[0]}, ValueError, "each part"),
        ({"y0": [1.0]}, TypeError, "got a float"),
        ({"y0": ()}, ValueError, "empty"),
        ({"y0": torch.ones(2, dtype=torch.int64)}, TypeError, "int64"),
        ({"y0": (torch.ones(2), double([1, 1]))}, ValueError, "one dtype"),
        ({"t1": math.inf}, ValueError, "t1 must be finite"),
        ({"t0": torch.tensor(math.nan)}, ValueError, "t0 must be finite"),
        ({"t1": "1"}, TypeError, "t1 must be a number"),
        ({"t1": torch.ones(2)}, ValueError, r"t1 has shape \(2,\).*\(3,\)"),
        ({"t1": torch.tensor([1, math.nan, 1])}, NonFiniteError, "sample 1"),
        ({"solver": "rk4"}, TypeError, "must be a Solver"),
        ({"args": torch.ones(2)}, TypeError, "args must be a tuple"),
        ({"params": [torch.nn.Linear(1, 1)]}, TypeError, "module.parameters"),
        ({"save_at": [1.001]}, ValueError, "1.001, which is outside"),
        ({"save_at": [math.nan]}, ValueError, "outside"),
        ({"save_at": [0.7], "t1": torch.tensor([1, 0.5, 1])}, ValueError, "from 0 to 0.5"),
        ({"save_at": 0.5}, TypeError, "sequence of times"),
        ({"save_at": torch.ones(2, 2)}, ValueError, r"shape \(2, 2\)"),
    ],
)
def test_bad_calls_say_what_is_wrong(change, error, message):
    with pytest.raises(error, match=message):
        solve(**{"f": decay, "y0": torch.ones(3, 2), "t0": 0, "t1": 1, **change})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tsit"}, "tsit5"),
        ({"method": "scipy:radau"}, "scipy:Radau"),
        ({"method": "torchdiffeq:scipy_solver"}, "scipy:LSODA"),
        ({"method": "rk4"}, "set steps"),
        ({"method": "torchdiffeq:dopri5", "steps": 4}, "leave steps unset"),
        ({"steps": 0}, "steps must be a whole number of at least 1, got 0"),
        ({"steps": 2.5}, "2.5"),
        ({"steps": True}, "True"),
        ({"steps": 2, "max_step_size": 0.1}, "leave one"),
        ({"rtol": -1}, "rtol"),
        ({"atol": 0}, "atol"),
        ({"atol": "1e-5"}, "'1e-5'"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_step_size": math.nan}, "max_step_size"),
        ({"adjoint": "adjoint"}, "backsolve"),
    ],
)
def test_bad_options_say_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        Solver(**options)


def test_a_solver_is_a_value():
    solver = Solver("dopri5", rtol=1e-3, adjoint=Backsolve(atol=1e-7))
    assert pickle.loads(pickle.dumps(solver)) == solver == eval(repr(solver), vars(solvers))
    assert hash(dataclasses.replace(solver)) == hash(solver)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solver.rtol = 1


def test_importing_loads_neither_the_flows_nor_a_back_end():
    code = "import sys, solvers; assert not {'cnf', 'scipy', 'torchdiffeq'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("through_numpy", [False, True])
@every_stepping
def test_f_may_return_the_same_buffer_every_time(method, steps, through_numpy, mode):
    with mode():
        y0, buffer = torch.ones(2, dtype=torch.float64), torch.empty(2, dtype=torch.float64)

        def f(t, y):
            torch.neg(y, out=buffer)
            return torch.from_numpy(buffer.numpy()) if through_numpy else buffer

        solver = Solver(method, steps=steps)
        assert_close(solve(f, y0, 0, 1, solver).y, solve(lambda t, y: -y, y0, 0, 1, solver).y)


def test_every_exception_and_result_is_exported():
    raised = {value for value in vars(errors).values() if isinstance(value, type)}
    solution = solve(decay, torch.ones(1), 0, 1)
    wanted = {each for each in raised if issubclass(each, Exception)}
    wanted |= {type(solution), type(solution.stats)}
    assert wanted <= {getattr(solvers, name) for name in solvers.__all__}
