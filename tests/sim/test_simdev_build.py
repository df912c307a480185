"""How the simulator is built and kept out of other processes."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """The build module alone, without its package's registration, and with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec = importlib.util.spec_from_file_location("build", ROOT / "tests/simdev/_build.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def compiler_runs(tmp_path, monkeypatch):
    """Puts a script in the compiler's place, and counts how often it ran."""
    script, log = tmp_path / "compiler.sh", tmp_path / "runs"
    script.write_text(f'echo run >> "{log}"; while [ "$1" != -o ]; do shift; done; cat > "$2"')
    monkeypatch.setenv("CXX", f"sh '{script}'")
    return lambda: len(log.read_text().splitlines())


def test_importers_at_once_share_one_compile(build, compiler_runs):
    with ThreadPoolExecutor(8) as importers:
        paths = set(importers.map(lambda _: build.library_path(), range(8)))
    assert [path.exists() for path in paths] == [True]
    assert compiler_runs() == 1


def test_a_changed_source_is_compiled_again(build, compiler_runs, tmp_path):
    build.SOURCES = tmp_path / "csrc"
    build.SOURCES.mkdir()
    for text in ["// one", "// two", "// one"]:
        (build.SOURCES / "header.h").write_text(text)
        build.library_path()
    assert compiler_runs() == 2


def test_a_failed_compile_shows_the_compilers_words(build, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo no such $((6 * 7)) >&2; exit 1'")
    with pytest.raises(RuntimeError, match="no such 42"):
        build.library_path()


def test_collecting_these_tests_does_not_load_the_simulator():
    program = (
        "import sys, pytest\n"
        "status = pytest.main(['--collect-only', '-qq', '-p', 'no:cacheprovider', 'tests/sim'])\n"
        "sys.exit(status or 'tests.simdev' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
