"""Builds cpu_kernels.cpp for this machine, once."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

SOURCE = Path(__file__).with_name("cpu_kernels.cpp")
FLAGS = [
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-shared",
    "-fPIC",
]
# By what torch has detected, and not -march=native: machines may share a home folder. NEON needs no flag.
INSTRUCTIONS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}


@cache
def cpu_kernels() -> ctypes.CDLL | None:
    """None, with one warning, where they cannot be built."""
    try:
        return load(build(torch.backends.cpu.get_cpu_capability()))
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", "").strip().partition("\n")[0] or error
        warnings.warn(
            f"The native CPU kernels could not be built ({said}), so the slower plain path runs. "
            "They need a C++17 compiler with OpenMP; the variable CXX names one.",
            stacklevel=2,
        )
        return None


def build(capability: str) -> Path:
    flags = [*FLAGS, *INSTRUCTIONS.get(capability, []), *openmp_flags()]
    key = hashlib.sha256(SOURCE.read_bytes() + repr((flags, platform.machine(), platform.libc_ver())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mm_models").expanduser()
    library = folder / f"cpu_kernels-{key.hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:  # other processes find it whole or not at all
            draft = Path(scratch, library.name)
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            subprocess.run([*compiler, SOURCE, *flags, "-o", draft], check=True, capture_output=True, text=True)
            draft.replace(library)
    return library


def openmp_flags() -> list[str]:
    """The kernels run on the threads of the OpenMP library that torch has loaded."""
    if sys.platform != "darwin":
        return ["-fopenmp"]
    return ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]


def load(library: Path) -> ctypes.CDLL:
    kernels = ctypes.CDLL(str(library))
    kernels.run.argtypes, kernels.run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64], None
    return kernels
