import ctypes
import shutil
import sys

import pytest
import torch

import cnf
from cnf.flow import backends
from cnf.flow.backends.cpu_kernel import CpuKernel, library, structures

pytestmark = pytest.mark.skipif(not library.usable("cpu", torch.float32), reason="no C++ compiler")

KIND = library.Variant(torch.float32)
build = library.library.__wrapped__  # Without the process's own cache.


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts builds, each of which copies a real kernel instead of taking seconds."""
    real, made = library.library(KIND)._name, []

    def copy(_, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        made.append(shutil.copy(real, path))

    monkeypatch.setattr(library, "_build", copy)
    monkeypatch.setenv("CNF_CACHE_DIR", str(tmp_path / "cache"))
    return made


def test_a_kernel_is_built_once_and_again_if_it_is_damaged(builds):
    assert build(KIND).forward
    assert build(KIND).forward
    (path,) = builds
    start = path.read_bytes()[:5000]
    path.unlink()  # The loaded file must stay as it is.
    path.write_bytes(start)
    with pytest.warns(UserWarning, match=f"{path.name} will not load.*checksum"):
        assert build(KIND).forward
    assert builds == [path, path]


@pytest.mark.parametrize("narrow", [False, True])
def test_a_warm_cache_serves_any_batch_without_a_compiler(narrow, builds, monkeypatch):
    build(KIND._replace(narrow=narrow))
    monkeypatch.undo()
    monkeypatch.setenv("CNF_CACHE_DIR", str(builds[0].parent))
    monkeypatch.setattr(library, "_compiler", lambda: None)
    monkeypatch.setattr(library, "_any_cached", library._any_cached.__wrapped__)
    with pytest.warns(UserWarning, match="no C.. compiler, and the cache lacks kernel-.*-7-sum"):
        assert build(KIND._replace(directions=7, curvature="sum")) is None
    assert library.usable("cpu", torch.float32)
    assert not library.usable("cpu", torch.float64)
    assert build(KIND).forward
    assert build(KIND._replace(narrow=True)).forward


def test_a_kernel_whose_structures_differ_is_refused(builds, monkeypatch):
    class Job(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int), *structures.Job._fields_[1:])

    monkeypatch.setattr(structures, "Job", Job)
    monkeypatch.setattr(library, "_failed", False)
    with pytest.warns(UserWarning, match=r"structures differ from Python's in Job\.first"):
        assert build(KIND) is None


def test_a_cache_that_cannot_be_written_is_done_without(builds, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build(KIND).forward
    assert tmp_path not in builds[0].parents


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_kernels_are_kept_in_the_users_cache_folder_by_default(builds, monkeypatch, tmp_path):
    monkeypatch.delenv("CNF_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert build(KIND).forward
    assert builds[0].parent == tmp_path / "cnf-toolkit"


def test_a_failed_build_gives_the_compilers_reason_and_is_not_tried_again(monkeypatch, tmp_path):
    (tmp_path / "kernel.cpp").write_text("#error out of order\n")
    monkeypatch.setattr(library, "_SOURCE", tmp_path)
    monkeypatch.setattr(library, "_failed", False)
    monkeypatch.setenv("CNF_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="could not be built.*out of order"):
        assert build(KIND) is None
    assert not library.usable("cpu", torch.float32)


def test_one_kernel_serves_every_network_method_and_batch(monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", [CpuKernel()])  # Nothing else can take a solve.
    library.library(KIND)
    before = library.library.cache_info()
    for dim, hidden, method, batch in [(2, (4,), "rk4", 3), (5, (9, 3, 6), "tsit5", 70)]:
        flow = cnf.CNF(cnf.MLP(dim, hidden), dim, solver=cnf.Solver(method, steps=2), compile=True)
        flow.log_prob(flow.sample(batch)).sum().backward()
        assert "fused kernel" in repr(flow)
    after = library.library.cache_info()
    assert (after.hits, after.misses) == (before.hits + 4, before.misses)


def test_only_full_precision_on_the_cpu_is_fused():
    assert library.usable("cpu", torch.float64)
    assert not library.usable("cuda", torch.float32)
    assert not library.usable("cpu", torch.bfloat16)
