"""`--import`: loads the user's modules and files."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from cudarpc._base.errors import describe
from cudarpc._cli.errors import CommandError


def load(listed: str) -> None:
    """One module or file, or several with commas between."""
    _search(os.getcwd())
    for target in [listed] if os.path.exists(os.path.expanduser(listed)) else listed.split(","):
        if target := target.strip():
            _load(target)


def _load(target: str) -> None:
    """A file becomes the module of its name, so that other workers can call its functions by name."""
    module, colon, attribute = target.rpartition(":")
    if colon and attribute.isidentifier() and not os.path.exists(target):  # as web servers take it
        raise CommandError(f"Cannot import {target}: give only {module}, and use @cudarpc.expose in it")
    is_path = target.endswith(".py") or os.sep in target
    name = _module_name(Path(target).expanduser(), target) if is_path else target
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise CommandError(f"Cannot import {target}: {_cause(error, name)}") from error


def _module_name(path: Path, target: str) -> str:
    source = path / "__init__.py" if path.is_dir() else path
    if not source.is_file():
        raise CommandError(f"Cannot import {target}: there is no file {source.absolute()}")
    source = Path(os.path.abspath(source))
    root = source.parent if source.name == "__init__.py" else source.with_suffix("")
    if source.suffix != ".py" or "." in root.name:
        raise CommandError(f"Cannot import {target}: a file must be named NAME.py, with no other dot")
    parts = [root.name]
    while ((root := root.parent) / "__init__.py").is_file() and root.name.isidentifier():
        parts.insert(0, root.name)
    _search(str(root))
    top = root / parts[0]
    own = top / "__init__.py" if len(parts) > 1 or source.name == "__init__.py" else source
    found = None if parts[0] == "__main__" else importlib.util.find_spec(parts[0])
    if found is None or not found.origin or Path(found.origin).resolve() != own.resolve():
        raise CommandError(f"Cannot import {target}: another module is named {parts[0]!r}. Rename it")
    return ".".join(parts)


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _cause(error: BaseException, name: str) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"there is no module {error.name!r}, either installed or in {os.getcwd()}"
    text = describe(error).removesuffix(": ")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
    if frames and not isinstance(error, SyntaxError):  # whose text says where
        text += f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return text
