"""docs/api.md is the list of what is public, so no name joins or leaves that list by accident."""

import pkgutil
import re

import cudarpc
from tests.docs.pages import ROOT
from tests.docs.surface import public_modules, public_names


def listed():
    """The code in the first column of each table."""
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text())
    return {code for cell in cells for code in re.findall(r"`(.*?)`", cell)}


def test_the_reference_has_every_public_name_with_its_signature():
    assert sorted({name.spelling for name in public_names() if name.ours} - listed()) == []


def test_the_reference_has_nothing_that_is_gone():
    assert sorted(listed() - {name.spelling for name in public_names()}) == []


def test_every_public_name_has_a_docstring():
    def has_one(value):
        made_by_dataclass = isinstance(value, type) and (value.__doc__ or "").startswith(f"{value.__name__}(")
        return value.__doc__ and not made_by_dataclass

    assert [module.__name__ for module in public_modules() if not module.__doc__] == []
    assert [
        name.spelling for name in public_names() if name.documented and not has_one(name.documented)
    ] == []


def test_every_other_module_is_marked_private():
    found = {module.name for module in pkgutil.walk_packages(cudarpc.__path__, "cudarpc.")}
    unmarked = {name for name in found if "._" not in name} - {"cudarpc.agent"}  # all private
    assert unmarked == {module.__name__ for module in public_modules()} - {"cudarpc"}
