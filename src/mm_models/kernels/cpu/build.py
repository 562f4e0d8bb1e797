"""Builds kernels.cpp and products.cpp for this machine, once."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from .packed_weight import FORMATS

Run = Callable[[ctypes.Array[ctypes.c_int64]], None]

SOURCES = Path(__file__).parent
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
PRODUCTS = {
    torch.float32: ["-DOWN_FORMAT=FLOAT32"],
    torch.bfloat16: ["-DOWN_FORMAT=BFLOAT16", "-DHAS_INTEGERS"],
    torch.float8_e4m3fn: ["-DOWN_FORMAT=FP8"],
    torch.int8: ["-DOWN_FORMAT=INT8", "-DHAS_INTEGERS"],
    torch.uint8: ["-DOWN_FORMAT=UINT4", "-DHAS_INTEGERS"],
}


@cache
def can_build(formats: frozenset[torch.dtype]) -> bool:
    """Builds the kernels for weights of these formats, side by side. If that fails, it warns once."""
    try:
        with ThreadPoolExecutor() as compilers:
            builds = [compilers.submit(library_of, *recipe) for recipe in recipes(formats).values()]
        return all(build.result() for build in builds)
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", "").strip().partition("\n")[0] or error
        warnings.warn(
            f"The native CPU kernels could not be built ({said}), so the slower plain path runs. "
            "They need a C++17 compiler with OpenMP; the variable CXX names one.",
            stacklevel=2,
        )
        return False


@cache
def cpu_kernels(formats: frozenset[torch.dtype], capability: str | None = None) -> Run:
    libraries = {format: library_of(*recipe) for format, recipe in recipes(formats, capability).items()}
    products = (ctypes.c_void_p * len(FORMATS))()
    for format in formats:
        products[FORMATS.index(format)] = ctypes.cast(libraries[format].multiply_one_panel, ctypes.c_void_p)
    run = libraries[None].run
    run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64], None
    return lambda operations: run(operations, len(operations) // 3, products, torch.get_num_threads())


def recipes(formats: frozenset[torch.dtype], capability: str | None = None) -> dict[torch.dtype | None, list[str]]:
    """The source and the flags of each format's library, and under None those of all other operations."""
    flags = [*FLAGS, *INSTRUCTIONS.get(capability or torch.backends.cpu.get_cpu_capability(), []), *openmp_flags()]
    return {None: ["kernels.cpp", *flags], **{it: ["products.cpp", *flags, *PRODUCTS[it]] for it in formats}}


@cache
def library_of(source: str, *flags: str) -> ctypes.CDLL:
    """From the cache if that holds a library that loads. A cache that cannot be written only costs the build."""
    sources = b"".join(file.read_bytes() for file in (SOURCES / source, *sorted(SOURCES.glob("*.h"))))
    key = hashlib.sha256(sources + repr((flags, platform.machine(), platform.libc_ver())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mm_models").expanduser()
    name = f"cpu_kernels-{key.hexdigest()[:16]}"
    # The name ends in the content's digest, because loading a library that was cut short kills the process.
    with suppress(OSError):
        for library in folder.glob(f"{name}-*.so"):
            if library.stem.endswith(digest_of(library)):
                return ctypes.CDLL(str(library))
    with TemporaryDirectory() as scratch:
        library = Path(scratch, f"{name}.so")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, str(SOURCES / source), *flags, "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        try:
            return ctypes.CDLL(str(stored(library, folder)))
        except OSError as error:
            warnings.warn(f"Each process builds the CPU kernels anew, as {folder} is unusable: {error}", stacklevel=2)
            return ctypes.CDLL(str(library))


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
