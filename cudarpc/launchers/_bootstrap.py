"""How a bare Python becomes a supervisor or a worker: it reads its program from its standard input.

So a command line holds nothing private, and a host with the wrong cudarpc can still say what it has.
"""

import sys
from collections.abc import Mapping, Sequence

from cudarpc import __version__

# Unbuffered, or it would swallow what follows the line.
LOADER = "exec(open(0, 'rb', 0, closefd=False).readline())  # cudarpc"

# Libraries read many variables as they load, and the dynamic linker reads some before Python starts.
_SET_VARIABLES = """
import os, sys
os.execve(sys.executable, [sys.executable, "-c", {loader!r}], dict(os.environ, **{variables!r}))
"""

_RUN = """
import sys
sys.path[:] = {path!r} or sys.path
try:
    import cudarpc
except ImportError as error:
    sys.exit("%s: %s. Install cudarpc there, or name another Python with python=" % (sys.executable, error))
found = "cudarpc %s on Python %d.%d" % ((getattr(cudarpc, "__version__", "0.1.0"),) + sys.version_info[:2])
if found != {wanted!r}:
    sys.exit("%s has %s, but the driver has %s. Install the same" % (sys.executable, found, {wanted!r}))
from cudarpc.launchers.{module} import main
main()
"""


def program(module: str, variables: Mapping[str, str], path: Sequence[str] | None) -> bytes:
    """What to feed `LOADER`, to run `main` of one of this package's modules."""
    wanted = f"cudarpc {__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"
    steps = [_SET_VARIABLES.format(loader=LOADER, variables=dict(variables))] if variables else []
    steps.append(_RUN.format(path=path and list(map(str, path)), wanted=wanted, module=module))
    return "".join(f"exec({step!a}, {{}})\n" for step in steps).encode()


def python_command(python: str | None) -> list[str]:
    """Starts `LOADER` on another host. By default, in this Python if that host has it, else in python3."""
    if python is not None:
        return [python, "-c", LOADER]
    choice = 'if [ -x "$1" ]; then exec "$@"; else shift; exec python3 "$@"; fi'
    return ["sh", "-c", choice, "sh", sys.executable, "-c", LOADER]
