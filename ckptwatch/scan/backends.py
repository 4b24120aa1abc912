"""Choose what scans the values: the compiled kernel if it is at hand, and otherwise NumPy.

No scan waits for a compile. A large one starts it in another process, and changes over once it is done.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from ckptwatch.scan.numpy_backend import entries
from ckptwatch.util.log import logger, say

_COMPILER = "ckptwatch.scan.compiler"
_SMALL_JOB = 1 << 21
"""NumPy scans this many values in about the time that it takes to load the kernel from its cache."""
_COST_OF_A_TENSOR = 1 << 14
"""NumPy's fixed cost for each tensor, as a number of values."""


class Backend(NamedTuple):
    """The functions of `kernel.entries`. One backend must see a row through from its start to its end."""

    add: Callable[..., int]
    describe: Callable[..., int]
    merge: Callable[..., int]
    weigh: Callable[..., int]
    norms: Callable[..., int] | None = None
    """NumPy has none, as torch is quicker at this."""


NUMPY = Backend(entries.add, entries.describe, entries.merge, entries.weigh)


class _Compile:
    """The compiler's process. It may outlive this one, so that even a short command fills the cache."""

    def __init__(self) -> None:
        # It imports from where this process does. `-m` would look in the working folder first.
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {_COMPILER} import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.output = b""
        """The machine code, which matters where there is no cache to hold it."""
        self.has_failed = False
        # This thread only waits, so that the process leaves no zombie.
        threading.Thread(target=self._wait, name="ckptwatch-compiler", daemon=True).start()

    def _wait(self) -> None:
        self.output = self._process.communicate()[0]
        self.has_failed = self._process.returncode != 0


class Chooser:
    """What one process knows about the kernel. It starts one compile at most, and never raises."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._settled: Backend | None = None
        """The kernel once it is loaded, or NumPy once that has failed."""
        self._cost = 0
        self._compile: _Compile | None = None

    def expect(self, values: int, tensors: int) -> None:
        """A scan of this size begins. Many small ones add up to a job that is worth the kernel."""
        self._cost += values + tensors * _COST_OF_A_TENSOR

    def prepare(self) -> None:
        """A run begins. Load the kernel or start its compile now, so that it is there for the first save."""
        self._cost += _SMALL_JOB
        self.current()

    def current(self) -> Backend:
        """The fastest backend that takes no waiting, not even for another thread that is loading it."""
        if self._settled is None and self._cost >= _SMALL_JOB and self.lock.acquire(blocking=False):
            try:
                self._settled = self._settled or self._load()
            except Exception as error:
                self._settled = _give_up(f"could not load its kernel ({error!r})")
                logger.debug("The traceback:", exc_info=error)
            finally:
                self.lock.release()
        return self._settled or NUMPY

    def _load(self) -> Backend | None:
        """None while a compile is under way, be it this process's or another's."""
        from ckptwatch.scan import native  # This loads LLVM.

        code = native.cached()
        if code is None and self._compile:
            code = native.unpack(self._compile.output)
        if code is not None:
            return Backend(*native.link(code))
        if self._compile is None:
            self._compile = _Compile()
        return _give_up("could not compile its kernel") if self._compile.has_failed else None


def _give_up(problem: str) -> Backend:
    say(
        f"{problem}, and scans with NumPy instead. The results are the same, but take longer. "
        f"Run 'python -m {_COMPILER}' to see why."
    )
    return NUMPY


chooser = Chooser()


def wait_for_kernel() -> Backend:
    """Have all scans use the kernel, or raise. This is for the tests and benchmarks, which are about it."""
    from ckptwatch.scan import native

    if native.cached() is None:
        subprocess.run([sys.executable, "-m", _COMPILER], stdout=subprocess.DEVNULL, check=True)
    chooser.prepare()
    if chooser.current() is NUMPY:
        raise RuntimeError("The kernel could not be loaded.")
    return chooser.current()


if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread is inside LLVM would hang on its own first use of Numba.
    os.register_at_fork(
        before=chooser.lock.acquire, after_in_parent=chooser.lock.release, after_in_child=chooser.lock.release
    )
