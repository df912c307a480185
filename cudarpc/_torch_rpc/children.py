"""Passes the switch on to the Python processes that this one starts."""

import os
from pathlib import Path

from cudarpc._base.errors import RpcError

_SITE = str(Path(__file__).resolve().parent / "site")


def switch_children() -> None:
    """Python runs the first `sitecustomize` on its path, however it was started. Ours runs the next."""
    if os.pathsep in _SITE:
        raise RpcError(
            f"The switch needs {_SITE} on PYTHONPATH, which cannot hold a {os.pathsep!r}. Move cudarpc"
        )
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others] if others != [""] else [_SITE])
