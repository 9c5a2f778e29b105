"""The list of back ends: what it answers ahead of a solve, and what then happens."""

import logging

import pytest
import torch

import cnf
from benchmarks import networks
from cnf.flow import backends
from cnf.flow.backends import Job, backend_for
from cnf.flow.backends.base import Declined, Eager
from cnf.flow.backends.cpu_kernel import CpuKernel, library
from cnf.flow.backends.torch_compile import TorchCompile
from tests.flows import FIXED, mlp, points
from tests.oracle import assert_close

needs_kernel = pytest.mark.skipif(
    not library.usable("cpu", torch.float64), reason="no C++ compiler"
)

CALLS = {
    "map": lambda flow, x, job: flow.from_base(x),
    "log_prob": lambda flow, x, job: flow.log_prob(x),
    "jets": lambda flow, x, job: flow.derivatives(x),
    "training_pass": lambda flow, x, job: flow(x, regularize=job.regularize),
    "transport": lambda flow, x, job: flow.transport(x, [1.0]),
}
BACKSOLVE = {"solver": cnf.Solver(adjoint="backsolve")}


@needs_kernel
@pytest.mark.parametrize(
    ("job", "options", "expected"),
    [
        (Job("map"), {}, CpuKernel),
        (Job("log_prob", gradients=True), {"trace": cnf.Hutchinson()}, CpuKernel),
        (Job("jets", gradients=True), {}, CpuKernel),
        (Job("training_pass", gradients=True), {}, CpuKernel),
        (Job("training_pass", regularize=True), {}, CpuKernel),
        (Job("training_pass"), {"trace": cnf.Hutchinson()}, CpuKernel),
        (Job("transport"), {}, CpuKernel),
        (Job("log_prob"), BACKSOLVE, CpuKernel),
        (Job("log_prob", gradients=True), BACKSOLVE, TorchCompile),
        (Job("log_prob"), {"solver": cnf.Solver("torchdiffeq:dopri5")}, TorchCompile),
    ],
)
def test_the_back_end_that_is_foretold_is_the_one_that_solves(monkeypatch, job, options, expected):
    def announce(backend, request):
        raise LookupError(type(backend).__name__)

    monkeypatch.setattr(backends, "BACKENDS", [CpuKernel(), TorchCompile(), backends.EAGER])
    for backend in backends.BACKENDS:
        monkeypatch.setattr(type(backend), "solve", announce)
    flow = cnf.CNF(mlp(), 3, **{"solver": FIXED} | options)
    assert type(backend_for(flow, job)) is expected
    flow.compiled = True
    with torch.set_grad_enabled(job.gradients), pytest.raises(LookupError, match=expected.__name__):
        CALLS[job.kind](flow, points(2, 3), job)


@needs_kernel
def test_the_answer_is_the_costliest_blocks_and_builds_nothing(monkeypatch):
    monkeypatch.delattr(library, "library")
    general, job = networks.Gated(3, 4).double(), Job("log_prob")
    eager, fused, compiled = (
        backend_for(cnf.CNF(blocks, 3), job)
        for blocks in (general, [general, mlp()], [mlp(), mlp(3, ())])
    )
    assert 0 == eager.build_seconds < fused.build_seconds < compiled.build_seconds
    assert backend_for(cnf.CNF(mlp(), 3).to("meta"), job) is compiled


def test_a_declined_solve_goes_to_the_next_back_end_and_the_reason_is_logged(monkeypatch, caplog):
    class Choosy(Eager):
        description = "one sample at a time"

        def solve(self, request):
            raise Declined(f"it was given {len(request.state[0])} samples")

    monkeypatch.setattr(backends, "BACKENDS", [Choosy(), backends.EAGER])
    field, x = mlp(), points(2, 3)
    flows = [cnf.CNF(field, 3, solver=FIXED, compile=compile) for compile in (True, False)]
    with caplog.at_level(logging.DEBUG, "cnf"):
        assert_close(*(flow.log_prob(x) for flow in flows))
    assert caplog.messages == ["Choosy declined a solve: it was given 2 samples"]
    assert "compiled=True (one sample at a time)" in repr(flows[0])


def test_a_field_of_the_wrong_size_can_still_be_printed():
    assert "compiled=False" in repr(cnf.CNF(mlp(3), 2, compile=True))
