"""Passes the switch on to the Python processes that this one starts."""

import os
from pathlib import Path

_SITE = str(Path(__file__).resolve().parent / "site")


def switch_children() -> None:
    """Python runs the first `sitecustomize` on its path, however it was started. Ours runs the next."""
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others] if others != [""] else [_SITE])
