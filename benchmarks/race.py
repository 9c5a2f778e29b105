"""Time a flow's Laplacian beside its peers', on the same weights and points.

    python -m benchmarks.race [--cases small,medium] [--device cuda]

`value` is the Laplacian of log p, and `train` the parameter gradient of its mean square. Each
runner has a process of its own, and must agree with the toolkit.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cnf
from benchmarks.baseline import nested_laplacian, nested_log_prob
from benchmarks.cases import CASES, STEPS, Case
from benchmarks.report import markdown
from benchmarks.timing import Timing, caches_in, in_own_process, require_agreement, timed

JOBS = ("value", "train")
PEERS = ("torchdiffeq", "jax-folx", "jax-jvp")
# It needs 16 GB, and is three times slower than JAX.
TOO_HEAVY = ("wide", "train", "torchdiffeq")

Results = dict[tuple[str, str], dict[str, Timing]]
"""By case and job, then by runner. `cold` is the toolkit with nothing in its caches on disk."""


def as_job(laplacians: Callable[[], Tensor], module: nn.Module, job: str) -> Callable[[], Tensor]:
    if job == "value":
        return torch.no_grad()(laplacians)
    weights = list(module.parameters())
    return lambda: torch.autograd.grad(laplacians().square().mean(), weights, allow_unused=True)[0]


def measure(runner: str, case: Case, job: str, device: str, cache: str | None = None) -> Timing:
    if cache is not None:
        os.environ.update(caches_in(cache))
    network, x = case.build(device)
    call: Callable[[], Any]
    if runner.startswith("jax"):
        from benchmarks import jax_peer

        call = jax_peer.make_job(runner, network, x, train=job == "train")
    elif runner == "torchdiffeq":
        log_prob = partial(nested_log_prob, lambda _, z: network(z), steps=STEPS)
        call = as_job(partial(nested_laplacian, log_prob, x), network, job)
    else:
        solver = cnf.Solver("rk4", steps=STEPS, adjoint="direct")
        flow = cnf.CNF(network, case.dim, solver=solver, compile=runner != "eager")
        call = as_job(lambda: flow.derivatives(x).log_prob_laplacian, network, job)
    return timed(call, device)


def race(cases: Iterable[str], device: str) -> Results:
    results: Results = {(case, job): {} for case in cases for job in JOBS}
    for (case, job), row in results.items():
        with tempfile.TemporaryDirectory() as cache:
            for runner in ("cold", "toolkit", "eager", *PEERS):
                if (case, job, runner) == TOO_HEAVY:
                    continue
                row[runner] = found = in_own_process(
                    measure, runner, CASES[case], job, device, cache
                )
                require_agreement(found.result, row["cold"].result, f"{runner}, {case}, {job}")
                print(f"{case} {job} {runner}: {found.seconds * 1e3:.1f} ms", file=sys.stderr)
    return results


def product_rate(device: str) -> float:
    """Measure the floating-point operations a second of torch's large matrix products."""
    size = 1024 if device == "cpu" else 8192
    a = torch.randn(size, size, device=device)
    return 2 * size**3 / timed(lambda: (a @ a)[0, 0], device).seconds


def speed_ups(results: Results, runner: str = "toolkit") -> list[float]:
    """How many times faster a runner is than each row's fastest peer."""
    return [
        min(row[peer].seconds for peer in PEERS if peer in row) / row[runner].seconds
        for row in results.values()
    ]


def tables(results: Results, rate: float) -> str:
    times, costs = [], []
    for ((case, job), row), speed_up in zip(results.items(), speed_ups(results), strict=True):
        ours, runners = row["toolkit"], ("toolkit", "eager", *PEERS)
        each = [f"{row[name].seconds * 1e3:,.0f}" if name in row else "not run" for name in runners]
        times.append([case, job, *each, f"**{speed_up:.1f}**"])
        least = min(row[peer].peak_megabytes for peer in PEERS if peer in row)
        fraction = CASES[case].flops(job) / ours.seconds / rate
        first_calls = [f"{row[name].first_call:.1f}" for name in ("cold", "toolkit")]
        memory = [f"{ours.peak_megabytes:,.0f}", f"{least:,.0f}"]
        costs.append([case, job, *first_calls, *memory, f"{fraction:.0%}"])
    of_times = (
        "Case | Job | Toolkit, ms | Uncompiled | torchdiffeq | JAX, folx | JAX, jvp | Speed-up"
    )
    of_costs = (
        "Case | Job | First call, s | From the disk's cache, s | Peak memory, MB | "
        f"Leanest peer's, MB | Fraction of {rate / 1e9:,.0f} GFLOP/s"
    )
    return f"{markdown(of_times, times)}\n\n{markdown(of_costs, costs)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    found = race(options.cases.split(","), options.device)
    print(tables(found, in_own_process(product_rate, options.device)))
