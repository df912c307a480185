"""A reader who has met a class's name once may trust that it means the same wherever it appears."""

import re
from collections import defaultdict

from tests.docs.pages import ROOT

IN_STORED_FILES = {"_Membership"}  # a pickled DistributedDataParallel names it


def test_no_two_classes_have_one_name():
    """A leading underscore does not make it another name."""
    places = defaultdict(list)
    for path in (ROOT / "cudarpc").rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxi"):
            for name in set(re.findall(r"(?m)^(?:cdef )?class (\w+)", path.read_text())) - IN_STORED_FILES:
                places[name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert len(places) > 100
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
