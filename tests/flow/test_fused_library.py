import shutil

import pytest
import torch

import cnf
from cnf.flow.fused import library

pytestmark = pytest.mark.skipif(not library.usable("cpu", torch.float32), reason="no C++ compiler")

KIND = (torch.float32, 0, "none")
build = library.library.__wrapped__  # Without the process's own cache.


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts builds, each of which copies a real kernel instead of taking seconds."""
    real, made = library.library(*KIND)._name, []

    def copy(_, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        made.append(shutil.copy(real, path))

    monkeypatch.setattr(library, "_build", copy)
    monkeypatch.setenv("CNF_CACHE_DIR", str(tmp_path / "cache"))
    return made


def test_a_kernel_is_built_once_and_again_if_it_is_damaged(builds):
    assert build(*KIND).forward
    assert build(*KIND).forward
    (path,) = builds
    start = path.read_bytes()[:5000]
    path.unlink()  # The loaded file must stay as it is.
    path.write_bytes(start)
    assert build(*KIND).forward
    assert builds == [path, path]


def test_a_cache_that_cannot_be_written_is_done_without(builds, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build(*KIND).forward
    assert tmp_path not in builds[0].parents


def test_a_failed_build_gives_the_compilers_reason_and_is_not_tried_again(monkeypatch, tmp_path):
    (tmp_path / "kernel.cpp").write_text("#error out of order\n")
    monkeypatch.setattr(library, "_SOURCE", tmp_path)
    monkeypatch.setattr(library, "_failed", False)
    monkeypatch.setenv("CNF_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="could not be built.*out of order"):
        assert build(*KIND) is None
    assert not library.usable("cpu", torch.float32)


def test_one_kernel_serves_every_network_method_and_batch():
    library.library(*KIND)
    before = library.library.cache_info().misses
    for dim, hidden, method, batch in [(2, (4,), "rk4", 3), (5, (9, 3, 6), "tsit5", 70)]:
        flow = cnf.CNF(cnf.MLP(dim, hidden), dim, solver=cnf.Solver(method, steps=2), compile=True)
        flow.log_prob(flow.sample(batch)).sum().backward()
        assert "fused kernel" in repr(flow)
    assert library.library.cache_info().misses == before


def test_only_full_precision_on_the_cpu_is_fused():
    assert not library.usable("cuda", torch.float32)
    assert not library.usable("cpu", torch.bfloat16)
