"""Building the kernel as a shared library with the machine's compiler, and caching it on disk."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from platformdirs import user_cache_path

from cnf.calculus.jet import Curvature
from cnf.flow.backends.base import Declined, Workload
from cnf.flow.backends.cpu_kernel.structures import misplaced_members

_SOURCE = Path(__file__).parent / "source"
_REALS = {torch.float32: "float", torch.float64: "double"}
# No -ffast-math: NaN and infinity must reach the caller, and the rounding tricks must stand.
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -shared -fPIC -fvisibility=hidden"
# By what torch found the processor to have. Unlike -march=native, this takes no compiler to tell.
_TARGETS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"}
_RESULTS = {"forward": ctypes.c_bool, "backward": ctypes.c_bool, "tile_size": ctypes.c_long}

OUT_OF_MEMORY = "The fused kernel ran out of memory; lower the flow's memory_budget."
"""What it means when a kernel's `forward` or `backward` returns false."""

_failed = False

SystemName = Literal["density", "laplacian", "training_pass", "score", "hessian", "particles"]


class Variant(NamedTuple):
    """What is fixed in a built kernel. It serves every network, method and size of batch."""

    dtype: torch.dtype
    system: SystemName = "density"
    """All but `particles`, which has a source of its own, are systems of a perceptron."""
    directions: int = 0
    curvature: Curvature = "none"
    each_sample: bool = False
    """Whether the weights' gradients are each sample's own."""
    narrow: bool = False
    """Whether a tile is one vector, which suits a single sample."""


def check_usable(workload: Workload) -> None:
    """Decline a workload for which there can be no kernel."""
    if not usable(workload.device, workload.dtype):
        raise Declined("it needs a CPU, float32 or float64, and a C++ compiler")


def built(variant: Variant) -> ctypes.CDLL:
    """Return a kernel, or decline the solve that needs it."""
    if (kernel := library(variant)) is None:
        raise Declined("the build failed")
    return kernel


def usable(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Say whether kernels for such tensors can be built or are cached, without building one."""
    if torch.device(device).type != "cpu" or dtype not in _REALS or _failed:
        return False
    return _compiler() is not None or _any_cached(f"{_REALS[dtype]}-*")


@cache
def library(variant: Variant) -> ctypes.CDLL | None:
    """Return a kernel, or warn and return `None` if there can be none."""
    global _failed
    twin = variant._replace(narrow=not variant.narrow)  # It serves the same solves, more slowly.
    if _compiler() is None and not _any_cached(_name(variant)) and _any_cached(_name(twin)):
        variant = twin
    macros = zip(("REAL", *map(str.upper, variant._fields[1:])), _values(variant), strict=True)
    source = _SOURCE / ("particles.cpp" if variant.system == "particles" else "kernel.cpp")
    flags = [*_flags(), *(f"-D{macro}={value}" for macro, value in macros), str(source)]
    name = f"{_prefix()}-{_name(variant)}.so"
    try:
        try:
            return _load(flags, _cache_folder() / name)
        except (OSError, RuntimeError):  # No home folder, a read-only one, or a full disk.
            with tempfile.TemporaryDirectory() as folder:
                return _load(flags, Path(folder, name))
    except (OSError, RuntimeError) as error:
        _failed = _compiler() is not None  # Without one, the cache may still have other variants.
        warnings.warn(
            f"The fused kernel could not be built ({error}), so flows run slower; "
            "set CXX to a recent g++ or clang++.",
            stacklevel=2,
        )
        return None


def _values(variant: Variant) -> tuple[object, ...]:
    return _REALS[variant.dtype], *variant[1:4], *map(int, variant[4:])


def _name(variant: Variant) -> str:
    return "-".join(map(str, _values(variant)))


@cache
def _compiler() -> list[str] | None:
    chosen = os.environ.get("CXX")
    commands = map(shlex.split, [chosen] if chosen else ["g++", "clang++", "c++"])
    return next((c for c in commands if os.name == "posix" and c and shutil.which(c[0])), None)


def _flags() -> list[str]:
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability(), "")
    return shlex.split(f"{_FLAGS} {target} {os.environ.get('CNF_KERNEL_FLAGS', '')}")


def _prefix() -> str:
    """Return the start of a kernel's name, which tells its source and its kind of machine."""
    digest = hashlib.sha256(repr((platform.system(), platform.machine(), _flags())).encode())
    for file in sorted(_SOURCE.glob("*.?pp")):
        digest.update(file.read_bytes())
    return f"kernel-{digest.hexdigest()[:16]}"


def _cache_folder() -> Path:
    if chosen := os.environ.get("CNF_CACHE_DIR"):
        return Path(chosen).absolute()
    return user_cache_path("cnf-toolkit").expanduser()  # It raises if there is no home folder.


@cache
def _any_cached(pattern: str) -> bool:
    try:
        return os.name == "posix" and any(_cache_folder().glob(f"{_prefix()}-{pattern}.so"))
    except (OSError, RuntimeError):
        return False


def _load(flags: list[str], path: Path) -> ctypes.CDLL:
    if path.exists():
        try:
            return _open(path)
        except OSError as error:
            warnings.warn(f"The cached kernel {path} will not load ({error}).", stacklevel=2)
    _build(flags, path)
    return _open(path)


def _open(path: Path) -> ctypes.CDLL:
    content = path.read_bytes()  # Loading a truncated library would end the process.
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        raise OSError("it does not end in its checksum")
    kernel = ctypes.CDLL(str(path))
    if misplaced := misplaced_members(kernel):
        raise OSError(f"its structures differ from Python's in {', '.join(misplaced[:3])}")
    for name, result in _RESULTS.items():
        if hasattr(kernel, name):
            getattr(kernel, name).restype = result
    return kernel


def _build(flags: list[str], path: Path) -> None:
    if (compiler := _compiler()) is None:
        raise RuntimeError(f"there is no C++ compiler, and the cache lacks {path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        output = Path(folder, path.name)
        command = [*compiler, *flags, "-o", str(output)]
        done = _run([*command, "-fopenmp"])
        if done.returncode and re.search("openmp|-lg?omp|libg?omp", done.stderr):
            done = _run(command)  # Without OpenMP, as on a Mac, the kernel takes one thread.
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError(errors[0] if errors else f"exit status {done.returncode}")
        content = output.read_bytes()
        output.write_bytes(content + hashlib.sha256(content).digest())
        output.replace(path)  # Whole or absent, for the processes that build beside this one.


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
