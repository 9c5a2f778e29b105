import torch

from cnf.experiment.budget import learning_rate_factor
from cnf.experiment.soap import Soap


def test_soap_solves_an_ill_conditioned_problem_that_stalls_adam():
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    inputs, answer = torch.logspace(0, -1.5, 12)[:, None] * rotation, torch.randn(5, 12)

    def remaining(kind):
        weight, unused = torch.zeros(5, 12, requires_grad=True), torch.zeros(3, requires_grad=True)
        optimizer = kind([weight, unused], lr=0.1)
        for step in range(400):
            optimizer.param_groups[0]["lr"] = 0.1 * learning_rate_factor(step / 400)
            optimizer.zero_grad()
            (
                ((weight - answer) @ (torch.randn(64, 12) @ inputs).T).square().mean()
                + 0 * unused.sum()
            ).backward()
            optimizer.step()
        assert not unused.any()
        return (weight - answer).norm() / answer.norm()

    assert remaining(Soap) < 0.01 < 0.1 < remaining(torch.optim.Adam)
