"""Compile the Triton kernels for GPUs that need not be there, and report what they take.

    python -m benchmarks.gpu_kernels [--models default-2,medium] [--targets 80,90]

A flow makes the calls, so the kernels are those that a launch would compile. Registers and spills
are for each thread, and shared memory for each program.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import cnf
from benchmarks.cases import CASES
from benchmarks.report import markdown
from cnf.flow import backends
from cnf.flow.backends.gpu_kernel import GpuKernel, launch

FIXED = cnf.Solver("rk4", steps=8)


def _default(dim: int, hidden: int, activation: str) -> cnf.CNF:
    field = cnf.MLP(dim, (hidden, hidden), activation=activation)
    return cnf.CNF(
        field, dim, transform=cnf.ColumnTransform(dim, whiten=True, warp=True), compile=True
    )


def _raced(name: str) -> cnf.CNF:
    return cnf.CNF(CASES[name].build("cpu")[0], CASES[name].dim, compile=True)


MODELS: dict[str, Callable[[], cnf.CNF]] = {
    "default-2": lambda: _default(2, 64, "tanh"),
    "default-8": lambda: _default(8, 96, "silu"),
    "default-64": lambda: _default(64, 256, "silu"),
    "medium": lambda: _raced("medium"),
    "wide": lambda: _raced("wide"),
}
JOBS: dict[str, Callable[[cnf.CNF, torch.Tensor], torch.Tensor]] = {
    "map": lambda flow, x: flow.to_base(x),
    "log p": lambda flow, x: flow.log_prob(x),
    "Laplacian": lambda flow, x: flow.derivatives(x).log_prob_laplacian,
}


class Resources(NamedTuple):
    """What a compiled kernel takes."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    seconds: float


def launches(flow: cnf.CNF, job: str) -> dict[str, tuple]:
    """Return the arguments of a job's kernels, none of which runs."""
    found: dict[str, tuple] = {}

    def note(name: str, programs: int, arguments: tuple, plan: Any) -> None:
        if name == "forward" and (counts := arguments[2]) is not None:
            counts.fill_(1)
        found["adaptive" if name == "forward" and not flow.solver.steps else name] = (
            name,
            arguments,
            plan,
        )

    x = torch.zeros(3, *flow.event_shape)
    with (
        patch.object(backends, "BACKENDS", [GpuKernel("cpu")]),
        patch.object(GpuKernel, "_require_trial"),
        patch.object(launch, "launch", note),
    ):
        flow.solver = cnf.Solver()
        JOBS[job](flow, x)
        flow.solver = FIXED
        JOBS[job](flow, x).sum().backward()
    return found


def resources(given: tuple, capability: int) -> Resources:
    """Compile a kernel as a launch on such a GPU would, and read what it takes from its binary."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    (name, arguments, plan), start = given, time.perf_counter()
    kernel = launch.launch(name, 1, arguments, plan, warmup=True)
    seconds = time.perf_counter() - start
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return Resources(int(usage["REG"]), int(usage["STACK"]), kernel.metadata.shared, seconds)


def table(models: list[str], jobs: list[str], targets: list[int]) -> str:
    rows = []
    for model, job in product(models, jobs):
        for kernel, given in launches(MODELS[model](), job).items():
            found = [resources(given, target) for target in targets]
            each = [" / ".join(f"{x:,.0f}" for x in column) for column in zip(*found, strict=True)]
            rows.append([model, job, kernel, *each])
            print(*rows[-1], sep="  ", file=sys.stderr)
    header = "Model | Job | Kernel | Registers | Spilled bytes | Shared bytes | Compiling, s"
    return f"For {' / '.join(f'sm_{target}' for target in targets)}:\n\n{markdown(header, rows)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--jobs", default=",".join(JOBS))
    parser.add_argument("--targets", default="80,90")
    options = parser.parse_args()
    chosen = options.models.split(","), options.jobs.split(",")
    print(table(*chosen, list(map(int, options.targets.split(",")))))
