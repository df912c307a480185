import importlib
import os
import sys
import tempfile
import textwrap

import pytest

from tests.puppets import Stage


class Project:
    """A folder of code, and a group whose first worker has it on its path."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "project"
        self.folder.mkdir()
        self.stage = Stage()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        """It keeps the file's time, as an edit within one second does for Python's cache of bytecode."""
        path = self.folder / name
        before = path.stat()
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def process(self, host="here", has_files=True):
        """Each `host` has a temporary folder, and so a cache, of its own."""
        (self.root / host).mkdir(exist_ok=True)
        puppet = self.stage.puppet()
        puppet.run(_prepare, str(self.folder) if has_files else None, str(self.root / host))
        puppet.do = lambda source: puppet.run(_do, source)
        return puppet

    def join(self, name, rank, puppet=None, **options):
        return self.stage.joined(name, rank, None, puppet or self.process(), **options)


def _prepare(folder, temporary):
    tempfile.tempdir, sys.dont_write_bytecode = temporary, False
    if folder:
        sys.path.insert(0, folder)
    _do("import importlib, cudarpc; from cudarpc import rpc_sync, ship")


def _do(source):
    """Run statements in the script's globals, as a notebook's cell would. Returns the last line's value."""
    importlib.invalidate_caches()
    *statements, last = textwrap.dedent(source).strip().split("\n")
    namespace = vars(sys.modules["__main__"])
    exec("\n".join(statements), namespace)
    try:
        expression = compile(last, "<cell>", "eval")
    except SyntaxError:
        return exec(last, namespace)
    return eval(expression, namespace)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.stage.close()
