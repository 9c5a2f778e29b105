import pytest
import torch

from cnf.calculus.jet import Frame, Jet


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_written_backward_pass_matches_differences_to_second_order(count):
    shapes = [(3, 2, 2), (1, 2, 2), *[(2, 2)] * (count + 2)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def chains(first, second, *terms):
        jets = Jet(terms[0], first, second, Frame("sum")).chains(list(terms))
        return tuple(row for jet in jets for row in jet.rows())

    found = chains(*inputs)
    assert "SummedChains" in found[0].grad_fn.name()
    with torch.no_grad():
        torch.testing.assert_close(found, chains(*inputs))
    assert torch.autograd.gradcheck(chains, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(chains, inputs, fast_mode=True)
