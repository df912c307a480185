"""The manual's pages, and the Python in them. tests/README.md gives the conventions."""

import ast
import dataclasses
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

INSIDE = "# Inside the `with` block above."
EACH_RANK = "# Each rank runs this."
NOT_RUN = re.compile(r"# Not run by the tests: \w")

_FENCE = re.compile(r"(?ms)^( *)```py(?:thon)?\n(.*?)^\1```")
_PROMISE = re.compile(r"(?m)\s# -> (.+)$")
_CUDA = re.compile(r"""(?<=["'/])cuda(?=(:\d+)?(\+remat)?["'])""")


@dataclasses.dataclass
class Example:
    code: ast.Module
    """Its line numbers are the page's."""
    promised: list[str]
    """What it says that it prints."""
    each_rank: bool


def needs_device(text):
    return any(_CUDA.search(block[2]) for block in _FENCE.finditer(text) if not NOT_RUN.match(block[2]))


def examples_in(text):
    """The examples to run, in order, with the simulated device for CUDA. All are checked for syntax."""
    examples = []
    for block in _FENCE.finditer(text):
        source = _CUDA.sub("sim", re.sub(f"(?m)^{block[1]}", "", block[2]))
        code = ast.parse("\n" * text.count("\n", 0, block.start(2)) + source)
        if source.startswith(INSIDE):
            outer = examples[-1].code.body[-1]
            assert isinstance(outer, ast.With), f"no `with` block ends the example before {source!r}"
            outer.body += code.body
            examples[-1].promised += _PROMISE.findall(source)
        elif not NOT_RUN.match(source):
            examples.append(Example(code, _PROMISE.findall(source), source.startswith(EACH_RANK)))
    return examples
