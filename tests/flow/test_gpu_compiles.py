"""The Triton kernels compile for GPUs. That needs a process in which they are not interpreted."""

import json
import os
import subprocess
import sys

import pytest

from tests.triton_interpreter import needs_triton

SCRIPT = """
import json, sys
from benchmarks.gpu_kernels import MODELS, launches, resources
model, job, gpu, *kernels = sys.argv[1:]
given = launches(MODELS[model](), job)
print(json.dumps({k: resources(given[k], int(gpu))._asdict() for k in kernels}))
"""
# The benchmark's models have no float64, single layer, gates, context, affine term or pairs.
OTHER_BRANCHES = """
import torch, cnf
from benchmarks.gpu_kernels import JOBS, launches, resources
torch.set_default_dtype(torch.float64)
field = cnf.MLP(2, (5,), activation="gelu", time="gate", context_dim=2, affine=True, t0=0.2)
JOBS["Hessian"] = lambda flow, x: flow.log_prob_hessian(x, context=x)
for given in launches(cnf.CNF(field, 2, compile=True), "Hessian").values():
    print(resources(given, 90).registers)
"""
LEAST_SHARED_MEMORY = 99 * 2**10  # that a program may have, on the GPUs from sm_80


def printed_by(script, *arguments):
    command, environment = [sys.executable, "-c", script, *arguments], {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_triton
@pytest.mark.parametrize(
    ("model", "job", "gpu", "kernels"),
    [
        ("default-2", "log p", "80", "columns forward backward"),
        ("default-2", "Laplacian", "90", "forward adaptive"),
        ("default-8", "Laplacian", "80", "forward"),
        ("medium", "Laplacian", "90", "forward backward"),
        ("wide", "Laplacian", "80", "forward backward"),
    ],
)
def test_kernels_compile_and_forward_ones_do_not_spill(model, job, gpu, kernels):
    """The cases take the two targets in turn. `benchmarks.gpu_kernels` compiles each for both."""
    for kernel, taken in json.loads(printed_by(SCRIPT, model, job, gpu, *kernels.split())).items():
        assert taken["registers"] > 0
        assert taken["shared_bytes"] <= LEAST_SHARED_MEMORY
        assert taken["spilled_bytes"] == 0 or kernel == "backward"


@needs_triton
def test_the_other_branches_compile():
    assert [int(registers) > 0 for registers in printed_by(OTHER_BRANCHES).split()] == [True] * 3
