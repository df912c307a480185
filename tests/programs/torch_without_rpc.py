"""Two ways in which a later torch may drop its RPC, each as a folder to put first on the path.

The folder is the installed torch, made of links, but for the few files that differ.
"""

import re
from pathlib import Path

import torch

INSTALLED = Path(torch.__file__).parent

_NOTHING_BUT_NO = "def is_available():\n    return False\n"
_WITHOUT_EXTENSION = """
import torch
for name in ("_rpc_init", "_dist_autograd_init"):
    vars(torch._C).pop(name, None)
if hasattr(torch._C.Future, "_set_exception"):  # then only RPC needs the hook
    del torch._C.Future._set_unwrap_func
"""
_USERS_OF_RPC = (
    "_jit_internal.py",
    "jit/annotations.py",
    "jit/_builtins.py",
    "nn/parallel/distributed.py",
    "distributed/nn/__init__.py",
)


def _emptied():
    """The modules import and hold nothing, and the rest of torch still asks whether RPC is available."""
    changes = {f"distributed/rpc/{path.name}": "" for path in (INSTALLED / "distributed/rpc").glob("*.py")}
    return changes | {f"distributed/{name}/__init__.py": _NOTHING_BUT_NO for name in ("rpc", "autograd")}


def _missing():
    """The modules are gone, and the rest of torch no longer imports them."""
    changes = dict.fromkeys(
        f"distributed/{name}" for name in ("rpc", "autograd", "nn/api", "optim/optimizer.py")
    )
    for name in _USERS_OF_RPC:
        source = re.sub(
            r"[\w.]*(rpc|dist_autograd)\.is_available\(\)", "False", (INSTALLED / name).read_text()
        )
        changes[name] = re.sub(r"(?m)^ *import torch\.distributed\.(rpc|autograd)\b.*$", "", source)
    for name in ("api", "utils"):
        path = f"distributed/_shard/sharded_tensor/{name}.py"
        source = re.sub(
            r"(?m)^(from torch\.distributed import .*), rpc$", r"\1", (INSTALLED / path).read_text()
        )
        changes[path] = source
    return changes


def build(how, folder):
    changes = {"emptied": _emptied, "missing": _missing}[how]()
    changes["distributed/__init__.py"] = (
        _WITHOUT_EXTENSION + (INSTALLED / "distributed/__init__.py").read_text()
    )
    _mirror(INSTALLED, folder / "torch", {INSTALLED / name: text for name, text in changes.items()})
    return folder


def _mirror(source, target, changes):
    """`changes` maps a path to its new text, or to None if it is gone."""
    target.mkdir()
    for path in source.iterdir():
        if path in changes:
            if changes[path] is not None:
                (target / path.name).write_text(changes[path])
        elif path.name == "__pycache__":  # its own, or a changed file's bytecode would land in the real torch
            stale = [each for each in path.iterdir() if source / f"{each.name.split('.')[0]}.py" in changes]
            _mirror(path, target / path.name, dict.fromkeys(stale))
        elif any(path in changed.parents for changed in changes):
            _mirror(path, target / path.name, changes)
        else:
            (target / path.name).symlink_to(path)
