"""Building the kernel as a shared library with the machine's compiler, and caching it on disk."""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

from cnf.calculus.jet import Curvature

_SOURCE = Path(__file__).parent / "source"
_REALS = {torch.float32: "float", torch.float64: "double"}
# No -ffast-math: NaN and infinity must reach the caller, and the rounding tricks must stand.
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -shared -fPIC -fvisibility=hidden"

_failed = False


def usable(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Say whether a kernel can be built for such tensors, without building one."""
    on_cpu = torch.device(device).type == "cpu"
    return on_cpu and dtype in _REALS and not _failed and _compiler() is not None


@cache
def library(dtype: torch.dtype, directions: int, curvature: Curvature) -> ctypes.CDLL | None:
    """Return the kernel for jets of this kind. It serves every network, method and batch size."""
    global _failed
    compiler = _compiler()
    assert compiler is not None
    command = [*compiler[0], *_FLAGS.split(), f"-DREAL={_REALS[dtype]}"]
    command += [f"-DDIRECTIONS={directions}", f"-DCURVATURE={curvature}"]
    digest = hashlib.sha256(repr((command, compiler[1])).encode())
    for file in sorted(_SOURCE.glob("*.?pp")):
        digest.update(file.read_bytes())
    name = f"kernel-{digest.hexdigest()[:24]}.so"
    try:
        try:
            return _load(command, _cache_folder() / name)
        except (OSError, RuntimeError):  # No home folder, a read-only one, or a full disk.
            with tempfile.TemporaryDirectory() as folder:
                return _load(command, Path(folder, name))
    except (OSError, RuntimeError) as error:
        _failed = True
        warnings.warn(
            f"The fused kernel could not be built ({error}), so flows use torch.compile; "
            "set CXX to a recent g++ or clang++.",
            stacklevel=2,
        )
        return None


@cache
def _compiler() -> tuple[list[str], str] | None:
    """Return a command, and the macros that tell its version and this processor's abilities."""
    chosen = os.environ.get("CXX")
    for name in [chosen] if chosen else ["g++", "clang++", "c++"]:
        for target in (["-march=native"], ["-mcpu=native"], []):
            command = [*shlex.split(name), *target]
            try:
                found = _run([*command, "-x", "c++", "-E", "-dM", os.devnull])
            except OSError:
                break
            if found.returncode == 0 and "__GNUC__" in found.stdout and os.name == "posix":
                return command, "".join(sorted(found.stdout.splitlines()))
    return None


def _cache_folder() -> Path:
    if chosen := os.environ.get("CNF_CACHE_DIR"):
        return Path(chosen).absolute()
    return user_cache_path("cnf-toolkit").expanduser()  # It raises if there is no home folder.


def _load(command: list[str], path: Path) -> ctypes.CDLL:
    if not _is_whole(path):
        _build(command, path)
    kernel = ctypes.CDLL(str(path))
    kernel.forward.restype = kernel.backward.restype = ctypes.c_bool
    return kernel


def _is_whole(path: Path) -> bool:
    """Check the checksum that ends a kernel, since loading a truncated one ends the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _build(command: list[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        command = [*command, str(_SOURCE / "kernel.cpp"), "-o", str(built)]
        done = _run([*command, "-fopenmp"])
        if done.returncode and re.search("openmp|-lg?omp|libg?omp", done.stderr):
            done = _run(command)  # Without OpenMP, as on a Mac, the kernel takes one thread.
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError(errors[0] if errors else f"exit status {done.returncode}")
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.replace(path)  # Whole or absent, for the processes that build beside this one.


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
