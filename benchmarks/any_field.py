"""Time Laplacians of users' own networks beside nested autograd.

python -m benchmarks.any_field [--cases function,residual]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import cnf
from benchmarks import networks
from benchmarks.baseline import nested_laplacian, nested_log_prob
from benchmarks.race import JOBS, as_job
from benchmarks.report import print_row, print_table
from benchmarks.timing import best_times, require_agreement

STEPS = 2

# Each is a field, its event shape and a batch size.
FIELDS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "residual": (lambda: networks.Residual(8, 64), (8,), 256),
    "residual-2d": (lambda: networks.Residual(2, 64), (2,), 256),
    "gated": (lambda: networks.Gated(8, 64), (8,), 256),
    "layer-normed": (lambda: networks.Normed(8, 64), (8,), 256),
    "convolutional": (lambda: networks.Convolutional(8), (1, 4, 4), 32),
    "without-rule": (lambda: networks.WithoutRule(8, 64), (8,), 256),
    "untraceable": (lambda: networks.Untraceable(8, 64), (8,), 256),
}


def contenders(case: str) -> tuple[nn.Module, Callable[[], Tensor], Callable[[], Tensor]]:
    torch.manual_seed(0)
    if case == "function":
        layers = [nn.Linear(50, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)]
        network, x = nn.Sequential(*layers), torch.randn(256, 50)
        return network, partial(cnf.laplacian, network, x), partial(nested_laplacian, network, x)
    make, event, batch = FIELDS[case]
    field, x = make(), torch.randn(batch, *event)
    flow = cnf.CNF(field, event, solver=cnf.Solver("rk4", steps=STEPS, adjoint="direct"))
    # Through torch's own layer norm, nested autograd would give wrong numbers.
    log_prob = partial(nested_log_prob, getattr(field, "decomposed", field), steps=STEPS)
    return (
        field,
        lambda: flow.derivatives(x).log_prob_laplacian,
        partial(nested_laplacian, log_prob, x),
    )


def compare(case: str) -> None:
    """Print rows for the toolkit's Laplacians and nested autograd's, if they agree."""
    module, *laplacians = contenders(case)
    for job in JOBS:
        calls = [as_job(each, module, job) for each in laplacians]
        found, expected = (call().numpy() for call in calls)
        require_agreement(found, expected, f"{case}, {job}")
        ours, theirs = best_times(*calls)
        print_row(case, job, f"{ours * 1e3:,.0f}", f"{theirs * 1e3:,.0f}", f"{theirs / ours:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(["function", *FIELDS]))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Jets")
    print_table("Case | Job | Toolkit, ms | Nested autograd, ms | Speed-up")
    for case in options.cases.split(","):
        compare(case)


if __name__ == "__main__":
    main()
