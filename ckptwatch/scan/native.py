"""The kernel as machine code: kept on disk, and loaded without Numba. `compiler` makes it.

Numba's own cache takes most of a second and 100 MB to load, and misses edits to a function's callees.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import llvmlite
from llvmlite import binding as llvm

from ckptwatch.schema.stats import BINS, QUANTILES, SKETCH_SIZE

SYMBOLS = {name: f"ckptwatch_{name}" for name in ("add", "describe", "merge", "weigh", "norms")}
"""The name in the machine code of each function of `kernel.entries`."""
ARGUMENTS = 6
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * ARGUMENTS)
"""A call through this releases the GIL."""
_HERE = Path(__file__).parent
_OTHER_SOURCES = ("layout.py", "native.py", "compiler.py")
_CHECKSUM_SIZE = 32
_engines: list[llvm.ExecutionEngine] = []
"""These keep the loaded code in memory."""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def has_halves(self) -> bool:
        """Whether one instruction widens a float16."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def target() -> Target:
    """This processor, unless Numba's variables name another."""
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if not cpu and features is None:
        with contextlib.suppress(RuntimeError):
            features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features or "")


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = target()
    relocation = "static" if triple.startswith("x86") else "pic" if triple.startswith("p") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, 3, relocation, jit=True)


def link(code: bytes) -> list[Callable[..., int]]:
    """The functions of `SYMBOLS`, from an object file."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = [engine.get_function_address(symbol) for symbol in SYMBOLS.values()]
    if not all(addresses):
        raise LookupError("The machine code lacks one of the kernel's functions.")
    _engines.append(engine)
    return [_CALL(address) for address in addresses]


def pack(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def unpack(content: bytes) -> bytes | None:
    """The code that `pack` was given, or None if it is damaged."""
    code = content[_CHECKSUM_SIZE:]
    return code if pack(code) == content else None


def cached() -> bytes | None:
    """The object file from the first cache that holds a sound one."""
    for file in cache_files():
        with contextlib.suppress(OSError):
            if code := unpack(file.read_bytes()):
                return code
    return None


def cache_files() -> list[Path]:
    """Where the kernel may be kept, in order of preference."""
    return [folder / f"kernel-{_version()}.bin" for folder in _cache_folders()]


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "ckptwatch")
        return
    yield _HERE / "__pycache__"
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user):
        yield Path(user, "ckptwatch")


@functools.cache
def _version() -> str:
    """Changes with the processor, with LLVM, and with any file that the kernel is built from."""
    sources = [*sorted(_HERE.glob("kernel/*.py")), *(_HERE / name for name in _OTHER_SOURCES)]
    facts = repr((target(), llvmlite.__version__, sys.maxsize, BINS, QUANTILES, SKETCH_SIZE)).encode()
    return hashlib.sha256(b"".join([facts, *(path.read_bytes() for path in sources)])).hexdigest()[:24]
