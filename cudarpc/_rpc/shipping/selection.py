"""Chooses the files that `ship` sends: not what git ignores, nothing hidden, and no keys or credentials."""

import fnmatch
import os
import re
import shutil
import stat
import subprocess
import tempfile
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cudarpc._base.errors import RpcError
from cudarpc._base.sizes import format_size

MOST_BYTES = 100 << 20
MOST_FILES = 20_000

Code = types.ModuleType | str | os.PathLike[str]

_LEFT_OUT = (".*", "__pycache__", "*.pyc")
_SECRET_FILES = (
    *("*.env", "*.env.*", "*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore"),
    *("*.keytab", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.tfvars", "*.tfstate*", "*kubeconfig*"),
    *("*credential*", "*secret*", "*password*", "*api?key*", "*apikey*", "*service?account*", "kaggle.json"),
    *("token", "token.*", "*[_.-]token", "*[_.-]token.*"),
)
_SECRET_FOLDERS = ("secrets", "credentials")
_CODE_SUFFIXES = (".py", ".so")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


class Selection(NamedTuple):
    """One module, package or folder. `files` are by their paths below the folder that goes on `sys.path`."""

    key: str
    files: dict[str, Path]


def select(code: Iterable[Code]) -> list[Selection]:
    """Raises if they are not code, or are too much."""
    selections = {each.key: each for each in map(_selection, code)}
    sizes = {path: path.stat().st_size for each in selections.values() for path in each.files.values()}
    if (total := sum(sizes.values())) > MOST_BYTES or len(sizes) > MOST_FILES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise ValueError(
            f"The code to ship has {len(sizes)} files of {format_size(total)}, and the limits are "
            f"{MOST_FILES} and {format_size(MOST_BYTES)}. List data in a .gitignore, or ship less. "
            f"The largest files are: {', '.join(f'{path} ({format_size(sizes[path])})' for path in largest)}"
        )
    return list(selections.values())


def holds_key(name: str, content: bytes) -> bool:
    """Whether a file has a private key in it, whatever it is called."""
    return not name.endswith(_CODE_SUFFIXES) and _PRIVATE_KEY.search(content) is not None


def _selection(code: Code) -> Selection:
    if isinstance(code, types.ModuleType):
        return _of_module(code)
    if not isinstance(code, str | os.PathLike):
        raise TypeError(f"ship takes modules, packages, and paths of folders or .py files, not {code!r}")
    path = Path(os.path.abspath(os.path.expanduser(code)))
    if path.is_file() and path.suffix == ".py":
        package = _outermost_package(path.parent)
        return _of_package(package.name, [package]) if package else Selection(path.stem, {path.name: path})
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is no folder or .py file. To ship a module, import it and pass it")
    if package := _outermost_package(path):
        return _of_package(package.name, [package])
    return Selection(str(path), _files_below(path, ""))


def _outermost_package(folder: Path) -> Path | None:
    if not (folder.name.isidentifier() and (folder / "__init__.py").is_file()):
        return None
    return _outermost_package(folder.parent) or folder


def _of_module(module: types.ModuleType) -> Selection:
    """A module of a package cannot be imported without that package, so all of it goes."""
    name = module.__name__.partition(".")[0]
    if name in ("__main__", "__mp_main__", "cudarpc"):
        raise ValueError(f"{name} cannot be shipped. A script's own functions travel with each call")
    top = __import__(name)
    if hasattr(top, "__path__"):
        return _of_package(name, [Path(os.path.abspath(each)) for each in top.__path__])
    path = Path(os.path.abspath(getattr(top, "__file__", None) or ""))
    if not path.is_file():
        raise FileNotFoundError(f"The module {name!r} has no file to ship")
    return Selection(name, {name + "".join(path.suffixes): path})


def _of_package(name: str, folders: list[Path]) -> Selection:
    files: dict[str, Path] = {}
    for folder in reversed(folders):
        files |= _files_below(folder, f"{name}/")
    return Selection(name, files)


def _files_below(folder: Path, prefix: str) -> dict[str, Path]:
    files = {}
    for path in _walk(folder, frozenset()):
        files[prefix + str(path.relative_to(folder))] = path
        if len(files) > MOST_FILES:  # which is refused, however many more there are
            break
    if not files:
        raise FileNotFoundError(f"{folder} has no files to ship")
    return files


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Git lists a link to a folder, and a repository within its own, as one entry."""
    if (real := folder.resolve()) in above:
        return
    allowed = {folder: True}

    def is_allowed(inner: Path) -> bool:
        if inner not in allowed:
            allowed[inner] = is_allowed(inner.parent) and not _is_folder_left_out(inner)
        return allowed[inner]

    for path in (folder / name for name in sorted(_listing(real))):
        try:
            mode = path.stat().st_mode
        except OSError:  # it is deleted but still in git's index, or a link to nothing
            continue
        target = path.resolve() if path.is_symlink() else path
        if stat.S_ISDIR(mode) and is_allowed(path) and not _is_folder_left_out(target):
            yield from _walk(path, above | {real})
        elif stat.S_ISREG(mode) and is_allowed(path.parent) and not any(map(_is_left_out, {path, target})):
            yield path


def _is_left_out(file: Path) -> bool:
    return _matches(file, _LEFT_OUT) or (file.suffix not in _CODE_SUFFIXES and _matches(file, _SECRET_FILES))


def _is_folder_left_out(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    is_secret = _matches(folder, _SECRET_FOLDERS) and not (folder / "__init__.py").exists()
    return is_environment or is_secret or _matches(folder, _LEFT_OUT)


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _listing(folder: Path) -> set[str]:
    """What git does not ignore in `folder`. If git has no say there, the folder's own entries."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    in_repository = any((each / ".git").exists() for each in (folder, *folder.parents))
    # Nothing is listed in a folder that is itself ignored, yet this one was asked for.
    if in_repository and (names := _git(folder, *listing) - {"./"}):
        return names
    if not (folder / ".gitignore").exists():
        return set(os.listdir(folder))
    with tempfile.TemporaryDirectory() as repository:
        _git(folder, "init", "--quiet", "--bare", repository)
        return _git(folder, f"--git-dir={repository}", "--work-tree=.", *listing)


def _git(folder: Path, *arguments: str) -> set[str]:
    if shutil.which("git") is None:
        raise RpcError(f"To ship {folder} without what git ignores there, git must be installed")
    # A git hook that runs this program has these set for its own repository.
    variables = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_INDEX_FILE")}
    git = subprocess.run(["git", *arguments], cwd=folder, env=variables, capture_output=True, check=False)
    if git.returncode:
        raise RpcError(f"Git cannot tell what it ignores in {folder}: {os.fsdecode(git.stderr).strip()}")
    return set(os.fsdecode(git.stdout).split("\0")) - {""}
