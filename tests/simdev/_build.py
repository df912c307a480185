"""Compiles the simulator once for each torch and each version of its source."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("csrc")


def library_path() -> Path:
    """The path of the shared library, which is compiled first if the cache lacks it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cudarpc-simdev")
    library = cache / f"simdev-torch{torch.__version__}-{_source_hash()}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():  # another process may have built it while we waited
                _compile(library)
    return library


def _source_hash() -> str:
    digest = hashlib.sha256()
    for path in [Path(__file__), *sorted(SOURCES.iterdir())]:  # this file holds the flags
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    command = os.environ.get("CXX") or shutil.which("c++") or shutil.which("g++")
    if not command:
        raise RuntimeError("the simulated device needs a C++20 compiler: install g++, or set CXX")
    return shlex.split(command)


def _compile(library: Path) -> None:
    torch_root = Path(torch.__file__).parent
    partial = library.with_suffix(".partial")
    # Parsing torch's headers is most of the cost, so all files form one translation unit.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    # No rpath: torch's libraries are loaded already, and one cached build then serves every venv.
    command = [
        *_compiler(),
        *("-std=c++20", "-O0", "-Wall", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(torch_root / "include")),
        *("-x", "c++", "-", "-o", str(partial)),
        *(f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    result = subprocess.run(command, input=unit, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"the simulated device did not compile:\n{shlex.join(command)}\n{result.stderr}")
    partial.rename(library)  # atomic, so nobody loads half a library
