"""Each base class of the compiled core declares all that it needs from its Python subclass."""

import ast
import re
from pathlib import Path

import pytest

import cudarpc._rpc.turns  # noqa: F401, for the subclasses
from cudarpc._native import core

FOLDER = Path(core.__file__).parent
SOURCE = "\n".join(path.read_text() for path in sorted(FOLDER.glob("*.pxi")))
BASES = dict(re.findall(r"^cdef class (\w+Base)\b.*:\n((?:(?: .*)?\n)+)", SOURCE, re.MULTILINE))
STUBS = {
    each.name: each for each in ast.parse((FOLDER / "core.pyi").read_text()).body if hasattr(each, "name")
}


def hooks_of(body):
    return set(re.findall(r'def (\w+)\(.*\n +"""[^"]+"""\n +raise NotImplementedError', body))


@pytest.mark.parametrize("name", BASES)
def test_a_base_uses_only_what_it_declares(name):
    declarations = " ".join(
        re.findall(r"^    (?:(?:cdef|cpdef|def) [^(#\n]*|\w+ =)", BASES[name], re.MULTILINE)
    )
    assert set(re.findall(r"\bself\.(\w+)", BASES[name])) <= set(re.findall(r"\w+", declarations))


@pytest.mark.parametrize("name", BASES)
def test_its_hooks_are_abstract_for_mypy_and_every_subclass_supplies_them(name):
    base, hooks = getattr(core, name), hooks_of(BASES[name])
    methods = [each for each in STUBS[name].body if isinstance(each, ast.FunctionDef)]
    assert {
        each.name for each in methods if "abstractmethod" in map(ast.unparse, each.decorator_list)
    } == hooks
    assert base.__subclasses__()
    for subclass in base.__subclasses__():
        assert not [hook for hook in hooks if getattr(subclass, hook) is getattr(base, hook)]
