import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckptwatch
from ckptwatch.scan import native

SCRIPT = """
import sys, threading, numpy as np, ckptwatch
from ckptwatch.checkpoint.tensors.base import ArrayTensor
from ckptwatch.scan import backends
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item

def report():
    values = np.arange(40_000) % 251 - 125
    found = scan([Item("t", ArrayTensor(values.astype(code))) for code in "efd"])
    print([(s.digest, round(s.std, 9), s.quantiles, s.histogram.tolist(), s.sketch.tolist()) for s in found])
    print(backends.chooser.current() is backends.NUMPY, "llvmlite" in sys.modules, "numba" in sys.modules)

report()
backends.chooser.prepare()
for thread in threading.enumerate()[1:]:
    thread.join()
report()
print(ckptwatch.__file__)
"""


def run(folder=None, **variables):
    """Scan with NumPy, and then with the kernel. Returns the package that did so."""
    command, environment = [sys.executable, "-B", "-c", SCRIPT], {**os.environ, **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    first, state_at_first, second, state_at_second, package = done.stdout.splitlines()
    assert first == second
    assert (state_at_first, state_at_second) == ("True False False", "False True False")
    return Path(package).parent


def test_a_small_job_needs_no_llvm_and_the_cached_kernel_no_numba():
    assert run() == Path(ckptwatch.__file__).parent


def test_a_read_only_install_on_a_plain_processor_gives_the_same_results(tmp_path):
    package = tmp_path / "ckptwatch"
    shutil.copytree(Path(ckptwatch.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Files where folders are wanted: unlike permissions, these stop root too.
    (package / "scan" / "__pycache__").touch()
    (tmp_path / "home").touch()
    before = sorted(tmp_path.rglob("*"))
    nowhere = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": ""}
    debugging = {"NUMBA_DISABLE_JIT": "1", "NUMBA_BOUNDSCHECK": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    assert run(tmp_path, NUMBA_CPU_NAME="generic", **debugging, **nowhere) == package
    assert sorted(tmp_path.rglob("*")) == before


def test_a_damaged_cache_file_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (file,) = native.cache_files()
    file.parent.mkdir()
    content = native.pack(b"machine code")
    file.write_bytes(content)
    assert native.cached() == b"machine code"
    for damaged in (b"", content[:-1], content[:-1] + b"!"):
        file.write_bytes(damaged)
        assert native.cached() is None


@pytest.mark.parametrize("edited", ["layout.py", "compiler.py", "kernel/simd.py", "kernel/blocks.py"])
def test_an_edit_to_any_source_changes_the_cache_file(tmp_path, monkeypatch, edited):
    shutil.copytree(native._HERE, tmp_path / "scan", ignore=shutil.ignore_patterns("__pycache__"))
    version = native._version.__wrapped__
    original = version()
    monkeypatch.setattr(native, "_HERE", tmp_path / "scan")
    assert version() == original
    with (tmp_path / "scan" / edited).open("a") as file:
        file.write("\n")
    assert version() != original
