import runpy

import pytest

from tests.docs.pages import EACH_RANK, INSIDE, PAGES, ROOT, needs_device
from tests.docs.running import run_page


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```py" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run_and_print_what_they_say(page, stage, tmp_path):
    text = page.read_text()
    if needs_device(text):  # the simulator's first build may take longer than a puppet's timeout
        runpy.run_path(str(ROOT / "tests/simdev/_build.py"))["library_path"]()
    stage.puppet().run(run_page, str(page), text, tmp_path)


def fenced(*blocks):
    return "".join(f"Prose.\n\n```python\n{block}\n```\n" for block in blocks)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        (["x = 0", "1 / x"], r'(?s)"page.md", line 9.*ZeroDivisionError'),
        (["print(2)", "print(1)  # -> 2"], "promises '2'"),
        (["with open('f', 'w') as f:\n    pass", f"{INSIDE}\nprint(f.closed)  # -> True"], "'False'"),
        ([f"{EACH_RANK}\nimport os\nassert os.environ['RANK'] == '0'"], "AssertionError"),
        (["# Not run by the tests: it is wrong.\n1 +"], "SyntaxError"),
    ],
)
def test_a_wrong_example_fails(stage, tmp_path, blocks, complaint):
    with pytest.raises(Exception, match=complaint):
        stage.puppet().run(run_page, "page.md", fenced(*blocks), tmp_path)
