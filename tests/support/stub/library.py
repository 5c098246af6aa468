"""Building the stub driver, and reading its counters."""

import ctypes
import re
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "driver"
LIBRARY = Path(sys.prefix) / "stub-driver/libcuda.so.1"  # it fits this environment's headers
_PACKAGES = Path(sysconfig.get_path("purelib"))
_CUDA, _NCCL = _PACKAGES / "nvidia/cu13", _PACKAGES / "nvidia/nccl"
_TRITON_HEADERS = _PACKAGES / "triton/backends/nvidia/include"  # CUDA's own wheels lack crt/
# These need no device, so the real libraries answer them.
_LEFT_REAL = re.compile(r"ncclGet(Version|ErrorString|LastError)|cublas(Lt)?Get(Version|Property|StatusString)")
_NCCL_INVALID_USAGE = 5


class Counts(ctypes.Structure):
    """As in driver/stub.h."""

    _fields_ = [(name, ctypes.c_long) for name in ("kernels", "matmuls", "waits", "transfers", "splits")]


@cache
def driver():
    return ctypes.CDLL(str(LIBRARY))


def counts():
    """What this process has asked of the device so far."""
    return Counts.from_buffer_copy(Counts.in_dll(driver(), "stub_counts"))


def build():
    """Compile the library, unless it is newer than its sources."""
    if not _CUDA.exists():
        sys.exit("The stub driver needs torch's CUDA 13 wheel. `make test-stub` installs it in .venv-stub.")
    newest = max(file.stat().st_mtime for file in (Path(__file__), *SOURCES.iterdir()))
    with FileLock(LIBRARY.with_name("lock")), tempfile.TemporaryDirectory(dir=LIBRARY.parent) as folder:
        if LIBRARY.exists() and LIBRARY.stat().st_mtime > newest:
            return
        defaults, built = Path(folder) / "defaults.cpp", Path(folder) / LIBRARY.name
        defaults.write_text('#include "stub.h"\n' + "".join(map(_default, _entry_points())))
        headers = [f"-I{path}" for path in (SOURCES, _CUDA / "include", _NCCL / "include", _TRITON_HEADERS)]
        options = ["-std=c++17", "-O1", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY.name}"]
        subprocess.run(["g++", *options, *headers, *SOURCES.glob("*.cpp"), defaults, "-o", built], check=True)
        built.replace(LIBRARY)


def _entry_points():
    libraries = [
        *(_CUDA / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")),
        _NCCL / "lib/libnccl.so.2",
    ]
    exported = subprocess.run(["nm", "-D", "--defined-only", *libraries], check=True, capture_output=True, text=True)
    names = re.findall(r" [TW] ((?:__cuda|cuda[A-Z]|cublas|nccl[A-Z])\w*)", exported.stdout)
    names += re.findall(r"\bcu[A-Z]\w+", (_CUDA / "include/cuda.h").read_text())
    return sorted(name for name in set(names) if not _LEFT_REAL.match(name))


def _default(name):
    """The body of an entry point, unless driver/ has one. A transfer that is not implemented must not seem to work."""
    count = "stub_counts.matmuls++;" if re.search("[gG]emm|gemv|[dD]ot|LtMatmul$", name) else ""
    status = _NCCL_INVALID_USAGE if name.startswith("nccl") else 0
    return f'extern "C" __attribute__((weak)) int {name}() {{ {count} return {status}; }}\n'
