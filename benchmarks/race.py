"""Time a compiled flow's Laplacian beside nested autograd through torchdiffeq.

python -m benchmarks.race [--cases small,medium]

The fields are float32 tanh networks, solved in 8 steps of RK4. `value` is the Laplacian of log p,
and `train` the parameter gradient of its mean square.
"""

import argparse
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import cnf
from benchmarks.baseline import HEADER, compare, nested_laplacian, nested_log_prob

STEPS = 8
# Each is the layers' widths and a batch size.
CASES = {
    "small": ((2, 32, 2), 4096),
    "deep": ((2, 64, 64, 64, 2), 512),
    "medium": ((8, 64, 64, 8), 512),
}


def race(case: str) -> None:
    torch.manual_seed(0)
    widths, batch = CASES[case]
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.normal_(linear.weight, std=inputs**-0.5)
        layers += [linear, nn.Tanh()]
    network, x = nn.Sequential(*layers[:-1]), torch.randn(batch, widths[0])
    solver = cnf.Solver("rk4", steps=STEPS, adjoint="direct")
    flow = cnf.CNF(network, widths[0], solver=solver, compile=True)

    def ours() -> Tensor:
        return flow.derivatives(x).log_prob_laplacian

    log_prob = partial(nested_log_prob, lambda _, z: network(z), steps=STEPS)
    compare(case, network, ours, partial(nested_laplacian, log_prob, x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(CASES))
    cases = parser.parse_args().cases.split(",")
    print(HEADER)
    for name in cases:
        race(name)
