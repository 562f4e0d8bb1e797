"""Builds kernels.cpp for this machine, once."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

SOURCE = Path(__file__).with_name("kernels.cpp")
FLAGS = [
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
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
        return built(torch.backends.cpu.get_cpu_capability())
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", "").strip().partition("\n")[0] or error
        warnings.warn(
            f"The native CPU kernels could not be built ({said}), so the slower plain path runs. "
            "They need a C++17 compiler with OpenMP; the variable CXX names one.",
            stacklevel=2,
        )
        return None


def built(capability: str) -> ctypes.CDLL:
    """From the cache if that holds a library that loads. A cache that cannot be written only costs the build."""
    flags = [*FLAGS, *INSTRUCTIONS.get(capability, []), *openmp_flags()]
    sources = b"".join(file.read_bytes() for file in (SOURCE, *sorted(SOURCE.parent.glob("*.h"))))
    key = hashlib.sha256(sources + repr((flags, platform.machine(), platform.libc_ver())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mm_models").expanduser()
    name = f"cpu_kernels-{key.hexdigest()[:16]}"
    # The name ends in the content's digest, because loading a library that was cut short kills the process.
    with suppress(OSError):
        for library in folder.glob(f"{name}-*.so"):
            if library.stem.endswith(digest_of(library)):
                return load(library)
    with TemporaryDirectory() as scratch:
        library = Path(scratch, f"{name}.so")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        subprocess.run([*compiler, SOURCE, *flags, "-o", library], check=True, capture_output=True, text=True)
        try:
            return load(stored(library, folder))
        except OSError as error:
            warnings.warn(f"Each process builds the CPU kernels anew, as {folder} is unusable: {error}", stacklevel=2)
            return load(library)


def stored(library: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{library.stem}-{digest_of(library)}.so"
    for unusable in set(folder.glob(f"{library.stem}-*.so")) - {target}:
        unusable.unlink(missing_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:  # other processes find it whole or not at all
        return Path(shutil.copy(library, scratch)).replace(target)


def digest_of(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def openmp_flags() -> list[str]:
    """The kernels run on the threads of the OpenMP library that torch has loaded."""
    if sys.platform != "darwin":
        return ["-fopenmp"]
    return ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]


def load(library: Path) -> ctypes.CDLL:
    kernels = ctypes.CDLL(str(library))
    kernels.run.argtypes, kernels.run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64], None
    return kernels
