import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from solvers import Solver, scan, solve
from tests.solvers.cases import double, every_adjoint

both_modes = pytest.mark.parametrize("checkpoint", [False, True])


@both_modes
@pytest.mark.parametrize("form", [torch.clone, list])
def test_a_recurrent_cell_matches_torchs_own_loop(checkpoint, form):
    lstm, cell = nn.LSTM(3, 4), nn.LSTMCell(3, 4)
    cell.load_state_dict({name[:-3]: value for name, value in lstm.state_dict().items()})
    inputs, first = (torch.randn(shape, requires_grad=True) for shape in [(6, 2, 3), (2, 4)])

    def step(carry, x):
        carry = cell(x, carry)
        return carry, carry[0]

    (_, memory), outputs = scan(step, (first, -first), form(inputs), checkpoint=checkpoint)
    expected, (_, expected_memory) = lstm(inputs, (first[None], -first[None]))
    assert_close((outputs, memory), (expected, expected_memory[0]))
    assert_close(
        torch.autograd.grad(outputs.sum(), [first, inputs, *cell.parameters()]),
        torch.autograd.grad(expected.sum(), [first, inputs, *lstm.parameters()]),
    )


@both_modes
def test_first_and_second_derivatives(checkpoint):
    def run(first, inputs, w):
        def step(h, x):
            return torch.tanh(w * h + x), (h * x, h.sin())

        carry, outputs = scan(step, first, inputs, checkpoint=checkpoint)
        return carry, *outputs

    inputs = [double(x, grad=True) for x in (0.3, [0.1, -0.5, 0.8], 1.2)]
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


@both_modes
def test_only_the_last_output_is_kept_when_asked(checkpoint):
    storages = []

    def step(h, x):
        output = h * x
        storages.append(weakref.ref(output.untyped_storage()))
        return (h + x).sin(), output

    first, inputs = torch.ones(3, requires_grad=True), torch.randn(5, 3)
    carry, last = scan(step, first, inputs, keep="last", checkpoint=checkpoint)
    assert [storage() is not None for storage in storages] == [False] * 4 + [True]
    expected_carry, outputs = scan(step, first, inputs)
    assert_close((carry, last), (expected_carry, outputs[-1]))


@both_modes
@pytest.mark.parametrize("keep", ["all", "last"])
@pytest.mark.parametrize("inputs", [[], torch.ones(0, 3)])
def test_empty_inputs(checkpoint, keep, inputs):
    first = (torch.ones(2), torch.zeros(2))
    carry, outputs = scan(None, first, inputs, keep=keep, checkpoint=checkpoint)
    assert carry is first
    assert outputs is None


@both_modes
def test_carries_inputs_and_outputs_need_not_be_tensors(checkpoint):
    def step(carry, x):
        count, h = carry
        return (count + 1, (h * x[0]) ** x[1]), None

    first = double(1.0, grad=True)
    (count, h), outputs = scan(step, (0, first), [(2, 1), (double(3), 2)], checkpoint=checkpoint)
    assert (count, outputs, torch.autograd.grad(h, first)[0].item()) == (2, None, 72)


@every_adjoint
def test_a_solve_inside_a_checkpointed_scan(adjoint):
    rate, first = double(0.5, grad=True), double([1.0], grad=True)

    def step(h, duration):
        solver = Solver(adjoint=adjoint)
        return solve(lambda t, y, k: -k * y * y, h, 0, duration, solver, args=(rate,)).y, None

    found, _ = scan(step, first, double([0.5, 1.0, 0.25]), checkpoint=True)
    expected = first / (1 + 1.75 * rate * first)
    assert_close(
        *(torch.autograd.grad(y, [rate, first]) for y in (found, expected)), rtol=1e-5, atol=0
    )


def test_a_changed_closure_raises_even_if_only_the_outputs_see_it():
    gain, first = 1.0, torch.ones(2, requires_grad=True)
    _, outputs = scan(lambda h, x: (h + x, (gain * h).exp()), first, torch.ones(3), checkpoint=True)
    gain = 1.1
    with pytest.raises(RuntimeError, match="different result"):
        outputs.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keep": "first"}, ValueError, "'first'"),
        ({"inputs": torch.tensor(1.0)}, ValueError, "first axis"),
        ({"inputs": 3}, TypeError, "tensor or a list"),
        ({"step": lambda h, x: h}, TypeError, "pair"),
        ({"step": lambda h, x: (h, h[:x])}, ValueError, "step 1 has shape"),
        ({"step": lambda h, x: (h, (h,) * x)}, ValueError, "step 1 is not structured"),
        ({"step": lambda h, x: (h, x)}, TypeError, "type int"),
    ],
)
def test_bad_calls_say_what_is_wrong(change, error, message):
    with pytest.raises(error, match=message):
        scan(**{"step": None, "carry": torch.ones(2), "inputs": [1, 2], **change})
