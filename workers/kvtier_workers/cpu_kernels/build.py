"""Compiling and loading the kernels. That takes under a second, so nothing is kept that could go stale."""

import ctypes
import functools
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

from kvtier.core.errors import one_line

log = logging.getLogger(__name__)

_FLAGS = ("-O2", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing")
# The kernels rely on NaN and on the order of sums, which some compilers give up by default. Products may be fused.
_ARITHMETIC = ("-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno")
_TIMEOUT_S = 120


class Vectors(NamedTuple):
    """A processor's vector registers, and the flags that let the compiler use them."""

    lanes: int
    registers: int
    flags: tuple[str, ...] = ()


_X86 = {"AVX512": Vectors(16, 32, ("-mavx512f", "-mfma")), "AVX2": Vectors(8, 16, ("-mavx2", "-mfma"))}


class Kernels:
    """The C functions. They take addresses, so the caller answers for sizes, dtypes and lifetimes."""

    def __init__(self, vectors: Vectors) -> None:
        self.lanes = vectors.lanes
        with tempfile.TemporaryDirectory(prefix="kvtier-kernels-") as folder:
            library = ctypes.CDLL(_compile(vectors, f"{folder}/kernels.so"))
        self.linear, self.attend = library.kvtier_linear, library.kvtier_attend
        self.store, self.finish = library.kvtier_store, library.kvtier_finish
        self.linear.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_int64]
        self.attend.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_int64, c_float, c_int64, c_void_p, c_void_p]
        self.store.argtypes = [c_void_p, c_void_p, c_void_p, c_int64]
        self.finish.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_int64]


def _compile(vectors: Vectors, target: str) -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = sorted(map(str, Path(__file__).parent.glob("*.c")))
    shape = [f"-DLANES={vectors.lanes}", f"-DREGISTERS={vectors.registers}"]
    command = [*compiler, *_FLAGS, *_ARITHMETIC, *vectors.flags, *shape, *sources, "-lm", "-o", target]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    return target


@functools.cache
def compiled_kernels() -> Kernels | None:
    """None where they cannot be built, and on processors that they are not written for."""
    vectors = _X86.get(torch.backends.cpu.get_cpu_capability()) if platform.machine() == "x86_64" else None
    if not vectors:
        return None
    try:
        return Kernels(vectors)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        log.warning(
            "cannot build the CPU kernels (%s). Using torch's: right, but slower. "
            "They need a C compiler with OpenMP (cc, or CC), and a TMPDIR from which programs may run.",
            one_line(getattr(error, "stderr", None) or error)[:300],
        )
        return None


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """Part of a ctypes structure, as C declares it."""
    return [(name, kind) for name in names.split()]
