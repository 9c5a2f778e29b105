"""Time the losses of training with their gradients, compiled and not, and how they grow.

    python -m benchmarks.passes [--growth]

`ffjord` is the training pass with Hutchinson's estimate and both regularisers, which jitted JAX
also runs. `matching` and `residual` are the Fokker-Planck losses. Each runner has a process of
its own and an empty cache, and must agree with the others.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import cnf
from benchmarks.cases import STEPS, Case
from benchmarks.report import markdown
from benchmarks.timing import (
    Timing,
    caches_in,
    in_own_process,
    peak_megabytes,
    require_agreement,
    timed,
)

SIZES = (Case(2, (32, 32), 256), Case(8, (64, 64), 256), Case(43, (128, 128, 128), 256))
LOSSES = {"ffjord": SIZES, "matching": SIZES[:2], "residual": SIZES[:2]}
BATCHES = (1000, 10_000, 100_000)
PENALTY = 0.01


def job(loss: str, case: Case, runner: str) -> Callable[[], Any]:
    network, x = case.build("cpu")
    probe = cnf.Hutchinson().draw(x, None)[0]
    if runner.startswith("jax"):
        from benchmarks import jax_peer

        return jax_peer.make_training_pass(network, x, probe, PENALTY, checkpoint=runner != "jax")
    # An equation needs a field that depends on time.
    field = network if loss == "ffjord" else cnf.MLP(case.dim, case.hidden)
    solver = cnf.Solver("rk4", steps=STEPS, adjoint="direct")
    flow = cnf.CNF(
        field, case.dim, solver=solver, trace=cnf.Hutchinson(), compile=runner == "toolkit"
    )
    pde = cnf.FokkerPlanck(lambda t, x: x - x**3, 0.25, residual_weight=float(loss == "residual"))

    def value() -> torch.Tensor:
        if loss != "ffjord":
            return pde.loss(flow, case.batch, generator=torch.Generator().manual_seed(0))
        log_prob, kinetic, norm = flow(x, probe=probe)
        return (PENALTY * (kinetic + norm) - log_prob).mean()

    if field is not network:
        for weight in field.parameters():  # It starts at rest.
            weight.data += 0.05 * torch.randn_like(weight)
    return lambda: torch.autograd.grad(value(), list(field.parameters()))[0]


def measure(loss: str, case: Case, runner: str, cache: str) -> tuple[Timing, float]:
    """Return a job's timing, and the megabytes that the process had before it."""
    os.environ.update(caches_in(cache))
    call, before = job(loss, case, runner), peak_megabytes()
    return timed(call, "cpu"), before


def speeds() -> str:
    rows = []
    for loss, case in ((loss, case) for loss, cases in LOSSES.items() for case in cases):
        runners = ("toolkit", "eager", "jax", "jax-checkpoint")[: 4 if loss == "ffjord" else 2]
        with tempfile.TemporaryDirectory() as cache:
            ours, *others = (in_own_process(measure, loss, case, r, cache)[0] for r in runners)
        for other in others:
            require_agreement(other.result, ours.result, f"{loss}, {case}")
        cells = [f"{o.seconds * 1e3:,.0f} ({o.seconds / ours.seconds:.1f})" for o in others]
        size = f"{case.dim}, {case.hidden[0]} x {len(case.hidden)}"
        rows.append(
            [
                loss,
                size,
                f"{ours.seconds * 1e3:.1f}",
                *[*cells, "", ""][:3],
                f"{ours.first_call:.1f}",
            ]
        )
    return markdown(
        "Loss | d, hidden | Toolkit, ms | Uncompiled | JAX | JAX, checkpointed | First call, s",
        rows,
    )


def growth() -> str:
    rows = []
    for loss in LOSSES:
        with tempfile.TemporaryDirectory() as cache:
            cases = (SIZES[0]._replace(batch=batch) for batch in BATCHES)
            found = [in_own_process(measure, loss, case, "toolkit", cache) for case in cases]
        times = [timing.seconds * 1e3 for timing, _ in found]
        memory = [timing.peak_megabytes - before for timing, before in found]
        row = [loss]
        for values in (times, memory):
            exponent = np.polyfit(np.log(BATCHES), np.log(values), 1)[0]
            row += [", ".join(f"{value:,.0f}" for value in values), f"{exponent:.2f}"]
        rows.append(row)
    return markdown("Loss | Times, ms | Exponent | Added memory, MB | Exponent", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--growth", action="store_true", help=f"at {BATCHES} points")
    print(growth() if parser.parse_args().growth else speeds())
